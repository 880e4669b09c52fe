"""A run's state as the JSON of `hpckit status`, with the cause of each failure and of each wait in words."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from hpckit.engine.state import RunState, TaskState, summarise
from hpckit.placement.choose import describe_spans
from hpckit.planning.scope import Scope
from hpckit.records import files
from hpckit.records.batch import Progress
from hpckit.records.ledger import Attempt
from hpckit.records.logs import tail
from hpckit.records.plan import StepPlan
from hpckit.records.usage import Alert

#: Each detail costs a file, so in a larger step only the tasks that failed or are running get theirs.
MAX_DETAILED = 200
LOG_LINES = 10

_WAITING = {
    "None": "",
    "Resources": "waits for free nodes",
    "Priority": "waits behind jobs of higher priority",
    "Dependency": "waits for the steps before it",
    "BeginTime": "waits for its start time",
    "JobHeldUser": "is held; `scontrol release` lets it go",
    "JobHeldAdmin": "is held by an administrator",
    "JobArrayTaskLimit": "waits for other jobs of its array",
    "Licenses": "waits for a licence",
    "Reservation": "waits for its reservation",
    "PartitionDown": "waits because its partition is down",
    "PartitionTimeLimit": "asks for more time than its partition allows, and will not start",
    "PartitionNodeLimit": "asks for more nodes than its partition allows, and will not start",
    "ReqNodeNotAvail": "waits for nodes that are down, drained or reserved",
    "Nodes required": "waits for nodes that are down, drained or reserved",
    "QOS": "waits at a limit of its QOS",
    "Assoc": "waits at a limit of your account",
    "Max": "waits at a limit of your account",
}


def status_json(state: RunState) -> dict[str, Any]:
    plan = state.plan
    steps = {
        name: {
            "state": summarise(task.state for task in tasks),
            "tasks": [_task_json(state, plan.steps[name], task) for task in tasks],
            "warnings": alerts_of(state, name),
        }
        for name, tasks in state.tasks.items()
    }
    return {
        "run": state.run.name,
        "dir": str(state.run.path),
        "state": state.state,
        "workflow": state.head.source,
        "params": dict(plan.params),
        "versions": dict(plan.versions),
        "commit": plan.commit,
        "steps": steps,
    }


def logs_of(task: TaskState) -> list[Path]:
    """The log of each attempt, oldest first. A job that died before the task began left only its own log."""
    logs = []
    for attempt in task.own:
        folder, batch = attempt.entry.dir, attempt.entry.batch
        if (attempt.started and (log := folder.log(attempt.position)).exists()) or (
            attempt.outcome == "failed"
            and (log := folder.job_log(attempt.position // (batch.share or len(batch.keys)))).exists()
        ):
            logs.append(log)
    return logs


def alerts_of(state: RunState, step: str) -> list[str]:
    """What the step's running jobs have flagged."""
    alerts = []
    for entry in (entry for entry in state.entries.get(step, ()) if entry.started and not entry.finished):
        running = {str(job.index) for job in state.jobs_of(entry) if job.state == "running"}
        names = [n for n in files.list_folder(entry.dir.usages) if n.endswith(".alert") and n.split(".")[0] in running]
        alerts += [alert.message for name in sorted(names) if (alert := files.read(entry.dir.usages / name, Alert))]
    return alerts


def progress_of(task: TaskState) -> Progress | None:
    live = task.live
    return files.read(live.entry.dir.mark(live.position, "progress"), Progress) if live and live.started else None


def how_far(state: RunState, step: str) -> tuple[float, str]:
    """How many of a step's tasks are done, counting a part of a lone one, and a few words on it."""
    tasks = state.tasks[step]
    done = sum(task.state == "succeeded" for task in tasks)
    if alerts := alerts_of(state, step):
        return done, alerts[0]
    if len(tasks) == 1 and (progress := progress_of(tasks[0])):
        return (progress.done / progress.total if progress.total else 0), describe_progress(progress)
    if done or any(task.state == "running" for task in tasks):
        return done, count_states([task.state for task in tasks])
    return done, explain(state, state.plan.steps[step], tasks[0])


def describe_progress(progress: Progress) -> str:
    total = f" of {progress.total:,.0f}" if progress.total else ""
    return f"{progress.done:,.0f}{total} {progress.note}".rstrip()


def count_states(states: Sequence[str]) -> str:
    return ", ".join(f"{count:,} {state}" for state, count in Counter(states).items()) if len(states) > 1 else ""


def explain(state: RunState, step: StepPlan, task: TaskState) -> str:
    """Why a task is in its state; "" if that needs no words."""
    last = task.counted[-1] if task.counted else None
    if task.state == "blocked":
        parents = state.plan.parents_of(step, task.index)
        stuck = (p.name for p, indices in parents if any(state.tasks[p.name][i].state != "succeeded" for i in indices))
        return f"{next(stuck, 'a step before it')} did not succeed"
    if task.state in ("failed", "cancelled"):
        end = last.read_end() if last else None
        if end and end.outcome in ("paused", "released") and task.state == "failed":
            return f"stopped too often without finishing: {end.message}"
        return end.message if end and end.outcome == task.state else "the run was cancelled"
    if task.state == "unknown":
        return "it is not yet known whether its submission reached the queue"
    if task.due:
        problem = last.entry.receipt.problem if last and last.entry.receipt else ""
        return f"not submitted yet{f' ({problem})' if problem else ''}; the next advance does so, as in `hpckit tick`"
    if task.state == "pending" and last and (job := state.job_of(last)):
        if job.state == "pending":
            return _why_waiting(job.reason, job.start)
        return "waits for its turn in a running job" if last.entry.batch.packed else "its job has started"
    return ""


def _why_waiting(reason: str, start: str) -> str:
    words = next((text for prefix, text in _WAITING.items() if reason.startswith(prefix)), reason and "waits")
    words = f"{words} ({reason})" if words and reason not in ("Resources", "Priority", "Dependency") else words
    return f"{words or 'is queued'}{f'; Slurm expects it to start at {start}' if start else ''}"


def _task_json(state: RunState, step: StepPlan, task: TaskState) -> dict[str, Any]:
    data: dict[str, Any] = {
        "index": task.index,
        "params": task.task.params,
        "state": task.state,
        "attempts": task.attempts,
        "outputs": Scope(state.run, state.plan, step, task.index).outputs(),
    }
    # In a large step, all that are blocked are so for the reason that the first one is.
    if task.state != "succeeded" and (task.state != "blocked" or task.index < MAX_DETAILED):
        data["message"] = explain(state, step, task)
    if task.counted and (len(step.tasks) <= MAX_DETAILED or task.state in ("failed", "running")):
        data |= _details(state, task, task.counted[-1])
    return data


def _details(state: RunState, task: TaskState, attempt: Attempt) -> dict[str, Any]:
    batch, start, logs = attempt.entry.batch, attempt.read_start(), logs_of(task)
    data: dict[str, Any] = {"job": attempt.entry.job, "log": str(logs[-1]) if logs else None}
    if start and start.job is not None:
        data |= {"nodes": list(start.nodes), "started": start.time}
        if start.spans:
            kind = start.network
            data["placement"] = {"spans": list(start.spans), "aim": list(batch.shape.aim)}
            data["placement"]["missed"] = missed = bool(batch.shape.aim) and start.spans > batch.shape.aim
            aim = f", which misses the aim of {describe_spans(batch.shape.aim, kind)}" if missed else ""
            data["placement"]["message"] = describe_spans(start.spans, kind) + aim
    if (end := attempt.read_end()) and end.outcome != "released":
        data["ended"] = end.time
        if task.state == "succeeded" and end.value is not None:
            data["value"] = end.value
        if task.state == "failed":
            data |= {"reason": end.reason, "log_tail": tail(logs[-1], LOG_LINES) if logs else ""}
    if progress := progress_of(task):
        data["progress"] = vars(progress)
    if failures := [own.read_end() for own in task.own if own.outcome == "failed"]:
        data["failures"] = [{"reason": end.reason, "message": end.message, "node": end.node} for end in failures if end]
    return data
