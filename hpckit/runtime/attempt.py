"""How a job begins an attempt, gives it its folders, and records its end.

An attempt that was given up may still be running, on a node that was cut off. So a folder passes from one attempt to
the next only once the earlier one's job has seen all its processes end. Otherwise the next one works on a copy.
"""

from __future__ import annotations

import json
import os
import shutil
import sys
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

from hpckit.model.errors import HpckitError
from hpckit.model.secrets import redact_value
from hpckit.model.template import fill_text
from hpckit.records import files, format1, results
from hpckit.records.attempt import VALUE_FILE, End, Outcome, Start, Value, Workspace
from hpckit.records.entry import Attempt
from hpckit.records.layout import Mark
from hpckit.runtime import checkpoints
from hpckit.runtime.task import MADE_FOLDER, Task
from hpckit.runtime.transfers import move_drafts

#: A value of more bytes than this gets a file of its own, since `status` reads every end record.
MAX_INLINE_VALUE = 1024
MAX_JOURNALED_VALUE = 16384


def begin(task: Task, start: Start) -> Task | None:
    """Claim the attempt, and give the task with its start. None if another job has it, or it was given up."""
    batch = task.batch
    workspace = _take_over(task) or batch.workspace(task.position)
    start = replace(start, time=time.time(), workspace=workspace)
    if not files.claim(task.mark(Mark.START), start):
        return None
    task = replace(task, start=start)
    # Whoever gives an attempt up writes first and looks for its start afterwards, so one of the two sees the other.
    if task.dir.closing.exists():
        closing = files.read_intact(task.dir.closing, End)
        finish(task, closing or End(Outcome.RELEASED, start.time), is_quiet=True)
    elif task.mark(Mark.END).exists():
        finish(task, None, is_quiet=True)
    else:
        return task
    return None


def make_folders(task: Task) -> None:
    """Folders are made only where they may be used, because a large sweep can exhaust a quota of files."""
    run, scope = task.run, task.scope
    if task.batch.continues:
        _carry_over(task)
    for path in map(scope.output, task.step.outputs):
        run.make(path if path == scope.directory else os.path.dirname(path))
    if task.step.in_task_folder or (task.step.kind == "run" and "HPCKIT_TASK_DIR" in task.step.action):
        run.make(scope.directory)
    if task.step.checkpoint:
        checkpoints.make_folder(task)
    for name, text in task.step.templates.items():
        copy = Path(scope.input(name))
        run.make(copy.parent)
        copy.write_text(fill_text(text, task.lookup), errors="surrogateescape")
    if task.step.writes_value:
        Path(scope("task.value")).unlink(missing_ok=True)  # an earlier slice may have left half of one
    if task.has_private_folder:
        task.private.mkdir(mode=0o700)


def success(task: Task) -> End:
    """The end of an attempt that has done its work. Its outputs reach the disk before the record that says so."""
    run, scope = task.run, task.scope
    paths = dict(scope.outputs())
    returned = task.take_value() if task.step.kind != "run" else None
    if task.step.writes_value and returned is None:
        returned = Value(_written_value(task))
    value = returned.value if returned else None
    if value is not None and len(json.dumps(value)) > (MAX_JOURNALED_VALUE if task.worker else MAX_INLINE_VALUE):
        run.make(scope.directory)
        paths[VALUE_FILE] = os.path.join(scope.directory, VALUE_FILE)
        files.publish(Path(paths[VALUE_FILE]), returned)
        value = None
    for path in paths.values():
        results.sync(path)
    keeps_checkpoint = task.step.checkpoint is not None and task.step.checkpoint.keep
    workspace = Workspace(
        task.workspace.folder,
        task.workspace.checkpoint,
        has_files=bool(paths) or (_may_have_files(task) and os.path.isdir(scope.directory)),
        has_checkpoint=keeps_checkpoint and results.has_checkpoint(run, task.workspace),
    )
    outputs = {name: results.measure(path) for name, path in paths.items()}
    python = returned.python if returned else None
    return End(Outcome.SUCCEEDED, time.time(), workspace=workspace, outputs=outputs, value=value, python=python)


def _may_have_files(task: Task) -> bool:
    """A warm task is spared the look at the filesystem unless it has asked for its folder."""
    if task.reports is None or task.step.in_task_folder or task.step.templates:
        return True
    return bool(task.reports.pop(MADE_FOLDER, False))


def _written_value(task: Task) -> Any:
    path = Path(task.scope("task.value"))
    try:
        return redact_value(json.loads(path.read_bytes()))
    except FileNotFoundError:
        raise HpckitError("it ended well, but did not write {{ task.value }}", "Let it write JSON there.") from None
    except ValueError as error:
        raise HpckitError(f"what it wrote to {{{{ task.value }}}} is not JSON: {error}", f"See {path}.") from None


def finish(task: Task, end: End | None, is_quiet: bool) -> bool:
    """Record the attempt's end, unless it was given up first. Gives True if it has succeeded.

    Args:
        end: None leaves that to an observer, who can ask the back end why the job was stopped.
        is_quiet: whether all its processes are known to have ended.
    """
    assert task.start is not None
    has_result = end is not None and end.outcome is Outcome.SUCCEEDED
    if end and not has_result and is_quiet and task.step.checkpoint:
        end = checkpoints.note_lack(task, end)
    # This comes before the end, which may bring the next attempt at once.
    if not has_result and is_quiet and results.has_checkpoint(task.run, task.workspace):
        results.idle_mark(task.run, task.workspace).touch()
    if end is None:
        return False
    if not files.claim(task.mark(Mark.END), replace(end, seconds=round(end.time - task.start.time, 3))):
        print(f"hpckit: task {task.scope.index} was given up before it ended, so it does not count", file=sys.stderr)
        return False
    if end.workspace is None:
        return False
    if end.workspace.has_files:
        results.set_link(task.run, task.batch.step, task.key, end.workspace.folder)
    if not end.workspace.has_checkpoint and os.path.isdir(task.scope.checkpoint):
        results.delete_checkpoint(task.run, end.workspace)
    return True


def _predecessor(task: Task) -> Attempt | None:
    """The attempt that this one goes on from."""
    continuation = task.batch.continues.get(task.key)
    if continuation is None:
        return None
    earlier = task.parents.earlier_attempt(continuation.attempt)
    return earlier if earlier and earlier.key == task.key else None


def _is_resuming(task: Task) -> bool:
    """Whether it goes on from the checkpoint of another recipe, which must stay as it is."""
    continuation = task.batch.continues.get(task.key)
    return continuation is not None and continuation.resumed == continuation.attempt


def _take_over(task: Task) -> Workspace | None:
    earlier = _predecessor(task)
    if earlier is None or earlier.workspace is None or not earlier.has_checkpoint:
        return None
    if earlier.succeeded or _is_resuming(task):
        return None
    if not format1.goes_on_in_place(earlier):
        try:
            results.idle_mark(task.run, earlier.workspace).unlink()
        except FileNotFoundError:
            return None
    return Workspace(earlier.workspace.folder, earlier.workspace.checkpoint)


def _carry_over(task: Task) -> None:
    """Bring what the earlier attempt left into this one's own folders, unless they are the same."""
    run, earlier = task.run, _predecessor(task)
    old = earlier.workspace if earlier else None
    if earlier and old and earlier.has_checkpoint and results.has_checkpoint(run, old):
        if old.checkpoint != task.workspace.checkpoint:
            _copy(task, old)
    elif _is_resuming(task):
        raise HpckitError("the checkpoint that it was to resume from is gone", "Submit again to start anew.")
    elif old:
        move_drafts(replace(task.scope, folder=run.absolute(old.folder)), task.scope)


def _copy(task: Task, old: Workspace) -> None:
    """The checkpoint is copied first, so the files are at least as new. It gets its name last, so they are whole."""
    run, scope = task.run, task.scope
    unfinished = f"{scope.checkpoint}.partial"
    run.make(os.path.dirname(unfinished))
    shutil.copytree(run.absolute(old.checkpoint), unfinished, symlinks=True)
    if os.path.isdir(run.absolute(old.folder)):
        run.make(os.path.dirname(scope.directory))
        shutil.copytree(run.absolute(old.folder), scope.directory, symlinks=True)
    os.rename(unfinished, scope.checkpoint)
