"""The workflow model. A file and a Python program build the same one, and it checks its own shape."""

from __future__ import annotations

import os
import re
import signal
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import InitVar, dataclass, field, fields, replace
from functools import wraps
from pathlib import Path
from typing import Any, TypeVar

from hpckit.model.checkpointing import Checkpointing
from hpckit.model.defaults import KINDS, USE_KEYS, apply_defaults, check_output_names, place_of_step
from hpckit.model.loading import current_file, reading
from hpckit.model.origin import Defaulted, Used
from hpckit.model.params import Param, declare, is_url
from hpckit.model.resources import RESOURCE_KEYS, Resources
from hpckit.model.services import plain_services
from hpckit.model.units import parse_time
from hpckit.model.values import plain_json, plain_sweep
from hpckit.model.where import Where, parse_count, parse_flag
from hpckit.model.yamlfile import read_yaml

RESERVED = ("steps", "inputs", "outputs", "task", "run")
LAUNCHES = ("single", "ranks", "torch", "dask")
DEVICE_ORDERS = ("rotated", "fixed")
WORKDIRS = ("workflow", "task")
STAGED_OUTPUT = {"store": "store.zarr"}

_NAME = re.compile(r"[^\W\d][\w-]{0,63}")

T = TypeVar("T")


def _remembers_keywords(model: type[T]) -> type[T]:
    """Sets `_written`, so that `Step(retries=0)` can be told from `Step()`. `replace` passes it on."""
    initialise = model.__init__

    @wraps(initialise)
    def remember(self: T, **keys: Any) -> None:
        initialise(self, **keys)
        object.__setattr__(self, "_written", keys.get("_written", frozenset(keys)))

    model.__init__ = remember  # type: ignore[assignment, method-assign]
    return model


@_remembers_keywords
@dataclass(frozen=True, kw_only=True)
class Step:
    """One step, under the keys of a workflow file. It has exactly one of `run`, `call`, `stage` and `use`.

    docs/reference/workflows.md has more on each.

    Args:
        run: a bash command.
        call: a function of a module, or `module:function`. What it returns is the task's value.
        stage: a path or URL to copy into a store.
        args: a call's arguments, or a stage's options.
        sweep: values by name, whose product gives the tasks; or a table.
        each: a step, for each of whose tasks this one has a task.
        by: with `each`, swept names: a task for each of their values.
        after: steps to wait for, besides those that placeholders name.
        inputs: outside files, folders or globs that count in the recipe.
        outputs: paths by name, in the attempt's own folder, which the task must write.
        scratch: inputs and outputs to keep on the node's own disk.
        launch: `single`, `ranks`, `torch` or `dask`.
        devices: `rotated` makes each rank's own GPU device 0, and `fixed` device LOCAL_RANK.
        resources: what each task needs.
        retries: further attempts after a failure.
        pack: how many tasks share a job: `auto`, a number, or False.
        checkpoint: warn the task before its time limit, and go on in a new job. A mapping may have `signal`, `lead`,
            `slices` and `keep`.
        env: environment variables for its tasks.
        modules: environment modules to load, after the site profile's.
        conda: an existing conda environment, by name or path.
        python: another interpreter, in place of `conda`.
        container: an Apptainer image to run in.
        code: files and folders that count as code, besides those that hpckit finds.
        version: any text. Editing it runs the step again.
        reuse: overrides the workflow's.
        keep: how many replaced results each task keeps.
        tolerate: how many of the tasks that it gathers may fail: a count, a share such as "10%", or True.
        when: a placeholder. Where it is false, the task is skipped.
        repeat: a number of rounds, or `{"until": FIELD, "max": N}`.
        max_tasks: the most tasks that a late sweep may have.
        max_running: the most tasks that run at once.
        max_failures: how many tasks may fail before the rest are stopped.
        group: steps with the same name share one job.
        workdir: where a task starts: `workflow`, or `task` for its own folder.
        warm: keep a function's process from task to task.
        stall: the longest time without progress.
        restarts: how often to start again inside the job.
        services: programs that run beside the task, by name.
        temporary: outputs to delete once they are read.
        publish: paths to copy outputs to, by output.
        use: another workflow, or its file.
        with_: values for that workflow's params.

    Example:
        hpckit.Step(call="model:fit", sweep={"rate": [0.1, 0.01]}, args={"rate": "{{ rate }}"}, resources={"gpus": 1})
    """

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
    group: str | bool | None = None
    workdir: str = "workflow"
    warm: bool | str = False
    stall: int | str | None = None
    restarts: int | str = 0
    conda: str | None = None
    services: Mapping[str, Any] = field(default_factory=dict)
    temporary: Sequence[str] | str = ()
    publish: Mapping[str, str] = field(default_factory=dict)
    use: str | os.PathLike[str] | Workflow | None = None
    with_: Mapping[str, Any] = field(default_factory=dict)

    # These two are no keys, and take no part in comparisons.
    _written: InitVar[frozenset[str]] = frozenset()
    _origin: InitVar[Defaulted | Used | None] = None

    def __post_init__(self, _written: frozenset[str], _origin: Defaulted | Used | None) -> None:
        object.__setattr__(self, "_origin", _origin)

    @property
    def origin(self) -> Defaulted | Used | None:
        """Where its keys came from, once it is part of a workflow.

        :meta private:
        """
        origin: Defaulted | Used | None = vars(self)["_origin"]
        return origin


#: The field for each key of a file. They differ where the key is a keyword of Python.
STEP_FIELDS = {item.name.removesuffix("_"): item.name for item in fields(Step)}
_BLANK = Step()


def _default_directory() -> Path:
    file = current_file()
    return file.parent if file else Path.cwd()


def _default_where() -> Where:
    return Where(str(current_file() or ""))


@dataclass(frozen=True)
class Workflow:
    """Steps by name, as in a workflow file.

    Once it is made, every step has its `defaults`, and a step NAME with `use` has become the steps NAME.STEP.

    Args:
        name: the first part of its runs' names.
        steps: by name.
        params: by name, each as its default or as a `Param`.
        code: files and folders that count as code for every step.
        directory: the folder that its paths are relative to.
        where: the place that errors name. `load` sets it.
        reuse: whether its steps take identical results from the user's other runs.
        defaults: keys for the steps that lack them, as in `Step(retries=2)` or `{"retries": 2}`.

    Example:
        step = hpckit.Step(run="./solve {{ grid }}", resources={"gpus": 1})
        hpckit.submit(hpckit.Workflow("study", {"solve": step}, params={"grid": 128}, reuse=True))
    """

    name: str
    steps: Mapping[str, Step]
    params: Mapping[str, Any] = field(default_factory=dict)
    code: Sequence[str] | str = ()
    directory: Path = field(default_factory=_default_directory, compare=False)
    where: Where = field(default_factory=_default_where, repr=False, compare=False)
    reuse: bool = field(default=False, kw_only=True)
    defaults: Step | Mapping[str, Any] = field(default_factory=dict, kw_only=True, repr=False, compare=False)

    def __post_init__(self) -> None:
        where = self.where
        name = (where / "name").text(self.name)
        if not re.fullmatch(r"\w[\w.-]{0,63}", name):
            raise (where / "name").expected("a name of up to 64 letters, digits, dots, dashes and underscores", name)
        written = (where / "steps").mapping(self.steps)
        if not written:
            raise (where / "steps").error("the workflow has no steps", "Add one, as in steps: {hello: {run: echo hi}}.")
        params: dict[str, Param] = {}
        for key, value in (where / "params").mapping(self.params).items():
            params[check_variable(key, where / "params" / key)] = declare(value, where / "params" / key)
        defaults = _defaults(self.defaults, where / "defaults")
        steps = {key: _step(key, step, defaults, where) for key, step in written.items()}
        check_output_names(defaults, {key for step in steps.values() for key in step.outputs}, where / "defaults")
        checked = {
            "name": name,
            "steps": steps,
            "params": params,
            "code": (where / "code").texts(self.code),
            "reuse": (where / "reuse").parse(parse_flag, self.reuse or False),
            "defaults": defaults,
            "directory": Path(os.path.abspath(self.directory)),
        }
        for key, value in checked.items():
            object.__setattr__(self, key, value)
        if any(step.use is not None or isinstance(step.origin, Used) for step in steps.values()):
            from hpckit.model.flatten import flatten

            object.__setattr__(self, "steps", flatten(self, load, _plain))

    @property
    def bound_params(self) -> dict[str, Param]:
        """What the steps of used workflows name besides `params`. A user cannot give these, and they name no run.

        :meta private:
        """
        params: dict[str, Param] = {}
        for step in self.steps.values():
            if isinstance(step.origin, Used):
                params |= step.origin.params
        return params

    def where_of(self, step: str) -> Where:
        """Where a step was written. Going down from there leads to where each key was, such as `defaults`.

        Args:
            step: its name.

        :meta private:
        """
        origin = self.steps[step].origin
        if isinstance(origin, Used):
            return origin.where
        return place_of_step(self.where, step, origin.inherited if origin else ())

    def directory_of(self, step: str) -> Path:
        """The folder that a step's paths are relative to.

        Args:
            step: its name.

        :meta private:
        """
        origin = self.steps[step].origin
        return origin.directory if isinstance(origin, Used) else self.directory

    def template_of(self, step: str, text: str) -> str:
        """The text of a step's `{template: FILE}`, with its placeholders rewritten as the step's own were.

        Args:
            step: its name.
            text: the file's content.

        :meta private:
        """
        origin = self.steps[step].origin
        if isinstance(origin, Used):
            for rewrite in origin.rewrites:
                text = rewrite(text)
        return text


def load(path: str | os.PathLike[str]) -> Workflow:
    """Read a workflow file.

    Args:
        path: a YAML file, or a `.py` that defines `workflow`.

    Example:
        print(list(hpckit.load("sweep.yaml").steps))
    """
    file = Path(os.path.abspath(path))
    with reading(file):
        if file.suffix == ".py":
            return _load_python(file)
        return _load_yaml(file)


def _load_yaml(file: Path) -> Workflow:
    data, where = read_yaml(file)
    # Keys that start with x- hold YAML anchors, and mean nothing themselves.
    keys = {key: value for key, value in where.mapping(data).items() if not key.startswith("x-")}
    where.mapping(keys, ("name", "params", "defaults", "steps", "code", "reuse"))
    default_name = re.sub(r"[^\w.-]+", "-", file.stem).strip(".-")[:64] or "workflow"
    keys = {"name": default_name, "steps": {}, **keys}
    return Workflow(**keys, directory=file.parent, where=where)


def _load_python(file: Path) -> Workflow:
    from hpckit.model.pyfile import run_file

    names, where = run_file(file), Where(str(file))
    if "workflow" not in names:
        others = [name for name, value in names.items() if isinstance(value, Workflow)]
        value = others[-1] if others else "hpckit.Workflow(...)"
        raise where.error("the file defines no `workflow`", f"Add `workflow = {value}` at its top level.")
    workflow = names["workflow"]
    if not isinstance(workflow, Workflow):
        raise (where / "workflow").expected("a hpckit.Workflow", workflow)
    return workflow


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


def _step(name: str, step: object, defaults: Mapping[str, Any], workflow: Where) -> Step:
    """The checked step, with its defaults. It may have been checked before, since `replace` makes a workflow anew."""
    origin = step.origin if isinstance(step, Step) else None
    keys = _written_keys(step, workflow / "steps" / name)
    if isinstance(origin, Used):
        where = origin.where
    else:
        _name(name, workflow / "steps" / name)
        if origin is None or origin.defaults != defaults:
            keys, inherited = apply_defaults(name, keys, defaults)
            origin = Defaulted(defaults, tuple(inherited))
        where = place_of_step(workflow, name, origin.inherited)
    built = _from_keys(keys)
    _check_kind(built, where)
    return replace(_plain(built, where), _origin=origin, _written=frozenset(STEP_FIELDS[key] for key in keys))


def _defaults(defaults: object, where: Where) -> dict[str, Any]:
    keys = _written_keys(defaults, where)
    kinds = [key for key in KINDS if keys.get(key) is not None]
    if len(kinds) > 1:
        raise where.error(f"the defaults have both {' and '.join(kinds)}", "Keep at most one of them.")
    plain = _written_keys(_plain(_from_keys(keys), where), where)
    return {key: plain[key] for key, value in keys.items() if value is not None}


def _written_keys(step: object, where: Where) -> dict[str, Any]:
    """The keys that a step was given, as a file has them."""
    if isinstance(step, Step):
        keys = {key: getattr(step, name) for key, name in STEP_FIELDS.items() if _is_written(step, name)}
    else:
        keys = where.mapping(step)
        for key in keys.keys() & RESOURCE_KEYS:
            raise (where / key).error(f"unknown key '{key}'", f"Move it under resources: {{{key}: ...}}.")
        where.mapping(keys, STEP_FIELDS)
    if isinstance(keys.get("resources"), Resources):
        keys["resources"] = keys["resources"].given()
    return keys


def _is_written(step: Step, name: str) -> bool:
    return name in vars(step)["_written"] or _is_set(step, name)


def _is_set(step: Step, name: str) -> bool:
    """Whether a field differs from its built-in default."""
    value, blank = getattr(step, name), getattr(_BLANK, name)
    return type(value) is not type(blank) or value != blank


def _from_keys(keys: Mapping[str, Any]) -> Step:
    return Step(**{STEP_FIELDS[key]: value for key, value in keys.items() if value is not None})


def _check_kind(step: Step, where: Where) -> None:
    kinds = [key for key in KINDS if getattr(step, key) is not None]
    if len(kinds) != 1:
        cause = f"this step has both {' and '.join(kinds)}" if kinds else "this step does nothing"
        raise where.error(cause, "Give it exactly one of run, call, stage and use.")
    if step.run is not None and step.args:
        raise (where / "args").error("a run step takes no args", "Put placeholders in the command.")
    if step.use is None:
        if step.with_:
            raise (where / "with").error("only a step with `use` takes `with`", "A call's arguments go under args.")
        return
    if step.args:
        raise (where / "args").error("a step with `use` takes no args", "Give the workflow's params under `with`.")
    for key, name in STEP_FIELDS.items():
        if key not in USE_KEYS and _is_set(step, name):
            remedy = "Set it in the workflow that is used, from a param if it varies."
            raise (where / key).error(f"a step with `use` takes no {key}, only {', '.join(USE_KEYS[1:])}", remedy)


def _plain(step: Step, where: Where) -> Step:
    """The step with every key in its one plain form."""
    if step.use is not None and not isinstance(step.use, Workflow):
        step = replace(step, use=_used_file(step.use, where / "use"))
    if callable(step.call):
        step = replace(step, call=_import_path(step.call, where / "call"))
    texts: dict[str, Any] = {
        key: (where / key).text(value)
        for key in ("run", "call", "stage", "each", "launch", "container", "python", "conda", "version", "workdir")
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
        with_=plain_json((where / "with").mapping(step.with_), where / "with"),
        sweep=plain_sweep(step.sweep, where / "sweep"),
        inputs=_inputs(step.inputs, where / "inputs"),
        outputs=_outputs(step, where / "outputs"),
        publish={name: (where / "publish" / name).text(path) for name, path in published.items()},
        env=_env(step.env, where / "env"),
        services=plain_services(step.services, where / "services"),
        resources=Resources(**(where / "resources").mapping(resources, RESOURCE_KEYS)),
    )


def _used_file(value: object, where: Where) -> str:
    if not isinstance(value, str | os.PathLike) or not os.fspath(value) or is_url(str(value)):
        raise where.expected("the path of a workflow file", value)
    if "{{" in str(value):
        raise where.error("`use` cannot hold a placeholder", "Name the file. To choose one, give two steps a `when`.")
    return where.text(value)


def _import_path(function: Callable[..., Any], where: Where) -> str:
    module, name = function.__module__, getattr(function, "__qualname__", "<callable>")
    if module == "__main__":
        module = Path(getattr(sys.modules[module], "__file__", "<notebook>")).stem
    if "<" in module + name:
        raise where.error(f"a job cannot import {name}", "Define the function at the top level of a .py file.")
    file = current_file()
    if file and module == file.stem and not re.fullmatch(r"\w+", module):
        remedy = "Give the file a name of letters, digits and underscores."
        raise where.error(f"a job cannot import {name} from {file.name}", remedy)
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
