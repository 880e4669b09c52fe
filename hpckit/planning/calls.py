"""Checks a `call` against its function's source, so that a typing error does not wait a day in the queue."""

from __future__ import annotations

import ast
import re
from collections.abc import Collection

from hpckit.model.errors import suggest
from hpckit.model.where import Where


def split_call(target: str, where: Where) -> tuple[str, str]:
    if not (match := re.fullmatch(r"(\w+(?:\.\w+)*):(\w+(?:\.\w+)*)", target)):
        raise where.expected("module:function, as in analysis:main for a function in analysis.py", target)
    return match[1], match[2]


def check_call(source: ast.Module, target: str, given: Collection[str], unused: Collection[str], where: Where) -> None:
    """What cannot be known from the source, such as a decorated signature, is let through.

    `unused` are the names that the step sweeps and nothing uses, and `where` is the step.
    """
    module, function = split_call(target, where / "call")
    name = function.partition(".")[0]
    bound = _bound_names(source)
    if bound.isdisjoint({name, "*", "__getattr__"}):
        functions = [node.name for node in source.body if isinstance(node, ast.FunctionDef)]
        raise (where / "call").error(f"{module} has no function '{name}'", suggest(name, functions))
    found = [node for node in source.body if isinstance(node, ast.FunctionDef) and node.name == function]
    if len(found) != 1 or found[0].decorator_list:
        return
    signature = found[0].args
    accepted = [argument.arg for argument in (*signature.args, *signature.kwonlyargs) if argument.arg != "ctx"]
    for key in given:
        if key not in accepted and not signature.kwarg:
            raise (where / "args" / key).error(f"{target} takes no argument '{key}'", suggest(key, accepted))
    required = signature.args[: len(signature.args) - len(signature.defaults)]
    required += [arg for arg, default in zip(signature.kwonlyargs, signature.kw_defaults, strict=True) if not default]
    for argument in required:
        if argument.arg not in (*given, "ctx"):
            raise (where / "args").error(f"{target} needs the argument '{argument.arg}'", "Add it under args.")
    for name in unused:
        if name in accepted and name not in given:
            cause = f"{name} is swept, but {target} is not given it, so every task would use its default"
            raise (where / "args").error(cause, f'Add {name}: "{{{{ {name} }}}}" under args.')


def _bound_names(source: ast.Module) -> set[str]:
    names = set()
    for node in ast.walk(source):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            names.add(node.name)
        elif isinstance(node, ast.alias):
            names.add((node.asname or node.name).partition(".")[0])
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            names.add(node.id)
    return names
