"""A step's tasks, kept as the axes whose product they are. They are listed only for a reader that needs them all."""

from __future__ import annotations

import hashlib
import itertools
import json
import math
import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from hpckit.model.numbers import respell, spellings_of, unspelled
from hpckit.model.secrets import without_markers
from hpckit.model.template import as_text
from hpckit.records.layout import within_result
from hpckit.records.recipe import digest, portable

#: Task folders side by side. Parallel filesystems slow down on many thousand.
MAX_FOLDERS = 2000
#: Begins the name of a column that counts identical rows, so that a join can tell them apart. No user sees it.
HIDDEN = "#"
_LONGEST_KEY = 100


@dataclass(frozen=True)
class TaskPlan:
    #: Names the task's directory. It comes from `params`, so it survives edits to the rest of the sweep.
    key: str
    params: Mapping[str, Any]
    #: The digest of all that decides its result, apart from its parents' results.
    recipe: str = ""
    variant: int = 0


@dataclass(frozen=True)
class Axis:
    """Names that vary together: one name with its list, or the columns of a table."""

    names: tuple[str, ...]
    rows: tuple[tuple[Any, ...], ...] = ()
    #: Start, stop and step, in place of the rows.
    span: tuple[int, ...] = ()
    #: Each row's part of a task's key, where that does not follow from its values.
    keys: tuple[str, ...] = ()
    #: The names whose values are files that their tasks read.
    files: tuple[str, ...] = ()
    spellings: Mapping[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        object.__setattr__(self, "rows", respell(self.rows, self.spellings))

    def __len__(self) -> int:
        return len(range(*self.span)) if self.span else len(self.rows)

    def values(self, row: int) -> dict[str, Any]:
        if self.span:
            return {self.names[0]: range(*self.span)[row]}
        return dict(zip(self.names, self.rows[row], strict=True))


def make_axis(owner: str, names: Sequence[str], rows: Sequence[Sequence[Any]], keys: Sequence[str] = ()) -> Axis:
    """`owner` is the step that sweeps it."""
    seen: Counter[str] = Counter()
    counted = []
    for row in rows:
        identity = identity_of(row)
        counted.append((*row, seen[identity]))
        seen[identity] += 1
    if len(seen) < len(rows):
        names, rows = [*names, f"{HIDDEN}{owner}.{'.'.join(names)}"], counted
    cells = tuple(map(tuple, rows))
    return Axis(tuple(names), cells, keys=tuple(keys), spellings=spellings_of(cells))


@dataclass(frozen=True)
class Varying:
    """Something that depends on some of the axes, for each combination of their rows."""

    axes: tuple[int, ...] = ()
    values: tuple[Any, ...] = (0,)


@dataclass(frozen=True)
class TaskSet:
    """With no axes it has one task, whose key is empty. The last axis varies fastest."""

    axes: tuple[Axis, ...] = ()
    #: Whether keys start with one of 256 folders, and the keys for which the opposite holds.
    filed: bool = False
    exceptions: tuple[str, ...] = ()
    #: A task's recipe is made of the step's, the swept names that it uses, and the stamps of its inputs.
    step_recipe: str = ""
    used: tuple[str, ...] = ()
    stamps: Varying = Varying()
    project: str = ""
    #: Which of the step's variants each task is.
    variants: Varying = Varying()
    #: Every task's recipe, in a step that has results of run format 1.
    recipes: tuple[str, ...] = ()

    def __len__(self) -> int:
        return math.prod(self.sizes)

    def __getitem__(self, index: int) -> TaskPlan:
        return self._listed[index]

    def __iter__(self) -> Iterator[TaskPlan]:
        return iter(self._listed)

    @cached_property
    def sizes(self) -> tuple[int, ...]:
        return tuple(map(len, self.axes))

    @cached_property
    def columns(self) -> tuple[str, ...]:
        """The swept names, and the hidden ones."""
        return tuple(name for axis in self.axes for name in axis.names)

    @cached_property
    def names(self) -> tuple[str, ...]:
        return tuple(name for name in self.columns if not name.startswith(HIDDEN))

    @cached_property
    def files(self) -> tuple[str, ...]:
        return tuple(name for axis in self.axes for name in axis.files)

    def rows_of(self, index: int) -> list[int]:
        """A task's row on each axis."""
        rows = []
        for size in reversed(self.sizes):
            index, row = divmod(index, size)
            rows.append(row)
        return rows[::-1]

    def cells(self, index: int) -> dict[str, Any]:
        """A task's value in each of the `columns`."""
        cells: dict[str, Any] = {}
        for axis, row in zip(self.axes, self.rows_of(index), strict=True):
            cells |= axis.values(row)
        return cells

    def params(self, index: int) -> dict[str, Any]:
        cells = self.cells(index)
        return {name: cells[name] for name in self.names}

    def stamp(self, index: int) -> str:
        """That of all a task's inputs, as they were at the plan."""
        return str(self._at(self.stamps, self.rows_of(index)))

    def axes_of(self, names: Collection[str]) -> tuple[int, ...]:
        """The axes on which these placeholders depend."""
        heads = {name.partition(".")[0] for name in names}
        by_index = "task.index" in names
        return tuple(number for number, axis in enumerate(self.axes) if by_index or not heads.isdisjoint(axis.names))

    def along(self, axes: Collection[int]) -> Iterator[int]:
        """The index of one task for each combination of these axes, in the order of a `Varying`."""
        if not len(self):
            return
        strides = [math.prod(self.sizes[axis + 1 :]) for axis in axes]
        for rows in itertools.product(*(range(self.sizes[axis]) for axis in axes)):
            yield sum(row * stride for row, stride in zip(rows, strides, strict=True))

    def with_filing(self, known: Collection[str]) -> TaskSet:
        """A large set's keys are filed in folders, but a task keeps the key by which it is `known`."""
        filed = len(self) > MAX_FOLDERS
        exceptions = {unfiled(key) for key in known if ("/" in key) != filed}
        if exceptions and not filed:
            exceptions.intersection_update(self._bare_keys())
        return replace(self, filed=filed, exceptions=tuple(sorted(exceptions)))

    @cached_property
    def _listed(self) -> list[TaskPlan]:
        exceptions, tasks = set(self.exceptions), []
        for index, (key, (rows, params)) in enumerate(zip(self._bare_keys(), self._walk(), strict=True)):
            if self.filed != (key in exceptions):
                key = f"{hashlib.sha256(key.encode()).hexdigest()[:2]}/{key}"
            tasks.append(TaskPlan(key, params, self._recipe(index, rows, params), self._at(self.variants, rows)))
        return tasks

    def _walk(self) -> Iterator[tuple[tuple[int, ...], dict[str, Any]]]:
        """Each task's rows and params."""
        visible = [[_visible(axis.values(row)) for row in range(len(axis))] for axis in self.axes]
        for rows in itertools.product(*map(range, self.sizes)):
            params: dict[str, Any] = {}
            for values, row in zip(visible, rows, strict=True):
                params |= values[row]
            yield rows, params

    def _bare_keys(self) -> Iterator[str]:
        if not self.axes:
            return iter([""])
        if not any(axis.keys for axis in self.axes):
            return distinct_keys(slug(params) for _, params in self._walk())
        parts = [axis.keys or [slug(_visible(axis.values(row))) for row in range(len(axis))] for axis in self.axes]
        return distinct_keys(map(join_keys, itertools.product(*parts)))

    def _at(self, varying: Varying, rows: Sequence[int]) -> Any:
        place = 0
        for axis in varying.axes:
            place = place * self.sizes[axis] + rows[axis]
        return varying.values[place]

    def _recipe(self, index: int, rows: Sequence[int], params: Mapping[str, Any]) -> str:
        if self.recipes:
            return self.recipes[index]
        values = {name: index if name == "task.index" else params[name] for name in self.used}
        values |= {name: within_result(params[name]) for name in self.files if name in values}
        return digest([self.step_recipe, portable(values, self.project), self._at(self.stamps, rows)])


#: The tasks of a step that has none, or none yet.
NO_TASKS = TaskSet((Axis(()),))


@dataclass(frozen=True)
class Expansion:
    """The tasks of a step whose sweep an earlier step gave, or why it has none."""

    tasks: TaskSet
    problem: str = ""


def slug(values: Mapping[str, Any]) -> str:
    """`depth=2,mode=fast` where that is short and safe in a path; else what is safe of it, and a digest.

    How a number was spelled plays no part in it.
    """
    values = unspelled(values)
    plain = ",".join(f"{name}={as_text(value)}" for name, value in values.items())
    if re.fullmatch(r"[\w.,=-]{1,64}", plain, re.ASCII):
        return without_markers(plain)
    return without_markers(f"{re.sub(r'[^A-Za-z0-9_.,=-]+', '_', plain)[:40]}-{digest(values)[:8]}")


def distinct_keys(keys: Iterator[str]) -> Iterator[str]:
    seen: Counter[str] = Counter()
    for key in keys:
        seen[key.lower()] += 1  # some filesystems ignore case
        yield key if seen[key.lower()] == 1 else f"{key}+{seen[key.lower()]}"


def unfiled(key: str) -> str:
    return key.rpartition("/")[2]


def identity_of(values: Sequence[Any]) -> str:
    """The same for values that a join takes for the same, such as 300 and 300.0."""
    return json.dumps([int(value) if _is_whole(value) else value for value in values], sort_keys=True)


def _is_whole(value: object) -> bool:
    return isinstance(value, float) and value.is_integer()


def _visible(values: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if not name.startswith(HIDDEN)}


def join_keys(parts: Sequence[str]) -> str:
    key = ",".join(parts)
    return key if len(key) <= _LONGEST_KEY else f"{key[:60]}-{digest(key)[:8]}"
