"""Makes the scratch folder of `hpckit debug`: a run of one attempt, which reads its parents from the real run."""

from __future__ import annotations

import os
import shutil
import tempfile
from dataclasses import replace
from pathlib import Path

from hpckit.engine.batches import with_tasks
from hpckit.engine.state import RunState
from hpckit.engine.task import Group, Standing, TaskState
from hpckit.model.errors import InputError
from hpckit.planning.scope import Scope
from hpckit.records import files, revisions
from hpckit.records.attempt import Workspace
from hpckit.records.batch import Batch, Shape
from hpckit.records.layout import RunDir
from hpckit.records.plan import RunPlan
from hpckit.runtime.debug import BATCH, WORKSPACE
from hpckit.runtime.task import DEBUGGED_RUN

#: Beside the runs, since the compute nodes see those.
AREA = ".debug"


def check_parents(state: RunState, step: str, task: TaskState) -> None:
    """Raises InputError unless all that the task reads is there."""
    place, reads = f"task {task.index} of {step}", state.plan.steps[step].reads
    for group in task.needs:
        parent = group.edge.parent
        if group.standing is not Standing.DONE:
            raise InputError(
                f"it needs a result of {parent}, which is not there", f"Let {parent} succeed first.", place
            )
        for result in group.results():
            for output in result.freed:
                if f"{parent}.{output}" in reads:
                    remedy = f"Make it again with `hpckit submit FILE --force {parent} --until {parent}`."
                    raise InputError(f"it reads {parent}.{output}, which is temporary and was deleted", remedy, place)


def last_checkpoint(task: TaskState) -> Workspace | None:
    saved = [attempt.workspace for attempt in task.own if attempt.has_checkpoint]
    return saved[-1] if saved else None


def new_folder(run: RunDir, step: str, index: int) -> RunDir:
    area = run.path.parent / AREA
    area.mkdir(exist_ok=True)
    return RunDir(Path(tempfile.mkdtemp(prefix=f"{step[:100]}.{index}.", dir=area)))


def fill_folder(folder: RunDir, state: RunState, plan: RunPlan, step: str, task: TaskState, shape: Shape) -> None:
    """`plan` is the run's, as the debugged task is to see it."""
    (folder.path / DEBUGGED_RUN).symlink_to(state.run.path)
    (folder.path / "steps").symlink_to(state.run.path / "steps")  # for what is read through `run.dir`
    if task.rounds and task.latest == task.rounds[-1]:
        task = replace(task, rounds=task.rounds[:-1])  # a loop that ran out of rounds has no next one
    empty = Batch(step, BATCH, folder.new_token(), 0, "", "", (), (), (), (), shape)
    batch = with_tasks(empty, state, [task], Group.results)
    # With a continuation it would take over the files of a real attempt.
    batch = replace(batch, plan=revisions.write_plan(folder, plan), expansions={}, continues={})
    folder.make(folder.batch(step, BATCH).bucket(0))
    files.publish(folder.batch(step, BATCH).record, batch, sync=False)


def copy_checkpoint(folder: RunDir, run: RunDir, saved: Workspace) -> None:
    """With the files that its attempt had written, as a retry would find them."""
    for theirs, ours in ((saved.checkpoint, WORKSPACE.checkpoint), (saved.folder, WORKSPACE.folder)):
        if os.path.isdir(run.absolute(theirs)):
            shutil.copytree(run.absolute(theirs), folder.absolute(ours), symlinks=True)


def outputs_in(folder: RunDir, plan: RunPlan, step: str, index: int) -> dict[str, Path]:
    """Those that were written."""
    scope = Scope(folder, plan, plan.steps[step], index, folder.absolute(WORKSPACE.folder))
    return {name: Path(path) for name, path in scope.outputs().items() if os.path.exists(path)}


def remove_if_unused(folder: RunDir) -> bool:
    """Gives True if the task left no file, so that the folder is gone."""
    own = (folder.absolute(WORKSPACE.folder), folder.absolute(WORKSPACE.checkpoint))
    if any(names for path in own for _, _, names in os.walk(path)):
        return False
    shutil.rmtree(folder.path, ignore_errors=True)
    return True
