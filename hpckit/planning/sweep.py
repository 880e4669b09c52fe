"""Reads a sweep, once its placeholders are filled in, into axes."""

from __future__ import annotations

import glob
import itertools
import math
import os
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePath
from typing import Any

from hpckit.model.numbers import keep_apart
from hpckit.model.params import is_url, locate
from hpckit.model.table import Table, read_table
from hpckit.model.where import Where, parse_whole
from hpckit.model.workflow import check_variable
from hpckit.records.recipe import digest
from hpckit.records.tasks import MAX_FOLDED_TASKS, MAX_TASKS, Axis, TaskSet, distinct_keys, make_axis, slug, unfiled


@dataclass
class SweepReader:
    #: The step that has the sweep, and the folder that its paths are relative to.
    owner: str
    directory: Path
    #: The names that the step uses, by which a table's header is known.
    used: Collection[str]
    table: Callable[[Path, Collection[str]], Table] = read_table
    #: What it has to tell the user, and the patterns that it has matched.
    notes: list[str] = field(default_factory=list)
    patterns: list[str] = field(default_factory=list)

    def axes(self, sweep: Any, where: Where) -> list[Axis]:
        if isinstance(sweep, str):
            with where.blame():
                table = self.table(Path(locate(sweep, self.directory)), self.used)
            self.notes += table.notes
            return [self._table(table.columns, table.rows, where)]
        if isinstance(sweep, list) and all(isinstance(row, Mapping) and row for row in sweep):
            return [self._table(list(sweep[0]) if sweep else [], sweep, where)]
        if not isinstance(sweep, Mapping) or not sweep:
            raise where.expected("names with their values, as in {depth: [2, 5]}, or a CSV file", sweep)
        return [self.axis(name, values, where / name) for name, values in sweep.items()]

    def axis(self, name: str, values: Any, where: Where) -> Axis:
        check_variable(name, where)
        if isinstance(values, Mapping) and len(where.mapping(values, ("range", "glob"))) == 1:
            if "glob" in values:
                return self._files(name, values["glob"], where / "glob")
            return Axis((name,), span=_span(values["range"], where / "range"))
        if not isinstance(values, list):
            raise where.expected("a list, {range: N} or {glob: PATTERN}", values)
        values, were_merged = keep_apart(values)
        if were_merged:
            self.notes.append(f"two values of {name} are the same number, spelled differently, so all are text")
        return make_axis(self.owner, [name], [[value] for value in values])

    def _table(self, columns: Sequence[str], rows: Sequence[Mapping[str, Any]], where: Where) -> Axis:
        for name in columns:
            check_variable(name, where)
        for number, row in enumerate(rows):
            if row.keys() != set(columns):
                cause = f"row {number} has {', '.join(row)}, and the first has {', '.join(columns)}"
                raise where.error(cause, "Give every row the same names.")
        return make_axis(self.owner, columns, [[row[name] for name in columns] for row in rows])

    def _files(self, name: str, pattern: Any, where: Where) -> Axis:
        """A file's key is its path below the pattern's last plain folder, so the project may be moved."""
        if not isinstance(pattern, str) or not pattern or is_url(pattern):
            raise where.expected("one pattern of files on this filesystem, such as data/*.nc", pattern)
        pattern = os.path.expanduser(pattern)
        self.patterns.append(os.path.join(glob.escape(str(self.directory)), pattern))
        found = glob.iglob(pattern, root_dir=self.directory, recursive=True)
        matches = sorted(set(itertools.islice(found, MAX_TASKS + 1)), key=_natural_order)
        if not matches:
            self.notes.append(f"no file matches {pattern}")
        depth = len(list(itertools.takewhile(lambda part: not glob.has_magic(part), PurePath(pattern).parts[:-1])))
        keys = [slug({name: "-".join(PurePath(match).parts[depth:])}) for match in matches]
        axis = make_axis(self.owner, [name], [[locate(match, self.directory)] for match in matches], keys)
        return replace(axis, files=(name,))


def count_tasks(axes: Iterable[Axis]) -> int:
    return math.prod(map(len, axes))


def check_room(tasks: int, room: int, where: Where) -> None:
    if tasks > room:
        count = f"{tasks:,}" if tasks < 10**15 else "more than 10^15"
        cause = f"{count} tasks here take the workflow past the limit of {MAX_TASKS:,}"
        exception = f"Only a last step of short tasks with no outputs may have up to {MAX_FOLDED_TASKS:,}"
        raise where.error(cause, f"Let each task do more of the work, or split the sweep. {exception}.")


def inherit_keys(table: Axis, earlier: TaskSet, used: Collection[str]) -> Axis:
    """A table's row keeps its key through edits of the columns that its step has not `used`.

    `earlier` are the step's tasks in the last plan.
    """
    tasks = TaskSet((table,))
    shared = sorted(set(earlier.names) & set(tasks.names))
    if not shared or not (set(tasks.names) - set(earlier.names)).isdisjoint(used):
        return table
    old_keys = [unfiled(task.key) for task in earlier]
    keys: dict[int, str] = {}
    old_rows = _rows_by(shared, earlier)
    for cells, indices in _rows_by(shared, tasks).items():
        keys |= {new: old_keys[old] for new, old in zip(indices, old_rows.get(cells, ()), strict=False)}
    # An edited row is still the same one if the columns that are used tell it from all others.
    telling = [name for name in shared if name in used]
    old_rows = _rows_by(telling, earlier)
    for cells, indices in _rows_by(telling, tasks).items():
        if telling and len(indices) == len(old_rows.get(cells, ())) == 1:
            keys[indices[0]] = old_keys[old_rows[cells][0]]
    inherited = set(keys.values())
    for index, task in enumerate(tasks):
        if index not in keys:
            keys[index] = f"{task.key}+{digest([task.params, index])[:8]}" if task.key in inherited else task.key
    chosen = tuple(distinct_keys(keys[index] for index in range(len(tasks))))
    return table if chosen == tuple(task.key for task in tasks) else replace(table, keys=chosen)


def _rows_by(columns: Sequence[str], tasks: TaskSet) -> dict[str, list[int]]:
    """The indices of the tasks that have the same values in these columns."""
    rows: dict[str, list[int]] = {}
    for index, task in enumerate(tasks):
        rows.setdefault(repr([task.params[name] for name in columns]), []).append(index)
    return rows


def _span(bounds: Any, where: Where) -> tuple[int, ...]:
    numbers = [where.parse(parse_whole, number) for number in (bounds if isinstance(bounds, list) else [bounds])]
    if not 1 <= len(numbers) <= 3 or numbers[2:] == [0]:
        raise where.expected("N, [start, stop] or [start, stop, step]", bounds)
    span = range(*numbers)
    return span.start, span.stop, span.step


def _natural_order(path: str) -> tuple[list[str | int], str]:
    """frame2 comes before frame10."""
    parts = re.split(r"([0-9]+)", path)
    return [int(part) if position % 2 else part for position, part in enumerate(parts)], path
