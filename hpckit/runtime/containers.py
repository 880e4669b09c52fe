"""The command that runs a step's program in its image."""

from __future__ import annotations

import csv
import glob
import io
import os
import shutil
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from hpckit.model.params import is_url, locate
from hpckit.planning.transfers import locations
from hpckit.runtime.task import SCRATCH, Task

#: Stands for the image's own value of a variable, in a value that extends it.
IMAGE_VALUE = "\x1f"


def in_container(task: Task, command: Sequence[str], variables: Mapping[str, str], package: Path) -> list[str]:
    """Sets some variables of this process, which the command reads.

    Args:
        variables: those that must win over the image's. They travel under other names, since an argument can be
            seen by others on the node.
        package: hpckit's folder.
    """
    image = task.text(task.step.container)
    if not is_url(image):
        image = locate(image, Path(task.home))
    lines = []
    for name, value in variables.items():
        before, extends, after = value.partition(IMAGE_VALUE)
        os.environ[f"HPCKIT_ENV_{name}"] = os.environ[name]
        lines.append(f'{name}="$HPCKIT_ENV_{name}"')
        if extends:
            os.environ.update({f"HPCKIT_BEFORE_{name}": before, f"HPCKIT_AFTER_{name}": after.replace(IMAGE_VALUE, "")})
            extended = f'{name}="$HPCKIT_BEFORE_{name}${name}$HPCKIT_AFTER_{name}"'
            image_sets_none = f'[ "${{{name}:-$HPCKIT_ENV_{name}}}" = "$HPCKIT_ENV_{name}" ]'
            lines[-1] = f"if {image_sets_none}; then {lines[-1]}; else {extended}; fi"
        lines.append(f"export {name}")
    if lines:
        command = ["/bin/sh", "-c", "; ".join([*lines, 'exec "$@"']), "env", *command]
    return [*_runtime(task, package), image, *command]


def _runtime(task: Task, package: Path) -> list[str]:
    if task.plan.profile.container_command:
        return list(task.plan.profile.container_command)
    command = [next(filter(shutil.which, ("apptainer", "singularity")), "apptainer"), "exec"]
    if task.batch.shape.gpus_per_node:
        command.append("--rocm" if os.path.exists("/dev/kfd") else "--nv")
    own: list[str | Path] = [task.run.path, task.parents.run.path, task.plan.directory, task.home, package]
    if SCRATCH in os.environ:
        own.append(os.environ[SCRATCH])
    for path in _outermost([*own, *_inputs(task)]):
        command += _bind(str(path))
    return command


def _inputs(task: Task) -> Iterable[str]:
    """With where their links lead. For a pattern, the folder that holds all its matches."""
    scope = task.scope
    named = [scope.input(name) for name in task.step.inputs if name not in task.step.templates]
    for location in locations([named, [scope.params[name] for name in task.step.tasks.files]]):
        if is_url(location):
            continue
        path = Path(location)
        while not path.exists() and glob.has_magic(str(path)):
            path = path.parent
        if path.exists():
            yield from (str(path), str(path.resolve()))


def _outermost(paths: Iterable[str | Path]) -> list[Path]:
    """Without those that can be reached through another."""
    found: list[Path] = []
    for path in sorted(set(map(Path, paths))):
        if not any(path.is_relative_to(other) for other in found):
            found.append(path)
    return found


def _bind(path: str) -> list[str]:
    """--bind splits its value at commas and colons. --mount, which older versions lack, reads a row of CSV."""
    if not set(path) & set(',:"\\'):
        return ["--bind", path]
    row = io.StringIO()
    csv.writer(row, lineterminator="").writerow(["type=bind", f"source={path}", f"destination={path}"])
    return ["--mount", row.getvalue()]
