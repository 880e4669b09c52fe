"""Works out what a new plan changes in a run: which results it keeps, drops or takes, and why each task runs."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from hpckit.engine import resuming, reuse, sharing
from hpckit.engine.inspection import Finding, Harm, inspect
from hpckit.engine.state import RunState, derive_step
from hpckit.engine.task import State, TaskState
from hpckit.planning.scope import Scope
from hpckit.records import files
from hpckit.records.entry import Attempt
from hpckit.records.layout import RunDir
from hpckit.records.ledger import StepLedger
from hpckit.records.plan import Restart, StepPlan
from hpckit.records.recipe import Part, Recipe


@dataclass
class Changes:
    """Each is by step."""

    #: How many tasks run for each reason.
    reasons: dict[str, dict[str, int]] = field(default_factory=dict)
    #: Results that failed their check, and outputs that were edited but still stand.
    lost: dict[str, list[Attempt]] = field(default_factory=dict)
    edited: dict[str, list[Finding]] = field(default_factory=dict)
    #: The attempts whose checkpoints `--resume` goes on from.
    resumed: dict[str, list[Attempt]] = field(default_factory=dict)
    hits: dict[str, list[reuse.Hit]] = field(default_factory=dict)
    #: A run that has a result which would be taken, had it not gone on from another recipe's checkpoint.
    passed_over: dict[str, RunDir] = field(default_factory=dict)
    #: What `reuse` would take, for a step that does not have it.
    offered: dict[str, list[reuse.Hit]] = field(default_factory=dict)


def compare(state: RunState, retry: bool, resume: Mapping[str, int | None]) -> Changes:
    """Change `state`, which has the new plan and head, into the run as it will be once they are stored."""
    changes, finder = Changes(), reuse.Finder(state)
    for name, step in state.plan.steps.items():
        state.tasks[name] = derive_step(state, step)
        why = _check_results(state, step, changes)
        if name in resume:
            why |= _resume(state, step, resume[name], changes)
        why |= _restart(state, step, retry or name in resume)
        if step.reuse:
            _take_hits(state, step, finder.hits(step), changes)
        elif not any(other.reuse for other in state.plan.steps.values()):
            changes.offered[name] = finder.hits(step)
        explainer = _Explainer(state, step)
        due = (task for task in state.tasks[name] if task.due)
        changes.reasons[name] = dict(Counter(why.get(task.index) or explainer.why(task) for task in due))
    changes.passed_over = finder.passed_over
    return changes


def _check_results(state: RunState, step: StepPlan, changes: Changes) -> dict[int, str]:
    """Drop the results that a purge has harmed. Gives the reason for each such task."""
    why: dict[int, str] = {}
    unchecked = state.tasks[step.name]
    while unchecked:
        dropped = []
        for task in unchecked:
            result, end = task.result, task.success
            if result is None or end is None or end.workspace is None or not end.outputs:
                continue
            scope = Scope(state.run, state.plan, step, task.index, state.run.absolute(end.workspace.folder))
            for finding in inspect(scope, end):
                if finding.harm is Harm.CHANGED and not finding.is_shared:
                    changes.edited.setdefault(step.name, []).append(finding)
                    continue
                why[task.index] = str(finding)
                result.entry.lost.add(result.position)
                changes.lost.setdefault(step.name, []).append(result)
                dropped.append(task.index)
                break
        if dropped:
            state.tasks[step.name] = derive_step(state, step)
        unchecked = [state.tasks[step.name][index] for index in dropped]  # it may have a second result
    return why


def _resume(state: RunState, step: StepPlan, number: int | None, changes: Changes) -> dict[int, str]:
    """Let each task go on from a checkpoint that was set aside. Gives the reason for those that do."""
    resuming.require_checkpoint(state, step, number)
    why, restarts = {}, {}
    for task in state.tasks[step.name]:
        source = resuming.choose_checkpoint(state, step, task, number)
        if source:
            restarts[task.task.key] = Restart(task.history[-1].number, source.name, task.task.recipe)
            why[task.index] = "it resumes from a checkpoint"
            changes.resumed.setdefault(step.name, []).append(source)
    add_restarts(state, step, restarts)
    return why


def _restart(state: RunState, step: StepPlan, retry: bool) -> dict[int, str]:
    """Give another chance to the tasks that are to have one. Gives the reason for each."""
    why, restarts = {}, {}
    for task in state.tasks[step.name]:
        if task.awaits_resume and not resuming.can_resume(state, task):
            restarts[task.task.key] = Restart(task.history[-1].number if task.history else 0)
            why[task.index] = "the checkpoint that it was to resume from is gone"
        elif task.counted and (task.state is State.CANCELLED or (task.state is State.FAILED and retry)):
            restarts[task.task.key] = restart_of(task)
            why[task.index] = "it was cancelled" if task.state is State.CANCELLED else "it failed"
        elif task.state is State.FAILED and task.lost_its_record:
            restarts[task.task.key] = restart_of(task)
            why[task.index] = "its record is damaged"
    add_restarts(state, step, restarts)
    return why


def restart_of(task: TaskState) -> Restart:
    """With it, none of the task's attempts so far counts against its retries."""
    return replace(task.restart or Restart(0), after=task.history[-1].number)


def add_restarts(state: RunState, step: StepPlan, restarts: dict[str, Restart]) -> None:
    if restarts:
        own = {**state.head.restarts.get(step.name, {}), **restarts}
        state.records.head = replace(state.head, restarts={**state.head.restarts, step.name: own})
        state.tasks[step.name] = derive_step(state, step)


def _take_hits(state: RunState, step: StepPlan, hits: list[reuse.Hit], changes: Changes) -> None:
    if hits:
        changes.hits[step.name] = hits
        entry = sharing.reused_entry(state, step, hits, state.run.new_token())
        state.records.steps.setdefault(step.name, StepLedger()).entries[entry.batch.number] = entry
        state.tasks[step.name] = derive_step(state, step)


@dataclass
class _Explainer:
    """Says why a step's tasks have to run."""

    state: RunState
    step: StepPlan
    #: By batch number, what has changed for all of its tasks.
    _common: dict[int, list[str]] = field(default_factory=dict)

    def why(self, task: TaskState) -> str:
        if not task.history:
            return "new"
        tried = [attempt for attempt in task.history if attempt.started or attempt.succeeded] or task.history
        last = tried[-1]
        if last.provenance == task.provenance:
            return "it has not finished"
        if last.number not in self._common:
            self._common[last.number] = self._changed_parts(last) + self._changed_wholes(last)
        changed = list(self._common[last.number])
        changed += [f"the step {name}" for name in self.step.paired if self._consumed_another(task, last, name)]
        if last.recipe != task.task.recipe and last.entry.batch.step_recipe == self.step.recipe.digest:
            changed.insert(0, "an input")
        if not changed:
            changed = ["a task before it" if last.recipe == task.task.recipe else "its recipe"]
        return f"{' and '.join(changed)} changed"

    def _changed_parts(self, last: Attempt) -> list[str]:
        old = files.read_intact(self.state.run.recipe(self.step.name, last.entry.batch.step_recipe), Recipe)
        if old is None:
            return []
        return [_describe(part) for part, value in self.step.recipe.parts.items() if old.parts.get(part) != value]

    def _changed_wholes(self, last: Attempt) -> list[str]:
        changed = []
        for name in self.step.parents:
            current = tuple(task.source.name if task.source else None for task in self.state.tasks[name])
            consumed = last.entry.batch.parents.get(name, ())
            if name not in self.step.paired and (None in current or (consumed and current != consumed)):
                changed.append(f"the step {name}")
        return changed

    def _consumed_another(self, task: TaskState, last: Attempt, parent: str) -> bool:
        source, consumed = self.state.tasks[parent][task.index].source, last.entry.batch.parents.get(parent, ())
        return source is None or consumed[last.position : last.position + 1] not in ((), (source.name,))


def _describe(part: str) -> str:
    kind, _, name = part.partition(":")
    if kind != Part.VALUE:
        return f"its {kind}"
    if name in ("run.due", "run.date"):
        return "its due time"
    return name if name.startswith("run.") else f"the param {name}"
