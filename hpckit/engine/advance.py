"""Advance: read the run and the queue, submit what is missing, return.

It is safe to call at any time, from any host, by many callers at once, and to kill at any point. `submit`, `wait`
and a run's own jobs all call it; nothing else moves a run on.
"""

from __future__ import annotations

import time
from collections.abc import Mapping

from hpckit.backends import process
from hpckit.backends.base import Backend, BusyError
from hpckit.engine.drafts import Draft, Drafter, wants_guard
from hpckit.engine.observe import SHORT_GRACE, check_owner, observe
from hpckit.engine.pools import pools_due, record_pool, tend_pools
from hpckit.engine.state import RunState
from hpckit.engine.submitter import Submitter
from hpckit.engine.tidy import backlog_token, tidy
from hpckit.model.errors import UnreachableError
from hpckit.model.resources import Needs
from hpckit.model.site import Site
from hpckit.planning.requests import helper_fit
from hpckit.records import files
from hpckit.records.batch import Helper
from hpckit.records.layout import RunDir
from hpckit.records.ledger import Entry

#: Submissions of one call that may come to nothing before it gives up.
MAX_LOST = 3


def advance(
    run: RunDir, backend: Backend, secrets: Mapping[str, str] | None = None, site: Site | None = None, now: float = 0
) -> RunState:
    """`site` is a snapshot that was just taken. `now` lets a timer act although its node's clock is behind."""
    began, patience = time.time(), time.monotonic() + 2 * SHORT_GRACE
    while True:
        state = observe(run, backend, max_age=None)
        check_owner(run, state.head)
        if state.unreachable:
            raise state.unreachable
        lost = [
            e
            for e in state.all_entries()
            if e.void and e.batch.created >= began and e.batch.owner == process.identify()
        ]
        if len(lost) >= MAX_LOST:
            raise UnreachableError("Slurm takes no submission", "Try again later; repeating it submits nothing twice.")
        tidy(state, backend)
        if state.head.cancelled:
            return state
        submitter = Submitter(state, backend, secrets or {})
        if site:
            submitter.site = site
        tend_pools(submitter, max(now, time.time()))
        if _submit_due(submitter):
            _await_room(submitter)
            return state.derive()
        _guard(submitter)
        # A job that was just submitted may wait for one that failed meanwhile, so one more look is needed.
        if not submitter.active:
            if time.monotonic() > patience or all(entry.receipt for entry in state.all_entries()):
                return state
            time.sleep(0.5)  # another caller is submitting, or was killed while it did
        site = None


def needs_advance(state: RunState) -> bool:
    tasks = (task for tasks in state.tasks.values() for task in tasks)
    if any(task.due or task.state == "unknown" or (task.live and task.state == "blocked") for task in tasks):
        return True
    return any(pools_due(state, time.time()))


def _submit_due(submitter: Submitter) -> bool:
    """Gives True if a limit on the user's jobs held something back."""
    state = submitter.state
    if not any(task.due for tasks in state.tasks.values() for task in tasks):
        return False
    drafter = Drafter(state, submitter.site, submitter.backend.estimate, _room(submitter))
    for draft in drafter.drafts():
        try:
            entry = submitter.batch(draft, _has_followup(state, draft, submitter.site), wants_guard(state, draft))
        except BusyError as error:
            # A parent that Slurm forgot since it was asked needs only another look.
            return "dependency" not in error.cause
        if entry is None:
            return False
        if draft.placement.mode != "any" and not draft.waits:
            record_pool(submitter, entry, draft)
    return drafter.backlog


def _room(submitter: Submitter) -> int | None:
    """How many jobs may be added, keeping one place for the helper that brings the rest."""
    site, state = submitter.site, submitter.state
    if site.max_jobs is None:
        return None
    room = site.max_jobs - sum(job.alive for jobs in state.jobs.values() for job in jobs)
    return room - 1 if site.max_jobs > 2 and helper_fit(site, _any_needs(state)) and not _awaits_room(state) else room


def _await_room(submitter: Submitter) -> None:
    state = submitter.state
    if not _awaits_room(state):
        live = [entry.job for entry in state.all_entries() if entry.job and not entry.finished]
        waits = tuple(("afterany", job) for job in live)
        delay = 0 if waits else max(2 * state.plan.profile.poll_interval, 1)
        submitter.helper(_any_needs(state), backlog_token(state), waits, delay)


def _awaits_room(state: RunState) -> bool:
    return any(job.state == "pending" for job in state.jobs.get(backlog_token(state), ()))


def _guard(submitter: Submitter) -> None:
    """Put a helper behind each job whose death would otherwise leave work unsubmitted."""
    state = submitter.state
    for entry in state.all_entries():
        wanted = entry.job and not entry.finished and (entry.batch.guarded or entry.left_behind)
        if entry.job and wanted and not entry.dir.helper.exists():
            job = submitter.helper(_needs_of(state, entry), state.run.helper_token, (("afternotok", entry.job),))
            if job and not files.claim(entry.dir.helper, Helper(job)):
                submitter.backend.cancel([(job, None)])


def _has_followup(state: RunState, draft: Draft, site: Site) -> bool:
    """Whether the run needs a look even if this batch succeeds: to place a child, to submit more, or to tidy up."""
    children = (step for step in state.plan.steps.values() if draft.step in step.parents)
    spread = any(v.launch != "single" and v.needs.placement != "any" for step in children for v in step.variants)
    networked = any(topology.kind != "flat" for topology in site.topologies.values())
    return (spread and networked) or site.max_jobs is not None or (draft.pack.share is None and draft.pack.jobs > 1)


def _needs_of(state: RunState, entry: Entry) -> Needs:
    step = state.run.read_plan(entry.batch.plan).steps[entry.batch.step]
    return step.variants[step.tasks[entry.batch.indices[0]].variant].needs


def _any_needs(state: RunState) -> Needs:
    return next(iter(state.plan.steps.values())).variants[0].needs
