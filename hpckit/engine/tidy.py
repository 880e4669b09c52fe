"""Takes out of the queue whatever a run no longer needs."""

from __future__ import annotations

import time
from collections.abc import Iterator

from hpckit.backends.base import Backend
from hpckit.engine.state import RunState, TaskState
from hpckit.records import files
from hpckit.records.batch import End, Start
from hpckit.records.ledger import Attempt, Entry
from hpckit.records.plan import StepPlan


def tidy(state: RunState, backend: Backend) -> None:
    """Withdraw the attempts that are outdated or wait in vain, and cancel the jobs that have nothing left to do."""
    wanted: set[Attempt] = set()
    for step in state.plan.steps.values():
        for task, doomed in _live_tasks(state, step):
            assert task.live is not None
            if not (doomed and _withdraw(task.live)):
                wanted.add(task.live)
    needless: list[tuple[str, int | None]] = []
    for entry in state.all_entries():
        if entry.receipt is None:
            continue
        if not entry.finished and not state.head.cancelled:
            for position in range(len(entry.batch.keys)):
                if (attempt := Attempt(entry, position)) not in wanted and attempt.outcome is None:
                    _withdraw(attempt)
        needless += _needless_jobs(state, entry, set() if state.head.cancelled else wanted)
    state.derive()
    if state.finished or state.head.cancelled:
        tokens = (state.run.helper_token, backlog_token(state))
        needless += [(job.id, None) for token in tokens for job in state.jobs.get(token, ()) if job.state == "pending"]
    if needless:
        backend.cancel(needless)


def backlog_token(state: RunState) -> str:
    return f"{state.run.helper_token}b"


def _live_tasks(state: RunState, step: StepPlan) -> Iterator[tuple[TaskState, bool]]:
    """Each task with an attempt under way, and whether that attempt waits for something that will not do."""

    def carrier(name: str, parent: TaskState) -> tuple[str, int]:
        return name, parent.live.entry.batch.number if parent.live else 0

    unfinished = ((name, task) for name in step.parents if name not in step.paired for task in state.tasks[name])
    common = {carrier(name, task) for name, task in unfinished if task.state != "succeeded"}
    for task in state.tasks[step.name]:
        if live := task.live:
            paired = ((name, state.tasks[name][task.index]) for name in step.paired)
            needed = common | {carrier(name, parent) for name, parent in paired if parent.state != "succeeded"}
            awaited = {(wait.step, wait.number) for wait in live.entry.batch.waits}
            yield task, live.entry.receipt is not None and (task.state == "succeeded" or not needed <= awaited)


def _withdraw(attempt: Attempt) -> bool:
    """Take an attempt's start before a job does."""
    now, entry = time.time(), attempt.entry
    if attempt.started or not files.claim(entry.dir.mark(attempt.position, "started"), Start(now, None)):
        return False
    entry.record_end(attempt.position, End("released", now))
    return True


def _needless_jobs(state: RunState, entry: Entry, wanted: set[Attempt]) -> list[tuple[str, int | None]]:
    batch, alive = entry.batch, [job for job in state.jobs_of(entry) if job.alive]
    needless = []
    for job in alive:
        attempts = [Attempt(entry, position) for position in batch.positions(job.index)]
        # A running job that has nothing left is on its way out, and may be the caller.
        if wanted.isdisjoint(attempts) and (job.state == "pending" or any(a.outcome is None for a in attempts)):
            needless.append(job)
    if len(needless) == len(alive):
        return [(job_id, None) for job_id in {job.id for job in needless}]
    return [(job.id, job.index) for job in needless]
