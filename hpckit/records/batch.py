"""The records of submitted work.

A **batch** is one submission: some tasks of one step, in one job or job array. A step's batches are numbered, and
creating the next number is the claim that lets exactly one caller submit those tasks. An **attempt** is a position
in a batch.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

#: How an attempt can end. If there are two records, the earlier kind here holds.
#: `paused` saved a checkpoint and goes on; `released` did not run, through no fault of its own.
OUTCOMES = ("succeeded", "cancelled", "failed", "paused", "released")
#: The reason of a cancelled job that no user cancelled.
BY_SLURM = "cancelled by Slurm"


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

    @property
    def processes_per_node(self) -> int:
        return -(-self.processes // self.nodes)


@dataclass(frozen=True)
class Wait:
    """A Slurm dependency on another batch: afterok, afterany or aftercorr."""

    kind: str
    step: str
    number: int


@dataclass(frozen=True)
class Batch:
    step: str
    number: int
    plan: str
    #: Stands in the job's name, and finds the job if its id was lost.
    token: str
    #: For each position: the task's index in `plan`, its key and its fingerprint.
    indices: tuple[int, ...]
    keys: tuple[str, ...]
    fingerprints: tuple[str, ...]
    shape: Shape
    #: Jobs in the array, and positions that belong to each; with no `share`, each job pulls from them all.
    jobs: int = 1
    share: int | None = 1
    waits: tuple[Wait, ...] = ()
    avoid: tuple[str, ...] = ()
    #: Whether its last job advances the run even when all went well.
    followup: bool = False
    #: Whether a helper job is to advance the run if this one fails.
    guarded: bool = False
    created: float = 0.0
    #: The process that made the claim.
    owner: str = ""

    def positions(self, job: int) -> range:
        size = len(self.keys)
        return range(size) if self.share is None else range(job * self.share, min((job + 1) * self.share, size))

    @property
    def packed(self) -> bool:
        return self.share != 1


@dataclass(frozen=True)
class Receipt:
    """What came of a submission. The submitter, the job and a later observer race to write it, so a batch has one job.

    With no `job`, the batch is void, `problem` says why, and a job that turns up for it exits.
    """

    job: str | None
    problem: str = ""
    time: float = 0.0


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
class Start:
    time: float
    #: Which job of the array; None if the attempt was withdrawn before any job took it.
    job: int | None
    #: In rank order.
    nodes: tuple[str, ...] = ()
    spans: tuple[int, ...] = ()
    #: What the spans count: the switches of a tree, or blocks.
    network: str = "tree"


@dataclass(frozen=True)
class End:
    """`reason` sorts failures: error, out_of_memory, timeout, node_failure, gpu, missing_output, startup, unknown."""

    outcome: str
    time: float
    reason: str = ""
    message: str = ""
    #: The node at fault, where one is.
    node: str | None = None
    value: Any = None
    #: How many files each output that is a folder held, to notice a purge that leaves the folders.
    files: Mapping[str, int] | None = None


@dataclass(frozen=True)
class Progress:
    done: float
    total: float | None = None
    note: str = ""


@dataclass(frozen=True)
class Job:
    """A job, or one job of an array, as a back end reports it.

    `state` is pending or running, or how it ended: completed, failed, cancelled, timeout, out_of_memory,
    node_failure or preempted.
    """

    id: str
    index: int
    name: str
    state: str
    reason: str = ""
    nodes: str = ""
    #: When it started, or is expected to.
    start: str = ""

    @property
    def alive(self) -> bool:
        return self.state in ("pending", "running")


@dataclass(frozen=True)
class Queue:
    """One answer of the back end, shared so that many watchers make one query."""

    time: float
    #: By token, for every batch that had its receipt before the question was asked.
    jobs: Mapping[str, tuple[Job, ...]] = field(default_factory=dict)
    #: Since when the answer has been the same.
    since: float = 0.0

    def serves(self, now: float, interval: float) -> bool:
        """While nothing changes the interval grows, up to ten times."""
        return 0 <= now - self.time < min(max((self.time - (self.since or self.time)) / 10, interval), 10 * interval)

    def followed_by(self, answer: Queue) -> Queue:
        def states(queue: Queue) -> dict[str, list[str]]:
            return {token: [job.state for job in jobs] for token, jobs in queue.jobs.items()}

        return replace(answer, since=self.since or self.time) if states(self) == states(answer) else answer
