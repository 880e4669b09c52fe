"""Decides how to ask Slurm for a good place on the network.

Slurm's own choice is greedy and `--switches` only checks it, so the means that works is a *pool*: every node outside
the best leaves is excluded. A job that has to queue on a large machine is *followed*: it is looked at from time to
time, and each look gives it a wide pool.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

from hpckit.backends.base import Directive, Estimate
from hpckit.model.site import Site, Topology
from hpckit.model.units import human_time, plural, slurm_time
from hpckit.placement import hostlist
from hpckit.placement.choose import Choice, Route, choose, describe_spans, fewest_leaves, route_of, routes, spans
from hpckit.placement.supply import FIRST_WAIT, RunningJob, groups_of, has_choice, wide_pool
from hpckit.planning.candidates import candidates
from hpckit.planning.policy import flags_of
from hpckit.planning.sizing import Fit

#: Slurm's two estimates are asked for one after the other, so they may differ by this much for no reason.
ESTIMATE_SLACK = 10
MAX_ALTERNATIVES = 64


@dataclass(frozen=True)
class Placement:
    mode: str = "any"
    #: The best spans that the hardware allows.
    aim: tuple[int, ...] = ()
    choice: Choice | None = None
    directives: tuple[Directive, ...] = ()
    #: The nodes to exclude, and a bracketed constraint to add.
    exclude: tuple[str, ...] = ()
    constraint: str = ""
    notes: tuple[str, ...] = ()
    is_followed: bool = False
    #: If it has a pool, the directives that it would have with none.
    unpooled: tuple[Directive, ...] | None = None

    @property
    def switches(self) -> str | None:
        return next((directive.value for directive in self.directives if directive.name == "switches"), None)


def place(fit: Fit, site: Site, pool: bool, taken: Collection[str] = (), now: float = 0) -> Placement:
    """How to submit a job.

    Args:
        pool: False for a job that cannot start now, since today's free nodes say nothing of its turn.
        taken: free nodes that are meant for other jobs.
        now: says which reservations are in the way.
    """
    mode, count = fit.needs.placement, fit.shape.nodes
    if count == 1 or site.backend == "local":
        return Placement()
    topology = site.topology(fit.partition.name)
    if topology.kind == "flat":
        return Placement(notes=("this site describes no network, so placement is left to Slurm",) * (mode != "any"))
    if mode == "any":
        segment = Directive("segment", "1", "placement: any, so the nodes need not share a block")
        return Placement(directives=(segment,) if _has_segments(topology, site) else ())
    parts, nodes = routes(topology), candidates(fit, site, now)
    free = nodes.free.difference(taken)
    best = choose(parts, nodes.usable, count, prefer=free) or choose(parts, nodes.eligible, count)
    if best is None:
        return Placement(notes=("no part of the described network holds that many such nodes",))
    leaves = fewest_leaves(parts, nodes.usable, count) or best.spans[-1]
    if topology.dragonfly and leaves > 1:
        return Placement(notes=("on a dragonfly network Slurm spreads a job that outgrows one leaf, on purpose",))
    placement = Placement(mode, best.spans, directives=_hints(fit, site, topology, leaves))
    if mode == "strict" and (racks := _racks(topology, nodes.usable, count, fit)):
        return replace(placement, constraint=racks, notes=("the job waits for any one rack",))
    at_once = choose(parts, free, count) if pool else None
    if mode == "strict":
        # A node that is down or drained now is left out of the pool, so that the job never waits for it.
        return _pooled(placement, at_once if at_once and at_once.spans <= best.spans else best, fit, site)
    if site.hides_nodes:
        return replace(placement, notes=("the site hides which nodes are free, so the job gets no pool",))
    has_room = len(best.pool) < len(nodes.eligible)
    if not pool:
        return replace(placement, notes=("a pool is chosen when the job becomes ready",) * has_room)
    if topology.kind == "tree" and not topology.dragonfly and has_choice(_groups(parts, nodes.usable), count):
        # Among so many leaves the fewest are seldom free, and waiting for them would miss the gaps of backfill.
        no_wait = _hints(fit, site, topology, leaves, waits=False)
        placement = replace(placement, directives=no_wait, is_followed=_can_follow(fit, site))
    if at_once is None or (topology.dragonfly and at_once.spans[-1] > 1):
        return _unpooled(placement, "too few nodes are free now for a pool") if has_room else placement
    return _pooled(placement, at_once, fit, site)


def settle(pooled: Placement, fit: Fit, site: Site, estimate: Estimate | None, plain: Estimate | None) -> Placement:
    """Keep a compact job's pool only if, by Slurm's own estimates, it costs neither time nor spans."""
    if pooled.mode != "compact" or pooled.choice is None or plain is None:
        return pooled
    if estimate is None or estimate.start > plain.start + ESTIMATE_SLACK:
        why = "Slurm would start it later in a pool, so it gets none"
    elif (theirs := spans_of(plain.nodes, fit, site)) and theirs < pooled.choice.spans:
        why = "Slurm's own choice is better than the free nodes allow, so it gets no pool"
    else:
        return pooled
    return _unpooled(without_pool(pooled), why)


def place_in_queue(
    placement: Placement, fit: Fit, site: Site, running: Sequence[RunningJob], waited: float, now: float
) -> Placement:
    """A followed job's wide pool, after it has `waited` so many seconds. `placement` is what it would get if new."""
    parts, nodes = routes(site.topology(fit.partition.name)), candidates(fit, site, now)
    groups = _groups(parts, nodes.usable)
    pool = wide_pool(groups, nodes.idle, running, fit.shape.nodes, waited)
    if len(pool) == len(groups):
        return without_pool(placement)
    if placement.choice:
        pool.update(placement.choice.pool)
    exclude = tuple(name for name in fit.partition.nodes if name not in pool)
    return replace(without_pool(placement), choice=Choice((), tuple(sorted(pool)), ()), exclude=exclude)


def without_pool(placement: Placement) -> Placement:
    directives = placement.directives if placement.unpooled is None else placement.unpooled
    return replace(placement, choice=None, exclude=(), directives=directives, unpooled=None, notes=())


def next_look(placement: Placement, fit: Fit, site: Site, waited: float) -> int | None:
    """In how many seconds the job's pool is to be looked at, if it still waits then.

    A job may wait for days, so the pauses grow with the time that it has `waited`.
    """
    patience = max(fit.needs.patience, 1)
    if not site.profile.update_jobs:
        return None
    if placement.choice and placement.mode == "strict":
        return max(patience, round(waited))
    if placement.choice and placement.choice.nodes:
        return patience
    if placement.is_followed:
        return max(patience, math.ceil(FIRST_WAIT - waited), round(waited / 2))
    return None


def spans_of(nodes: Sequence[str], fit: Fit, site: Site) -> tuple[int, ...]:
    return spans(route_of(site.topology(fit.partition.name), nodes).values())


def _groups(parts: Sequence[Mapping[str, Route]], nodes: Collection[str]) -> dict[str, str]:
    """In the part of the network that has most of the nodes."""
    return max((groups_of(part, nodes) for part in parts), key=len, default={})


def _can_follow(fit: Fit, site: Site) -> bool:
    profile = site.profile
    has_own_nodes = not {"nodelist", "nodefile", "contiguous"}.isdisjoint(flags_of(site, fit.needs))
    is_forbidden = "exclude" in profile.drop or not profile.update_jobs
    return profile.submit_from_nodes and not (is_forbidden or has_own_nodes or site.hides_nodes)


def _unpooled(placement: Placement, why: str) -> Placement:
    if placement.is_followed:
        why += f"; if it still waits after {human_time(FIRST_WAIT)}, it is confined to where nodes will come free"
    return replace(placement, notes=(why,))


def _pooled(placement: Placement, choice: Choice, fit: Fit, site: Site) -> Placement:
    topology, inside = site.topology(fit.partition.name), set(choice.pool)
    # Excluding the rest works on every release and under every plugin, which listing the pool does not.
    exclude = tuple(name for name in fit.partition.nodes if name not in inside)
    if not exclude:
        return placement
    where = f"{hostlist.abridge(choice.nodes)}, on {describe_spans(choice.spans, topology.kind)}"
    if placement.mode == "strict":
        note = f"the job waits for the best shape there is, such as {where}"
    elif site.profile.update_jobs:
        note = f"free now: {where}; the pool is released after {human_time(fit.needs.patience)}"
    else:
        note = f"free now: {where}"
    # A smaller --switches than the pool needs would only make the job wait.
    return replace(
        placement,
        choice=choice,
        directives=_hints(fit, site, topology, choice.spans[-1], pooled=True),
        exclude=exclude,
        notes=(note,),
        unpooled=placement.directives,
    )


def _hints(
    fit: Fit, site: Site, topology: Topology, leaves: int, pooled: bool = False, waits: bool = True
) -> tuple[Directive, ...]:
    count, patience = fit.shape.nodes, fit.needs.patience
    if topology.source != "slurm":
        return ()
    if topology.kind == "tree":
        why = f"the fewest leaf switches that hold {count} such nodes{' in the pool' * pooled}"
        if not waits:
            patience, why = 0, f"{why}; the job does not wait for them"
        if patience > site.max_switch_wait:
            why += f"; the site cuts the wait to {human_time(site.max_switch_wait)}"
        return (Directive("switches", f"{leaves}@{slurm_time(min(patience, site.max_switch_wait))}", why),)
    if not _has_segments(topology, site) or count <= topology.block_sizes[-1]:
        return ()
    # A block may list spare nodes, but no segment may be larger than the base size.
    blocks = max(leaves, math.ceil(count / topology.block_sizes[0]))
    if count % blocks or (pooled and blocks > leaves):
        return ()
    return (Directive("segment", str(count // blocks), f"equal parts, in {plural(blocks, 'block')}"),)


def _has_segments(topology: Topology, site: Site) -> bool:
    return topology.kind == "block" and topology.source == "slurm" and site.version >= (24, 5)


def _racks(topology: Topology, nodes: Collection[str], count: int, fit: Fit) -> str:
    """`[a|b]` makes Slurm itself wait for whichever rack frees first. A job can have one such bracket."""
    if topology.source != "features" or "[" in (fit.needs.constraint or ""):
        return ""
    racks = [domain.name for domain in topology.domains if sum(node in nodes for node in domain.nodes) >= count]
    return f"[{'|'.join(racks[:MAX_ALTERNATIVES])}]" if racks else ""
