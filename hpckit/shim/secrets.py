"""The secrets that a task's process holds. Each is in a variable whose name is its marker."""

from __future__ import annotations

import os
import re

PREFIX = "HPCKIT_SECRET_"
#: An N marks a secret that was a number.
MARKER = re.compile(rf"{PREFIX}N?[0-9A-F]{{12}}")
#: A shorter secret would be found in ordinary text, and be given away by its replacement.
_SHORTEST_REDACTED = 4


def held_secrets() -> dict[str, str]:
    """The marker of each secret that this process holds, longest secret first."""
    held = [(os.environ[name], name) for name in os.environ if name.startswith(PREFIX) and MARKER.fullmatch(name)]
    held.sort(key=lambda pair: -len(pair[0]))
    return {secret: marker for secret, marker in held if len(secret) >= _SHORTEST_REDACTED}


def mask(text: str, held: dict[str, str]) -> str:
    for secret, marker in held.items():
        text = text.replace(secret, marker)
    return text
