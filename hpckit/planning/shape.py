"""The axes that `each`, `by` and `sweep` give a step. Planning and a late expansion both go through here."""

from __future__ import annotations

import glob
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from hpckit.model.errors import suggest
from hpckit.model.numbers import spellings_of
from hpckit.model.template import Lookup, fill
from hpckit.model.where import Where
from hpckit.planning.sweep import SweepReader, check_room, count_tasks
from hpckit.records.tasks import HIDDEN, Axis, TaskSet, identity_of, join_keys, slug


def inherited_axes(parent: TaskSet, by: Sequence[str] | None, where: Where) -> tuple[Axis, ...]:
    """Those of the step that `each` names, or what is left of them with one task for each group. `where` is `by`."""
    if by is None:
        return parent.axes
    if not len(parent) and not set(by) <= set(parent.names):
        return (Axis(tuple(by)),)  # an empty list of rows has no names
    for name in by:
        if name not in parent.names:
            raise where.error(f"the step that `each` names does not sweep '{name}'", suggest(name, parent.names))
    if not len(parent) and by:
        return (Axis(tuple(by)),)
    return tuple(_project(axis, by) for axis in parent.axes if not set(by).isdisjoint(axis.names))


def own_axes(sweep: Any, known: Mapping[str, Axis], lookup: Lookup, reader: SweepReader, where: Where) -> list[Axis]:
    """Those of a `sweep`. `known` has the ones that were read before."""

    def literally(name: str) -> Any:
        value = lookup(name)
        return glob.escape(value) if name.startswith("steps.") and isinstance(value, str) else value

    if not isinstance(sweep, Mapping) or not sweep:
        with where.blame():
            return reader.axes(fill(sweep, lookup), where)
    axes = []
    for name, values in sweep.items():
        if name in known:
            axes.append(known[name])
            continue
        is_pattern = isinstance(values, Mapping) and "glob" in values
        with (where / name).blame():
            axes.append(reader.axis(name, fill(values, literally if is_pattern else lookup), where / name))
    return axes


def product(base: Sequence[Axis], own: Sequence[Axis], room: int, where: Where) -> tuple[Axis, ...]:
    """`where` is the sweep."""
    _check_apart(base, own, where)
    check_room(count_tasks((*base, *own)), room, where)
    return (*base, *own)


def row_by_row(base: TaskSet, own: Callable[[int], Sequence[Axis] | None], room: int, where: Where) -> tuple[Axis, ...]:
    """One table, for a sweep that differs from one task of `base` to the next. `own` gives None to leave one out."""
    rows: list[dict[str, Any]] = []
    keys: list[str] = []
    files = list(base.files)
    for index, parent in enumerate(base):
        axes = own(index)
        if axes is None:
            continue
        _check_apart(base.axes, axes, where)
        check_room(len(rows) + count_tasks(axes), room, where)
        tasks = TaskSet(tuple(axes))
        files += tasks.files
        rows += [base.cells(index) | tasks.cells(position) for position in range(len(tasks))]
        keys += [join_keys([parent.key, task.key]) for task in tasks]
    names = tuple(dict.fromkeys([*base.columns, *(name for row in rows for name in row)]))
    for name in names:
        if not name.startswith(HIDDEN) and any(name not in row for row in rows):
            raise where.error(f"only some of the rows have '{name}'", "Give every row the same names.")
    cells = tuple(tuple(row.get(name, 0) for name in names) for row in rows)
    return (Axis(names, cells, keys=tuple(keys), files=tuple(dict.fromkeys(files)), spellings=spellings_of(cells)),)


def _check_apart(base: Iterable[Axis], own: Iterable[Axis], where: Where) -> None:
    inherited = {name for axis in base for name in axis.names}
    for name in (name for axis in own for name in axis.names if name in inherited):
        raise where.error(f"'{name}' is swept already by the step that `each` names", "Give this one another name.")


def _project(axis: Axis, names: Collection[str]) -> Axis:
    kept = tuple(name for name in axis.names if name in names)
    if kept == axis.names:
        return axis
    groups: dict[str, tuple[Any, ...]] = {}
    for row in range(len(axis)):
        values = axis.values(row)
        cells = tuple(values[name] for name in kept)
        groups.setdefault(identity_of(cells), cells)
    rows, files = tuple(groups.values()), tuple(name for name in axis.files if name in kept)
    projected = Axis(kept, rows, files=files, spellings=spellings_of(rows))
    if files:
        return replace(projected, keys=tuple(_key_by_file_name(projected, row) for row in range(len(rows))))
    return projected


def _key_by_file_name(axis: Axis, row: int) -> str:
    values = axis.values(row)
    return slug(values | {name: values[name].rpartition("/")[2] for name in axis.files})
