"""A plan as JSON and as text."""

from __future__ import annotations

import os
import time
from collections import Counter
from typing import TYPE_CHECKING, Any

from hpckit.backends.slurm.script import render
from hpckit.engine.drafts import Draft
from hpckit.model.params import is_url
from hpckit.model.units import human_size, human_time, plural
from hpckit.placement import hostlist
from hpckit.placement.choose import describe_spans
from hpckit.planning.kernels import device_note
from hpckit.planning.place import ESTIMATE_SLACK, spans_of
from hpckit.planning.scope import Scope

if TYPE_CHECKING:
    from hpckit.engine.prepare import Plan

#: The text shows this many jobs of a step.
MAX_SHOWN = 4


def plan_json(plan: Plan) -> dict[str, Any]:
    state = plan.state
    return {
        "run": state.run.name,
        "dir": str(state.run.path),
        "site": plan.site.name,
        "backend": plan.site.backend,
        "params": dict(state.plan.params),
        "gpu_hours": round(plan.gpu_hours, 3),
        "notes": plan_notes(plan),
        "steps": {
            name: {
                "tasks": len(tasks),
                "reasons": dict(plan.reasons[name]),
                "kept": dict(Counter(task.state for task in tasks if not task.due)),
                "jobs": [_job_json(plan, job) for job in plan.jobs if job.step == name],
            }
            for name, tasks in state.tasks.items()
        },
    }


def describe_plan(plan: Plan) -> str:
    data = plan_json(plan)
    where = "this machine" if data["backend"] == "local" else data["site"]
    lines = [f"run {data['run']}, on {where}"]
    for name, step in data["steps"].items():
        counts = [f"{count:,} to run ({reason})" for reason, count in step["reasons"].items()]
        counts += [f"{count:,} {state}" for state, count in step["kept"].items()]
        lines += ["", f"{name}: {plural(step['tasks'], 'task')}, {', '.join(counts)}"]
        for job in step["jobs"][:MAX_SHOWN]:
            lines += [f"  {job['summary']}", *(f"    {line}" for line in job["explanation"])]
        if rest := step["jobs"][MAX_SHOWN:]:
            lines.append(f"  and {plural(len(rest), 'more submission')}")
    jobs = plural(sum(job.pack.jobs for job in plan.jobs), "job")
    cost = f", at most {plan.gpu_hours:,.2f} GPU-hours" if plan.gpu_hours and data["backend"] != "local" else ""
    lines += ["", f"{jobs}{cost}" if plan.jobs else "nothing to submit", *(f"note: {note}" for note in data["notes"])]
    return "\n".join(lines)


def _job_json(plan: Plan, job: Draft) -> dict[str, Any]:
    shape, estimate = job.pack.fit.shape, plan.estimates.get((job.step, job.number))
    return {
        "tasks": len(job.pack.indices),
        "jobs": job.pack.jobs,
        "partition": shape.partition,
        "nodes": shape.nodes,
        "gpus_per_node": shape.gpus_per_node * shape.slots,
        "processes": shape.processes * shape.slots,
        "cpus": shape.cpus,
        "memory": shape.memory and shape.memory * shape.slots,
        "time": shape.time,
        "placement": job.placement.mode,
        "aim": list(job.placement.aim),
        "pool": hostlist.describe(job.placement.choice.pool) if job.placement.choice else None,
        "after": sorted({wait.step for wait in job.waits}),
        "start": estimate.start if estimate and not job.waits else None,
        "summary": _summary(plan, job),
        "explanation": _explanation(plan, job),
        "script": render(job.request),
    }


def _summary(plan: Plan, job: Draft) -> str:
    shape = job.pack.fit.shape
    if plan.site.backend == "local":
        return f"{plural(job.pack.jobs, 'job')} of {plural(shape.processes * shape.slots, 'process', 'processes')}"
    each = [plural(shape.gpus_per_node * shape.slots, "GPU")] if shape.gpus_per_node else []
    each.append(plural(shape.cpus * shape.processes_per_node * shape.slots, "CPU"))
    each += [human_size(shape.memory * shape.slots)] if shape.memory else []
    packed = f" for {plural(len(job.pack.indices), 'packed task')}" if job.pack.share != 1 else ""
    nodes = f"{plural(shape.nodes, 'node')} with {', '.join(each)}{' each' if shape.nodes > 1 else ''}"
    return f"{plural(job.pack.jobs, 'job')}{packed} on {shape.partition}: {nodes}, up to {human_time(shape.time)}"


def _explanation(plan: Plan, job: Draft) -> list[str]:
    fit, placement = job.pack.fit, job.placement
    lines = [f"{key}: {why}" for key in ("partition", "nodes", "gpus") if (why := fit.reasons.get(key))]
    kind = plan.site.topology(fit.partition.name).kind
    if placement.aim:
        lines.append(f"placement: {placement.mode}, aiming at {describe_spans(placement.aim, kind)}")
        lines += (f"--{hint.name}={hint.value}: {hint.reason}" for hint in placement.directives)
    lines += (*placement.notes, *fit.notes)
    estimate = plan.estimates.get((job.step, job.number))
    if placement.aim and not job.waits and (plain := job.plain or (None if placement.exclude else estimate)):
        spanned = describe_spans(spans_of(plain.nodes, fit, plan.site), kind)
        lines.append(f"plain sbatch would get {hostlist.abridge(plain.nodes)}, on {spanned}")
    if job.waits:
        lines.append(f"starts after {', '.join(sorted({wait.step for wait in job.waits}))}")
    elif not estimate and fit.short_of_nodes(plan.site):
        lines.append("it has to wait for nodes that are down, drained or reserved")
    elif estimate:
        wait = estimate.start - time.time()
        lines.append(f"Slurm expects it to start {'now' if wait < ESTIMATE_SLACK else f'in {human_time(wait)}'}")
    return lines


def plan_notes(plan: Plan) -> list[str]:
    site, state = plan.site, plan.state
    notes = []
    if plan.helperless:
        notes.append(f"{plan.helperless}, so a retry may wait for the next `hpckit wait`, `submit` or `tick`")
    if site.max_jobs and sum(job.pack.jobs for job in plan.jobs) >= site.max_jobs:
        notes.append(f"you may queue {plural(site.max_jobs, 'job')} at once; the rest follow as these end")
    if failed := sum(task.state == "failed" for tasks in state.tasks.values() for task in tasks):
        notes.append(f"{plural(failed, 'task')} failed; `hpckit retry {state.run.name}` runs such tasks again")
    for job in plan.jobs:
        note = device_note(job.pack.fit, Scope(state.run, state.plan, state.plan.steps[job.step], job.pack.indices[0]))
        if note and note not in notes:
            notes.append(note)
    notes += [f"{name}: {sentence}" for name, step in state.plan.steps.items() for sentence in step.unseen]
    for name, value in state.plan.params.items():
        if name in plan.paths and value and not is_url(value) and not os.path.exists(value):
            notes.append(f"the param {name} is {value}, which does not exist yet")
        if isinstance(value, str) and value in plan.secrets:
            notes.append(f"by its name the param {name} is a credential: it is not stored, and a change reruns nothing")
    return notes
