"""Stores what the user asks of a run, as its next revision."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import replace

from hpckit.backends.base import Backend
from hpckit.code import keep_code
from hpckit.engine import sharing
from hpckit.engine.changes import add_restarts, restart_of
from hpckit.engine.drafts import Drafter, try_out
from hpckit.engine.execute import give_up
from hpckit.engine.prepare import Proposal
from hpckit.engine.secrets import missing_secret
from hpckit.engine.state import RunState, derive_step
from hpckit.engine.task import State
from hpckit.model.errors import HpckitError
from hpckit.model.resources import Resources, parse_needs
from hpckit.model.where import Where
from hpckit.records import files, revisions
from hpckit.records.layout import Mark, RunDir
from hpckit.records.plan import Head


def store(proposal: Proposal) -> None:
    """Make a plan its run's own. The revision is claimed last, so a kill before that changes nothing that counts."""
    state, run = proposal.state, proposal.state.run
    _check_secrets(state, proposal.secrets)
    _check_not_cancelled(run, state.head)
    run.path.mkdir(parents=True, exist_ok=True)
    ignore = run.path.parent / ".gitignore"
    if run.path.parent.name == ".hpckit" and not ignore.exists():
        ignore.write_text("*\n")
    for code in proposal.codes:
        keep_code(run, code)
    state.records.head = replace(state.head, plan=revisions.write_plan(run, state.plan))
    for lost in proposal.changes.lost.values():
        for attempt in lost:
            files.mark(attempt.entry.dir.mark(attempt.position, Mark.LOST))
    for name, hits in proposal.changes.hits.items():
        sharing.take(state, state.plan.steps[name], hits)
    _commit(state)


def retry(
    state: RunState, steps: Collection[str], resources: Resources, backend: Backend, secrets: Mapping[str, str]
) -> int:
    """Give the failed and cancelled tasks of these steps, or of all, another chance. Gives how many there are."""
    given = resources.given()
    changes = {key: value for key, value in vars(parse_needs(given, Where())).items() if key in given}
    planned, count = dict(state.plan.steps), 0
    for name in steps or state.tasks:
        again = [task for task in state.tasks_of(name) if task.state in (State.FAILED, State.CANCELLED)]
        if again:
            count += len(again)
            add_restarts(state, planned[name], {task.task.key: restart_of(task) for task in again if task.history})
            variants = tuple(replace(own, needs=replace(own.needs, **changes)) for own in planned[name].variants)
            planned[name] = replace(planned[name], variants=variants)
    if not count:
        return 0
    records = state.records
    records.plan = replace(state.plan, steps=planned)
    records.head = replace(state.head, last_cancel=max(records.last_cancel, state.head.last_cancel))
    for name, step in planned.items():
        state.tasks[name] = derive_step(state, step)
    # A refusal must come before anything is changed.
    _check_secrets(state, secrets)
    if changes:
        site = backend.site()
        for draft in Drafter(state, site, backend.estimate).drafts():
            try_out(draft, site, backend.estimate)
    _record_ends(state)
    head = replace(state.head, revision=state.head.revision + 1, plan=revisions.write_plan(state.run, state.plan))
    if not revisions.claim_revision(state.run, head):
        # Going ahead would put back the plan that this retry saw.
        raise HpckitError("the run was submitted or retried meanwhile", "Look at its status again.", state.run.name)
    return count


def _commit(state: RunState) -> None:
    """The latest `submit` holds, but it takes back neither a retry nor a cancel that it did not see."""
    run, head = state.run, state.head
    _record_ends(state)
    while not revisions.claim_revision(run, head):
        rival = revisions.find_head(run) or head
        restarts = {step: dict(own) for step, own in head.restarts.items()}
        for step, theirs in rival.restarts.items():
            ours = restarts.setdefault(step, {})
            ours |= {key: own for key, own in theirs.items() if key not in ours or own.after > ours[key].after}
        last_cancel = max(head.last_cancel, rival.last_cancel)
        head = replace(head, revision=revisions.last_revision(run) + 1, last_cancel=last_cancel, restarts=restarts)


def _record_ends(state: RunState) -> None:
    """The new revision counts on the ends that were only inferred so far."""
    for settlement in state.settlements:
        give_up(state.run, settlement.entry, settlement.ends)


def _check_secrets(state: RunState, secrets: Mapping[str, str]) -> None:
    for name in state.plan.steps:
        error = missing_secret(state, name, secrets)
        if error:
            raise error


def _check_not_cancelled(run: RunDir, head: Head) -> None:
    current = revisions.find_head(run) or head
    if revisions.last_cancel(run) > max(head.last_cancel, current.last_cancel):
        raise HpckitError("the run was cancelled after this plan was made", "Plan it again to resume it.", run.name)
