"""Works out the paths that Python source builds from its own `__file__`."""

from __future__ import annotations

import ast
import os
from dataclasses import dataclass, field
from pathlib import Path

from hpckit.code.modules import called_name, literal_text

#: Stands for the part of a name that is computed.
COMPUTED = "*"
_SAME_PATH = ("Path", "PurePath", "str", "fspath", "abspath", "realpath", "normpath", "resolve", "absolute", "as_posix")


@dataclass
class Nearby:
    #: Every path that it builds.
    paths: list[Path] = field(default_factory=list)
    #: Those that it adds to sys.path.
    import_folders: list[Path] = field(default_factory=list)
    #: Hydra's config folder, with the name of the main config.
    hydra_configs: list[tuple[Path, str]] = field(default_factory=list)


def find_nearby(tree: ast.Module, file: Path) -> Nearby:
    nearby = Nearby()
    names = {"__file__": str(file)}
    nodes = list(ast.walk(tree))
    for node in nodes:
        if isinstance(node, ast.Assign):
            _bind(node.targets[0], node.value, names)
        elif isinstance(node, ast.AnnAssign) and node.value:
            _bind(node.target, node.value, names)
    for node in nodes:
        path = _evaluate(node, names)
        if path:
            nearby.paths.append(Path(os.path.normpath(path)))
        if isinstance(node, ast.Call):
            _note_call(node, file, names, nearby)
    return nearby


def _bind(target: ast.expr, value: ast.expr, names: dict[str, str]) -> None:
    path = _evaluate(value, names)
    if path and isinstance(target, ast.Name):
        names.setdefault(target.id, path)


def _note_call(call: ast.Call, file: Path, names: dict[str, str], nearby: Nearby) -> None:
    if called_name(call) in ("insert", "append") and call.args and ast.unparse(call.func).startswith("sys.path."):
        path = _evaluate(call.args[-1], names)
        if path:
            nearby.import_folders.append(Path(os.path.normpath(path)))
    keywords = {keyword.arg: literal_text(keyword.value) for keyword in call.keywords}
    config_path = keywords.get("config_path")
    if called_name(call) in ("main", "initialize") and config_path is not None:
        folder = Path(os.path.normpath(file.parent / config_path))
        nearby.paths.append(folder)
        nearby.hydra_configs.append((folder, keywords.get("config_name") or "config"))


def _evaluate(node: ast.AST, names: dict[str, str]) -> str | None:
    """The path that an expression gives, if it derives from `__file__`."""
    match node:
        case ast.Name(id=name):
            return names.get(name)
        case ast.Attribute(value=inner, attr="parent"):
            return _join(inner, [".."], names)
        case ast.Subscript(value=ast.Attribute(value=inner, attr="parents"), slice=ast.Constant(value=int(level))):
            return _join(inner, [".."] * min(level + 1, 100), names)
        case ast.BinOp(left=left, op=ast.Div(), right=right):
            return _join(left, [_text(right)], names)
        case ast.BinOp(left=left, op=ast.Add(), right=right):
            return _append(left, _text(right), names)
        case ast.JoinedStr(values=[ast.FormattedValue(value=first), *rest]):
            text = _text(ast.JoinedStr(rest))
            if text and text.startswith("/"):
                return _append(first, text, names)
        case ast.Call():
            return _evaluate_call(node, names)
    return None


def _evaluate_call(call: ast.Call, names: dict[str, str]) -> str | None:
    name = called_name(call)
    arguments = list(call.args)
    is_method = name in ("resolve", "absolute", "as_posix", "joinpath", "with_name", "with_suffix")
    if is_method and isinstance(call.func, ast.Attribute):
        arguments.insert(0, call.func.value)
    if not arguments:
        return None
    first, rest = arguments[0], [_text(argument) for argument in arguments[1:]]
    if name in (*_SAME_PATH, "join", "joinpath"):
        return _join(first, rest, names)
    if name in ("dirname", "with_name"):
        return _join(first, ["..", *rest], names)
    if name == "with_suffix" and rest and rest[0]:
        path = _evaluate(first, names)
        return path and os.path.splitext(path)[0] + rest[0]
    return None


def _join(base: ast.AST, parts: list[str | None], names: dict[str, str]) -> str | None:
    path = _evaluate(base, names)
    if path is None or None in parts:
        return None
    return os.path.normpath(os.path.join(path, *filter(None, parts)))


def _append(base: ast.AST, text: str | None, names: dict[str, str]) -> str | None:
    if text is None:
        return None
    path = _evaluate(base, names)
    return path and path + text


def _text(node: ast.AST) -> str | None:
    if isinstance(node, ast.JoinedStr):
        return "".join(literal_text(part) or COMPUTED for part in node.values)
    if isinstance(node, ast.Attribute) and node.attr == "pardir":
        return ".."
    return literal_text(node)
