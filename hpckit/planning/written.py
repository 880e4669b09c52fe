"""A step as its author wrote it, and the placeholders that it uses."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from hpckit.model.errors import suggest
from hpckit.model.fields import pick
from hpckit.model.origin import Used
from hpckit.model.resources import Resources
from hpckit.model.template import fill, names_in
from hpckit.model.where import Where
from hpckit.model.workflow import Step

#: Keys that are filled in for each task before it runs, so they can also use its sweep.
PLANNED = ("resources", "launch", "retries", "outputs", "inputs", "call", "version", "publish")
#: Keys that the running task fills in, so they can use everything.
RUNNING = ("run", "stage", "args", "env", "modules", "container", "python", "conda", "services", "templates")
#: Those that shape what a step does, and not only its job.
_SHAPING = (*RUNNING, "outputs", "inputs", "call", "launch", "version")
#: A command that reads one of these variables uses the value as much as through its placeholder.
_VARIABLES = {"HPCKIT_TASK_INDEX": "task.index", "HPCKIT_RUN_DIR": "run.dir"}


@dataclass(frozen=True)
class Written:
    name: str
    step: Step
    where: Where
    #: The folder that its paths are relative to.
    directory: Path
    #: By input, the path and the text of a template.
    templates: Mapping[str, tuple[str, str]] = field(default_factory=dict)

    def placeholders(self, keys: Collection[str]) -> Iterator[tuple[str, Where]]:
        for key in keys:
            if key == "templates":
                yield from self._in_templates()
                continue
            value = getattr(self.step, key)
            yield from names_in(value.given() if isinstance(value, Resources) else value, self.where / key)

    @cached_property
    def named(self) -> set[str]:
        """The placeholders that shape what the step does."""
        return {name for name, _ in self.placeholders(_SHAPING)}

    @cached_property
    def used(self) -> set[str]:
        """With those that it reads from variables."""
        return self.named | {name for variable, name in _VARIABLES.items() if variable in (self.step.run or "")}

    @cached_property
    def heads(self) -> set[str]:
        """The first word of each of its placeholders, under any key."""
        return {head_of(name) for name, _ in self.placeholders((*PLANNED, *RUNNING, "when", "sweep"))}

    @property
    def shares_a_sweep(self) -> bool:
        return isinstance(self.step.origin, Used) and self.step.origin.is_swept

    @property
    def has_value(self) -> bool:
        return self.step.call is not None or "task.value" in self.named

    def early(self, key: str, params: Mapping[str, Any]) -> Any:
        return early_value(getattr(self.step, key), params, self.where / key)

    def _in_templates(self) -> Iterator[tuple[str, Where]]:
        for path, text in self.templates.values():
            for number, line in enumerate(text.split("\n"), 1):
                if "{{" in line:
                    yield from names_in(line, Where(f"{path}:{number}"))


def head_of(name: str) -> str:
    return name.partition(".")[0]


def early_value(value: Any, params: Mapping[str, Any], where: Where) -> Any:
    """Fill in a key that can use params alone."""
    for name, at in names_in(value, where):
        if head_of(name) not in params:
            raise at.error(f"{{{{ {name} }}}} is not a param, and only params can be used here", suggest(name, params))

    def lookup(name: str) -> Any:
        head, *fields = name.split(".")
        return pick(params[head], fields, name)

    with where.blame():
        return fill(value, lookup)
