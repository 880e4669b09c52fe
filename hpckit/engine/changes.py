"""Works out what a new plan changes in a run: which results it keeps, drops or takes, and why each task runs."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace

from hpckit.engine import resuming, reuse, sharing, temporary
from hpckit.engine.derive import derive_step, mark_tolerated
from hpckit.engine.expanding import list_tasks
from hpckit.engine.inspection import Finding, Harm, inspect
from hpckit.engine.state import RunState, Unexpanded
from hpckit.engine.task import Group, Standing, State, TaskState
from hpckit.engine.unlisted import can_stay_unlisted
from hpckit.model.where import Where
from hpckit.planning.scope import Scope
from hpckit.records import files, folding, results
from hpckit.records.attempt import Outcome, Reason
from hpckit.records.entry import Attempt, attempts_by_key
from hpckit.records.layout import RunDir
from hpckit.records.ledger import StepLedger
from hpckit.records.plan import Restart, StepPlan
from hpckit.records.recipe import Part, Recipe
from hpckit.records.tasks import Expansion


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
    #: The steps whose tasks are all new, and were not listed.
    unlisted: set[str] = field(default_factory=set)
    #: The notes of publications that are to be made again.
    republished: list[str] = field(default_factory=list)
    #: The published paths that get another result, and those that are left as the user has edited them.
    overwritten: list[str] = field(default_factory=list)
    kept_edits: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Request:
    """What a `submit` asks for besides its plan."""

    retry: bool = False
    #: By step, the number of the checkpoint that was chosen, if one was.
    resume: Mapping[str, int | None] = field(default_factory=dict)
    force: Collection[str] = ()
    #: Gives the place of a step.
    where: Callable[[str], Where] = lambda step: Where()


def compare(state: RunState, request: Request) -> Changes:
    """Change `state`, which has the new plan and head, into the run as it will be once they are stored."""
    changes, finder = Changes(), reuse.Finder(state)
    why: dict[str, dict[int, str]] = {}
    for name in state.plan.steps:
        if can_stay_unlisted(state, name, changes.unlisted, finder):
            changes.unlisted.add(name)
            state.tasks[name], state.unexpanded[name] = [], Unexpanded(State.PENDING, "new")
            continue
        derive_step(state, name)
        _expand(state, name, request.where(name), changes)
        step = state.plan.steps[name]
        _refuse_mismatch(state, step, request.where(name))
        why[name] = _check_results(state, step, changes)
        if name in request.resume:
            why[name] |= _resume(state, step, request.resume[name], changes)
        why[name] |= _restart(state, step, request.retry or name in request.resume)
        if name in request.force:
            why[name] |= {task.index: "--force" for task in state.tasks[name] if task.history}
        elif name in state.records.folded:
            continue
        elif step.reuse:
            _take_hits(state, step, finder, changes)
        elif not any(other.reuse for other in state.plan.steps.values()):
            changes.offered[name] = finder.hits(step)
    _remake_temporaries(state, changes, why)
    mark_tolerated(state)
    for name, step in state.plan.steps.items():
        explainer = _Explainer(state, step)
        reasons: Counter[str] = Counter()
        for task in (task for task in state.tasks[name] if task.due):
            reasons[why[name].get(task.index) or explainer.why(task)] += task.size
        changes.reasons[name] = dict(reasons)
        if name in changes.unlisted:
            changes.reasons[name] = {"new": len(step.tasks)}
    changes.passed_over = finder.passed_over
    return changes


def _expand(state: RunState, name: str, where: Where, changes: Changes) -> None:
    """A late step whose sweep can be read already gets its tasks in the plan itself."""
    waiting = state.unexpanded.get(name)
    if waiting is None or not waiting.identity:
        return
    hits = (hit for other in state.plan.steps[name].deciders for hit in changes.hits.get(other, ()))
    offers = {hit.offer.attempt.result_id: hit.offer for hit in hits}
    tasks = list_tasks(state, name, where, offers)
    if offers:
        # Its paths name the other run, so it is not stored. The first advance lists the same tasks again.
        state.records.expansions[name, waiting.name] = Expansion(tasks)
    else:
        state.records.plan = state.records.plan.with_step(
            state.records.plan.steps[name].expanded(waiting.identity, tasks)
        )
    derive_step(state, name)


def _refuse_mismatch(state: RunState, step: StepPlan, where: Where) -> None:
    for task in state.tasks[step.name]:
        if task.state is State.FAILED and any(group.standing is Standing.UNMATCHED for group in task.needs):
            raise where.error(task.note, "Sweep that value there too, or give one of the two sweeps another name.")


def _remake_temporaries(state: RunState, changes: Changes, why: dict[str, dict[int, str]]) -> None:
    """A result is made anew if a task that is due reads an output that was deleted. That may hold for its parents."""
    while wanted := temporary.wanted_again(state):
        taken = {hit.offer.attempt.result_id for hits in changes.hits.values() for hit in hits}
        steps = {attempt.entry.batch.step for attempt in wanted}
        indices = {step: {task.task.key: task.index for task in state.tasks[step]} for step in steps}
        for attempt, reader in wanted.items():
            step = attempt.entry.batch.step
            attempt.entry.lost.add(attempt.position)
            if attempt.result_id not in taken:
                changes.lost.setdefault(step, []).append(attempt)
            why[step][indices[step][attempt.key]] = f"{reader} needs its temporary output"
        for name in why:
            derive_step(state, name)
        kept = {a.result_id for task in state.all_tasks() for a in (*task.rounds, task.result) if a}
        for name, hits in changes.hits.items():
            changes.hits[name] = [hit for hit in hits if hit.offer.attempt.result_id in kept]


def _check_results(state: RunState, step: StepPlan, changes: Changes) -> dict[int, str]:
    """Drop the results that a purge has harmed. Gives the reason for each such task."""
    why: dict[int, str] = {}
    unchecked = state.tasks[step.name]
    while unchecked:
        dropped = set()
        for task in unchecked:
            result = task.result
            if task.due and task.rounds:
                result = task.rounds[-1]  # the next round goes on from it
            end = result.end if result else None
            if result and end and end.input_changed:
                why[task.index] = "an input was edited after it was submitted"
                result.entry.lost.add(result.position)
                changes.lost.setdefault(step.name, []).append(result)
                dropped.add(task.index)
                continue
            if result is None or end is None or end.workspace is None or not end.outputs:
                continue
            scope = Scope(state.run, state.plan, step, task.index, state.run.absolute(end.workspace.folder))
            for finding in inspect(scope, result.without_freed(end)):
                if finding.harm is Harm.CHANGED and not finding.is_shared:
                    changes.edited.setdefault(step.name, []).append(finding)
                    continue
                why[task.index] = str(finding)
                result.entry.lost.add(result.position)
                changes.lost.setdefault(step.name, []).append(result)
                dropped.add(task.index)
                break
        if dropped:
            derive_step(state, step.name)
        unchecked = [task for task in state.tasks[step.name] if task.index in dropped]  # it may have a second result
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
    why, restarts = {}, hidden_restarts(state, step, retry)
    for task in state.tasks[step.name]:
        if task.awaits_resume and not resuming.can_resume(state, task):
            restarts[task.task.key] = Restart(task.history[-1].number if task.history else 0)
            why[task.index] = "the checkpoint that it was to resume from is gone"
        elif task.counted and (task.state is State.CANCELLED or (task.state is State.FAILED and retry)):
            restarts[head_key(step, task)] = restart_of(task)
            why[task.index] = "it was cancelled" if task.state is State.CANCELLED else "it failed"
        elif task.state is State.FAILED and task.lost_its_record:
            restarts[head_key(step, task)] = restart_of(task)
            why[task.index] = "its record is damaged"
    add_restarts(state, step, restarts)
    return why


def hidden_restarts(state: RunState, step: StepPlan, retry: bool) -> dict[str, Restart]:
    """For the tasks that are not decided yet, and may turn out to be the very ones that failed or were cancelled."""
    listed = {task.task.key: task for task in state.tasks[step.name]}
    earlier, restarts = state.head.restarts.get(step.name, {}), {}
    for key, history in attempts_by_key(state.records.ledger(step.name).entries.values()).items():
        is_hidden = listed[key].provenance is None if key in listed else step.late is not None
        end = history[-1].end
        if not is_hidden or end is None or end.outcome is Outcome.SUCCEEDED or end.reason is Reason.OUTDATED:
            continue
        if retry or end.outcome is Outcome.CANCELLED or end.reason is Reason.DAMAGED:
            own = head_key(step, listed[key]) if key in listed else key
            restarts[own] = replace(earlier.get(own, Restart(0)), after=history[-1].number)
    return restarts


def head_key(step: StepPlan, task: TaskState) -> str:
    """That by which the head restarts or stops it."""
    return folding.run_key(task.index, task.size) if step.folds else task.task.key


def restart_of(task: TaskState) -> Restart:
    """With it, none of the task's attempts so far counts against its retries."""
    return replace(task.restart or Restart(0), after=task.history[-1].number)


def add_restarts(state: RunState, step: StepPlan, restarts: dict[str, Restart]) -> None:
    if restarts:
        own = {**state.head.restarts.get(step.name, {}), **restarts}
        state.records.head = replace(state.head, restarts={**state.head.restarts, step.name: own})
        derive_step(state, step.name)


def _take_hits(state: RunState, step: StepPlan, finder: reuse.Finder, changes: Changes) -> None:
    """Each round of a loop is found by the one before it."""
    for _ in range(step.rounds):
        hits = finder.hits(step)
        if not hits:
            return
        changes.hits.setdefault(step.name, []).extend(hits)
        entry = sharing.reused_entry(state, step, hits, state.run.new_token())
        state.records.steps.setdefault(step.name, StepLedger()).entries[entry.batch.number] = entry
        is_read = step.repeat or any(step.name in other.deciders for other in state.plan.steps.values())
        for offer in (hit.offer for hit in hits if is_read):
            state.records.values[offer.attempt.result_id] = results.read_value(offer.run, offer.end)
        derive_step(state, step.name)


@dataclass
class _Explainer:
    """Says why a step's tasks have to run."""

    state: RunState
    step: StepPlan
    #: By batch number, what has changed for all of its tasks.
    _common: dict[int, list[str]] = field(default_factory=dict)
    _compared: dict[tuple[int, int, Group], bool] = field(default_factory=dict)

    def why(self, task: TaskState) -> str:
        if not task.history:
            return "new"
        tried = [attempt for attempt in task.history if attempt.started or attempt.succeeded] or task.history
        last = max(tried, key=lambda attempt: attempt.last_current)
        if last.provenance == task.provenance or last in task.rounds:
            return "it has not finished"
        if last.number not in self._common:
            self._common[last.number] = self._changed_parts(last)
        changed = list(self._common[last.number])
        changed += dict.fromkeys(
            f"the step {own.edge.parent}" for own in task.needs if self._consumed_others(last, own)
        )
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

    def _consumed_others(self, last: Attempt, group: Group) -> bool:
        pins = last.entry.batch.parents.get(group.edge.label)
        if group.ids is None or pins is None:
            return group.ids is None
        question = (last.number, pins.groups[last.position], group)
        if question not in self._compared:
            current = tuple(task.source.name for task in group.tasks if task.source)
            self._compared[question] = current != pins.attempts[pins.groups[last.position]]
        return self._compared[question]


def _describe(part: str) -> str:
    kind, _, name = part.partition(":")
    if kind != Part.VALUE:
        return f"its {kind}"
    if name in ("run.due", "run.date"):
        return "its due time"
    return name if name.startswith("run.") else f"the param {name}"
