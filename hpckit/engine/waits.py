"""Which attempts a new batch consumes, and which of Slurm's dependencies make its jobs wait for them. It is pure."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from hpckit.engine.task import Group, TaskState
from hpckit.planning.packing import Pack
from hpckit.records.batch import Dependency, Wait
from hpckit.records.entry import Attempt, Entry


@dataclass
class Supply:
    """The attempts that are done, submitted or drafted. Steps are noted parents first."""

    #: By step and index, the attempt whose result a child would consume.
    _sources: dict[str, dict[int, Attempt | None]] = field(default_factory=dict)
    #: By group, its attempts that have yet to succeed: the positions in each batch. None if one is in no batch.
    _awaited: dict[Group, dict[Entry, set[int]] | None] = field(default_factory=dict)
    #: The batches whose job fails exactly when one of its tasks does, so that Slurm can judge for their dependants.
    #: Each has the number of its attempts that have yet to succeed.
    _exact: dict[Entry, int] = field(default_factory=dict)

    def note_step(self, step: str, tasks: Sequence[TaskState]) -> None:
        self._sources[step] = {task.index: _source(task) for task in tasks}
        live = Counter(task.live.entry for task in tasks if task.live)
        done = Counter(task.result.entry for task in tasks if task.result)
        for entry, count in live.items():
            if not entry.batch.packed and count + done[entry] == len(entry.batch.keys) == entry.batch.jobs:
                self._exact[entry] = count

    def note_draft(self, entry: Entry) -> None:
        batch = entry.batch
        for attempt, index in zip(entry.attempts(), batch.indices, strict=True):
            self._sources[batch.step][index] = attempt
        if not batch.packed:
            self._exact[entry] = len(batch.keys)

    def has(self, step: str, task: TaskState) -> bool:
        return self._sources[step][task.index] is not None

    def pinned(self, group: Group) -> list[Attempt]:
        sources = (self._sources[group.edge.parent][task.index] for task in group.tasks)
        return [source for source in sources if source]

    def batches_before(self, task: TaskState) -> tuple[Entry, ...] | None:
        """Those of its parents that are still under way. None if a parent is in no batch."""
        entries: dict[Entry, None] = {}
        for group in task.needs:
            awaited = self._awaits(group)
            if awaited is None:
                return None
            entries |= dict.fromkeys(awaited)
        return tuple(entries)

    def wait(self, pack: Pack, tasks: Sequence[TaskState], parent: Entry) -> Wait:
        """Where Slurm cannot judge, the job starts in any case, and each task checks its parents' records."""
        batch, kind = parent.batch, Dependency.ANY
        if parent in self._exact:
            awaited = [self._awaited_in(parent, task) for task in tasks]
            is_one_to_one = pack.share == 1 and len(tasks) == len(batch.keys)
            if all(len(positions) == self._exact[parent] for positions in awaited):
                kind = Dependency.OK
            elif is_one_to_one and all(positions == {own} for own, positions in enumerate(awaited)):
                kind = Dependency.CORRESPONDING
        return Wait(kind, batch.step, batch.number)

    def _awaits(self, group: Group) -> dict[Entry, set[int]] | None:
        if group not in self._awaited:
            sources, awaited = self.pinned(group), dict[Entry, set[int]]()
            for source in sources:
                if not source.succeeded:
                    awaited.setdefault(source.entry, set()).add(source.position)
            self._awaited[group] = awaited if len(sources) == len(group.tasks) else None
        return self._awaited[group]

    def _awaited_in(self, parent: Entry, task: TaskState) -> set[int]:
        """Of two edges to one step, one takes in all that the other does."""
        return max(((self._awaits(group) or {}).get(parent, set()) for group in task.needs), key=len)


def _source(task: TaskState) -> Attempt | None:
    """A submission whose job is not known yet cannot be waited for."""
    if task.live and task.live.entry.job is not None:
        return task.live
    return task.result
