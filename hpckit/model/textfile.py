"""Reads a text file that a person saved, on any system."""

from __future__ import annotations

import codecs
from pathlib import Path

from hpckit.model.errors import InputError, suggest
from hpckit.model.units import human_size

#: How .xlsx and .ods files start, and how .xls files do.
_WORKBOOKS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")


def missing_file(path: Path, place: str = "") -> InputError:
    try:
        hint = suggest(path.name, (entry.name for entry in path.parent.iterdir()))
    except OSError:
        hint = ""
    return InputError(f"no such file: {path}", hint if hint.startswith("Did") else "Check the path.", place)


def read_text(path: Path, limit: int, fallback: str | None = None) -> str:
    """UTF-8, or UTF-16 with its byte-order mark, or else `fallback`. Every line ending becomes a line feed."""
    try:
        with path.open("rb") as file:
            data = file.read(limit + 1)
    except FileNotFoundError:
        raise missing_file(path) from None
    except OSError as error:
        raise InputError(f"cannot read it: {error.strerror}", "Give a file that you may read.", str(path)) from None
    if len(data) > limit:
        raise InputError(
            f"the file is larger than the limit of {human_size(limit)}",
            "Check that it is the right file. A long sweep belongs in a CSV file or a range.",
            str(path),
        )
    if data.startswith(_WORKBOOKS):
        remedy = "Save it as text. A spreadsheet calls that CSV."
        raise InputError("this is not a text file, but a workbook or an archive", remedy, str(path))
    try:
        text = data.decode("utf-16" if data[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE) else "utf-8-sig")
    except UnicodeDecodeError as error:
        if fallback is None:
            line = data.count(b"\n", 0, error.start) + 1
            raise InputError("this is not UTF-8 text", "Save the file as UTF-8.", f"{path}:{line}") from None
        text = data.decode(fallback, errors="replace")
    if "\0" in text:
        raise InputError("this is not a text file", "Save the file as UTF-8 text.", str(path))
    return text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")
