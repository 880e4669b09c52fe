"""Works out the submissions that a run needs now. `plan` prints these, and advance submits them."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace

from hpckit.backends.base import BusyError, Estimate, JobRequest, RefusedError
from hpckit.engine.state import RunState, TaskState
from hpckit.model.site import Site
from hpckit.model.where import Where
from hpckit.planning.fit import fit
from hpckit.planning.packing import Pack, divide, narrow
from hpckit.planning.place import ESTIMATE_SLACK, Placement, place, settle
from hpckit.planning.requests import batch_request, helper_fit
from hpckit.planning.sizing import Boost
from hpckit.records.batch import Wait
from hpckit.records.plan import StepPlan, Variant

Estimator = Callable[[JobRequest], Estimate | None]


@dataclass(frozen=True)
class Draft:
    step: str
    number: int
    pack: Pack
    placement: Placement
    waits: tuple[Wait, ...]
    request: JobRequest
    #: Where Slurm expects to put the job with no help, if that was asked.
    plain: Estimate | None = None


@dataclass(frozen=True)
class _Carrier:
    """A batch, submitted or drafted, that others may have to wait for."""

    step: str
    number: int
    indices: tuple[int, ...] = field(compare=False)
    #: True if its job fails exactly when a task does, so that Slurm can judge for its dependants.
    telling: bool = field(compare=False)


@dataclass
class Drafter:
    state: RunState
    site: Site
    estimate: Estimator
    #: How many more jobs may be submitted, if there is a limit.
    room: int | None = None
    where: Where = field(default_factory=Where)
    #: Becomes True if the limit held anything back.
    backlog: bool = False
    _carriers: dict[str, dict[int, _Carrier]] = field(default_factory=dict)
    _taken: set[str] = field(default_factory=set)

    def drafts(self) -> Iterator[Draft]:
        """Parents first. Each draft counts on those before it being submitted."""
        for step in self.state.plan.steps.values():
            self._carriers[step.name] = self._live_carriers(step)
            number = len(self.state.entries.get(step.name, ()))
            for (variant, boost, parents, earlier), indices in self._groups(step).items():
                for whole in self._packs(step, step.variants[variant], boost, indices):
                    if (pack := self._admit(whole)) is None:
                        continue
                    number += 1
                    waits = (*(self._wait(step, pack, parent) for parent in parents), *earlier)
                    carrier = _Carrier(step.name, number, pack.indices, pack.share == 1)
                    self._carriers[step.name] |= dict.fromkeys(pack.indices, carrier)
                    yield self.draft(step.name, number, pack, waits)

    def draft(self, step: str, number: int, pack: Pack, waits: tuple[Wait, ...]) -> Draft:
        def request(placement: Placement) -> JobRequest:
            return batch_request(self.state.run, self.state.plan, step, number, pack, placement, self.site)

        placement, plain = place(pack.fit, self.site, not waits and pack.jobs == 1, self._taken), None
        if placement.mode == "compact" and placement.choice:
            plain, pooled = self._try(request(Placement())), self._try(request(placement))
            # With no helper to release it, a pool is safe only for a job that starts at once.
            if pooled and pooled.start > time.time() + ESTIMATE_SLACK and not helper_fit(self.site, pack.fit.needs):
                pooled = None
            placement = settle(placement, pack.fit, self.site, pooled, plain)
        self._taken.update(placement.choice.nodes if placement.choice and not waits else ())
        return Draft(step, number, pack, placement, waits, request(placement), plain)

    def _packs(self, step: StepPlan, variant: Variant, boost: Boost, indices: Sequence[int]) -> list[Pack]:
        """A retry gets as much of its boost as Slurm accepts: a QOS may allow less than the partition does."""
        where = self.where / "steps" / step.name / "resources"
        while True:
            packs = list(divide(step, indices, fit(variant.needs, variant.launch, self.site, where, boost), self.site))
            if boost.memory == boost.time == 1:
                return packs
            request = batch_request(self.state.run, self.state.plan, step.name, 0, packs[0], Placement(), self.site)
            with contextlib.suppress(RefusedError):
                try_out(Draft(step.name, 0, packs[0], Placement(), (), request), self.site, self.estimate)
                return packs
            boost = replace(boost, memory=max(boost.memory // 2, 1), time=max(boost.time // 2, 1))

    def _try(self, request: JobRequest) -> Estimate | None:
        try:
            return self.estimate(request)
        except RefusedError:
            return None

    def _admit(self, pack: Pack) -> Pack | None:
        if self.room is None:
            return pack
        admitted = narrow(pack, self.room) if self.room > 0 else None
        self.room -= admitted.jobs if admitted else 0
        self.backlog |= admitted is None or len(admitted.indices) < len(pack.indices)
        return admitted

    def _live_carriers(self, step: StepPlan) -> dict[int, _Carrier]:
        carriers: dict[int, _Carrier] = {}
        found = {}
        for task in self.state.tasks[step.name]:
            if task.state != "succeeded" and (live := task.live) and live.entry.job:
                entry, batch = live.entry, live.entry.batch
                if batch.number not in carriers:
                    current = all(
                        index < len(step.tasks) and (step.tasks[index].key, step.tasks[index].fingerprint) == own
                        for index, own in zip(
                            batch.indices, zip(batch.keys, batch.fingerprints, strict=True), strict=True
                        )
                    )
                    telling = current and not batch.packed and not entry.troubled
                    carriers[batch.number] = _Carrier(step.name, batch.number, batch.indices, telling)
                found[task.index] = carriers[batch.number]
        return found

    def _groups(self, step: StepPlan) -> dict[tuple[int, Boost, tuple[_Carrier, ...], tuple[Wait, ...]], list[int]]:
        """The due tasks whose parents are done or on their way, by everything that their jobs must share."""
        due = [task for task in self.state.tasks[step.name] if task.due]
        whole = [(name, task) for name in step.parents if name not in step.paired for task in self.state.tasks[name]]
        if not due or (common := self._awaited(whole)) is None:
            return {}
        avoid = self._bad_nodes(step)
        groups: dict[tuple[int, Boost, tuple[_Carrier, ...], tuple[Wait, ...]], list[int]] = {}
        for task in due:
            paired = self._awaited([(name, self.state.tasks[name][task.index]) for name in step.paired])
            # An attempt at an older version of the task must be out of its directory first.
            stale = [attempt.entry for attempt in task.history if attempt.outcome is None]
            if paired is not None and all(entry.job for entry in stale):
                earlier = tuple(Wait("afterany", step.name, entry.batch.number) for entry in stale)
                groups.setdefault((task.task.variant, _boost(task, avoid), common + paired, earlier), []).append(
                    task.index
                )
        return groups

    def _awaited(self, parents: Sequence[tuple[str, TaskState]]) -> tuple[_Carrier, ...] | None:
        carriers = [self._carriers[name].get(task.index) for name, task in parents if task.state != "succeeded"]
        return None if None in carriers else tuple(dict.fromkeys(filter(None, carriers)))

    def _bad_nodes(self, step: StepPlan) -> tuple[str, ...]:
        ended = (a for task in self.state.tasks[step.name] for a in task.counted if a.outcome in ("failed", "released"))
        return tuple(sorted({end.node for attempt in ended if (end := attempt.read_end()) and end.node}))

    def _wait(self, step: StepPlan, pack: Pack, parent: _Carrier) -> Wait:
        """Where Slurm cannot judge, the job starts in any case, and each task checks its parents' records."""
        kind = "afterany"
        if parent.telling and (parent.step not in step.paired or len(parent.indices) == 1):
            kind = "afterok"
        elif parent.telling and pack.share == 1 and pack.indices == parent.indices:
            kind = "aftercorr"
        return Wait(kind, parent.step, parent.number)


def try_out(draft: Draft, site: Site, estimate: Estimator) -> Estimate | None:
    """Raises RefusedError only for a job that a real submission would be refused for."""
    # One job of an array says as much, and does not count the whole array against the user's limit.
    directives = tuple(directive for directive in draft.request.directives if directive.name != "array")
    try:
        return estimate(replace(draft.request, directives=directives))
    except BusyError:
        return None
    except RefusedError as error:
        # A trial fails also when nodes are merely down for now. The job itself would wait for them.
        # So it is with a pool that passed its trial a moment ago, and has lost a node since.
        passed = draft.plain is not None and bool(draft.placement.exclude)
        if "not available" in error.cause and (passed or draft.pack.fit.short_of_nodes(site)):
            return None
        raise


def wants_guard(state: RunState, draft: Draft) -> bool:
    """Whether the death of its job would leave work to submit. Jobs that pull from one list cover for each other."""
    step, pack = state.plan.steps[draft.step], draft.pack
    retries = step.variants[step.tasks[pack.indices[0]].variant].retries
    uncovered = pack.share != 1 and (pack.share is not None or pack.jobs == 1)
    wanted = retries or step.checkpoint or (pack.fit.partition.preemptible and step.slices > 1) or uncovered
    return bool(wanted) and state.plan.backend != "local" and state.plan.profile.submit_from_nodes


def _boost(task: TaskState, avoid: tuple[str, ...]) -> Boost:
    reasons = [end.reason for attempt in task.counted if attempt.outcome == "failed" and (end := attempt.read_end())]
    return Boost(2 ** reasons.count("out_of_memory"), 2 ** reasons.count("timeout"), avoid)


def redraft(drafter: Drafter, step: str, number: int) -> Draft:
    """A waiting job as it would be placed now."""
    batch = drafter.state.entries[step][number - 1].batch
    planned = drafter.state.run.read_plan(batch.plan).steps[step]
    variant = planned.variants[planned.tasks[batch.indices[0]].variant]
    needs = replace(variant.needs, partition=batch.shape.partition)
    sized = replace(fit(needs, variant.launch, drafter.site, Where(), Boost(avoid=batch.avoid)), shape=batch.shape)
    return drafter.draft(step, number, Pack(sized, batch.indices, batch.jobs, batch.share), ())
