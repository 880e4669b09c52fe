"""Derives the states of a step's tasks from their attempts and from the steps before it. It is pure."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from hpckit.engine.state import RunState, Unexpanded
from hpckit.engine.task import DEAD_ENDS, Group, Standing, State, TaskState, judge
from hpckit.engine.upstream import Grouper, keep_in_step, results_of
from hpckit.model.errors import InputError
from hpckit.model.flow import is_true
from hpckit.model.template import fill, names_in
from hpckit.model.units import plural
from hpckit.model.where import Where
from hpckit.planning.scope import Result, Scope
from hpckit.records import files
from hpckit.records.attempt import VALUE_FILE
from hpckit.records.entry import Attempt, attempts_by_key
from hpckit.records.folding import indices_named, restarts_by_index
from hpckit.records.joins import Edge, Reach
from hpckit.records.plan import StepPlan
from hpckit.records.recipe import digest, provenance
from hpckit.records.tasks import NO_TASKS, TaskSet

#: What a step that has no tasks yet means for those after it.
_STANDINGS = {State.PENDING: Standing.UNDECIDED, State.SKIPPED: Standing.SKIPPED}


def derive_step(state: RunState, name: str) -> None:
    """Put a step's tasks and their states into `state`, which must have those of the steps before it."""
    step = state.records.plan.steps[name]
    state.unexpanded.pop(name, None)
    state.tasks[name] = []
    if step.late:
        step = _with_late_tasks(state, step)
    if step is not state.plan.steps[name]:
        state.plan = state.plan.with_step(step)
    if name not in state.unexpanded:
        state.tasks[name] = _derive_tasks(state, step)


def _derive_tasks(state: RunState, step: StepPlan) -> list[TaskState]:
    head = state.head
    histories = attempts_by_key(state.records.ledger(step.name).entries.values())
    restarts, floor = head.restarts.get(step.name, {}), head.floors.get(step.name, 0)
    stops_all, stopped_keys = head.stops.get(step.name) == (), set(head.stops.get(step.name, ()))
    parents = [grouper(state, step, edge) for edge in step.edges]
    keep_in_step(parents)
    deciders = [grouper(state, step, edge) for edge in step.conditions]
    value_of = partial(_value, state)
    tasks = []
    bounds: Sequence[int] = state.records.folded.get(step.name) or range(len(step.tasks) + 1)
    listed = map(step.tasks.task, bounds[:-1]) if step.name in state.records.folded else step.tasks
    by_index, stopped = restarts_by_index(restarts, bounds), indices_named(stopped_keys, bounds)
    for index, stop, planned in zip(bounds, bounds[1:], listed, strict=False):
        restart = by_index.get(index) or restarts.get(planned.key)
        task = TaskState(index, planned, histories.get(planned.key, ()), None, restart, floor, stop - index)
        task.needs = [group(index) for group in parents]
        standing = max((group.standing for group in task.needs), default=Standing.DONE)
        if standing is Standing.UNMATCHED:
            task.note = _describe_mismatch(state, step, task)
        elif step.when is not True and standing is not Standing.SKIPPED:
            task.conditions = [group(index) for group in deciders]
            verdict, task.note = _condition(state, step, index, task.conditions)
            standing = max(standing, verdict)
        if standing is Standing.DEAD and _may_be_skipped(task.needs, task.conditions):
            standing = Standing.UNDECIDED
        if standing <= Standing.COMING and all(group.ids is not None for group in task.needs):
            task.provenance = provenance(planned.recipe, {group.edge.label: group.ids or "" for group in task.needs})
        judge(task, step, standing, state.records.cancelled, value_of)
        if task.live and state.unseen_ends and task.live.result_id in state.unseen_ends:
            task.state = State.UNKNOWN
        if stops_all or planned.key in stopped_keys or index in stopped:
            task.stop("it was cancelled")
        if step.name in head.held and (task.due or task.is_undecided):
            task.hold()
        tasks.append(task)
    _stop_after_failures(step, tasks, since=head.last_discounted(step.name))
    return tasks


def grouper(state: RunState, step: StepPlan, edge: Edge) -> Grouper:
    waiting = state.unexpanded.get(edge.parent)
    join = state.plan.join(step, edge)
    if waiting is None:
        return Grouper(join, state.tasks[edge.parent], tolerance=step.tolerate)
    names = _names_to_come(state, edge.parent)
    is_single = edge.reach is Reach.MATCHING and bool(names) and set(names or ()) <= set(step.tasks.names)
    return Grouper(join, (), Group(edge, is_single, _standing_of(waiting)))


def _names_to_come(state: RunState, name: str) -> tuple[str, ...] | None:
    """The names that a step sweeps, even if it has no tasks. None if only its table can say."""
    step = state.plan.steps[name]
    if step.late is None or name not in state.unexpanded:
        return step.tasks.names
    late, inherited = step.late, step.late.by
    if inherited is None:
        inherited = _names_to_come(state, late.each) if late.each else ()
    if inherited is None or not isinstance(late.sweep, dict | None):
        return None
    known = [own for axis in late.axes.values() for own in TaskSet((axis,)).names]
    return (*inherited, *known, *(own for own in late.sweep or () if own not in late.axes))


def _may_be_skipped(needs: Sequence[Group], conditions: Sequence[Group]) -> bool:
    """Such a task is not blocked yet, whatever has failed. What comes after it would give up on it too early."""
    if any(group.is_single and group.standing is Standing.UNDECIDED for group in needs):
        return True
    verdict = max((group.standing for group in conditions), default=Standing.DONE)
    return verdict in (Standing.COMING, Standing.UNDECIDED)


def _standing_of(step: Unexpanded) -> Standing:
    return Standing.UNDECIDED if step.is_held else _STANDINGS.get(step.state, Standing.DEAD)


def _condition(state: RunState, step: StepPlan, index: int, groups: Sequence[Group]) -> tuple[Standing, str]:
    """What a task's `when` comes to, and why if it does not hold."""
    standing = max((group.standing for group in groups), default=Standing.DONE)
    if standing is Standing.UNMATCHED:
        return standing, "no task of the step in its `when` has its swept values"
    if standing is not Standing.DONE:
        return max(standing, Standing.UNDECIDED), ""
    results = results_of(groups, partial(_result, state))
    try:
        value = fill(step.when, Scope(state.run, state.plan, step, index, results=results))
        holds = Where(keys=("when",)).parse(is_true, value)
    except InputError as error:
        return Standing.UNMATCHED, f"its `when` cannot be read: {error.cause}. {error.remedy}"
    return (Standing.DONE, "") if holds else (Standing.SKIPPED, "its `when` is false")


def _result(state: RunState, index: int, result: Attempt) -> Result:
    assert result.workspace is not None
    return Result(index, state.run.absolute(result.workspace.folder), partial(_value, state, result))


def _value(state: RunState, result: Attempt) -> Any:
    assert result.end is not None
    if VALUE_FILE not in result.end.outputs:
        return result.end.value
    if result.result_id not in state.records.values:
        raise InputError(f"the value of {result.entry.batch.step} is missing", "Submit again to make it anew.")
    return state.records.values[result.result_id]


def _describe_mismatch(state: RunState, step: StepPlan, task: TaskState) -> str:
    edge = next(group.edge for group in task.needs if group.standing is Standing.UNMATCHED)
    shared = [name for name in state.plan.join(step, edge).shared if name in task.task.params]
    return f"no task of {edge.parent} has {', '.join(f'{name}={task.task.params[name]}' for name in shared)}"


def _stop_after_failures(step: StepPlan, tasks: Sequence[TaskState], since: int) -> None:
    """Tasks that are running may finish. Failures up to the batch `since` were known to the last `retry`."""
    failed = (task for task in tasks if task.state is State.FAILED and (not task.latest or task.latest.number > since))
    if step.max_failures is None or sum(1 for _ in failed) < step.max_failures:
        return
    for task in tasks:
        if task.state is not State.RUNNING:
            task.stop(f"the sweep stopped after {plural(step.max_failures, 'failure')}")


def _with_late_tasks(state: RunState, step: StepPlan) -> StepPlan:
    """The step with its expansion. If it has none, `state.unexpanded` says why."""
    assert step.late is not None
    waiting = _obstacle(state, step)
    if waiting is None:
        identity = _identity(state, step)
        if step.late.expansion == identity:
            return step  # it was known when the plan was made
        # Each `submit` stamps the tasks' inputs anew.
        name = digest([identity, state.head.submitted])
        expansion = state.records.expansions.get((step.name, name))
        if expansion and not expansion.problem:
            return step.expanded(name, expansion.tasks)
        waiting = Unexpanded(State.PENDING, "its tasks are about to be listed", identity=identity, name=name)
        if expansion:
            waiting = Unexpanded(State.FAILED, expansion.problem)
    if waiting.state is State.PENDING and (state.records.cancelled or state.head.stops.get(step.name) == ()):
        waiting = Unexpanded(State.CANCELLED, "it was cancelled before its tasks were known")
    elif waiting.state is State.PENDING and step.name in state.head.held:
        waiting = replace(waiting, state=State.SKIPPED, message="--until leaves it for later", is_held=True)
    state.unexpanded[step.name] = waiting
    return step.expanded("", NO_TASKS)


def _obstacle(state: RunState, step: StepPlan) -> Unexpanded | None:
    """Why a late step cannot be expanded now. A `when` for the whole step comes first: it may guard the sweep."""
    assert step.late is not None
    whole = replace(step, tasks=TaskSet())
    found: list[tuple[Standing, str, str]] = []
    groups: list[Group] = []
    if _is_for_the_whole_step(state, step):
        groups = [grouper(state, whole, edge)(0) for edge in step.conditions]
        standing, why = _condition(state, whole, 0, groups)
        found.append((standing, max(groups, key=lambda group: group.standing).edge.parent if groups else "", why))
    each = state.unexpanded.get(step.late.each or "")
    if each:
        found.append((_standing_of(each), step.late.each or "", ""))
    state.sources[step.name] = [grouper(state, whole, edge)(0) for edge in step.late.sources]
    found += [(group.standing, group.edge.parent, "") for group in state.sources[step.name]]
    each_may_be_skipped = each is not None and _standing_of(each) is Standing.UNDECIDED
    if each_may_be_skipped or _may_be_skipped(state.sources[step.name], groups):
        found = [own for own in found if own[0] is not Standing.DEAD]
    standing, other, why = max(found, key=lambda own: own[0], default=(Standing.DONE, "", ""))
    match standing:
        case Standing.DONE:
            return None
        case Standing.SKIPPED:
            return Unexpanded(State.SKIPPED, why or f"{other} was skipped")
        case Standing.DEAD:
            is_partly = not step.tolerate and other in step.deciders and any(t.result for t in state.tasks[other])
            hint = "; with `tolerate`, this step goes on with those of its tasks that did" if is_partly else ""
            return Unexpanded(State.BLOCKED, f"{other} did not succeed{hint}")
        case Standing.UNMATCHED:
            return Unexpanded(State.FAILED, why)
    return Unexpanded(State.PENDING, f"its tasks are known once {other} {'has its own' if each else 'has ended'}")


def _is_for_the_whole_step(state: RunState, step: StepPlan) -> bool:
    assert step.late is not None
    heads = {name.partition(".")[0] for name, _ in names_in(step.when, Where())}
    swept = set(step.late.sweep) if isinstance(step.late.sweep, dict) else set()
    swept.update(state.plan.steps[step.late.each].tasks.names if step.late.each else ())
    is_common = heads <= {"steps", "run", *state.plan.params} - swept
    return is_common and all(edge.reach is Reach.ALL for edge in step.conditions)


def _identity(state: RunState, step: StepPlan) -> str:
    """The digest of all that a late step's tasks follow from."""
    assert step.late is not None
    inherited = state.plan.steps[step.late.each].tasks.axes if step.late.each else ()
    definition = files.dumps(replace(step.late, expansion="")) + files.dumps(TaskSet(inherited))
    sources = [group.ids for group in state.sources[step.name]]
    return digest([hashlib.sha256(definition).hexdigest(), step.recipe.digest, sources])


def mark_tolerated(state: RunState) -> None:
    """A task that did not succeed fails no run if all that needed it has gone on without it, or is tolerated too."""
    if not any(step.tolerate for step in state.plan.steps.values()):
        return
    excused: set[TaskState] = set()
    missed: set[TaskState] = set()
    for name, tasks in reversed(state.tasks.items()):
        verdicts: dict[tuple[Group, bool], None] = {}
        for task in tasks:
            task.is_tolerated = task.state in DEAD_ENDS and task in excused and task not in missed
            verdicts |= {(group, task.is_tolerated): None for group in (*task.needs, *task.conditions)}
        verdicts |= {(group, False): None for group in state.sources.get(name, ())}
        for group, is_tolerated in verdicts:
            excused.update(group.tolerated)
            (excused if is_tolerated else missed).update(task for task in group.tasks if task.state in DEAD_ENDS)
