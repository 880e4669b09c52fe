"""Reads an environment's editable installs from its site-packages, without starting its Python."""

from __future__ import annotations

import ast
import os
import re
import shutil
import site
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Root:
    """A place from which modules are imported."""

    folder: Path
    #: If set, `folder` is this one package, or this one module without its .py.
    package: str | None = None

    def stem(self, module: str) -> Path | None:
        """The module's path without a suffix, whether or not anything is there."""
        if self.package is None:
            return self.folder.joinpath(*module.split("."))
        if module == self.package or module.startswith(f"{self.package}."):
            return self.folder.joinpath(*module.removeprefix(self.package).split("."))
        return None

    @property
    def path_entry(self) -> Path | None:
        """The folder that does the same on sys.path. There is none if the package is not named as its folder is."""
        if self.package is None:
            return self.folder
        parts = tuple(self.package.split("."))
        if self.folder.parts[-len(parts) :] != parts:
            return None
        return self.folder.parents[len(parts) - 1]


def site_folders(python: str | None) -> list[Path]:
    """The site-packages of this Python or of another. Empty if they cannot be found from here."""
    if python is None:
        folders = site.getsitepackages()
        if site.ENABLE_USER_SITE:
            folders.insert(0, site.getusersitepackages())
        return [Path(folder) for folder in folders]
    program = shutil.which(python)
    if program is None:
        return []
    return sorted(Path(program).parent.parent.glob("lib/python*/*-packages"))


def editable_roots(folders: list[Path]) -> list[Root]:
    roots: list[Root] = []
    for folder in folders:
        try:
            names = sorted(os.listdir(folder))
        except OSError:
            continue
        for name in names:
            if name.endswith(".pth"):
                roots += _path_file_roots(folder / name)
            elif name.startswith("__editable__") and name.endswith("_finder.py"):
                roots += _finder_roots(folder / name)
    return [root for root in roots if root.package != "hpckit"]


def _path_file_roots(file: Path) -> Iterator[Root]:
    for line in _read(file).splitlines():
        if line.strip() and not line.startswith(("#", "import ", "import\t")):
            folder = Path(os.path.normpath(file.parent / line.rstrip()))
            if {"site-packages", "dist-packages"}.isdisjoint(folder.parts) and os.path.isdir(folder):
                yield Root(folder)


def _finder_roots(file: Path) -> list[Root]:
    match = re.search(r"^MAPPING\b[^=]*= *(\{.*\})$", _read(file), re.MULTILINE)
    if not match:
        return []
    try:
        return [Root(Path(path), package) for package, path in ast.literal_eval(match[1]).items()]
    except (SyntaxError, ValueError):
        return []


def _read(file: Path) -> str:
    try:
        return os.fsdecode(file.read_bytes())
    except OSError:
        return ""
