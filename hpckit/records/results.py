"""A result's files: the link to them, their measure, and their removal."""

from __future__ import annotations

import contextlib
import os
import shutil
import stat
from pathlib import Path
from typing import Any

from hpckit.records import files, format1
from hpckit.records.attempt import VALUE_FILE, End, Extent, Value, Workspace
from hpckit.records.entry import Attempt
from hpckit.records.layout import Mark, RunDir, displaced_folder, task_folder
from hpckit.system.durable import sync_file


def read_link(run: RunDir, step: str, key: str) -> str | None:
    """The folder that `steps/STEP/KEY` leads to, from the run's directory. A real folder there leads to itself."""
    own = task_folder("steps", step, key)
    try:
        target = os.readlink(run.absolute(own))
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError:
        return own
    return os.path.normpath(os.path.join(os.path.dirname(own), target))


def set_link(run: RunDir, step: str, key: str, folder: str | None) -> None:
    """Make `steps/STEP/KEY` lead to a folder, or with None to nothing. It is relative, so a project may be moved."""
    link, of_step = Path(run.link(step, key)), Path(run.link(step, ""))
    if folder == task_folder("steps", step, key):
        return
    if key and of_step.is_symlink():
        of_step.unlink(missing_ok=True)  # the step had no sweep before, and its result is no place for links
    if link.is_dir() and not link.is_symlink():
        _displace(run, link, Path(run.absolute(displaced_folder(step, key))))
    if folder is None:
        link.unlink(missing_ok=True)
        return
    run.make(link.parent)
    temporary = link.with_name(f".{os.urandom(8).hex()}.tmp")
    temporary.symlink_to(os.path.relpath(run.absolute(folder), link.parent))
    temporary.replace(link)


def _displace(run: RunDir, path: Path, target: Path) -> None:
    """Move a folder out of a link's way, losing no file of it."""
    if target.is_dir() and not target.is_symlink() and path.is_dir() and not path.is_symlink():
        for child in path.iterdir():
            _displace(run, child, target / child.name)
        path.rmdir()
    elif path.is_symlink() and os.path.lexists(target):
        path.unlink()
    else:
        run.make(target.parent)
        path.rename(target.with_name(f"{target.name}.{os.urandom(4).hex()}") if os.path.lexists(target) else target)


def measure(path: str) -> Extent:
    """Of a file or a folder. Raises FileNotFoundError."""
    if not os.path.isdir(path):
        status = os.stat(path)
        return Extent(1, status.st_size, status.st_mtime_ns)
    statuses = file_statuses(path)
    latest = max((status.st_mtime_ns for status in statuses), default=0)
    return Extent(len(statuses), sum(status.st_size for status in statuses), latest)


def sync(path: str) -> None:
    """Bring a file, or every file below a folder, to the disk."""
    below = (os.path.join(parent, name) for parent, _, names in os.walk(path) for name in names)
    for file in below if os.path.isdir(path) else [path]:
        if stat.S_ISREG(os.lstat(file).st_mode) and os.access(file, os.R_OK):
            sync_file(file)


def file_statuses(folder: str) -> list[os.stat_result]:
    """Of every file below a folder."""
    statuses = []
    for parent, _, names in os.walk(folder):
        for name in names:
            with contextlib.suppress(FileNotFoundError):
                statuses.append(os.lstat(os.path.join(parent, name)))
    return statuses


def freed_bytes(folder: str) -> int:
    """What deleting a folder gives back. A file that another run shares stays on the disk."""
    return sum(status.st_size for status in file_statuses(folder) if status.st_nlink == 1)


def read_value(run: RunDir, end: End) -> Any:
    """What a successful call returned."""
    if end.workspace and VALUE_FILE in end.outputs:
        return files.read_existing(Path(run.absolute(end.workspace.folder), VALUE_FILE), Value).value
    return end.value


def has_checkpoint(run: RunDir, workspace: Workspace) -> bool:
    return bool(files.list_folder(run.absolute(workspace.checkpoint)))


def idle_mark(run: RunDir, workspace: Workspace) -> Path:
    """Exists while no process can be writing in the workspace. Whoever removes it may go on there."""
    return Path(f"{run.absolute(workspace.checkpoint)}.idle")


def remove(run: RunDir, attempt: Attempt) -> None:
    """The mark comes first, so that a result which is half deleted is never taken for a whole one."""
    if attempt.workspace is None:
        return
    folder, position = attempt.entry.dir, attempt.position
    files.mark(folder.mark(position, Mark.REMOVED), spare=folder.mark(position, Mark.LOG))
    delete_workspace(run, format1.locate(run, attempt, attempt.workspace))


def delete(path: str) -> None:
    """A file or a folder, if it is there."""
    if os.path.isdir(path) and not os.path.islink(path):
        shutil.rmtree(path, ignore_errors=True)
    else:
        Path(path).unlink(missing_ok=True)


def delete_checkpoint(run: RunDir, workspace: Workspace) -> None:
    idle_mark(run, workspace).unlink(missing_ok=True)
    shutil.rmtree(run.absolute(workspace.checkpoint), ignore_errors=True)


def delete_workspace(run: RunDir, workspace: Workspace) -> None:
    delete_checkpoint(run, workspace)
    shutil.rmtree(run.absolute(workspace.folder), ignore_errors=True)
