"""The options of a stage. The command, a workflow's step and a call from Python are all checked here.

Planning uses this on a login node, so it loads no NumPy.
"""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypedDict

from hpckit.model.profile import Profile
from hpckit.model.units import parse_size, parse_stripe_size
from hpckit.model.where import Where, parse_count, parse_line, parse_stripe_count, parsed_by

ACCESS = ("slice", "series", "block")
#: The options that say what the source holds. A repair needs them again.
SOURCE_OPTIONS = ("variables", "join", "shape", "dtype", "order", "offset")
#: Likewise. They count in a draft's identity only where they are given, since release 0.1.0 lacked them.
READER_OPTIONS = ("reader", "reader_options")

_DTYPE = re.compile(
    r"[<>=|]?([iu][1248]|f[248]|c8|c16|b1)|u?int(8|16|32|64)|float(16|32|64)|complex(64|128)|bool",
)


class LayoutOptions(TypedDict, total=False):
    """Keyword arguments as Python callers give them. A size is text such as "2G", or a number of MiB."""

    access: str | None
    chunks: Sequence[int] | None
    shards: Sequence[int] | None
    max_files: int | None
    stripe_count: int | None
    stripe_size: str | int | None


class StageOptions(LayoutOptions, total=False):
    variables: Sequence[str] | str | None
    join: str | None
    append: str | None
    shape: Sequence[int] | None
    dtype: Any
    order: str | None
    offset: int | None
    reader: str | None
    reader_options: Mapping[str, Any] | None
    memory: str | int | None
    threads: int | None


@dataclass(frozen=True)
class Options:
    """Once they are checked. docs/reference/stores.md describes each. Sizes are bytes."""

    variables: tuple[str, ...] = ()
    join: str | None = None
    shape: tuple[int, ...] = ()
    dtype: str | None = None
    order: str = "C"
    offset: int = 0
    access: str | None = None
    chunks: tuple[int, ...] = ()
    shards: tuple[int, ...] = ()
    max_files: int | None = None
    memory: int | None = None
    threads: int | None = None
    stripe_count: int | None = None
    stripe_size: int | None = None
    append: str | None = None
    reader: str | None = None
    reader_options: Mapping[str, Any] | None = None


def parse_options(given: Mapping[str, Any], where: Where, later: frozenset[str] = frozenset()) -> Options:
    """`later` names the options whose values are not known yet."""
    keys = {key: value for key, value in where.mapping(given, _READERS).items() if _is_given(value)}
    raw = [key for key in ("shape", "dtype", "order", "offset") if key in keys]
    for needed in ("shape", "dtype") if raw else ():
        if needed not in keys:
            remedy = "Give both shape and dtype for a raw file, and none of shape, dtype, order and offset otherwise."
            raise (where / raw[0]).error(f"this describes a raw file, whose {needed} is not given", remedy)
    for key in READER_OPTIONS:
        if raw and key in keys:
            raise (where / key).error("a raw file has no reader", "Give either this, or shape and dtype.")
    options = Options(**{key: _READERS[key](where / key, value) for key, value in keys.items() if key not in later})
    if options.append and options.join not in (None, options.append):
        cause = f"files that are appended along {options.append} are joined along it, not along {options.join}"
        raise (where / "join").error(cause, "Leave this out.")
    chunks, shards = options.chunks, options.shards
    if len(chunks) == len(shards) and any(shard % chunk for shard, chunk in zip(shards, chunks, strict=True)):
        cause = f"shards {shards} are not whole chunks {chunks}"
        raise (where / "shards").error(cause, "Make each length a multiple of its chunk.")
    return options


def source_options(options: Options) -> dict[str, Any]:
    """Those that say what the source holds, where they are given."""
    given = {key: getattr(options, key) for key in (*SOURCE_OPTIONS, *READER_OPTIONS)}
    return {key: value for key, value in given.items() if value != getattr(Options, key)}


def with_profile(options: Options, profile: Profile) -> Options:
    """The site's striping holds where the user asks for none."""
    count, size = options.stripe_count or profile.stripe_count, options.stripe_size or profile.stripe_size
    return replace(options, stripe_count=count, stripe_size=size)


def _is_given(value: object) -> bool:
    return value is not None and not (isinstance(value, list | tuple) and not value)


def _whole(value: object, least: int = 0) -> int:
    if not re.fullmatch(r"\d{1,18}", text := str(value).strip()) or int(text) < least:
        raise ValueError(f"a whole number, {least} or more")
    return int(text)


def _lengths(value: Any, unknown: bool = False) -> tuple[int, ...]:
    """With `unknown`, one length may be -1."""
    try:
        parts = value if isinstance(value, list | tuple) else str(value).strip("()[], ").split(",")
        lengths = tuple(-1 if unknown and str(part).strip() == "-1" else _whole(part, 1) for part in parts)
        if lengths.count(-1) > 1:
            raise ValueError
    except ValueError:
        raise ValueError(f"a length for each axis, as in 64,512,512{'; one may be -1' if unknown else ''}") from None
    return lengths


def _dimension(value: Any) -> str:
    if isinstance(value, bool):
        raise ValueError("the dimension to append along, such as time")
    return parse_line(value)


def _dtype(value: Any) -> str:
    # From Python it may be a NumPy type, or a dtype.
    text = str(getattr(value, "__name__", value)) if type(value) is type and value not in (int, float) else str(value)
    if not _DTYPE.fullmatch(text):
        raise ValueError("a type with its width, such as float32, uint16, or '>f4' for big-endian")
    return text


def _settings(value: Any) -> dict[str, Any]:
    """From a mapping, or from texts such as iline=9, whose values are JSON or else text."""
    if isinstance(value, Mapping):
        try:
            return dict(json.loads(json.dumps(dict(value))))
        except TypeError:
            raise ValueError("values that JSON can hold, since a repair needs them again") from None
    settings = {}
    for item in value if isinstance(value, list | tuple) else [value]:
        key, _, text = str(item).partition("=")
        if not key or not text:
            raise ValueError("a name and a value, as in iline=9")
        try:
            settings[key] = json.loads(text)
        except ValueError:
            settings[key] = text
    return settings


_READERS: dict[str, Callable[[Where, Any], Any]] = {
    "variables": Where.texts,
    "join": parsed_by(parse_line),
    "append": parsed_by(_dimension),
    "shape": parsed_by(lambda value: _lengths(value, unknown=True)),
    "dtype": parsed_by(_dtype),
    "order": lambda where, value: where.choice(value, ("C", "F")),
    "offset": parsed_by(_whole),
    "reader": parsed_by(parse_line),
    "reader_options": parsed_by(_settings),
    "access": lambda where, value: where.choice(value, ACCESS),
    "chunks": parsed_by(_lengths),
    "shards": parsed_by(_lengths),
    "max_files": parsed_by(parse_count),
    "memory": parsed_by(parse_size),
    "threads": parsed_by(parse_count),
    "stripe_count": parsed_by(parse_stripe_count),
    "stripe_size": parsed_by(parse_stripe_size),
}
