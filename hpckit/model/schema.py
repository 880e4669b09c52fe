"""A JSON Schema of the workflow file, for editors. Its keys and their types come from the model's own classes."""

from __future__ import annotations

import types
import typing
from collections.abc import Mapping, Sequence
from itertools import combinations
from typing import Any

from hpckit.model.checkpointing import Checkpointing
from hpckit.model.defaults import KINDS, USE_KEYS
from hpckit.model.params import PARAM_TYPES
from hpckit.model.resources import PLACEMENTS, Resources
from hpckit.model.services import SERVICE_KEYS
from hpckit.model.workflow import DEVICE_ORDERS, LAUNCHES, STEP_FIELDS, WORKDIRS, Step

Schema = dict[str, Any]

_PLACEHOLDER = {"type": "string", "pattern": r"\{\{"}
_NULL = {"type": "null"}
# Where the model wants text, it takes a number or a boolean as it was typed.
_TYPES: dict[Any, list[str]] = {
    str: ["string", "number", "boolean"],
    int: ["integer"],
    float: ["number"],
    bool: ["boolean"],
}
_CHOICES = {"launch": LAUNCHES, "placement": PLACEMENTS, "devices": DEVICE_ORDERS, "workdir": WORKDIRS}
_DESCRIPTIONS = {
    "run": "A bash command.",
    "call": "A function, as module:function. What it returns is the task's value.",
    "stage": "A path or URL to copy into a verified store.",
    "use": "Another workflow file, in place of run. Its steps are NAME.STEP.",
    "with": "Values for the params of the workflow under use.",
    "args": "A call's arguments, or a stage's options.",
    "sweep": "Names with their values, a CSV file, or a placeholder. With each, the product.",
    "each": "One task for each task of that step.",
    "by": "With each: one task for each group of tasks that share these swept names.",
    "after": "Steps to wait for, besides those that are referred to.",
    "when": "The task is skipped unless this is true.",
    "tolerate": "Go on with the parents that succeeded: true, or how many may fail, as a count or 10%.",
    "repeat": "Run again until a field of the value is true, or this many times.",
    "inputs": "Outside files, folders or globs that count in the recipe.",
    "outputs": "Names for paths in the task's own directory.",
    "temporary": "Outputs that are deleted once their readers are done.",
    "publish": "For an output, a path in the project at which it appears.",
    "scratch": "Inputs and outputs to keep on the node's own disk.",
    "workdir": "Where a task starts: the workflow's folder, or its own.",
    "launch": "How the task's processes are started.",
    "devices": "The order in which each process sees the node's GPUs.",
    "resources": "What each task asks Slurm for.",
    "retries": "Further attempts after a failure.",
    "pack": "auto, false, or the number of tasks for each job.",
    "checkpoint": "Warn the task before its time limit, and go on in another job.",
    "stall": "The longest time without output, metrics or a new checkpoint. Then the rank that hangs is named.",
    "restarts": "How often the ranks are started again inside one job, after a crash or a stall.",
    "conda": "An existing conda environment, by name or path.",
    "services": "Programs that are started before the task and stopped after it.",
    "max_tasks": "The most tasks that a sweep known only at run time may have.",
    "max_running": "The most tasks that run at once.",
    "max_failures": "Stop the sweep after so many failures.",
    "group": "Steps of one group share a job, and wait in the queue once.",
    "env": "Environment variables.",
    "modules": "Modules to load.",
    "container": "An Apptainer image.",
    "python": "Another interpreter.",
    "code": "Files and folders that count as code, besides those that hpckit finds.",
    "version": "Any text. Editing it runs the step again.",
    "reuse": "Take identical results from your other runs.",
    "warm": "Keep the Python process between tasks, so that a cached model loads once for each GPU.",
    "keep": "How many replaced results each task keeps.",
}


def workflow_schema() -> Schema:
    keys = _step_keys()
    text = _of_type(str)
    declared = _object({"type": {"enum": list(PARAM_TYPES)}, "default": {}, "env": text, "file": text})
    top = {
        "name": _of_type(str),
        "params": {"type": ["object", "null"], "additionalProperties": {"if": {"type": "object"}, "then": declared}},
        "defaults": {
            "description": "Step keys for the steps that lack them. Mappings merge key by key.",
            "anyOf": [{"$ref": "#/definitions/keys"}, _NULL],
        },
        "steps": {"type": "object", "minProperties": 1, "additionalProperties": _step()},
        "code": _of_type(Sequence[str] | str),
        "reuse": _of_type(bool),
    }
    return {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": "hpckit workflow",
        **_object(top),
        "patternProperties": {"^x-": {}},
        "required": ["steps"],
        "definitions": {"keys": _object(keys)},
        # A step may leave out what it does only if the defaults say it.
        "if": {"required": ["defaults"], "properties": {"defaults": {"type": "object", "anyOf": _kinds()}}},
        "else": {"properties": {"steps": {"additionalProperties": {"anyOf": _kinds()}}}},
    }


def _kinds() -> list[Schema]:
    return [{"required": [kind]} for kind in KINDS]


def _step() -> Schema:
    pairs = [{"required": list(pair)} for pair in combinations(KINDS, 2)]
    return {
        "allOf": [{"$ref": "#/definitions/keys"}],
        "not": {"anyOf": pairs},
        "if": {"required": ["use"]},
        "then": {"propertyNames": {"enum": list(USE_KEYS)}},
    }


def _step_keys() -> Schema:
    of_fields = _of_class(Step)["properties"]
    keys = {key: of_fields[name] for key, name in STEP_FIELDS.items()}
    text = _of_type(str)
    saving = _of_class(Checkpointing)
    saving["properties"] |= {"lead": text, "keep": text}
    rounds = _object(
        {
            "until": {"type": "string", "description": "The field of the value that ends the rounds when it is true."},
            "max": _count(1) | {"description": "The most rounds."},
        }
    )
    service = _object(dict.fromkeys(SERVICE_KEYS, text)) | {"required": ["run"]}
    percentage = {"type": "string", "pattern": r"^\d+(\.\d+)? ?%$"}
    keys |= {
        "resources": _of_class(Resources) | {"type": ["object", "null"]},
        "checkpoint": {"anyOf": [text, saving]},
        "use": {"type": "string"},
        "sweep": _sweep(),
        "inputs": _inputs(),
        "when": {"anyOf": [{"type": "boolean"}, _PLACEHOLDER, _NULL]},
        "tolerate": {"anyOf": [{"type": "boolean"}, _count(0), percentage]},
        "repeat": {"anyOf": [_count(1), rounds]},
        "max_tasks": _count(1),
        "max_running": _count(1),
        "max_failures": _count(0),
        "group": {"anyOf": [{"type": "string"}, {"const": False}, _NULL]},
        "restarts": _count(0),
        "stall": text,
        "services": {"type": ["object", "null"], "additionalProperties": {"anyOf": [text, service]}},
        "publish": {"type": ["object", "null"], "additionalProperties": text},
    }
    for key, description in _DESCRIPTIONS.items():
        keys[key] = keys[key] | {"description": description}
    return keys


def _count(least: int) -> Schema:
    return {"anyOf": [{"type": "integer", "minimum": least}, _PLACEHOLDER, _NULL]}


def _sweep() -> Schema:
    bounds = {"type": "array", "minItems": 1, "maxItems": 3, "items": _count(0)}
    numbers = {"description": "N, [start, stop] or [start, stop, step].", "anyOf": [_count(0), bounds]}
    pattern = {"description": "A pattern. Each file that matches is a value.", "type": "string"}
    generated = _object({"range": numbers, "glob": pattern}) | {"minProperties": 1, "maxProperties": 1}
    axis = {"anyOf": [{"type": "array"}, generated, _PLACEHOLDER]}
    return {"type": ["object", "string", "null"], "minProperties": 1, "additionalProperties": axis}


def _inputs() -> Schema:
    file = {"description": "A file to copy with its placeholders filled in.", "type": "string"}
    template = _object({"template": file}) | {"required": ["template"]}
    paths = _of_type(Sequence[str] | str)
    return {"anyOf": [paths, {"type": "object", "additionalProperties": {"anyOf": [paths, template]}}]}


def _object(properties: Schema) -> Schema:
    return {"type": "object", "properties": properties, "additionalProperties": False}


def _of_class(model: type) -> Schema:
    hints = typing.get_type_hints(model)
    choices = {key: {"anyOf": [{"enum": list(_CHOICES[key])}, _PLACEHOLDER, _NULL]} for key in hints if key in _CHOICES}
    return _object({key: _of_type(hint) for key, hint in hints.items()} | choices)


def _of_type(hint: Any) -> Schema:
    options = typing.get_args(hint) if typing.get_origin(hint) in (types.UnionType, typing.Union) else (hint,)
    containers: dict[Any, list[str]] = {Mapping: ["object"], Sequence: ["array"]}
    names = (name for option in options for name in containers.get(typing.get_origin(option)) or _TYPES.get(option, []))
    return {"type": [*dict.fromkeys(names), "null"]}
