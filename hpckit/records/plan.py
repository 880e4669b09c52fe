"""What a run is to do, as it is stored.

Steps keep their placeholders and a sweep keeps its axes, so the record stays small however many tasks there are.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from hpckit.model.checkpointing import Checkpointing
from hpckit.model.defaults import EXPORT
from hpckit.model.flow import Repetition, Tolerance
from hpckit.model.numbers import respell
from hpckit.model.profile import Profile
from hpckit.model.resources import Needs
from hpckit.model.secrets import SecretSource
from hpckit.model.services import Service
from hpckit.records.joins import Edge, Join
from hpckit.records.recipe import Recipe
from hpckit.records.tasks import Axis, TaskSet

#: The function of a step that is a Dask cluster for interactive use.
STANDING = "hpckit.cluster.standing:hold"
#: The function of a step whose tasks are an executor's calls.
FED = "hpckit.runtime.pickled:run_call"


@dataclass(frozen=True)
class Variant:
    """How some of a step's tasks run. A step has several if these depend on its sweep."""

    needs: Needs
    launch: str = "single"
    retries: int = 0


@dataclass(frozen=True)
class LateSweep:
    """How a step gets its tasks, where that depends on an earlier step's result."""

    #: The step's `sweep`, with the part that was known at the plan as `axes` and the rest as it was written.
    sweep: Any = None
    axes: Mapping[str, Axis] = field(default_factory=dict)
    each: str | None = None
    by: tuple[str, ...] | None = None
    #: The steps whose results the sweep reads.
    sources: tuple[Edge, ...] = ()
    #: The most tasks that it may have, and whether the user chose that.
    bound: int = 0
    is_stated: bool = False
    #: The placeholders that count in its tasks' recipes, and the names that it counts on being swept.
    used: tuple[str, ...] = ()
    expected: tuple[str, ...] = ()
    #: Whether the sweep's names are unknown until then, as a table's columns are.
    is_open: bool = False
    #: Names the expansion that the step's `tasks` are; "" while it has none.
    expansion: str = ""


@dataclass(frozen=True)
class StepPlan:
    name: str
    #: run, call or stage.
    kind: str
    #: The command, the function or the source.
    action: str
    tasks: TaskSet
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
    conda: str | None = None
    services: Mapping[str, Service] = field(default_factory=dict)
    devices: str = "rotated"
    #: Tasks to a job; None lets the planner choose.
    pack: int | None = None
    checkpoint: Checkpointing | None = None
    #: The most seconds without progress, and the most restarts inside one job.
    stall: int | None = None
    restarts: int = 0
    #: The step with the plain sweep that gives this one its tasks, through `each` alone.
    family: str | None = None
    #: To the steps whose results it consumes, and to those that its `when` reads.
    edges: tuple[Edge, ...] = ()
    conditions: tuple[Edge, ...] = ()
    #: The outputs of other steps that it reads, as STEP.OUTPUT.
    reads: tuple[str, ...] = ()
    late: LateSweep | None = None
    when: bool | str = True
    tolerate: Tolerance | None = None
    repeat: Repetition | None = None
    #: Whether its tasks share a Python, and whether they are alike enough to be recorded as runs of indices.
    warm: bool = False
    folds: bool = False
    max_running: int | None = None
    max_failures: int | None = None
    #: Steps of one group share jobs.
    group: str | None = None
    #: The folder that its paths are relative to, if that is not the run's, and whether a task starts in its own.
    directory: str | None = None
    in_task_folder: bool = False
    #: By input, the text of a template. `inputs` has its file's name.
    templates: Mapping[str, str] = field(default_factory=dict)
    #: Whether its tasks write their values to `task.value`.
    writes_value: bool = False
    temporary: tuple[str, ...] = ()
    publish: Mapping[str, str] = field(default_factory=dict)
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
    #: Sentences on its sweep, for the user.
    notes: tuple[str, ...] = ()
    #: What the recipes of its tasks have in common.
    recipe: Recipe = field(default_factory=Recipe)
    #: Whether it takes identical results from other runs, and how many replaced results a task keeps.
    reuse: bool = False
    keep: int = 1
    #: The markers of the secrets that its tasks need.
    secrets: tuple[str, ...] = ()
    #: Those of the numbers in `args`.
    spellings: Mapping[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        object.__setattr__(self, "args", respell(self.args, self.spellings))

    @cached_property
    def parents(self) -> tuple[str, ...]:
        """The steps whose results it consumes."""
        return tuple(dict.fromkeys(edge.parent for edge in self.edges))

    @cached_property
    def deciders(self) -> tuple[str, ...]:
        """The steps whose results say which tasks it has, and which of those run."""
        sources = self.late.sources if self.late else ()
        return tuple(dict.fromkeys(edge.parent for edge in (*self.conditions, *sources)))

    @property
    def upstream(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys((*self.parents, *self.deciders)))

    @property
    def is_expanded(self) -> bool:
        return self.late is None or bool(self.late.expansion)

    @property
    def rounds(self) -> int:
        return self.repeat.rounds if self.repeat else 1

    def key_of(self, index: int) -> str:
        return self.tasks.key(index) if self.folds else self.tasks[index].key

    def expanded(self, name: str, tasks: TaskSet) -> StepPlan:
        assert self.late is not None
        return replace(self, tasks=tasks, late=replace(self.late, expansion=name))

    @property
    def has_own_interpreter(self) -> bool:
        return bool(self.python or self.container or self.conda)

    @property
    def needs_monitor(self) -> bool:
        """Whether a process must stay beside its task, whatever its launch."""
        return bool(self.stall or self.restarts or self.services)

    @property
    def is_standing(self) -> bool:
        return self.action == STANDING

    @property
    def is_fed(self) -> bool:
        return self.action == FED

    @property
    def is_export(self) -> bool:
        return self.kind == "call" and self.action == EXPORT

    @property
    def appends(self) -> bool:
        return self.kind == "stage" and bool(self.args.get("append"))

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
    #: Those of the numbers in `params`.
    spellings: Mapping[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        object.__setattr__(self, "params", respell(self.params, self.spellings))

    @property
    def is_fed(self) -> bool:
        return any(step.is_fed for step in self.steps.values())

    @property
    def on_nodes(self) -> bool:
        """Whether its processes are started through Slurm."""
        return self.backend != "local" or bool(self.profile.allocation)

    @property
    def needs_standby(self) -> bool:
        """Whether work that is not known yet must be queued beforehand, since no job can submit it."""
        return self.backend != "local" and not self.profile.submit_from_nodes

    def directory_of(self, step: StepPlan) -> str:
        return step.directory or self.directory

    def join(self, step: StepPlan, edge: Edge) -> Join:
        return Join(edge, step.tasks, self.steps[edge.parent].tasks)

    def with_step(self, step: StepPlan) -> RunPlan:
        return replace(self, steps={**self.steps, step.name: step})

    def ancestors(self, *names: str) -> set[str]:
        """These steps, and all that they wait for, directly or not."""
        found = set(names)
        for step in reversed(list(self.steps.values())):
            if step.name in found:
                found.update(step.upstream)
        return found

    def descendants(self, *names: str) -> set[str]:
        """These steps, and all that wait for them, directly or not."""
        found = set(names)
        for step in self.steps.values():
            if not found.isdisjoint(step.upstream):
                found.add(step.name)
        return found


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
    #: By step, the last batch before a `--force`. Nothing that the batches up to that one did counts.
    floors: Mapping[str, int] = field(default_factory=dict)
    #: The steps that `--until` leaves for later.
    held: tuple[str, ...] = ()
    #: By step, the keys of the tasks that were cancelled, or none if the whole step was.
    stops: Mapping[str, tuple[str, ...]] = field(default_factory=dict)

    def last_discounted(self, step: str) -> int:
        """The number of the step's last batch in which some attempt no longer counts; 0 if there is none."""
        restarts = (restart.after for restart in self.restarts.get(step, {}).values())
        return max((*restarts, self.floors.get(step, 0)))
