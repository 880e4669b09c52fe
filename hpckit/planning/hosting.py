"""Sizes the job that a group's steps share. It is pure."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from hpckit.model.site import Site
from hpckit.model.units import MIB
from hpckit.model.where import Where
from hpckit.planning.fit import fit
from hpckit.planning.policy import flags_of
from hpckit.planning.sizing import Boost, Fit
from hpckit.records.batch import Shape

#: Seconds that a host has besides those of its tasks, to start and to hand on what is left.
MARGIN = 60


class Amount(NamedTuple):
    """Of one node."""

    cpus: int
    gpus: int
    memory: int


@dataclass(frozen=True)
class Load:
    """Inner jobs of one step that are all alike."""

    step: str
    fit: Fit
    jobs: int
    rounds: int = 1
    max_running: int | None = None

    @property
    def limit(self) -> int:
        """The most that may run at once."""
        if self.max_running is None:
            return self.jobs
        return max(min(self.jobs, self.max_running // self.fit.shape.slots), 1)

    @property
    def width(self) -> int:
        """How many it would have side by side. A sweep asks for one node at most."""
        if self.fit.shape.launch != "single":
            return 1
        return max(min(self.limit, self.fit.room // self.fit.shape.slots), 1)

    def at_once(self, host: Shape) -> int:
        if self.fit.shape.launch != "single":
            return 1
        pairs = zip(amount_of(host), amount_of(self.fit.shape), strict=True)
        on_a_node = min(held // needed for held, needed in pairs if needed and held)
        return max(min(self.limit, on_a_node * host.nodes), 1)

    def seconds(self, host: Shape) -> int:
        return -(-self.jobs // self.at_once(host)) * self.fit.shape.time * self.rounds


def amount_of(shape: Shape) -> Amount:
    cpus = shape.cpus * shape.processes_per_node * shape.slots
    return Amount(cpus, shape.gpus_per_node * shape.slots, (shape.memory or 0) * shape.slots)


def holds(host: Shape, inner: Shape) -> bool:
    pairs = zip(amount_of(host), amount_of(inner), strict=True)
    return inner.nodes <= host.nodes and inner.time <= host.time and all(needed <= held for held, needed in pairs)


def total_time(loads: Sequence[Load], host: Shape) -> int:
    """If the steps run one after the other, each to its limit."""
    return sum(load.seconds(host) for load in loads) + MARGIN


def fit_host(loads: Sequence[Load], site: Site, where: Where, avoid: tuple[str, ...] = ()) -> Fit:
    """The most nodes, GPUs, CPUs and memory that any of the loads needs. Raises InputError."""
    amounts = [[part * load.width for part in amount_of(load.fit.shape)] for load in loads]
    most = Amount(*map(max, zip(*amounts, strict=True)))
    widest = max(loads, key=lambda load: (load.fit.shape.nodes, load.fit.shape.gpus_per_node * load.width))
    nodes = widest.fit.shape.nodes
    needs = replace(
        widest.fit.needs,
        nodes=nodes,
        processes=nodes,
        gpus=most.gpus * nodes,
        gpus_per_node=None,
        cpus=most.cpus,
        memory=max(most.memory, MIB),
        time=max(load.fit.needs.time or 0 for load in loads) or None,
    )
    threads = next((load.fit.threads_per_core for load in loads if load.fit.threads_per_core), None)
    if threads and flags_of(site, needs).keys().isdisjoint(("hint", "threads-per-core")):
        needs = replace(needs, sbatch=(*needs.sbatch, ("threads-per-core", str(threads))))
    sized = fit(needs, "ranks" if nodes > 1 else "single", site, where, Boost(avoid=avoid))
    wanted = total_time(loads, sized.shape)
    time = min(wanted, sized.partition.max_time or wanted)
    reasons = dict.fromkeys(("nodes", "gpus", "cpus", "memory"), "the most that a step needs")
    reasons["time"] = "the steps' limits, one after the other, and a minute"
    if time < wanted:
        reasons["time"] = "the partition's limit; the group goes on in a new job"
    return replace(sized, shape=replace(sized.shape, time=time), reasons=reasons)
