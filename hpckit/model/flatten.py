"""Replaces each step that has `use` by the steps of that workflow, so that planning meets ordinary steps only."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from hpckit.model.binding import Use
from hpckit.model.errors import InputError, suggest
from hpckit.model.inlining import inline, step_named
from hpckit.model.loading import MAX_DEPTH, current_file, too_deep
from hpckit.model.origin import Used
from hpckit.model.params import locate
from hpckit.model.swept import swept_by
from hpckit.model.template import names_in
from hpckit.model.textfile import missing_file
from hpckit.model.where import Where

if TYPE_CHECKING:
    from hpckit.model.workflow import Step, Workflow

#: In a workflow, once those that it uses are counted.
MAX_STEPS = 5000
#: In bytes. A step's name is also a folder's.
MAX_NAME = 200

Loader = Callable[[Path], "Workflow"]
Checker = Callable[["Step", Where], "Step"]


def flatten(workflow: Workflow, load: Loader, plain: Checker) -> Mapping[str, Step]:
    """The steps that `workflow` is to have. `plain` checks a step, and gives every key its one plain form."""
    flattener = _Flattener(workflow, load, plain)
    if "HPCKIT_TASK_DIR" in os.environ and current_file() is None:
        return _Deferred(flattener.flatten)
    return flattener.flatten()


class _Deferred(Mapping[str, "Step"]):
    """Steps that are worked out when they are first needed.

    A task imports the Python file that defines its function, and so builds that file's workflow again. It has no use
    for it, and may run where the files under `use` cannot be found.
    """

    def __init__(self, build: Callable[[], dict[str, Step]]) -> None:
        self.build = build

    @cached_property
    def steps(self) -> dict[str, Step]:
        return self.build()

    def __getitem__(self, name: str) -> Step:
        return self.steps[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.steps)

    def __len__(self) -> int:
        return len(self.steps)


class _Flattener:
    def __init__(self, workflow: Workflow, load: Loader, plain: Checker) -> None:
        self.workflow = workflow
        self.written = dict(workflow.steps)
        self.places = {name: workflow.where_of(name) for name in workflow.steps}
        self.plain = plain
        self.load = load
        #: By the name of a step with `use`. One may refer to a later one, so each is made when it is first needed.
        self.inlined: dict[str, dict[str, Step]] = {}
        self.under_way: list[str] = []

    def flatten(self) -> dict[str, Step]:
        steps: dict[str, Step] = {}
        for name in self.written:
            steps |= self.steps_of(name)
            if self.inlined and len(steps) > MAX_STEPS:
                cause = f"with what it uses, the workflow is past the limit of {MAX_STEPS:,} steps"
                raise self.places[name].error(cause, "Sweep one `use` step in place of many.")
        self.check_param_names()
        return {name: self.with_parents(name, step) for name, step in steps.items()}

    def steps_of(self, name: str) -> dict[str, Step]:
        """What the step that was written under this name stands for."""
        if name not in self.written:
            return {other: step for other, step in self.written.items() if other.startswith(f"{name}.")}
        if self.written[name].use is None:
            return {name: self.written[name]}
        if name in self.under_way:
            cycle = " -> ".join([*self.under_way[self.under_way.index(name) :], name])
            raise self.places[name].error(f"the steps form a cycle: {cycle}", "Remove one reference or each.")
        if name not in self.inlined:
            self.under_way.append(name)
            self.inlined[name] = self.inline(name)
            self.under_way.pop()
        return self.inlined[name]

    def find(self, name: str) -> tuple[Step, Path] | None:
        step = self.steps_of(name.partition(".")[0]).get(name)
        if step is None:
            return None
        if isinstance(step.origin, Used):
            return step, step.origin.directory
        return step, self.workflow.directory

    def inline(self, name: str) -> dict[str, Step]:
        step, where, outer = self.written[name], self.places[name], self.workflow
        inner = self.used_workflow(step, where / "use")
        if step.by is not None and step.each is None:
            raise (where / "by").error("`by` groups the tasks of another step", "Name that step with `each`.")
        for reference, at in names_in(step.with_, where / "with"):
            if reference.startswith("steps."):
                self.check_reference(reference, at)
        use = Use(name, step, where, outer.directory, outer.params, swept_by(step, outer.directory, self.find, {}))
        steps = inline(use, inner, outer, lambda reference: self.check_reference(reference, where / "with"))
        for full in steps:
            if full.count(".") > MAX_DEPTH:
                raise too_deep(str(where / "use"))
            if len(full.encode()) > MAX_NAME:
                raise where.error(f"the name {full} is longer than the limit of {MAX_NAME} bytes", "Use shorter names.")
        return steps

    def used_workflow(self, step: Step, where: Where) -> Workflow:
        if not isinstance(step.use, str | os.PathLike):
            assert step.use is not None
            return step.use
        file = Path(locate(os.fspath(step.use), self.workflow.directory))
        if not os.path.exists(file):
            raise missing_file(file, str(where))
        try:
            return self.load(file)
        except InputError as error:
            raise InputError(error.cause, error.remedy, error.place or str(where)) from error.__cause__

    def check_reference(self, reference: str, where: Where) -> str:
        """The step that it refers to. The planner would report an error in it at a line of the used file."""
        first = reference.split(".")[1]
        steps = self.steps_of(first)
        name = step_named(reference, steps)
        if not steps:
            raise where.error(f"there is no step '{first}'", suggest(first, self.written))
        if name is None:
            wanted = ".".join(reference.split(".")[1:3])
            raise where.error(f"{{{{ {reference} }}}} names no step of '{first}'", suggest(wanted, steps))
        output = reference.removeprefix(f"steps.{name}").removeprefix(".").partition(".")[0]
        offered = [*steps[name].outputs, "value", "params"]
        if output not in offered:
            raise where.error(f"the step '{name}' has no output '{output}'", suggest(output, offered))
        return name

    def with_parents(self, name: str, step: Step) -> Step:
        """The step, with all the steps of a used workflow in place of its name under `after`."""
        where = step.origin.where if isinstance(step.origin, Used) else self.places[name]
        if step.each is not None and self.steps_under(step.each):
            remedy = f"Name one of its steps: {', '.join(self.steps_under(step.each))}."
            raise (where / "each").error(f"'{step.each}' stands for a whole workflow", remedy)
        after: list[str] = []
        for entry in step.after:
            for other in [entry] if "{{" in entry else entry.split():
                after += self.steps_under(other) or [other]
        return self.plain(replace(step, after=tuple(dict.fromkeys(after))), where)

    def steps_under(self, name: str) -> list[str]:
        if name in self.written and self.written[name].use is None:
            return []
        return [other for other in self.steps_of(name.partition(".")[0]) if other.startswith(f"{name}.")]

    def check_param_names(self) -> None:
        taken = set(self.workflow.params)
        for name, steps in self.inlined.items():
            origin = next(iter(steps.values())).origin
            assert isinstance(origin, Used)
            for param in origin.params:
                if param in taken:
                    cause = f"this step needs the name '{param}' for one of its params, and that name is taken"
                    raise self.places[name].error(cause, "Rename the step, or the param that has this name.")
                taken.add(param)
