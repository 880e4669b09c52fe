"""A `stage` step with `append`. A result never changes, so each is a snapshot of the store, made of hard links."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from hpckit.model.errors import StoreError
from hpckit.model.params import locate
from hpckit.records import ledger, revisions
from hpckit.records.entry import Attempt
from hpckit.runtime.task import Task
from hpckit.store import durable
from hpckit.store.append.snapshots import snapshot
from hpckit.store.append.writing import Appended
from hpckit.store.manifest import MANIFEST, WORK
from hpckit.store.verify import require_whole
from hpckit.store.writer import destination_path, draft_of


def append_step(task: Task, destination: str | None, append_to: Callable[[Path], Appended | None]) -> None:
    """The store that grows is `destination`, or else the task's own latest result."""
    output = Path(task.scope.output("store"))
    if destination:
        store = destination_path(locate(str(destination), task.scope.home))
        appended = append_to(store)
        _show(store, output)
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
