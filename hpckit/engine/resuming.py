"""Chooses the checkpoint that `--resume` goes on from."""

from __future__ import annotations

import os
import time
from collections.abc import Collection, Iterable

from hpckit.engine import retention
from hpckit.engine.state import RunState
from hpckit.engine.task import TaskState
from hpckit.model.errors import InputError, suggest
from hpckit.records import results
from hpckit.records.attempt import Outcome
from hpckit.records.entry import Attempt
from hpckit.records.finding import list_runs
from hpckit.records.plan import StepPlan
from hpckit.records.revisions import find_plan


def parse_resume(words: Iterable[str], steps: Collection[str]) -> dict[str, int | None]:
    """By step, the number after `STEP@`, if there is one."""
    wanted = {}
    for word in words:
        name, at, number = word.partition("@")
        if name not in steps:
            raise InputError(f"there is no step '{name}'", suggest(name, steps), "--resume")
        if at and not (number.isascii() and number.isdecimal() and len(number) < 10):
            raise InputError(f"got {word!r}", f"Give {name}, or a checkpoint's number as in {name}@3.", "--resume")
        wanted[name] = int(number) if at else None
    return wanted


def choose_checkpoint(state: RunState, step: StepPlan, task: TaskState, number: int | None) -> Attempt | None:
    """None if the task needs none, as when it has gone on from one already. `number` is the user's choice of batch."""
    if task.result:
        return None
    set_aside = [attempt for attempt in retention.set_aside_checkpoints(task) if has_checkpoint(state, attempt)]
    sources = {attempt.resumed for attempt in task.own if attempt.resumed}
    if number is not None:
        # A sweep's tasks may have had their last attempts in different batches.
        chosen = [attempt for attempt in set_aside if attempt.number <= number][-1:]
        return chosen[0] if chosen and chosen[0].name not in sources else None
    if not set_aside or sources or task.awaits_resume:
        return None
    lines = latest_of_each_line(set_aside)
    latest = lines[-1]
    # One that began anew and was stopped by the user may have been a false start, or weeks of work.
    if len(lines) > 1 and not latest.resumed and latest.outcome in (None, Outcome.CANCELLED):
        remedy = f"Choose one: {', '.join(describe_checkpoint(attempt) for attempt in reversed(lines))}."
        raise InputError(f"task {task.index} of {step.name} has several checkpoints to go on from", remedy, "--resume")
    return latest


def latest_of_each_line(attempts: list[Attempt]) -> list[Attempt]:
    """Those that no other went on from, in the order in which they were last the task's own."""
    latest = {attempt.provenance: attempt for attempt in attempts}
    resumed = {attempt.resumed for attempt in latest.values()}
    newest = max(attempts, key=lambda attempt: attempt.last_current)
    tips = [attempt for attempt in latest.values() if attempt.name not in resumed or attempt == newest]
    return sorted(tips, key=lambda attempt: attempt.last_current)


def describe_checkpoint(attempt: Attempt) -> str:
    end, name = attempt.end, f"{attempt.entry.batch.step}@{attempt.number}"
    if end is None:
        return f"{name} (running)"
    return f"{name} ({end.outcome} {time.strftime('%Y-%m-%d %H:%M:%S', time.localtime(end.time))})"


def can_resume(state: RunState, task: TaskState) -> bool:
    """Whether the checkpoint that an earlier `--resume` chose is still there."""
    wanted = task.restart.resume if task.restart else None
    return any(attempt.name == wanted and has_checkpoint(state, attempt) for attempt in task.history)


def has_checkpoint(state: RunState, attempt: Attempt) -> bool:
    """The record of a success says what it kept then, and a purge may have come since."""
    workspace = attempt.workspace
    return attempt.has_checkpoint and workspace is not None and results.has_checkpoint(state.run, workspace)


def require_checkpoint(state: RunState, step: StepPlan, number: int | None) -> None:
    """A user who asks to resume must not pay for a start from the beginning."""
    tasks = state.tasks[step.name]
    if all(task.result for task in tasks):
        return
    found = [attempt for task in tasks for attempt in task.history if has_checkpoint(state, attempt)]
    if found and number is not None and all(attempt.number != number for attempt in found):
        choices = {attempt.number: describe_checkpoint(attempt) for attempt in found}
        remedy = f"Choose from: {', '.join(choices.values())}."
        raise InputError(f"{step.name}@{number} has no checkpoint", remedy, "--resume")
    if found:
        return
    remedy = "Submit without --resume. A checkpoint outlives a success only with `checkpoint: {keep: true}`."
    for other in reversed(list_runs(state.run.path.parent)):
        has_one = other != state.run and any(names for _, _, names in os.walk(other.checkpoints(step.name)))
        plan = find_plan(other) if has_one else None
        if plan and plan.directory == state.plan.directory:
            name = f", and give the workflow `name: {plan.name}`" if plan.name != state.plan.name else ""
            remedy = f"To go on in the run {other.name}, which has one, add --label {plan.label}{name}"
            break
    raise InputError(f"the step {step.name} has no checkpoint in the run {state.run.name}", remedy, "--resume")
