"""Follows the imports of Python code through the project and its editable installs."""

from __future__ import annotations

import ast
import os
import re
import sys
from collections import deque
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

from hpckit.code import modules
from hpckit.code.collection import Collection, is_installed_software, project_of
from hpckit.code.editable import Root, editable_roots, site_folders
from hpckit.code.nearby import find_nearby

MAX_CONFIGS = 1000
_CONFIG_NAME = re.compile(r"[\w./-]+\.(ya?ml|toml|ini|cfg|gin)|[\w./-]*(conf|param|setting)[\w.-]*\.json")


class Imports:
    def __init__(self, found: Collection) -> None:
        self.found = found
        #: The places from which project modules are imported, and the root of each such module.
        self.used: list[Root] = []
        self.root_of: dict[Path, Root] = {}
        #: Folders that Python itself puts first on the path, as it does a script's.
        self.script_folders: set[Path] = set()
        self._followed: set[tuple[Path, tuple[Root, ...]]] = set()

    @cached_property
    def editable(self) -> list[Root]:
        python = self.found.request.python
        folders = site_folders(python)
        if python and not folders:
            self.found.note(f"the editable installs of {python} cannot be seen; name their folders under `code`")
        return self.installs_in(folders)

    def installs_in(self, folders: list[Path]) -> list[Root]:
        return [Root(self.found.normal(root.folder), root.package) for root in editable_roots(folders)]

    @cached_property
    def python_path(self) -> list[Root]:
        """The step's PYTHONPATH, or else the one that it inherits."""
        given = self.found.request.python_path
        if given is None:
            given = os.environ.get("PYTHONPATH", "")
        return self.roots_in(given, self.found.directory)

    def roots_in(self, python_path: str, folder: Path) -> list[Root]:
        """The entries that are the user's own. The rest is installed software."""
        roots = []
        for entry in filter(None, python_path.split(os.pathsep)):
            path = self.found.normal(folder / entry)
            if not os.path.isdir(path) or path.name.endswith("-packages"):
                continue
            is_given = python_path == self.found.request.python_path and path.stat().st_uid == os.getuid()
            is_own = is_given or not os.path.isabs(entry) or self.found.is_in_project(path)
            if is_own and not is_installed_software(path, self.found.directory):
                roots.append(Root(path))
        return roots

    @cached_property
    def last_roots(self) -> list[Root]:
        """Where a module is looked for only if none of its name is installed."""
        listed = [Path(path) for path in self.found.request.paths]
        folders = [path for path in listed if path.is_dir() and not (path / "__init__.py").exists()]
        return [Root(folder) for folder in (self.found.directory, *folders)]

    def add_script(self, file: Path, content: bytes, extra: Sequence[Root]) -> None:
        folder = file.parent
        if file.is_symlink():
            folder = self.found.normal(file.resolve().parent)
        self.script_folders.add(folder)
        roots = (Root(folder), *extra)
        self.add_modules(self._read(file, content, "", roots), roots)

    def add_text(self, source: bytes, roots: Sequence[Root]) -> list[Path]:
        names = modules.imported_modules(modules.parse_leniently(source), "")
        return self.add_modules([(name, tuple(roots)) for name in names], roots)

    def add_module(self, module: str, roots: Sequence[Root]) -> list[Path]:
        return self.add_modules([(module, tuple(roots))], roots)

    def add_modules(self, wanted: list[tuple[str, tuple[Root, ...]]], first: Sequence[Root]) -> list[Path]:
        """Count these modules and all that they import. Gives the project files that were reached."""
        pending = deque(wanted)
        seen = set()
        reached = []
        while pending:
            module, roots = pending.popleft()
            if (module, roots) in seen:
                continue
            seen.add((module, roots))
            for file, package in self._locate(module, roots, first).items():
                reached.append(file)
                if self.found.builds and file.suffix != ".py":
                    continue
                content = self.found.add(file)
                if content is not None and file.suffix == ".py":
                    pending += self._read(file, content, package, roots)
        return reached

    def _locate(self, module: str, roots: Sequence[Root], first: Sequence[Root]) -> dict[Path, str]:
        top = module.partition(".")[0]
        searched = [*roots, *self.python_path]
        if top not in sys.stdlib_module_names:
            searched += self.editable
        for root in (*searched, *self.last_roots):
            files = modules.module_files(root, module)
            if not files or (root not in searched and modules.is_installed_elsewhere(top, root.folder)):
                continue
            self._use(root, list(files), is_given=root in first or root not in roots)
            return files
        return {}

    def _use(self, root: Root, files: list[Path], is_given: bool) -> None:
        entry = root.path_entry
        if entry is None:
            self.found.add_tree(project_of(root.folder) or root.folder.parent)
            self.found.immovable[files[0]] = "is installed under another name than its folder's"
        elif self.found.tree_of(files[0]) is None:
            self.found.add_tree(project_of(entry) or entry)
        if is_given and root not in self.used:
            self.used.append(root)
        for file in files:
            self.root_of.setdefault(file, root)

    def _read(
        self, file: Path, content: bytes, package: str, roots: tuple[Root, ...]
    ) -> list[tuple[str, tuple[Root, ...]]]:
        """Note what a source file uses. Gives the modules that it imports, each with the places to look."""
        if (file, roots) in self._followed:
            return []
        self._followed.add((file, roots))
        tree = modules.parse_leniently(content)
        if b"__file__" in content or b"config_path" in content:
            added = [Root(folder) for folder in self._note_nearby(tree, file)]
            roots = (*(root for root in added if root not in roots), *roots)
        if re.search(rb"\.(ya?ml|toml|ini|cfg|gin|json)\b", content):
            self._note_configs(tree, file)
        is_dynamic = re.search(rb"import_module|__import__", content) and modules.imports_by_computed_name(tree)
        if is_dynamic and file not in self.found.listed:
            self.found.note(
                f"{self.found.shown(file)} imports a module by a computed name; "
                "if it is the project's, name it under `code`"
            )
        names = list(modules.imported_modules(tree, package))
        if self.found.builds or any(path.suffix == ".py" for path in self.found.written):
            self._note_generated(file, names, roots)
        return [(name, roots) for name in names]

    def _note_generated(self, file: Path, names: list[str], roots: tuple[Root, ...]) -> None:
        """A module that the workflow has yet to make has no link in the copy."""
        for name in names:
            parts = name.split(".")
            prefixes = [".".join(parts[: length + 1]) for length in range(len(parts))]
            stems = [root.stem(prefix) for root in (*roots, *self.python_path, *self.editable) for prefix in prefixes]
            is_written = any(Path(f"{stem}.py") in self.found.written for stem in stems if stem)
            if is_written or (self.found.builds and self._is_missing(name, roots)):
                self.found.immovable[file] = f"imports {parts[0]}, which the workflow may make"

    def _is_missing(self, module: str, roots: tuple[Root, ...]) -> bool:
        top = module.partition(".")[0]
        return not self._locate(module, roots, ()) and not modules.is_installed_elsewhere(top, self.found.directory)

    def _note_nearby(self, tree: ast.Module, file: Path) -> list[Path]:
        try:
            nearby = find_nearby(tree, file)
        except RecursionError:
            self.found.immovable[file] = "may build paths from its own location"
            return []
        self.found.reached[file] = nearby.paths
        self.found.read += [path for path in nearby.paths if _CONFIG_NAME.fullmatch(path.name)]
        for folder, name in nearby.hydra_configs:
            self._add_hydra_configs(folder, name, file)
        return nearby.import_folders

    def _add_hydra_configs(self, folder: Path, name: str, script: Path) -> None:
        configs = [folder / name, folder / f"{name}.yaml"]
        # A folder that holds the script also holds its results.
        if not script.is_relative_to(folder):
            for count, (parent, subfolders, names) in enumerate(os.walk(folder)):
                subfolders.sort()
                configs += [Path(parent, name) for name in sorted(names) if name.endswith((".yaml", ".yml"))]
                if max(count, len(configs)) > MAX_CONFIGS:
                    self.found.note(f"{self.found.shown(folder)} has too many files to search; name it under `code`")
                    return
        for config in filter(os.path.isfile, configs):
            self.found.add(config)

    def _note_configs(self, tree: ast.Module, file: Path) -> None:
        for node in ast.walk(tree):
            text = modules.literal_text(node)
            if text and len(text) < 200 and _CONFIG_NAME.fullmatch(text):
                self.found.read += [self.found.normal(folder / text) for folder in (file.parent, self.found.directory)]
