"""What the cells of a table's column mean: numbers, booleans or text."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from hpckit.model.errors import InputError
from hpckit.model.numbers import keep_apart, read_number
from hpckit.model.rows import Row

_DECIMAL_COMMA = re.compile(r"[-+]?\d+,\d+([eE][-+]?\d+)?")
_GROUPED = re.compile(r"[-+]?[1-9]\d{0,2}([,.' \u00a0\u202f]\d{3})+([.,]\d+)?")
#: The minus sign, and the full-width forms of East Asian keyboards.
_ASCII = {0x2212: "-", **{code: chr(code - 0xFEE0) for code in range(0xFF0B, 0xFF1A)}}
_ERROR = re.compile(r"#(DIV/0!|N/A|NAME\?|NULL!|NUM!|REF!|VALUE!|SPILL!)|Err:\d+")


def number_in(text: str, delimiter: str) -> float | None:
    """It keeps its spelling, but with a decimal point and ASCII's digits, which programs can read."""
    if not text.isascii():
        text = text.translate(_ASCII)
    if delimiter != "," and _DECIMAL_COMMA.fullmatch(text):
        text = text.replace(",", ".")
    return read_number(text)


def read_column(body: list[Row], index: int, delimiter: str, path: Path) -> tuple[list[Any], bool]:
    """Its values, and whether they are text because two of them would be one number."""
    texts = [row.cell(index) for row in body]
    numbers = {text: number_in(text, delimiter) for text in dict.fromkeys(texts)}

    def place(text: str) -> str:
        return f"{path}:{body[texts.index(text)].line}"

    words = [text for text, number in numbers.items() if text and number is None]
    for text in words:
        if _ERROR.fullmatch(text):
            raise InputError(f"the spreadsheet's error {text} stands here", "Mend that formula.", place(text))
    meanings: Mapping[str, Any]
    if all(_GROUPED.fullmatch(text) for text in words):
        doubtful = _doubtful_number(numbers, delimiter)
        if doubtful:
            remedy = "Save numbers with a decimal point and no thousands separator."
            raise InputError(f"'{doubtful}' could be read as more than one number", remedy, place(doubtful))
        meanings = {text: number for text, number in numbers.items() if number is not None}
    elif all(text.lower() in ("true", "false") for text in numbers):
        meanings = {text: text.lower() == "true" for text in numbers}
    elif any(text[0].isdecimal() for text in words):
        return texts, False  # names, such as 007 and 8
    else:
        meanings = {text: number for text, number in numbers.items() if _is_no_label(text, number)}
    if keep_apart(list(numbers.values()))[1]:
        return texts, True
    return [meanings.get(text, text) for text in texts], False


def _is_no_label(text: str, number: float | None) -> bool:
    """Among words, 0.5 and 1e-3 are numbers, while 1.10 and 12E3 are more likely names."""
    return number is not None and (str(number) == text or re.search(r"[eE][-+]", text) is not None)


def _doubtful_number(numbers: Mapping[str, float | None], delimiter: str) -> str | None:
    """1,500 is 1.5 or 1500, and so is 1.500 where the separator hints at a decimal comma."""
    decimal_marks = _decimal_marks(numbers)
    for text, number in numbers.items():
        if _GROUPED.fullmatch(text) and (number is None or delimiter == ";" or "," in text):
            marks = re.findall(r"[^\d+-]", text)
            if len(marks) != 1 or marks[0] not in decimal_marks or number is None:
                return text
    return None


def _decimal_marks(texts: Collection[str]) -> set[str]:
    """Those that some cell shows not to separate thousands."""
    return {mark for mark in ".," if any(mark in text and not _GROUPED.fullmatch(text) for text in texts)}
