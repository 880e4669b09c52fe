"""A run's status as text: once, or live while it is watched."""

from __future__ import annotations

import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import click

from hpckit.cli.common import print_json, say, table
from hpckit.engine.run import Run, Watcher
from hpckit.engine.state import RunState, TaskState, summarise
from hpckit.engine.status import explain, progress_of, status_json
from hpckit.model.template import as_text
from hpckit.model.units import human_time, plural
from hpckit.placement import hostlist

MAX_FAILURES = 3
_COLOURS = {"succeeded": "green", "running": "cyan", "failed": "red", "blocked": "yellow", "cancelled": "yellow"}


def coloured(state: str) -> str:
    return click.style(state, fg=_COLOURS.get(state))


def describe_status(status: dict[str, Any]) -> str:
    steps = status["steps"]
    rows = [
        (f"  {name}", coloured(step["state"]), _counts([t["state"] for t in step["tasks"]]), _remark(step["tasks"]))
        for name, step in steps.items()
    ]
    lines = [f"{status['run']}: {coloured(status['state'])}", table(rows)]
    for name, step in steps.items():
        failed = [task for task in step["tasks"] if task["state"] == "failed"]
        for task in failed[:MAX_FAILURES]:
            lines += ["", *_failure(name, task)]
        if len(failed) > MAX_FAILURES:
            lines.append(f"and {len(failed) - MAX_FAILURES:,} more in {name}; see `hpckit logs --failed`")
    outputs = [
        (f"  {name}.{output}", path + (f" and {len(done) - 1:,} more" if len(done) > 1 else ""))
        for name, step in steps.items()
        if (done := [task for task in step["tasks"] if task["state"] == "succeeded"])
        for output, path in done[0]["outputs"].items()
    ]
    return "\n".join([*lines, *(["", "outputs:", table(outputs)] if outputs else [])])


def report(state: RunState, as_json: bool) -> None:
    if as_json:
        print_json(status_json(state))
    else:
        click.echo(describe_status(status_json(state)))


def wait_and_report(run: Run, as_json: bool, timeout: float | None = None) -> int:
    """Gives the exit code."""
    try:
        with watching() as watcher:
            outcome = run.wait(timeout, watcher=watcher)
    except KeyboardInterrupt:
        say(
            "stopped; submit again to go on"
            if run.is_local
            else f"the run goes on; `hpckit cancel {run.name}` stops it"
        )
        raise
    except TimeoutError as error:
        say(str(error))
        return 124
    report(run.observe(), as_json)
    return 0 if outcome == "succeeded" else 1


@contextmanager
def watching() -> Iterator[Watcher]:
    """On a terminal, a table that is redrawn. Elsewhere, a line whenever a step's state changes."""
    if not sys.stderr.isatty():
        seen: dict[str, str] = {}

        def print_changes(state: RunState) -> None:
            lines = {name: summarise(task.state for task in tasks) for name, tasks in state.tasks.items()}
            lines["Slurm"] = "does not answer; still trying" if state.unreachable else "answers"
            for name, line in lines.items():
                if seen.get(name, "answers" if name == "Slurm" else "pending") != line:
                    say(f"{name}: {line}")
            seen.update(lines)

        yield print_changes
        return
    from rich.console import Console
    from rich.live import Live

    with Live(console=Console(stderr=True), transient=True, refresh_per_second=4) as live:
        yield lambda state: live.update(_live_table(state))


def _live_table(state: RunState) -> Any:
    from rich.progress_bar import ProgressBar
    from rich.table import Table
    from rich.text import Text

    grid = Table.grid(padding=(0, 2))
    for name, tasks in state.tasks.items():
        word = summarise(task.state for task in tasks)
        done, note = _progress(state, name, tasks)
        grid.add_row(name, Text(word, _COLOURS.get(word, "dim")), ProgressBar(len(tasks), done, width=24), Text(note))
    if state.unreachable:
        grid.add_row("", Text("Slurm does not answer; still trying", "yellow"))
    return grid


def _progress(state: RunState, name: str, tasks: Sequence[TaskState]) -> tuple[float, str]:
    done = sum(task.state == "succeeded" for task in tasks)
    if len(tasks) == 1 and (progress := progress_of(tasks[0])):
        return (progress.done / progress.total if progress.total else 0), _how_far(vars(progress))
    if done or any(task.state == "running" for task in tasks):
        return done, _counts([task.state for task in tasks])
    return done, explain(state, state.plan.steps[name], tasks[0])


def _how_far(progress: dict[str, Any]) -> str:
    total = f" of {progress['total']:,.0f}" if progress["total"] else ""
    return f"{progress['done']:,.0f}{total} {progress['note']}".rstrip()


def _counts(states: Sequence[str]) -> str:
    return ", ".join(f"{count:,} {state}" for state, count in Counter(states).items()) if len(states) > 1 else ""


def _remark(tasks: Sequence[dict[str, Any]]) -> str:
    if len(tasks) > 1:
        return next((task["message"] for task in tasks if task.get("message") and task["state"] != "failed"), "")
    task, parts = tasks[0], []
    if "started" in task and "ended" in task:
        parts.append(human_time(task["ended"] - task["started"]))
    if "nodes" in task and not task["job"].startswith("local"):
        parts.append(f"job {task['job']} on {hostlist.abridge(task['nodes'])}")
    if "placement" in task:
        parts.append(task["placement"]["message"])
    if "progress" in task:
        parts.append(_how_far(task["progress"]))
    if task["attempts"] > 1:
        parts.append(plural(task["attempts"], "attempt"))
    if task.get("message") and task["state"] != "failed":
        parts.append(task["message"])
    return ", ".join(parts)


def task_title(step: str, index: int, params: dict[str, Any]) -> str:
    values = ", ".join(f"{name}={as_text(value)}" for name, value in params.items())
    return f"{step}[{index}] ({values})" if params else step


def _failure(step: str, task: dict[str, Any]) -> list[str]:
    where = f" on {hostlist.abridge(task['nodes'])}" if task.get("nodes") else ""
    lines = [f"{task_title(step, task['index'], task['params'])} {coloured('failed')}{where}: {task['message']}"]
    lines += (f"  | {line}" for line in task.get("log_tail", "").splitlines())
    return lines + ([f"  log: {task['log']}"] if task.get("log") else [])
