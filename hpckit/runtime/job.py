"""What a job does: prove that it is its batch's one job, run its slots, and advance the run if that is needed."""

from __future__ import annotations

import contextlib
import gc
import mmap
import signal
import sys
import time
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from hpckit.backends import open_backend
from hpckit.backends.allocation import Allocation, current_allocation
from hpckit.backends.base import Backend
from hpckit.model.errors import HpckitError, UnreachableError
from hpckit.node import telemetry
from hpckit.node.binding import Share, apply_binding, assume_gpus
from hpckit.node.signals import Signals, fork, reap, send
from hpckit.placement.choose import rank_order, route_of, spans
from hpckit.records import files
from hpckit.records.batch import Pool, Receipt, Start
from hpckit.records.layout import RunDir
from hpckit.records.ledger import Entry
from hpckit.runtime import scratch
from hpckit.runtime.launch import gpu_fault
from hpckit.runtime.slot import Slot
from hpckit.runtime.task import Task

#: Seconds for which a helper keeps trying while Slurm does not answer.
HELPER_PATIENCE = 240


def run_job(run: RunDir, step: str, number: int, token: str) -> int:
    began, allocation = time.time(), current_allocation()
    task = Task.open(run, step, number, 0)
    batch, plan = task.batch, task.plan
    if batch.token != token or not _holds_receipt(task, allocation):
        print("hpckit: another job has this work", file=sys.stderr)
        return 1
    assume_gpus(batch.shape, plan.profile)
    backend = open_backend(plan.backend, plan.profile, run.local_jobs)
    deadline = None if plan.backend == "local" else allocation.deadline or began + -(-batch.shape.time // 60) * 60
    slot = Slot(task, backend, _describe_start(task, allocation, backend), deadline, mmap.mmap(-1, batch.shape.slots))
    own = list(batch.positions(allocation.index))
    # Jobs that pull from one list start far apart, so that they seldom reach for the same task.
    first = allocation.index * len(own) // batch.jobs if batch.share is None else 0
    own = own[first:] + own[:first]
    dismissed = _dismiss_timer(task, backend)
    with telemetry.finishing(task.start_sampler(allocation.index, allocation.nodes[0])):
        fine = _gpus_work(slot, own) and _run_slots(slot, own)
    if task.step.scratch:
        scratch.clear(task, allocation.nodes)
    if not dismissed:
        _dismiss_timer(task, backend)  # its submitter may have noted it meanwhile
    cut_short = slot.signals.stopped and not (deadline and slot.signals.stopped > deadline - 2)
    if batch.packed and not cut_short:
        task.dir.farewell(allocation.index).touch()
    if plan.backend != "local" and plan.profile.submit_from_nodes and not cut_short:
        entry = Entry(task.dir, batch).refresh()
        if (batch.followup or entry.troubled) if entry.finished else (entry.abandoned_by_its_jobs or entry.left_behind):
            advance_from_job(run, patience=0)
    return 0 if fine else 1


def advance_from_job(run: RunDir, now: float = 0, patience: float = HELPER_PATIENCE) -> int:
    from hpckit.engine.advance import advance

    plan, deadline = run.read_plan(run.read_head().plan), time.monotonic() + patience
    while True:
        try:
            advance(run, open_backend(plan.backend, plan.profile, run.local_jobs), now=now)
        except HpckitError as error:
            print(f"hpckit: could not advance the run from this node: {error}", file=sys.stderr)
            if not isinstance(error, UnreachableError) or time.monotonic() > deadline:
                return error.exit_code
            time.sleep(plan.profile.poll_interval)
        else:
            return 0


def _holds_receipt(task: Task, allocation: Allocation) -> bool:
    if not task.dir.receipt.exists():
        elsewhere = allocation.cluster not in ("", task.plan.cluster)
        files.claim(task.dir.receipt, Receipt(allocation.job + f";{allocation.cluster}" * elsewhere, time=time.time()))
    return (files.read_existing(task.dir.receipt, Receipt).job or "").partition(";")[0] == allocation.job


def _dismiss_timer(task: Task, backend: Backend) -> bool:
    """Cancel the helper that was to look at this job's pool."""
    pool = files.read(task.dir.pool, Pool) if task.batch.shape.placement != "any" else None
    if pool and pool.helper:
        with contextlib.suppress(UnreachableError):
            backend.cancel([(pool.helper, None)])
    return pool is not None


def _describe_start(task: Task, allocation: Allocation, backend: Backend) -> Start:
    """The job's nodes in rank order, and the spans that it was granted."""
    if task.plan.profile.allocation:
        site = backend.site()
        ordered = rank_order(list(site.nodes), route_of(site.topology("local"), site.nodes))
        return Start(0, allocation.index, tuple(ordered[: task.batch.shape.nodes]))
    if len(allocation.nodes) > 1:
        with contextlib.suppress(HpckitError):  # the job can run in Slurm's own order
            topology = backend.site().topology(task.batch.shape.partition)
            routed = route_of(topology, allocation.nodes)
            nodes = tuple(rank_order(allocation.nodes, routed))
            return Start(0, allocation.index, nodes, spans(routed.values()), topology.kind)
    return Start(0, allocation.index, allocation.nodes)


def _gpus_work(slot: Slot, positions: Sequence[int]) -> bool:
    """On a bad node one task takes the blame, which sends the others elsewhere. Several nodes each check their own."""
    template = slot.template
    if template.batch.shape.launch != "single" or (fault := gpu_fault(template)) is None:
        return True
    for position in positions:
        task = replace(template, position=position)
        if slot.claim(task):
            files.publish(task.mark("failed"), fault)
            break
    return False


def _run_slots(slot: Slot, positions: Sequence[int]) -> bool:
    shape = slot.template.batch.shape
    gc.freeze()  # a collection in a forked task would copy every page of the plan

    def work(index: int) -> int:
        own = replace(slot, index=index, signals=Signals()) if shape.slots > 1 else slot
        if shape.launch == "single":
            apply_binding(Share(index, shape.slots, shape.cpus), together=False)
        return 0 if own.work(positions) else 1

    if shape.slots == 1:
        return work(0) == 0
    running, fine, relayed = {fork(partial(work, index)) for index in range(shape.slots)}, True, False
    while running:
        if slot.signals.stopped and not relayed:
            relayed = True
            for pid in running:
                send(pid, signal.SIGTERM)
        for pid, code in (ended := reap(running)).items():
            running.remove(pid)
            fine &= code == 0
        if not ended:
            slot.signals.sleep(None)
    return fine
