"""A plan as JSON and as text."""

from __future__ import annotations

import time
from typing import Any

from hpckit.backends.slurm.script import render
from hpckit.engine import retention
from hpckit.engine.decide import is_restored
from hpckit.engine.drafts import Draft
from hpckit.engine.prepare import Proposal
from hpckit.engine.task import State
from hpckit.model.units import human_size, human_time, plural
from hpckit.placement import hostlist
from hpckit.placement.choose import describe_spans
from hpckit.planning.place import ESTIMATE_SLACK, spans_of
from hpckit.views.groups import count_jobs, group_json
from hpckit.views.notes import plan_notes
from hpckit.views.status import count_tasks
from hpckit.views.tallies import describe_counts, describe_effects, describe_size

#: The text shows this many jobs of a step.
MAX_SHOWN = 4


def plan_json(plan: Proposal) -> dict[str, Any]:
    state = plan.state
    return {
        "run": state.run.name,
        "dir": str(state.run.path),
        "site": plan.site.name,
        "backend": plan.site.backend,
        "params": dict(state.plan.params),
        "gpu_hours": round(plan.gpu_hours, 3),
        "gpu_hours_saved": round(sum(h.offer.gpu_hours for hits in plan.changes.hits.values() for h in hits), 3),
        "notes": plan_notes(plan),
        "steps": {name: _step_json(plan, name) for name in state.tasks},
        "groups": {host.folder.group: group_json(plan, host) for host in plan.hosts},
    }


def _step_json(plan: Proposal, name: str) -> dict[str, Any]:
    state, step = plan.state, plan.state.plan.steps[name]
    tasks, waiting = state.tasks[name], None if name in plan.changes.unlisted else state.unexpanded.get(name)
    is_to_come = waiting is not None and waiting.state is State.PENDING
    return {
        "tasks": len(step.tasks),
        "max_tasks": step.late.bound if step.late and is_to_come else None,
        "max_rounds": step.rounds,
        "group": step.group,
        "message": waiting.message if waiting else "",
        "reasons": dict(plan.reasons[name]),
        "undecided": sum(task.is_undecided for task in tasks),
        "kept": dict(count_tasks(task for task in tasks if not task.due and not task.is_undecided)),
        **_effects_json(plan, name),
        "jobs": [_job_json(plan, job) for job in plan.jobs if job.step == name],
        "later": [_job_json(plan, job) for job in plan.later if job.step == name],
    }


def describe_plan(plan: Proposal) -> str:
    data = plan_json(plan)
    where = "this machine" if data["backend"] == "local" else data["site"]
    lines = [f"run {data['run']}, on {where}"]
    for name, step in data["steps"].items():
        lines += ["", f"{name}: {describe_size(step)}, {describe_counts(step)}"]
        lines += (f"  {line}" for line in describe_effects(step))
        for job in step["jobs"][:MAX_SHOWN]:
            lines += [f"  {job['summary']}", *(f"    {line}" for line in job["explanation"])]
        if rest := step["jobs"][MAX_SHOWN:]:
            lines.append(f"  and {plural(len(rest), 'more submission')}")
        if step["later"]:
            rounds = ", for each round" if len(step["later"]) > 1 and step["max_rounds"] > 1 else ""
            lines.append(f"  later, at most {step['later'][0]['summary']}{rounds}")
    for name, group in data["groups"].items():
        lines += ["", f"group {name}: {', '.join(group['steps'])}", f"  {group['summary']}"]
        lines += (f"    {line}" for line in group["explanation"])
    now, later = count_jobs(plan)
    jobs = plural(now, "job")
    cost = f", at most {plan.gpu_hours:,.2f} GPU-hours" if plan.gpu_hours and data["backend"] != "local" else ""
    steps = plan.state.plan.steps.values()
    if cost and any(step.checkpoint or any(variant.retries for variant in step.variants) for step in steps):
        cost += " without retries or further slices"
    if later:
        jobs += f" now and up to {later:,} later"
    total = f"{jobs}{cost}" if plan.jobs or plan.later else "nothing to submit"
    if plan.changes.hits:
        total += f"; reuse saves {plural(sum(map(len, plan.changes.hits.values())), 'task')}"
    if data["gpu_hours_saved"]:
        total += f" and {data['gpu_hours_saved']:,.3f} GPU-hours"
    lines += ["", total, *(f"note: {note}" for note in data["notes"])]
    return "\n".join(lines)


def _effects_json(plan: Proposal, name: str) -> dict[str, Any]:
    """What becomes of a step's results."""
    tasks, keep = plan.state.tasks[name], plan.state.plan.steps[name].keep
    hits = plan.changes.hits.get(name, [])
    served = {hit.task.index for hit in hits}
    older = [retention.replaced_results(task) for task in tasks if task.due or task.index in served]
    return {
        "reused": [
            {
                "index": hit.task.index,
                "params": hit.task.task.params,
                "run": hit.offer.run.name,
                "gpu_hours": round(hit.offer.gpu_hours, 3),
            }
            for hit in hits
        ],
        "restored": sum(map(is_restored, tasks)),
        "replaced": sum(map(bool, older)),
        "deleted": sum(len(results[keep:]) for results in older),
    }


def _job_json(plan: Proposal, job: Draft) -> dict[str, Any]:
    shape, estimate = job.pack.fit.shape, plan.estimates.get((job.step, job.number))
    return {
        "tasks": len(job.pack.indices),
        "jobs": job.pack.jobs,
        "partition": job.pack.fit.partitions,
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
        "script": render(next((host.request for host in plan.hosts if host.folder.group == job.group), job.request)),
    }


def _summary(plan: Proposal, job: Draft) -> str:
    shape = job.pack.fit.shape
    if plan.site.backend == "local":
        return f"{plural(job.pack.jobs, 'job')} of {plural(shape.processes * shape.slots, 'process', 'processes')}"
    each = [plural(shape.gpus_per_node * shape.slots, "GPU")] if shape.gpus_per_node else []
    each.append(plural(shape.cpus * shape.processes_per_node * shape.slots, "CPU"))
    each += [human_size(shape.memory * shape.slots)] if shape.memory else []
    packed = f" for {plural(len(job.pack.indices), 'packed task')}" if job.pack.share != 1 else ""
    nodes = f"{plural(shape.nodes, 'node')} with {', '.join(each)}{' each' if shape.nodes > 1 else ''}"
    if job.group:
        tasks = plural(len(job.pack.indices), "task")
        return f"{tasks} in the job of the group {job.group}: {nodes}, up to {human_time(shape.time)}"
    partition = job.pack.fit.partitions or "the default partition"
    return f"{plural(job.pack.jobs, 'job')}{packed} on {partition}: {nodes}, up to {human_time(shape.time)}"


def _explanation(plan: Proposal, job: Draft) -> list[str]:
    fit, placement = job.pack.fit, job.placement
    lines = [f"{key}: {why}" for key in ("partition", "nodes", "gpus") if (why := fit.reasons.get(key))]
    kind = plan.site.topology(fit.partition.name).kind
    if placement.aim:
        lines.append(f"placement: {placement.mode}, aiming at {describe_spans(placement.aim, kind)}")
        lines += (f"--{hint.name}={hint.value}: {hint.reason}" for hint in placement.directives)
    lines += (*placement.notes, *fit.notes)
    estimate = plan.estimates.get((job.step, job.number))
    if estimate and estimate.partition and fit.partitions and estimate.partition not in fit.partitions.split(","):
        lines.append(f"the site's submit filter moves it to the partition {estimate.partition}")
    if placement.aim and not job.waits and (plain := job.plain or (None if placement.exclude else estimate)):
        spanned = describe_spans(spans_of(plain.nodes, fit, plan.site), kind)
        lines.append(f"plain sbatch would get {hostlist.abridge(plain.nodes)}, on {spanned}")
    if job.batch.standby and plan.state.plan.needs_standby:
        lines.append("queued beforehand, since jobs may not submit here; what is not needed is cancelled")
    if job.waits:
        lines.append(f"starts after {', '.join(sorted({wait.step for wait in job.waits}))}")
    elif not estimate and fit.short_of_nodes(plan.site):
        lines.append("it has to wait for nodes that are down, drained or reserved")
    elif estimate:
        wait = estimate.start - time.time()
        lines.append(f"Slurm expects it to start {'now' if wait < ESTIMATE_SLACK else f'in {human_time(wait)}'}")
    return lines
