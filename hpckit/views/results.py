"""A run's swept names and values as one flat table, and that table as CSV."""

from __future__ import annotations

import csv
import io
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from hpckit.engine.choice import Choice
from hpckit.engine.state import RunState
from hpckit.model.errors import InputError, suggest
from hpckit.model.numbers import is_number, spelled_json, text_of
from hpckit.records import results

#: The columns that every table begins with.
FIXED = ("step", "index", "state")
#: A spreadsheet takes a cell that begins with one of these for a formula.
_FORMULA_STARTS = ("=", "+", "-", "@")

#: Where a cell comes from: "sweep" or "value", and then the keys that lead to it.
Source = tuple[str, ...]


@dataclass(frozen=True)
class Table:
    """Each row has every column. A cell is None, a boolean, a number, a text or a list."""

    columns: tuple[str, ...]
    rows: list[dict[str, Any]]

    def sorted_by(self, keys: Sequence[str]) -> Table:
        """A key is a column, with a minus before it for the largest first. Rows that lack it come last."""
        rows = self.rows
        for key in reversed(keys):
            is_descending = key.startswith("-") and key not in self.columns
            column = key[1:] if is_descending else key
            if column not in self.columns:
                raise InputError(f"the table has no column '{column}'", suggest(column, self.columns), "--sort")
            present = [row for row in rows if not _is_missing(row[column])]
            missing = [row for row in rows if _is_missing(row[column])]
            rows = sorted(present, key=partial(_rank, column), reverse=is_descending) + missing
        return replace(self, rows=rows)


def results_table(state: RunState, step: str | None = None) -> Table:
    """A row for each task of `step`, or of every step that gives values."""
    steps = [step] if step else steps_with_values(state)
    chosen = Choice(steps).tasks(state) if steps else {}
    found = []
    for name, tasks in chosen.items():
        for task in tasks:
            cells = dict(_flatten(("sweep",), task.task.params))
            value = results.read_value(state.run, task.success) if task.success else None
            if value is not None:
                cells.update(_flatten(("value",), value))
            found.append(({"step": name, "index": task.index, "state": task.state.value}, cells))
    names = _name_columns(list({source: None for _, cells in found for source in cells}))
    rows = [fixed | {name: cells.get(source) for source, name in names.items()} for fixed, cells in found]
    return Table((*FIXED, *names.values()), rows)


def steps_with_values(state: RunState) -> list[str]:
    return [name for name, step in state.plan.steps.items() if step.kind == "call" or step.writes_value]


def cell_text(cell: Any) -> str:
    if cell is None:
        return ""
    if isinstance(cell, str):
        return cell
    if is_number(cell):
        return text_of(cell)
    return spelled_json(cell, ", ", ": ")


def as_csv(table: Table) -> str:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(map(_csv_cell, table.columns))
    writer.writerows([_csv_cell(row[column]) for column in table.columns] for row in table.rows)
    return text.getvalue()


def _csv_cell(cell: Any) -> str:
    if isinstance(cell, str) and (cell.lstrip().startswith(_FORMULA_STARTS) or cell.startswith(("\t", "\r"))):
        return f"'{cell}"
    return cell_text(cell)


def _flatten(source: Source, value: Any) -> Iterator[tuple[Source, Any]]:
    if not isinstance(value, Mapping):
        yield source, value
        return
    for key, item in value.items():
        yield from _flatten((*source, str(key)), item)


def _name_columns(sources: Sequence[Source]) -> dict[Source, str]:
    """Swept names come first. A name that is taken gets `sweep.` or `value.` before it, whatever its cells hold."""
    swept = [source for source in sources if source[0] == "sweep"]
    fields = [source for source in sources if source[0] == "value"]
    names: dict[Source, str] = {}
    taken = {*FIXED, "value"}
    for source in (*swept, *fields):
        if source == ("value",):
            names[source] = "value"
            continue
        name = ".".join(source[1:])
        while name in taken or not name:
            name = f"{source[0]}.{name}"
        taken.add(name)
        names[source] = name
    return names


def _is_missing(cell: Any) -> bool:
    return cell is None or (isinstance(cell, float) and math.isnan(cell))


def _rank(column: str, row: Mapping[str, Any]) -> tuple[int, float, str]:
    """Numbers come before anything else."""
    cell = row[column]
    if isinstance(cell, int | float):
        return 0, cell, ""
    return 1, 0, cell_text(cell)
