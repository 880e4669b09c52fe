"""Gives the params of a used workflow their values from `with`.

No value is pasted into a step, where a shell would parse it and a password would not be recognised. Each becomes a
param of the using workflow instead: `lr` of the step `fit` is `{{ fit__lr }}`.
"""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hpckit.model.errors import InputError, suggest
from hpckit.model.params import Param, declare, is_url, locate, resolve_params
from hpckit.model.rewriting import lone_placeholder, spell
from hpckit.model.swept import Swept
from hpckit.model.template import Placeholder, fill, names_in, split
from hpckit.model.where import Where

if TYPE_CHECKING:
    from hpckit.model.workflow import Step, Workflow

#: For each type of param, the other types whose values it takes.
_ALSO_TAKES = {"float": ("int",), "str": ("path", "int", "float", "bool", "secret")}


@dataclass(frozen=True)
class Use:
    """A step with `use`, and what surrounds it in its own workflow."""

    name: str
    step: Step
    where: Where
    directory: Path
    params: Mapping[str, Param]
    swept: Swept


@dataclass
class Bindings:
    #: For each inner param, what stands for it: text made of placeholders alone, or a list of such.
    values: dict[str, Any] = field(default_factory=dict)
    #: The params that those placeholders need, besides the using workflow's own.
    params: dict[str, Param] = field(default_factory=dict)

    @property
    def settled(self) -> dict[str, Param]:
        """The inner params whose values are known now."""
        placeholders = {name: lone_placeholder(value) for name, value in self.values.items()}
        return {name: self.params[own.name] for name, own in placeholders.items() if own and own.name in self.params}


def bind(use: Use, inner: Workflow) -> Bindings:
    where = use.where / "with"
    for name in use.step.with_:
        if name not in inner.params:
            raise (where / name).error(f"{inner.name} has no param '{name}'", suggest(name, inner.params))
    binder = _Binder(use, inner)
    for name, param in {**inner.params, **inner.bound_params}.items():
        if name in use.step.with_:
            binder.bindings.values[name] = binder.given(name, param, use.step.with_[name], where / name)
        else:
            binder.bindings.values[name] = binder.default(name, param, where)
    return binder.bindings


@dataclass
class _Binder:
    use: Use
    inner: Workflow
    bindings: Bindings = field(default_factory=Bindings)

    def keep(self, name: str, param: Param) -> str:
        """Add a param, and give its placeholder."""
        # The inner name comes last, since a credential is recognised by how its name ends.
        full, count = f"{self.use.name}__{name}", 1
        while full in self.bindings.params:
            count += 1
            full = f"{self.use.name}__{count}__{name}"
        self.bindings.params[full] = param
        return spell(Placeholder(full))

    def constant(self, name: str, kind: str, value: Any) -> str:
        return self.keep(name, Param(kind, value, optional=value is None))

    def default(self, name: str, param: Param, where: Where) -> str:
        if param.type == "secret":
            return self.keep(name, replace(param, file=param.file and locate(param.file, self.inner.directory)))
        if param.default is None and not param.optional:
            remedy = f"Give it a value, as in with: {{{name}: VALUE}}."
            if self.use.swept.may_have(name) or name in self.use.params:
                remedy = f'Pass it on, as in with: {{{name}: "{{{{ {name} }}}}"}}.'
            raise where.error(f"the param '{name}' of {self.inner.name} has no default", remedy)
        return self.constant(name, param.type, resolve_params({name: param}, {}, self.inner.directory, where)[name])

    def given(self, name: str, param: Param, value: Any, where: Where) -> Any:
        used = list(names_in(value, where))
        for placeholder, at in used:
            self.check_name(placeholder, at)
        lone = lone_placeholder(value)
        if param.type == "secret":
            self.check_secret(lone, where)
        if lone:
            self.check_type(name, param, lone, where)
            return value
        if not used:
            return self.constant(name, param.type, self.converted(name, param, _unescaped(value), where))
        if param.type == "list" and isinstance(value, list):
            return self.pieces(name, value, where)
        if param.type not in ("str", "path") or not isinstance(value, str):
            raise where.expected(f"a value of type {param.type}, or one placeholder alone", value)
        if param.type == "path" and not _may_be_absolute(value):
            value = os.path.join(self.use.directory, value.removeprefix("./"))
        if param.type == "path":
            value = os.path.expanduser(value)
        return self.pieces(name, value, where)

    def pieces(self, name: str, value: Any, where: Where) -> Any:
        """The value with a param for everything in it that is not a placeholder yet."""
        if isinstance(value, list):
            return [self.pieces(name, item, where / index) for index, item in enumerate(value)]
        if isinstance(value, Mapping):
            return {key: self.pieces(re.sub(r"\W", "_", key), item, where / key) for key, item in value.items()}
        if not isinstance(value, str) or not value:
            return self.keep(name, declare(value, where))
        text = ""
        for part in split(value):
            if isinstance(part, Placeholder):
                text += spell(part)
            else:
                text += self.constant(name, "str", part)
        return text

    def converted(self, name: str, param: Param, value: Any, where: Where) -> Any:
        """As `-p` converts it, except that a path is relative to the using workflow."""
        if value is None and not param.optional:
            raise where.expected(f"a value of type {param.type}", value)
        if value is not None and param.type in ("str", "path"):
            value = where.text(value)
        if value and param.type == "path":
            value = locate(value, self.use.directory)
        try:
            return resolve_params({name: param}, {name: value}, self.use.directory, where)[name]
        except InputError as error:
            raise where.error(error.cause, error.remedy) from None

    def check_name(self, placeholder: str, where: Where) -> None:
        head = placeholder.partition(".")[0]
        if head in ("inputs", "outputs", "task"):
            remedy = "Use a param, a swept name, steps.STEP.OUTPUT or run.NAME."
            raise where.error(f"{{{{ {placeholder} }}}} cannot be used here", remedy)
        if placeholder.startswith(("steps.", "run.")):
            return
        if head not in self.use.params and not self.use.swept.may_have(head):
            known = [*self.use.params, *self.use.swept.names]
            raise where.error(f"{{{{ {placeholder} }}}} is not defined", suggest(head, known))

    def check_secret(self, lone: Placeholder | None, where: Where) -> None:
        outer = self.use.params.get(lone.name) if lone else None
        if outer is None or outer.type != "secret":
            remedy = "Leave it out, or give the placeholder of a param of type secret."
            raise where.error("a secret is never given as a value", remedy)

    def check_type(self, name: str, param: Param, lone: Placeholder, where: Where) -> None:
        if lone.filter:
            return
        if lone.name in self.use.swept.names:
            self.check_swept_values(name, param, lone.name, where)
        elif lone.name in self.use.params:
            kind = self.use.params[lone.name].type
            if kind != param.type and kind not in _ALSO_TAKES.get(param.type, ()):
                cause = f"{{{{ {lone.name} }}}} is of type {kind}, and {self.inner.name} wants the type {param.type}"
                raise where.error(cause, f"Declare the param '{lone.name}' with type: {param.type}.")

    def check_swept_values(self, name: str, param: Param, axis: str, where: Where) -> None:
        sweep = self.use.step.sweep
        if not isinstance(sweep, Mapping) or not isinstance(sweep.get(axis), list):
            return
        is_elsewhere = self.use.directory != self.inner.directory
        for index, value in enumerate(sweep[axis]):
            at = self.use.where / "sweep" / axis / index
            if any(names_in(value, at)):
                continue
            self.converted(name, param, value, at)
            if param.type == "path" and is_elsewhere and value and not _may_be_absolute(str(value)):
                cause = f"the path {value} would be looked for in the folder of {self.inner.name}"
                raise where.error(cause, f'Write "./{{{{ {axis} }}}}".')


def path_from(path: str, directory: Path, start: Path) -> str:
    """A path or pattern that is relative to `directory`, as it is spelled from `start`."""
    if directory == start or _may_be_absolute(path):
        return path
    return os.path.join(os.path.relpath(directory, start), path)


def _may_be_absolute(path: str) -> bool:
    return path.startswith(("/", "~", "{{")) or is_url(path)


def _unescaped(value: Any) -> Any:
    """A value that holds no placeholder, with two braces for each `{{ '{{' }}`."""
    return fill(value, str)
