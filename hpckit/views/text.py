"""Keeps a user's text from acting on a terminal."""

from __future__ import annotations

import re

#: Control characters, line separators, those that reorder a line, and halves of a character.
_ACTIVE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str, keep: str = "") -> str:
    """With an escape such as \\x1b for each character that a terminal would act on, but for those in `keep`."""

    def escape(match: re.Match[str]) -> str:
        if match[0] in keep:
            return match[0]
        return match[0].encode("unicode_escape").decode()

    return _ACTIVE.sub(escape, text)
