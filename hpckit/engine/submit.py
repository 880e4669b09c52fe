"""Turns a plan into a run."""

from __future__ import annotations

import os
import time
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from hpckit.code import keep_code
from hpckit.engine.prepare import Plan, plan
from hpckit.engine.run import Run, SiteChoice
from hpckit.model.workflow import Workflow
from hpckit.records import files

#: Seconds for which a plan's snapshot of the site still shows which nodes are free.
FRESH = 10


def start(prepared: Plan) -> Run:
    """Store a plan as its run's own, and submit what it needs."""
    run = store(prepared)
    run.advance(prepared.site if time.time() - prepared.state.head.submitted < FRESH else None)
    return run


def store(prepared: Plan) -> Run:
    state, run = prepared.state, prepared.state.run
    for code in prepared.codes:
        keep_code(run, code)
    files.publish(run.head, replace(state.head, plan=run.write_plan(state.plan)))
    if run.path.parent.name == ".hpckit" and not (ignore := run.path.parent / ".gitignore").exists():
        ignore.write_text("*\n")
    return Run(run, prepared.secrets)


def submit(
    workflow: Plan | Workflow | str | os.PathLike[str],
    params: Mapping[str, Any] | None = None,
    *,
    label: str | None = None,
    site: SiteChoice = None,
    local: bool = False,
    retry: bool = False,
    wait: bool = False,
) -> Run:
    """Submit what a workflow's run is missing, and return. A local run always waits."""
    if not isinstance(workflow, Plan):
        workflow = plan(workflow, params, label=label, site=site, local=local, retry=retry)
    run = start(workflow)
    if wait or run.is_local:
        run.wait()
    return run
