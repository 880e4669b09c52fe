"""Decides what a run needs. It is pure: it reads no file, asks no back end, and changes none of its arguments."""

from __future__ import annotations

from collections.abc import Iterator, Set

from hpckit.engine import feeding, followups, retention, standby, temporary
from hpckit.engine.actions import (
    Action,
    CancelJobs,
    Decide,
    Drop,
    Expand,
    GiveUp,
    Guard,
    Link,
    Place,
    Publish,
    RecordReceipt,
    Remove,
    Restore,
    Reuse,
    Seal,
    Submit,
)
from hpckit.engine.assess import assess
from hpckit.engine.snapshot import Queue
from hpckit.engine.state import RunState, Settlement
from hpckit.engine.task import TaskState
from hpckit.records.attempt import End, Outcome, Reason
from hpckit.records.entry import Attempt, Entry
from hpckit.records.layout import BUCKET
from hpckit.records.queue import Job, JobState
from hpckit.records.reading import Records
from hpckit.records.spans import Spans, merge

#: A finished batch with more claims than this is sealed, which removes them.
MAX_KEPT_CLAIMS = 8


def decide(records: Records, queue: Queue, now: float) -> list[Action]:
    """The actions that move a run on, in order. Each counts on those before it having had their effect."""
    undecided: list[Action] = [Decide(entry) for entry in records.entries() if entry.undecided]
    state = assess(records, queue, now)
    if undecided:
        return [*_cancel(state.live_jobs() if records.cancelled else [], state), *undecided]
    if records.cancelled:
        # The jobs are told first, since on a full disk nothing else may work.
        return [*_cancel(state.live_jobs(), state), *_settle(state), *_link_results(state), *standby.fillings(state)]
    if not records.has_plan:
        return list(_settle(state))
    reshaping = _reshape(state)
    if reshaping:
        return [*_settle(state), *_reuse(state), *reshaping]
    wanted = wanted_attempts(state)
    return [
        *_settle(state),
        *_reuse(state),
        *withdraw(state, wanted, now),
        *_cancel(_needless_jobs(state, wanted), state),
        *_link_results(state),
        *_queue_work(state, wanted, now),
        *_tidy(state),
        *([Publish(state.unpublished)] if state.unpublished else []),
    ]


def wanted_attempts(state: RunState) -> set[Attempt]:
    return {task.live for task in state.all_tasks() if task.live}


def _reuse(state: RunState) -> Iterator[Action]:
    plan = state.plan
    decided = plan.descendants(*(name for name, step in plan.steps.items() if step.deciders))
    for name in (name for name, step in plan.steps.items() if step.reuse and name in decided):
        if any(task.due and task.provenance and not task.counted for task in state.tasks[name]):
            yield Reuse(state, name)


def _reshape(state: RunState) -> list[Action]:
    """The actions that change which tasks are wanted. The rest is decided after them."""
    for name, step in state.unexpanded.items():
        if step.name:
            return [Expand(state, name)]
    dropped = temporary.wanted_again(state)
    if dropped:
        return [Drop(list(dropped))]
    return [*standby.fillings(state), *feeding.reshape(state)]


def needs_advance(state: RunState, now: float) -> bool:
    """Whether the run is held up until someone advances it."""
    if state.settlements or state.unseen_ends or any(task.due for task in state.all_tasks()):
        return True
    if any(entry.undecided for entry in state.records.entries()):
        return True
    if state.unpublished or _reshape(state) or any(temporary.served(state)) or standby.is_lacking(state):
        return True
    if any(withdraw(state, wanted_attempts(state), now)):
        return True
    return any(entry.receipt is None or _pool_is_due(state, entry, now) for entry in _open_entries(state))


def _settle(state: RunState) -> Iterator[Action]:
    for settlement in state.settlements:
        if settlement.receipt:
            yield RecordReceipt(settlement.entry, settlement.receipt)
        if settlement.ends:
            yield GiveUp(settlement.entry, settlement.ends, _share_of_the_dead(state, settlement))


def _share_of_the_dead(state: RunState, settlement: Settlement) -> Spans:
    """The unclaimed positions that the jobs which have just died would have taken. They get new jobs."""
    entry, batch = settlement.entry, settlement.entry.batch
    dead = {entry.starts[position].job for position in settlement.ends if position in entry.starts}
    alive = sum(job.alive for job in state.queue.jobs_of(entry))
    if not batch.journaled or batch.share is not None or not dead or not alive:
        return ()
    claimed = max(stop for _, stop, _ in entry.owners)
    open_ones = (a.position + a.size for a in entry.attempts() if a.position >= claimed and a.end is None)
    stop = max(open_ones, default=claimed)
    return merge([(stop - (stop - claimed) * len(dead) // (len(dead) + alive), stop)])


def withdraw(state: RunState, wanted: Set[Attempt], now: float) -> Iterator[GiveUp]:
    """End the attempts whose result nobody would use."""
    unstarted = End(Outcome.RELEASED, now, given_up=True)
    started = End(Outcome.CANCELLED, now, Reason.OUTDATED, "it was no longer wanted", given_up=True)
    for entry in _open_entries(state):
        outdated = (attempt for attempt in entry.attempts() if attempt.end is None and attempt not in wanted)
        ends = {attempt.position: started if attempt.started else unstarted for attempt in outdated}
        if ends:
            yield GiveUp(entry, ends)


def _needless_jobs(state: RunState, wanted: Set[Attempt]) -> list[Job]:
    needless = []
    for entry in state.records.entries():
        if entry.batch.tail is not None:
            continue  # further tasks may come
        needless += [job for job in state.queue.jobs_of(entry) if job.alive and _is_needless(job, entry, wanted)]
    # The tasks of a batch that cannot be read are submitted anew.
    unreadable = {job for step in state.records.steps.values() for job in step.unreadable.values()}
    needless += [job for job in state.live_jobs() if job.id in unreadable]
    for token in (state.run.helper_token, state.run.backlog_token):
        waiting = (job for job in state.queue.jobs.get(token, ()) if job.state is JobState.PENDING)
        # One that failed to launch was due, so this advance does its work.
        needless += [job for job in waiting if state.finished or job.failed_to_launch]
    return needless


def _is_needless(job: Job, entry: Entry, wanted: Set[Attempt]) -> bool:
    positions = entry.positions if entry.batch.share is None else entry.batch.positions(job.index)
    attempts = [Attempt(entry, position) for position in positions]
    if (entry.batch.standby and not entry.finished) or not wanted.isdisjoint(attempts):
        return False
    if job.state is JobState.PENDING:
        return True
    # A running job that has ended all it began is on its way out, and may be the caller.
    busy = (attempt for attempt in attempts if attempt.started and (attempt.end is None or attempt.end.given_up))
    starts = (entry.starts.get(attempt.position) for attempt in busy)
    return job.index not in entry.left and any(start is None or start.job == job.index for start in starts)


def _cancel(needless: list[Job], state: RunState) -> Iterator[Action]:
    spared = {job.id for job in set(state.live_jobs()).difference(needless)}
    jobs = dict.fromkeys((job.id, job.index if job.id in spared else None) for job in needless)
    if jobs:
        yield CancelJobs(list(jobs))


def _link_results(state: RunState) -> Iterator[Action]:
    """A link is left alone until its task has a current result, so the old one can be read meanwhile."""
    for step, tasks in state.tasks.items():
        for task in tasks:
            if task.result is None or task.size > 1:
                continue
            workspace = task.result.workspace
            folder = workspace.folder if workspace and workspace.has_files else None
            if state.records.links.get((step, task.task.key)) != folder:
                yield Link(step, task.task.key, folder)
            if is_restored(task) and task.result.last_current[0] < state.head.revision:
                yield Restore(task.result, state.head.revision)


def is_restored(task: TaskState) -> bool:
    """Whether another of its results was current more lately than the one that is now."""
    if task.result is None or len(task.history) == 1:
        return False
    return any(other.succeeded and other.last_current > task.result.last_current for other in task.history)


def _queue_work(state: RunState, wanted: Set[Attempt], now: float) -> Iterator[Action]:
    carrying = {attempt.entry for attempt in wanted}
    submitted = [entry for entry in _open_entries(state) if entry.job and entry in carrying]
    unplaced = [entry for entry in submitted if _pool_is_due(state, entry, now)]
    if unplaced:
        yield Place(state, unplaced)
    if any(task.due for task in state.all_tasks()) or standby.is_lacking(state):
        yield Submit(state)
    standing = [entry for entry in _open_entries(state) if entry.job and entry.batch.standby]
    unguarded = [entry for entry in (*submitted, *standing) if not entry.has_helper and _needs_guard(state, entry)]
    if unguarded:
        yield Guard(state, unguarded)


def _needs_guard(state: RunState, entry: Entry) -> bool:
    if entry.batch.guarded or (entry.has_unclaimed_tasks and not state.plan.needs_standby):
        return True
    # An edit may have put work behind a job that was submitted before it.
    is_older = entry.batch.revision < state.head.revision
    return is_older and followups.leaves_work(state.plan, state.plan.steps[entry.batch.step])


def _pool_is_due(state: RunState, entry: Entry, now: float) -> bool:
    batch = entry.batch
    if batch.shape.placement == "any" or all(job.state is not JobState.PENDING for job in state.queue.jobs_of(entry)):
        return False
    if entry.pool is not None:
        return 0 < entry.pool.until <= now
    if not batch.waits:
        # A job that waits for nothing gets its pool from its submitter, unless that died.
        return now - batch.created > state.plan.profile.submit_grace
    parents = (state.records.ledger(wait.step).entries.get(wait.number) for wait in batch.waits)
    return all(parent is None or parent.finished for parent in parents)


def _tidy(state: RunState) -> Iterator[Action]:
    yield from temporary.served(state)
    for name, tasks in state.tasks.items():
        for task in tasks:
            if len(task.history) > 1:
                expendable = retention.expendable(task, state.plan.steps[name].keep)
                # A result of a later revision was taken from another run by a `submit` that is still under way.
                yield from (Remove(a) for a in expendable if a.entry.batch.revision <= state.head.revision)
    for entry in state.records.entries():
        if entry.batch.tail is not None:
            continue
        is_large = len(entry.batch.keys) > BUCKET and entry.format > 1 and not entry.batch.reused
        if (is_large or entry.claims > MAX_KEPT_CLAIMS) and entry.finished and not entry.sealed and not entry.damage:
            yield Seal(entry)


def _open_entries(state: RunState) -> Iterator[Entry]:
    return (entry for entry in state.records.entries() if not entry.finished)
