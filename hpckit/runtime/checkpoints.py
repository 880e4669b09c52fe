"""What a task has saved, and whether a command that was warned has saved or has finished."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Collection, Iterator
from dataclasses import replace
from pathlib import Path

from hpckit.planning.scope import TEMPLATES
from hpckit.planning.transfers import is_transfer
from hpckit.records.attempt import End, Outcome, Reason
from hpckit.records.layout import Mark
from hpckit.runtime.task import Task
from hpckit.shim.context import IN_TASK_FOLDER

NO_CHECKPOINT = "it left no checkpoint"


def preempted() -> End:
    return End(Outcome.PAUSED, time.time(), Reason.PREEMPTED, "its job was preempted")


def make_folder(task: Task) -> None:
    """A program that is never told of its checkpoint folder can only save among its outputs, so those are kept."""
    task.run.make(task.scope.checkpoint)
    if task.step.in_task_folder or not (_is_told(task) or os.listdir(task.scope.checkpoint)):
        Path(task.scope.checkpoint, IN_TASK_FOLDER).touch()


def can_be_seen(task: Task) -> bool:
    """If not, its program may be saving in a place of its own."""
    return task.step.in_task_folder or _is_told(task) or bool(stamp_of(task.scope.checkpoint))


def _is_told(task: Task) -> bool:
    step = task.step
    texts = repr([step.action, step.args, step.env, step.templates])
    return "task.checkpoint" in texts or "HPCKIT_CHECKPOINT_DIR" in texts or is_transfer(step)


def note_lack(task: Task, end: End) -> End:
    """For an attempt that has not succeeded. If it has saved nothing, a slice says so."""
    marker = Path(task.scope.checkpoint, IN_TASK_FOLDER)
    if any(_files(task.scope.checkpoint)) or (marker.exists() and any(_files(task.scope.directory))):
        return end
    marker.unlink(missing_ok=True)
    if end.outcome is not Outcome.PAUSED or is_transfer(task.step):
        return end
    return replace(end, message=f"{end.message}; {NO_CHECKPOINT}")


def stamp(task: Task) -> object:
    """It changes when the task saves."""
    return stamp_of(task.scope.checkpoint) or stamp_of(task.scope.directory)


def stamp_of(path: str | Path) -> list[tuple[str, int, int]]:
    return sorted((name, status.st_size, status.st_mtime_ns) for name, status in _files(str(path)))


def has_finished(task: Task, lacking_when_warned: Collection[str]) -> bool:
    """For a command that was warned, and has exited with 0, as many do once they have saved.

    It has finished if it says so, or if since the warning it has made an output and has written nothing else.
    """
    if task.mark(Mark.DONE).exists():
        return True
    outputs = task.scope.outputs().values()
    if not lacking_when_warned or not all(map(os.path.exists, outputs)):
        return False
    warned = task.mark(Mark.STOP).stat().st_mtime_ns
    results = [*outputs, task.scope("task.value")]
    for name, status in (*_files(task.scope.checkpoint), *_files(task.scope.directory)):
        if status.st_mtime_ns >= warned and not any(map(Path(name).is_relative_to, results)):
            return False
    return True


def _files(path: str) -> Iterator[tuple[str, os.stat_result]]:
    """The file, or those below the folder, without hpckit's own."""
    names = [path] if os.path.isfile(path) else []
    for parent, folders, own in os.walk(path):
        if TEMPLATES in folders:
            folders.remove(TEMPLATES)
        names += (os.path.join(parent, name) for name in own if name != IN_TASK_FOLDER)
    for name in names:
        with contextlib.suppress(FileNotFoundError):
            yield name, os.lstat(name)
