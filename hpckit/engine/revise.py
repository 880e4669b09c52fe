"""Stores what the user asks of a run, as its next revision."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import replace

from hpckit.backends.base import Backend
from hpckit.code import keep_code
from hpckit.engine import sharing
from hpckit.engine.changes import add_restarts, head_key, hidden_restarts, restart_of
from hpckit.engine.choice import Choice
from hpckit.engine.derive import derive_step
from hpckit.engine.drafts import Drafter
from hpckit.engine.execute import give_up
from hpckit.engine.prepare import Proposal
from hpckit.engine.secrets import missing_secret
from hpckit.engine.state import RunState
from hpckit.engine.task import State, TaskState
from hpckit.engine.trials import try_out
from hpckit.model.errors import HpckitError
from hpckit.model.resources import Resources, parse_needs
from hpckit.model.where import Where
from hpckit.records import files, revisions
from hpckit.records.calls import Calls, CancelReader
from hpckit.records.layout import Mark, RunDir
from hpckit.records.plan import Head, Restart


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
    state.records.head = replace(state.head, plan=revisions.write_plan(run, state.records.plan))
    for lost in proposal.changes.lost.values():
        for attempt in lost:
            files.mark(attempt.entry.dir.mark(attempt.position, Mark.LOST))
    for name, hits in proposal.changes.hits.items():
        sharing.take(state, state.plan.steps[name], hits)
    for note in proposal.changes.republished:
        (run.published / note).unlink(missing_ok=True)
    _commit(state)


def retry(state: RunState, choice: Choice, resources: Resources, backend: Backend, secrets: Mapping[str, str]) -> int:
    """Give the chosen tasks another chance, if they failed or were cancelled. Gives how many there are."""
    given = resources.given()
    changes = {key: value for key, value in vars(parse_needs(given, Where())).items() if key in given}
    records, stops, count = state.records, dict(state.head.stops), 0
    for name, tasks in choice.tasks(state).items():
        if not choice.indices:
            add_restarts(state, state.plan.steps[name], hidden_restarts(state, state.plan.steps[name], retry=True))
        again = [
            task for task in tasks if task.state is State.CANCELLED or (task.state is State.FAILED and task.counted)
        ]
        if state.plan.steps[name].is_fed:
            withdrawn = CancelReader(Calls(state.run)).read()  # a call whose future was cancelled never runs
            again = [task for task in again if task.state is State.FAILED or task.index not in withdrawn]
        if not again and (name not in state.unexpanded or state.state_of(name) is not State.CANCELLED):
            continue
        count += max(sum(task.size for task in again), 1)
        _lift_stops(state, stops, name, again)
        if state.plan.steps[name].max_failures:
            _restart_the_count(state, stops, name, again)
        add_restarts(
            state,
            state.plan.steps[name],
            {head_key(state.plan.steps[name], task): restart_of(task) for task in again if task.history},
        )
        step = records.plan.steps[name]
        variants = tuple(replace(own, needs=replace(own.needs, **changes)) for own in step.variants)
        records.plan = records.plan.with_step(replace(step, variants=variants))
    if not count:
        return 0
    records.head = replace(state.head, last_cancel=max(records.last_cancel, state.head.last_cancel), stops=stops)
    for name in state.plan.steps:
        derive_step(state, name)
    # A refusal must come before anything is changed.
    _check_secrets(state, secrets)
    if changes:
        site = backend.site()
        for draft in Drafter(state, site, backend.estimate).drafts():
            try_out(draft, site, backend.estimate)
    _record_ends(state)
    head = replace(state.head, revision=state.head.revision + 1, plan=revisions.write_plan(state.run, records.plan))
    if not revisions.claim_revision(state.run, head):
        # Going ahead would put back the plan that this retry saw.
        raise HpckitError("the run was submitted or retried meanwhile", "Look at its status again.", state.run.name)
    return count


def stop(state: RunState, choice: Choice) -> int | None:
    """Cancel the chosen tasks. Gives how many were under way, or None if the run has changed meanwhile."""
    stops, count = dict(state.head.stops), 0
    for name, tasks in choice.tasks(state).items():
        going = [task for task in tasks if task.state in (State.PENDING, State.RUNNING, State.UNKNOWN)]
        keys = [head_key(state.plan.steps[name], task) for task in going]
        count += sum(task.size for task in going)
        if not choice.indices and (keys or state.state_of(name) is State.PENDING):
            stops[name], count = (), max(count, 1)
        elif keys:
            stops[name] = (*stops.get(name, ()), *keys)
    head = replace(state.head, revision=state.head.revision + 1, stops=stops)
    return count if not count or revisions.claim_revision(state.run, head) else None


def _lift_stops(state: RunState, stops: dict[str, tuple[str, ...]], step: str, tasks: Collection[TaskState]) -> None:
    if step in stops:
        lifted = {task.index for task in tasks}
        stopped = (task for task in state.tasks[step] if task.state is State.CANCELLED and task.note)
        staying = (task for task in stopped if task.index not in lifted)
        stops[step] = tuple(sorted(head_key(state.plan.steps[step], task) for task in staying))
        if not stops[step]:
            del stops[step]


def _restart_the_count(state: RunState, stops: dict[str, tuple[str, ...]], step: str, again: list[TaskState]) -> None:
    """Of `max_failures`. The tasks that it has stopped and that are not retried stay cancelled."""
    chosen, last = {task.task.key for task in again}, state.records.next_number(step) - 1
    others = {task.task.key for task in state.tasks[step] if task.state is State.CANCELLED} - chosen
    if others:
        stops[step] = tuple(sorted(others))
    add_restarts(state, state.plan.steps[step], dict.fromkeys(chosen, Restart(last)))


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
        floors = {
            step: max(head.floors.get(step, 0), rival.floors.get(step, 0)) for step in (*head.floors, *rival.floors)
        }
        revision = revisions.last_revision(run) + 1
        head = replace(head, revision=revision, last_cancel=last_cancel, restarts=restarts, floors=floors)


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
