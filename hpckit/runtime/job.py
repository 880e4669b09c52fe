"""What a job does: prove that it is its batch's one job, run its slots, and advance the run if that is needed."""

from __future__ import annotations

import contextlib
import gc
import mmap
import os
import sys
import time
from dataclasses import replace
from functools import partial

from hpckit.backends import open_run_backend
from hpckit.backends.allocation import Allocation, current_allocation
from hpckit.backends.base import INNER_JOB, Backend
from hpckit.model.errors import HpckitError, UnreachableError
from hpckit.node import telemetry
from hpckit.node.binding import Share, apply_binding, assume_gpus
from hpckit.node.children import Children
from hpckit.node.signals import Signals, fork
from hpckit.placement.choose import rank_order, route_of, spans
from hpckit.records import feed, files, ledger, revisions
from hpckit.records.attempt import End, Outcome, Reason, Start, Workspace
from hpckit.records.batch import Pool, Receipt
from hpckit.records.layout import RunDir
from hpckit.records.reading import read_records, read_request
from hpckit.records.tasks import FOLD_ABOVE
from hpckit.runtime import scratch
from hpckit.runtime.alone import as_if_alone
from hpckit.runtime.books import JournalBook
from hpckit.runtime.launch import gpu_fault
from hpckit.runtime.preemption import Preemption
from hpckit.runtime.slot import Slot
from hpckit.runtime.task import Task

#: Seconds for which a helper keeps trying while Slurm does not answer, or a submission is in doubt.
HELPER_PATIENCE = 240
#: Each attempt replaces it with its own.
_UNCHOSEN = Workspace("", "")


def run_job(run: RunDir, step: str, number: int, token: str) -> int:
    began, allocation = time.time(), current_allocation()
    task = Task.open(run, step, number)
    if task.batch.token != token or not holds_receipt(task, allocation):
        print("hpckit: another job has this work", file=sys.stderr)
        return 1
    task = await_tasks(task)
    batch, plan = task.batch, task.plan
    if not batch.positions(allocation.index):
        return 0  # it stood by for more tasks than there are
    assume_gpus(batch.shape, plan.profile)
    backend = open_run_backend(plan.backend, plan.profile, run)
    deadline = None if plan.backend == "local" else allocation.deadline or began + -(-batch.shape.time // 60) * 60
    preemption = Preemption(batch.shape.preemptible and plan.backend != "local")
    start = describe_start(task, allocation, backend)
    slot = Slot(task, start, deadline, mmap.mmap(-1, batch.shape.slots), preemption=preemption)
    task.dir.training.mkdir(exist_ok=True)
    if task.step.code and task.step.parents:
        from hpckit.code.links import link_new_siblings

        planned, copy = task.step, run.code(task.step.code)
        link_new_siblings(copy, planned.code_folders, planned.guarded_roots, planned.private_files)
    dismissed = _dismiss_timer(task, backend)
    node = allocation.nodes[0]
    with telemetry.finishing(task.start_sampler(allocation.index, node)), preemption.watching(node):
        succeeded = _gpus_work(slot) and _run_slots(slot)
    if task.step.scratch:
        scratch.clear(task, allocation.nodes)
    if not dismissed:
        _dismiss_timer(task, backend)  # its submitter may have noted it meanwhile
    if slot.cut_short and task.step.is_fed:
        feed.close_tail(run, task.dir)  # later calls must not share this job's fate
    if not slot.cut_short and leave(task, allocation.index):
        advance_from_job(run, patience=0)
    return 0 if succeeded else 1


def await_tasks(task: Task) -> Task:
    """A standby job starts once all before it have ended. If none of those gave its batch the tasks, it does so."""
    deadline, is_first = time.monotonic() + task.plan.profile.file_latency, True
    while task.batch.standby and (is_first or time.monotonic() < deadline):
        time.sleep(0 if is_first else task.plan.profile.poll_interval)
        advance_from_job(task.run, patience=0)
        task, is_first = Task.open(task.run, task.batch.step, task.batch.number), False
    if task.batch.standby:
        # This job is leaving, so the batch must not be given a task for it afterwards.
        files.claim(task.dir.filling, replace(task.batch, standby=None))
        return Task.open(task.run, task.batch.step, task.batch.number)
    return task


def leave(task: Task, job: int) -> bool:
    """Say that a job takes no further task. Gives True if the run would stall unless it is advanced now."""
    if task.batch.packed:
        task.dir.left(job).touch()
    # An edit may have put work behind this batch since it was submitted.
    followup = task.batch.followup or revisions.last_revision(task.run) > task.batch.revision
    followup = followup or task.run.backlog.exists()
    if task.plan.backend == "local" or not (task.plan.profile.submit_from_nodes or followup):
        return False
    if task.step.is_fed:
        return True  # other tasks may be waiting for this worker's place
    entry = ledger.read_entry(task.run, task.batch.step, task.batch.number)
    entry.is_folded = entry.batch.journaled
    if not entry.batch.packed and len(entry.batch.keys) > 1 and not ledger.has_all_ends(entry):
        return False  # each job of a large array would read the ends of all the others
    ledger.refresh(task.run, entry)
    if entry.finished:
        return followup or entry.has_failures
    if (entry.closing or entry.given_up) and task.step.max_failures:
        return True  # the jobs that are still queued have nothing to do
    return entry.has_unclaimed_tasks or len(entry.left) == entry.batch.jobs


def advance_from_job(run: RunDir, now: float = 0, patience: float = HELPER_PATIENCE) -> int:
    from hpckit.engine.advance import advance
    from hpckit.engine.observe import backend_of

    request, deadline = read_request(run), time.monotonic() + patience
    while True:
        try:
            state = advance(run, backend_of(request), now=now, may_submit=request.plan.profile.submit_from_nodes)
        except HpckitError as error:
            print(f"hpckit: could not advance the run from this node: {error}", file=sys.stderr)
            if not isinstance(error, UnreachableError) or time.monotonic() > deadline:
                return error.exit_code
        else:
            # A job may have been killed as it submitted, and nobody else would be there when its grace is over.
            if not state.has_submission_in_doubt or time.monotonic() >= deadline:
                return 0
        time.sleep(request.plan.profile.poll_interval)


def mend_from_job(run: RunDir) -> int:
    """Advance the run if one of its jobs has died. The queue's answer is shared with all who watch."""
    from hpckit.engine.assess import assess
    from hpckit.engine.observe import backend_of, observe

    records = read_records(run, fold_above=FOLD_ABOVE)
    queue = observe(records, backend_of(records), records.plan.profile.poll_interval)
    return advance_from_job(run, patience=0) if assess(records, queue, time.time(), patient=True).settlements else 0


def holds_receipt(task: Task, allocation: Allocation) -> bool:
    """Whether this is its batch's one job."""
    receipt = files.read_intact(task.dir.receipt, Receipt)
    if receipt is None:
        is_elsewhere = allocation.cluster not in ("", task.plan.cluster)
        job = f"{allocation.job};{allocation.cluster}" if is_elsewhere else allocation.job
        receipt = ledger.claim_receipt(task.dir, Receipt(job, time=time.time()))
    return (receipt.job or "").partition(";")[0] == allocation.job


def _dismiss_timer(task: Task, backend: Backend) -> bool:
    """Cancel the helper that was to look at this job's pool."""
    pool = files.read_intact(task.dir.pool, Pool) if task.batch.shape.placement != "any" else None
    if pool and pool.helper:
        with contextlib.suppress(UnreachableError):
            backend.cancel([(pool.helper, None)])
    return pool is not None


def describe_start(task: Task, allocation: Allocation, backend: Backend) -> Start:
    """The job's nodes in rank order, and the spans that it was granted."""
    if task.plan.profile.allocation:
        site = backend.site()
        ordered = rank_order(list(site.nodes), route_of(site.topology("local"), site.nodes))
        return Start(0, allocation.index, _UNCHOSEN, tuple(ordered[: task.batch.shape.nodes]))
    if len(allocation.nodes) > 1:
        with contextlib.suppress(HpckitError):  # the job can run in Slurm's own order
            topology = backend.site().topology(os.environ.get("SLURM_JOB_PARTITION", task.batch.shape.partition))
            routed = route_of(topology, allocation.nodes)
            nodes = tuple(rank_order(allocation.nodes, routed))
            return Start(0, allocation.index, _UNCHOSEN, nodes, spans(routed.values()), topology.kind)
    return Start(0, allocation.index, _UNCHOSEN, allocation.nodes)


def _gpus_work(slot: Slot) -> bool:
    """On a bad node, fail one task, so that the retries exclude this node. Several nodes each check their own.

    A check that cannot be run fails every task, since no other job would fare better.
    """
    template = slot.template
    if template.batch.shape.launch != "single" or (fault := gpu_fault(template)) is None:
        return True
    with contextlib.closing(replace(slot, template=_for_slot(slot, 0)).open_book()) as book:
        for task in book.begin_each(lambda: not slot.signals.stopped):
            book.finish(task, fault, is_quiet=True)
            if fault.node:
                break
    return False


def _for_slot(slot: Slot, index: int) -> Task:
    template = slot.template
    return replace(template, worker=f"{slot.start.job}.{index}") if template.batch.journaled else template


def _run_slots(slot: Slot) -> bool:
    batch = slot.template.batch
    shape = batch.shape
    gc.freeze()  # a collection in a forked task would copy every page of the plan

    def work(index: int) -> int:
        slot.template = _for_slot(slot, index)
        own = replace(slot, index=index, signals=Signals()) if shape.slots > 1 else slot
        if shape.launch == "single":
            apply_binding(Share(index, shape.slots, shape.cpus), together=False)
        is_shared = batch.packed or (shape.launch == "single" and INNER_JOB in os.environ)
        if is_shared and own.template.plan.backend != "local":
            as_if_alone(shape, slot.start.nodes[0], own.template.dir.path / f"job-{slot.start.job}.{index}")
        if batch.journaled and own.template.step.warm:
            from hpckit.runtime.warm import supervise

            return 0 if supervise(own) else 1
        return 0 if own.work() else 1

    if shape.slots == 1:
        return work(0) == 0
    indices = {fork(partial(work, index)): index for index in range(shape.slots)}
    slots, all_succeeded = Children(indices, slot.signals), True
    while slots.running:
        for pid, code in slots.wait().items():
            all_succeeded &= code == 0
            if code and batch.journaled and not slot.signals.await_stop(1 if code < 0 else 0):
                _close_for(slot, indices[pid])
    return all_succeeded


def _close_for(slot: Slot, index: int) -> None:
    """A worker may have died by itself. Its task then fails, and the rest of its range is given back."""
    with contextlib.closing(JournalBook(_for_slot(slot, index), slot.start)) as book:
        if book.interrupted:
            end = End(Outcome.FAILED, time.time(), Reason.UNKNOWN, "the process that watched it was killed")
            book.finish(book.interrupted, end, is_quiet=True)
        book.give_back()
