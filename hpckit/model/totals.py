"""Finds the rows at the foot of a table that sum up the others, and are no tasks."""

from __future__ import annotations

import math
import re
from pathlib import Path

from hpckit.model.cells import number_in
from hpckit.model.rows import Row

_TOTALS = r"(grand |sub-?)?totals?|totale|totaal|totalt|gesamt|summe|gesamtergebnis|total général|итого|合計|合计|总计"
_TOTAL = re.compile(rf"({_TOTALS})\s*:?", re.IGNORECASE)
#: These are as often the name of a method, so only their numbers can mark such a row.
_STATISTIC = re.compile(r"(sum|suma|somme|mean|average|avg|mittelwert|moyenne|media)\s*:?", re.IGNORECASE)


def without_totals(body: list[Row], delimiter: str, path: Path, notes: list[str]) -> list[Row]:
    """A row is left out if both its label and its numbers say so. With the label alone it is a task, and noted."""
    end = len(body)
    while end > max(len(body) - 3, 2) and _label(body[end - 1]):
        end -= 1
    kept = body[:end]
    for row in body[end:]:
        if _sums_up(row, body[:end], delimiter):
            notes.append(f"{path.name}:{row.line}: the row '{_label(row)}' sums up those above it, and is left out")
        else:
            kept.append(row)
    doubtful = next((row for row in reversed(kept) if _TOTAL.fullmatch(_first(row))), None)
    if doubtful:
        notes.append(f"{path.name}:{doubtful.line}: the row '{_first(doubtful)}' is a task; remove it if it is a sum")
    return kept


def _first(row: Row) -> str:
    return next(cell for cell in row.cells if cell)


def _label(row: Row) -> str:
    first = _first(row)
    return first if _TOTAL.fullmatch(first) or _STATISTIC.fullmatch(first) else ""


def _sums_up(row: Row, above: list[Row], delimiter: str) -> bool:
    """Whether all that follows its label is the sum of its column, or the mean if the label says so."""
    filled = [index for index, cell in enumerate(row.cells) if cell][1:]
    is_total = _TOTAL.fullmatch(_first(row)) is not None
    differs = False
    for index in filled:
        own = number_in(row.cells[index], delimiter)
        cells = [number_in(other.cell(index), delimiter) for other in above if other.cell(index)]
        numbers = [number for number in cells if number is not None]
        if own is None or not numbers:
            return False
        expected = sum(numbers)
        if not is_total and not _first(row).lower().startswith(("sum", "somme")):
            expected /= len(numbers)
        if not math.isclose(own, expected, rel_tol=1e-9, abs_tol=_rounding(row.cells[index])):
            return False
        # The task `mean` may share a setting with all the others, which is then their mean too.
        differs = differs or own not in numbers
    return differs


def _rounding(text: str) -> float:
    """How far the number that a spreadsheet shows may be from the one that it holds."""
    decimals = re.fullmatch(r"[-+]?\d*[.,](\d+)", text)
    if decimals is None:
        return 0.0
    return 0.501 * 10.0 ** -len(decimals[1])
