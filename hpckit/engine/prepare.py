"""Plans a workflow against a site and an existing run. It reads files and asks the back end, and submits nothing."""

from __future__ import annotations

import os
import re
import subprocess
import sys
import time
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from datetime import datetime
from pathlib import Path
from typing import Any

from hpckit.backends import default_backend, open_backend
from hpckit.backends.base import Backend, Estimate, RefusedError
from hpckit.backends.slurm.script import render
from hpckit.code import Code, gather_code, module_source
from hpckit.engine.drafts import Draft, Drafter, try_out, wants_guard
from hpckit.engine.observe import check_owner, observe
from hpckit.engine.preview import describe_plan, plan_json, plan_notes
from hpckit.engine.state import RunState, TaskState
from hpckit.model import VERSION
from hpckit.model.errors import InputError
from hpckit.model.params import is_url, resolve_params
from hpckit.model.profile import Profile, find_profile
from hpckit.model.resources import Resources
from hpckit.model.secrets import conceal
from hpckit.model.site import Site
from hpckit.model.table import read_table
from hpckit.model.workflow import Step, Workflow, load
from hpckit.planning.requests import helper_fit, helper_request
from hpckit.planning.scope import Scope
from hpckit.planning.steps import Outside, blame, plan_steps
from hpckit.planning.sweep import digest, slug
from hpckit.records import files
from hpckit.records.layout import RunDir, place_run, run_root
from hpckit.records.ledger import attempts_by_key, read_entries
from hpckit.records.plan import Head, RunPlan, StepPlan
from hpckit.records.stamps import count_files, stamp

#: Slurm is asked to try out at most this many of a step's different jobs.
MAX_TRIALS = 3


@dataclass(frozen=True)
class Plan:
    """What `submit` would do now. Print it, or hand it to `hpckit.submit`."""

    state: RunState = field(repr=False)
    site: Site = field(repr=False)
    jobs: tuple[Draft, ...] = field(repr=False)
    #: By step: how many tasks run for each reason.
    reasons: Mapping[str, Mapping[str, int]]
    #: By step and batch number.
    estimates: Mapping[tuple[str, int], Estimate] = field(repr=False)
    codes: tuple[Code, ...] = field(repr=False)
    secrets: Mapping[str, str] = field(repr=False)
    #: The params that are paths.
    paths: tuple[str, ...] = field(repr=False)
    #: Why no helper job can look after the run; "" if one can, or none is needed.
    helperless: str = field(default="", repr=False)

    @property
    def gpu_hours(self) -> float:
        """The most that the jobs can use, if each runs to its time limit."""
        return sum(job.request.gpus * job.pack.jobs * job.pack.fit.shape.time for job in self.jobs) / 3600

    @property
    def notes(self) -> list[str]:
        """What the user should know before walking away."""
        return plan_notes(self)

    def scripts(self) -> list[str]:
        return [render(job.request) for job in self.jobs]

    def to_json(self) -> dict[str, Any]:
        return plan_json(self)

    def _repr_html_(self) -> str:
        from hpckit.engine.pages import plan_page

        return plan_page(self.to_json())

    def __str__(self) -> str:
        return describe_plan(self)


def plan(
    workflow: Workflow | str | os.PathLike[str],
    params: Mapping[str, Any] | None = None,
    *,
    label: str | None = None,
    site: Profile | str | os.PathLike[str] | None = None,
    local: bool = False,
    retry: bool = False,
    due: datetime | None = None,
    absent: list[str] | None = None,
) -> Plan:
    """Check a workflow, and work out the jobs that its run still needs. With `retry`, failed tasks are among them.

    `due` is the time that the run stands for; by default the minute in which it was first submitted. Given a
    list as `absent`, inputs that do not exist are no error, and are added to it.
    """
    workflow = workflow if isinstance(workflow, Workflow) else load(workflow)
    profile = site if isinstance(site, Profile) else find_profile(site)
    secrets: dict[str, str] = {}
    values = resolve_params(workflow.params, params or {}, workflow.directory, workflow.where / "params")
    values = conceal(values, secrets)
    workflow = replace(workflow, steps={name: _concealed(step, secrets) for name, step in workflow.steps.items()})
    source = workflow.where.file or str(workflow.directory)
    label = _check_label(label) if label is not None else _label(workflow, values)
    run = place_run(run_root(profile), workflow.name, label, source)
    kind = "local" if local else default_backend()
    base = RunPlan(workflow.name, label, str(workflow.directory), values, {}, kind, "", profile, sys.executable)
    base = replace(base, due=_due(run, due))
    stamps: dict[str, str] = {}

    def stamped(location: str) -> str:
        try:
            return stamps.get(location) or stamps.setdefault(location, _stamp(location))
        except FileNotFoundError:
            if absent is None:
                raise
            absent.append(location)
            return stamps.setdefault(location, "absent")

    outside = Outside(
        table=lambda path: conceal(read_table(path), secrets),
        stamp=stamped,
        source=module_source,
        code=gather_code,
        keys=lambda step: attempts_by_key(read_entries(run, step)),
    )
    planned, codes = plan_steps(workflow, base, run, outside)
    paths = tuple(name for name, param in workflow.params.items() if param.type == "path")
    inputs = tuple(sorted(filter(None, {*stamps, *(values[name] or "" for name in paths)})))

    backend = open_backend(kind, profile, run.local_jobs)
    snapshot = backend.site()
    versions = {"python": sys.version.split()[0], "hpckit": VERSION, **planned.versions}
    planned = replace(
        planned, cluster=snapshot.name, versions=versions, commit=_commit(workflow.directory), inputs=inputs
    )
    state, reasons = _compare(run, planned, source, backend, retry)
    drafts = tuple(Drafter(state, snapshot, backend.estimate, where=workflow.where).drafts())
    estimates, helperless = _try_out(drafts, snapshot, backend, workflow), _try_helper(state, drafts, snapshot, backend)
    return Plan(state, snapshot, drafts, reasons, estimates, tuple(codes), secrets, paths, helperless)


def _stamp(location: str) -> str:
    if not is_url(location) and not os.path.isfile(location):
        from hpckit.store.verify import require_whole

        require_whole(location)
    return stamp(location)


def _concealed(step: Step, secrets: dict[str, str]) -> Step:
    keys = {key: conceal(value, secrets) for key, value in vars(step).items() if not isinstance(value, Resources)}
    return replace(step, **keys)


def _label(workflow: Workflow, values: Mapping[str, Any]) -> str:
    """The params that differ from their defaults, to read, and a digest of them all, to tell runs apart."""
    if not values:
        return "default"
    required = {name: values[name] for name, p in workflow.params.items() if p.default is None and not p.optional}
    defaults = conceal(resolve_params(workflow.params, required, workflow.directory, workflow.where), {})
    changed = {
        name: Path(value).stem if workflow.params[name].type == "path" and value else value
        for name, value in sorted(values.items())
        if name in required or value != defaults[name]
    }
    words = re.sub(r"[^\w-]+", "-", slug(changed).replace("=", ""))[:32].strip("-") if changed else "default"
    return f"{words}-{digest(values)[:8]}"


def _due(run: RunDir, given: datetime | None) -> str:
    if given is None and (head := files.read(run.head, Head)) and (kept := run.read_plan(head.plan).due):
        return kept
    due = given or datetime.now().replace(second=0)
    return (due if due.tzinfo else due.astimezone()).isoformat(timespec="seconds")


def _check_label(label: str) -> str:
    if not re.fullmatch(r"\w[\w.:=,+@ -]{0,79}", label):
        raise InputError(f"{label!r} cannot name a run", "Use up to 80 letters, digits and . _ - : = , +", "--label")
    return label


def _compare(
    run: RunDir, planned: RunPlan, source: str, backend: Backend, retry: bool
) -> tuple[RunState, dict[str, dict[str, int]]]:
    """The run as it would be under the new plan, and why each of its due tasks is due."""
    before = files.read(run.head, Head)
    if before:
        check_owner(run, before)
    old = run.read_plan(before.plan) if before else planned
    moved = old.backend != planned.backend
    if moved and not observe(run, open_backend(old.backend, old.profile, run.local_jobs)).finished:
        cause = f"the run {run.name} is still under way {'on this machine' if old.backend == 'local' else 'on Slurm'}"
        raise InputError(cause, "Wait for it, cancel it, or give another --label.")
    head = Head(source, "", time.time(), os.getuid(), redo=before.redo if before else {}, origin=os.getcwd())
    state = observe(run, backend, draft=(head, planned))
    if state.unreachable:
        raise state.unreachable
    redo = {step: dict(keys) for step, keys in head.redo.items()}
    why: dict[tuple[str, int], str] = {}
    for name, step in planned.steps.items():
        for task in state.tasks[name]:
            if reason := _redo_reason(state, step, task, retry):
                why[name, task.index] = reason
                redo.setdefault(name, {})[task.task.key] = task.history[-1].entry.batch.number
    state.head = replace(head, redo=redo)
    reasons: dict[str, dict[str, int]] = {name: {} for name in planned.steps}
    for name, tasks in state.derive().tasks.items():
        for task in (task for task in tasks if task.due):
            reason = why.get((name, task.index)) or _due_reason(state, planned.steps[name], task)
            reasons[name][reason] = reasons[name].get(reason, 0) + 1
    return state, reasons


def _redo_reason(state: RunState, step: StepPlan, task: TaskState, retry: bool) -> str | None:
    if task.state == "succeeded":
        return _purged(task, Scope(state.run, state.plan, step, task.index).outputs())
    if task.state == "cancelled" and task.history:
        return "it was cancelled"
    return "it failed" if retry and task.state == "failed" else None


def _purged(task: TaskState, outputs: Mapping[str, str]) -> str | None:
    for name, path in outputs.items():
        if not os.path.exists(path):
            return f"its output {name} is gone"
        if os.path.isdir(path) and (end := task.success) and count_files(path) < (end.files or {}).get(name, 0):
            return f"its output {name} has lost files"
    return None


def _due_reason(state: RunState, step: StepPlan, task: TaskState) -> str:
    if not task.history:
        return "new"
    if task.own:
        return "it has not finished"
    old = state.run.read_plan(task.history[-1].entry.batch.plan).steps[step.name]
    changed = [part for part, value in step.parts.items() if old.parts.get(part) != value]
    return f"{' and '.join(changed) or 'a task before it'} changed"


def _try_out(
    drafts: tuple[Draft, ...], site: Site, backend: Backend, workflow: Workflow
) -> dict[tuple[str, int], Estimate]:
    """Let the back end judge each step's job, so that none is refused after others were submitted."""
    estimates = {}
    tried: dict[str, int] = {}
    answers: dict[object, Estimate | None] = {}
    for draft in drafts:
        render(draft.request)  # refuses what cannot stand in a script
        directives = draft.request.directives
        tried[draft.step] = tried.get(draft.step, 0) + (directives not in answers)
        if directives not in answers and tried[draft.step] <= MAX_TRIALS:
            with blame(workflow.where / "steps" / draft.step / "resources"):
                answers[directives] = try_out(draft, site, backend.estimate)
        if estimate := answers.get(directives):
            estimates[draft.step, draft.number] = estimate
    return estimates


def _try_helper(state: RunState, drafts: tuple[Draft, ...], site: Site, backend: Backend) -> str:
    if site.backend == "local" or not drafts:
        return ""
    if not site.profile.submit_from_nodes:
        return "jobs may not submit here"
    guarded = next((draft for draft in drafts if wants_guard(state, draft)), None)
    why = "a helper job would be billed a whole node"
    for borrow in (False, True):
        if sized := helper_fit(site, (guarded or drafts[0]).pack.fit.needs, borrow):
            try:
                if guarded:
                    backend.estimate(helper_request(state.run, state.plan, sized, site))
            except RefusedError as error:
                why = "" if error.for_now else f"no helper job is accepted ({error.cause}; try service_partition)"
            else:
                return ""
    return why


def _commit(directory: Path) -> str | None:
    """The git commit of the workflow's directory, with -dirty if tracked files differ from it."""
    if not any((folder / ".git").exists() for folder in (directory, *directory.parents)):
        return None
    command = ["git", "-C", str(directory), "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
    try:
        return subprocess.run(command, capture_output=True, text=True, timeout=10, check=False).stdout.strip() or None
    except (OSError, subprocess.TimeoutExpired):
        return None
