"""Text for a terminal: tables, and a user's text that is kept from acting on it."""

from __future__ import annotations

import re
from collections.abc import Sequence

#: Control characters, line separators, those that reorder a line, and halves of a character.
_ACTIVE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
#: An escape sequence, such as one that sets a colour. It takes no room.
_STYLE = re.compile(r"\033\[[0-?]*[ -/]*[@-~]")


def printable(text: str, keep: str = "") -> str:
    """With an escape such as \\x1b for each character that a terminal would act on, but for those in `keep`."""

    def escape(match: re.Match[str]) -> str:
        if match[0] in keep:
            return match[0]
        return match[0].encode("unicode_escape").decode()

    return _ACTIVE.sub(escape, text)


def table(rows: Sequence[Sequence[object]]) -> str:
    widths = [max(_width(cell) for cell in column) for column in zip(*rows, strict=True)]
    padded = (
        [f"{cell}{' ' * (width - _width(cell))}" for cell, width in zip(row, widths, strict=True)] for row in rows
    )
    return "\n".join("  ".join(row).rstrip() for row in padded)


def _width(cell: object) -> int:
    return len(_STYLE.sub("", str(cell)))
