"""Expands a sweep into tasks, and gives each a lasting key."""

from __future__ import annotations

import hashlib
import itertools
import math
import re
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from hpckit.model.secrets import without_markers
from hpckit.model.template import as_text
from hpckit.model.where import Where, parse_whole
from hpckit.model.workflow import check_variable
from hpckit.records.plan import TaskPlan
from hpckit.records.recipe import digest

#: For a whole workflow.
MAX_TASKS = 200_000
#: Task folders side by side. Parallel filesystems slow down on many thousand.
MAX_FOLDERS = 2000

Table = Callable[[str], list[dict[str, Any]]]


def expand_sweep(sweep: Any, table: Table, room: int, where: Where) -> list[dict[str, Any]]:
    """Each task's values. `room` is how many more tasks the workflow may have."""
    if isinstance(sweep, str):
        rows = table(sweep)
        check_room(len(rows), room, where)
        for name in rows[0]:
            check_variable(name, where)
        return rows
    if not isinstance(sweep, Mapping) or not sweep:
        raise where.expected("names with their values, as in {depth: [2, 5]}, or a CSV file", sweep)
    axes = {check_variable(name, where / name): _axis(values, where / name) for name, values in sweep.items()}
    check_room(math.prod(map(len, axes.values())), room, where)
    return [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]


def check_room(tasks: int, room: int, where: Where) -> None:
    if tasks > room:
        cause = f"{tasks:,} tasks here take the workflow past the limit of {MAX_TASKS:,}"
        raise where.error(cause, "Let each task do more of the work, or split the sweep over several runs.")


def task_keys(rows: Sequence[Mapping[str, Any]], known: Collection[str] = ()) -> list[str]:
    """A large sweep's keys start with one of 256 folders. A task keeps the key by which it is `known`."""
    seen: Counter[str] = Counter()
    keys = []
    for row in rows:
        key = slug(row)
        seen[key.lower()] += 1  # some filesystems ignore case
        key = key if seen[key.lower()] == 1 else f"{key}+{seen[key.lower()]}"
        filed = f"{hashlib.sha256(key.encode()).hexdigest()[:2]}/{key}"
        keys.append(filed if filed in known or (len(rows) > MAX_FOLDERS and key not in known) else key)
    return keys


def inherit_keys(tasks: Sequence[TaskPlan], earlier: Sequence[TaskPlan], used: Collection[str]) -> list[TaskPlan]:
    """A table's row keeps its key through edits of the columns that its step has not `used`.

    `earlier` are the step's tasks in the last plan.
    """
    old_columns, new_columns = earlier[0].params.keys(), tasks[0].params.keys()
    shared = sorted(old_columns & new_columns)
    if not shared or not (new_columns - old_columns).isdisjoint(used):
        return list(tasks)
    keys: dict[int, str] = {}
    old_rows = _rows_by(shared, earlier)
    for cells, indices in _rows_by(shared, tasks).items():
        keys |= {new: earlier[old].key for new, old in zip(indices, old_rows.get(cells, ()), strict=False)}
    # An edited row is still the same one if the columns that are used tell it from all others.
    telling = [name for name in shared if name in used]
    old_rows = _rows_by(telling, earlier)
    for cells, indices in _rows_by(telling, tasks).items():
        if telling and len(indices) == len(old_rows.get(cells, ())) == 1:
            keys[indices[0]] = earlier[old_rows[cells][0]].key
    inherited = set(keys.values())
    for index, task in enumerate(tasks):
        if index not in keys:
            keys[index] = f"{task.key}+{digest([task.params, index])[:8]}" if task.key in inherited else task.key
    return [TaskPlan(keys[index], task.params) for index, task in enumerate(tasks)]


def _rows_by(columns: Sequence[str], tasks: Sequence[TaskPlan]) -> dict[str, list[int]]:
    """The indices of the tasks that have the same values in these columns."""
    rows: dict[str, list[int]] = {}
    for index, task in enumerate(tasks):
        rows.setdefault(repr([task.params[name] for name in columns]), []).append(index)
    return rows


def slug(values: Mapping[str, Any]) -> str:
    """`depth=2,mode=fast` where that is short and safe in a path; else what is safe of it, and a digest."""
    plain = ",".join(f"{name}={as_text(value)}" for name, value in values.items())
    if re.fullmatch(r"[\w.,=-]{1,64}", plain, re.ASCII):
        return without_markers(plain)
    return without_markers(f"{re.sub(r'[^A-Za-z0-9_.,=-]+', '_', plain)[:40]}-{digest(values)[:8]}")


def _axis(values: Any, where: Where) -> Sequence[Any]:
    if isinstance(values, Mapping):
        bounds = where.mapping(values, ("range",)).get("range")
        numbers = [(where / "range").parse(parse_whole, n) for n in (bounds if isinstance(bounds, list) else [bounds])]
        if not 1 <= len(numbers) <= 3 or numbers[2:] == [0]:
            raise (where / "range").expected("N, [start, stop] or [start, stop, step]", bounds)
        values = range(*numbers)
    if not isinstance(values, list | range):
        raise where.expected("a list, or {range: N}", values)
    if not values:
        raise where.error("this sweep has no values", "Give it at least one.")
    return values
