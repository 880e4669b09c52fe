"""Turns the tasks that are due into batches and job requests. `plan` prints these, and advance submits them."""

from __future__ import annotations

import time
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from hpckit.backends.base import Estimate, JobRequest, RefusedError
from hpckit.engine import feeding, followups, standby
from hpckit.engine.batches import spans_of, with_tasks
from hpckit.engine.boosts import Estimator, boost_of, failed_nodes, try_request
from hpckit.engine.room import Room
from hpckit.engine.state import RunState
from hpckit.engine.task import TaskState
from hpckit.engine.waits import Supply
from hpckit.model.resources import Needs
from hpckit.model.site import Site
from hpckit.model.where import Where
from hpckit.planning.fit import fit
from hpckit.planning.packing import Pack, divide, narrow
from hpckit.planning.place import ESTIMATE_SLACK, Placement, place, settle
from hpckit.planning.requests import batch_request, helper_fit
from hpckit.planning.sizing import Boost, Fit
from hpckit.records.attempt import Reason
from hpckit.records.batch import Batch, Dependency, Standby, Wait
from hpckit.records.entry import Entry
from hpckit.records.plan import StepPlan, Variant
from hpckit.records.spans import numbers as indices_in

#: Seconds. Slurm is asked before a pack is made longer than this, since a site's filter may refuse what nothing shows.
UNASKED_PACK = 3600


@dataclass(frozen=True)
class Draft:
    batch: Batch
    pack: Pack
    placement: Placement
    request: JobRequest
    #: Where Slurm expects to put the job with no help, if that was asked.
    plain: Estimate | None = None
    #: The group whose job runs it, if it gets none of its own.
    group: str | None = None

    @property
    def step(self) -> str:
        return self.batch.step

    @property
    def number(self) -> int:
        return self.batch.number

    @property
    def waits(self) -> tuple[Wait, ...]:
        return self.batch.waits

    @property
    def gpu_hours(self) -> float:
        """If each job runs to its time limit."""
        return self.pack.fit.shape.gpus_held * self.pack.jobs * self.pack.fit.shape.time / 3600


class _Alike(NamedTuple):
    """What tasks must have in common to share a batch."""

    variant: int
    boost: Boost
    #: The parents' batches that are still under way, and this step's own whose jobs must end first.
    parents: tuple[Entry, ...]
    outdated: tuple[int, ...]


@dataclass
class Drafter:
    state: RunState
    site: Site
    estimate: Estimator
    #: None for a plan, which shows all the jobs that are to come.
    room: Room | None = None
    #: Gives the place of a step.
    where: Callable[[str], Where] = lambda step: Where(keys=("steps", step))
    #: Steps that are not to be submitted now.
    held_back: Collection[str] = ()
    #: For a plan: draft the work that is not known yet too, and these steps, whose tasks are all new and not listed.
    forecasts: bool = False
    unlisted: Collection[str] = ()
    #: Becomes True if the limit held anything back.
    backlog: bool = False
    _supply: Supply = field(default_factory=Supply)
    _drafted: dict[str, list[Draft]] = field(default_factory=dict)
    #: The steps that have work which is in no batch, so that nothing can stand by behind them.
    _incomplete: set[str] = field(default_factory=set)
    _taken_nodes: set[str] = field(default_factory=set)

    def drafts(self) -> Iterator[Draft]:
        """Parents first. Each draft counts on those before it being submitted."""
        for step in self.state.plan.steps.values():
            self._supply.note_step(step.name, self.state.tasks[step.name])
            self._drafted[step.name] = []
            if step.name in self.unlisted:
                yield from self._draft_unlisted(step)
            else:
                yield from self._draft_listed(step)

    def _draft_listed(self, step: StepPlan) -> Iterator[Draft]:
        standing = standby.standing_by(self.state, step)
        if standing and any(self._drafted[name] for name in step.upstream):
            # They are not behind the new batches. The next look closes them, and drafts the step anew.
            if not self.forecasts:
                self._incomplete.add(step.name)
                return
            standing = []
        if not standing:
            yield from self._draft_due(step)
        if self.forecasts or self.state.plan.needs_standby:
            yield from self._draft_standby(step, standing)

    def _draft_due(self, step: StepPlan) -> Iterator[Draft]:
        groups = list(self._groups(step).items())
        if step.is_fed:
            # One batch takes all the workers that are free. The rest stays due until some have left.
            free = feeding.free_workers(self.state, step)
            step, groups = replace(step, max_running=free), groups[: int(free > 0)]
        for group, due in groups:
            indices = indices_in(spans_of(due)) if step.folds else [task.index for task in due]
            for pack in self._admitted(step, self._packs(step, step.variants[group.variant], group.boost, indices)):
                tasks = due if step.folds else [self.state.tasks[step.name][index] for index in pack.indices]
                waits = [self._supply.wait(pack, tasks, parent) for parent in group.parents]
                waits += [Wait(Dependency.ANY, step.name, earlier) for earlier in group.outdated]
                empty = self._batch(step, pack, waits, tasks)
                batch = with_tasks(empty, self.state, tasks, self._supply.pinned)
                if step.name not in self.state.records.folded:  # nothing comes after such a step
                    self._supply.note_draft(Entry(self.state.run.batch(batch.step, batch.number), batch))
                yield self._add(batch, pack)
        if any(task.due and not self._supply.has(step.name, task) for task in self.state.tasks[step.name]):
            self._incomplete.add(step.name)

    def _draft_standby(self, step: StepPlan, standing: Sequence[Entry]) -> Iterator[Draft]:
        """Those that are needed besides the ones that are `standing` by."""
        stages = standby.stages(self.state, step, standing)
        if not stages:
            return
        before = self._behind(step.upstream)
        own = self._behind([step.name]) if step.repeat else []
        is_stuck = self._must_wait(step) or not self._incomplete.isdisjoint((step.name, *step.upstream))
        if not self.forecasts and (is_stuck or not (before or own or standing)):
            self._incomplete.add(step.name)
            return
        for stage in stages:
            waits, own, first = [*before, *own], [], self._next_number(step)
            for variant, count in stage.items():
                for pack in self._admitted(step, self._packs(step, step.variants[variant], Boost(), range(count))):
                    room = Standby(len(pack.indices), variant, standby.definition(step), first)
                    batch = replace(self._batch(step, pack, waits), standby=room, followup=True)
                    own.append(Wait(Dependency.ANY, step.name, batch.number))
                    yield self._add(batch, pack)
        if self.backlog:
            self._incomplete.add(step.name)

    def _must_wait(self, step: StepPlan) -> bool:
        """Whether none of its tasks may be submitted now."""
        if step.name in self.held_back:
            return True
        # Its jobs take turns, and a submission whose job is not known yet cannot be waited for.
        in_doubt = any(entry.job is None for entry in standby.unfinished(self.state, step.name))
        return step.max_running is not None and in_doubt and not self.forecasts

    def _draft_unlisted(self, step: StepPlan) -> Iterator[Draft]:
        """The jobs that `_draft_due` would give, without a record of each task."""
        parts: list[Sequence[int]] = [range(len(step.tasks))]
        for edge in step.edges:
            each = self.state.plan.join(step, edge).fan_out
            if each and edge.parent in self.unlisted:
                spans = (draft.pack.indices for draft in self._drafted[edge.parent])
                parts = [range(span[0] * each, (span[-1] + 1) * each) for span in spans]
        waits = list({wait.step: wait for wait in self._behind(step.parents)}.values())
        sized = fit(step.variants[0].needs, step.variants[0].launch, self.site, self.where(step.name) / "resources")
        for pack in (pack for part in parts for pack in self._divided(step, part, sized)):
            yield self._add(self._batch(step, pack, waits), pack)

    def _behind(self, steps: Iterable[str]) -> list[Wait]:
        """For a job that must not start before all the batches of these steps have ended."""
        waits = []
        for name in steps:
            entries = standby.unfinished(self.state, name)
            if any(entry.job is None for entry in entries):
                self._incomplete.add(name)
            numbers = [entry.batch.number for entry in entries] + [draft.number for draft in self._drafted[name]]
            waits += [Wait(Dependency.ANY, name, number) for number in numbers]
        return waits

    def _add(self, batch: Batch, pack: Pack) -> Draft:
        draft = self._place(batch, pack, is_ready=not batch.waits and not batch.standby)
        self._drafted[batch.step].append(draft)
        return draft

    def redraft(self, entry: Entry) -> Draft:
        """A waiting job as it would be placed now."""
        batch = entry.batch
        needs = replace(needs_of(self.state, entry), partition=batch.shape.partition or None)
        sized = fit(needs, batch.shape.launch, self.site, Where(), Boost(avoid=batch.avoid))
        pack = Pack(replace(sized, shape=batch.shape), batch.indices, batch.jobs, batch.share)
        return self._place(batch, pack, is_ready=True)

    def _groups(self, step: StepPlan) -> dict[_Alike, list[TaskState]]:
        """The due tasks whose parents are done or on their way."""
        due = [task for task in self.state.tasks[step.name] if task.due]
        if not due or self._must_wait(step):
            return {}
        avoid = failed_nodes(self.state.tasks[step.name])
        groups: dict[_Alike, list[TaskState]] = {}
        for task in due:
            parents = self._supply.batches_before(task)
            if parents is not None:
                alike = _Alike(task.task.variant, boost_of(task, avoid), parents, self._outdated(task))
                groups.setdefault(alike, []).append(task)
        return groups

    def _outdated(self, task: TaskState) -> tuple[int, ...]:
        """The batches whose jobs are still running a replaced attempt, which may be saving its checkpoint."""
        outdated = []
        for attempt in task.history:
            is_replaced = attempt.end is None or attempt.end.reason is Reason.OUTDATED
            job = self.state.queue.job_of(attempt) if attempt.started and is_replaced else None
            if job and job.alive and attempt.entry.job:
                outdated.append(attempt.number)
        return tuple(outdated)

    def _packs(self, step: StepPlan, variant: Variant, boost: Boost, indices: Sequence[int]) -> list[Pack]:
        """A retry gets as much of its boost as Slurm accepts: a QOS may allow less than the partition does."""
        where = self.where(step.name) / "resources"
        while True:
            packs = self._divided(step, indices, fit(variant.needs, variant.launch, self.site, where, boost))
            if boost.memory == boost.time == 1 or self._is_accepted(step, packs[0]):
                return packs
            boost = replace(boost, memory=max(boost.memory // 2, 1), time=max(boost.time // 2, 1))

    def _divided(self, step: StepPlan, indices: Sequence[int], sized: Fit) -> list[Pack]:
        """Into packs that are as long as Slurm accepts."""
        packs = list(divide(step, indices, sized, self.site))
        if not packs or step.group or self.site.backend == "local" or packs[0].share == 1:
            return packs
        shortest = max(sized.shape.time, UNASKED_PACK)
        while packs[0].fit.shape.time > shortest and not self._is_accepted(step, packs[0]):
            hours = (packs[0].fit.shape.time - 1) // 3600  # a site's limits are whole hours
            sized = sized.limited_to(max(2 ** (hours.bit_length() - 1) * 3600, shortest))
            packs = list(divide(step, indices, sized, self.site))
        return packs

    def _is_accepted(self, step: StepPlan, pack: Pack) -> bool:
        request = batch_request(self.state.run, self.state.plan, step.name, 0, pack, Placement(), self.site)
        try:
            try_request(request, pack.fit, self.site, self.estimate)
        except RefusedError:
            return False
        return True

    def _admitted(self, step: StepPlan, packs: Iterable[Pack]) -> Iterator[Pack]:
        """As much of them as the limit on the user's jobs has room for."""
        for pack in packs:
            jobs = pack.jobs if self.room is None or step.group else self.room.take(pack.fit, pack.jobs)
            admitted = narrow(pack, jobs)
            self.backlog |= not jobs or len(admitted.indices) < len(pack.indices)
            if jobs:
                yield admitted

    def _batch(self, step: StepPlan, pack: Pack, waits: Sequence[Wait], tasks: Sequence[TaskState] = ()) -> Batch:
        """The step's next one, as yet without its tasks."""
        state, plan = self.state, self.state.plan
        if step.max_running and not step.is_fed:
            waits = list(dict.fromkeys([*waits, *self._in_turn(step)]))
        return Batch(
            step=step.name,
            number=self._next_number(step),
            token=state.run.new_token(),
            revision=state.head.revision,
            plan=state.head.plan,
            step_recipe=step.recipe.digest,
            indices=(),
            keys=(),
            recipes=(),
            provenances=(),
            shape=pack.fit.shape,
            jobs=pack.jobs,
            share=pack.share,
            waits=tuple(waits),
            avoid=pack.fit.avoid,
            saves=step.checkpoint is not None,
            followup=followups.needs_followup(plan, step, pack, tasks, self.site),
            guarded=followups.needs_guard(plan, step, pack),
            decides=followups.decides(plan, step),
            journaled=pack.share != 1,
            tail=len(step.tasks) if step.is_fed else None,
        )

    def _next_number(self, step: StepPlan) -> int:
        drafted = self._drafted[step.name]
        if drafted:
            return drafted[-1].number + 1
        return self.state.records.next_number(step.name)

    def _in_turn(self, step: StepPlan) -> list[Wait]:
        """Behind each of the step's batches, since one in between may be cancelled. Standby ones go all at once."""
        drafted = self._drafted[step.name]
        numbers = [entry.batch.number for entry in standby.unfinished(self.state, step.name) if entry.job]
        numbers += [draft.number for draft in drafted if not draft.batch.standby or draft is drafted[-1]]
        return [Wait(Dependency.ANY, step.name, number) for number in numbers]

    def _place(self, batch: Batch, pack: Pack, is_ready: bool) -> Draft:
        def request(placement: Placement) -> JobRequest:
            return batch_request(self.state.run, self.state.plan, batch.step, batch.number, pack, placement, self.site)

        group = self.state.plan.steps[batch.step].group
        if group:
            return Draft(batch, pack, Placement(), request(Placement()), group=group)
        placement = place(pack.fit, self.site, is_ready and pack.jobs == 1, self._taken_nodes, time.time())
        plain = None
        if placement.mode == "compact" and placement.choice:
            plain, pooled = self._try(request(Placement())), self._try(request(placement))
            # If nothing can release it, a pool is safe only for a job that starts at once.
            can_release = self.site.profile.update_jobs and helper_fit(self.site, pack.fit.needs)
            if pooled and pooled.start > time.time() + ESTIMATE_SLACK and not can_release:
                pooled = None
            placement = settle(placement, pack.fit, self.site, pooled, plain)
        if placement.choice and is_ready:
            self._taken_nodes.update(placement.choice.nodes)
        shape = replace(pack.fit.shape, placement=placement.mode, aim=placement.aim)
        return Draft(replace(batch, shape=shape), pack, placement, request(placement), plain)

    def _try(self, request: JobRequest) -> Estimate | None:
        try:
            return self.estimate(request)
        except RefusedError:
            return None


def needs_of(state: RunState, entry: Entry) -> Needs:
    """What a batch that is still wanted asks for."""
    step = state.plan.steps[entry.batch.step]
    if entry.batch.standby:
        return step.variants[entry.batch.standby.variant].needs
    task = next(task for task in state.tasks[step.name] if task.live and task.live.entry is entry)
    return step.variants[task.task.variant].needs
