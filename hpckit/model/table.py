"""Reads a sweep table: a CSV file as spreadsheets save it."""

from __future__ import annotations

import csv
import io
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hpckit.model.errors import InputError
from hpckit.model.textfile import read_text
from hpckit.model.units import MIB
from hpckit.model.yamlfile import plain_value

MAX_BYTES = 64 * MIB
_DECIMAL_COMMA = re.compile(r"[-+]?\d+,\d+([eE][-+]?\d+)?")
_GROUPED = re.compile(r"[-+]?[1-9]\d{0,2}([,.' \u00a0\u202f]\d{3})+([.,]\d+)?")

#: The minus sign, and the full-width forms of East Asian keyboards.
_ASCII = {0x2212: "-", **{code: chr(code - 0xFEE0) for code in range(0xFF0B, 0xFF1A)}}
_ERROR = re.compile(r"#(DIV/0!|N/A|NAME\?|NULL!|NUM!|REF!|VALUE!|SPILL!)|Err:\d+")

Row = tuple[int, list[str]]


@dataclass(frozen=True)
class Table:
    columns: tuple[str, ...]
    #: One mapping for each row, keyed by the header. There may be none.
    rows: list[dict[str, Any]]
    #: Sentences on how it was read, for `plan` to show.
    notes: tuple[str, ...] = ()


def read_table(path: Path) -> Table:
    text = read_text(path, MAX_BYTES, fallback="cp1252")
    delimiter, rows = _split(text, path)
    rows = _drop_title(rows)
    if not rows:
        raise InputError("the table is empty", "Give a header line, then one line for each task.", str(path))
    (line, header), body = rows[0], rows[1:]
    if body:
        _refuse_units(body, delimiter, path)
    used = {index for _, cells in body for index, cell in enumerate(cells) if cell}
    columns: dict[str, list[Any]] = {}
    for index in sorted(used | {index for index, title in enumerate(header) if title}):
        title = header[index] if index < len(header) else ""
        name = re.sub(r"\W+", "_", title).strip("_")
        if not title:
            at = next(number for number, cells in body if index < len(cells) and cells[index])
            remedy = f"Name the column on line {line}, or quote a value that holds '{delimiter}'."
            raise InputError(f"column {index + 1} has a value but no name", remedy, f"{path}:{at}")
        if not name.isidentifier() or name in columns:
            cause = f"'{title}' is given twice" if name in columns else f"'{title}' cannot name a column"
            raise InputError(cause, "Start the table with a header of distinct words.", f"{path}:{line}")
        cells = [(number, cells[index] if index < len(cells) else "") for number, cells in body]
        columns[name] = _column(cells, delimiter, path)
    values = zip(*columns.values(), strict=True)
    return Table(tuple(columns), [dict(zip(columns, row, strict=True)) for row in values])


def _refuse_units(body: list[Row], delimiter: str, path: Path) -> None:
    """A row of units under the header would become a task."""
    (line, first), rest = body[0], [cells for _, cells in body[1:50]]
    numeric = [
        i for i in range(len(first)) if all(_number("".join(row[i : i + 1]), delimiter) is not None for row in rest)
    ]
    if len(rest) > 1 and len(numeric) > 1 and all(first[i] and _number(first[i], delimiter) is None for i in numeric):
        remedy = "Remove the row if it holds units; if it is a task, move it further down."
        raise InputError("this row has words in every column of numbers", remedy, f"{path}:{line}")


def _split(text: str, path: Path) -> tuple[str, list[Row]]:
    candidates = ";\t,|"
    if hint := re.match(r'"?sep=(.)"?\n', text):
        candidates, text = hint[1], "\n" + text[hint.end() :]
    sample = "\n".join(text.split("\n", 200)[:200])

    def width(delimiter: str) -> int:
        """Columns in the header, if it is as wide as any row."""
        rows = _drop_title(_rows(sample, delimiter, path, strict=False))
        return len(rows[0][1]) if rows and len(rows[0][1]) >= max(_filled(cells) for _, cells in rows) else 0

    best = max(candidates, key=width)
    delimiter = best if width(best) > 1 or len(candidates) == 1 else ","
    return delimiter, _rows(text, delimiter, path, strict=True)


def _rows(text: str, delimiter: str, path: Path, strict: bool) -> list[Row]:
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=strict)
    try:
        rows = [(reader.line_num, [cell.strip() for cell in cells]) for cells in reader]
    except csv.Error as error:
        raise InputError(f"not valid CSV: {error}", "Check the quotes.", f"{path}:{reader.line_num}") from None
    return [(line, cells) for line, cells in rows if any(cells) and not cells[0].startswith("```")]


def _filled(cells: list[str]) -> int:
    return max(index for index, cell in enumerate(cells) if cell) + 1


def _drop_title(rows: list[Row]) -> list[Row]:
    """Skip one-cell lines above a header of several words."""
    for index, (_, cells) in enumerate(rows[:10]):
        if sum(map(bool, cells)) > 1:
            is_header = all(re.match(r"[^\W\d]", cell) for cell in cells if cell)
            return rows[index:] if is_header else rows
    return rows


def _column(cells: list[tuple[int, str]], delimiter: str, path: Path) -> list[Any]:
    for line, text in cells:
        if _ERROR.fullmatch(text):
            raise InputError(f"the spreadsheet's error {text} stands here", "Mend that formula.", f"{path}:{line}")
    texts = [text for _, text in cells]
    numbers = [_number(text, delimiter) for text in texts]
    if all(
        number is not None or not text or _GROUPED.fullmatch(text) for text, number in zip(texts, numbers, strict=True)
    ):
        for (line, text), number in zip(cells, numbers, strict=True):
            # 1,500 is 1.5 or 1500, and so is 1.500 where the separator hints at a decimal comma.
            if _GROUPED.fullmatch(text) and (number is None or delimiter == ";" or "," in text):
                if _settled(text, texts):
                    continue
                remedy = "Save numbers with a decimal point and no thousands separator."
                raise InputError(f"'{text}' could be read as more than one number", remedy, f"{path}:{line}")
        return [number if text else "" for text, number in zip(texts, numbers, strict=True)]
    if all(text.lower() in ("true", "false") for text in texts):
        return [text.lower() == "true" for text in texts]
    if any(number is None and text[:1].isdecimal() for text, number in zip(texts, numbers, strict=True)):
        return list(texts)  # names, such as 007 and 8
    # A stray word does not turn its neighbours into text, but a number that would lose its spelling stays as typed.
    return [n if n is not None and str(n) == text else text for text, n in zip(texts, numbers, strict=True)]


def _settled(text: str, column: list[str]) -> bool:
    """Whether another cell shows that this one's only separator is the decimal one."""
    marks = re.findall(r"[^\d+-]", text)
    return len(marks) == 1 and any(
        marks[0] in other and marks[0] in ".," and not _GROUPED.fullmatch(other) for other in column
    )


def _number(text: str, delimiter: str) -> int | float | None:
    text = text.translate(_ASCII)
    value = plain_value(text.replace(",", ".") if delimiter != "," and _DECIMAL_COMMA.fullmatch(text) else text)
    return value if isinstance(value, int | float) and not isinstance(value, bool) else None
