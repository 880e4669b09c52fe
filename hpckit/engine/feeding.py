"""Keeps a fed step at its number of workers, while its tasks keep coming. It is pure."""

from __future__ import annotations

from collections.abc import Iterator

from hpckit.engine.actions import Action, CloseTail, Release
from hpckit.engine.state import RunState
from hpckit.records import spans
from hpckit.records.batch import Batch
from hpckit.records.entry import Entry
from hpckit.records.plan import StepPlan


def free_workers(state: RunState, step: StepPlan) -> int:
    """How many more it may have."""
    entries = state.records.ledger(step.name).entries.values()
    return (step.max_running or 1) - sum(_workers(state, entry) for entry in entries)


def positions_of(batch: Batch, indices: spans.Spans) -> spans.Spans:
    """Those that these tasks have in a batch."""
    found, offset = [], 0
    for first, stop in batch.spans:
        found += [(offset + max(own[0], first) - first, offset + min(own[1], stop) - first) for own in indices]
        offset += stop - first
    return spans.merge(found)


def reshape(state: RunState) -> Iterator[Action]:
    """A tail is closed before the step gets another batch, so that a new task never belongs to two."""
    for step in state.plan.steps.values():
        if not step.is_fed:
            continue
        is_due = any(task.due for task in state.tasks[step.name])
        free = free_workers(state, step)
        for entry in state.records.ledger(step.name).entries.values():
            workers = _workers(state, entry)
            if entry.batch.tail is not None and (is_due or not workers):
                yield CloseTail(entry)
            elif workers and free > 0 and not is_due:
                share = _share_of_newcomers(entry, workers, free)
                if share:
                    yield Release(entry, share)


def _workers(state: RunState, entry: Entry) -> int:
    """Those that are queued or running, and may yet take a task."""
    batch = entry.batch
    if entry.void or (entry.finished and batch.tail is None):
        return 0
    if batch.token not in state.queue.covered:
        return batch.jobs * batch.shape.slots
    staying = [job for job in state.queue.jobs_of(entry) if job.alive and job.index not in entry.left]
    return len(staying) * batch.shape.slots


def _share_of_newcomers(entry: Entry, workers: int, newcomers: int) -> spans.Spans:
    """The last of the positions that are waiting because all of the batch's workers are busy."""
    claimed = max((stop for _, stop, _ in entry.owners), default=0)
    unended = [attempt for attempt in entry.attempts() if attempt.end is None]
    unclaimed = spans.merge((own.position, own.position + own.size) for own in unended if own.position >= claimed)
    idle = max(workers - sum(attempt.started for attempt in unended), 0)
    waiting = spans.size(unclaimed) - idle
    if waiting <= 0:
        return ()
    share = -(-waiting * newcomers // (newcomers + workers))
    return spans.subtract(unclaimed, ((0, spans.numbers(unclaimed)[-share]),))
