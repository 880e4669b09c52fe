"""Stops a task that would wait for itself, or submit itself without end.

A job imports the module of a step's function. If that is a script with no `__main__` guard, the import runs the very
lines that submitted the job.
"""

from __future__ import annotations

import os
from collections.abc import Iterable
from pathlib import Path

from hpckit.model.errors import InputError
from hpckit.shim.call import importing

_GUARD_IT = "Put the lines that submit and wait under `if __name__ == '__main__':`."


def refuse_own_run(run: Path) -> None:
    """Call it before waiting for a run."""
    if not _is_own(run):
        return
    if importing:
        raise _unguarded("waits for the job itself")
    raise InputError("a task cannot wait for its own run", "Move what follows the wait into a later step.")


def refuse_endless_runs(run: Path, actions: Iterable[str]) -> None:
    """Call it before storing a plan whose steps have these `actions`."""
    if importing and not _is_own(run) and any(action.startswith(f"{importing[-1]}:") for action in actions):
        raise _unguarded("submits a further run, whose job would do the same")


def _is_own(run: Path) -> bool:
    own = os.environ.get("HPCKIT_RUN_DIR")
    return own is not None and os.path.realpath(own) == os.path.realpath(run)


def _unguarded(effect: str) -> InputError:
    return InputError(f"{importing[-1]} has no __main__ guard: when its job imports it, it {effect}", _GUARD_IT)
