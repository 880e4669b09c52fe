"""The files that have been found for one step, and their paths in the copy."""

from __future__ import annotations

import os
from fnmatch import fnmatch
from pathlib import Path

from hpckit.code.listed import listed_files
from hpckit.code.types import CodeRequest
from hpckit.model.errors import InputError
from hpckit.model.textfile import missing_file
from hpckit.model.units import MIB, human_size
from hpckit.records.stamps import stamp

#: The limit on what is under `code`.
MAX_CODE = 256 * MIB
#: A larger file that is found without `code` counts by its stamp, and is not copied.
MAX_FOUND_FILE = 16 * MIB
_PROJECT_MARKS = ("pyproject.toml", "setup.py", "setup.cfg", ".git")


class Collection:
    def __init__(self, request: CodeRequest) -> None:
        self.request = request
        self.directory = request.directory
        #: Live folders, each with the folder of the copy that stands for it.
        self.trees: dict[Path, str] = {request.directory: ""}
        self.names: dict[Path, str] = {}
        self.contents: dict[Path, bytes] = {}
        self.stamps: dict[Path, str] = {}
        self.listed: set[Path] = set()
        #: What the workflow's own commands write.
        self.written: set[Path] = set()
        #: Whether one of them compiles, so that a binary may be a result.
        self.builds = False
        #: Files that are read by name.
        self.read: list[Path] = []
        #: The paths that each file builds from its own location.
        self.reached: dict[Path, list[Path]] = {}
        #: Files that work only where they lie, each with the reason.
        self.immovable: dict[Path, str] = {}
        self.unseen: list[str] = []

    def add_listed(self) -> None:
        files: list[Path] = []
        for path in map(Path, self.request.paths):
            if not path.exists():
                raise missing_file(path)
            below = [
                file for file in listed_files(path) if str(file) not in (*self.request.private, self.request.workflow)
            ]
            if path in self.directory.parents:
                self.add_tree(path)
            elif not path.is_relative_to(self.directory):
                self.trees[path] = path.name
            files += below
        size = sum(file.stat().st_size for file in set(files))
        if size > MAX_CODE:
            cause = f"the code is {human_size(size)}, over the limit of {human_size(MAX_CODE)}"
            raise InputError(cause, "Name data under `inputs`, which is not copied.")
        for file in files:
            try:
                self.contents[file] = file.read_bytes()
            except OSError as error:
                raise InputError(f"cannot read {file}: {error.strerror}", "Check its permissions.") from None
            self.names[file] = self.name_of(file)
            self.listed.add(file)

    def add(self, file: Path) -> bytes | None:
        """Count a file as code. Gives its content if it is copied."""
        if file in self.names:
            return self.contents.get(file)
        if file in self.written or str(file) in self.request.private:
            return None
        try:
            if file.stat().st_size > MAX_FOUND_FILE:
                self.stamps[file] = stamp(str(file))
                self.note(
                    f"{self.shown(file)} is too large to copy, so a queued task runs it as it is then; "
                    "do not change it until the run ends"
                )
            else:
                self.contents[file] = file.read_bytes()
        except OSError as error:
            self.note(f"{self.shown(file)} cannot be read ({error.strerror}); make it readable, so that it counts")
            return None
        if self.tree_of(file) is None:
            self.add_tree(project_of(file.parent) or file.parent)
        self.names[file] = self.name_of(file)
        return self.contents.get(file)

    def add_tree(self, folder: Path) -> None:
        """Give a folder that is not the workflow's a place in the copy, by a number and not by its name."""
        if self.tree_of(folder) is None:
            self.trees[folder] = f".outside/{len(self.trees)}"

    def tree_of(self, path: Path) -> Path | None:
        return next((tree for tree in self.trees if path.is_relative_to(tree)), None)

    def name_of(self, path: Path) -> str:
        tree = self.tree_of(path)
        assert tree is not None
        return "/".join(filter(None, (self.trees[tree], *path.relative_to(tree).parts)))

    def folders(self) -> dict[str, Path]:
        """The live folder behind each folder of the copy."""
        folders = {"": self.directory}
        for file in self.names:
            tree = self.tree_of(file)
            for folder in file.parents:
                if tree is None or not folder.is_relative_to(tree):
                    break
                folders[self.name_of(folder)] = folder
        return folders

    def normal(self, path: Path) -> Path:
        """A path in the workflow's folder is spelled from there, although it was given through a link."""
        path = Path(os.path.normpath(path))
        if path.is_relative_to(self.directory):
            return path
        real, home = Path(os.path.realpath(path)), os.path.realpath(self.directory)
        if real.is_relative_to(home):
            return self.directory / real.relative_to(home)
        return path

    def is_in_project(self, path: Path) -> bool:
        return self.tree_of(path) is not None or path.is_relative_to(project_of(self.directory) or self.directory)

    def is_listed_beside(self, file: Path) -> bool:
        return file in self.listed and file.is_relative_to(self.directory)

    def is_tracked(self, file: Path) -> bool:
        if file in self.names or file in self.written or str(file) in self.request.private:
            return True
        inputs = self.request.inputs
        return any(file.is_relative_to(path) or fnmatch(str(file), path.replace("**/", "*")) for path in inputs)

    def shown(self, path: Path) -> str:
        return os.path.relpath(path, self.directory)

    def note(self, sentence: str) -> None:
        if sentence not in self.unseen:
            self.unseen.append(sentence)


def project_of(folder: Path) -> Path | None:
    """The top of the project that holds a folder, if that is near. The home folder is no project."""
    for above in (folder, *folder.parents)[:5]:
        if str(above) == os.path.expanduser("~"):
            break
        if any(os.path.exists(above / mark) for mark in _PROJECT_MARKS):
            return above
    return None


def is_installed_software(file: Path, directory: Path) -> bool:
    """Whether it belongs to a virtual or conda environment. One that holds the workflow itself does not count."""
    for folder in file.parents:
        if directory.is_relative_to(folder):
            return False
        if os.path.exists(folder / "pyvenv.cfg") or os.path.exists(folder / "conda-meta"):
            return True
    return False
