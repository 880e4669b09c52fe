"""A JSON Schema of the workflow file, for editors. Its keys and their types come from the model's own classes."""

from __future__ import annotations

import types
import typing
from collections.abc import Mapping, Sequence
from typing import Any

from hpckit.model.params import PARAM_TYPES
from hpckit.model.resources import PLACEMENTS, Resources
from hpckit.model.workflow import DEVICE_ORDERS, LAUNCHES, Checkpointing, Step

Schema = dict[str, Any]

_PLACEHOLDER = {"type": "string", "pattern": r"\{\{"}
# Where the model wants text, it takes a number or a boolean as it was typed.
_TYPES: dict[Any, list[str]] = {
    str: ["string", "number", "boolean"],
    int: ["integer"],
    float: ["number"],
    bool: ["boolean"],
}
_CHOICES = {"launch": LAUNCHES, "placement": PLACEMENTS, "devices": DEVICE_ORDERS}


def workflow_schema() -> Schema:
    step: Schema = _of_class(Step) | {"oneOf": [{"required": [kind]} for kind in ("run", "call", "stage")]}
    saving = _of_class(Checkpointing)
    saving["properties"]["lead"] = _of_type(str)
    step["properties"] |= {"resources": _of_class(Resources), "checkpoint": {"anyOf": [_of_type(str), saving]}}
    text = _of_type(str)
    saving["properties"]["keep"] = text
    declared = _object({"type": {"enum": list(PARAM_TYPES)}, "default": {}, "env": text, "file": text})
    top = {
        "name": _of_type(str),
        "params": {"type": ["object", "null"], "additionalProperties": {"if": {"type": "object"}, "then": declared}},
        "steps": {"type": "object", "minProperties": 1, "additionalProperties": step},
        "code": _of_type(Sequence[str] | str),
        "reuse": _of_type(bool),
    }
    return {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": "hpckit workflow",
        **_object(top),
        "patternProperties": {"^x-": {}},
        "required": ["steps"],
    }


def _object(properties: Schema) -> Schema:
    return {"type": "object", "properties": properties, "additionalProperties": False}


def _of_class(model: type) -> Schema:
    hints = typing.get_type_hints(model)
    choices = {key: {"anyOf": [{"enum": list(_CHOICES[key])}, _PLACEHOLDER]} for key in hints if key in _CHOICES}
    return _object({key: _of_type(hint) for key, hint in hints.items()} | choices)


def _of_type(hint: Any) -> Schema:
    options = typing.get_args(hint) if typing.get_origin(hint) in (types.UnionType, typing.Union) else (hint,)
    containers: dict[Any, list[str]] = {Mapping: ["object"], Sequence: ["array"]}
    names = (name for option in options for name in containers.get(typing.get_origin(option)) or _TYPES.get(option, []))
    return {"type": [*dict.fromkeys(names), "null"]}
