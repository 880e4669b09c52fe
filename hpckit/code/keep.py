"""Writes a step's code into the run, and mends a copy that is there already."""

from __future__ import annotations

import os
import shutil
from pathlib import Path

from hpckit.code.copies import fill_paths
from hpckit.code.links import link_siblings
from hpckit.code.types import Code
from hpckit.records.layout import RunDir
from hpckit.system import durable


def keep_code(run: RunDir, code: Code) -> None:
    """Afterwards the run holds the whole copy, whatever a purge or a task did to an earlier one."""
    if code.digest is None:
        return
    target = run.code(code.digest)
    contents = dict(code.files)
    for name, script in code.rewritten.items():
        contents[name] = os.fsencode(fill_paths(script, target, code.folders[""]))
    if target.exists():
        _fill(target, contents, code)
        return
    draft = target.with_name(f".{os.urandom(8).hex()}.tmp")
    try:
        draft.mkdir(parents=True)
        _fill(draft, contents, code)
        try:
            draft.rename(target)
        except OSError:
            if not target.exists():
                raise
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _fill(copy: Path, contents: dict[str, bytes], code: Code) -> None:
    folders = {Path(name) for name in code.folders} | {Path(name).parent for name in contents}
    folders |= {parent for folder in folders for parent in folder.parents}
    for folder in sorted(folders - {Path()}):
        _make_folder(copy / folder)
    for name, content in contents.items():
        file = copy / name
        executable = name in code.executable
        if _is_intact(file, content, executable):
            continue
        if file.is_dir() and not file.is_symlink():
            shutil.rmtree(file)
        mode = 0o777 if executable else 0o666
        durable.write(file, content, mode=mode & 0o700 if name in code.owner_only else mode)
    link_siblings(copy, code)


def _make_folder(folder: Path) -> None:
    """A link in its place is removed, as a write through it would land in the project."""
    if folder.is_symlink() or folder.is_file():
        folder.unlink(missing_ok=True)
    folder.mkdir(exist_ok=True)


def _is_intact(file: Path, content: bytes, executable: bool) -> bool:
    try:
        status = file.lstat()
        if file.is_symlink() or status.st_size != len(content) or (executable and not status.st_mode & 0o100):
            return False
        return file.read_bytes() == content
    except OSError:
        return False
