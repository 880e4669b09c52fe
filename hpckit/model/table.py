"""Reads a sweep table: a CSV file as spreadsheets save it."""

from __future__ import annotations

import re
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hpckit.model.cells import number_in, read_column
from hpckit.model.errors import InputError
from hpckit.model.rows import Row, check_size, name_of, split_rows
from hpckit.model.textfile import read_text
from hpckit.model.totals import without_totals
from hpckit.model.units import MIB, plural

MAX_BYTES = 64 * MIB


@dataclass(frozen=True)
class Table:
    columns: tuple[str, ...]
    #: One mapping for each row, keyed by the header. There may be none.
    rows: list[dict[str, Any]]
    #: Sentences on how it was read, for `plan` to show. Each starts with its place.
    notes: tuple[str, ...] = ()


def read_table(path: Path, used: Collection[str] = ()) -> Table:
    """`used` are the names in the step's placeholders. They tell the header of a single column from a title."""
    notes: list[str] = []
    delimiter, rows = split_rows(read_text(path, MAX_BYTES, fallback="cp1252"), path, used, notes)
    if not rows:
        raise InputError("the table is empty", "Give a header line, then one line for each task.", str(path))
    header = rows[0]
    body = _without_further_headers(header, rows[1:], path, notes)
    names = _column_names(header, body, delimiter, path)
    check_size(len(body), len(body) * len(names), path)
    body = without_totals(body, delimiter, path, notes)
    _check_units(body, delimiter, path, notes)
    notes += _on_shape(header, body, names, path)
    columns = []
    for index, name in names.items():
        values, is_kept_apart = read_column(body, index, delimiter, path)
        columns.append(values)
        if is_kept_apart:
            notes.append(f"{path.name}: the column {name} is text, since it spells one number in two ways")
    titles = tuple(names.values())
    return Table(titles, [dict(zip(titles, row, strict=True)) for row in zip(*columns, strict=True)], tuple(notes))


def _column_names(header: Row, body: list[Row], delimiter: str, path: Path) -> dict[int, str]:
    """By position."""
    for row in body:
        for index, cell in enumerate(row.cells):
            if cell and not header.cell(index):
                remedy = (
                    f"Name the column on line {header.line}, or quote a value that holds '{delimiter}'. "
                    f"If line {header.line} is not the header, remove it."
                )
                raise InputError(f"column {index + 1} has a value but no name", remedy, f"{path}:{row.line}")
    positions: dict[str, int] = {}
    for index, title in enumerate(header.cells):
        if not title:
            continue
        name = name_of(title)
        if not name.isidentifier() or name in positions:
            cause = f"'{title}' is given twice" if name in positions else f"'{title}' cannot name a column"
            raise InputError(cause, "Start the table with a header of distinct words.", f"{path}:{header.line}")
        positions[name] = index
    return {index: name for name, index in positions.items()}


def _without_further_headers(header: Row, body: list[Row], path: Path, notes: list[str]) -> list[Row]:
    """Joining files with `cat` repeats the header. In a single column, the same word may well be a value."""
    repeats = {row.line for row in body if [row.cells[0].lstrip("\ufeff"), *row.cells[1:]] == header.cells}
    if not repeats:
        return body
    if header.filled == 1:
        notes.append(f"{path.name}:{min(repeats)}: this row repeats the header, and is a task")
        return body
    notes.append(f"{path.name}:{min(repeats)}: this row repeats the header, and is left out")
    return [row for row in body if row.line not in repeats]


def _check_units(body: list[Row], delimiter: str, path: Path, notes: list[str]) -> None:
    """A row of units under the header would become a task."""
    if len(body) < 3:
        return
    first, rest = body[0], body[1:50]
    numeric = [i for i in range(len(first.cells)) if all(number_in(row.cell(i), delimiter) is not None for row in rest)]
    if len(numeric) < 2 or any(number_in(first.cells[i], delimiter) is not None for i in numeric):
        return
    if all(first.cells[i] for i in numeric):
        remedy = "Remove the row if it holds units, or what is above it if it is the header. Move a task further down."
        raise InputError("this row has words in every column of numbers", remedy, f"{path}:{first.line}")
    notes.append(f"{path.name}:{first.line}: this row has no number, and is a task; remove it if it holds units")


def _on_shape(header: Row, body: list[Row], names: dict[int, str], path: Path) -> list[str]:
    """Notes on rows that are read as tasks, and may not be meant so."""
    if len(names) == 1:
        ((index, name),) = names.items()
        words = len(header.cell(index).split())
        if words > 1 and body and all(_is_spaced(row.cell(index), words) for row in body):
            return [f"{path.name}: spaces do not separate columns, so there is one, named {name}"]
        return []
    short = [row for row in body if len(row.cells) <= max(names)]
    if short:
        count = plural(len(short), "row has", "rows have")
        return [f"{path.name}:{short[0].line}: {count} fewer cells than the header; the rest are empty text"]
    if len(names) > 2 and len(body) > 2 and body[-1].filled == 1 and all(row.filled > 1 for row in body[:-1]):
        return [f"{path.name}:{body[-1].line}: the last row has one cell, as a footnote does, and is a task"]
    return []


def _is_spaced(text: str, words: int) -> bool:
    return len(text.split()) == words and re.search(r"\d", text) is not None
