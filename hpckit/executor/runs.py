"""Makes an executor's run, and finds it again. Those of the name `fit` are `fit.1`, `fit.2` and so on."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from hpckit.api.run import Run, SiteChoice, profile_of
from hpckit.api.submit import plan, store
from hpckit.backends import default_backend
from hpckit.model.errors import InputError, suggest
from hpckit.model.resources import RESOURCE_KEYS
from hpckit.model.units import parse_time
from hpckit.model.where import Where, parse_count
from hpckit.model.workflow import Step, Workflow
from hpckit.planning.packing import PACK_JOBS
from hpckit.records import files, finding
from hpckit.records.layout import RunDir
from hpckit.records.plan import FED
from hpckit.records.revisions import find_plan
from hpckit.system.cpus import usable_cpus

STEP = "calls"
SOFTWARE_KEYS = ("env", "modules", "container", "python", "conda")
_OWN_KEYS = ("name", "max_workers", "retries", "initializer", "initargs", "idle", "site", "local")


def create_run(
    name: str, max_workers: int | None, idle: int | str, site: SiteChoice, local: bool, keys: Mapping[str, Any]
) -> Run:
    """With no calls yet, and so no job. `keys` are the step's `retries`, its resources and its software."""
    for key in keys.keys() - {"retries", *RESOURCE_KEYS, *SOFTWARE_KEYS}:
        raise InputError(f"there is no keyword '{key}'", suggest(key, (*_OWN_KEYS, *RESOURCE_KEYS, *SOFTWARE_KEYS)))
    for key in (key for key in ("nodes", "processes", "exclusive") if keys.get(key) not in (None, False)):
        if key == "exclusive" or keys[key] != 1:
            raise InputError("a call is one process, in a job that it shares", "Make it a step of a workflow.", key)
    if max_workers is None:
        max_workers = usable_cpus() if local or default_backend() == "local" else PACK_JOBS
    step = Step(
        call=FED,
        args={"call": "{{ call }}", "idle": Where("idle").parse(parse_time, idle)},
        sweep={"call": {"range": 1}},  # the plan tries a job for this one; the run has as many as its feed says
        warm=True,
        max_running=Where("max_workers").parse(parse_count, max_workers),
        resources={key: value for key, value in keys.items() if key in RESOURCE_KEYS},
        **{key: value for key, value in keys.items() if key not in RESOURCE_KEYS and value is not None},
    )
    workflow, profile = Workflow(name, {STEP: step}, directory=Path.cwd(), where=Where()), profile_of(site)
    root = finding.run_root(profile)
    while True:
        number = max(_numbered(root, name), default=0) + 1
        prepared = plan(workflow, label=str(number), site=profile, local=local)
        try:
            prepared.state.run.path.mkdir(parents=True)
        except FileExistsError:
            if number not in _numbered(root, name):
                raise
            continue  # another executor has taken the number
        return store(replace(prepared, jobs=()))


def find_run(name: str | os.PathLike[str], site: SiteChoice) -> Run:
    """By its directory or its full name, or else the latest of this name, from this folder if there is one."""
    root = finding.run_root(profile_of(site))
    numbered = [run for _, run in sorted(_numbered(root, os.fspath(name)).items(), reverse=True)]
    numbered.sort(key=finding.is_here, reverse=True)
    for run in (RunDir(Path(os.path.abspath(name))), RunDir(root / name), *numbered):
        if _is_an_executor(run):
            return Run(run)
    known = dict.fromkeys(run.name.rpartition(".")[0] for run in finding.list_runs(root) if _is_an_executor(run))
    raise InputError(f"there is no executor '{name}' in {root}", suggest(os.fspath(name), known))


def _is_an_executor(run: RunDir) -> bool:
    planned = find_plan(run)
    return planned is not None and planned.is_fed


def _numbered(root: Path, name: str) -> dict[int, RunDir]:
    matches = (re.fullmatch(rf"{re.escape(name)}\.(\d+)", own) for own in files.list_folder(root))
    return {int(match[1]): RunDir(root / match[0]) for match in matches if match}
