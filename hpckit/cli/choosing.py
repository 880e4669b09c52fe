"""Reads the arguments `[RUN] [STEP]`, where one word alone may be either."""

from __future__ import annotations

from hpckit.api.run import Run, open_run
from hpckit.engine.state import RunState
from hpckit.model.errors import InputError, suggest


def open_with_step(
    first: str | None, second: str | None, site: str | None, task: int | None = None
) -> tuple[Run, RunState, str | None]:
    """One word is a step if the latest run has such a step, and otherwise a run. `task` is the one of interest."""
    focus = [task or 0]
    if first is None or second is not None:
        run = open_run(first, site=site)
        return run, run.focus_on(focus), second
    try:
        latest = open_run(site=site)
    except InputError:
        run = open_run(first, site=site)  # there is no run here, but the word may be a run's directory
        return run, run.focus_on(focus), None
    state = latest.focus_on(focus)
    if any(name == first or name.startswith(f"{first}.") for name in state.tasks):
        return latest, state, first
    try:
        run = open_run(first, site=site)
    except InputError:
        cause = f"'{first}' is neither a run nor a step of {latest.name}"
        raise InputError(cause, suggest(first, [*state.tasks, latest.name])) from None
    return run, run.focus_on(focus), None


def require_step(state: RunState, step: str | None) -> str:
    if step is not None:
        return step
    if len(state.tasks) == 1:
        return next(iter(state.tasks))
    raise InputError(f"name a step of {state.run.name}", suggest("", state.tasks))
