"""Drafts the job of a group, for the work that its steps have left. `plan` prints it, and advance submits it."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace

from hpckit.backends.base import Estimate, JobRequest, RefusedError
from hpckit.engine.boosts import Estimator, boost_of, try_request
from hpckit.engine.drafts import Draft
from hpckit.engine.state import RunState
from hpckit.engine.task import State
from hpckit.model.errors import InputError
from hpckit.model.site import Site
from hpckit.model.where import Where
from hpckit.planning.fit import fit
from hpckit.planning.groups import WhereOf, members, terms_of
from hpckit.planning.hosting import MARGIN, Load, fit_host, total_time
from hpckit.planning.packing import divide
from hpckit.planning.place import place
from hpckit.planning.requests import host_request
from hpckit.planning.sizing import Boost, Fit
from hpckit.records import groups
from hpckit.records.batch import Shape
from hpckit.records.groups import HostDir
from hpckit.records.plan import StepPlan


@dataclass(frozen=True)
class HostDraft:
    folder: HostDir
    loads: tuple[Load, ...]
    fit: Fit
    request: JobRequest
    estimate: Estimate | None = None

    @property
    def seconds(self) -> int:
        """Of this job and of those that go on from it, if every task runs to its time limit."""
        return total_time(self.loads, self.fit.shape)

    @property
    def gpu_hours(self) -> float:
        return self.fit.shape.gpus_held * self.seconds / 3600


def plan_hosts(
    state: RunState, drafts: Sequence[Draft], site: Site, estimate: Estimator, where: WhereOf, unlisted: Collection[str]
) -> Iterator[HostDraft]:
    """One for each group that has drafts. Raises InputError for one that cannot be had."""
    firsts = {draft.group: draft for draft in reversed(drafts) if draft.group}
    for group in dict.fromkeys(draft.group for draft in drafts if draft.group):
        at = where(firsts[group].step) / "group"
        loads = _loads(state, firsts[group], site, unlisted)
        try:
            sized = fit_host(loads, site, at, firsts[group].batch.avoid)
        except InputError as error:
            cause = f"the group {group} needs the most that any of its steps does, and {error.cause}"
            raise at.error(cause, "Put the steps into different groups.") from None
        with at.blame():
            host = _accepted(state, group, loads, sized, site, estimate)
        yield host


def draft_host(state: RunState, draft: Draft, site: Site, estimate: Estimator) -> HostDraft:
    """For a batch that no host can take. Raises RefusedError."""
    assert draft.group is not None
    loads = _loads(state, draft, site)
    try:
        sized = fit_host(loads, site, Where(), draft.batch.avoid)
    except InputError:
        loads = [Load(draft.step, draft.pack.fit, 1)]  # a retry has grown beyond what goes with the other steps
        sized = fit_host(loads, site, Where(), draft.batch.avoid)
    return _accepted(state, draft.group, loads, sized, site, estimate)


def _accepted(
    state: RunState, group: str, loads: Sequence[Load], sized: Fit, site: Site, estimate: Estimator
) -> HostDraft:
    """A QOS may allow less time than the partition does, so the time is cut until Slurm accepts it."""
    number = max((folder.number for folder in groups.hosts_of(state.run, group)), default=0) + 1
    folder = groups.host_dir(state.run, group, number)
    longest = max(load.fit.shape.time for load in loads)
    while True:
        placement = place(sized, site, pool=False, now=time.time())
        request = host_request(state.run, state.plan, folder, sized, placement, site)
        try:
            return HostDraft(folder, tuple(loads), sized, request, try_request(request, sized, site, estimate))
        except RefusedError:
            if sized.shape.time <= longest:
                raise
        shorter = replace(sized.shape, time=max((sized.shape.time - MARGIN) // 2, longest))
        why = "Slurm refuses more; the group goes on in a new job"
        sized = replace(sized, shape=shorter, reasons={**sized.reasons, "time": why})


def _loads(state: RunState, draft: Draft, site: Site, unlisted: Collection[str] = ()) -> list[Load]:
    """`retry` may have moved some steps to other terms than the draft's. Those get a host of their own."""
    assert draft.group is not None
    terms = terms_of(draft.pack.fit.needs, state.plan)
    loads: list[Load] = []
    for step in members(state.plan, draft.group):
        for (number, rounds, boost), count in _work_left(state, step, step.name in unlisted).items():
            variant = step.variants[number]
            sized = fit(variant.needs, variant.launch, site, Where(keys=("steps", step.name, "resources")), boost)
            if terms_of(sized.needs, state.plan) == terms:
                loads += _divided(step, count, rounds, sized, site)
    if not any(load.step == draft.step and load.fit.shape == draft.pack.fit.shape for load in loads):
        loads.append(Load(draft.step, draft.pack.fit, 1))
    return loads


def _divided(step: StepPlan, count: int, rounds: int, sized: Fit, site: Site) -> list[Load]:
    """One load for each shape. A large sweep has several arrays of the same."""
    loads: dict[Shape, Load] = {}
    for pack in divide(step, range(count), sized, site):
        load = loads.get(pack.fit.shape) or Load(step.name, pack.fit, 0, rounds, step.max_running)
        loads[pack.fit.shape] = replace(load, jobs=load.jobs + pack.jobs)
    return list(loads.values())


def _work_left(state: RunState, step: StepPlan, is_unlisted: bool) -> Counter[tuple[int, int, Boost]]:
    """How many tasks that have no job it can come to, by variant, rounds and boost."""
    work: Counter[tuple[int, int, Boost]] = Counter()
    waiting = state.unexpanded.get(step.name)
    if is_unlisted:
        work[0, step.rounds, Boost()] = len(step.tasks)
    elif waiting and waiting.state is State.PENDING and step.late:
        work[0, step.rounds, Boost()] = step.late.bound
    for task in state.tasks[step.name]:
        if task.due or task.is_undecided:
            work[task.task.variant, step.rounds - len(task.rounds), boost_of(task, ())] += task.size
    return +work
