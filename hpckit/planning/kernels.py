"""Warns where a step would give a function a GPU that its kernels cannot use.

A module says so of its functions with `HPCKIT_NVIDIA_ONLY = ["name"]`, which is read from its source.
"""

from __future__ import annotations

import ast
import re
from pathlib import Path

from hpckit.code import module_source
from hpckit.model.errors import InputError
from hpckit.model.template import as_text, fill
from hpckit.planning.scope import Scope
from hpckit.planning.sizing import Fit

_DECLARATION = "HPCKIT_NVIDIA_ONLY"
#: Names of AMD's GPUs. A feature `amd` is no sign of one: it mostly stands for the CPU.
_AMD = re.compile(r"(?<![a-z0-9])(mi\d{2,3}[ax]?|gfx[0-9a-f]+|instinct|radeon|rocm|amd_?gpu)(?![a-z0-9])")


def device_note(fit: Fit, scope: Scope) -> str | None:
    step = scope.step
    if not fit.offer or step.kind != "call":
        return None
    model = fit.offer.model.lower()
    features = (word.lower() for hardware in fit.hardware for word in hardware.features)
    is_amd = "amd" in model or any(map(_AMD.search, (model, *features)))
    if not is_amd:
        return None
    module, _, function = as_text(fill(step.action, scope)).partition(":")
    if not _is_nvidia_only(scope.home, module, function):
        return None
    if fill(step.args.get("device"), scope) == "cpu":
        return None
    return f"{step.name} gets AMD GPUs, and its kernels run on NVIDIA's or on CPUs: it needs `device: cpu`"


def _is_nvidia_only(directory: Path, module: str, function: str) -> bool:
    """Whether the module declares it, or one from which it imports the function does."""
    seen = set()
    while (module, function) not in seen:
        seen.add((module, function))
        try:
            source = module_source(directory, module)
        except (ModuleNotFoundError, InputError):  # it may be meant for the step's own Python
            return False
        if source is None:
            return False
        if function in _declared(source):
            return True
        origin = _imported_from(source, function)
        if origin is None:
            return False
        module, function = origin
    return False


def _declared(source: ast.Module) -> list[object]:
    for statement in source.body:
        match statement:
            case (
                ast.Assign(targets=[ast.Name(name)], value=ast.List(items) | ast.Tuple(items))
                | ast.AnnAssign(target=ast.Name(name), value=ast.List(items) | ast.Tuple(items))
            ) if name == _DECLARATION:
                return [item.value for item in items if isinstance(item, ast.Constant)]
    return []


def _imported_from(source: ast.Module, name: str) -> tuple[str, str] | None:
    """The module and the name there, if an absolute `from ... import` binds `name`."""
    for statement in source.body:
        if isinstance(statement, ast.ImportFrom) and statement.module and not statement.level:
            for alias in statement.names:
                if (alias.asname or alias.name) == name:
                    return statement.module, alias.name
    return None
