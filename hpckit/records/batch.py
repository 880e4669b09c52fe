"""The records of submitted work.

A **batch** is one submission: some tasks of one step, in one job or job array. A step's batches are numbered, and
creating the next number is the claim that lets exactly one caller submit those tasks. An **attempt** is a position
in a batch, and is named `NUMBER.POSITION` within its step.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum

from hpckit.records.attempt import End, Workspace
from hpckit.records.layout import new_workspace
from hpckit.records.recipe import provenance
from hpckit.records.spans import Column, Spans, numbers
from hpckit.records.tasks import TaskSet


class Dependency(StrEnum):
    OK = "afterok"
    NOT_OK = "afternotok"
    ANY = "afterany"
    CORRESPONDING = "aftercorr"


@dataclass(frozen=True)
class Held:
    """Of each node."""

    gpus: int
    cpus: int


@dataclass(frozen=True)
class Shape:
    """What each job of a batch holds. `memory` is bytes on each node; `cpus` is for each process."""

    partition: str
    nodes: int
    gpus_per_node: int
    processes: int
    cpus: int
    memory: int | None
    time: int
    launch: str = "single"
    #: Tasks that run side by side in the job.
    slots: int = 1
    #: One task's limit, where the job holds several.
    task_time: int | None = None
    placement: str = "any"
    #: The best spans that the hardware allows, top level first; empty where placement plays no part.
    aim: tuple[int, ...] = ()
    preemptible: bool = False
    #: What a job with whole nodes is given, and is billed for, whatever it asks for.
    held: Held | None = None
    #: The hardware threads that each of `cpus` takes, where it is a whole core. Slurm bills each as a CPU.
    threads: int = 1

    @property
    def gpus_held(self) -> int:
        return self.nodes * max(self.gpus_per_node * self.slots, self.held.gpus if self.held else 0)

    @property
    def cpus_held(self) -> int:
        if self.held:
            return self.nodes * self.held.cpus
        return self.nodes * self.cpus * self.threads * self.processes_per_node * self.slots

    @property
    def processes_per_node(self) -> int:
        return -(-self.processes // self.nodes)


@dataclass(frozen=True)
class Wait:
    """A Slurm dependency on another batch."""

    kind: Dependency
    step: str
    number: int


@dataclass(frozen=True)
class Continuation:
    """The earlier attempt whose checkpoint an attempt goes on from."""

    attempt: str
    #: The attempt at another recipe that `--resume` began this line of attempts from, if it did.
    resumed: str | None = None


@dataclass(frozen=True)
class Pins:
    """The attempts at one parent step whose results a batch consumes, in groups that its positions may share."""

    attempts: tuple[tuple[str, ...], ...]
    #: Those of the attempts' tasks, in the batch's plan.
    indices: tuple[tuple[int, ...], ...]
    #: For each position, the number of its group.
    groups: Sequence[int]


@dataclass(frozen=True)
class Round:
    """A round of a loop other than the first."""

    number: int
    #: The attempt at the round before it.
    previous: str


@dataclass(frozen=True)
class Standby:
    """Room for tasks that are not known yet, in a job that is queued because no job may submit it later."""

    tasks: int
    variant: int
    #: The digest of what its jobs were sized by.
    definition: str
    #: The same for the batches that serve one round of a loop: the number of the first.
    stage: int = 0


@dataclass(frozen=True)
class Reused:
    """A result that was taken from another run."""

    run: str
    #: It keeps its identity, so that what was made from it can be taken too.
    result_id: str
    end: End
    gpu_hours: float
    #: Its temporary outputs that were deleted before it was taken.
    freed: tuple[str, ...] = ()


@dataclass(frozen=True)
class Batch:
    step: str
    number: int
    #: Stands in the job's name, and finds the job if its id was lost.
    token: str
    #: The run's revision and plan when it was made, and the digest of the step's recipe.
    revision: int
    plan: str
    step_recipe: str
    #: For each position: the task's index in `plan`, its key, its recipe, and the provenance of its result.
    indices: Sequence[int]
    keys: Sequence[str]
    recipes: Sequence[str]
    provenances: Sequence[str]
    shape: Shape
    #: By the label of each of the step's edges.
    parents: Mapping[str, Pins] = field(default_factory=dict)
    #: By step, the expansions that complete `plan` for this step and its parents.
    expansions: Mapping[str, str] = field(default_factory=dict)
    #: Each by key.
    rounds: Mapping[str, Round] = field(default_factory=dict)
    continues: Mapping[str, Continuation] = field(default_factory=dict)
    #: One for each position, in a batch that needs no job because another run has done its work.
    reused: tuple[Reused, ...] = ()
    #: Jobs in the array, and positions that belong to each; with no `share`, each job pulls from them all.
    jobs: int = 1
    share: int | None = 1
    waits: tuple[Wait, ...] = ()
    avoid: tuple[str, ...] = ()
    #: Whether its tasks are warned to save a checkpoint.
    saves: bool = False
    #: Whether its last job advances the run even when all went well.
    followup: bool = False
    #: Whether a helper job is to advance the run if this one fails.
    guarded: bool = False
    #: Whether work is left that cannot be submitted before this batch has ended.
    decides: bool = False
    #: While it has this, it has no tasks. A second record, which is a claim too, gives it those.
    standby: Standby | None = None
    created: float = 0.0
    #: The process that made the claim.
    owner: str = ""
    #: Whether its jobs are workers, which claim ranges of positions and write journals.
    journaled: bool = False
    #: Of a step that folds, in place of a list of each position's task: the step's tasks, the indices of this batch's
    #: own, and by edge the combined ids of the results that they all consume.
    tasks: TaskSet | None = None
    spans: Spans = ()
    consumed: Mapping[str, str] = field(default_factory=dict)
    #: Of a fed step: each task from this index on is the batch's too, until its tail is closed.
    tail: int | None = None

    def __post_init__(self) -> None:
        tasks, indices = self.tasks, numbers(self.spans)
        if tasks is None:
            return
        size = len(indices)
        recipes = Column(size, lambda position: tasks.task(indices[position]).recipe)
        columns = {
            "indices": indices,
            "keys": Column(size, lambda position: tasks.key(indices[position])),
            "recipes": recipes,
            "provenances": Column(size, lambda position: provenance(recipes[position], self.consumed)),
            "parents": {label: replace(own, groups=Column(size, lambda _: 0)) for label, own in self.parents.items()},
        }
        for name, column in columns.items():
            object.__setattr__(self, name, column)

    def positions(self, job: int) -> range:
        """Those that one job of the array may take."""
        if self.share is None:
            return range(len(self.keys))
        return range(job * self.share, min((job + 1) * self.share, len(self.keys)))

    def result_id(self, position: int) -> str:
        """Tells this attempt's result from that of any other attempt, in any run."""
        if self.reused:
            return self.reused[position].result_id
        return f"{self.token}.{position}"

    def workspace(self, position: int) -> Workspace:
        """The folders of an attempt that takes over no other's."""
        return new_workspace(self.step, self.keys[position], str(self.number), self.token)

    @property
    def packed(self) -> bool:
        return self.share != 1


@dataclass(frozen=True)
class Summary:
    """The ends of all the attempts of a large batch, so that one read serves for them all."""

    ends: tuple[End, ...]
    started: tuple[int, ...]


@dataclass(frozen=True)
class Receipt:
    """What came of a submission. The submitter, the job and a later observer race to write it, so a batch has one job.

    With no `job`, the batch is void, `problem` says why, and a job that turns up for it exits.
    """

    job: str | None
    problem: str = ""
    time: float = 0.0
    #: Whether Slurm said that it did not take the job, so that there is certainly none.
    refused: bool = False


@dataclass(frozen=True)
class Pool:
    """The nodes that a waiting job is confined to. With none, it is not, or no longer."""

    nodes: str
    since: float
    #: When to look at it again, and the helper job that will.
    until: float = 0.0
    helper: str | None = None


@dataclass(frozen=True)
class Helper:
    job: str


@dataclass(frozen=True)
class Backlog:
    """Says that the run has work which is due and could not be queued. Each job that ends then advances the run."""

    why: str
    #: The helper job that will try again.
    helper: str | None = None


def attempt_name(number: int, position: int) -> str:
    return f"{number}.{position}"


def parse_attempt_name(name: str) -> tuple[int, int]:
    """The batch's number, and the position in it."""
    number, _, position = name.partition(".")
    return int(number), int(position)
