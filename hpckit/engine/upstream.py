"""What a task finds of the tasks that it waits for: which of them it consumes, and whether it can go on. It is pure."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import dataclass, field

from hpckit.engine.task import DEAD_ENDS, Group, Standing, State, TaskState
from hpckit.model.flow import Tolerance
from hpckit.planning.scope import Result, Results
from hpckit.records.entry import Attempt
from hpckit.records.joins import Join
from hpckit.records.recipe import combine


@dataclass
class Grouper:
    """Gives the groups along one edge."""

    join: Join
    parents: Sequence[TaskState]
    #: What stands for the parent step, if it has no tasks.
    unexpanded: Group | None = None
    tolerance: Tolerance | None = None
    #: The indices that have failed in a list that must stay in step with this one.
    failed_beside: Set[int] = frozenset()
    _known: dict[object, Group] = field(default_factory=dict)

    def __call__(self, index: int) -> Group:
        if self.join.fan_out == 1:
            return self._make(index)
        identity = self.join.group(index)
        if identity not in self._known:
            self._known[identity] = self._make(index)
        return self._known[identity]

    def _make(self, index: int) -> Group:
        edge, is_single = self.join.edge, self.join.is_single
        if self.unexpanded:
            if self.unexpanded.standing is Standing.SKIPPED and not self.unexpanded.is_single:
                return Group(edge, False, Standing.DONE, ids=combine(()))
            return self.unexpanded
        found = [self.parents[parent] for parent in self.join.indices(index)]
        tasks = [task for task in found if task.state is not State.SKIPPED or task.is_held]
        if is_single and not tasks:
            return Group(edge, True, Standing.SKIPPED if found else Standing.UNMATCHED)
        if self.tolerance and not is_single:
            return self._tolerant(tasks, self.tolerance)
        return Group(edge, is_single, _standing(tasks), tasks, ids=_ids(tasks))

    def _tolerant(self, tasks: Sequence[TaskState], tolerance: Tolerance) -> Group:
        """Which results there will be is open until every task has ended."""
        edge = self.join.edge
        failed = [task for task in tasks if task.state in DEAD_ENDS or task.index in self.failed_beside]
        if failed and (len(failed) == len(tasks) or not tolerance.allows(len(failed), len(tasks))):
            return Group(edge, False, Standing.DEAD, tasks)
        if any(task.result is None and task.state not in DEAD_ENDS for task in tasks):
            return Group(edge, False, Standing.UNDECIDED, tasks)
        good = [task for task in tasks if task.result and task.index not in self.failed_beside]
        return Group(edge, False, Standing.DONE, good, failed, _ids(good))


def keep_in_step(groupers: Sequence[Grouper]) -> None:
    """Lists from steps with the same tasks lose the same items, so that a function can zip them."""
    lists = [own for own in groupers if own.tolerance and not own.join.is_single]
    for own in lists:
        beside = [other for other in lists if other is not own and other.join.parent.axes == own.join.parent.axes]
        own.failed_beside = {task.index for other in beside for task in other.parents if task.state in DEAD_ENDS}


def results_of(groups: Sequence[Group], result: Callable[[int, Attempt], Result]) -> Results:
    """For the placeholders of a `when` or a sweep. The groups must be done, and `result` takes a task's index."""
    by_parent: Mapping[str, Group] = {group.edge.parent: group for group in groups}

    def results(parent: str) -> Result | list[Result]:
        group = by_parent[parent]
        found = [result(task.index, task.result) for task in group.tasks if task.result]
        return found[0] if group.is_single else found

    return results


def _standing(tasks: Sequence[TaskState]) -> Standing:
    if any(task.state in DEAD_ENDS for task in tasks):
        return Standing.DEAD
    if any(task.is_open for task in tasks):
        return Standing.UNDECIDED
    return Standing.DONE if all(task.result for task in tasks) else Standing.COMING


def _ids(tasks: Sequence[TaskState]) -> str | None:
    sources = [task.source for task in tasks]
    if None in sources:
        return None
    return combine(source.result_id for source in sources if source)
