"""What `decide` can ask for. Each action may be repeated, by any caller, and may be cut short at any point."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from hpckit.engine.state import Publication, RunState
from hpckit.records.attempt import End
from hpckit.records.batch import Batch, Receipt
from hpckit.records.entry import Attempt, Entry
from hpckit.records.spans import Spans


@dataclass(frozen=True)
class RecordReceipt:
    entry: Entry
    receipt: Receipt


@dataclass(frozen=True)
class GiveUp:
    """End these positions' attempts, racing with any job that still has them."""

    entry: Entry
    ends: Mapping[int, End]
    #: Further positions of a journaled batch, which are released if they have not started.
    released: Spans = ()


@dataclass(frozen=True)
class Decide:
    """Finish a give-up in a journaled batch that someone has begun."""

    entry: Entry


@dataclass(frozen=True)
class CloseTail:
    """Let a batch of a fed step take no further task."""

    entry: Entry


@dataclass(frozen=True)
class Release:
    """Let these positions of a journaled batch have new jobs, unless they have started."""

    entry: Entry
    positions: Spans


@dataclass(frozen=True)
class CancelJobs:
    #: Each is an id, and an index unless the whole array is meant.
    jobs: Sequence[tuple[str, int | None]]


@dataclass(frozen=True)
class Link:
    """Make `steps/STEP/KEY` lead to a folder, or to nothing."""

    step: str
    key: str
    folder: str | None


@dataclass(frozen=True)
class Restore:
    """Note that an older result is the current one again, so that it is the last to be deleted."""

    attempt: Attempt
    revision: int


@dataclass(frozen=True)
class Remove:
    """Delete an attempt's folder and its checkpoint."""

    attempt: Attempt


@dataclass(frozen=True)
class Seal:
    """Summarise a large batch that has finished."""

    entry: Entry


@dataclass(frozen=True)
class Place:
    """Give each of these waiting jobs a pool of nodes, or release one that has not worked."""

    state: RunState
    entries: Sequence[Entry]


@dataclass(frozen=True)
class Submit:
    """Submit the tasks that are due in `state`."""

    state: RunState


@dataclass(frozen=True)
class Guard:
    """Put a helper behind each of these jobs, whose death would otherwise leave work unsubmitted."""

    state: RunState
    entries: Sequence[Entry]


@dataclass(frozen=True)
class Expand:
    """List the tasks of a late step."""

    state: RunState
    step: str


@dataclass(frozen=True)
class Reuse:
    """Take other runs' results for a step's tasks that were undecided at the plan."""

    state: RunState
    step: str


@dataclass(frozen=True)
class Fill:
    """Give each standby batch its tasks, which may be none."""

    batches: Mapping[Entry, Batch]


@dataclass(frozen=True)
class Publish:
    publications: Sequence[Publication]


@dataclass(frozen=True)
class Free:
    """Delete a temporary output, unless the run has a later revision, which may have a reader for it."""

    attempt: Attempt
    output: str
    path: str
    revision: int


@dataclass(frozen=True)
class Drop:
    """Let these results be made anew, since a task needs a temporary output that was deleted."""

    attempts: Sequence[Attempt]


Action = (
    RecordReceipt | GiveUp | CancelJobs | Link | Restore | Remove | Seal | Place | Submit | Guard
    | Decide | Expand | Reuse | Fill | Publish | Free | Drop | CloseTail | Release
)  # fmt: skip
