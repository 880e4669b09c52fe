"""What a plan says of a group's job: its size, and what it holds idle."""

from __future__ import annotations

import time
from collections.abc import Iterator
from typing import Any

from hpckit.backends.slurm.script import render
from hpckit.engine.hosts import HostDraft
from hpckit.engine.prepare import Proposal
from hpckit.model.units import human_size, human_time, plural
from hpckit.planning.groups import members
from hpckit.planning.hosting import amount_of
from hpckit.planning.place import ESTIMATE_SLACK


def count_jobs(plan: Proposal) -> tuple[int, int]:
    """Slurm's jobs: those that are submitted now, and the most that are later."""
    now = sum(job.pack.jobs for job in plan.jobs if not job.group)
    later = sum(job.pack.jobs for job in plan.later if not job.group)
    starting = {job.group for job in plan.jobs if job.group}
    return now + len(starting), later + len(plan.hosts) - len(starting)


def group_json(plan: Proposal, host: HostDraft) -> dict[str, Any]:
    shape, steps = host.fit.shape, members(plan.state.plan, host.folder.group)
    names = [step.name for step in steps]
    awaited = {wait.step for job in (*plan.jobs, *plan.later) if job.step in names for wait in job.waits}
    after, idle = sorted(awaited.difference(names)), list(_idle(host))
    idle_gpu_hours = sum(own["gpus"] * own["time"] for own in idle) / 3600
    return {
        "steps": names,
        "partition": shape.partition,
        "nodes": shape.nodes,
        "gpus_per_node": shape.gpus_per_node,
        "cpus_per_node": shape.cpus,
        "memory": shape.memory,
        "time": shape.time,
        "after": after,
        "gpu_hours": round(host.gpu_hours, 3),
        "idle": idle,
        "idle_gpu_hours": round(idle_gpu_hours, 3),
        "summary": _summary(host),
        "explanation": list(_explanation(host, after, idle, idle_gpu_hours)),
        "script": render(host.request),
    }


def _idle(host: HostDraft) -> Iterator[dict[str, Any]]:
    """For each step that does not fill the job, the mean of what it leaves unused if it runs alone."""
    shape = host.fit.shape
    for load in host.loads:
        used, inner = amount_of(load.fit.shape), load.fit.shape
        seconds = load.seconds(shape)
        nodes_in_use = load.jobs * inner.nodes * inner.time * load.rounds / seconds
        gpus = round(host.request.gpus - used.gpus * nodes_in_use, 2)
        cpus = round(host.request.cpus - used.cpus * nodes_in_use, 2)
        if gpus or cpus:
            yield {"step": load.step, "gpus": gpus, "cpus": cpus, "time": seconds}


def _summary(host: HostDraft) -> str:
    shape = host.fit.shape
    each = [plural(shape.cpus, "CPU")]
    if shape.gpus_per_node:
        each.insert(0, plural(shape.gpus_per_node, "GPU"))
    if shape.memory:
        each.append(human_size(shape.memory))
    nodes = f"{plural(shape.nodes, 'node')} with {', '.join(each)}{' each' if shape.nodes > 1 else ''}"
    return f"1 job on {shape.partition}: {nodes}, up to {human_time(shape.time)}"


def _explanation(host: HostDraft, after: list[str], idle: list[dict[str, Any]], gpu_hours: float) -> Iterator[str]:
    yield f"time: {host.fit.reasons['time']}"
    for own in idle:
        unused = [f"{own['cpus']:g} of {plural(host.request.cpus, 'CPU')}"] if own["cpus"] else []
        if own["gpus"]:
            unused.insert(0, f"{own['gpus']:g} of {plural(host.request.gpus, 'GPU')}")
        yield f"idle during {own['step']}: {' and '.join(unused)}, for up to {human_time(own['time'])}"
    if gpu_hours:
        yield f"idle in all: up to {gpu_hours:,.2f} of {host.gpu_hours:,.2f} GPU-hours"
    if after:
        yield f"starts after {', '.join(after)}"
    elif host.estimate:
        wait = host.estimate.start - time.time()
        yield f"Slurm expects it to start {'now' if wait < ESTIMATE_SLACK else f'in {human_time(wait)}'}"
