"""Finds identical results in the user's other runs, and takes them by hard link.

A result is found by its provenance, so no data is read. Each run has names of its own for the files, so removing one
run harms no other.
"""

from __future__ import annotations

import json
import os
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from hpckit.engine.inspection import inspect
from hpckit.engine.state import RunState, State, TaskState, acts_elsewhere
from hpckit.model.errors import HpckitError
from hpckit.planning.scope import Scope
from hpckit.records import files, ledger, results, revisions
from hpckit.records.attempt import VALUE_FILE, End, Outcome, Workspace
from hpckit.records.batch import Batch, Reused
from hpckit.records.entry import Attempt, Entry
from hpckit.records.finding import list_runs
from hpckit.records.layout import RunDir, new_workspace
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


@dataclass(frozen=True)
class Hit:
    task: TaskState
    offer: Offer


@dataclass
class Finder:
    """Finds hits for one plan. No result is taken twice, so that replicas which share a recipe stay independent."""

    state: RunState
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

    def _note_taken(self, step: StepPlan) -> None:
        """A result that was lost here is not taken back, since its children may have read it while it was damaged."""
        for entry in self.state.records.ledger(step.name).entries.values():
            positions = set(range(len(entry.batch.keys))) - entry.removed
            self._taken.update(map(entry.batch.result_id, positions | entry.lost))

    @cached_property
    def _steps_by_recipe(self) -> dict[str, list[tuple[RunDir, str]]]:
        """The steps of the user's other runs, latest first."""
        found: dict[str, list[tuple[RunDir, str]]] = {}
        for run in reversed(list_runs(self.state.run.path.parent)):
            if run.path != self.state.run.path and os.stat(run.path).st_uid == os.getuid():
                for name in sorted(files.list_folder(run.recipes)):
                    recipe, _, step = name.removesuffix(".json").partition(".")
                    found.setdefault(recipe, []).append((run, step))
        return found

    def _sees_the_same_files(self, run: RunDir, step: StepPlan) -> bool:
        """What a step reads untracked is at least the same file, within one project."""
        if not step.unseen:
            return True
        plan = revisions.find_plan(run)
        return plan is not None and (plan.directory == self.state.plan.directory or not os.path.isdir(plan.directory))

    def _match(
        self, step: StepPlan, tasks: Sequence[TaskState], offers: dict[str, dict[str, Offer]], same_key: bool
    ) -> Iterator[Hit]:
        for task in tasks:
            by_key = offers.get(task.provenance or "", {})
            keys = [task.task.key] if same_key else [key for key, offer in by_key.items() if _agrees(offer, task)]
            for key in keys:
                offer = by_key.pop(key, None)
                if offer and offer.attempt.result_id not in self._taken and _is_sound(self.state, step, task, offer):
                    self._taken.add(offer.attempt.result_id)
                    yield Hit(task, offer)
                    break


def _may_take(task: TaskState) -> bool:
    return (task.due or task.state is State.FAILED) and task.provenance is not None and not task.awaits_resume


def _offers(run: RunDir, name: str, step: StepPlan) -> dict[str, dict[str, Offer]]:
    """The results of one step of another run, by provenance and key."""
    try:
        entries = [e for e in ledger.read_step(run, name).entries.values() if e.batch.step_recipe == step.recipe.digest]
        attempts = [attempt for entry in entries for attempt in ledger.refresh(run, entry).attempts()]
    except (HpckitError, OSError):
        return {}  # it is being removed, or a newer hpckit wrote it
    offers: dict[str, dict[str, Offer]] = {}
    hours: dict[tuple[str, str], float] = {}
    for attempt in attempts:
        end, batch, line = attempt.end, attempt.entry.batch, (attempt.provenance, attempt.key)
        if end and end.outcome in (Outcome.PAUSED, Outcome.SUCCEEDED):
            held = batch.shape.gpus_per_node * batch.shape.nodes * end.seconds / 3600
            hours[line] = hours.get(line, 0) + (batch.reused[attempt.position].gpu_hours if batch.reused else held)
        # What went on from another recipe's checkpoint is not what this recipe alone gives.
        if end and end.workspace and attempt.has_result and not attempt.resumed and not acts_elsewhere(attempt, step):
            offer = Offer(run, attempt, end, end.workspace, hours.pop(line))
            offers.setdefault(attempt.provenance, {})[attempt.key] = offer
    return offers


def _agrees(offer: Offer, task: TaskState) -> bool:
    """Whether the swept names that both have are alike. Replica 2 does not stand in for replica 3."""
    batch = offer.attempt.entry.batch
    try:
        theirs = (
            revisions.read_plan(offer.run, batch.plan).steps[batch.step].tasks[batch.indices[offer.attempt.position]]
        )
    except HpckitError:
        return False
    return all(theirs.params.get(name, value) == value for name, value in task.task.params.items())


def _is_sound(state: RunState, step: StepPlan, task: TaskState, offer: Offer) -> bool:
    """Whether its files are as they were made, and it would outlive its run."""
    if any(inspect(Scope(state.run, state.plan, step, task.index, offer.folder), offer.end)):
        return False
    value = offer.end.value
    if VALUE_FILE in offer.end.outputs:
        value = results.read_value(offer.run, offer.end)
    else:
        value = _rebased(value, offer.folder, "")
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


def _rebased(value: Any, old: str, new: str) -> Any:
    """A value in which the paths of one folder name another."""
    return json.loads(json.dumps(value).replace(json.dumps(old)[1:-1], json.dumps(new)[1:-1]))


def reused_entry(state: RunState, step: StepPlan, hits: Sequence[Hit], token: str) -> Entry:
    """The batch that gives these tasks their results. It needs no job."""
    reused = []
    for hit in hits:
        offer = hit.offer
        own = new_workspace(step.name, hit.task.task.key, "reused", token)
        own = replace(own, has_files=offer.workspace.has_files, has_checkpoint=offer.workspace.has_checkpoint)
        value = _rebased(offer.end.value, offer.folder, state.run.absolute(own.folder))
        end = replace(offer.end, workspace=own, value=value)
        reused.append(Reused(offer.run.name, offer.attempt.result_id, end, offer.gpu_hours))
    batch = Batch(
        step=step.name,
        number=state.records.next_number(step.name),
        token=token,
        revision=state.head.revision,
        plan=state.head.plan,
        step_recipe=step.recipe.digest,
        indices=tuple(hit.task.index for hit in hits),
        keys=tuple(hit.task.task.key for hit in hits),
        recipes=tuple(hit.task.task.recipe for hit in hits),
        provenances=tuple(hit.offer.attempt.provenance for hit in hits),
        shape=hits[0].offer.attempt.entry.batch.shape,
        reused=tuple(reused),
        jobs=0,
        created=state.head.submitted,
    )
    ends = {position: own.end for position, own in enumerate(reused)}
    return Entry(state.run.batch(step.name, batch.number), batch, ends=ends)


def take(state: RunState, step: StepPlan, hits: Sequence[Hit]) -> None:
    """Link the files, and then record the results with one claim. One that has gone meanwhile is computed."""
    run, token = state.run, state.run.new_token()
    linked = [
        hit for hit in hits if _link(state, step, hit, new_workspace(step.name, hit.task.task.key, "reused", token))
    ]
    if not linked:
        return
    batch = reused_entry(state, step, linked, token).batch
    restarts = state.head.restarts.get(step.name, {}).values()
    number = max(ledger.read_step(run, step.name).last_number, *(restart.after for restart in restarts), 0)
    while True:
        number += 1
        run.make(run.batch(step.name, number).path)
        if files.claim(run.batch(step.name, number).record, replace(batch, number=number)):
            return


def _link(state: RunState, step: StepPlan, hit: Hit, own: Workspace) -> bool:
    run, offer = state.run, hit.offer
    pairs = [(offer.workspace.folder, own.folder)] if offer.workspace.has_files else []
    if offer.workspace.has_checkpoint and results.has_checkpoint(offer.run, offer.workspace):
        pairs.append((offer.workspace.checkpoint, own.checkpoint))
    try:
        for theirs, ours in pairs:
            run.make(Path(run.absolute(ours)).parent)
            shutil.copytree(offer.run.absolute(theirs), run.absolute(ours), symlinks=True, copy_function=_link_file)
        is_whole = not any(inspect(Scope(run, state.plan, step, hit.task.index, run.absolute(own.folder)), offer.end))
    except OSError:
        is_whole = False
    if not is_whole:
        results.delete_workspace(run, own)
    return is_whole


def _link_file(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except OSError:
        shutil.copy2(source, target)  # links are refused across filesystems and project quotas
