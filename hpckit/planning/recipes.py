"""Works out a step's recipe, and each of its tasks'.

A recipe holds all that decides a result and nothing else. Resources, a name that is swept and not used, the names of
steps and the place of the project's folder are left out, so that changing them runs nothing again.
"""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from hpckit.model.errors import InputError
from hpckit.model.params import locate
from hpckit.model.textfile import missing_file
from hpckit.model.where import Where
from hpckit.model.workflow import Step
from hpckit.planning import graph, transfers
from hpckit.planning.scope import Scope
from hpckit.records.recipe import Part, Recipe, digest

#: A command that reads one of these variables uses the value as much as through its placeholder.
_VARIABLES = {"HPCKIT_TASK_INDEX": "task.index", "HPCKIT_RUN_DIR": "run.dir"}
_MADE_BY_THE_RUN = re.compile(r"\{\{\s*(steps|task|outputs)\.")


@dataclass
class RecipeWriter:
    #: As it was written, and the scope of any of its tasks.
    step: Step
    scope: Scope
    where: Where
    #: Gives the digest of an outside file, folder, glob or URL.
    stamp: Callable[[str], str]

    @cached_property
    def used(self) -> set[str]:
        """The placeholders that shape what the step does."""
        implied = {name for variable, name in _VARIABLES.items() if variable in (self.step.run or "")}
        return graph.names_used(self.step) | implied

    def shared(self, code: str | None, versions: Mapping[str, str]) -> Recipe:
        """`code` is the digest of its code, and `versions` are those of the installed packages that it calls."""
        step, plan = self.scope.step, self.scope.plan
        command = [step.kind, step.action, step.args, step.inputs, step.outputs, self.step.launch]
        software = [step.env, step.modules, step.container, step.python]
        parts: dict[str, object] = {
            Part.COMMAND: self._anonymous(command),
            Part.SOFTWARE: self._anonymous(software),
            # Upgrading hpckit must not run finished work again.
            Part.CODE: [code, {name: version for name, version in versions.items() if name != "hpckit"}],
            Part.VERSION: self.step.version,
        }
        for name in sorted(self.used - step.tasks[0].params.keys()):
            if name == "run.dir":
                parts[f"{Part.VALUE}:{name}"] = self.scope.run.name
            elif name in plan.params or name.startswith("run."):
                parts[f"{Part.VALUE}:{name}"] = self.scope(name)
        return Recipe({str(part): digest(portable(value, plan.directory)) for part, value in parts.items()})

    def of_task(self, shared: str, scope: Scope) -> str:
        """`shared` is the digest of the step's recipe."""
        values = {name: value for name, value in scope.step.tasks[scope.index].params.items() if name in self.used}
        if "task.index" in self.used:
            values["task.index"] = scope.index
        files = [(keys, location, self._stamp(location, keys)) for keys, location in self.locations(scope)]
        image = self.image(scope)
        if image:
            files.append((("container",), image, self.stamp(image)))
        return digest([shared, portable([values, sorted(files, key=lambda file: file[0])], scope.plan.directory)])

    def locations(self, scope: Scope) -> Iterator[tuple[tuple[str, ...], str]]:
        """The outside files and URLs that a task reads, each with the keys under which the step names it."""
        step = scope.step
        for name in step.inputs:
            yield from ((("inputs", name), location) for location in transfers.locations(scope.input(name)))
        if step.kind == "stage" and not _MADE_BY_THE_RUN.search(step.action):
            source = scope.located(step.action)
            if not isinstance(source, str):
                raise (self.where / "stage").expected("one file or URL", source)
            yield ("stage",), source

    def image(self, scope: Scope) -> str | None:
        """The task's container image, if it is a file that can be seen from here."""
        template = scope.step.container
        if not template or _MADE_BY_THE_RUN.search(template):
            return None
        path = locate(scope.text(template), Path(scope.plan.directory))
        return path if os.path.isfile(path) else None

    def _stamp(self, location: str, keys: tuple[str, ...]) -> str:
        try:
            return self.stamp(location)
        except OSError as error:
            place = str(replace(self.where, keys=(*self.where.keys, *keys)))
            if isinstance(error, FileNotFoundError):
                raise missing_file(Path(location), place) from None
            raise InputError(f"cannot read {location}: {error.strerror}", "Check its permissions.", place) from None

    def _anonymous(self, value: Any) -> Any:
        """With each parent's number in place of its name. The provenance lists the parents in that order."""
        numbers = {name: number for number, name in enumerate(sorted(self.scope.step.parents))}

        def renumber(match: re.Match[str]) -> str:
            return f"{{{{ steps.{numbers.get(match[1], match[1])}."

        return _map_text(value, lambda text: re.sub(r"\{\{\s*steps\.([\w-]+)\.", renumber, text))


def portable(value: Any, project: str) -> Any:
    """A value in which no path names the project's folder, so that it stays the same when that is renamed."""

    def relative(text: str) -> str:
        if text == project or text.startswith(project + os.sep):
            return f"\0{text.removeprefix(project)}"
        return text

    return _map_text(value, relative)


def _map_text(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, str):
        return change(value)
    if isinstance(value, dict):
        return {key: _map_text(item, change) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_map_text(item, change) for item in value]
    return value
