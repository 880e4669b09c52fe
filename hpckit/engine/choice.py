"""The tasks that `--step` and `--task` choose."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass

from hpckit.engine.state import RunState
from hpckit.engine.task import TaskState
from hpckit.model.errors import InputError


@dataclass(frozen=True)
class Choice:
    """With no `steps` it means all, and with no `indices` all of their tasks."""

    steps: Collection[str] = ()
    indices: Collection[int] = ()

    def tasks(self, state: RunState) -> dict[str, list[TaskState]]:
        """By step. The name of a step that uses another file stands for all its steps."""
        chosen = {} if self.steps else dict(state.tasks)
        for word in self.steps:
            inner = {name: tasks for name, tasks in state.tasks.items() if name.startswith(f"{word}.")}
            chosen |= inner or {word: state.tasks_of(word)}
        if not self.indices:
            return chosen
        most = max((len(state.plan.steps[name].tasks) for name in chosen), default=0)
        for index in self.indices:
            if not 0 <= index < most:
                remedy = f"Tasks are numbered from 0 to {most - 1}." if most else "The step has no tasks, or none yet."
                raise InputError(f"there is no task {index}", remedy, "--task")
        wanted = set(self.indices)
        return {name: [task for task in tasks if task.index in wanted] for name, tasks in chosen.items()}
