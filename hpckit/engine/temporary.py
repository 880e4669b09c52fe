"""Which temporary outputs have served their readers, and which are wanted again after they were deleted. It is pure."""

from __future__ import annotations

from collections.abc import Iterator

from hpckit.engine.actions import Free
from hpckit.engine.state import RunState
from hpckit.engine.task import State, TaskState
from hpckit.engine.upstream import Group
from hpckit.planning.scope import Scope
from hpckit.records.entry import Attempt
from hpckit.records.plan import StepPlan


def served(state: RunState) -> Iterator[Free]:
    for step in state.plan.steps.values():
        for output in step.temporary:
            readers = _readers(state, step, output)
            if any(not _is_done_for_good(state, reader.name) for reader in readers):
                continue
            waiting = [task for reader in readers for task in state.tasks[reader.name] if not _is_done(task)]
            needed = set(_parents(waiting, step))
            for task in state.tasks[step.name]:
                for result in (*task.rounds, task.result) if task.result and task not in needed else ():
                    if result.workspace and output not in result.freed:
                        scope = Scope(
                            state.run, state.plan, step, task.index, state.run.absolute(result.workspace.folder)
                        )
                        yield Free(result, output, scope.output(output), state.head.revision)


def wanted_again(state: RunState) -> dict[Attempt, str]:
    """The results that must be made anew, each with a step that is due and reads what was deleted of it."""
    wanted = {}
    for step in state.plan.steps.values():
        entries = state.records.ledger(step.name).entries.values()
        freed = {name for entry in entries for names in entry.freed.values() for name in names}
        freed |= {name for entry in entries for reused in entry.batch.reused for name in reused.freed}
        for output in freed:
            for reader in _readers(state, step, output):
                for task in _parents([task for task in state.tasks[reader.name] if task.due], step):
                    if task.result and output in task.result.freed:
                        wanted[task.result] = reader.name
    return wanted


def _readers(state: RunState, step: StepPlan, output: str) -> list[StepPlan]:
    return [other for other in state.plan.steps.values() if f"{step.name}.{output}" in other.reads]


def _is_done(task: TaskState) -> bool:
    return task.result is not None or (task.state is State.SKIPPED and not task.is_held)


def _is_done_for_good(state: RunState, step: str) -> bool:
    """False for a step that may yet get tasks."""
    waiting = state.unexpanded.get(step)
    return waiting is None or (waiting.state is State.SKIPPED and not waiting.is_held)


def _parents(tasks: list[TaskState], step: StepPlan) -> Iterator[TaskState]:
    groups: set[Group] = {group for task in tasks for group in task.needs if group.edge.label == step.name}
    return (parent for group in groups for parent in group.tasks)
