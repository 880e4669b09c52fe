"""A run's status as text, made from its JSON."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from hpckit.model.template import as_text
from hpckit.model.units import human_time, plural
from hpckit.placement import hostlist
from hpckit.records.attempt import Progress
from hpckit.views.functions import step_title
from hpckit.views.status import count_states, describe_metrics, describe_progress
from hpckit.views.text import table

MAX_FAILURES = 3
LONGEST_PATH = 50


def describe_status(status: dict[str, Any], coloured: Callable[[str], str]) -> str:
    """`coloured` gives the name of a state as it is to be printed."""
    steps = status["steps"]
    rows = [
        (
            f"  {step_title(name, step)}",
            coloured(step["state"]),
            count_states(step["counts"]),
            _remark(step["tasks"]) if step["tasks"] else step["message"],
        )
        for name, step in steps.items()
    ]
    lines = [f"{status['run']}: {coloured(status['state'])}", *table(rows).splitlines()]
    lines += (f"warning: {damaged}" for damaged in status["damaged"][:MAX_FAILURES])
    if len(status["damaged"]) > MAX_FAILURES:
        lines.append(f"and {len(status['damaged']) - MAX_FAILURES:,} more records; --json lists them")
    if not steps:
        lines.append("its plan cannot be read; submitting the workflow again mends it, and keeps what has finished")
    for name, step in steps.items():
        lines += (f"warning: {name}: {warning}" for warning in step["warnings"][:MAX_FAILURES])
        failed = [task for task in step["tasks"] if task["state"] == "failed"]
        for task in failed[:MAX_FAILURES]:
            lines += ["", *_failure(name, task, coloured)]
        more = step["counts"].get("failed", 0) - len(failed[:MAX_FAILURES])
        if more:
            lines.append(f"and {more:,} more in {name}; see `hpckit logs --failed`")
    outputs = [
        (f"  {name}.{output}", path + (f" and {len(done) - 1:,} more" if len(done) > 1 else ""))
        for name, step in steps.items()
        if (done := [task for task in step["tasks"] if task["state"] == "succeeded"])
        for output, path in (done[0]["outputs"] | done[0].get("published", {})).items()
        if output not in done[0].get("deleted", ())
    ]
    return "\n".join([*lines, *(["", "outputs:", table(outputs)] if outputs else [])])


def _remark(tasks: Sequence[dict[str, Any]]) -> str:
    sources = sorted({task["reused_from"] for task in tasks if "reused_from" in task})
    parts = [f"reused from {', '.join(sources)}"] if sources else []
    checkpoints = sorted({task["resumed_from"] for task in tasks if "resumed_from" in task})
    if checkpoints:
        parts.append(f"resumed from {', '.join(checkpoints)}")
    tolerated = sum("tolerated" in task for task in tasks)
    if tolerated:
        return f"{tolerated:,} tolerated"
    if any(task.get("rounds") for task in tasks):
        most = max(task["rounds"] for task in tasks)
        parts.append(f"{'up to ' if len(tasks) > 1 else ''}{plural(most, 'round')}")
    if len(tasks) > 1 or "count" in tasks[0]:
        messages = (task["message"] for task in tasks if task.get("message") and task["state"] != "failed")
        return next(messages, ", ".join(parts))
    task = tasks[0]
    if "started" in task and "ended" in task:
        parts.append(human_time(task["ended"] - task["started"]))
    if "nodes" in task and task["job"] and not task["job"].startswith("local"):
        parts.append(f"job {task['job']} on {hostlist.abridge(task['nodes'])}")
    if "placement" in task:
        parts.append(task["placement"]["message"])
    if "progress" in task:
        parts.append(describe_progress(Progress(**task["progress"])))
    if "metrics" in task:
        parts.append(describe_metrics(task["metrics"]))
    if "restarts" in task:
        parts.append(plural(len(task["restarts"]), "restart"))
    if task["attempts"] > max(task.get("rounds", 0), 1):
        parts.append(plural(task["attempts"], "attempt"))
    if task.get("message") and task["state"] != "failed":
        parts.append(task["message"])
    return ", ".join(parts)


def task_title(step: str, index: int, params: dict[str, Any]) -> str:
    values = ", ".join(f"{name}={_abridged(as_text(value))}" for name, value in params.items())
    return f"{step}[{index}] ({values})" if params else step


def _abridged(text: str) -> str:
    """A long path is known by its end."""
    if len(text) > LONGEST_PATH and text.startswith("/") and text.count("/") > 2:
        return "/".join(["...", *text.split("/")[-2:]])
    return text


def _failure(step: str, task: dict[str, Any], coloured: Callable[[str], str]) -> list[str]:
    where = f" on {hostlist.abridge(task['nodes'])}" if task.get("nodes") and "first_failure" not in task else ""
    lines = [f"{task_title(step, task['index'], task['params'])} {coloured('failed')}{where}: {task['message']}"]
    lines += (f"  | {line}" for line in task.get("log_tail", "").splitlines())
    return lines + ([f"  log: {task['log']}"] if task.get("log") else [])
