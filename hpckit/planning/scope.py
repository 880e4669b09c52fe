"""What each placeholder means for one task. Planning and the running task both resolve through here."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hpckit.model.params import locate
from hpckit.model.template import as_text, fill
from hpckit.records.layout import RunDir
from hpckit.records.plan import RunPlan, StepPlan

TASK_NAMES = ("index", "dir", "checkpoint", "code")
RUN_NAMES = ("label", "dir", "due", "date")


@dataclass(frozen=True)
class Scope:
    run: RunDir
    plan: RunPlan
    step: StepPlan
    index: int
    #: Gives what a finished `call` task returned. Until then, any number stands in.
    value_of: Callable[[StepPlan, int], Any] = lambda step, index: 0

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
        return self.run.task(self.step.name, self.step.tasks[self.index].key)

    @property
    def checkpoints(self) -> Path:
        task = self.step.tasks[self.index]
        return self.run.checkpoints(self.step.name, task.key, task.fingerprint)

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
        return self.index if name == "index" else self.directory if name == "dir" else str(self.checkpoints)

    def _reference(self, step: str, output: str) -> Any:
        parent = self.plan.steps[step]

        def of(index: int) -> Any:
            if output in parent.outputs:
                return Scope(self.run, self.plan, parent, index).output(output)
            return self.value_of(parent, index)

        if parent.family is None:
            return of(0)
        return of(self.index) if parent.family == self.step.family else [of(i) for i in range(len(parent.tasks))]
