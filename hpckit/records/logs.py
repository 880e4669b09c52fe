"""Reads the ends of logs."""

from __future__ import annotations

import os
from pathlib import Path


def tail(path: Path, lines: int) -> str:
    """The last lines that are not blank; "" if there is no such file."""
    try:
        with path.open("rb") as file:
            file.seek(max(file.seek(0, os.SEEK_END) - 16384, 0))
            text = file.read().decode(errors="replace")
    except OSError:
        return ""
    return "\n".join([line.rstrip() for line in text.splitlines() if line.strip()][-lines:])
