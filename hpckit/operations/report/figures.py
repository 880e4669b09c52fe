"""A run's report as plain data. A figure that was not measured is None, and a total is None if any part of it is."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict
from typing import Any

from hpckit.engine.state import RunState
from hpckit.model.resources import Needs
from hpckit.model.units import MIB, human_time, plural, slurm_size
from hpckit.operations.report.jobs import Holding, JobUse, holding_of, holdings, jobs_of
from hpckit.operations.report.training import training_json
from hpckit.records.plan import StepPlan
from hpckit.records.usage import Point, Usage
from hpckit.views.functions import Functions

#: What a suggested request adds to the peak of memory, and to the longest task.
MEMORY_MARGIN = 1.25
TIME_MARGIN = 1.5
#: A Dask worker starts to spill at about half of its share.
DASK_MEMORY_MARGIN = 2
#: Below this mean use, a step's GPUs are flagged.
LOW_USE = 0.1


def report_json(state: RunState) -> dict[str, Any]:
    jobs, rates = jobs_of(state), state.plan.profile.rates
    steps: dict[str, Any] = {}
    for name, tasks in state.tasks.items():
        step, own = state.plan.steps[name], [job for job in jobs if job.step == name]
        ready = [job.ended for job in jobs if job.step in step.parents]
        steps[name] = {
            "state": state.state_of(name),
            "tasks": len(step.tasks),
            "attempts": sum(task.attempts * task.size for task in tasks),
            "after": list(step.upstream),
            **_totals(own, [holding_of(job) for job in own], rates),
            **(_use(own) if own else {}),
            "suggested": _suggest(step, own) if own and all(task.state == "succeeded" for task in tasks) else None,
            "warnings": _warnings(own, state.plan.profile.idle_gpu),
            "jobs": [_job_json(job, ready) for job in own],
            "training": training_json(state, name, ready),
        }
        if step.is_fed:
            steps[name]["functions"] = Functions(state).counts(name)
    began = min((job.submitted for job in jobs), default=None)
    return {
        "run": state.run.name,
        "dir": str(state.run.path),
        "state": state.state,
        "site": state.plan.cluster,
        "began": began,
        "seconds": began and max(job.ended for job in jobs) - began,
        **_totals(jobs, holdings(state.run, jobs), rates),
        "currency": state.plan.profile.currency,
        "steps": steps,
    }


def _totals(jobs: Sequence[JobUse], held: Sequence[Holding], rates: Mapping[str, float]) -> dict[str, Any]:
    joules = _sum(gpu.energy for job in jobs for usage in job.usage for gpu in usage.gpus)
    joules = joules if any(job.gpus for job in jobs) else 0
    complete = all(len(job.usage) == job.shape.nodes for job in jobs if job.gpus)
    amounts = {
        "gpu_hour": sum(own.gpus * own.hours for own in held),
        "cpu_hour": sum(own.cpus * own.hours for own in held),
        "node_hour": sum(own.nodes * own.hours for own in held),
        "kwh": joules / 3.6e6 if joules is not None and complete else None,
    }
    return {
        **{f"{unit}s": amount for unit, amount in amounts.items() if unit != "kwh"},
        "lost_gpu_hours": sum(job.gpus * job.hours * job.lost for job in jobs),
        "energy_kwh": amounts["kwh"],
        "cost": _sum(None if (amount := amounts[unit]) is None else amount * rate for unit, rate in rates.items()),
    }


def _use(jobs: Sequence[JobUse]) -> dict[str, Any]:
    shape, usages = jobs[-1].shape, [usage for job in jobs for usage in job.usage]
    memory = _peak(_sum(usage.memory for usage in job.usage) for job in jobs)
    gpus = [(gpu, usage.time - usage.began) for usage in usages for gpu in usage.gpus]
    timed = [(gpu.use, span) for gpu, span in gpus if gpu.use is not None and span]
    return {
        "requested": {
            "gpus": jobs[-1].gpus,
            "cpus": jobs[-1].cpus,
            "memory": shape.memory and shape.memory * shape.slots * shape.nodes,
            "time": shape.task_time or shape.time,
        },
        "used": {
            "gpu_use": sum(use * span for use, span in timed) / sum(span for _, span in timed) if timed else None,
            "gpu_memory": _peak(gpu.memory for gpu, _ in gpus),
            "cpus": _mean_cpus(jobs),
            "memory": memory,
            "time": max(job.longest_task for job in jobs),
        },
        "storage": {
            **{key: _sum(getattr(usage, key) for usage in usages) for key in ("read", "written")},
            **{f"peak_{key}_rate": _peak(_rate(job.usage, key) for job in jobs) for key in ("read", "written")},
        },
    }


def _mean_cpus(jobs: Sequence[JobUse]) -> float | None:
    measured = [job for job in jobs if job.usage and all(usage.cpu is not None for usage in job.usage)]
    seconds = sum(job.hours * 3600 for job in measured)
    return sum(usage.cpu or 0 for job in measured for usage in job.usage) / seconds if seconds >= 1 else None


def _suggest(step: StepPlan, jobs: Sequence[JobUse]) -> dict[str, Any] | None:
    """The step's own resources, with what was measured laid over them. None if they vary with its sweep."""
    if len(step.variants) > 1:
        return None
    shape, spelt = (
        jobs[-1].shape,
        {"memory": slurm_size, "gpu_memory": slurm_size, "time": human_time, "patience": human_time, "sbatch": dict},
    )
    given = {key: value for key, value in vars(step.variants[0].needs).items() if value != getattr(Needs(), key)}
    suggested = {key: spelt[key](value) if key in spelt else value for key, value in given.items()}  # type: ignore[operator]
    if (cpus := _mean_cpus(jobs)) is not None and shape.launch != "dask":
        suggested["cpus"] = min(max(math.ceil(cpus / (shape.processes * shape.slots) * 1.2), 1), shape.cpus)
    # Tasks that share a job peak at different times, so the largest of them counts too.
    shares = (
        max(
            usage.memory / (job.shape.processes_per_node * job.shape.slots),
            (usage.largest or 0) * (shape.launch == "single"),
        )
        for job in jobs
        for usage in job.usage
        if usage.memory
    )
    if memory := _peak(shares):
        margin = DASK_MEMORY_MARGIN if shape.launch == "dask" else MEMORY_MARGIN
        suggested["memory"] = slurm_size(_round_up(memory * margin / MIB, 64) * MIB)
    if not any(job.state == "paused" for job in jobs):
        longest = max(job.longest_task for job in jobs)
        suggested["time"] = human_time(_round_up(longest * TIME_MARGIN / 60 + 1, 1) * 60)
    return suggested


def _rate(usages: Iterable[Usage], counter: str) -> float | None:
    """The sum of each node's fastest stretch between two samples, in bytes a second."""

    def fastest(usage: Usage) -> float | None:
        index = Point._fields.index(counter)
        counts = [(usage.began, 0.0), *((point[0] or 0, point[index] or 0) for point in usage.points)]
        if len(counts) > 2 and counts[-1][0] - counts[-2][0] < 0.2:
            del counts[-2]  # the last sample may come at once after the one before it
        return _peak((b[1] - a[1]) / (b[0] - a[0]) for a, b in itertools.pairwise(counts) if b[0] > a[0])

    return _sum(map(fastest, usages))


def _warnings(jobs: Sequence[JobUse], idle_limit: int) -> list[str]:
    found = []
    gpus = [(usage, gpu) for job in jobs for usage in job.usage for gpu in usage.gpus]
    for usage, gpu in gpus:
        if gpu.errors:
            found.append(f"GPU {gpu.id} on {usage.node} had {plural(gpu.errors, 'uncorrected memory error')}")
        if (gpu.longest_idle or 0) >= idle_limit:
            found.append(f"GPU {gpu.id} on {usage.node} sat idle for {human_time(gpu.longest_idle or 0)}")
        elif gpu.use is not None and gpu.use < LOW_USE and usage.time - usage.began > 5:
            found.append(f"GPU {gpu.id} on {usage.node} was idle most of the time: {gpu.use:.0%} used")
    return found[:8] + [f"and {len(found) - 8:,} more such"] * (len(found) > 8)


def _job_json(job: JobUse, parents_ended: Sequence[float]) -> dict[str, Any]:
    ready = max([job.submitted, *(moment for moment in parents_ended if moment <= job.began + 1)])
    return {
        **{key: getattr(job, key) for key in ("id", "state", "reason", "tasks", "submitted", "began", "ended", "gpus")},
        "retry": job.is_retry,
        "ready": min(ready, job.began),
        "partition": job.shape.partition,
        "nodes": list(job.nodes),
        "usage": [{key: value for key, value in asdict(usage).items() if key != "points"} for usage in job.usage],
    }


def _sum(values: Iterable[float | None]) -> float | None:
    listed = list(values)
    return sum(value or 0 for value in listed) if listed and None not in listed else None


def _peak(values: Iterable[float | None]) -> float | None:
    return max((value for value in values if value is not None), default=None)


def _round_up(amount: float, least: int) -> int:
    """To a multiple of `least`, and to about two significant binary digits more, so that it reads well."""
    unit = max(least, 2 ** max(int(math.log2(max(amount, 1))) - 2, 0))
    return math.ceil(amount / unit) * unit
