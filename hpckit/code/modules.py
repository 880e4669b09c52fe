"""Finds Python modules, and what they import, without importing anything."""

from __future__ import annotations

import ast
import os
import re
import sys
import warnings
from collections.abc import Iterator
from importlib.machinery import EXTENSION_SUFFIXES, ModuleSpec, PathFinder
from importlib.util import find_spec
from pathlib import Path

from hpckit.code.editable import Root
from hpckit.model.errors import InputError

_IMPORT_FUNCTIONS = ("import_module", "__import__")
_IMPORT_LINE = re.compile(r"^[ \t]*(from +[\w.]+ +import +(\([^)]*\)|[^\n#;]+)|import +[^\n#;]+)", re.MULTILINE)


def module_source(directory: Path, module: str) -> ast.Module | None:
    """The parsed module; None if it is not Python source. Raises ModuleNotFoundError."""
    top, *rest = module.split(".")
    spec = PathFinder.find_spec(top, [str(directory)])
    if not module_files(Root(directory), module):
        spec = installed_spec(top) or spec
    if spec is None:
        raise ModuleNotFoundError(module)
    origin, folders = spec.origin, list(spec.submodule_search_locations or ())
    for part in rest:
        if not folders:
            return None  # a plain module may still offer one below it, as os does os.path
        files = [f for folder in folders for f in (Path(folder, part, "__init__.py"), Path(folder, f"{part}.py"))]
        origin = next((str(file) for file in files if file.is_file()), None)
        if origin is None and not any(Path(f, part).is_dir() or any(Path(f).glob(f"{part}.*")) for f in folders):
            raise ModuleNotFoundError(module)
        folders = [os.path.join(folder, part) for folder in folders if Path(folder, part).is_dir()]
    if not origin or not origin.endswith(".py"):
        return None
    try:
        return ast.parse(Path(origin).read_bytes(), origin)
    except SyntaxError as error:
        raise InputError(f"not valid Python: {error.msg}", "Mend that line.", f"{origin}:{error.lineno}") from None


def installed_spec(name: str) -> ModuleSpec | None:
    try:
        return find_spec(name)
    except (ValueError, ImportError):
        return None


def is_installed_elsewhere(name: str, folder: Path) -> bool:
    """Whether a module of this name in `folder` would hide another, if that folder came first on the import path."""
    if name == "hpckit" or name in sys.stdlib_module_names:
        return True
    others = [entry for entry in sys.path if entry.endswith("-packages") and Path(entry) != folder]
    spec = PathFinder.find_spec(name, others)
    return spec is not None and spec.origin is not None


def module_files(root: Root, module: str) -> dict[Path, str]:
    """The files under `root` that importing `module` would run, each with the package that it belongs to."""
    parts = module.split(".")
    found: dict[Path, str] = {}
    if parts[0] == "hpckit" or not all(parts):
        return found
    for length in range(1, len(parts) + 1):
        stem = root.stem(".".join(parts[:length]))
        if stem is None:
            continue
        if os.path.isfile(stem / "__init__.py"):
            found[stem / "__init__.py"] = ".".join(parts[:length])
            continue
        for suffix in (".py", *EXTENSION_SUFFIXES):
            if os.path.isfile(f"{stem}{suffix}"):
                found[Path(f"{stem}{suffix}")] = ".".join(parts[: length - 1])
        if not os.path.isdir(stem):
            break
    return found


def parse_leniently(source: bytes) -> ast.Module:
    """The parsed source, or else its import lines alone: it may be written for a newer Python than this one."""
    whole = _try_parse(source)
    if whole:
        return whole
    statements: list[ast.stmt] = []
    for match in _IMPORT_LINE.finditer(source.decode(errors="replace")):
        line = _try_parse(match[1].encode())
        if line:
            statements += line.body
    return ast.Module(statements, [])


def _try_parse(source: bytes) -> ast.Module | None:
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(source)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return None


def imported_modules(tree: ast.Module, package: str) -> Iterator[str]:
    """Every name that may be a module that this source imports. `package` is the one that the source belongs to."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = _absolute(node.module or "", node.level, package)
            yield from (f"{base}.{alias.name}".lstrip(".") for alias in node.names)
        elif isinstance(node, ast.Call) and called_name(node) in _IMPORT_FUNCTIONS and node.args:
            name = literal_text(node.args[0])
            if name:
                yield _absolute(name.lstrip("."), len(name) - len(name.lstrip(".")), package)


def imports_by_computed_name(tree: ast.Module) -> bool:
    calls = [node for node in ast.walk(tree) if isinstance(node, ast.Call) and node.args]
    return any(called_name(call) in _IMPORT_FUNCTIONS and literal_text(call.args[0]) is None for call in calls)


def called_name(call: ast.Call) -> str:
    if isinstance(call.func, ast.Attribute):
        return call.func.attr
    if isinstance(call.func, ast.Name):
        return call.func.id
    return ""


def literal_text(node: ast.AST | None) -> str | None:
    if isinstance(node, ast.Constant) and isinstance(node.value, str):
        return node.value
    return None


def _absolute(module: str, level: int, package: str) -> str:
    if level == 0:
        return module
    parts = package.split(".")
    return ".".join(filter(None, (*parts[: len(parts) - level + 1], module)))


def installed_version(package: str) -> str | None:
    from importlib import metadata

    if package in sys.stdlib_module_names:
        return None
    try:
        return metadata.version("hpckit-slurm" if package == "hpckit" else package)
    except metadata.PackageNotFoundError:
        return next(map(metadata.version, metadata.packages_distributions().get(package, ())), None)
