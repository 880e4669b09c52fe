"""The workflow model. A file and a Python program build the same one, and it checks its own shape."""

from __future__ import annotations

import os
import re
import signal
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any

from hpckit.model.params import Param, declare
from hpckit.model.resources import RESOURCE_KEYS, Resources
from hpckit.model.units import parse_time
from hpckit.model.values import plain_json, plain_sweep
from hpckit.model.where import Where, parse_count, parse_flag
from hpckit.model.yamlfile import read_yaml

RESERVED = ("steps", "inputs", "outputs", "task", "run")
LAUNCHES = ("single", "ranks", "dask")
DEVICE_ORDERS = ("rotated", "fixed")
WORKDIRS = ("workflow", "task")
STAGED_OUTPUT = {"store": "store.zarr"}

_NAME = re.compile(r"[^\W\d][\w-]{0,63}")


@dataclass(frozen=True, kw_only=True)
class Step:
    """One step. It has exactly one of `run`, `call` and `stage`; docs/workflows.md describes every key."""

    run: str | None = None
    call: str | Callable[..., Any] | None = None
    stage: str | None = None
    args: Mapping[str, Any] = field(default_factory=dict)
    sweep: Mapping[str, Any] | str | None = None
    each: str | None = None
    after: Sequence[str] | str = ()
    inputs: Mapping[str, Any] | Sequence[str] = field(default_factory=dict)
    outputs: Mapping[str, str] = field(default_factory=dict)
    scratch: Sequence[str] | str = ()
    launch: str = "single"
    devices: str = "rotated"
    resources: Resources | Mapping[str, Any] = field(default_factory=Resources)
    retries: int | str = 0
    pack: bool | int | str = "auto"
    checkpoint: bool | Mapping[str, Any] = False
    env: Mapping[str, Any] = field(default_factory=dict)
    modules: Sequence[str] | str = ()
    container: str | None = None
    python: str | None = None
    code: Sequence[str] | str = ()
    version: str | None = None
    reuse: bool | str | None = None
    keep: int | str = 1
    by: Sequence[str] | str | None = None
    tolerate: bool | int | str = False
    when: bool | str | None = None
    repeat: Mapping[str, Any] | int | str | None = None
    max_tasks: int | str | None = None
    max_running: int | str | None = None
    max_failures: int | str | None = None
    workdir: str = "workflow"
    temporary: Sequence[str] | str = ()
    publish: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Checkpointing:
    """A step's `checkpoint`: the warning that a task gets, how long before its limit, and the most jobs it may use."""

    signal: str = "USR1"
    lead: int = 120
    slices: int = 20
    #: Whether the checkpoint stays after a success.
    keep: bool = False

    @property
    def number(self) -> int:
        return signal.Signals[f"SIG{self.signal}"]


@dataclass(frozen=True)
class Workflow:
    """Steps by name. Paths are relative to `directory`, where each task starts."""

    name: str
    steps: Mapping[str, Step]
    params: Mapping[str, Any] = field(default_factory=dict)
    code: Sequence[str] | str = ()
    directory: Path = field(default_factory=Path.cwd, compare=False)
    where: Where = field(default_factory=Where, repr=False, compare=False)
    #: Whether its steps take identical results from the user's other runs.
    reuse: bool = field(default=False, kw_only=True)

    def __post_init__(self) -> None:
        where = self.where
        name = (where / "name").text(self.name)
        if not re.fullmatch(r"\w[\w.-]{0,63}", name):
            raise (where / "name").expected("a name of up to 64 letters, digits, dots, dashes and underscores", name)
        steps = (where / "steps").mapping(self.steps)
        if not steps:
            raise (where / "steps").error("the workflow has no steps", "Add one, as in steps: {hello: {run: echo hi}}.")
        params: dict[str, Param] = {}
        for key, value in (where / "params").mapping(self.params).items():
            params[check_variable(key, where / "params" / key)] = declare(value, where / "params" / key)
        checked = {
            "name": name,
            "steps": {
                _name(key, where / "steps" / key): _step(step, where / "steps" / key) for key, step in steps.items()
            },
            "params": params,
            "code": (where / "code").texts(self.code),
            "reuse": (where / "reuse").parse(parse_flag, self.reuse or False),
            "directory": Path(os.path.abspath(self.directory)),
        }
        for key, value in checked.items():
            object.__setattr__(self, key, value)

    def where_of(self, step: str) -> Where:
        """Where a step was written."""
        return self.where / "steps" / step

    def directory_of(self, step: str) -> Path:
        """The folder that a step's paths are relative to."""
        return self.directory


def load(path: str | os.PathLike[str]) -> Workflow:
    """Read a workflow file."""
    file = Path(os.path.abspath(path))
    data, where = read_yaml(file)
    # Keys that start with x- hold YAML anchors, and mean nothing themselves.
    keys = {key: value for key, value in where.mapping(data).items() if not key.startswith("x-")}
    where.mapping(keys, ("name", "params", "steps", "code", "reuse"))
    default_name = re.sub(r"[^\w.-]+", "-", file.stem).strip(".-")[:64] or "workflow"
    keys = {"name": default_name, "steps": {}, **keys}
    return Workflow(**keys, directory=file.parent, where=where)


def check_variable(name: str, where: Where) -> str:
    if name in RESERVED:
        raise where.error(f"'{name}' is a reserved name", f"Choose a name other than {', '.join(RESERVED)}.")
    return _name(name, where)


def parse_checkpoint(value: object, where: Where) -> Checkpointing | None:
    if not isinstance(value, Mapping):
        return Checkpointing() if where.parse(parse_flag, value) else None
    parsers: dict[str, Callable[[Any], Any]] = {
        "signal": _signal,
        "lead": parse_time,
        "slices": parse_count,
        "keep": parse_flag,
    }
    return Checkpointing(**{k: (where / k).parse(parsers[k], v) for k, v in where.mapping(value, parsers).items()})


def _signal(value: object) -> str:
    name = str(value).upper().removeprefix("SIG")
    if f"SIG{name}" not in signal.Signals.__members__ or name in ("KILL", "STOP"):
        raise ValueError("a signal that can be caught, such as USR1, USR2 or TERM")
    return name


def _name(name: str, where: Where) -> str:
    if not _NAME.fullmatch(name):
        raise where.expected(
            "a name of up to 64 letters, digits, dashes and underscores that starts with a letter", name
        )
    return name


def _step(step: object, where: Where) -> Step:
    """The step with every key in its one plain form."""
    if not isinstance(step, Step):
        keys = where.mapping(step)
        for key in keys.keys() & RESOURCE_KEYS:
            raise (where / key).error(f"unknown key '{key}'", f"Move it under resources: {{{key}: ...}}.")
        where.mapping(keys, (item.name for item in fields(Step)))
        step = Step(**{key: value for key, value in keys.items() if value is not None})
    kinds = [key for key in ("run", "call", "stage") if getattr(step, key) is not None]
    if len(kinds) != 1:
        cause = f"this step has both {' and '.join(kinds)}" if kinds else "this step does nothing"
        raise where.error(cause, "Give it exactly one of run, call and stage.")
    if step.run is not None and step.args:
        raise (where / "args").error("a run step takes no args", "Put placeholders in the command.")
    if callable(step.call):
        step = replace(step, call=_import_path(step.call, where / "call"))
    texts: dict[str, Any] = {
        key: (where / key).text(value)
        for key in ("run", "call", "stage", "each", "launch", "container", "python", "version", "workdir")
        if (value := getattr(step, key)) is not None
    }
    lists: dict[str, Any] = {
        key: (where / key).texts(getattr(step, key)) for key in ("after", "modules", "code", "scratch", "temporary")
    }
    if step.by is not None:
        lists["by"] = (where / "by").texts(step.by)
    published = (where / "publish").mapping(step.publish)
    resources = step.resources.given() if isinstance(step.resources, Resources) else step.resources
    return replace(
        step,
        **texts | lists,
        args=plain_json((where / "args").mapping(step.args), where / "args"),
        sweep=plain_sweep(step.sweep, where / "sweep"),
        inputs=_inputs(step.inputs, where / "inputs"),
        outputs=_outputs(step, where / "outputs"),
        publish={name: (where / "publish" / name).text(path) for name, path in published.items()},
        env=_env(step.env, where / "env"),
        resources=Resources(**(where / "resources").mapping(resources, RESOURCE_KEYS)),
    )


def _import_path(function: Callable[..., Any], where: Where) -> str:
    module, name = function.__module__, getattr(function, "__qualname__", "<callable>")
    if module == "__main__":
        module = Path(getattr(sys.modules[module], "__file__", "<notebook>")).stem
    if "<" in module + name:
        raise where.error(f"a job cannot import {name}", "Define the function at the top level of a .py file.")
    return f"{module}:{name}"


def _inputs(inputs: object, where: Where) -> dict[str, Any]:
    if not isinstance(inputs, Mapping):
        return {str(index): path for index, path in enumerate(where.texts(inputs))}
    return {key: _input(value, where / key) for key, value in where.mapping(inputs).items()}


def _input(value: object, where: Where) -> Any:
    if isinstance(value, Mapping):
        return {"template": (where / "template").text(where.mapping(value, ("template",)).get("template"))}
    if isinstance(value, list | tuple):
        return list(where.texts(value))
    return where.text(value)


def _outputs(step: Step, where: Where) -> dict[str, str]:
    outputs = {_name(key, where / key): (where / key).text(path) for key, path in where.mapping(step.outputs).items()}
    if step.stage is None:
        return outputs
    where.mapping(outputs, STAGED_OUTPUT)
    return STAGED_OUTPUT | outputs


def _env(env: object, where: Where) -> dict[str, str]:
    values = where.mapping(env)
    for key in values:
        if not re.fullmatch(r"[A-Za-z_]\w*", key, re.ASCII):
            raise (where / key).expected("a variable's name: letters, digits and underscores", key)
    return {key: "" if value is None else (where / key).text(value) for key, value in values.items()}
