"""A workflow's params: their types, and the conversion of what a user gives for them."""

from __future__ import annotations

import json
import math
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hpckit.model.errors import suggest
from hpckit.model.numbers import is_number, read_number, spelled, text_of, unspelled
from hpckit.model.secrets import SecretSource
from hpckit.model.values import MAX_DEPTH, plain_json
from hpckit.model.where import Where, parse_flag
from hpckit.model.yamlfile import plain_value

PARAM_TYPES = ("path", "str", "int", "float", "bool", "list", "secret")


@dataclass(frozen=True)
class Param:
    """A param of a workflow, where a bare default does not say enough.

    Args:
        type: `path`, `str`, `int`, `float`, `bool`, `list` or `secret`.
        default: its value unless it is given. With none it must be given.
        optional: whether it may stay None, as with `default: null` in a file.
        env, file: the variable or the file from which a secret is read on the node. A secret is never given.

    Example:
        params = {"model": hpckit.Param("path", "vp.nc"), "token": hpckit.Param("secret", file="~/.token")}
    """

    type: str
    default: Any = None
    optional: bool = False
    env: str | None = None
    file: str | None = None


def declare(value: object, where: Where) -> Param:
    """A param from its default, or from `{type: ..., default: ...}`."""
    if isinstance(value, Param):
        given = {key: item for key, item in vars(value).items() if key != "optional" and item is not None}
        value = {"default": None, **given} if value.optional else given
    if not isinstance(value, Mapping):
        kind = _type_of(value, where)
        return Param(kind, _convert(kind, value, where), optional=value is None)
    if value.get("type") == "secret":
        return _declare_secret(value, where)
    keys = where.mapping(value, ("type", "default"))
    default = keys.get("default")
    kind = (where / "type").choice(keys["type"], PARAM_TYPES) if "type" in keys else _type_of(default, where)
    return Param(kind, _convert(kind, default, where / "default"), optional="default" in keys and default is None)


def _declare_secret(value: Mapping[str, Any], where: Where) -> Param:
    if "default" in value:
        raise (where / "default").error("a secret has no default", "Say where it is read, with env or file.")
    keys = where.mapping(value, ("type", "env", "file"))
    sources = {key: (where / key).text(keys[key]) for key in ("env", "file") if keys.get(key)}
    if len(sources) != 1:
        raise where.error("a secret is read from one place", "Give it either env: NAME or file: PATH.")
    if not re.fullmatch(r"[A-Za-z_]\w*", sources.get("env", "_"), re.ASCII):
        raise (where / "env").error("this is not a variable's name", "Give the name alone, such as API_TOKEN.")
    return Param("secret", env=sources.get("env"), file=sources.get("file"))


def secret_sources(declared: Mapping[str, Param], home: Path) -> dict[str, SecretSource]:
    """By marker. A file is relative to `home`."""
    sources = (
        SecretSource(name, param.env, param.file and locate(param.file, home))
        for name, param in declared.items()
        if param.type == "secret"
    )
    return {source.marker: source for source in sources}


def resolve_params(declared: Mapping[str, Param], given: Mapping[str, Any], home: Path, where: Where) -> dict[str, Any]:
    """Every param's value. A default path is relative to `home`, and a given one to the current directory."""
    for name in given:
        if name not in declared:
            raise where.error(f"the workflow has no param '{name}'", suggest(name, declared))
    values = {}
    value: Any
    for name, param in declared.items():
        if param.type == "secret":
            if name in given:
                cause = "a secret is never given as a value, which others could see in the list of processes"
                raise Where(f"-p {name}").error(cause, f"Put it in {param.file or f'the variable {param.env}'}.")
            value = SecretSource(name).marker
        elif name in given:
            value = _convert(param.type, given[name], Where(f"-p {name}"), like=param.default)
        elif param.default is None and not param.optional:
            raise (where / name).error("this param has no default", f"Give it with -p {name}=VALUE.")
        else:
            value = param.default
        if param.type == "path":
            value = locate(value, Path.cwd() if name in given else home) if value else None
        values[name] = value
    return values


def is_sftp(text: str) -> bool:
    return text.startswith(("sftp://", "ssh://"))


def is_url(text: str) -> bool:
    return re.match(r"([a-z][\w+.-]*::)*[a-z][\w+.-]*://", text, re.IGNORECASE) is not None


def locate(path: str, base: Path) -> str:
    """An absolute path; a URL passes unchanged."""
    return path if is_url(path) else os.path.abspath(base / os.path.expanduser(path))


def _type_of(default: object, where: Where) -> str:
    kinds: dict[Any, str] = {bool: "bool", int: "int", float: "float", list | tuple: "list", os.PathLike: "path"}
    for kind, name in (*kinds.items(), (str | None, "str")):
        if isinstance(default, kind):
            return name
    raise where.expected("text, a number, true, false or a list", default)


def _convert(kind: str, value: Any, where: Where, like: Any = None) -> Any:
    if value is None:
        return None
    if kind in ("path", "str"):
        return where.text(value)
    if kind == "list":
        return _list(value, where, like)
    return where.parse({"int": _int, "float": _float, "bool": parse_flag}[kind], value)


def _typed(value: object) -> str:
    if is_number(value):
        return text_of(value)
    return str(value).strip()


def _int(value: object) -> float:
    """`007` keeps its spelling. `7.0` and `1e3` do not, since a command that wants a whole number would refuse them."""
    text = _typed(value)
    if re.fullmatch(r"[-+]?\d{1,30}", text):
        return spelled(int(text), text)
    plain = str(value).strip()
    if not re.fullmatch(r"[-+]?\d{1,30}\.0*", plain):
        raise ValueError("a whole number, or declare the param with `type: float`")
    return int(plain.partition(".")[0])


def _float(value: object) -> float:
    text = _typed(value)
    try:
        number = float(text)
    except ValueError:
        number = math.nan
    if not math.isfinite(number):
        raise ValueError("a number")
    if number == 0 and re.match(r"[^eE]*[1-9]", text):
        raise ValueError("a number that a float can hold")
    if "_" in text:
        return number  # only Python reads 1_000
    return spelled(number, text)


def _list(value: object, where: Where, like: Any) -> list[Any]:
    """From `a,b,c` or JSON. Items stay text if the default's are text, and must be numbers if those are."""
    if isinstance(value, str) and value.startswith("["):
        value = _json_list(value, where)
    if not isinstance(value, str):
        given = plain_json(value, where)
        if not isinstance(given, list):
            raise where.expected("a list", value)
        return given
    items = [item.strip() for item in value.split(",")] if value else []
    kinds = {type(item) for item in unspelled(like or [])}
    if str in kinds:
        return items
    if kinds == {float}:
        return [where.parse(_float, item) for item in items]
    if kinds and kinds <= {int, float}:
        return [where.parse(_whole_if_possible, item) for item in items]
    return [item if plain_value(item) is None else plain_value(item) for item in items]


def _whole_if_possible(text: str) -> float:
    try:
        return _int(text)
    except ValueError:
        number = _float(text)
    return int(number) if number.is_integer() else number


def _json_list(text: str, where: Where) -> Any:
    def number(word: str) -> float:
        found = read_number(word)
        return _float(word) if found is None else found

    try:
        return json.loads(text, parse_float=number)
    except RecursionError:
        raise where.error(f"nested deeper than the limit of {MAX_DEPTH} levels", "Flatten the value.") from None
    except ValueError:
        raise where.expected('a list, as a,b,c or ["a", "b"]', text) from None
