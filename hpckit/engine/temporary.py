"""Which temporary outputs have served their readers, and which are wanted again after they were deleted. It is pure."""

from __future__ import annotations

from collections.abc import Iterator

from hpckit.engine.actions import Free
from hpckit.engine.state import RunState
from hpckit.engine.task import Group, State, TaskState
from hpckit.model.template import names_in
from hpckit.model.where import Where
from hpckit.planning.scope import Scope
from hpckit.records.entry import Attempt
from hpckit.records.plan import StepPlan


def served(state: RunState) -> Iterator[Free]:
    # A result that is made anew sends its readers back to work, and those may read any other temporary output.
    if may_be_wanted(state):
        return
    for step in state.plan.steps.values():
        for output in step.temporary:
            for task in _unneeded(state, step, output):
                yield from _free(state, step, task, output)


def wanted_again(state: RunState) -> dict[Attempt, str]:
    """The results that must be made anew, each with a step that reads what was deleted of it.

    Where jobs may not submit, that cannot wait until it is certain that the reader runs.
    """
    return _missed(state, by_undecided=state.plan.needs_standby)


def may_be_wanted(state: RunState) -> dict[Attempt, str]:
    """As `wanted_again`, if every reader that is not decided yet turns out to run."""
    return _missed(state, by_undecided=True)


def _unneeded(state: RunState, step: StepPlan, output: str) -> list[TaskState]:
    readers = _readers(state, step, output)
    if any(not _is_done_for_good(state, reader.name) for reader in readers):
        return []
    waiting = [task for reader in readers for task in state.tasks[reader.name] if not _is_done(task)]
    needed = set(_parents(waiting, step))
    return [task for task in state.tasks[step.name] if task.result and task not in needed]


def _free(state: RunState, step: StepPlan, task: TaskState, output: str) -> Iterator[Free]:
    for result in (*task.rounds, task.result):
        if result and result.workspace and output not in result.gone:
            scope = Scope(state.run, state.plan, step, task.index, state.run.absolute(result.workspace.folder))
            yield Free(result, output, scope.output(output), state.head.revision)


def _missed(state: RunState, by_undecided: bool) -> dict[Attempt, str]:
    missed = {}
    for step in state.plan.steps.values():
        entries = state.records.ledger(step.name).entries.values()
        freed = {name for entry in entries for names in entry.freed.values() for name in names}
        freed |= {name for entry in entries for reused in entry.batch.reused for name in reused.freed}
        for output in freed:
            for reader in _readers(state, step, output):
                for task in _about_to_be_read(state, step, reader, by_undecided):
                    if task.result and output in task.result.freed:
                        missed[task.result] = reader.name
        if freed and step.repeat and _reads_previous_folder(step):
            missed |= dict.fromkeys(_missed_rounds(state, step), step.name)
    return missed


def _about_to_be_read(state: RunState, step: StepPlan, reader: StepPlan, by_undecided: bool) -> list[TaskState]:
    """The tasks of `step` that `reader` is going to read."""
    waiting = state.unexpanded.get(reader.name)
    if by_undecided and waiting and waiting.state is State.PENDING:
        return state.tasks[step.name]
    tasks = [task for task in state.tasks[reader.name] if task.due or (by_undecided and task.is_undecided)]
    return list(_parents(tasks, step))


def _missed_rounds(state: RunState, step: StepPlan) -> Iterator[Attempt]:
    """A loop that goes on after it had ended does so from the last round that is whole."""
    for task in state.tasks[step.name]:
        for result in reversed(task.rounds):
            if not (task.due and result.freed):
                break
            yield result


def _reads_previous_folder(step: StepPlan) -> bool:
    texts = [step.action, step.args, step.inputs, step.env, step.templates]
    return any(name == "task.previous_dir" for name, _ in names_in(texts, Where()))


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
