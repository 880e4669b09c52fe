"""A `stage` step with `append`. A result never changes, so each is a snapshot of the store, made of hard links."""

from __future__ import annotations

import os
import shlex
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from hpckit.model.errors import StoreError
from hpckit.model.params import locate
from hpckit.model.units import plural
from hpckit.records import files, ledger, revisions
from hpckit.records.entry import Attempt
from hpckit.records.recipe import digest
from hpckit.runtime.task import Task
from hpckit.store import durable
from hpckit.store.append.snapshots import snapshot
from hpckit.store.append.stored import exists, files_kept_only_in
from hpckit.store.append.writing import Appended
from hpckit.store.manifest import MANIFEST, WORK
from hpckit.store.sources import list_source
from hpckit.store.verify import require_whole
from hpckit.store.writer import destination_path, draft_of


@dataclass(frozen=True)
class LatestSnapshot:
    """Where the result of the last append to a destination lies. It is noted beside the runs, for all of them."""

    path: str


def append_step(task: Task, source: str, destination: str | None, append_to: Callable[[Path], Appended | None]) -> None:
    """The store that grows is `destination`, or else the task's own latest result."""
    output = Path(task.scope.output("store"))
    if destination:
        store = destination_path(locate(str(destination), task.scope.home))
        note = task.run.path.parent / ".appended" / f"{digest(str(store))}.json"
        if not exists(store):
            _refuse_to_start_anew(store, source, files.read_intact(note, LatestSnapshot))
        appended = append_to(store)
        _show(store, output)
        note.parent.mkdir(exist_ok=True)
        files.publish(note, LatestSnapshot(str(output)))
    else:
        # It grows in the draft's place, from where the attempt after a pause or a kill takes it over.
        store = draft_of(output) / WORK / "growing"
        earlier = None if store.exists() else _latest_result(task)
        if earlier:
            with durable.writing(output):
                snapshot(earlier, store, durable.link_or_copy)
        appended = append_to(store)
        with durable.writing(output):
            durable.replace_folder(store, output)
            durable.remove(draft_of(output))
    assert appended
    print(f"hpckit: {'added ' * bool(appended.added)}{appended}")
    task.report_value(vars(appended))


def _refuse_to_start_anew(store: Path, source: str, latest: LatestSnapshot | None) -> None:
    """The results of a new, shorter store would soon replace the one that is the last copy of the old."""
    if latest is None or not _is_whole(Path(latest.path)):
        return
    gone = files_kept_only_in(Path(latest.path), list_source(source).members)
    if gone:
        cause = f"{store} is gone, and so is the source of a part of it: {plural(len(gone), 'file')}, such as {gone[0]}"
        restore = shlex.join(["cp", "-aT", latest.path, str(store)])
        remedy = f"Restore it from its last result, with `{restore}`, and retry."
        remedy += " To start anew, make it with `hpckit stage --append`."
        raise StoreError(cause, remedy)


def _show(store: Path, output: Path) -> None:
    """A copy could take hours, so where hard links are refused the result leads to the store itself."""
    with durable.writing(output):
        try:
            snapshot(store, output, os.link)
        except FileNotFoundError:
            raise
        except OSError as error:
            print(f"hpckit: the result is a link to {store}, and grows with it: no hard links ({error.strerror})")
            durable.remove(output)
            output.symlink_to(store)


def _latest_result(task: Task) -> Path | None:
    """The store of this task's latest success with the same command and params, unless the step was forced since."""
    head = revisions.find_revision(task.run, task.batch.revision)
    floor = head.floors.get(task.step.name, 0) if head else 0
    for number, entry in sorted(ledger.read_step(task.run, task.step.name).entries.items(), reverse=True):
        batch = entry.batch
        if number <= floor or batch.step_recipe != task.batch.step_recipe or task.key not in batch.keys:
            continue
        position = batch.keys.index(task.key)
        attempt = Attempt(ledger.refresh(task.run, entry, [position]), position)
        if attempt.has_result and attempt.workspace:
            store = Path(replace(task.scope, folder=task.run.absolute(attempt.workspace.folder)).output("store"))
            if _is_whole(store):
                return store
    return None


def _is_whole(store: Path) -> bool:
    try:
        require_whole(store)
    except StoreError:
        return False
    return (store / MANIFEST).exists()
