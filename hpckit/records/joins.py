"""Which tasks of a parent step a task waits for. Tasks join on their swept names, never by position."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from functools import cached_property

from hpckit.records.tasks import TaskSet, identity_of


class Reach(StrEnum):
    #: Every task of the parent.
    ALL = "all"
    #: Those with the same values for the names that both steps sweep.
    MATCHING = "matching"
    #: The same, but as a list even if each name is shared.
    GROUP = "group"


@dataclass(frozen=True)
class Edge:
    parent: str
    reach: Reach = Reach.ALL
    #: Whether `after` added it to a parent whose matching task the step reads.
    extra: bool = False

    @property
    def label(self) -> str:
        return f"{self.parent}*" if self.extra else self.parent


@dataclass(frozen=True)
class Join:
    edge: Edge
    child: TaskSet
    parent: TaskSet

    @cached_property
    def shared(self) -> tuple[str, ...]:
        if self.edge.reach is Reach.ALL:
            return ()
        return tuple(name for name in self.parent.columns if name in self.child.columns)

    @cached_property
    def is_single(self) -> bool:
        """Whether a reference gives one result, and not a list."""
        if not self.parent.axes:
            return True
        return self.edge.reach is Reach.MATCHING and bool(self.shared) and self.shared == self.parent.columns

    def group(self, index: int) -> object:
        """The same for the child's tasks that wait for the same parents."""
        if not self.shared:
            return None
        if self.fan_out:
            return index // self.fan_out
        return self._identity(self.child, index)

    def indices(self, index: int) -> Sequence[int]:
        """Those of the parents of the child's task `index`."""
        if not self.shared:
            return range(len(self.parent))
        if self.fan_out:
            return (index // self.fan_out,)
        return self._by_values.get(self._identity(self.child, index), ())

    @cached_property
    def fan_out(self) -> int:
        """If the child's axes begin with the parent's, how many tasks in a row have the same parent; else 0."""
        if not self.shared or not len(self.parent) or self.child.axes[: len(self.parent.axes)] != self.parent.axes:
            return 0
        return len(self.child) // len(self.parent)

    @cached_property
    def _by_values(self) -> dict[str, list[int]]:
        found: dict[str, list[int]] = {}
        for index in range(len(self.parent)):
            found.setdefault(self._identity(self.parent, index), []).append(index)
        return found

    def _identity(self, tasks: TaskSet, index: int) -> str:
        cells = tasks.cells(index)
        return identity_of([cells[name] for name in self.shared])
