"""Finds identical results in the user's other runs. A result is found by its provenance, so no data is read."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from hpckit.engine.inspection import inspect
from hpckit.engine.naming import is_same_project
from hpckit.engine.state import RunState
from hpckit.engine.task import State, TaskState, acts_elsewhere
from hpckit.model.errors import HpckitError
from hpckit.planning.scope import Scope
from hpckit.records import files, ledger, results, revisions
from hpckit.records.attempt import VALUE_FILE, End, Outcome, Workspace
from hpckit.records.entry import Attempt
from hpckit.records.finding import list_runs
from hpckit.records.layout import RunDir
from hpckit.records.plan import StepPlan


@dataclass(frozen=True)
class Offer:
    """A result of another run."""

    run: RunDir
    attempt: Attempt
    end: End
    workspace: Workspace
    gpu_hours: float

    @property
    def folder(self) -> str:
        return self.run.absolute(self.workspace.folder)

    @property
    def standing(self) -> End:
        """Its end, without the temporary outputs that were deleted."""
        return self.attempt.without_freed(self.end)


@dataclass(frozen=True)
class Hit:
    task: TaskState
    offer: Offer


@dataclass
class Finder:
    """Finds hits for one plan. No result is taken twice, so that replicas which share a recipe stay independent."""

    state: RunState
    #: By step, a run whose result was left because it went on from another recipe's checkpoint.
    passed_over: dict[str, RunDir] = field(default_factory=dict)
    _taken: set[str] = field(default_factory=set)

    def hits(self, step: StepPlan) -> list[Hit]:
        """For the step's tasks that would have to run, and whose parents have their results."""
        wanting = [task for task in self.state.tasks[step.name] if _may_take(task)]
        if wanting:
            self._note_taken(step)
        hits: list[Hit] = []
        for run, name in self._steps_by_recipe.get(step.recipe.digest, ()) if wanting else ():
            if not self._sees_the_same_files(run, step):
                continue
            offers = _offers(run, name, step)
            # A task with the same swept values has the first choice.
            for same_key in (True, False):
                found = list(self._match(step, wanting, offers, same_key))
                served = {hit.task.index for hit in found}
                wanting = [task for task in wanting if task.index not in served]
                hits += found
            if not wanting:
                break
        return sorted(hits, key=lambda hit: hit.task.index)

    def may_have_hits(self, step: StepPlan) -> bool:
        return step.recipe.digest in self._steps_by_recipe

    def _note_taken(self, step: StepPlan) -> None:
        """A result that was lost here is not taken back, since its children may have read it while it was damaged."""
        for entry in self.state.records.ledger(step.name).entries.values():
            positions = set(entry.positions) - entry.removed
            self._taken.update(map(entry.batch.result_id, positions | entry.lost))

    @cached_property
    def _steps_by_recipe(self) -> dict[str, list[tuple[RunDir, str]]]:
        """The steps of the user's other runs, latest first, and those that this run had under other names."""
        found: dict[str, list[tuple[RunDir, str]]] = {}
        for run in reversed(list_runs(self.state.run.path.parent)):
            for name in sorted(files.list_folder(run.recipes)) if _is_own(run) else ():
                recipe, _, step = name.removesuffix(".json").partition(".")
                if run != self.state.run or step not in self.state.plan.steps:
                    found.setdefault(recipe, []).append((run, step))
        return found

    def _sees_the_same_files(self, run: RunDir, step: StepPlan) -> bool:
        """A program may open any file of its project. Only a stage is known to read nothing but its source."""
        if step.kind == "stage":
            return True
        plan = revisions.find_plan(run)
        return plan is not None and is_same_project(run.path.parent, plan.directory, self.state.plan.directory)

    def _match(
        self, step: StepPlan, tasks: Sequence[TaskState], offers: Sequence[Offer], same_key: bool
    ) -> Iterator[Hit]:
        """Unless it is by key, the swept names that both have must be alike: replica 2 is not replica 3."""
        wanted = {task.provenance for task in tasks}
        by_values: dict[tuple[str | None, str], list[Offer]] = {}
        variants: set[tuple[str, ...]] = set()
        for offer in reversed([offer for offer in offers if offer.attempt.provenance in wanted]):
            if same_key:
                by_values.setdefault((offer.attempt.provenance, offer.attempt.key), []).append(offer)
            elif (theirs := _swept_values(offer)) is not None:
                names = tuple(name for name in step.tasks.names if name in theirs)
                variants.add(names)
                by_values.setdefault((offer.attempt.provenance, _values(names, theirs)), []).append(offer)
        for task in tasks:
            keys = [task.task.key] if same_key else [_values(names, task.task.params) for names in sorted(variants)]
            for key in keys:
                usable = self._pop_usable(step, task, by_values.get((task.provenance, key), []))
                if usable:
                    yield Hit(task, usable)
                    break

    def _pop_usable(self, step: StepPlan, task: TaskState, offers: list[Offer]) -> Offer | None:
        while offers:
            offer = offers.pop()
            if offer.attempt.resumed:
                self.passed_over.setdefault(step.name, offer.run)  # it is not what this recipe alone gives
            elif offer.attempt.result_id not in self._taken and _is_sound(self.state, step, task, offer):
                self._taken.add(offer.attempt.result_id)
                return offer
        return None


def _is_own(run: RunDir) -> bool:
    try:
        return run.path.stat().st_uid == os.getuid()
    except FileNotFoundError:
        return False


def _may_take(task: TaskState) -> bool:
    has_failed = task.state is State.FAILED and bool(task.counted)
    return (task.due or has_failed) and task.provenance is not None and not task.awaits_resume and not task.floor


def _offers(run: RunDir, name: str, step: StepPlan) -> list[Offer]:
    """The results of one step of another run."""
    try:
        entries = [e for e in ledger.read_step(run, name).entries.values() if e.batch.step_recipe == step.recipe.digest]
        # It is not worth listing a folded sweep just to say what `reuse` would take.
        entries = [entry for entry in entries if step.reuse or entry.batch.tasks is None]
        attempts = [attempt for entry in entries for attempt in ledger.refresh(run, entry).attempts()]
    except (HpckitError, OSError):
        return []  # it is being removed, or a newer hpckit wrote it
    head = revisions.find_head(run)
    floor = head.floors.get(name, 0) if head else 0
    offers = []
    hours: dict[tuple[str, str], float] = {}
    for attempt in attempts:
        end, batch, line = attempt.end, attempt.entry.batch, (attempt.provenance, attempt.key)
        if end and end.outcome in (Outcome.PAUSED, Outcome.SUCCEEDED):
            held = batch.shape.gpus_held / batch.shape.slots * end.seconds / 3600
            hours[line] = hours.get(line, 0) + (batch.reused[attempt.position].gpu_hours if batch.reused else held)
        if (
            end
            and end.workspace
            and attempt.has_result
            and attempt.number > floor
            and not acts_elsewhere(attempt, step)
        ):
            offers.append(Offer(run, attempt, end, end.workspace, hours.pop(line)))
    return offers


def _swept_values(offer: Offer) -> Mapping[str, Any] | None:
    """None if its plan cannot be read."""
    batch = offer.attempt.entry.batch
    try:
        tasks = revisions.read_plan_of(offer.run, batch).steps[batch.step].tasks
    except HpckitError:
        return None
    if not len(tasks):
        return None  # it was reused before the step was expanded
    return tasks.params(batch.indices[offer.attempt.position])


def _values(names: Sequence[str], params: Mapping[str, Any]) -> str:
    return repr([(name, params[name]) for name in names])


def _is_sound(state: RunState, step: StepPlan, task: TaskState, offer: Offer) -> bool:
    """Whether its files are as they were made, and it would outlive its run."""
    if offer.end.input_changed or any(
        inspect(Scope(state.run, state.plan, step, task.index, offer.folder), offer.standing)
    ):
        return False
    value = offer.end.value
    if VALUE_FILE in offer.end.outputs:
        value = results.read_value(offer.run, offer.end)
    else:
        value = rebased(value, offer.folder, "")
    if json.dumps(f"/{offer.run.name}/")[1:-1] in json.dumps(value):
        return False
    return not any(_links_into_run(offer))


def _links_into_run(offer: Offer) -> Iterator[bool]:
    """For each symbolic link among its files, whether that would lead nowhere once its own run is gone."""
    for parent, folders, names in os.walk(offer.folder):
        for path in filter(os.path.islink, (os.path.join(parent, name) for name in (*folders, *names))):
            target = os.readlink(path)
            if os.path.isabs(target):
                yield Path(os.path.realpath(target)).is_relative_to(os.path.realpath(offer.run.path))
            else:
                yield not Path(os.path.normpath(os.path.join(parent, target))).is_relative_to(offer.folder)


def rebased(value: Any, old: str, new: str) -> Any:
    """A value in which the paths of one folder name another."""
    return json.loads(json.dumps(value).replace(json.dumps(old)[1:-1], json.dumps(new)[1:-1]))
