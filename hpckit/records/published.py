"""Copies an output to the path under `publish`, at once and whole, and never over what hpckit did not put there.

A published file is known by its name, size and time. Those are noted beside the runs, so that any run may replace what
another has published, and a file that was edited is the user's own from then on.
"""

from __future__ import annotations

import contextlib
import errno
import os
import shutil
from collections.abc import Collection
from pathlib import Path

from hpckit.records import files, results
from hpckit.records.layout import RunDir
from hpckit.records.recipe import digest
from hpckit.system import durable

#: Ends the name of a note that says that a result could not be published.
REFUSED = ".refused"
#: How often a folder is moved into place, while other processes that publish it get there first.
_MOVES = 5


def is_foreign(run: RunDir, target: str) -> bool:
    """Whether something is there that hpckit may not replace."""
    if not os.path.lexists(target):
        return False
    if os.path.islink(target):
        return True
    is_empty_folder = os.path.isdir(target) and not os.listdir(target)
    return not is_empty_folder and not _ownership(run, _stamp(target, target)).exists()


def publish(run: RunDir, source: str, target: str) -> str:
    """Gives the copy's stamp. Raises FileExistsError for a foreign target, and any OSError that the copy meets."""
    _refuse_foreign(run, target)
    os.makedirs(os.path.dirname(target), exist_ok=True)
    copy = _beside(target, "tmp")
    try:
        if os.path.isdir(source):
            shutil.copytree(source, copy, ignore_dangling_symlinks=True)
        else:
            shutil.copy2(source, copy)
        results.sync(copy)
        stamp = _stamp(target, copy)
        files.mark(_ownership(run, stamp))
        _refuse_foreign(run, target)  # a large copy takes its time
        _move(copy, target)
    finally:
        results.delete(copy)
    return stamp


def forget_others(run: RunDir, names: Collection[str]) -> None:
    """Remove every other note on the same paths. A name is the digest of a path, a dot, and that of a result."""
    paths = {name.partition(".")[0] for name in names}
    for other in files.list_folder(run.published):
        if other.partition(".")[0] in paths and other not in names:
            (run.published / other).unlink(missing_ok=True)


def note(run: RunDir, name: str, target: str, stamp: str) -> None:
    """Say that the result is there. A slower process may have put an older one over it, so that is checked last."""
    run.make(run.published)
    durable.write(run.published / name, stamp.encode(), sync=False)
    if _present_stamp(target) != stamp:
        (run.published / name).unlink(missing_ok=True)


def note_refusal(run: RunDir, name: str, problem: str) -> None:
    run.make(run.published)
    (run.published / (name + REFUSED)).write_text(problem)


def is_outdated(run: RunDir, name: str, target: str) -> bool:
    """Whether the noted result is gone from its path, or hpckit has put another there. An edited one stays."""
    try:
        noted = (run.published / name).read_text()
    except FileNotFoundError:
        return True
    return _present_stamp(target) != noted and not is_foreign(run, target)


def problem(run: RunDir, name: str) -> str:
    try:
        return (run.published / (name + REFUSED)).read_text()
    except FileNotFoundError:
        return "it is being tried again"


def _refuse_foreign(run: RunDir, target: str) -> None:
    try:
        # A folder that another process replaces while it is measured looks foreign, but only once.
        foreign = is_foreign(run, target) and is_foreign(run, target)
    except FileNotFoundError:
        return  # another process is replacing it
    if foreign:
        raise FileExistsError(0, "hpckit did not put it there, or it was edited since", target)


def _move(copy: str, target: str) -> None:
    """A rename cannot replace a folder, so the old one steps aside first."""
    if not os.path.isdir(copy) and not os.path.isdir(target):
        os.replace(copy, target)
        return
    for tries_left in reversed(range(_MOVES)):
        old = _beside(target, "old")
        with contextlib.suppress(FileNotFoundError):
            os.rename(target, old)
        try:
            os.rename(copy, target)
            return
        except OSError as error:
            if error.errno not in (errno.ENOTEMPTY, errno.EEXIST) or not tries_left:
                raise
        finally:
            results.delete(old)


def _beside(target: str, ending: str) -> str:
    return os.path.join(os.path.dirname(target), f".{os.urandom(8).hex()}.{ending}")


def _stamp(target: str, content: str) -> str:
    extent = results.measure(content)
    return digest([os.path.basename(target), extent.files, extent.size, extent.modified])


def _present_stamp(target: str) -> str | None:
    try:
        return _stamp(target, target)
    except (FileNotFoundError, NotADirectoryError):
        return None


def _ownership(run: RunDir, stamp: str) -> Path:
    return run.path.parent / ".published" / stamp
