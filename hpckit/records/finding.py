"""Finds runs by their names, and a place for a new one."""

from __future__ import annotations

import hashlib
import os
from pathlib import Path

from hpckit.model.errors import InputError, suggest
from hpckit.model.profile import Profile
from hpckit.records import files
from hpckit.records.layout import RunDir
from hpckit.records.revisions import find_head


def run_root(profile: Profile) -> Path:
    return Path(profile.run_root or Path.cwd() / ".hpckit")


def is_here(run: RunDir) -> bool:
    """Whether it belongs to the current directory. A site's run_root holds the runs of every project."""
    if run.path.parent == Path.cwd() / ".hpckit":
        return True
    head = find_head(run)
    return head is not None and Path.cwd() in (Path(head.origin), Path(head.source), Path(head.source).parent)


def place_run(root: Path, name: str, label: str, source: str) -> RunDir:
    """The directory of this workflow's run. Another file of the same name gets one of its own."""
    plain = RunDir(root / f"{name}.{label}")
    own = RunDir(root / f"{plain.name}.{hashlib.sha256(os.fsencode(source)).hexdigest()[:6]}")
    head = find_head(plain)
    taken = head and os.path.exists(head.source) and not os.path.samefile(head.source, source)
    return own if taken or own.exists else plain


def list_runs(root: Path, prefix: str = "") -> list[RunDir]:
    """Those whose names start with `prefix`, oldest first by the last `submit`."""
    names = (name for name in files.list_folder(root) if name.startswith(prefix) and not name.startswith("."))
    candidates = (RunDir(root / name) for name in names)
    return sorted((run for run in candidates if run.exists), key=_last_submitted)


def find_run(root: Path, wanted: str | os.PathLike[str] | None) -> RunDir:
    """The run with this directory, name or label, or the latest of this workflow, or the latest of all."""
    if wanted is not None:
        for run in (RunDir(Path(os.path.abspath(wanted))), RunDir(root / wanted)):
            if run.exists:
                return run
    runs = list_runs(root)
    if not runs:
        raise InputError(
            f"there is no run in {root}", "Start one with `hpckit submit FILE`, or give a run's directory."
        )
    if wanted is None:
        return next((run for run in reversed(runs) if is_here(run)), runs[-1])
    word = os.fspath(wanted)
    for run in sorted(runs, key=is_here)[::-1]:
        if run.name.startswith(f"{word}.") or run.name.endswith(f".{word}"):
            return run
        head = find_head(run)
        if head and head.source == os.path.abspath(word):
            return run
    raise InputError(f"there is no run '{word}' in {root}", suggest(word, (run.name for run in reversed(runs))))


def _last_submitted(run: RunDir) -> int:
    for path in (run.head, run.revisions):
        try:
            return path.stat().st_mtime_ns
        except FileNotFoundError:
            continue
    return 0
