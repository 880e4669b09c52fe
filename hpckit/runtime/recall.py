"""What a task's placeholders stood for in one attempt, or will stand for. It writes nothing."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from hpckit.engine.state import RunState
from hpckit.engine.task import State, TaskState
from hpckit.model.errors import HpckitError, InputError
from hpckit.planning.scope import Result, Scope
from hpckit.records import results
from hpckit.records.batch import parse_attempt_name
from hpckit.records.entry import Attempt
from hpckit.records.files import DamagedRecordError
from hpckit.records.layout import RunDir
from hpckit.records.plan import RunPlan
from hpckit.records.reading import Records, read_records
from hpckit.records.revisions import read_plan_of


class NotKnownError(HpckitError):
    """A placeholder stands for a result that does not exist yet, or whose record is gone."""


@dataclass(frozen=True)
class Consumed:
    """A parent's task, and its attempt if it has one."""

    index: int
    key: str
    attempt: Attempt | None


#: By the label of an edge. One is left out if its tasks are not known.
Parentage = Mapping[str, Sequence[Consumed]]


@dataclass(frozen=True)
class Recalled:
    """`scope` raises NotKnownError for what is not known."""

    scope: Scope
    parents: Parentage


def choose_task(state: RunState, step: str, index: int | None, *preferred: State) -> TaskState:
    """Task `index`. With None, the first that is in one of the `preferred` states, or else the first of all."""
    tasks = state.tasks_of(step)
    if not tasks:
        why = state.unexpanded[step].message if step in state.unexpanded else "its sweep is empty"
        raise InputError(f"the step {step} has no tasks: {why}", "See `hpckit status`.", state.run.name)
    if index is None:
        return next((task for task in tasks if task.state in preferred), tasks[0])
    size = len(state.plan.steps[step].tasks)
    if not 0 <= index < size:
        raise InputError(f"the step {step} has no task {index}", f"Its tasks are 0 to {size - 1}.", "--task")
    return next(task for task in tasks if task.index == index)


def task_of(state: RunState, attempt: Attempt) -> TaskState | None:
    """None if the workflow has the attempt's task no longer."""
    tasks = state.tasks.get(attempt.entry.batch.step, ())
    return next((task for task in tasks if task.task.key == attempt.key), None)


def recall_task(state: RunState, step: str, task: TaskState) -> Recalled:
    """As its next attempt would be, with the link to its result for a folder."""
    previous = task.rounds[-1] if task.rounds else None
    scope = Scope(state.run, state.plan, state.plan.steps[step], task.index, round=len(task.rounds))
    return _recalled(scope, _present_parents(state, task), previous)


def recall_attempt(state: RunState, attempt: Attempt) -> Recalled:
    """By the plan that the attempt was submitted under. Raises DamagedRecordError if that is gone."""
    run, batch, task = state.run, attempt.entry.batch, task_of(state, attempt)
    index, number, previous = batch.indices[attempt.position], round_of(attempt, task), None
    if batch.reused and task and attempt in task.own:
        # A reused result names no parents. It has this task's provenance, so they are this task's.
        plan, index, parents = state.plan, task.index, _present_parents(state, task)
        previous = task.rounds[number - 1] if 0 < number <= len(task.rounds) else None
    else:
        plan = _plan_of(state.records, attempt)
        parents = _pinned_parents(state.records, plan, attempt)
    if attempt.key in batch.rounds:
        previous = _named(state.records, batch.step, batch.rounds[attempt.key].previous)
    scope = Scope(run, plan, plan.steps[batch.step], index, round=number)
    if attempt.workspace:
        folder, checkpoint = attempt.workspace.folder, attempt.workspace.checkpoint
        scope = replace(scope, folder=run.absolute(folder), checkpoint=run.absolute(checkpoint))
    return _recalled(scope, parents, previous)


def round_of(attempt: Attempt, task: TaskState | None) -> int:
    """As `task.round` counts, from 0."""
    batch = attempt.entry.batch
    if attempt.key in batch.rounds:
        return batch.rounds[attempt.key].number
    if task and attempt in task.rounds:
        return task.rounds.index(attempt)
    if task and attempt == task.result:
        return len(task.rounds)
    return 0


def find_original(run: RunDir, attempt: Attempt) -> tuple[RunDir, Attempt] | None:
    """The attempt, in another run, that computed a reused result. None if that run or its record is gone."""
    seen = set()
    while attempt.entry.batch.reused:
        run = RunDir(run.path.parent / attempt.entry.batch.reused[attempt.position].run)
        if run in seen or not run.exists:
            return None
        seen.add(run)
        theirs = (other for entry in read_records(run).entries() for other in entry.attempts())
        found = next((other for other in theirs if other.result_id == attempt.result_id), None)
        if found is None:
            return None
        attempt = found
    return run, attempt


def _plan_of(records: Records, attempt: Attempt) -> RunPlan:
    """The batch of a reused result does not name its step's expansion, so that is found by the task's key."""
    batch = attempt.entry.batch
    plan = read_plan_of(records.run, batch)
    step, index = plan.steps[batch.step], batch.indices[attempt.position]
    candidates = [step]
    if step.late:
        candidates += [
            step.expanded(name, expansion.tasks)
            for (owner, name), expansion in records.expansions.items()
            if owner == step.name
        ]
    for candidate in candidates:
        if index < len(candidate.tasks) and candidate.key_of(index) == attempt.key:
            return plan.with_step(candidate)
    raise DamagedRecordError(records.run.expansions(step.name), "missing")


def _present_parents(state: RunState, task: TaskState) -> Parentage:
    parents = {}
    for group in task.needs:
        waiting = state.unexpanded.get(group.edge.parent)
        if waiting and waiting.state is not State.SKIPPED:
            continue
        if group.tasks or not group.is_single:
            parents[group.edge.label] = [Consumed(own.index, own.task.key, own.source) for own in group.tasks]
    return parents


def _pinned_parents(records: Records, plan: RunPlan, attempt: Attempt) -> Parentage:
    batch, parents = attempt.entry.batch, {}
    for edge in plan.steps[batch.step].edges:
        pins, tasks = batch.parents.get(edge.label), plan.steps[edge.parent].tasks
        if pins is None:
            continue
        group = pins.groups[attempt.position]
        if all(index < len(tasks) for index in pins.indices[group]):
            pairs = zip(pins.indices[group], pins.attempts[group], strict=True)
            parents[edge.label] = [
                Consumed(index, tasks[index].key, _named(records, edge.parent, name)) for index, name in pairs
            ]
    return parents


def _named(records: Records, step: str, name: str) -> Attempt | None:
    number, position = parse_attempt_name(name)
    entry = records.ledger(step).entries.get(number)
    if entry is None or position >= len(entry.batch.keys):
        return None
    return Attempt(entry, position)


def _recalled(scope: Scope, parents: Parentage, previous: Attempt | None) -> Recalled:
    def results_of(parent: str) -> Result | list[Result]:
        if parent not in parents:
            raise NotKnownError(f"the tasks of {parent} are not known")
        edge = next(edge for edge in scope.step.edges if edge.label == parent)
        found = [result_of(scope.run, parent, consumed) for consumed in parents[parent]]
        if found and scope.plan.join(scope.step, edge).is_single:
            return found[0]
        return found

    before = None
    if previous:
        before = result_of(scope.run, scope.step.name, Consumed(scope.index, previous.key, previous))
    return Recalled(replace(scope, results=results_of, previous=before), parents)


def result_of(run: RunDir, step: str, consumed: Consumed) -> Result:
    attempt, folder = consumed.attempt, run.link(step, consumed.key)
    if attempt and attempt.workspace:
        folder = run.absolute(attempt.workspace.folder)
    return Result(consumed.index, folder, partial(value_of, run, attempt))


def value_of(run: RunDir, attempt: Attempt | None) -> Any:
    if attempt is None or attempt.end is None or not attempt.succeeded:
        raise NotKnownError("its task has not succeeded")
    try:
        return results.read_value(run, attempt.end)
    except DamagedRecordError as error:
        raise NotKnownError(error.cause) from None
