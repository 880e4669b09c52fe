"""Derives the state of a run from its records and the queue. It is pure."""

from __future__ import annotations

from dataclasses import replace

from hpckit.engine.derive import derive_step, mark_tolerated
from hpckit.engine.publishing import note_publications
from hpckit.engine.snapshot import Queue
from hpckit.engine.state import RunState, Settlement
from hpckit.engine.verdict import FailedDependencies, failed_dependencies, missing_receipt, orphans, verdict
from hpckit.records.attempt import Reason
from hpckit.records.entry import Attempt, Entry
from hpckit.records.queue import JobState
from hpckit.records.reading import Records


def assess(records: Records, queue: Queue, now: float, patient: bool = False) -> RunState:
    """The state of a run. `records` is not changed.

    A job that completed has written its records, so if they are not seen a network filesystem may be slow to show
    them. A caller that will not try to claim them can be `patient`: while the queue still lists the job, such a task's
    state is then unknown.
    """
    steps = {name: replace(step, entries=dict(step.entries)) for name, step in records.steps.items()}
    state = RunState(replace(records, steps=steps), queue, as_recorded=records)
    for entry in records.entries():  # parents first, since a child's verdict depends on theirs
        _settle(state, entry, now, patient and records.plan.backend != "local")
    for name in records.plan.steps:
        derive_step(state, name)
    mark_tolerated(state)
    note_publications(state)
    return state


def _settle(state: RunState, entry: Entry, now: float, patient: bool) -> None:
    queue, batch = state.queue, entry.batch
    listed = {job.index for job in queue.jobs_of(entry) if job.state is JobState.COMPLETED}
    ends, orphaned = {}, orphans(queue, entry)
    failed = failed_dependencies(state.records, queue, entry) if orphaned else FailedDependencies()
    for position, index in orphaned.items():
        end = verdict(state.records, Attempt(entry, position), queue.ended[batch.token, index], failed, now)
        if patient and end.reason is Reason.DAMAGED and index in listed:
            state.unseen_ends.add(batch.result_id(position))
        else:
            ends[position] = replace(end, given_up=True)
    receipt = missing_receipt(state.records, queue, entry)
    if receipt or ends:
        state.settlements.append(Settlement(entry, receipt, ends))
        settled = replace(entry, receipt=entry.receipt or receipt, ends={**entry.ends, **ends})
        state.records.steps[batch.step].entries[batch.number] = settled
