"""What each placeholder means for one task. Planning and the running task both resolve through here."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from hpckit.model.params import locate
from hpckit.model.template import as_text, fill
from hpckit.records.layout import RunDir
from hpckit.records.plan import RunPlan, StepPlan

TASK_NAMES = ("index", "dir", "checkpoint", "code")
RUN_NAMES = ("label", "dir", "due", "date")


class Results(Protocol):
    """The results that a running task consumes."""

    def folder(self, step: StepPlan, index: int) -> str: ...

    def value(self, step: StepPlan, index: int) -> Any: ...


@dataclass(frozen=True)
class Scope:
    run: RunDir
    plan: RunPlan
    step: StepPlan
    index: int
    #: The attempt's own folders. With none, the link to the task's current result stands in.
    folder: str | None = None
    checkpoint: str = ""
    #: Until the task runs, links stand in for its parents' folders, and any number for their values.
    parents: Results | None = None

    def __call__(self, name: str) -> Any:
        head, _, rest = name.partition(".")
        if head == "steps":
            return self._reference(*rest.split("."))
        if head == "outputs":
            return self.output(rest)
        if head == "inputs":
            return self.input(rest)
        if head == "run":
            plan = self.plan
            return {"label": plan.label, "dir": str(self.run.path), "due": plan.due, "date": plan.due[:10]}[rest]
        if head == "task":
            return self._task(rest)
        own = self.step.tasks[self.index].params
        return own[name] if name in own else self.plan.params[name]

    @property
    def directory(self) -> str:
        return self.folder or self.run.link(self.step.name, self.step.tasks[self.index].key)

    def text(self, template: str) -> str:
        return as_text(fill(template, self))

    def output(self, name: str) -> str:
        return os.path.normpath(f"{self.directory}/{self.text(self.step.outputs[name])}")

    def outputs(self) -> Mapping[str, str]:
        return {name: self.output(name) for name in self.step.outputs}

    def input(self, name: str) -> Any:
        return self.located(self.step.inputs[name])

    def located(self, template: Any) -> Any:
        """An absolute path or URL, a list of them, or None for a param that was left empty."""

        def absolute(value: Any) -> Any:
            if isinstance(value, list):
                return [absolute(item) for item in value]
            return locate(as_text(value), Path(self.plan.directory)) if as_text(value) else None

        return absolute(fill(template, self))

    def _task(self, name: str) -> Any:
        if name == "code":
            return str(self.run.code(self.step.code)) if self.step.code else self.plan.directory
        return {"index": self.index, "dir": self.directory, "checkpoint": self.checkpoint}[name]

    def _reference(self, step: str, output: str) -> Any:
        parent = self.plan.steps[step]

        def of(index: int) -> Any:
            if output in parent.outputs:
                folder = self.parents.folder(parent, index) if self.parents else None
                return Scope(self.run, self.plan, parent, index, folder).output(output)
            return self.parents.value(parent, index) if self.parents else 0

        if parent.family is None:
            return of(0)
        return of(self.index) if parent.family == self.step.family else [of(i) for i in range(len(parent.tasks))]
