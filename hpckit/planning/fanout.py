"""Gives a step its tasks at planning, or says how it will get them once an earlier step has ended."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from hpckit.model.errors import suggest
from hpckit.model.fields import UNKNOWN, pick
from hpckit.model.template import names_in
from hpckit.model.where import Where, parse_count
from hpckit.model.workflow import RESERVED, check_variable
from hpckit.planning import shape
from hpckit.planning.graph import Links
from hpckit.planning.sweep import SweepReader, check_room, count_tasks, inherit_keys
from hpckit.planning.written import Written, head_of
from hpckit.records.joins import Edge, Reach
from hpckit.records.plan import LateSweep, RunPlan, StepPlan
from hpckit.records.tasks import Axis, TaskSet

#: The bound of a late sweep that states none.
DEFAULT_MAX_TASKS = 1000


@dataclass(frozen=True)
class FanOut:
    """`plan` has the steps before this one. In it, a late step's tasks are a sample, with UNKNOWN for what is late."""

    written: Written
    links: Links
    plan: RunPlan
    reader: SweepReader
    #: How many more tasks the workflow may have.
    room: int

    @property
    def where(self) -> Where:
        return self.written.where

    @property
    def parent(self) -> StepPlan | None:
        return self.plan.steps[self.links.each] if self.links.each else None

    @cached_property
    def by(self) -> tuple[str, ...] | None:
        if self.written.step.by is None:
            return None
        if self.parent is None:
            raise (self.where / "by").error("there is nothing to group", "Name the step to group under `each`.")
        names = self.written.early("by", self.plan.params)
        return tuple(name for item in names for name in (item if isinstance(item, list) else [item]))

    @property
    def is_late(self) -> bool:
        return bool(self.links.sources or (self.parent and self.parent.late and self.by != ()))

    @property
    def family(self) -> str | None:
        has_sweep = self.written.step.sweep is not None
        if self.parent:
            return None if has_sweep or self.by is not None else self.parent.family
        return self.written.name if has_sweep and not (self.is_late or self.written.shares_a_sweep) else None

    def edges(self) -> tuple[Edge, ...]:
        edges = []
        for name in self.links.parents:
            joined = self.edge(name)
            if name not in self.links.after or joined.reach is Reach.ALL:
                edges.append(joined)
            elif name in self.links.references:
                edges += [joined, Edge(name, extra=True)]
            else:
                edges.append(Edge(name))
        return tuple(edges)

    def edge(self, name: str) -> Edge:
        """Two plain sweeps are independent, whatever their names."""
        other, step = self.plan.steps[name], self.written.step
        if not other.tasks.axes or (step.sweep is None and not self.parent):
            return Edge(name)
        if self.family and other.family and self.family != other.family:
            return Edge(name)
        is_grouped = self.by is not None and self.parent is not None and other.tasks.axes == self.parent.tasks.axes
        return Edge(name, Reach.GROUP if is_grouped else Reach.MATCHING)

    def tasks(self, earlier: TaskSet | None) -> TaskSet:
        """Of a step that is not late. `earlier` are its tasks in the run's last plan."""
        sweep, where = self.written.step.sweep, self.where / "sweep"
        base = TaskSet(self._inherited())
        if sweep is None:
            check_room(len(base), self.room, self.where / "each")
            axes = base.axes
        elif self._heads(sweep).isdisjoint(base.names):
            axes = shape.product(base.axes, self._own(sweep, {}), self.room, where)
        else:
            axes = shape.row_by_row(base, lambda index: self._own(sweep, base.params(index)), self.room, where)
        if earlier and isinstance(sweep, str) and self.parent is None and len(axes) == 1:
            axes = (inherit_keys(axes[0], earlier, {head_of(name) for name in self.written.used}),)
        if self._stated_bound is not None and count_tasks(axes) > self._stated_bound:
            cause = f"the step has {count_tasks(axes):,} tasks, and may have {self._stated_bound:,}"
            raise (self.where / "max_tasks").error(cause, "Raise max_tasks, or sweep less.")
        return TaskSet(axes)

    def late(self) -> tuple[LateSweep, TaskSet]:
        """With the sample that stands for its tasks while it is checked."""
        sweep, where = self.written.step.sweep, self.where / "sweep"
        is_open = bool(self.parent and self.parent.late and self.parent.late.is_open and self.by is None)
        base = self._inherited()
        names = [name for axis in base for name in axis.names]
        self._check_sweep_names([*names, *self._guessed(names, is_open)])
        known: dict[str, Axis] = {}
        own: list[Axis] = []
        if isinstance(sweep, Mapping):
            for name, values in sweep.items():
                if self._heads(values) <= self.plan.params.keys() - set(names):
                    known[name] = self._own({name: values}, {})[0]
                elif isinstance(values, Mapping):
                    (where / name).mapping(values, ("range", "glob"))
                own.append(known.get(name) or _unknown([check_variable(name, where / name)]))
        elif sweep is not None and self._heads(sweep) <= self.plan.params.keys() - set(names):
            own = self._own(sweep, {})
            known = {f"#{number}": axis for number, axis in enumerate(own)}
            sweep = dict.fromkeys(known)
        elif sweep is not None:
            is_open = True
        axes = shape.product(base, own, self.room, where)
        guessed = self._guessed([name for axis in axes for name in axis.names], is_open)
        sample = TaskSet((*axes, _unknown(guessed)) if guessed or not axes else axes)
        bound = self._bound(base, own, is_known=sweep is None or len(known) == len(sweep) > 0)
        check_room(bound, self.room, self.where / "max_tasks")
        late = LateSweep(
            sweep=sweep,
            axes=known,
            each=self.links.each,
            by=self.by,
            sources=tuple(map(self.edge, self.links.sources)),
            bound=bound,
            is_stated=self._stated_bound is not None,
            used=tuple(sorted(self.written.used)),
            expected=tuple(guessed),
            is_open=is_open,
        )
        return late, sample

    @cached_property
    def _stated_bound(self) -> int | None:
        if self.written.step.max_tasks is None:
            return None
        return (self.where / "max_tasks").parse(parse_count, self.written.early("max_tasks", self.plan.params))

    def _bound(self, base: Collection[Axis], own: Collection[Axis], is_known: bool) -> int:
        if self._stated_bound is not None:
            return self._stated_bound
        if not is_known or not (self.parent and self.parent.late):
            return max(DEFAULT_MAX_TASKS, count_tasks([*base, *own]))
        groups = self.parent.late.bound
        if self.by is not None and not any(map(is_unknown, base)):
            groups = min(groups, count_tasks(base))
        return groups * count_tasks(own)

    def _inherited(self) -> tuple[Axis, ...]:
        by = self.by
        if self.parent is None:
            return ()
        tasks = self.parent.tasks
        if self.parent.late and self.parent.late.is_open:
            tasks = replace(tasks, axes=(*tasks.axes, _unknown([n for n in by or () if n not in tasks.names])))
            tasks = replace(tasks, axes=tuple(axis for axis in tasks.axes if axis.names) or tasks.axes[:1])
        return shape.inherited_axes(tasks, by, self.where / "by")

    def _guessed(self, names: Collection[str], is_open: bool) -> list[str]:
        """The names that the step uses and that nothing declares. They must be among the columns that come later."""
        return sorted(self.written.heads - {*names, *self.plan.params, *RESERVED, "services"}) if is_open else []

    def _heads(self, value: object) -> set[str]:
        return {head_of(name) for name, _ in names_in(value, self.where / "sweep")}

    def _check_sweep_names(self, inherited: Collection[str]) -> None:
        known = [*self.plan.params, *inherited]
        for name, at in self.written.placeholders(["sweep"]):
            if head_of(name) not in (*known, "steps"):
                cause = f"{{{{ {name} }}}} is not a param, a name from `each` or another step's result"
                raise at.error(cause, suggest(name, known))

    def _own(self, sweep: Any, inherited: Mapping[str, Any]) -> list[Axis]:
        values = {**self.plan.params, **inherited}
        if not self.is_late:
            self._check_sweep_names(TaskSet(self._inherited()).names if self.parent and not inherited else inherited)

        def lookup(name: str) -> Any:
            head, *fields = name.split(".")
            return pick(values[head], fields, name)

        return shape.own_axes(sweep, {}, lookup, self.reader, self.where / "sweep")


def is_unknown(axis: Axis) -> bool:
    return any(cell is UNKNOWN for row in axis.rows[:1] for cell in row)


def sample_of(tasks: TaskSet) -> TaskSet:
    """The tasks themselves, unless there are none to check the step with."""
    return TaskSet(tuple(axis if len(axis) else _unknown(axis.names) for axis in tasks.axes))


def _unknown(names: Collection[str]) -> Axis:
    return Axis(tuple(names), ((UNKNOWN,) * len(names),))
