"""Divides a step's tasks among jobs."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from hpckit.model.resources import Needs
from hpckit.model.site import Site
from hpckit.model.units import human_time, plural
from hpckit.planning.sizing import Fit
from hpckit.records.plan import StepPlan
from hpckit.records.tasks import MAX_FOLDERS

#: Tasks up to this long are packed unasked.
SHORT = 300
#: An automatic pack is this many jobs, unless they would each run longer than LONGEST_PACK.
PACK_JOBS = 4
LONGEST_PACK = 4 * 3600
#: The jobs of a fed step have time for as many tasks as fit into so many seconds, at least.
SHORTEST_POOL = 1800
#: Up to this many multi-node tasks get a job and a pool each. More become an array, which shares its directives.
PLACED_JOBS = 32
#: In a group a job costs only a fork, so up to this many short tasks get one each, and start as their own parents end.
UNPACKED_IN_GROUP = 200


@dataclass(frozen=True)
class Pack:
    """One submission: tasks by index, the jobs of the array, and each job's share (None: all pull from all)."""

    fit: Fit
    indices: Sequence[int]
    jobs: int
    share: int | None = 1
    #: How many of the jobs may run at once, where that is fewer than all.
    throttle: int | None = None


def divide(step: StepPlan, indices: Sequence[int], fit: Fit, site: Site) -> Iterator[Pack]:
    tasks = min(len(indices), step.max_running or len(indices))
    if step.is_fed:
        tasks = step.max_running or 1
    if fit.side_by_side and tasks > 1 and step.pack != 1 and _can_pack(step, fit.needs, fit.shape.launch):
        fit = fit.side_by_side
    for pack in _divide(step, indices, replace(fit, room=min(fit.room, step.max_running or fit.room)), site):
        at_once = (step.max_running or len(indices)) // pack.fit.shape.slots
        yield replace(pack, throttle=at_once) if step.max_running and at_once < pack.jobs else pack


def is_pulled(step: StepPlan, needs: Needs, launch: str, backend: str) -> bool:
    """Whether a few jobs take its tasks from one list."""
    is_short = needs.time is None or needs.time <= SHORT
    return _can_pack(step, needs, launch) and step.pack is None and (is_short or step.warm or backend == "local")


def _can_pack(step: StepPlan, needs: Needs, launch: str) -> bool:
    return launch == "single" and not step.checkpoint and not needs.exclusive


def _divide(step: StepPlan, indices: Sequence[int], fit: Fit, site: Site) -> Iterator[Pack]:
    count, shape = len(indices), fit.shape
    if step.is_fed:
        yield _pool(indices, fit, site, step.max_running or 1)
        return
    can_pack = count > 1 and _can_pack(step, fit.needs, shape.launch)
    follows_each_parent = step.group is not None and count <= UNPACKED_IN_GROUP and not step.warm
    if step.folds or (count > 1 and not follows_each_parent and is_pulled(step, fit.needs, shape.launch, site.backend)):
        yield _pull(indices, fit, site)
        return
    # A task with a job of its own would be billed a whole node. In a group it is the host that shares the node out.
    fills_node = fit.partition.whole_nodes and not step.group
    share = min(step.pack or (fit.room if fills_node else 1), count) if can_pack else 1
    if share > 1:
        fit = _packed(fit, min(fit.room, share), share)
    placed = not step.group and shape.nodes > 1 and fit.needs.placement != "any" and count <= PLACED_JOBS
    width = 1 if placed else min(site.max_array, MAX_FOLDERS)  # each job of an array has a log in its folder
    for first in range(0, count, width * share):
        own = indices[first : first + width * share]
        yield Pack(fit, own, -(-len(own) // share), share)


def narrow(pack: Pack, jobs: int) -> Pack:
    """The part of a pack that fits into this many jobs; the rest stays due."""
    if pack.jobs <= jobs:
        return pack
    return replace(pack, jobs=jobs, indices=pack.indices if pack.share is None else pack.indices[: jobs * pack.share])


def _pull(indices: Sequence[int], fit: Fit, site: Site) -> Pack:
    count = len(indices)
    jobs = 1 if site.backend == "local" else min(PACK_JOBS, count, site.max_array)
    slots = min(fit.room, count if fit.partition.whole_nodes else -(-count // jobs))
    jobs = min(jobs, -(-count // slots))
    if fit.needs.time and site.backend != "local":
        longest = min(LONGEST_PACK, fit.partition.max_time or LONGEST_PACK)
        jobs = min(max(jobs, -(-count * fit.shape.time // (slots * longest))), site.max_array, count)
    return Pack(_packed(fit, slots, -(-count // jobs)), indices, jobs, None)


def _pool(indices: Sequence[int], fit: Fit, site: Site, workers: int) -> Pack:
    """All the workers that a fed step may have, with time for tasks that are still to come."""
    slots = _pool_slots(fit, site, workers)
    jobs = min(workers // slots, site.max_array)
    rounds = max(-(-len(indices) // (jobs * slots)), SHORTEST_POOL // fit.shape.time)
    rounds = max(min(rounds, LONGEST_PACK // fit.shape.time), 1)
    return Pack(_packed(fit, slots, rounds * slots), indices, jobs, None)


def _pool_slots(fit: Fit, site: Site, workers: int) -> int:
    """A job stays while any of its slots is busy, so a GPU gets a job of its own where that frees it sooner."""
    if site.backend == "local" and not fit.shape.gpus_per_node:
        return workers
    most = min(fit.room, workers)
    if site.backend != "local" and not fit.partition.whole_nodes:
        most = 1 if fit.shape.gpus_per_node else min(most, -(-workers // PACK_JOBS))
    return next((slots for slots in range(most, (most - 1) // 2, -1) if workers % slots == 0), most)


def _packed(fit: Fit, slots: int, tasks: int) -> Fit:
    shape, rounds = fit.shape, -(-tasks // slots)
    if fit.needs.time is None:
        why = "the default; a job that nears it hands its other tasks on"
        return replace(fit, shape=replace(shape, slots=slots), reasons={**fit.reasons, "time": why})
    time = min(shape.time * rounds + 60, fit.partition.max_time or shape.time * rounds + 60)
    why = f"{plural(rounds, 'round')} of {human_time(shape.time)}, and a minute to start"
    packed = replace(shape, slots=slots, time=time, task_time=shape.time)
    return replace(fit, shape=packed, reasons={**fit.reasons, "time": why})
