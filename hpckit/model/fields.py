"""The fields and indices of a placeholder, as in `{{ cfg.lr }}`, `{{ best[0] }}` and `{{ system.stem }}`."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from pathlib import PurePath
from typing import Any

from hpckit.model.errors import InputError, suggest

PATH_FIELDS = ("name", "stem", "suffix", "parent")


class Unknown(str):
    """Stands for a value that an earlier step has yet to give. It has every field."""


UNKNOWN = Unknown("0")


def pick(value: Any, fields: Sequence[str], name: str) -> Any:
    """`name` is the whole placeholder, for an error. A field of a list is that field of each of its items."""
    if not fields or isinstance(value, Unknown):
        return value
    field, rest = fields[0], fields[1:]
    if isinstance(value, Mapping):
        if field not in value:
            remedy = suggest(field, value) if value else "The value is an empty mapping."
            raise InputError(f"{{{{ {name} }}}} has no field '{field}'", remedy)
        return pick(value[field], rest, name)
    if isinstance(value, list | tuple) and re.fullmatch(r"-?\d+", field):
        if not -len(value) <= int(field) < len(value):
            raise InputError(f"{{{{ {name} }}}} has no item {field}", f"The list has {len(value):,}, counted from 0.")
        return pick(value[int(field)], rest, name)
    if isinstance(value, list | tuple):
        return [pick(item, fields, name) for item in value]
    if isinstance(value, str) and field in PATH_FIELDS:
        return pick(str(getattr(PurePath(value), field)), rest, name)
    remedy = f"Only a mapping or a list has fields, and a path has {', '.join(PATH_FIELDS)}."
    shown = "null" if value is None else repr(value)[:60]
    raise InputError(f"{{{{ {name} }}}} asks for '{field}' of {shown}", remedy)
