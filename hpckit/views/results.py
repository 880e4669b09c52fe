"""A run's swept names and values as one flat table, and that table as CSV."""

from __future__ import annotations

import csv
import io
import itertools
import math
import pickle
import tempfile
from array import array
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import IO, Any

from hpckit.engine.choice import Choice
from hpckit.engine.state import RunState
from hpckit.model.errors import InputError, suggest
from hpckit.model.numbers import is_number, spelled_json, text_of
from hpckit.views.functions import Functions
from hpckit.views.unfolding import each_value

#: The columns that every table begins with.
FIXED = ("step", "index", "state")
#: A spreadsheet takes a cell that begins with one of these for a formula.
_FORMULA_STARTS = ("=", "+", "-", "@")
#: Bytes of rows that are kept in memory.
_MAX_IN_MEMORY = 16 << 20

#: Where a cell comes from: one of `FIXED`; or "sweep" or "value", and then the keys that lead to it.
Source = tuple[str, ...]


class Table:
    """Its rows lie in a nameless temporary file, since millions would not fit in a login node's memory.

    Each row has every column. A cell is None, a boolean, a number, a text or a list.
    """

    def __init__(self, file: IO[bytes], rows: Iterable[Mapping[Source, Any]]) -> None:
        self._file = file
        #: Where each row begins in the file, in the order of the rows.
        self._offsets = array("Q")
        numbers: dict[Source, int] = {(name,): number for number, name in enumerate(FIXED)}
        for row in rows:
            self._offsets.append(file.tell())
            pickle.dump({numbers.setdefault(source, len(numbers)): cell for source, cell in row.items()}, file)
        names = _name_columns(list(numbers))
        self.columns = tuple(names.values())
        self._numbers = [numbers[source] for source in names]

    def __len__(self) -> int:
        return len(self._offsets)

    def __iter__(self) -> Iterator[list[Any]]:
        """The cells of each row, in the order of `columns`."""
        for offset in self._offsets:
            self._file.seek(offset)
            cells = pickle.load(self._file)
            yield [cells.get(number) for number in self._numbers]

    def mappings(self) -> Iterator[dict[str, Any]]:
        return (dict(zip(self.columns, row, strict=True)) for row in self)

    def sort(self, keys: Sequence[str]) -> None:
        """A key is a column, with a minus before it for the largest first. Rows that lack it come last."""
        for key in reversed(keys) if self else ():
            is_descending = key.startswith("-") and key not in self.columns
            column = key[1:] if is_descending else key
            if column not in self.columns:
                raise InputError(f"the table has no column '{column}'", suggest(column, self.columns), "--sort")
            place = self.columns.index(column)
            order = _order([row[place] for row in self], is_descending)
            self._offsets = array("Q", (self._offsets[number] for number in order))


@contextmanager
def results_table(state: RunState, step: str | None = None, limit: int | None = None) -> Iterator[Table]:
    """A row for each task of `step`, or of every step that gives values. With a `limit`, only the first ones."""
    with tempfile.SpooledTemporaryFile(_MAX_IN_MEMORY) as file:
        yield Table(file, itertools.islice(_rows(state, step), limit))


def _rows(state: RunState, step: str | None) -> Iterator[dict[Source, Any]]:
    steps = [step] if step else steps_with_values(state)
    chosen = Choice(steps).tasks(state) if steps else {}
    functions = Functions(state)
    for name, tasks in chosen.items():
        for index, standing, value in each_value(state, tasks):
            row: dict[Source, Any] = {("step",): name, ("index",): index, ("state",): standing.value}
            _flatten(("sweep",), functions.params(name, index), row)
            if value is not None:
                _flatten(("value",), value, row)
            yield row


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


def as_csv(table: Table) -> Iterator[str]:
    """Some lines at a time."""
    rows = itertools.chain([table.columns], table)
    while some := list(itertools.islice(rows, 1000)):
        text = io.StringIO()
        csv.writer(text, lineterminator="\n").writerows(map(_csv_cell, row) for row in some)
        yield text.getvalue()


def _csv_cell(cell: Any) -> str:
    if isinstance(cell, str) and (cell.lstrip().startswith(_FORMULA_STARTS) or cell.startswith(("\t", "\r"))):
        return f"'{cell}"
    return cell_text(cell)


def _flatten(source: Source, value: Any, row: dict[Source, Any]) -> None:
    if not isinstance(value, dict):
        row[source] = value
        return
    for key, item in value.items():
        _flatten((*source, str(key)), item, row)


def _name_columns(sources: Sequence[Source]) -> dict[Source, str]:
    """Swept names come first. A name that is taken gets `sweep.` or `value.` before it, whatever its cells hold."""
    swept = [source for source in sources if source[0] == "sweep"]
    fields = [source for source in sources if source[0] == "value"]
    names: dict[Source, str] = {(name,): name for name in FIXED}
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


def _order(cells: Sequence[Any], is_descending: bool) -> list[int]:
    """The places of the cells, sorted. Numbers count as less than anything else, and missing cells come last."""
    numbers, others, missing = [], [], []
    for place, cell in enumerate(cells):
        if _is_missing(cell):
            missing.append(place)
        elif isinstance(cell, int | float):
            numbers.append(place)
        else:
            others.append(place)
    numbers.sort(key=cells.__getitem__, reverse=is_descending)
    others.sort(key=lambda place: cell_text(cells[place]), reverse=is_descending)
    if is_descending:
        return [*others, *numbers, *missing]
    return [*numbers, *others, *missing]
