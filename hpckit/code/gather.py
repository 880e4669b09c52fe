"""Puts together all that is found of one step's code."""

from __future__ import annotations

import os
import re
from pathlib import Path

from hpckit.code.collection import Collection, is_installed_software
from hpckit.code.commands import Scripts
from hpckit.code.copies import RUNNER, RUNNER_SOURCE
from hpckit.code.editable import Root
from hpckit.code.imports import Imports
from hpckit.code.links import MAX_LINKS, list_entries
from hpckit.code.modules import installed_version, module_files
from hpckit.code.types import Code, CodeRequest, Edit

MAX_NAMED = 3
_LOOKS_AROUND = re.compile(rb"__file__|importlib|__import__|pkgutil|config_path|\$\{?0|BASH_SOURCE|\$ORIGIN")


def gather_code(request: CodeRequest) -> Code:
    """What is under `code`, what the command runs or the call imports, and the project modules that these import."""
    found = Collection(request)
    imports = Imports(found)
    scripts = Scripts(found, imports)
    found.add_listed()
    for command in request.earlier_commands:
        scripts.note_writes(command)
    edits = scripts.follow_command(request.command)
    for module in request.modules:
        imports.add_module(module, [Root(request.directory)])
    for template in request.args:
        values = [value for value in request.samples(template) if "\0" not in value]
        found.read += [found.normal(request.directory / value) for value in values]
    _note_untracked_reads(found)
    if not found.names:
        return Code(versions=_versions(request), unseen=tuple(found.unseen))

    folders = found.folders()
    roots = _import_roots(found, imports, folders)
    rewritten = _rewritten(found, scripts)
    if _must_run_in_place(found, imports, folders, edits):
        edits = [edit for edit in edits if edit.listed]
        roots = [root for root in roots if root == "" and (request.modules or request.paths)]
        rewritten = {name: text for name, text in rewritten.items() if request.directory / name not in found.listed}
    return Code(
        files={found.names[file]: content for file, content in found.contents.items()},
        executable=frozenset(found.names[file] for file in found.contents if file.stat().st_mode & 0o100),
        versions=_versions(request),
        listed=frozenset(found.names[file] for file in found.listed),
        import_roots=tuple(roots),
        unseen=tuple(found.unseen),
        stamps={found.names[file]: stamp for file, stamp in found.stamps.items()},
        rewritten=rewritten,
        edits=tuple(edits),
        folders=folders,
        private=request.private,
        owner_only=frozenset(found.names[file] for file in found.contents if not file.stat().st_mode & 0o044),
        guarded=frozenset(root for root in roots if folders[root] not in imports.script_folders),
    )


def _versions(request: CodeRequest) -> dict[str, str]:
    beside = Root(request.directory)
    packages = {module.partition(".")[0] for module in request.modules if not module_files(beside, module)}
    versions = {package: installed_version(package) for package in sorted(packages)}
    return {package: version for package, version in versions.items() if version}


def _import_roots(found: Collection, imports: Imports, folders: dict[str, Path]) -> list[str]:
    """In the order in which Python searches the live folders."""
    entries: list[Path | None] = []
    if found.request.modules or found.request.paths:
        entries.append(found.directory)
    entries += [root.path_entry for root in imports.python_path]
    entries += [root.path_entry for root in imports.used if root.folder not in imports.script_folders]
    # What is under `code` may be imported in ways that cannot be followed.
    if any(file.suffix == ".py" for file in found.listed):
        for root in imports.editable:
            if any(file.is_relative_to(root.folder) for file in found.listed):
                entries.append(root.path_entry)
    entries += [root.path_entry for root in imports.used if root in imports.editable]
    names = {live: name for name, live in folders.items()}
    return list(dict.fromkeys(names[entry] for entry in entries if entry in names))


def _rewritten(found: Collection, scripts: Scripts) -> dict[str, str]:
    rewritten = {found.name_of(folder / RUNNER): RUNNER_SOURCE for folder in scripts.runner_folders}
    for file, text in scripts.rewritten.items():
        if os.fsencode(text) != found.contents[file]:
            rewritten[found.names[file]] = text
    return rewritten


def _must_run_in_place(found: Collection, imports: Imports, folders: dict[str, Path], edits: list[Edit]) -> bool:
    """Whether some file would not work from the copy. If so, that is noted."""
    live_folders = set(folders.values())
    crowded = sorted(folder for folder in live_folders if list_entries(folder) is None)
    for file, content in found.contents.items():
        # The user has asked for these to run from the copy.
        if found.request.modules and imports.root_of.get(file) == Root(found.directory):
            continue
        if found.is_listed_beside(file) and any(edit.listed and found.names[file] in edit.text for edit in edits):
            continue
        reason = found.immovable.get(file) or _missing_from_copy(found, file, live_folders)
        if not reason and any(map(file.is_relative_to, crowded)) and _LOOKS_AROUND.search(content):
            reason = f"looks for files in a folder of over {MAX_LINKS} entries"
        if reason:
            found.note(
                f"{found.shown(file)} {reason}, so the task runs the project's code and not the copy; "
                "do not edit it until the run ends"
            )
            return True
    return False


def _missing_from_copy(found: Collection, file: Path, live_folders: set[Path]) -> str | None:
    tree = found.tree_of(file)
    for path in found.reached.get(file, ()):
        if tree is None or not path.is_relative_to(tree):
            return f"uses {found.shown(path)}, which lies outside the copy"
        # A new entry of a copied folder would be made in the copy, or be missed there. Linked folders are live.
        entry = next((entry for entry in (path, *path.parents) if entry.parent in live_folders), None)
        if entry and path != tree and not os.path.lexists(entry):
            return f"uses {found.shown(entry)}, which does not exist yet"
    return None


def _note_untracked_reads(found: Collection) -> None:
    names = []
    for file in dict.fromkeys(found.read):
        if not os.path.isfile(file) or found.is_tracked(file) or not found.is_in_project(file):
            continue
        if ".hpckit" not in file.parts and not is_installed_software(file, found.directory):
            names.append(found.shown(file))
    if not names:
        return
    shown = ", ".join(names[:MAX_NAMED])
    if len(names) > MAX_NAMED:
        shown += " and others"
    found.note(f"a change to {shown} reruns nothing; name what the step reads under `inputs`")
