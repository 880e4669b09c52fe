"""Works out a step's recipe, and each of its tasks'.

A recipe holds all that decides a result and nothing else. Resources, a name that is swept and not used, the names of
steps and the place of the project's folder are left out, so that changing them runs nothing again.
"""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import reduce
from operator import truediv
from pathlib import Path
from typing import Any

from hpckit.model.errors import InputError
from hpckit.model.params import locate
from hpckit.model.textfile import missing_file
from hpckit.model.where import Where
from hpckit.planning import transfers
from hpckit.planning.checks import Sample
from hpckit.planning.scope import Scope, split_reference
from hpckit.planning.written import Written, head_of
from hpckit.records.layout import within_result
from hpckit.records.plan import StepPlan
from hpckit.records.recipe import Part, Recipe, digest, map_text, portable
from hpckit.records.tasks import TaskSet, Varying

_MADE_BY_THE_RUN = re.compile(r"\{\{\s*(steps|task|outputs)\.")

#: Gives the digest of an outside file, folder, glob or URL.
Stamp = Callable[[str], str]


def shared_recipe(written: Written, scope: Scope, code: str | None, versions: Mapping[str, str]) -> Recipe:
    """`code` is the digest of the step's code, and `versions` are those of the installed packages that it calls."""
    step, plan = scope.step, scope.plan
    command: list[object] = [step.kind, step.action, step.args, step.inputs, step.outputs, written.step.launch]
    command += [step.templates, step.in_task_folder, step.directory]
    software: list[object] = [step.env, step.modules, step.container, step.python]
    if step.conda or step.services:  # only then, so that the recipes of earlier runs hold
        software += [step.conda, {name: service.run for name, service in step.services.items()}]
    parts: dict[str, object] = {
        Part.COMMAND: _anonymous(command, step),
        Part.SOFTWARE: _anonymous(software, step),
        # Upgrading hpckit must not run finished work again.
        Part.CODE: [code, {name: version for name, version in versions.items() if name != "hpckit"}],
        Part.VERSION: written.step.version,
    }
    for name in sorted(written.used):
        if name == "run.dir":
            parts[f"{Part.VALUE}:{name}"] = scope.run.name
        elif head_of(name) in (*plan.params, "run") and head_of(name) not in step.tasks.names:
            parts[f"{Part.VALUE}:{name}"] = scope(name)
    return Recipe({str(part): digest(portable(value, plan.directory)) for part, value in parts.items()})


def with_recipes(sample: Sample, used: Collection[str], stamp: Stamp) -> TaskSet:
    """The step's tasks, with all that their recipes are made of. `used` are the placeholders that count."""
    step, project = sample.step, sample.plan.directory
    heads = {head_of(name) for name in used}
    files = [name for name in step.tasks.files if name in heads]
    axes = step.tasks.axes_of([*sample.names(_outside_templates(step)), *files])
    found = (outside_files(scope, files, sample.where) for scope in map(sample.scope, step.tasks.along(axes)))
    stamps = [stamp_of(own, stamp, project, sample.where) for own in found]
    counted = [name for name in step.tasks.names if name in heads] + [name for name in used if name == "task.index"]
    return replace(
        step.tasks,
        step_recipe=step.recipe.digest,
        used=tuple(counted),
        stamps=Varying(axes, tuple(stamps)),
        project=project,
    )


def outside_files(scope: Scope, used: Collection[str], where: Where) -> list[tuple[tuple[str, ...], str]]:
    """As `locations`, with the task's image and those of its swept files that are `used`."""
    found = list(locations(scope, where))
    found += [(("sweep", name), scope.params[name]) for name in scope.step.tasks.files if name in used]
    image = _image(scope)
    if image:
        found.append((("container",), image))
    return found


def stamp_of(files: Iterable[tuple[tuple[str, ...], str]], stamp: Stamp, project: str, where: Where) -> str:
    stamped = [(keys, within_result(location), _stamp(stamp, location, where, keys)) for keys, location in files]
    return digest(portable(sorted(stamped, key=lambda file: file[0]), project))


def stamp_known_inputs(sample: Sample, stamp: Stamp) -> None:
    """Of a step whose tasks come later, so that a missing file is found now."""
    step = sample.step
    known = {name: path for name, path in step.inputs.items() if sample.is_known(path)}
    kind = step.kind if sample.is_known(step.action) else "run"
    container = step.container if sample.is_known(step.container) else None
    with_recipes(replace(sample, step=replace(step, inputs=known, kind=kind, container=container)), (), stamp)


def locations(scope: Scope, where: Where) -> Iterator[tuple[tuple[str, ...], str]]:
    """The outside files and URLs that a task reads, each with the keys under which the step names it."""
    step = scope.step
    for name in step.inputs:
        if name not in step.templates:
            yield from ((("inputs", name), location) for location in transfers.locations(scope.input(name)))
    if step.kind == "stage" and not _MADE_BY_THE_RUN.search(step.action):
        source = scope.located(step.action)
        if not isinstance(source, str):
            raise (where / "stage").expected("one file or URL", source)
        yield ("stage",), source


def _outside_templates(step: StepPlan) -> list[Any]:
    others = [step.container, step.action if step.kind == "stage" else None]
    return [step.inputs, *(text for text in others if text and not _MADE_BY_THE_RUN.search(text))]


def _image(scope: Scope) -> str | None:
    """The task's container image, if it is a file that can be seen from here."""
    template = scope.step.container
    if not template or _MADE_BY_THE_RUN.search(template):
        return None
    path = locate(scope.text(template), scope.home)
    return path if os.path.isfile(path) else None


def _stamp(stamp: Stamp, location: str, where: Where, keys: tuple[str, ...]) -> str:
    try:
        return stamp(location)
    except OSError as error:
        place = str(reduce(truediv, keys, where))
        if isinstance(error, FileNotFoundError):
            raise missing_file(Path(location), place) from None
        raise InputError(f"cannot read {location}: {error.strerror}", "Check its permissions.", place) from None


def _anonymous(value: Any, step: StepPlan) -> Any:
    """With each parent's number in place of its name. The provenance lists the parents in that order."""
    numbers = {name: number for number, name in enumerate(sorted(step.parents))}

    def renumber(match: re.Match[str]) -> str:
        parent, rest = split_reference(match[1], numbers)
        return f"{{{{ steps.{numbers.get(parent, parent)}.{'.'.join(rest)}"

    return map_text(value, lambda text: re.sub(r"\{\{\s*(steps(?:\.[\w-]+)+)", renumber, text))
