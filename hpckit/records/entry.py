"""What the records say of a batch and its attempts, as plain data."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from hpckit.records.attempt import End, Outcome, Start, Workspace
from hpckit.records.batch import Batch, Continuation, Pool, Receipt, attempt_name
from hpckit.records.files import DamagedRecordError
from hpckit.records.giving_up import GivenUp
from hpckit.records.journal import Journal
from hpckit.records.layout import BatchDir


class Line(NamedTuple):
    """What a journal says of an attempt besides its end: who ran it, since when, and its bytes of the log."""

    worker: str
    began: float
    log: int
    log_end: int | None


@dataclass(eq=False)
class Entry:
    """A batch, with what has been recorded about it. Sets and mappings are by position, unless they say otherwise."""

    dir: BatchDir
    batch: Batch
    format: int = 2
    receipt: Receipt | None = None
    closing: End | None = None
    pool: Pool | None = None
    has_helper: bool = False
    sealed: bool = False
    #: The jobs, by index, that take no further task.
    left: set[int] = field(default_factory=set)
    started: set[int] = field(default_factory=set)
    #: Of the attempts that have not succeeded, with what their workspaces hold now.
    starts: dict[int, Start] = field(default_factory=dict)
    ends: dict[int, End] = field(default_factory=dict)
    lost: set[int] = field(default_factory=set)
    removed: set[int] = field(default_factory=set)
    #: The revision at which each result was last made current again.
    restored: dict[int, int] = field(default_factory=dict)
    #: The temporary outputs whose deletion has begun, and those whose deletion is complete.
    freed: dict[int, set[str]] = field(default_factory=dict)
    gone: dict[int, set[str]] = field(default_factory=dict)
    damage: list[DamagedRecordError] = field(default_factory=list)
    #: The rest is for a journaled batch. `journals` is by worker.
    journals: dict[str, Journal] = field(default_factory=dict)
    lines: dict[int, Line] = field(default_factory=dict)
    #: How many claims it has, and those that may have positions left: the first, the stop, and the job.
    claims: int = 0
    owners: list[tuple[int, int, int]] = field(default_factory=list)
    given_up: list[GivenUp] = field(default_factory=list)
    undecided: GivenUp | None = None
    #: Why workers took no further task.
    retirements: list[str] = field(default_factory=list)
    #: If it is folded, one position stands for each run of alike ones, and `runs` has where each run stops.
    is_folded: bool = False
    runs: dict[int, int] = field(default_factory=dict)
    #: The positions that are read in full even so.
    focus: tuple[int, ...] = ()

    @property
    def void(self) -> bool:
        """Whether its submission came to nothing."""
        return self.receipt is not None and self.receipt.job is None

    @property
    def job(self) -> str | None:
        return self.receipt.job if self.receipt else None

    def end(self, position: int) -> End | None:
        if position in self.ends or position in self.started:
            return self.ends.get(position)
        if self.closing is None and self.void:
            return _NEVER_SUBMITTED
        return self.closing

    def attempts(self) -> Iterator[Attempt]:
        return (Attempt(self, position) for position in self.positions)

    @property
    def positions(self) -> Collection[int]:
        return self.runs.keys() if self.is_folded else range(len(self.batch.keys))

    def owner(self, position: int) -> int | None:
        """The job that has claimed a position and has yet to end it."""
        return next((job for first, stop, job in self.owners if first <= position < stop), None)

    @property
    def finished(self) -> bool:
        if self.closing is not None or self.void:
            return self.started <= self.ends.keys()
        return self.batch.standby is None and len(self.ends) == len(self.positions) and self.undecided is None

    @property
    def has_failures(self) -> bool:
        """Whether any attempt has ended without success."""
        return any(attempt.outcome not in (None, Outcome.SUCCEEDED) for attempt in self.attempts())

    @property
    def has_unclaimed_tasks(self) -> bool:
        """Whether a packed job has left while tasks that it could have taken are still waiting."""
        waiting = (attempt.position for attempt in self.attempts() if not attempt.started and attempt.end is None)
        if self.batch.share is None:
            return bool(self.left) and any(self.owner(position) is None for position in waiting)
        return any(position // self.batch.share in self.left for position in waiting)


_NEVER_SUBMITTED = End(Outcome.RELEASED, 0.0, given_up=True)


class Attempt(NamedTuple):
    entry: Entry
    position: int

    @property
    def name(self) -> str:
        return attempt_name(self.number, self.position)

    @property
    def number(self) -> int:
        """That of its batch."""
        return self.entry.batch.number

    @property
    def size(self) -> int:
        """For how many attempts it stands."""
        return self.entry.runs.get(self.position, self.position + 1) - self.position

    @property
    def key(self) -> str:
        return self.entry.batch.keys[self.position]

    @property
    def recipe(self) -> str:
        return self.entry.batch.recipes[self.position]

    @property
    def provenance(self) -> str:
        return self.entry.batch.provenances[self.position]

    @property
    def result_id(self) -> str:
        return self.entry.batch.result_id(self.position)

    @property
    def continuation(self) -> Continuation | None:
        return self.entry.batch.continues.get(self.key)

    @property
    def previous_round(self) -> str | None:
        """The name of the attempt that this round of a loop goes on from."""
        own = self.entry.batch.rounds.get(self.key)
        return own.previous if own else None

    @property
    def resumed(self) -> str | None:
        return self.continuation.resumed if self.continuation else None

    @property
    def started(self) -> bool:
        return self.position in self.entry.started

    @property
    def end(self) -> End | None:
        return self.entry.end(self.position)

    @property
    def outcome(self) -> Outcome | None:
        end = self.end
        return end.outcome if end else None

    @property
    def succeeded(self) -> bool:
        return self.outcome is Outcome.SUCCEEDED

    @property
    def has_result(self) -> bool:
        """Whether it succeeded, and what it made has been neither deleted nor found wanting."""
        return self.succeeded and self.position not in self.entry.lost and not self.removed

    @property
    def removed(self) -> bool:
        return self.position in self.entry.removed

    @property
    def freed(self) -> set[str]:
        reused = self.entry.batch.reused
        return {*self.entry.freed.get(self.position, ()), *(reused[self.position].freed if reused else ())}

    @property
    def gone(self) -> set[str]:
        reused = self.entry.batch.reused
        return {*self.entry.gone.get(self.position, ()), *(reused[self.position].freed if reused else ())}

    def without_freed(self, end: End) -> End:
        """Its end, with only those outputs that ought to be there."""
        freed = self.freed
        return replace(end, outputs={name: extent for name, extent in end.outputs.items() if name not in freed})

    @property
    def workspace(self) -> Workspace | None:
        end, start = self.entry.ends.get(self.position), self.entry.starts.get(self.position)
        if end and end.workspace:
            return end.workspace
        return start.workspace if start else None

    @property
    def has_checkpoint(self) -> bool:
        workspace = self.workspace
        return workspace is not None and workspace.has_checkpoint and not self.removed

    @property
    def holds_files(self) -> bool:
        workspace = self.workspace
        return workspace is not None and (workspace.has_files or workspace.has_checkpoint)

    @property
    def last_current(self) -> tuple[int, int]:
        """Sorts a task's results by how lately each was the current one."""
        return self.entry.restored.get(self.position, self.entry.batch.revision), self.number


def attempts_by_key(entries: Iterable[Entry]) -> dict[str, list[Attempt]]:
    """Each task's attempts, oldest first."""
    attempts: dict[str, list[Attempt]] = {}
    for entry in entries:
        for position in entry.positions:
            attempts.setdefault(entry.batch.keys[position], []).append(Attempt(entry, position))
    return attempts
