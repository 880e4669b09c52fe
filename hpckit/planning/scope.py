"""What each placeholder means for one task. Planning and the running task both resolve through here."""

from __future__ import annotations

import os
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from hpckit.model.errors import InputError
from hpckit.model.fields import UNKNOWN, pick
from hpckit.model.params import locate
from hpckit.model.services import service_named
from hpckit.model.template import AS_FILE, as_text, fill
from hpckit.records.layout import RunDir
from hpckit.records.plan import RunPlan, StepPlan

TASK_NAMES = ("index", "dir", "checkpoint", "code", "value")
LOOP_NAMES = ("round", "previous", "previous_dir")
RUN_NAMES = ("label", "dir", "due", "date")
#: In an attempt's folder: where a command writes its value, and where its templates are filled in.
VALUE_TARGET = ".value.json"
TEMPLATES = ".inputs"


@dataclass(frozen=True)
class Result:
    """A result that a task reads."""

    #: That of its task.
    index: int
    folder: str
    value: Callable[[], Any]


#: Gives a step's result, or the list of them, as one task sees it.
Results = Callable[[str], Result | list[Result]]


@dataclass(frozen=True)
class Scope:
    run: RunDir
    plan: RunPlan
    step: StepPlan
    index: int
    #: The attempt's own folders. With none, the link to the task's current result stands in.
    folder: str | None = None
    checkpoint: str = ""
    #: Until the task runs, links stand in for its parents' folders, and UNKNOWN for their values.
    results: Results | None = None
    round: int = 0
    previous: Result | None = None

    def __call__(self, name: str) -> Any:
        if name.endswith(AS_FILE):
            return UNKNOWN  # only a running task has the file
        head, *fields = name.split(".")
        if head == "services" and service_named(name, self.step.services):
            return UNKNOWN  # its port is chosen as it starts
        if head == "steps":
            return self._reference(name)
        if head == "task" and fields[0] == "previous":
            return pick(self.previous.value(), fields[1:], name) if self.previous else None
        sections = {"outputs": self.output, "inputs": self.input, "run": self._run, "task": self._task}
        if head in sections:
            return pick(sections[head](fields[0]), fields[1:], name)
        return pick(self.params[head] if head in self.params else self.plan.params[head], fields, name)

    @cached_property
    def params(self) -> Mapping[str, Any]:
        """Its swept values."""
        return self.step.tasks.params(self.index)

    @property
    def directory(self) -> str:
        return self.folder or self.run.link(self.step.name, self.step.key_of(self.index))

    @property
    def home(self) -> Path:
        """The folder that the step's paths are relative to."""
        return Path(self.plan.directory_of(self.step))

    def text(self, template: str) -> str:
        return as_text(fill(template, self))

    def output(self, name: str) -> str:
        return os.path.normpath(f"{self.directory}/{self.text(self.step.outputs[name])}")

    def outputs(self) -> Mapping[str, str]:
        return {name: self.output(name) for name in self.step.outputs}

    def input(self, name: str) -> Any:
        if name in self.step.templates:
            return f"{self.directory}/{TEMPLATES}/{name}/{self.step.inputs[name]}"
        return self.located(self.step.inputs[name])

    def published(self, output: str) -> str:
        return locate(self.text(self.step.publish[output]), self.home)

    def located(self, template: Any) -> Any:
        """An absolute path or URL, a list of them, or None for a param that was left empty."""

        def absolute(value: Any) -> Any:
            if isinstance(value, list):
                return [absolute(item) for item in value]
            return locate(as_text(value), self.home) if as_text(value) else None

        return absolute(fill(template, self))

    def _run(self, name: str) -> str:
        plan = self.plan
        return {"label": plan.label, "dir": str(self.run.path), "due": plan.due, "date": plan.due[:10]}[name]

    def _task(self, name: str) -> Any:
        match name:
            case "code":
                return str(self.run.code(self.step.code) if self.step.code else self.home)
            case "dir":
                return self.directory
            case "value":
                return f"{self.directory}/{VALUE_TARGET}"
            case "previous_dir":
                return self.previous.folder if self.previous else None
        return {"index": self.index, "checkpoint": self.checkpoint, "round": self.round}[name]

    def _reference(self, name: str) -> Any:
        step, (what, *fields) = split_reference(name, self.plan.steps)
        parent = self.plan.steps[step]

        def of(result: Result) -> Any:
            theirs = Scope(self.run, self.plan, parent, result.index, result.folder)
            if what in parent.outputs:
                return theirs.output(what)
            return theirs.params if what == "params" else result.value()

        if self.results is None:
            return self._stand_in(parent, what)
        found = self.results(step)
        return pick([of(result) for result in found] if isinstance(found, list) else of(found), fields, name)

    def _stand_in(self, parent: StepPlan, what: str) -> Any:
        edge = next(edge for edge in self.step.edges if edge.parent == parent.name)
        one = f"{self.run.link(parent.name, '')}/{what}" if what in parent.outputs else UNKNOWN
        return one if self.plan.join(self.step, edge).is_single else [one]


def split_reference(name: str, steps: Collection[str]) -> tuple[str, list[str]]:
    """The step in `steps.STEP.REST`, and the rest's words. The name of a step from another file has dots of its own."""
    words = name.split(".")[1:]
    for length in range(len(words), 0, -1):
        if ".".join(words[:length]) in steps:
            return ".".join(words[:length]), words[length:]
    return ".".join(words[: max(len(words) - 1, 1)]), words[1:][-1:]


def is_value(name: str, steps: Mapping[str, StepPlan]) -> bool:
    """Whether a placeholder stands for what an earlier task gave or was given, and not for a path of the run."""
    if not name.startswith("steps."):
        return name.split(".")[:2] == ["task", "previous"]
    step, rest = split_reference(name, steps)
    return rest[0] not in steps[step].outputs


def lines_of(value: Any, name: str) -> str:
    """The text of `{{ name | file }}`."""
    lines = [as_text(item) for item in (value if isinstance(value, list) else [value])]
    if any("\n" in line for line in lines):
        raise InputError(f"an item of {{{{ {name} }}}} has a line break", f"Pass it as {{{{ {name} | json }}}}.")
    return "".join(f"{line}\n" for line in lines)
