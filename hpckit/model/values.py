"""Carries Python's values to a job and back as JSON, and refuses those that would arrive as something else."""

from __future__ import annotations

import json
import math
import os
import sys
from collections.abc import Mapping
from typing import Any

from hpckit.model.errors import InputError
from hpckit.model.numbers import ArrayList, JsonKey, Spelled, unspelled, unspelled_number
from hpckit.model.where import Where

MAX_DEPTH = 50
#: Items of a `range`, which takes no memory until it is made a list.
MAX_RANGE = 10_000_000
#: The kinds of dtype whose items JSON can hold: booleans, integers, floats, text and Python's objects.
_PLAIN_KINDS = "biufUO"


def plain_json(value: Any, where: Where) -> Any:
    """An argument, made of JSON's types alone. `as_argument` gives it back."""
    if len(where.keys) > MAX_DEPTH:
        top = Where(where.file, where.keys[:4], where.lines)
        raise top.error(f"nested deeper than the limit of {MAX_DEPTH} levels", "Flatten the value.")
    if value is None or isinstance(value, Spelled | ArrayList) or type(value) in (str, int, float, bool):
        return value
    if isinstance(value, str | int | float):
        return json.loads(json.dumps(value))  # a subclass, such as an enum
    if isinstance(value, os.PathLike):
        return str(value)
    if isinstance(value, range):
        if value[MAX_RANGE:]:
            raise where.error(f"this range is longer than the limit of {MAX_RANGE:,}", "Give its ends instead.")
        return list(value)
    if isinstance(value, list | tuple):
        return [plain_json(item, where / index) for index, item in enumerate(value)]
    if isinstance(value, Mapping):
        return {key: plain_json(item, where / key) for key, item in _with_text_keys(value, where).items()}
    if hasattr(value, "tolist"):
        return _array(value, where)
    raise where.expected("values that JSON can hold", value)


def plain_sweep(sweep: Any, where: Where) -> Any:
    """As `plain_json`. Only its items reach a task, so an axis may be anything with a `tolist`, such as a Series."""
    if not isinstance(sweep, Mapping):
        return plain_json(sweep, where)
    axes = dict(sweep)
    for name, axis in sweep.items():
        if hasattr(axis, "tolist") and type(axis).__module__ != "numpy":
            axes[name] = axis.tolist()
    return plain_json(axes, where)


def as_argument(value: Any) -> Any:
    """What a function gets: plain numbers, and the arrays and keys that were given."""
    if isinstance(value, Spelled):
        return unspelled_number(value)
    if isinstance(value, ArrayList):
        return _numpy_array(value)
    if isinstance(value, Mapping):
        return {_original_key(key): as_argument(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [as_argument(item) for item in value]
    return value


def plain_result(value: Any, where: Where) -> Any:
    """What a function returned, as JSON with NaN and infinity. An array becomes a list, and a key text."""
    if type(value) in (float, bool, str):
        return value
    try:
        return json.loads(json.dumps(value, default=_result_item))
    except (TypeError, ValueError, RecursionError):
        # The slow way converts NumPy's keys, and finds the place of what is wrong.
        return _walk_result(value, where)


def strict_json(value: Any) -> Any:
    """With None for NaN and infinity, which other readers of JSON refuse."""
    if isinstance(value, float) and not math.isfinite(value):
        return None
    if isinstance(value, Mapping):
        return {key: strict_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [strict_json(item) for item in value]
    return value


def value_row(known: Mapping[str, Any], value: Any) -> dict[str, Any]:
    """A task's row in a table of results. `known` has its step, index, state and swept names.

    A mapping gives a column for each key. One that is taken by another value is named `value.KEY`, and whenever one
    is taken, `value` has the whole mapping too.
    """
    row: dict[str, Any] = unspelled(known)
    if not isinstance(value, dict):
        if "value" in row:
            row["sweep.value"] = row["value"]
        return row | {"value": value}
    for key, item in value.items():
        if key not in known:
            row[key] = item
        elif item != known[key]:
            row[f"value.{key}"] = item
    if not known.keys().isdisjoint(value):
        row.setdefault("value", value)
    return row


def _is_numpy(value: Any) -> bool:
    """A subclass, such as a masked array or a quantity with units, is more than its items."""
    numpy = sys.modules.get("numpy")
    return numpy is not None and (type(value) in (numpy.ndarray, numpy.memmap) or isinstance(value, numpy.generic))


def _array(value: Any, where: Where) -> Any:
    remedy = "Give .tolist() if a list will do. Otherwise save it in a file, and give its path."
    if not _is_numpy(value):
        raise where.error(f"a {type(value).__name__} cannot be passed to a job as it is", remedy)
    if value.dtype.kind not in _PLAIN_KINDS or value.dtype.char == "g":
        raise where.error(f"NumPy's {value.dtype} cannot be passed to a job as it is", remedy)
    if value.ndim == 0:
        return plain_json(value.item(), where)
    if value.ndim > 1:
        items = [_array(row, where / index) for index, row in enumerate(value)]
    elif value.dtype.kind == "O":
        items = plain_json(value.tolist(), where)
    else:
        items = value.tolist()
    return ArrayList(items, " ".join(map(str, (value.dtype.str, *value.shape))))


def _numpy_array(items: ArrayList) -> Any:
    try:
        import numpy
    except ImportError:
        cause = "an argument is a NumPy array, and the step's Python has no NumPy"
        raise InputError(cause, "Install it there, or give a list.") from None
    dtype, *sizes = items.layout.split()
    array = numpy.empty(tuple(map(int, sizes)), dtype)
    if array.dtype.kind == "O":
        for index, item in enumerate(items):
            array[index] = as_argument(item)
    elif array.size:
        array[...] = items
    return array


def _with_text_keys(mapping: Mapping[Any, Any], where: Where) -> dict[str, Any]:
    converted: dict[str, Any] = {}
    for key, item in mapping.items():
        text = _text_key(key, where)
        if text in converted:
            raise where.error(f"the key {text} is given both as text and not", "Keep one of them.")
        converted[text] = item
    return converted


def _text_key(key: Any, where: Where) -> str:
    if _is_numpy(key):
        key = key.item()
    if isinstance(key, JsonKey):
        return key
    if isinstance(key, str):
        return str.__str__(key)  # an enum's value, and not its name
    if key is None or isinstance(key, int | float):
        return JsonKey(json.dumps(key))
    raise where.expected("text or a number for a key", key)


def _original_key(key: str) -> Any:
    if isinstance(key, JsonKey):
        return json.loads(key)
    return key


def _result_item(item: Any) -> Any:
    if isinstance(item, os.PathLike):
        return str(item)
    if hasattr(item, "tolist"):
        return item.tolist()
    raise TypeError


def _walk_result(value: Any, where: Where) -> Any:
    if len(where.keys) > MAX_DEPTH:
        raise Where(keys=where.keys[:1]).error(f"it is nested deeper than {MAX_DEPTH} levels", "Flatten it.")
    if isinstance(value, os.PathLike) or hasattr(value, "tolist"):
        value = _result_item(value)
    if isinstance(value, Mapping):
        return {str(key): _walk_result(item, where / key) for key, item in _with_text_keys(value, where).items()}
    if isinstance(value, list | tuple):
        return [_walk_result(item, where / index) for index, item in enumerate(value)]
    if value is None or isinstance(value, str | int | float):
        return value
    raise where.error(f"it is a {type(value).__name__}", "Write it to an output, and return JSON or nothing.")
