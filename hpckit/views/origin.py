"""Finds the attempt that made a file: one in a run's directory, or a published copy."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from hpckit.engine.publishing import content_digest, path_digest
from hpckit.engine.state import RunState
from hpckit.engine.task import TaskState
from hpckit.model.errors import InputError
from hpckit.records import files, finding, published
from hpckit.records.attempt import Outcome
from hpckit.records.entry import Attempt
from hpckit.records.layout import RunDir
from hpckit.records.revisions import find_plan


@dataclass(frozen=True)
class Publishing:
    """A run's note that it has published to `target`."""

    target: Path
    #: The digest of the result and its output.
    content: str
    time: int


@dataclass(frozen=True)
class Origin:
    """With no `attempt`, the path is where a task's result will be."""

    step: str
    attempt: Attempt | None = None
    task: TaskState | None = None
    #: The path that was asked for. For a published one, the output that it is a copy of.
    path: str = ""
    output: str | None = None
    is_edited_copy: bool = False


def find_run_of(path: Path, root: Path) -> tuple[RunDir, Publishing | None]:
    """The run that holds a path, or that last published it. `root` holds this user's runs."""
    spellings = list(dict.fromkeys([path, Path(os.path.realpath(path))]))
    for spelling in spellings:
        for folder in spelling.parents:
            run = RunDir(folder)
            if run.exists and find_plan(run):
                return run, None
    targets = [target for spelling in spellings for target in (spelling, *spelling.parents)]
    roots = dict.fromkeys([root, *(target / ".hpckit" for target in targets)])
    runs = (run for own in roots if os.access(own, os.R_OK | os.X_OK) for run in finding.list_runs(own))
    found = [(run, publishing) for run in runs for publishing in _publishings(run, targets)]
    if found:
        return max(found, key=lambda pair: pair[1].time)
    if not os.path.lexists(path):
        raise InputError("there is no such file", "Give a step, or a file that a task made.", str(path))
    remedy = "hpckit knows the files in a task's own folder, and those under `publish`."
    raise InputError(f"no run in {root} made it", remedy, str(path))


def origin_in_run(state: RunState, path: Path) -> Origin:
    """Links are followed one at a time, since an output may itself be a link to what another task made."""
    makers = _makers(state)
    run = Path(os.path.realpath(state.run.path))
    for prefix in (*reversed(path.parents), path):
        real = Path(os.path.realpath(prefix))
        if not real.is_relative_to(run):
            continue
        inside = real.relative_to(run)
        for folder in (inside, *inside.parents):
            if str(folder) in makers:
                attempt = makers[str(folder)]
                own = state.run.path / inside / path.relative_to(prefix)
                return Origin(attempt.entry.batch.step, attempt, path=str(own))
    for step, tasks in state.tasks.items():
        for task in tasks:
            if path.is_relative_to(state.run.link(step, task.task.key)):
                return Origin(step, task=task, path=str(path))
    remedy = "Give a path in one task's folder under steps/ or attempts/, or a step's name."
    raise InputError(f"no task of {state.run.name} made it", remedy, str(path))


def origin_of_published(state: RunState, path: Path, publishing: Publishing) -> Origin:
    for attempt in _attempts(state):
        for output in attempt.end.outputs if attempt.end else ():
            if content_digest(attempt, output) == publishing.content:
                is_edited = published.is_foreign(state.run, str(publishing.target))
                return Origin(attempt.entry.batch.step, attempt, None, str(path), output, is_edited)
    cause = f"{state.run.name} published it, but has lost the record of the task that made it"
    raise InputError(cause, "Submit the workflow again to make it anew.", str(path))


def _publishings(run: RunDir, targets: Iterable[Path]) -> Iterator[Publishing]:
    notes = [name for name in files.list_folder(run.published) if not name.endswith(published.REFUSED)]
    plan = find_plan(run) if notes else None
    if plan is None:
        return
    by_digest = {path_digest(plan, str(target)): target for target in targets}
    for name in notes:
        place, _, content = name.partition(".")
        if place in by_digest:
            yield Publishing(by_digest[place], content, (run.published / name).stat().st_mtime_ns)


def _attempts(state: RunState) -> Iterator[Attempt]:
    return (attempt for entry in state.records.entries() for attempt in entry.attempts())


def _makers(state: RunState) -> dict[str, Attempt]:
    """By folder, from the run's directory, the last attempt that worked there."""
    makers: dict[str, Attempt] = {}
    for attempt in _attempts(state):
        workspace = attempt.workspace
        for folder in (workspace.folder, workspace.checkpoint) if workspace else ():
            if folder not in makers or attempt.outcome is not Outcome.RELEASED:
                makers[folder] = attempt
    return makers
