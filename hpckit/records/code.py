"""Finds the code that a step runs, without importing it, and keeps a copy in the run."""

from __future__ import annotations

import ast
import hashlib
import os
import shutil
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec
from pathlib import Path

from hpckit.model.errors import InputError
from hpckit.model.textfile import missing_file
from hpckit.model.units import MIB, human_size
from hpckit.records.layout import RunDir
from hpckit.records.stamps import files_below

MAX_CODE = 256 * MIB
_SCRIPTS = (".py", ".sh", ".bash", ".R", ".r", ".jl", ".pl", ".m", ".js", ".lua", ".tcl", ".awk", ".x", ".exe")


@dataclass(frozen=True)
class Code:
    """Files by their path in the copy, and the version of each installed package that is called."""

    files: Mapping[str, bytes] = field(default_factory=dict)
    executable: frozenset[str] = frozenset()
    versions: Mapping[str, str] = field(default_factory=dict)
    #: The files that a command might run, by their paths from the workflow's directory.
    scripts: frozenset[str] = frozenset()

    @property
    def digest(self) -> str | None:
        digest = hashlib.sha256()
        for name in sorted(self.files):
            digest.update(os.fsencode(name) + b"\0%d\0" % len(self.files[name]) + self.files[name])
        return digest.hexdigest()[:16] if self.files else None


def gather_code(directory: Path, modules: Sequence[str], paths: Sequence[str]) -> Code:
    """The modules beside the workflow that `modules` reach through imports, and everything under `paths`."""
    found: dict[str, Path] = {}
    pending = list(modules)
    while pending:
        for file in _local_files(directory, pending.pop()):
            if (name := str(file.relative_to(directory))) not in found:
                found[name] = file
                pending += _imports(file, directory)
    for path in map(Path, paths):
        if not path.exists():
            raise missing_file(path)
        base = directory if path.is_relative_to(directory) else path.parent
        found |= {str(file.relative_to(base)): file for file in files_below(path)}
    if (size := sum(file.stat().st_size for file in found.values())) > MAX_CODE:
        cause = f"the code is {human_size(size)}, over the limit of {human_size(MAX_CODE)}"
        raise InputError(cause, "Name data under `inputs`, which is not copied.")
    installed = {module.partition(".")[0] for module in modules if not _local_files(directory, module)}
    executable = frozenset(name for name, file in found.items() if file.stat().st_mode & 0o100)
    beside = (name for name, file in found.items() if file == directory / name)
    return Code(
        {name: file.read_bytes() for name, file in found.items()},
        executable,
        {name: version for name in sorted(installed) if (version := _version(name))},
        frozenset(name for name in beside if name.endswith(_SCRIPTS) or (name in executable and "." not in name)),
    )


def keep_code(run: RunDir, code: Code) -> None:
    if code.digest is None or (target := run.code(code.digest)).exists():
        return
    draft = target.with_name(f".{os.urandom(8).hex()}.tmp")
    for name, content in code.files.items():
        (draft / name).parent.mkdir(parents=True, exist_ok=True)
        (draft / name).write_bytes(content)
        if name in code.executable:
            (draft / name).chmod((draft / name).stat().st_mode | 0o100)
    try:
        draft.rename(target)
    except OSError:
        shutil.rmtree(draft)
        if not target.exists():
            raise


def module_source(directory: Path, module: str) -> ast.Module | None:
    """The parsed module; None if it is not Python source. Raises ModuleNotFoundError."""
    top, *rest = module.split(".")
    beside = PathFinder.find_spec(top, [str(directory)])
    spec: ModuleSpec | None = beside if _local_files(directory, module) else _installed(top) or beside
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
        folders = [str(below) for folder in folders if (below := Path(folder, part)).is_dir()]
    return _parse(Path(origin)) if origin and origin.endswith(".py") else None


def _installed(name: str) -> ModuleSpec | None:
    try:
        return find_spec(name)
    except ValueError:
        return None


def _local_files(directory: Path, module: str) -> list[Path]:
    """The files beside the workflow that importing `module` would run."""
    parts = module.split(".")
    stems = [directory.joinpath(*parts[:length]) for length in range(1, len(parts) + 1)]
    candidates = [file for stem in stems for file in (stem / "__init__.py", stem.with_name(f"{stem.name}.py"))]
    return [file for file in candidates if file.is_file()] if parts[0] != "hpckit" else []


def _parse(file: Path) -> ast.Module:
    try:
        return ast.parse(file.read_bytes(), str(file))
    except SyntaxError as error:
        raise InputError(f"not valid Python: {error.msg}", "Mend that line.", f"{file}:{error.lineno}") from None


def _imports(file: Path, directory: Path) -> Iterator[str]:
    package = file.parent.relative_to(directory).parts
    for node in ast.walk(_parse(file)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = package[: len(package) - node.level + 1] if node.level else ()
            yield from (".".join(filter(None, (*base, node.module, alias.name))) for alias in node.names)


def _version(package: str) -> str | None:
    from importlib import metadata

    if package in sys.stdlib_module_names:
        return None
    try:
        return metadata.version("hpckit-slurm" if package == "hpckit" else package)
    except metadata.PackageNotFoundError:
        return next(map(metadata.version, metadata.packages_distributions().get(package, ())), None)
