"""Splits the text of a table into rows: finds its separator and its header, and leaves out what is no row."""

from __future__ import annotations

import csv
import itertools
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import NamedTuple

from hpckit.model.errors import InputError

#: No workflow may have more tasks.
MAX_ROWS = 200_000
MAX_CELLS = 5_000_000
#: Empty ones count. A spreadsheet may save all of its 1,048,576.
MAX_LINES = 1_100_000
MAX_LINE_LENGTH = 1_000_000
#: The rows that show the separator, and those among which the header is looked for.
_SAMPLE = 200
_ABOVE_HEADER = 10
_TOO_LARGE = "Split the table over several runs, or let each task read a part of it."
_RULE = re.compile(r":?-{3,}:?")


class Row(NamedTuple):
    line: int
    cells: list[str]

    def cell(self, index: int) -> str:
        return self.cells[index] if index < len(self.cells) else ""

    @property
    def filled(self) -> int:
        """How many cells hold something."""
        return len(self.cells) - self.cells.count("")

    @property
    def width(self) -> int:
        """Up to the last cell that holds something."""
        return max(index for index, cell in enumerate(self.cells) if cell) + 1


def name_of(title: str) -> str:
    return re.sub(r"\W+", "_", title).strip("_")


def check_size(rows: int, cells: int, path: Path) -> None:
    if rows > MAX_ROWS:
        raise InputError(f"the table has more rows than the limit of {MAX_ROWS:,}", _TOO_LARGE, str(path))
    if cells > MAX_CELLS:
        remedy = f"Remove the columns that no step uses. {_TOO_LARGE}"
        raise InputError(f"the table has more cells than the limit of {MAX_CELLS:,}", remedy, str(path))


def split_rows(text: str, path: Path, used: Collection[str], notes: list[str]) -> tuple[str, list[Row]]:
    """The separator, and the rows from the header on. `notes` is added to."""
    if text.count("\n") > MAX_LINES:
        raise InputError(f"the table has more lines than the limit of {MAX_LINES:,}", _TOO_LARGE, str(path))
    hint = re.match(r'"?sep=(.)"?\n', text)
    if hint:
        delimiter, text = hint[1], "\n" + text[hint.end() :]
    else:
        delimiter = _find_delimiter(text, path, used)
    rows, cells = [], 0
    for row in _rows(text, delimiter, path, strict=True):
        rows.append(row)
        cells += len(row.cells)
        check_size(len(rows) - 2 * _ABOVE_HEADER, cells, path)
    start = _find_header(rows, used)
    if start:
        notes.append(f"{path.name}:{rows[start].line}: this is read as the header, and what is above it as a title")
    elif rows and len(rows[0].cells) == 1:
        rows = _as_one_column(rows, text, delimiter, path, notes)
    return delimiter, rows[start:]


def _find_delimiter(text: str, path: Path, used: Collection[str]) -> str:
    def columns(delimiter: str) -> int:
        """Those of the header, if it is as wide as any row."""
        rows = list(_rows(text, delimiter, path, strict=False, lines=_SAMPLE))
        rows = rows[_find_header(rows, used) :]
        if not rows or len(rows[0].cells) < max(row.width for row in rows):
            return 0
        return len(rows[0].cells)

    counts = {delimiter: columns(delimiter) for delimiter in ";\t,|"}
    best = max(counts, key=counts.__getitem__)
    return best if counts[best] > 1 else ","


def _lines(text: str, path: Path) -> Iterator[str]:
    for number, match in enumerate(re.finditer(r"[^\n]*\n|[^\n]+", text), 1):
        if match.end() - match.start() > MAX_LINE_LENGTH:
            cause = f"this line is longer than the limit of {MAX_LINE_LENGTH:,} characters"
            raise InputError(cause, "Check that it is the right file.", f"{path}:{number}")
        yield match[0]


def _rows(text: str, delimiter: str, path: Path, strict: bool, lines: int | None = None) -> Iterator[Row]:
    """Without empty rows, and without the fences and rules of Markdown."""
    source = itertools.islice(_lines(text, path), lines)
    reader = csv.reader(source, delimiter=delimiter, skipinitialspace=True, strict=strict)
    try:
        for raw in reader:
            if not any(raw):
                continue
            cells = [cell.strip() for cell in raw]
            is_rule = delimiter == "|" and all(_RULE.fullmatch(cell) for cell in cells if cell)
            if any(cells) and not cells[0].startswith("```") and not is_rule:
                yield Row(reader.line_num, cells)
    except csv.Error as error:
        if strict:
            raise InputError(f"not valid CSV: {error}", "Check the quotes.", f"{path}:{reader.line_num}") from None


def _find_header(rows: list[Row], used: Collection[str]) -> int:
    """The first row of several words, if the one-cell rows above it are a title and not the start of one column."""
    start = next((index for index, row in enumerate(rows[:_ABOVE_HEADER]) if row.filled > 1), 0)
    if start == 0:
        return 0
    above, header, body = rows[:start], rows[start], rows[start + 1 : _SAMPLE]
    if not all(re.match(r"[^\W\d]", cell) for cell in header.cells if cell):
        return 0
    if any(name_of(cell) in used for cell in header.cells):
        return start
    if name_of(above[0].cells[0]) in used:
        return 0
    if len(above[0].cells) > 1:
        return start  # a spreadsheet pads its title with separators
    if 2 * sum(len(row.cells) > 1 for row in body) <= len(body):
        return 0
    if header.line > above[-1].line + 1 or any(re.match(r"[-+.]?\d", cell) for row in body for cell in row.cells):
        return start
    is_list_of_words = start > 1 and all(len(row.cells[0].split()) == 1 for row in above)
    is_phrase = above[0].cells[0].isidentifier() and all(" " in cell for cell in header.cells)
    return 0 if is_list_of_words or is_phrase else start


def _as_one_column(rows: list[Row], text: str, delimiter: str, path: Path, notes: list[str]) -> list[Row]:
    """Under a header of one cell, a comma that a space follows is part of the text. Any other is left to be refused."""
    split = {row.line for row in rows if row.filled > 1}
    if not split:
        return rows
    whole = {number: line.strip() for number, line in enumerate(_lines(text, path), 1) if number in split}
    has_words = {row.line for row in rows if any(re.match(r"[^\W\d]", cell) for cell in row.cells)}
    prose = {
        number: line
        for number, line in whole.items()
        if number in has_words and not line.startswith('"') and line.count(delimiter) == line.count(f"{delimiter} ")
    }
    if prose:
        notes.append(f"{path.name}:{min(prose)}: the header has one column, so '{delimiter}' is part of this value")
    return [Row(row.line, [prose[row.line]]) if row.line in prose else row for row in rows]
