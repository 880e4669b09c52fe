"""Gives a workflow and its params their run."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from hpckit.model.errors import InputError
from hpckit.model.numbers import unspelled
from hpckit.model.params import resolve_params
from hpckit.model.secrets import conceal, markers_in
from hpckit.model.workflow import Workflow
from hpckit.records.finding import list_runs, place_run
from hpckit.records.layout import RunDir
from hpckit.records.plan import RunPlan
from hpckit.records.recipe import digest, portable
from hpckit.records.revisions import find_head, find_plan
from hpckit.records.tasks import slug

_MADE_FROM_PARAMS = re.compile(r"[\w-]*-[0-9a-f]{8}")


def source_of(workflow: Workflow) -> str:
    return workflow.where.file or str(workflow.directory)


def name_run(root: Path, workflow: Workflow, values: Mapping[str, Any], label: str | None) -> tuple[RunDir, str]:
    """The run's directory, and its label. With no `label`, the params' `values` give one."""
    if label is not None:
        if not re.fullmatch(r"\w[\w.:=,+@ -]{0,79}", label):
            remedy = "Use up to 80 letters, digits and . _ - : = , +"
            raise InputError(f"{label!r} cannot name a run", remedy, "--label")
        return place_run(root, workflow.name, label, source_of(workflow)), label
    label = _label(workflow, values)
    run = place_run(root, workflow.name, label, source_of(workflow))
    if values and not run.exists:
        return _with_same_params(root, workflow, values, label) or (run, label)
    return run, label


def _label(workflow: Workflow, values: Mapping[str, Any]) -> str:
    """The params that differ from their defaults, to read, and a digest of them all, to tell runs apart."""
    if not values:
        return "default"
    required = {
        name: values[name]
        for name, param in workflow.params.items()
        if param.default is None and not param.optional and param.type != "secret"
    }
    declared = {name: param for name, param in workflow.params.items() if name not in required}
    defaults = conceal(resolve_params(declared, {}, workflow.directory, workflow.where), {})
    changed = {
        name: Path(value).stem if workflow.params[name].type == "path" and value else value
        for name, value in sorted(values.items())
        if name in required or value != defaults[name]
    }
    words = re.sub(r"[^\w-]+", "-", slug(changed).replace("=", ""))[:32].strip("-") if changed else "default"
    return f"{words}-{digest(values)[:8]}"


def _with_same_params(
    root: Path, workflow: Workflow, values: Mapping[str, Any], label: str
) -> tuple[RunDir, str] | None:
    """A run whose label came from these same params, when the project lay elsewhere or a secret went unrecognised."""
    wanted = portable(unspelled(values), str(workflow.directory))
    prefix = f"{workflow.name}."
    if not markers_in(values):
        prefix += label.rpartition("-")[0]  # the words of a label hold no folder
    for run in reversed(list_runs(root, prefix)):
        head = find_head(run)
        if head is None or head.user != os.getuid() or not is_same_project(root, head.source, source_of(workflow)):
            continue
        plan = find_plan(run)
        if plan is None or not _is_named_by_params(plan):
            continue
        given = {name: value for name, value in plan.params.items() if name not in workflow.bound_params}
        if portable(unspelled(conceal(given, {})), plan.directory) == wanted:
            return run, plan.label
    return None


def is_same_project(root: Path, old: str, new: str) -> bool:
    """Whether a run in `root` that was made from the file or folder `old` belongs to the project of `new`."""
    if old == new or not os.path.exists(old):
        return True  # it was renamed, if it is gone
    # A copy of a project brings its runs along.
    return (
        root.name == ".hpckit" and Path(new).is_relative_to(root.parent) and not Path(old).is_relative_to(root.parent)
    )


def _is_named_by_params(plan: RunPlan) -> bool:
    return _MADE_FROM_PARAMS.fullmatch(plan.label) is not None
