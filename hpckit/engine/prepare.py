"""Plans a workflow against a site and an existing run. It reads files and asks the back end, and writes nothing."""

from __future__ import annotations

import os
import subprocess
import sys
import time
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Any

from hpckit.backends import default_backend, open_run_backend
from hpckit.backends.base import Backend, Estimate, RefusedError
from hpckit.code import Code, gather_code, module_source
from hpckit.engine import trials
from hpckit.engine.assess import assess
from hpckit.engine.changes import Changes, Request, compare
from hpckit.engine.drafts import Draft, Drafter
from hpckit.engine.forecast import later_drafts
from hpckit.engine.hosts import HostDraft, plan_hosts
from hpckit.engine.naming import name_run, source_of
from hpckit.engine.observe import backend_of, check_owner, observe
from hpckit.engine.resuming import parse_resume
from hpckit.engine.reuse import Finder
from hpckit.engine.snapshot import Queue
from hpckit.engine.stamping import Stamper
from hpckit.engine.state import RunState
from hpckit.engine.targets import check_targets
from hpckit.model import VERSION
from hpckit.model.errors import InputError, suggest
from hpckit.model.numbers import spellings_of
from hpckit.model.params import resolve_params, secret_sources
from hpckit.model.profile import Profile
from hpckit.model.resources import Resources
from hpckit.model.secrets import conceal, conceal_rows
from hpckit.model.site import Site
from hpckit.model.table import Table, read_table
from hpckit.model.textfile import read_text
from hpckit.model.units import MIB
from hpckit.model.workflow import Step, Workflow
from hpckit.planning.groups import settle_groups
from hpckit.planning.steps import Outside, Planned, plan_steps
from hpckit.planning.upgrade import keep_fingerprints
from hpckit.records.finding import run_root
from hpckit.records.folding import can_fold
from hpckit.records.plan import Head, RunPlan
from hpckit.records.reading import Records, read_records, read_results
from hpckit.records.tasks import FOLD_ABOVE, MAX_FOLDERS, MAX_TASKS

MAX_TEMPLATE = 1 * MIB


@dataclass(frozen=True)
class Proposal:
    """What a `submit` would store and hand to the back end."""

    #: The run as it will be.
    state: RunState = field(repr=False)
    changes: Changes = field(repr=False)
    site: Site = field(repr=False)
    jobs: tuple[Draft, ...] = field(repr=False)
    #: The most that late sweeps, conditions and loops can add, which the run's own jobs then submit.
    later: tuple[Draft, ...] = field(repr=False)
    #: By step and batch number.
    estimates: Mapping[tuple[str, int], Estimate] = field(repr=False)
    codes: tuple[Code, ...] = field(repr=False)
    #: The credentials that were found in the workflow and its params, by their markers.
    secrets: Mapping[str, str] = field(repr=False)
    #: The params that are paths, and the URLs whose servers said nothing of them.
    paths: tuple[str, ...] = field(repr=False)
    unanswered: tuple[str, ...] = field(repr=False)
    #: Why no helper job can look after the run; "" if one can, or none is needed.
    helperless: str = field(repr=False)
    #: The jobs of groups, which run those of `jobs` and `later` that have a group.
    hosts: tuple[HostDraft, ...] = field(default=(), repr=False)

    @property
    def reasons(self) -> Mapping[str, Mapping[str, int]]:
        """By step: how many tasks run for each reason."""
        return self.changes.reasons

    @property
    def gpu_hours(self) -> float:
        """The most that the jobs can use, if each runs to its time limit."""
        alone = sum(job.gpu_hours for job in (*self.jobs, *self.later) if not job.group)
        # A host is not sized for the temporary outputs that may have to be made again, but is held meanwhile.
        held = {host.folder.group: host.fit.shape.gpus_held for host in self.hosts}
        remade = sum(
            held.get(job.group, job.request.gpus) * job.pack.jobs * job.batch.shape.time / 3600
            for job in self.later
            if job.group and not job.batch.standby
        )
        return alone + remade + sum(host.gpu_hours for host in self.hosts)


@dataclass(frozen=True)
class Options:
    """`hpckit.plan` describes each."""

    label: str | None = None
    local: bool = False
    retry: bool = False
    resume: Collection[str] = ()
    due: datetime | None = None
    absent: list[str] | None = None
    until: Collection[str] = ()
    force: Collection[str] = ()
    together: bool = False


def prepare(workflow: Workflow, params: Mapping[str, Any], profile: Profile, options: Options) -> Proposal:
    resume = parse_resume(options.resume, workflow.steps)
    until, force = _named(options.until, workflow.steps, "--until"), _named(options.force, workflow.steps, "--force")
    secrets: dict[str, str] = {}
    values = conceal(resolve_params(workflow.params, params, workflow.directory, workflow.where / "params"), secrets)
    workflow = replace(workflow, steps={name: _concealed(step, secrets) for name, step in workflow.steps.items()})
    run, label = name_run(run_root(profile), workflow, values, options.label)
    records = read_records(run, fold_above=FOLD_ABOVE)
    check_owner(records)
    declared = {**workflow.params, **workflow.bound_params}
    values |= conceal(resolve_params(workflow.bound_params, {}, workflow.directory, workflow.where), secrets)

    base = RunPlan(
        name=workflow.name,
        label=label,
        directory=str(workflow.directory),
        params=values,
        spellings=spellings_of(values),
        steps={},
        backend="local" if options.local else default_backend(),
        cluster="",
        profile=profile,
        python=sys.executable,
        due=_due(records, options.due),
        secrets=secret_sources(declared, workflow.directory),
    )
    stamper = Stamper.of_run(run, absent=options.absent)
    steps = _plan(workflow, base, records, stamper, secrets)
    planned = steps.plan
    paths = tuple(name for name, param in declared.items() if param.type == "path")
    inputs = {*steps.inputs, *stamper.files, *stamper.urls, *(values[name] for name in paths if values[name])}
    backend = open_run_backend(planned.backend, profile, run)
    site = backend.site()
    planned = settle_groups(planned, site, options.together, workflow.where_of)
    planned = replace(
        planned,
        cluster=site.name,
        versions={"python": sys.version.split()[0], "hpckit": VERSION, **planned.versions},
        commit=_commit(workflow.directory),
        inputs=tuple(sorted(inputs)),
    )

    def draft_under(plan: RunPlan) -> tuple[RunState, Changes, Drafter, tuple[Draft, ...]]:
        state = _under_new_plan(_refolded(records, plan), plan, source_of(workflow), backend)
        _limit(state, until, force)
        changes = compare(state, Request(options.retry, resume, force, workflow.where_of))
        check_targets(state, workflow.where_of, changes)
        where, unlisted = workflow.where_of, changes.unlisted
        drafter = Drafter(state, site, backend.estimate, where=where, forecasts=True, unlisted=unlisted)
        return state, changes, drafter, tuple(drafter.drafts())

    state, changes, drafter, drafts = draft_under(planned)
    try:
        estimates = trials.try_jobs(drafts, site, backend, workflow.where_of)
    except RefusedError:
        elsewhere = trials.without_refusing_partitions(state, drafts, site, backend)
        if elsewhere is None:
            raise
        state, changes, drafter, drafts = draft_under(elsewhere)
        estimates = trials.try_jobs(drafts, site, backend, workflow.where_of)
    now = tuple(draft for draft in drafts if planned.needs_standby or not draft.batch.standby)
    return Proposal(
        state=state,
        changes=changes,
        site=site,
        jobs=now,
        estimates=estimates,
        later=() if planned.needs_standby else tuple(later_drafts(drafter, drafts)),
        codes=tuple(steps.codes),
        secrets=secrets,
        paths=paths,
        unanswered=tuple(stamper.unanswered),
        helperless=trials.try_helper(state, drafts, site, backend),
        hosts=tuple(plan_hosts(state, drafts, site, backend.estimate, workflow.where_of, changes.unlisted)),
    )


def _plan(workflow: Workflow, base: RunPlan, records: Records, stamper: Stamper, secrets: dict[str, str]) -> Planned:
    earlier = records.plan
    private = {source.file for source in base.secrets.values() if source.file}
    if secrets:
        private.update(workflow.where_of(name).file for name in workflow.steps)
        private.add(workflow.where.file)
    outside = Outside(
        table=lambda path, used: _concealed_table(read_table(path, used), secrets),
        text=lambda path: read_text(path, MAX_TEMPLATE),
        stamp=stamper,
        source=module_source,
        code=gather_code,
        private=frozenset(private),
        keys=partial(_known_keys, records),
        earlier=lambda step: earlier.steps[step].tasks if step in earlier.steps else None,
    )
    steps = plan_steps(workflow, base, records.run, outside)
    if stamper.urls:
        # Servers are slow to answer, so the first pass only collects the URLs, and they are all asked at once.
        stamper.ask_servers(earlier.url_stamps, secrets, base.secrets)
        steps = plan_steps(workflow, base, records.run, outside)
    planned = replace(steps.plan, url_stamps={url: stamp for url, stamp in stamper.urls.items() if stamp})
    return replace(
        steps, plan=keep_fingerprints(planned, steps.written, steps.codes, records.run, earlier.fingerprints)
    )


def _known_keys(records: Records, step: str, size: int) -> set[str]:
    """Those that the step's tasks have had. For a step of this `size`, the ones that are filed anyway are left out."""
    keys: set[str] = set()
    for batch in (entry.batch for entry in records.ledger(step).entries.values()):
        keys.update(batch.tasks.exceptions if batch.tasks and batch.tasks.filed and size > MAX_FOLDERS else batch.keys)
    return keys


def _refolded(records: Records, planned: RunPlan) -> Records:
    """Read again if a step that was folded cannot be under the new plan, or may find results in other runs."""
    finder = Finder(RunState(replace(records, plan=planned), Queue()))
    may_reuse = any(step.folds and step.reuse and finder.may_have_hits(step) for step in planned.steps.values())
    above = MAX_TASKS if may_reuse else FOLD_ABOVE
    for name, step in records.steps.items():
        entries = list(step.entries.values())
        if any(entry.is_folded for entry in entries) and not can_fold(planned, name, entries, above):
            return read_records(records.run, fold_above=above, coming=planned)
    return replace(records, fold_above=above)


def _named(words: Collection[str], steps: Collection[str], flag: str) -> list[str]:
    """The name of a step that uses another file stands for all its steps."""
    found = []
    for word in words:
        own = [name for name in steps if name == word or name.startswith(f"{word}.")]
        if not own:
            raise InputError(f"there is no step '{word}'", suggest(word, steps), flag)
        found += own
    return found


def _limit(state: RunState, until: Collection[str], force: Collection[str]) -> None:
    held = state.plan.steps.keys() - state.plan.ancestors(*until) if until else set()
    floors = {**state.head.floors, **{name: state.records.next_number(name) - 1 for name in force}}
    state.records.head = replace(state.head, held=tuple(sorted(held)), floors=floors)


def _concealed_table(table: Table, secrets: dict[str, str]) -> Table:
    return replace(table, rows=conceal_rows(table.rows, secrets))


def _concealed(step: Step, secrets: dict[str, str]) -> Step:
    keys = {key: conceal(value, secrets) for key, value in vars(step).items() if not isinstance(value, Resources)}
    return replace(step, **keys)


def _due(records: Records, given: datetime | None) -> str:
    if given is None and records.plan.due:
        return records.plan.due
    due = given or datetime.now().replace(second=0)
    return (due if due.tzinfo else due.astimezone()).isoformat(timespec="seconds")


def _under_new_plan(records: Records, planned: RunPlan, source: str, backend: Backend) -> RunState:
    moves = records.has_plan and records.plan.backend != planned.backend
    queue = observe(records, backend_of(records) if moves else backend)
    if queue.unreachable:
        raise queue.unreachable
    # Jobs that have ended are judged under the old head, which says whether they were cancelled.
    old = assess(records, queue, time.time())
    if moves and not old.finished:
        place = "on this machine" if records.plan.backend == "local" else "on Slurm"
        cause = f"the run {records.run.name} is still under way {place}"
        raise InputError(cause, "Wait for it, cancel it, or give another --label.")
    head = Head(
        revision=records.head.revision + 1,
        source=source,
        plan="",
        submitted=time.time(),
        user=os.getuid(),
        last_cancel=max(records.last_cancel, records.head.last_cancel),
        restarts=records.head.restarts,
        floors=records.head.floors,
        origin=os.getcwd(),
    )
    state = RunState(replace(old.records, head=head, plan=planned), queue, old.settlements)
    read_results(state.records)  # the new plan may ask for more of them
    return state


def _commit(directory: Path) -> str | None:
    """The git commit of the workflow's directory, with -dirty if tracked files differ from it."""
    if not any((folder / ".git").exists() for folder in (directory, *directory.parents)):
        return None
    command = ["git", "-C", str(directory), "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
    try:
        return subprocess.run(command, capture_output=True, text=True, timeout=10, check=False).stdout.strip() or None
    except (OSError, subprocess.TimeoutExpired):
        return None
