"""Knows which workflow files are being read, one inside the other."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

from hpckit.model.errors import InputError

#: Of workflows that use one another.
MAX_DEPTH = 10

_FILES: ContextVar[tuple[Path, ...]] = ContextVar("workflow files being read", default=())


@contextmanager
def reading(file: Path) -> Iterator[None]:
    """Its errors have no place: the caller knows what asked for the file."""
    files = _FILES.get()
    real = [os.path.realpath(other) for other in files]
    if os.path.realpath(file) in real:
        cycle = [*files[real.index(os.path.realpath(file)) :], file]
        cause = f"the workflows use each other in a cycle: {' -> '.join(other.name for other in cycle)}"
        raise InputError(cause, "Move the steps that they share into a file of their own.")
    if len(files) > MAX_DEPTH:
        raise too_deep()
    token = _FILES.set((*files, file))
    try:
        yield
    finally:
        _FILES.reset(token)


def too_deep(place: str = "") -> InputError:
    return InputError(f"`use` is nested deeper than the limit of {MAX_DEPTH} levels", "Join some of the files.", place)


def current_file() -> Path | None:
    files = _FILES.get()
    return files[-1] if files else None


def refuse_while_loading() -> None:
    """For whatever starts work. A Python workflow file is imported by `plan`, and again by each of its tasks."""
    if current_file() is not None:
        remedy = 'Remove that call, or put it under `if __name__ == "__main__":`.'
        raise InputError("the file submits work while it is being imported", remedy)
