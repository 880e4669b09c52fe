"""Writes into a batch which tasks it has, and the very results that they consume. It is pure."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from hpckit.engine.state import RunState
from hpckit.engine.task import Group, TaskState
from hpckit.records.batch import Batch, Pins, Round
from hpckit.records.entry import Attempt
from hpckit.records.recipe import combine, provenance
from hpckit.records.spans import Spans, merge

#: Gives the attempts whose results the tasks of a group will have.
Sources = Callable[[Group], Sequence[Attempt]]


def with_tasks(batch: Batch, state: RunState, tasks: Sequence[TaskState], sources: Sources) -> Batch:
    step = state.plan.steps[batch.step]
    pins: dict[str, Pins] = {}
    ids: dict[Group, str] = {}
    for place, edge in enumerate(step.edges):
        numbers: dict[Group, int] = {}
        groups = tuple(numbers.setdefault(task.needs[place], len(numbers)) for task in tasks)
        attempts = tuple(tuple(attempt.name for attempt in sources(group)) for group in numbers)
        pins[edge.label] = Pins(attempts, tuple(tuple(task.index for task in own.tasks) for own in numbers), groups)
        ids |= {group: combine(attempt.result_id for attempt in sources(group)) for group in numbers}
    batch = replace(batch, revision=state.head.revision, plan=state.head.plan, step_recipe=step.recipe.digest)
    if batch.journaled and step.folds:
        consumed = {group.edge.label: identity for group, identity in ids.items()}
        return replace(batch, parents=pins, tasks=step.tasks, spans=spans_of(tasks), consumed=consumed)
    provenances, continues = [], {}
    for task in tasks:
        consumed = {group.edge.label: ids[group] for group in task.needs}
        provenances.append(task.provenance or provenance(task.task.recipe, consumed))
        continuation = task.continuation(provenances[-1])
        if continuation:
            continues[task.task.key] = continuation
    return replace(
        batch,
        indices=tuple(task.index for task in tasks),
        keys=tuple(task.task.key for task in tasks),
        recipes=tuple(task.task.recipe for task in tasks),
        provenances=tuple(provenances),
        parents=pins,
        expansions=expansions_for(state, batch.step),
        rounds={task.task.key: Round(len(task.rounds), task.rounds[-1].name) for task in tasks if task.rounds},
        continues=continues,
        standby=None,
    )


def spans_of(tasks: Sequence[TaskState]) -> Spans:
    return merge((task.index, task.index + task.size) for task in tasks)


def expansions_for(state: RunState, step: str) -> dict[str, str]:
    """Those that a task of the step needs, and that the stored plan lacks."""
    found = {}
    for name in (step, *state.plan.steps[step].parents):
        late, stored = state.plan.steps[name].late, state.records.plan.steps[name].late
        if late and stored and late.expansion not in ("", stored.expansion):
            found[name] = late.expansion
    return found
