"""Notices an input that was edited between the plan and the task, whose result is then not what its recipe says."""

from __future__ import annotations

import glob
import os
from pathlib import Path

from hpckit.model.errors import HpckitError
from hpckit.model.params import is_url
from hpckit.model.where import Where
from hpckit.planning.scope import Scope
from hpckit.records import revisions
from hpckit.runtime.task import Task

#: Seconds by which a plan may have taken its stamps before it was stored, or two hosts' clocks may differ.
_MARGIN = 600
#: By location and the time it was touched, since a job's tasks often share an input.
_stamps: dict[tuple[str, float], str] = {}


def has_changed_input(task: Task) -> bool:
    return not task.is_debugged and is_input_edited(task.scope, task.batch.revision)


def is_input_edited(scope: Scope, revision: int) -> bool:
    """Only what was touched since the plan is stamped again. Of a folder or a pattern, that is the folder itself."""
    step, tasks = scope.step, scope.step.tasks
    if not (step.inputs or tasks.files or step.kind == "stage") or not tasks.step_recipe:
        return False
    from hpckit.engine.stamping import Stamper
    from hpckit.planning.recipes import outside_files, stamp_of

    found = outside_files(scope, tasks.used, Where())
    head = revisions.find_revision(scope.run, revision)
    touched = {location: _touched(location) for _, location in found}
    if head is None or max(touched.values(), default=0) < head.submitted - _MARGIN:
        return False
    known = {location: _stamps[location, when] for location, when in touched.items() if (location, when) in _stamps}
    stamper = Stamper.of_run(scope.run, files=known, urls=dict(scope.plan.url_stamps))
    try:
        return stamp_of(found, stamper, scope.plan.directory, Where()) != tasks.stamp(scope.index)
    except HpckitError:
        return True
    finally:
        _stamps.update({(location, touched[location]): stamp for location, stamp in stamper.files.items()})


def _touched(location: str) -> float:
    if is_url(location):
        return 0.0
    path = next(
        path for path in (Path(location), *Path(location).parents) if not glob.has_magic(str(path)) or path.exists()
    )
    try:
        return os.stat(path).st_ctime
    except OSError:
        return float("inf")
