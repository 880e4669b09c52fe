"""Copies an output to the path under `publish`, at once and whole, and never over what hpckit did not put there.

A published file is known by its name, size and time. Those are noted beside the runs, so that any run may replace what
another has published, and a file that was edited is the user's own from then on.
"""

from __future__ import annotations

import os
import shutil
from pathlib import Path

from hpckit.records import files, results
from hpckit.records.layout import RunDir
from hpckit.records.recipe import digest

#: Ends the name of a note that says that a result could not be published.
REFUSED = ".refused"


def is_foreign(run: RunDir, target: str) -> bool:
    """Whether something is there that hpckit may not replace."""
    if not os.path.lexists(target):
        return False
    if os.path.islink(target):
        return True
    is_empty_folder = os.path.isdir(target) and not os.listdir(target)
    return not is_empty_folder and not _ownership(run, target, target).exists()


def publish(run: RunDir, source: str, target: str) -> None:
    """Raises FileExistsError for a foreign target, and any other OSError that the copy meets."""
    _refuse_foreign(run, target)
    os.makedirs(os.path.dirname(target), exist_ok=True)
    copy = _beside(target, "tmp")
    try:
        if os.path.isdir(source):
            shutil.copytree(source, copy, ignore_dangling_symlinks=True)
        else:
            shutil.copy2(source, copy)
        results.sync(copy)
        files.mark(_ownership(run, target, copy))
        _refuse_foreign(run, target)  # a large copy takes its time
        _move(copy, target)
    finally:
        results.delete(copy)


def note(run: RunDir, name: str, problem: str = "") -> None:
    """`name` is the digest of a path, a dot, and that of the result which is there now, or cannot be."""
    path = name.partition(".")[0]
    for other in files.list_folder(run.published):
        if other.startswith(f"{path}."):
            (run.published / other).unlink(missing_ok=True)
    run.make(run.published)
    (run.published / (name + REFUSED if problem else name)).write_text(problem)


def problem(run: RunDir, name: str) -> str:
    try:
        return (run.published / (name + REFUSED)).read_text()
    except FileNotFoundError:
        return "it is being tried again"


def _refuse_foreign(run: RunDir, target: str) -> None:
    try:
        foreign = is_foreign(run, target)
    except FileNotFoundError:
        return  # another process is replacing it
    if foreign:
        raise FileExistsError(0, "hpckit did not put it there, or it was edited since", target)


def _move(copy: str, target: str) -> None:
    """A rename cannot replace a folder, so the old one steps aside first."""
    if not os.path.isdir(copy) and not os.path.isdir(target):
        os.replace(copy, target)
        return
    old = _beside(target, "old")
    if os.path.lexists(target):
        os.rename(target, old)
    try:
        os.rename(copy, target)
    finally:
        results.delete(old)


def _beside(target: str, ending: str) -> str:
    return os.path.join(os.path.dirname(target), f".{os.urandom(8).hex()}.{ending}")


def _ownership(run: RunDir, target: str, content: str) -> Path:
    extent = results.measure(content)
    return (
        run.path.parent / ".published" / digest([os.path.basename(target), extent.files, extent.size, extent.modified])
    )
