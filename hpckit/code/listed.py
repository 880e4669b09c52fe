"""The files under a path of a `code` key."""

from __future__ import annotations

import os
import subprocess
from pathlib import Path

from hpckit.records.stamps import TOOL_FOLDERS, files_below

GIT_TIMEOUT = 30


def listed_files(path: Path) -> list[Path]:
    """Without what git ignores, unless it ignores `path` itself. A linked subfolder is not entered."""
    names = None
    if path.is_dir() and _is_in_repository(path) and _git(path, "check-ignore", "-q", ".") is None:
        names = _git(path, "ls-files", "-z", "--cached", "--others", "--exclude-standard")
    if names is None:
        return files_below(path, follow_links=False)
    found: set[Path] = set()
    for name in filter(None, names.split("\0")):
        entry = path / name
        if entry == path or not TOOL_FOLDERS.isdisjoint(name.split("/")):
            continue
        if entry.is_file():
            found.add(entry)
        elif entry.is_dir() and not entry.is_symlink():  # a submodule, or a repository of its own
            found.update(listed_files(entry))
    return sorted(found)


def _is_in_repository(path: Path) -> bool:
    path = path.resolve()
    return any(os.path.exists(folder / ".git") for folder in (path, *path.parents))


def _git(folder: Path, *arguments: str) -> str | None:
    """What git prints, or None if it fails."""
    try:
        done = subprocess.run(["git", *arguments], cwd=folder, capture_output=True, timeout=GIT_TIMEOUT, check=True)
    except (OSError, subprocess.SubprocessError):
        return None
    return os.fsdecode(done.stdout)
