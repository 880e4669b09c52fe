"""Checks a step against its tasks' values, so that a mistake does not wait a day in the queue."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from hpckit.model.errors import suggest
from hpckit.model.fields import UNKNOWN
from hpckit.model.flow import is_true
from hpckit.model.params import is_url
from hpckit.model.services import service_named
from hpckit.model.shell import fill_command
from hpckit.model.template import Placeholder, fill, names_in, split
from hpckit.model.units import MIB, human_size
from hpckit.model.where import Where
from hpckit.planning import transfers
from hpckit.planning.scope import Scope, is_value, split_reference
from hpckit.planning.written import head_of
from hpckit.records.layout import RunDir, new_workspace
from hpckit.records.plan import RunPlan, StepPlan
from hpckit.records.tasks import TaskSet, slug

#: What Linux lets a program's arguments take, with the usual stack limit of 8 MiB.
MAX_ARGUMENTS = 2 * MIB
#: A command of the shell's own, which takes any number of words, as the last one of a text.
_BUILTIN = re.compile(r"(?:^|[\n;&|({]|\b(?:do|then|else)\b)\s*(?:for|echo|printf|set|\w+\+?=\()(?:\\\n|[^\n;&|])*$")


@dataclass(frozen=True)
class Sample:
    """A step whose tasks are visited only as far as they differ. `where` is the step."""

    run: RunDir
    plan: RunPlan
    step: StepPlan
    where: Where

    def scope(self, index: int) -> Scope:
        return Scope(self.run, self.plan, self.step, index, self.run.link(self.step.name, ""))

    def names(self, template: object) -> set[str]:
        """The template's placeholders, with those of the inputs and outputs that it names."""
        names = {name for name, _ in names_in(template, self.where)}
        for section, paths in (("inputs", self.step.inputs), ("outputs", self.step.outputs)):
            named = [paths[name.split(".")[1]] for name in names if head_of(name) == section]
            names |= {name for name, _ in names_in(named, self.where)}
        return names

    def is_known(self, template: object) -> bool:
        """Whether its values are all there yet."""
        params = self.step.tasks.params(0)
        return all(params.get(head_of(name)) is not UNKNOWN for name in self.names(template))

    def combinations(self, template: object) -> Iterator[Scope]:
        """One scope for each way in which the template is filled in."""
        tasks = self.step.tasks
        return map(self.scope, tasks.along(tasks.axes_of(self.names(template))))

    def values(self, template: object) -> Iterator[Scope]:
        """Scopes in which each value that the template uses occurs, though not each combination."""
        tasks = self.step.tasks
        axes = tasks.axes_of(self.names(template) - {"task.index"})
        return map(self.scope, dict.fromkeys([0, *(index for axis in axes for index in tasks.along([axis]))]))


def check_values(sample: Sample) -> None:
    step, where = sample.step, sample.where
    _check_fields(sample)
    for name, template in step.outputs.items():
        for scope in sample.values(template):
            path = scope.text(template)
            if not path or os.path.isabs(path) or os.path.normpath(path).split(os.sep)[0] == "..":
                wanted = "a path inside the task's own directory, such as result.dat"
                raise (where / "outputs" / name).expected(wanted, path)
    if step.kind == "run":
        with (where / "run").blame():
            for scope in sample.values(step.action):
                fill_command(step.action, partial(_known_now, scope))
    elif transfers.is_transfer(step) and sample.is_known([step.action, step.args]):
        for scope in sample.combinations([step.action, step.args]):
            transfers.check_transfer(scope, where)
    for scope in sample.values(step.inputs) if step.scratch else ():
        transfers.check_scratch(scope, where / "scratch")
    if not step.conditions:
        for scope in sample.values(step.when):
            (where / "when").parse(is_true, fill(step.when, scope))


def _check_fields(sample: Sample) -> None:
    step = sample.step
    keys = {"args": step.args, "env": step.env, "inputs": step.inputs, "outputs": step.outputs, "when": step.when}
    keys |= {step.kind: step.action, "publish": step.publish}
    found = [found for key, value in keys.items() for found in names_in(value, sample.where / key)]
    found += names_in(step.templates, sample.where / "inputs")
    for name, at in found:
        if "." in name and head_of(name) not in ("steps", "task", "run"):
            with at.blame():
                for scope in sample.values(f"{{{{ {name} }}}}"):
                    scope(name)


def _known_now(scope: Scope, name: str) -> Any:
    """Some places in a command cannot take every value."""
    is_late = head_of(name) in ("steps", "task", "run", "inputs", "outputs") or service_named(name, scope.step.services)
    return 0 if is_late else scope(name)


def check_outputs_named(step: StepPlan, where: Where) -> None:
    """Of `temporary` and `publish`. `where` is the step."""
    for key, names in (("temporary", step.temporary), ("publish", step.publish)):
        for name in names:
            if name not in step.outputs:
                remedy = suggest(name, step.outputs) if step.outputs else "Declare it under outputs."
                raise (where / key).error(f"the step has no output '{name}'", remedy)
    for name in step.temporary:
        if name in step.publish:
            raise (where / "temporary").error(f"the output {name} is published too", "Take it out of one of the two.")
        own = os.path.normpath(step.outputs[name])
        for other, path in step.outputs.items():
            if other != name and (own == "." or f"{os.path.normpath(path)}/".startswith(f"{own}/")):
                cause = f"deleting {name} would delete the output {other} too"
                raise (where / "temporary").error(cause, "Give each a path of its own.")


def publish_targets(sample: Sample) -> Iterator[tuple[str, Where]]:
    """Each path under `publish`, with its key. Two tasks cannot have the same."""
    tasks, seen = sample.step.tasks, set()
    for output, template in sample.step.publish.items():
        where = sample.where / "publish" / output
        axes = tasks.axes_of(sample.names(template))
        same = [
            name
            for number, axis in enumerate(tasks.axes)
            if number not in axes and len(axis) > 1
            for name in axis.names
        ]
        for scope in sample.combinations(template):
            target = scope.published(output)
            if is_url(target) or not scope.text(template):
                raise where.expected("a path, such as results/plot.png; a step of hpckit:export uploads", target)
            if Path(target).is_relative_to(sample.run.path.parent):
                raise where.error(f"{target} lies among the runs", "Publish to a folder of your own.")
            if same or target in seen:
                names = _telling([name for name in same or tasks.names if name in tasks.names], tasks)
                raise where.error(f"several tasks would publish {target}", f"Put {names or 'a name'} into the path.")
            seen.add(target)
            yield target, where


def check_late_targets(sample: Sample) -> None:
    """Of a step whose tasks are not known yet."""
    late, tasks = sample.step.late, sample.step.tasks
    for output, template in sample.step.publish.items() if late and late.bound > 1 else ():
        if not tasks.axes_of(sample.names(template)):
            names = _telling(tasks.names, tasks) or "a swept name"
            raise (sample.where / "publish" / output).error(
                "all its tasks would have this path", f"Put {names} into it."
            )


def _telling(names: Sequence[str], tasks: TaskSet) -> str:
    """The placeholders that tell tasks apart in a path."""
    return " and ".join(f"{{{{ {name}{'.name' if name in tasks.files else ''} }}}}" for name in names)


def check_length(sample: Sample) -> None:
    """A program cannot be started with all the paths of a large gather."""
    step, before = sample.step, ""
    for part in split(step.action) if step.kind == "run" else ():
        if not isinstance(part, Placeholder):
            before += part
            continue
        if part.name.startswith("steps.") and not part.filter and not _BUILTIN.search(before):
            count, size = _gathered(sample, part.name)
            if size > MAX_ARGUMENTS:
                cause = f"{{{{ {part.name} }}}} is {count:,} paths, {human_size(size)}: too long for a command line"
                remedy = f"Write {{{{ {part.name} | file }}}}, which is a file with one path on each line."
                raise (sample.where / "run").error(cause, remedy)
        before += "x"


def _gathered(sample: Sample, name: str) -> tuple[int, int]:
    """About how many paths a reference gives, and how many bytes of a program's arguments they take."""
    plan, step = sample.plan, sample.step
    parent_name, (output, *fields) = split_reference(name, plan.steps)
    parent = plan.steps[parent_name]
    if fields or is_value(name, plan.steps) or parent.late or step.late:
        return 0, 0
    join = plan.join(step, next(edge for edge in step.edges if edge.parent == parent_name))
    groups = len(list(parent.tasks.along(parent.tasks.axes_of(join.shared))))
    count = len(parent.tasks) // max(groups, 1)
    if count < 2:
        return 0, 0
    folder = new_workspace(parent_name, slug(parent.tasks.params(0)), "1", "0" * 8).folder
    path = Scope(sample.run, plan, parent, 0, sample.run.absolute(folder)).output(output)
    return count, count * (len(os.fsencode(path)) + 9)  # a pointer, and the end of the string
