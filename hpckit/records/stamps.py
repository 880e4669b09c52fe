"""Digests of the outside files that count in a fingerprint."""

from __future__ import annotations

import glob
import hashlib
import os
from pathlib import Path

from hpckit.model.params import is_url
from hpckit.model.units import MIB

#: Larger files are judged by size and time, because reading terabytes on a login node is not an option.
MAX_HASHED = 64 * MIB


def stamp(location: str) -> str:
    """A digest of a file, a folder or a glob. A URL stands for itself. Raises FileNotFoundError."""
    if is_url(location) and not location.startswith("file://"):
        return location
    location = location.removeprefix("file://")
    paths = [location] if os.path.exists(location) else sorted(glob.glob(location, recursive=True))
    if not paths:
        raise FileNotFoundError(location)
    digest = hashlib.sha256()
    for path in map(Path, paths):
        members = files_below(path)
        # Where content is cheap to read it decides, so a timestamp that drifts on a network share reruns nothing.
        by_content = sum(member.stat().st_size for member in members) <= MAX_HASHED
        for member in members:
            status = member.stat()
            digest.update(os.fsencode(member.relative_to(path.parent)) + b"\0%d\0" % status.st_size)
            digest.update(member.read_bytes() if by_content else b"%d" % status.st_mtime)
    return digest.hexdigest()[:16]


def files_below(path: Path) -> list[Path]:
    """The file itself, or a folder's files without those that tools leave there."""
    if not path.is_dir():
        return [path] if path.is_file() else []
    found: list[Path] = []
    for folder, subfolders, names in os.walk(path):
        subfolders[:] = [name for name in subfolders if name not in ("__pycache__", ".git", ".hpckit", ".venv")]
        found += (file for name in names if (file := Path(folder, name)).is_file())
    return sorted(found)


def count_files(folder: str) -> int:
    return sum(len(names) for _, _, names in os.walk(folder))
