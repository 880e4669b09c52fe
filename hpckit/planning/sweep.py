"""Expands a sweep into tasks, and gives each a lasting key."""

from __future__ import annotations

import hashlib
import itertools
import math
import re
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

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
    """A table's row keeps its key when columns come or go that no step uses. `earlier` are the last plan's tasks."""
    old_columns, new_columns = earlier[0].params.keys(), tasks[0].params.keys()
    shared = sorted(old_columns & new_columns)
    if not shared or not (new_columns - old_columns).isdisjoint(used):
        return list(tasks)
    keys: dict[str, list[str]] = {}
    for task in reversed(earlier):
        keys.setdefault(repr([task.params[name] for name in shared]), []).append(task.key)
    taken = {task.key for task in earlier}
    inherited = []
    for task in tasks:
        matches = keys.get(repr([task.params[name] for name in shared]))
        if matches:
            key = matches.pop()
        elif task.key in taken:
            key = f"{task.key}+{digest(task.params)[:8]}"
        else:
            key = task.key
        inherited.append(TaskPlan(key, task.params))
    return inherited if len({task.key for task in inherited}) == len(tasks) else list(tasks)


def slug(values: Mapping[str, Any]) -> str:
    """`depth=2,mode=fast` where that is short and safe in a path; else what is safe of it, and a digest."""
    plain = ",".join(f"{name}={as_text(value)}" for name, value in values.items())
    if re.fullmatch(r"[\w.,=-]{1,64}", plain, re.ASCII):
        return plain
    return f"{re.sub(r'[^A-Za-z0-9_.,=-]+', '_', plain)[:40]}-{digest(values)[:8]}"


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
