"""Which outputs have yet to be copied to their paths under `publish`. It is pure."""

from __future__ import annotations

from collections.abc import Iterator

from hpckit.engine.state import Publication, RunState
from hpckit.engine.task import TaskState
from hpckit.planning.scope import Scope
from hpckit.records.entry import Attempt
from hpckit.records.plan import RunPlan, StepPlan
from hpckit.records.published import REFUSED
from hpckit.records.recipe import digest, portable


def note_publications(state: RunState) -> None:
    notes = state.records.published
    pending = [own for own in publications(state) if own.name not in notes]
    state.refused = [own for own in pending if own.name + REFUSED in notes]
    state.unpublished = [own for own in pending if own.name + REFUSED not in notes]


def publications(state: RunState) -> Iterator[Publication]:
    """Of every current result."""
    for step in state.plan.steps.values():
        for task in state.tasks[step.name] if step.publish else ():
            yield from publications_of(state, step, task)


def publications_of(state: RunState, step: StepPlan, task: TaskState) -> Iterator[Publication]:
    result = task.result
    if result is None or result.workspace is None:
        return
    scope = Scope(state.run, state.plan, step, task.index, state.run.absolute(result.workspace.folder))
    for output in step.publish:
        target = scope.published(output)
        name = f"{path_digest(state.plan, target)}.{content_digest(result, output)}"
        yield Publication(step.name, scope.output(output), target, name)


def path_digest(plan: RunPlan, target: str) -> str:
    """Begins the name of each note on that path."""
    return digest(portable(target, plan.directory))


def content_digest(result: Attempt, output: str) -> str:
    """Ends the name of the note on that output."""
    return digest([result.result_id, output])
