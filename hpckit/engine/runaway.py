"""Stops a run whose jobs keep coming to nothing, whatever the site does to cause that."""

from __future__ import annotations

import itertools

from hpckit.engine.state import RunState
from hpckit.model.errors import HpckitError
from hpckit.records.attempt import Outcome, Reason
from hpckit.records.entry import Entry

#: So many submissions in a row may repeat one that came to nothing. Each task has a cap of its own too.
MAX_VAIN_REPEATS = 10


def check_for_runaway(state: RunState) -> None:
    """Raises HpckitError. The count starts anew when a task starts, and at each `submit` or `retry`."""
    own = [entry for entry in state.records.entries() if entry.batch.revision == state.head.revision]
    own.sort(key=lambda entry: entry.batch.created, reverse=True)
    latest = itertools.takewhile(lambda entry: not entry.started, own)
    vain = {entry: why for entry in latest if (why := _why_in_vain(entry))}
    # One fault, such as a controller that has lost its jobs, may hit any number of batches once.
    firsts = {(entry.batch.step, next(iter(entry.batch.keys), "")) for entry in vain}
    if len(vain) - len(firsts) >= MAX_VAIN_REPEATS:
        cause = f"{len(vain)} submissions in a row came to nothing, so no more are made. The last: "
        remedy = "Mend that, and submit again. `hpckit doctor` checks the site."
        raise HpckitError(cause + next(iter(vain.values())), remedy, state.run.name)


def _why_in_vain(entry: Entry) -> str:
    """A refusal made no job. Any other void submission may have."""
    if entry.receipt and entry.void:
        return "" if entry.receipt.refused else entry.receipt.problem
    for end in (attempt.end for attempt in entry.attempts() if entry.finished):
        if end and end.outcome is Outcome.RELEASED and end.reason is not Reason.NONE:
            return end.message
    return ""
