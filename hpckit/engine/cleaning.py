"""Deletes a run, or what its current results have replaced."""

from __future__ import annotations

import os
import shutil
from pathlib import Path

from hpckit.engine import retention
from hpckit.engine.state import RunState
from hpckit.model.errors import InputError
from hpckit.records import results
from hpckit.records.finding import list_runs
from hpckit.records.layout import RunDir
from hpckit.records.revisions import find_plan

#: By the name of a run, the other runs that read a path in it, each with that path.
Readers = dict[str, list[tuple[RunDir, str]]]


def remove_run(state: RunState, dry_run: bool, readers: Readers | None = None) -> int:
    """Gives its size. One that is under way, or holds another run's input, is refused.

    `readers` spares a caller that removes many runs from looking at all the others each time.
    """
    run, records = state.run, state.records
    has_work = any(not entry.finished for entry in records.entries())
    if records.all_damage():
        is_under_way = bool(state.live_jobs())  # its records cannot say
    else:
        is_under_way = has_work or not state.finished
    if is_under_way:
        raise InputError(f"the run {run.name} is under way", f"Wait for it, or `hpckit cancel {run.name}` first.")
    _check_holds_no_input(run, find_readers(run.path.parent) if readers is None else readers)
    size = sum(status.st_size for status in results.file_statuses(str(run.path)))
    if not dry_run:
        # Once renamed, the run is gone for everyone, even if the slow part is interrupted.
        shutil.rmtree(run.path.rename(run.path.with_name(f".removed-{os.urandom(4).hex()}")))
    return size


def remove_replaced(state: RunState, dry_run: bool) -> dict[Path, int]:
    """Gives each folder that goes, with the bytes that this frees."""
    attempts = [attempt for task in state.all_tasks() for attempt in retention.cleanable(task)]
    # A deletion may have been cut short, and an attempt that was given up may have written since.
    attempts += [attempt for task in state.all_tasks() for attempt in retention.removed(task)]
    freed: dict[Path, int] = {}
    for attempt in attempts:
        if attempt.workspace and attempt.entry.batch.revision <= state.head.revision:
            folders = map(state.run.absolute, (attempt.workspace.folder, attempt.workspace.checkpoint))
            freed |= {Path(folder): results.freed_bytes(folder) for folder in folders if os.path.isdir(folder)}
            if not dry_run:
                results.remove(state.run, attempt)
    return freed


def find_readers(root: Path) -> Readers:
    readers: Readers = {}
    runs = list_runs(root)
    names = {Path(os.path.realpath(run.path)): run.name for run in runs}
    for run in runs:
        plan = find_plan(run)
        for path in (plan.directory, *plan.inputs) if plan else ():
            real = Path(os.path.realpath(path))
            for holder in {names[folder] for folder in (real, *real.parents) if folder in names} - {run.name}:
                readers.setdefault(holder, []).append((run, path))
    return readers


def _check_holds_no_input(run: RunDir, readers: Readers) -> None:
    for other, path in readers.get(run.name, ()):
        if other.exists:
            cause = f"the run {run.name} holds {path}, an input of the run {other.name}"
            raise InputError(cause, "Move that file elsewhere, or remove that run first.")
