"""Stops a run whose jobs keep coming to nothing, whatever the site does to cause that."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterable

from hpckit.engine.state import RunState
from hpckit.model.errors import HpckitError
from hpckit.records import files
from hpckit.records.attempt import Outcome
from hpckit.records.batch import Backlog
from hpckit.records.entry import Entry

#: How often in a row the same tasks may be submitted in vain, and how many such repeats a run may make in all.
MAX_VAIN_ROUNDS = 10
MAX_VAIN_REPEATS = 100


def check_for_runaway(state: RunState) -> None:
    """Raises HpckitError. The count starts anew when a task ends, and at each `submit` or `retry`."""
    own = [entry for entry in state.records.entries() if entry.batch.revision == state.head.revision]
    vain = [entry for entry in own if _came_to_nothing(entry)]
    if not _are_too_many(vain):
        return
    since = _last_progress(state.records.entries())
    vain = [entry for entry in vain if entry.batch.created > since]
    if _are_too_many(vain):
        last = _why(max(vain, key=lambda entry: entry.batch.created))
        cause = f"{len(vain)} submissions in a row came to nothing, so no more are made. The last: {last}"
        files.publish(state.run.backlog, Backlog(f"{cause}; submit again to go on"), sync=False)
        raise HpckitError(cause, "Mend that, and submit again. `hpckit doctor` checks the site.", state.run.name)


def _came_to_nothing(entry: Entry) -> bool:
    """A refusal made no job. Any other void submission may have."""
    if entry.receipt and entry.void:
        return not entry.receipt.refused
    return bool(entry.batch.keys) and all(attempt.outcome is Outcome.RELEASED for attempt in entry.attempts())


def _are_too_many(entries: Collection[Entry]) -> bool:
    """One fault, such as a controller that has lost its jobs, may hit any number of batches once."""
    rounds = Counter((entry.batch.step, next(iter(entry.batch.keys), "")) for entry in entries)
    return max(rounds.values(), default=0) >= MAX_VAIN_ROUNDS or len(entries) - len(rounds) >= MAX_VAIN_REPEATS


def _last_progress(entries: Iterable[Entry]) -> float:
    ends = (attempt.end for entry in entries for attempt in entry.attempts())
    return max((end.time for end in ends if end and end.outcome is not Outcome.RELEASED), default=0.0)


def _why(entry: Entry) -> str:
    if entry.receipt and entry.void:
        return entry.receipt.problem
    end = next(entry.attempts()).end
    return end.message if end and end.message else f"job {entry.job} ended before its tasks began"
