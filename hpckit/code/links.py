"""Links in the copy to the live files beside the copied ones, so that code finds what lies next to it."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Collection, Mapping
from itertools import islice
from pathlib import Path

from hpckit.code.modules import is_installed_elsewhere
from hpckit.code.types import Code

#: In a folder with more entries, only those that the code names are linked.
MAX_LINKS = 500
_NEVER_LINKED = ("__pycache__", ".hpckit")


def list_entries(folder: Path) -> list[str] | None:
    """None if there are too many to link."""
    try:
        with os.scandir(folder) as entries:
            names = [entry.name for entry in islice(entries, MAX_LINKS + 1)]
    except OSError:
        return []
    if len(names) > MAX_LINKS:
        return None
    return names


def link_siblings(copy: Path, code: Code) -> None:
    """Add the links that are missing, and drop those that lead elsewhere, as after the project was renamed."""
    for name, live in code.folders.items():
        entries = list_entries(live)
        if entries is None:
            entries = _named_entries(live, code)
        _link(copy, name, live, _public(live, entries, code.private), name in code.guarded)


def link_new_siblings(
    copy: Path, folders: Mapping[str, str], guarded: Collection[str], private: Collection[str]
) -> None:
    """For a job: the steps before it may have made files beside its code since that was submitted."""
    for name, live in folders.items():
        entries = list_entries(Path(live)) or []
        _link(copy, name, Path(live), _public(Path(live), entries, private), name in guarded)


def _public(live: Path, entries: list[str], private: Collection[str]) -> list[str]:
    return [entry for entry in entries if os.path.join(live, entry) not in private]


def _link(copy: Path, name: str, live: Path, entries: list[str], guarded: bool) -> None:
    folder, missing = copy / name, set(entries)
    with os.scandir(folder) as scan:
        present = list(scan)
    for entry in present:
        target = os.path.join(live, entry.name)
        if entry.is_symlink() and (os.readlink(entry) != target or not os.path.lexists(target)):
            Path(entry).unlink(missing_ok=True)
        else:
            missing.discard(entry.name)
    for own in missing:
        if _is_linked(live / own, copy, guarded):
            with contextlib.suppress(FileExistsError):  # someone else was quicker
                (folder / own).symlink_to(live / own)


def _named_entries(live: Path, code: Code) -> list[str]:
    words: set[bytes] = set()
    for content in code.files.values():
        if b"\0" not in content[:1000]:
            words.update(re.findall(rb"\w[\w.-]*", content))
    return [os.fsdecode(word) for word in words if os.path.lexists(live / os.fsdecode(word))]


def _is_linked(entry: Path, copy: Path, guarded: bool) -> bool:
    if entry.name in _NEVER_LINKED:
        return False
    if entry.name == ".git":
        return not copy.is_relative_to(entry.parent)  # from inside the project, git finds it by itself
    if guarded and (entry.suffix == ".py" or os.path.isfile(entry / "__init__.py")):
        return not is_installed_elsewhere(entry.stem, entry.parent)
    return True
