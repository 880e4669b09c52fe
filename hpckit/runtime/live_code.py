"""Compares a run's copy of a step's code with the project's files, and lays out either for a trial."""

from __future__ import annotations

import os
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from hpckit.code.copies import RUNNER, escape
from hpckit.code.links import link_new_siblings
from hpckit.model.errors import InputError
from hpckit.records.layout import RunDir
from hpckit.records.plan import RunPlan, StepPlan


@dataclass(frozen=True)
class CodeFile:
    #: Its path in the copy.
    name: str
    copy: Path
    #: None for a file that hpckit added, or that the project has no longer.
    live: Path | None
    is_edited: bool

    @property
    def is_added(self) -> bool:
        return self.copy.name == RUNNER


def code_files(run: RunDir, plan: RunPlan, step: StepPlan) -> Iterator[CodeFile]:
    """The files that were copied, without the links beside them."""
    if step.code is None:
        return
    root, folders = run.code(step.code), _live_folders(plan, step)
    for parent, children, names in os.walk(root):
        children[:] = sorted(child for child in children if child != "__pycache__")
        for copy in (Path(parent, name) for name in sorted(names)):
            if copy.is_symlink():
                continue
            name = copy.relative_to(root)
            live = _live_file(name, folders)
            yield CodeFile(str(name), copy, live, live is not None and _is_edited(root, copy, live))


def lay_out(run: RunDir, plan: RunPlan, step: StepPlan, target: Path, is_live: bool) -> None:
    """Make `target` stand for the run's copy, which Python would otherwise write its caches into."""
    assert step.code is not None
    root = run.code(step.code)
    if not root.is_dir():
        raise InputError("the run's copy of the code is gone", "Submit the workflow again to mend it.", str(root))
    # This brings the folders and the links, and leaves the files to the loop below.
    shutil.copytree(root, target, True, shutil.ignore_patterns("__pycache__"), copy_function=lambda *_: None)
    old, new = os.fsencode(escape(str(root))), os.fsencode(escape(str(target)))
    for file in code_files(run, plan, step):
        own = target / file.name
        if is_live and file.live:
            own.symlink_to(file.live)
        else:
            own.write_bytes(file.copy.read_bytes().replace(old, new))  # a shell script names the other copies
            shutil.copymode(file.copy, own)
    link_new_siblings(target, step.code_folders, step.guarded_roots, step.private_files)


def _live_folders(plan: RunPlan, step: StepPlan) -> dict[str, str]:
    return {"": plan.directory_of(step), **step.code_folders}


def _live_file(name: Path, folders: dict[str, str]) -> Path | None:
    for parent in name.parents:
        folder = folders.get("/".join(parent.parts))
        if folder is not None:
            live = Path(folder, name.relative_to(parent))
            return live if live.is_file() else None
    return None


def _is_edited(root: Path, copy: Path, live: Path) -> bool:
    """A shell script was rewritten as it was copied, so only its time can tell."""
    try:
        content = copy.read_bytes()
        if os.fsencode(escape(str(root))) in content:
            return live.stat().st_mtime_ns > copy.stat().st_mtime_ns
        return live.read_bytes() != content
    except OSError:
        return False
