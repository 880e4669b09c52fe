"""Decides what became of submissions and attempts that left no record of it. It is pure."""

from __future__ import annotations

from collections.abc import Set
from dataclasses import dataclass
from pathlib import Path

from hpckit.engine.snapshot import EndedJob, Queue
from hpckit.model.units import human_size, human_time
from hpckit.records.attempt import End, Outcome, Reason
from hpckit.records.batch import Dependency, Receipt, Shape
from hpckit.records.entry import Attempt, Entry
from hpckit.records.layout import Mark
from hpckit.records.queue import NEVER_SATISFIED, JobState
from hpckit.records.reading import Records

#: Seconds that a submission may still turn up after its sbatch is known to have ended.
SHORT_GRACE = 5


@dataclass(frozen=True)
class FailedDependencies:
    """Which of a batch's jobs Slurm would not start, because of how their parents ended."""

    for_all: bool = False
    positions: Set[int] = frozenset()


def out_of_memory(shape: Shape, now: float) -> End:
    held = f" with {human_size(shape.memory)} on each node" if shape.memory else ""
    return End(Outcome.FAILED, now, Reason.OUT_OF_MEMORY, f"ran out of memory{held}")


def out_of_time(shape: Shape, saves: bool, now: float) -> End:
    message = f"reached its time limit of {human_time(shape.task_time or max(shape.time, 60))}"
    return End(Outcome.PAUSED if saves else Outcome.FAILED, now, Reason.TIMEOUT, message)


def missing_receipt(records: Records, queue: Queue, entry: Entry) -> Receipt | None:
    """Adopt the job of a submission whose id was lost, or declare it void once it has had time to turn up."""
    if entry.receipt is not None or entry.finished or queue.asked is None:
        return None
    jobs = queue.jobs_of(entry)
    if jobs:
        return Receipt(jobs[0].id, time=queue.asked)
    grace = SHORT_GRACE if entry.batch.owner in queue.dead_owners else records.plan.profile.submit_grace
    if queue.asked - entry.batch.created > grace:
        return Receipt(None, "the submission never reached the queue", queue.asked)
    return None


def orphans(queue: Queue, entry: Entry) -> dict[int, int]:
    """The positions that have no end and no job left to give them one, each with the index of the job that had it."""
    batch = entry.batch
    if entry.finished or batch.token not in queue.covered:
        return {}
    own_id = (entry.job or "").partition(";")[0]
    alive = {job.index for job in queue.jobs_of(entry) if job.may_run and job.id.partition(";")[0] == own_id}
    alive -= entry.left
    found = {}
    for attempt in entry.attempts():
        if attempt.end is not None:
            continue
        if batch.share is not None:
            index = attempt.position // batch.share
        elif attempt.position in entry.starts:
            index = entry.starts[attempt.position].job
        else:
            owner = entry.owner(attempt.position)
            index = min(alive, default=0) if owner is None else owner  # any job of the array may still take it
        if index not in alive:
            found[attempt.position] = index
    return found


def verdict(records: Records, attempt: Attempt, ended: EndedJob, failed: FailedDependencies, now: float) -> End:
    """How an orphaned attempt ended."""
    job, batch = ended.job, attempt.entry.batch
    if _lost_its_line(attempt, job.index):
        message = f"job {job.id} has ended it, but its line is missing from a journal: {end_record(attempt)}"
        return End(Outcome.FAILED, now, Reason.DAMAGED, message)
    if records.cancelled:
        return End(Outcome.CANCELLED, now, message="the run was cancelled")
    if job.is_stuck:
        message = f"job {job.id} could never start, since it is over a limit of the site ({job.reason})"
        return End(Outcome.FAILED, now, Reason.OVER_LIMIT, f"{message}; retry with other resources, account or qos")
    if job.state is JobState.NODE_FAILURE:
        return _node_failure(attempt, ended, now)
    released = None if attempt.started else _release(attempt, ended, failed, now)
    if released:
        return released
    if job.state is JobState.CANCELLED:
        return End(Outcome.CANCELLED, now, message=f"job {job.id} was cancelled")
    if job.state is JobState.PREEMPTED:
        return End(Outcome.PAUSED, now, Reason.PREEMPTED, f"job {job.id} was preempted")
    if job.state is JobState.OUT_OF_MEMORY:
        return out_of_memory(batch.shape, now)
    if job.state is JobState.TIMEOUT:
        return out_of_time(batch.shape, batch.saves, now)
    if job.state is JobState.COMPLETED:
        record = end_record(attempt)
        return End(Outcome.FAILED, now, Reason.DAMAGED, f"job {job.id} completed, but its record is missing: {record}")
    if attempt.started:
        lack = f"{end_record(attempt)} has no end" if batch.journaled else f"there is no {end_record(attempt)}"
        message = f"job {job.id} died for an unknown reason; it may have been killed, since {lack}"
        return End(Outcome.FAILED, now, Reason.UNKNOWN, message)
    if ended.last_line is not None:
        message = f"job {job.id} ended before the task began: {ended.last_line or 'its log is empty'}"
        return End(Outcome.FAILED, now, Reason.STARTUP, message)
    if job.state is JobState.FORGOTTEN:
        message = f"job {job.id} left the queue without running; it was probably cancelled"
        return End(Outcome.CANCELLED, now, Reason.UNKNOWN, message)
    message = f"job {job.id} wrote no log: can the compute nodes write to {records.run.path}?"
    return End(Outcome.FAILED, now, Reason.STARTUP, message)


def _lost_its_line(attempt: Attempt, job: int) -> bool:
    """A worker that leaves in good order has ended or given back all that it claimed."""
    entry = attempt.entry
    if not entry.batch.journaled or attempt.started:
        return False
    return entry.sealed or (entry.owner(attempt.position) is not None and job in entry.left)


def end_record(attempt: Attempt) -> Path:
    """The file that ought to have an attempt's end."""
    entry, line = attempt.entry, attempt.entry.lines.get(attempt.position)
    if entry.batch.journaled:
        return entry.dir.journal(line.worker) if line else entry.dir.path
    return entry.dir.mark(attempt.position, Mark.END)


def _node_failure(attempt: Attempt, ended: EndedJob, now: float) -> End:
    start, node = attempt.entry.starts.get(attempt.position), ended.failed_node
    if attempt.entry.batch.shape.nodes == 1:
        node = start.nodes[0] if start and start.nodes else ended.job.nodes or None
    message = f"the node {node} failed" if node else "one of its nodes failed"
    return End(Outcome.FAILED if attempt.started else Outcome.RELEASED, now, Reason.NODE_FAILURE, message, node)


def _release(attempt: Attempt, ended: EndedJob, failed: FailedDependencies, now: float) -> End | None:
    """The end of an attempt that never had its turn. It has a reason if a job was spent in vain, which may repeat."""
    entry, job = attempt.entry, ended.job
    if job.state is JobState.LOST:
        return End(Outcome.RELEASED, now, Reason.UNKNOWN, f"Slurm lost job {job.id}")
    if job.state is JobState.PREEMPTED or job.reason == NEVER_SATISFIED:
        return End(Outcome.RELEASED, now)
    never_ran = job.state in (JobState.CANCELLED, JobState.FORGOTTEN) and ended.last_line is None
    if never_ran and (failed.for_all or attempt.position in failed.positions):
        return End(Outcome.RELEASED, now)  # Slurm cancels such a job, and does not remember why
    if not entry.batch.packed or job.state is JobState.CANCELLED:
        return None
    if entry.started and (entry.batch.share is None or not entry.started.isdisjoint(entry.batch.positions(job.index))):
        return End(Outcome.RELEASED, now)  # a packed job that ran other tasks passes the rest on
    if job.index in entry.left:
        return End(Outcome.RELEASED, now, Reason.STARTUP, f"job {job.id} left without taking a task")
    return None


def failed_dependencies(records: Records, queue: Queue, entry: Entry) -> FailedDependencies:
    positions: set[int] = set()
    for wait in entry.batch.waits:
        parent = records.ledger(wait.step).entries.get(wait.number)
        if parent is None:
            return FailedDependencies(for_all=True)
        failed = {attempt.position for attempt in parent.attempts() if attempt.end and not attempt.succeeded}
        # A job can also be killed after it has recorded its success.
        failed |= {job.index for job in queue.jobs_of(parent) if not job.alive and job.state is not JobState.COMPLETED}
        if wait.kind is Dependency.OK and failed:
            return FailedDependencies(for_all=True)
        if wait.kind is Dependency.CORRESPONDING:
            positions |= failed
    return FailedDependencies(positions=positions)
