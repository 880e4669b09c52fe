"""What a run is to do, as it is stored.

Steps keep their placeholders and each task keeps only its own values, so a sweep's record stays small however long
the lists that its tasks refer to.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from hpckit.model.profile import Profile
from hpckit.model.resources import Needs
from hpckit.model.secrets import SecretSource
from hpckit.model.workflow import Checkpointing
from hpckit.records.recipe import Recipe

#: The function of a step that is a Dask cluster for interactive use.
STANDING = "hpckit.cluster.standing:hold"
#: The `call` that stages results out.
EXPORT = "hpckit:export"


@dataclass(frozen=True)
class Variant:
    """How some of a step's tasks run. A step has several if these depend on its sweep."""

    needs: Needs
    launch: str = "single"
    retries: int = 0


@dataclass(frozen=True)
class TaskPlan:
    #: Names the task's directory. It comes from `params`, so it survives edits to the rest of the sweep.
    key: str
    params: Mapping[str, Any]
    #: The digest of all that decides its result, apart from its parents' results.
    recipe: str = ""
    variant: int = 0


@dataclass(frozen=True)
class StepPlan:
    name: str
    #: run, call or stage.
    kind: str
    #: The command, the function or the source.
    action: str
    tasks: tuple[TaskPlan, ...]
    variants: tuple[Variant, ...] = ()
    args: Mapping[str, Any] = field(default_factory=dict)
    inputs: Mapping[str, Any] = field(default_factory=dict)
    outputs: Mapping[str, str] = field(default_factory=dict)
    #: The placeholders whose paths are in node-local scratch.
    scratch: tuple[str, ...] = ()
    env: Mapping[str, str] = field(default_factory=dict)
    modules: tuple[str, ...] = ()
    container: str | None = None
    python: str | None = None
    devices: str = "rotated"
    #: Tasks to a job; None lets the planner choose.
    pack: int | None = None
    checkpoint: Checkpointing | None = None
    #: The step whose sweep gives this one its tasks, if there is a sweep.
    family: str | None = None
    #: Every step that this one waits for, and those among them of which task i waits for task i alone.
    parents: tuple[str, ...] = ()
    paired: tuple[str, ...] = ()
    #: Names the run's copy of this step's code.
    code: str | None = None
    #: The live folder behind each folder of that copy, and those folders that go first on the import path.
    #: "" is the copy itself. In a guarded one, no link may hide an installed module.
    code_folders: Mapping[str, str] = field(default_factory=dict)
    import_roots: tuple[str, ...] = ("",)
    guarded_roots: tuple[str, ...] = ()
    #: The files that hold secrets, to which the copy has no link.
    private_files: tuple[str, ...] = ()
    #: Sentences on what may change the result and is not tracked.
    unseen: tuple[str, ...] = ()
    #: What the recipes of its tasks have in common.
    recipe: Recipe = field(default_factory=Recipe)
    #: Whether it takes identical results from other runs, and how many replaced results a task keeps.
    reuse: bool = False
    keep: int = 1
    #: The markers of the secrets that its tasks need.
    secrets: tuple[str, ...] = ()

    @property
    def is_standing(self) -> bool:
        return self.action == STANDING

    @property
    def is_export(self) -> bool:
        return self.kind == "call" and self.action == EXPORT

    @property
    def slices(self) -> int:
        """How many jobs a task may use. A cluster that was preempted has lost its data, and is not started again."""
        return 1 if self.is_standing else (self.checkpoint or Checkpointing()).slices


@dataclass(frozen=True)
class RunPlan:
    """`steps` has parents before their children."""

    name: str
    label: str
    directory: str
    params: Mapping[str, Any]
    steps: Mapping[str, StepPlan]
    backend: str
    cluster: str
    profile: Profile
    #: The Python that runs hpckit in the jobs.
    python: str
    versions: Mapping[str, str] = field(default_factory=dict)
    commit: str | None = None
    #: The outside files, folders and URLs that the run reads.
    inputs: tuple[str, ...] = ()
    #: The time that the run stands for, in ISO 8601.
    due: str = ""
    #: By marker, where each declared secret is to be read.
    secrets: Mapping[str, SecretSource] = field(default_factory=dict)
    #: What each URL's server last said of it. It stands in while that server cannot be asked.
    url_stamps: Mapping[str, str] = field(default_factory=dict)
    #: For a run that was begun in format 1: by step, key and recipe, the fingerprint that stands for that recipe.
    fingerprints: Mapping[str, str] = field(default_factory=dict)

    @property
    def on_nodes(self) -> bool:
        """Whether its processes are started through Slurm."""
        return self.backend != "local" or bool(self.profile.allocation)

    def parents_of(self, step: StepPlan, index: int) -> Iterator[tuple[StepPlan, range]]:
        """The tasks that one task waits for."""
        for name in step.parents:
            parent = self.steps[name]
            yield parent, range(index, index + 1) if name in step.paired else range(len(parent.tasks))


@dataclass(frozen=True)
class Restart:
    """What `retry` or `--resume` asked for one task."""

    #: Unsuccessful attempts in batches up to this number no longer count.
    after: int
    #: The attempt whose checkpoint the task goes on from, for as long as it has this recipe.
    resume: str | None = None
    recipe: str = ""


@dataclass(frozen=True)
class Head:
    """What the user last asked of a run. Each `submit` and `retry` claims the next revision."""

    revision: int
    #: The workflow file, or the directory of a workflow that was built in Python.
    source: str
    plan: str
    submitted: float
    #: The numeric id of its owner, who alone can see its jobs for certain.
    user: int
    #: The number of the last cancel that its author knew of. Any later cancel holds.
    last_cancel: int = 0
    #: By step, then by task key.
    restarts: Mapping[str, Mapping[str, Restart]] = field(default_factory=dict)
    #: Where the user stood, which tells one project's runs from another's in a site's `run_root`.
    origin: str = ""
