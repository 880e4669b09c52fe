"""Turns the tasks that are due into batches and job requests. `plan` prints these, and advance submits them."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from hpckit.backends.base import BusyError, Estimate, JobRequest, NodesUnavailableError, RefusedError
from hpckit.engine.state import RunState
from hpckit.engine.task import TaskState
from hpckit.model.resources import Needs
from hpckit.model.site import Site
from hpckit.model.where import Where
from hpckit.planning.fit import fit
from hpckit.planning.packing import Pack, divide, narrow
from hpckit.planning.place import ESTIMATE_SLACK, Placement, place, settle
from hpckit.planning.requests import batch_request, helper_fit
from hpckit.planning.sizing import Boost, Fit
from hpckit.records.attempt import Outcome, Reason
from hpckit.records.batch import Batch, Dependency, Wait
from hpckit.records.entry import Attempt, Entry
from hpckit.records.layout import BUCKET
from hpckit.records.plan import StepPlan, Variant
from hpckit.records.recipe import combine, provenance

Estimator = Callable[[JobRequest], Estimate | None]


@dataclass(frozen=True)
class Draft:
    batch: Batch
    pack: Pack
    placement: Placement
    request: JobRequest
    #: Where Slurm expects to put the job with no help, if that was asked.
    plain: Estimate | None = None

    @property
    def step(self) -> str:
        return self.batch.step

    @property
    def number(self) -> int:
        return self.batch.number

    @property
    def waits(self) -> tuple[Wait, ...]:
        return self.batch.waits


class _Group(NamedTuple):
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
    #: How many more jobs may be submitted, if there is a limit.
    room: int | None = None
    where: Where = field(default_factory=Where)
    #: Steps that are not to be submitted now.
    held_back: Collection[str] = ()
    #: Becomes True if the limit held anything back.
    backlog: bool = False
    #: By step and index, the attempt whose result a child would consume. It is done, submitted or drafted.
    _sources: dict[str, list[Attempt | None]] = field(default_factory=dict)
    #: The batches whose job fails exactly when one of its tasks does, so that Slurm can judge for their dependants.
    _exact: set[Entry] = field(default_factory=set)
    _taken_nodes: set[str] = field(default_factory=set)

    def drafts(self) -> Iterator[Draft]:
        """Parents first. Each draft counts on those before it being submitted."""
        for step in self.state.plan.steps.values():
            self._note_sources(step)
            number = self.state.records.next_number(step.name)
            for group, indices in self._groups(step).items():
                for whole in self._packs(step, step.variants[group.variant], group.boost, indices):
                    pack = self._admit(whole)
                    if pack is None:
                        continue
                    batch = self._batch(step, number, pack, group)
                    self._note_drafted(batch)
                    number += 1
                    yield self._place(batch, pack, is_ready=not batch.waits)

    def redraft(self, entry: Entry) -> Draft:
        """A waiting job as it would be placed now."""
        batch = entry.batch
        needs = replace(needs_of(self.state, entry), partition=batch.shape.partition)
        sized = fit(needs, batch.shape.launch, self.site, Where(), Boost(avoid=batch.avoid))
        pack = Pack(replace(sized, shape=batch.shape), batch.indices, batch.jobs, batch.share)
        return self._place(batch, pack, is_ready=True)

    def _note_sources(self, step: StepPlan) -> None:
        tasks = self.state.tasks[step.name]
        # A submission whose job is not known yet cannot be waited for.
        self._sources[step.name] = [task.source if task.result or _has_job(task) else None for task in tasks]
        live = {task.live for task in tasks if task.live}
        done = {task.result for task in tasks if task.result}
        for entry in {attempt.entry for attempt in live}:
            if not entry.batch.packed and all(attempt in live or attempt in done for attempt in entry.attempts()):
                self._exact.add(entry)

    def _note_drafted(self, batch: Batch) -> None:
        entry = Entry(self.state.run.batch(batch.step, batch.number), batch)
        for attempt, index in zip(entry.attempts(), batch.indices, strict=True):
            self._sources[batch.step][index] = attempt
        if not batch.packed:
            self._exact.add(entry)

    def _groups(self, step: StepPlan) -> dict[_Group, list[int]]:
        """The due tasks whose parents are done or on their way."""
        due = [task for task in self.state.tasks[step.name] if task.due]
        if not due or step.name in self.held_back:
            return {}
        common = _under_way(
            source for name in step.parents if name not in step.paired for source in self._sources[name]
        )
        if common is None:
            return {}
        avoid = _failed_nodes(self.state.tasks[step.name])
        groups: dict[_Group, list[int]] = {}
        for task in due:
            paired = _under_way(self._sources[name][task.index] for name in step.paired)
            if paired is not None:
                group = _Group(task.task.variant, _boost(task, avoid), common + paired, self._outdated(task))
                groups.setdefault(group, []).append(task.index)
        return groups

    def _outdated(self, task: TaskState) -> tuple[int, ...]:
        """The batches whose jobs are still running a replaced attempt, which may be saving its checkpoint."""
        numbers = []
        for attempt in task.history:
            is_replaced = attempt.end is None or attempt.end.reason is Reason.OUTDATED
            job = self.state.queue.job_of(attempt) if attempt.started and is_replaced else None
            if job and job.alive and attempt.entry.job:
                numbers.append(attempt.number)
        return tuple(numbers)

    def _packs(self, step: StepPlan, variant: Variant, boost: Boost, indices: Sequence[int]) -> list[Pack]:
        """A retry gets as much of its boost as Slurm accepts: a QOS may allow less than the partition does."""
        where = self.where / "steps" / step.name / "resources"
        while True:
            packs = list(divide(step, indices, fit(variant.needs, variant.launch, self.site, where, boost), self.site))
            if boost.memory == boost.time == 1:
                return packs
            request = batch_request(self.state.run, self.state.plan, step.name, 0, packs[0], Placement(), self.site)
            with contextlib.suppress(RefusedError):
                _try_request(request, packs[0].fit, self.site, self.estimate)
                return packs
            boost = replace(boost, memory=max(boost.memory // 2, 1), time=max(boost.time // 2, 1))

    def _admit(self, pack: Pack) -> Pack | None:
        """As much of a pack as the limit on the user's jobs has room for."""
        if self.room is None:
            return pack
        if self.room <= 0:
            self.backlog = True
            return None
        admitted = narrow(pack, self.room)
        self.room -= admitted.jobs
        self.backlog |= len(admitted.indices) < len(pack.indices)
        return admitted

    def _batch(self, step: StepPlan, number: int, pack: Pack, group: _Group) -> Batch:
        state = self.state
        tasks = [state.tasks[step.name][index] for index in pack.indices]
        consumed = {name: self._consumed(step, name, pack.indices) for name in step.parents}
        common = {name: combine(a.result_id for a in own) for name, own in consumed.items() if name not in step.paired}
        provenances, continues = [], {}
        for position, task in enumerate(tasks):
            paired = {name: consumed[name][position].result_id for name in step.paired}
            provenances.append(provenance(task.task.recipe, common | paired))
            continuation = task.continuation(provenances[-1])
            if continuation:
                continues[task.task.key] = continuation
        waits = [self._wait(step, pack, parent) for parent in group.parents]
        waits += [Wait(Dependency.ANY, step.name, earlier) for earlier in group.outdated]
        return Batch(
            step=step.name,
            number=number,
            token=state.run.new_token(),
            revision=state.head.revision,
            plan=state.head.plan,
            step_recipe=step.recipe.digest,
            indices=pack.indices,
            keys=tuple(task.task.key for task in tasks),
            recipes=tuple(task.task.recipe for task in tasks),
            provenances=tuple(provenances),
            shape=pack.fit.shape,
            parents={name: tuple(attempt.name for attempt in own) for name, own in consumed.items()},
            continues=continues,
            jobs=pack.jobs,
            share=pack.share,
            waits=tuple(waits),
            avoid=pack.fit.avoid,
            saves=step.checkpoint is not None,
            followup=self._needs_followup(step, pack, tasks),
            guarded=self._needs_guard(step, pack),
        )

    def _consumed(self, step: StepPlan, parent: str, indices: Sequence[int]) -> list[Attempt]:
        sources = self._sources[parent]
        if parent in step.paired:
            sources = [sources[index] for index in indices]
        return [source for source in sources if source]

    def _wait(self, step: StepPlan, pack: Pack, parent: Entry) -> Wait:
        """Where Slurm cannot judge, the job starts in any case, and each task checks its parents' records."""
        batch, kind = parent.batch, Dependency.ANY
        if parent in self._exact:
            if batch.step not in step.paired or len(batch.keys) == 1:
                kind = Dependency.OK
            elif pack.share == 1 and tuple(step.tasks[index].key for index in pack.indices) == batch.keys:
                kind = Dependency.CORRESPONDING
        return Wait(kind, batch.step, batch.number)

    def _needs_followup(self, step: StepPlan, pack: Pack, tasks: Sequence[TaskState]) -> bool:
        """Whether the run needs a look even if this batch succeeds: to place a child, submit more, or tidy up."""
        children = (child for child in self.state.plan.steps.values() if step.name in child.parents)
        spread = any(v.launch != "single" and v.needs.placement != "any" for child in children for v in child.variants)
        networked = any(topology.kind != "flat" for topology in self.site.topologies.values())
        leaves_idle_jobs = pack.share is None and pack.jobs > 1
        replaces = any(attempt.workspace for task in tasks for attempt in task.history)
        is_limited = self.site.max_jobs is not None
        return (spread and networked) or is_limited or leaves_idle_jobs or replaces or len(tasks) > BUCKET

    def _needs_guard(self, step: StepPlan, pack: Pack) -> bool:
        """Whether the death of its job would leave work to submit."""
        plan = self.state.plan
        if plan.backend == "local" or not plan.profile.submit_from_nodes:
            return False
        retries = step.variants[step.tasks[pack.indices[0]].variant].retries
        may_be_preempted = pack.fit.partition.preemptible and step.slices > 1
        return bool(retries or step.checkpoint or may_be_preempted or pack.share != 1)

    def _place(self, batch: Batch, pack: Pack, is_ready: bool) -> Draft:
        def request(placement: Placement) -> JobRequest:
            return batch_request(self.state.run, self.state.plan, batch.step, batch.number, pack, placement, self.site)

        placement, plain = place(pack.fit, self.site, is_ready and pack.jobs == 1, self._taken_nodes), None
        if placement.mode == "compact" and placement.choice:
            plain, pooled = self._try(request(Placement())), self._try(request(placement))
            # With no helper to release it, a pool is safe only for a job that starts at once.
            if pooled and pooled.start > time.time() + ESTIMATE_SLACK and not helper_fit(self.site, pack.fit.needs):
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


def try_out(draft: Draft, site: Site, estimate: Estimator) -> Estimate | None:
    """Raises RefusedError only for a job that a real submission would be refused for."""
    try:
        return _try_request(draft.request, draft.pack.fit, site, estimate)
    except NodesUnavailableError:
        if draft.plain is not None and draft.placement.exclude:
            return None  # its pool passed a trial a moment ago, and has lost a node since
        raise


def _try_request(request: JobRequest, sized: Fit, site: Site, estimate: Estimator) -> Estimate | None:
    # One job of an array says as much, and does not count the whole array against the user's limit.
    directives = tuple(directive for directive in request.directives if directive.name != "array")
    try:
        return estimate(replace(request, directives=directives))
    except BusyError:
        return None
    except NodesUnavailableError:
        if sized.short_of_nodes(site):
            return None  # nodes are merely down for now, and the job itself would wait for them
        raise


def needs_of(state: RunState, entry: Entry) -> Needs:
    """What a batch that is still wanted asks for."""
    step = state.plan.steps[entry.batch.step]
    task = next(task for task in state.tasks[step.name] if task.live and task.live.entry is entry)
    return step.variants[task.task.variant].needs


def _has_job(task: TaskState) -> bool:
    return task.live is not None and task.live.entry.job is not None


def _under_way(sources: Iterable[Attempt | None]) -> tuple[Entry, ...] | None:
    """The batches to wait for; None if a parent is in none."""
    entries: dict[Entry, None] = {}
    for source in sources:
        if source is None:
            return None
        if not source.succeeded:
            entries[source.entry] = None
    return tuple(entries)


def _failed_nodes(tasks: Iterable[TaskState]) -> tuple[str, ...]:
    """Those that any task of the step has failed on since the last `retry`, even a task that has succeeded since."""
    ends = (a.end for task in tasks for a in task.own if task.restart is None or a.number > task.restart.after)
    return tuple(sorted({end.node for end in ends if end and end.node}))


def _boost(task: TaskState, avoid: tuple[str, ...]) -> Boost:
    reasons = [attempt.end.reason for attempt in task.counted if attempt.end and attempt.outcome is Outcome.FAILED]
    return Boost(2 ** reasons.count(Reason.OUT_OF_MEMORY), 2 ** reasons.count(Reason.TIMEOUT), avoid)
