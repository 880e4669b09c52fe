"""Decides how an attempt ended when its job left no record of that."""

from __future__ import annotations

from hpckit.engine.state import RunState
from hpckit.model.units import human_size, human_time
from hpckit.records.batch import End, Job, Shape
from hpckit.records.ledger import Attempt
from hpckit.records.logs import tail


def out_of_memory(shape: Shape, now: float) -> End:
    held = f" with {human_size(shape.memory)} on each node" if shape.memory else ""
    return End("failed", now, "out_of_memory", f"ran out of memory{held}")


def out_of_time(shape: Shape, saves: bool, now: float) -> End:
    message = f"reached its time limit of {human_time(shape.task_time or max(shape.time, 60))}"
    return End("paused" if saves else "failed", now, "timeout", message)


def verdict(state: RunState, attempt: Attempt, job: Job, cancelled: bool, now: float) -> End:
    entry = attempt.entry
    start = attempt.read_start()
    if cancelled:
        return End("cancelled", now, message="the run was cancelled")
    if start and start.job is None:
        return End("released", now)
    shape = entry.batch.shape
    nodes = start.nodes if start else ()
    node = nodes[0] if len(nodes) == 1 else job.nodes if shape.nodes == 1 and job.nodes else None
    if job.state == "node_failure":
        message = f"the node {node} failed" if node else "one of its nodes failed"
        return End("failed" if start else "released", now, "node_failure", message, node)
    if not start and _never_had_its_turn(state, attempt, job):
        return End("released", now)
    if job.state == "cancelled":
        return End("cancelled", now, message=f"job {job.id} was cancelled")
    if job.state == "preempted":
        return End("paused", now, "preempted", f"job {job.id} was preempted")
    if job.state == "out_of_memory":
        return out_of_memory(shape, now)
    if job.state == "timeout":
        step = state.run.read_plan(entry.batch.plan).steps[entry.batch.step]
        return out_of_time(shape, step.checkpoint is not None, now)
    log = entry.dir.job_log(job.index)
    if start:
        return End("failed", now, "unknown", f"job {job.id} died for an unknown reason; it may have been killed")
    if log.exists():
        return End(
            "failed", now, "startup", f"job {job.id} ended before the task began: {tail(log, 1) or 'its log is empty'}"
        )
    if job.state == "forgotten":
        return End(
            "cancelled", now, "unknown", f"job {job.id} left the queue without running; it was probably cancelled"
        )
    return End("failed", now, "startup", f"job {job.id} wrote no log: can the compute nodes write to {state.run.path}?")


def _never_had_its_turn(state: RunState, attempt: Attempt, job: Job) -> bool:
    entry = attempt.entry
    if job.state in ("preempted", "lost") or job.reason == "DependencyNeverSatisfied":
        return True
    if job.state in ("cancelled", "forgotten") and not entry.dir.job_log(job.index).exists():
        # Slurm cancels a job whose dependency failed, and does not remember why.
        for wait in entry.batch.waits:
            parent = state.entries[wait.step][wait.number - 1]
            if wait.kind == "afterok" and parent.troubled:
                return True
            if wait.kind == "aftercorr" and parent.outcome(attempt.position) not in (None, "succeeded"):
                return True
    if not entry.batch.packed or job.state == "cancelled":
        return False
    # A packed job that ran other tasks passes the rest on.
    share = entry.batch.positions(job.index)
    return any(position in share for position in entry.started)
