"""Decides how to ask Slurm for a good place on the network.

Slurm's own choice is greedy and `--switches` only checks it, so the means that works is a *pool*: every node outside
the best leaves is excluded.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from hpckit.backends.base import Directive, Estimate
from hpckit.model.site import Node, Site, Topology
from hpckit.model.units import human_time, plural, slurm_time
from hpckit.placement import hostlist
from hpckit.placement.choose import Choice, choose, describe_spans, fewest_leaves, route_of, routes, spans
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

    @property
    def switches(self) -> str | None:
        return next((directive.value for directive in self.directives if directive.name == "switches"), None)


def place(fit: Fit, site: Site, pool: bool, taken: Collection[str] = ()) -> Placement:
    """`pool` is False for a job that cannot start now, since today's free nodes say nothing of its turn."""
    mode, count = fit.needs.placement, fit.shape.nodes
    if count == 1 or site.backend == "local":
        return Placement()
    topology = site.topology(fit.partition.name)
    if topology.kind == "flat":
        return Placement(notes=("this site describes no network, so placement is left to Slurm",) * (mode != "any"))
    if mode == "any":
        segment = Directive("segment", "1", "placement: any, so the nodes need not share a block")
        return Placement(directives=(segment,) if _has_segments(topology, site) else ())
    parts = routes(topology)
    nodes = [site.nodes[name] for name in fit.partition.nodes if name in site.nodes and name not in fit.avoid]
    eligible = [node for node in nodes if node.hardware in fit.hardware]
    free = {node.name for node in eligible if node.name not in taken and _is_free(node, fit)}
    healthy = {node.name for node in eligible if node.healthy}
    best = choose(parts, healthy, count, prefer=free) or choose(parts, [node.name for node in eligible], count)
    if best is None:
        return Placement(notes=("no part of the described network holds that many such nodes",))
    leaves = fewest_leaves(parts, healthy, count) or best.spans[-1]
    if topology.dragonfly and leaves > 1:
        return Placement(notes=("on a dragonfly network Slurm spreads a job that outgrows one leaf, on purpose",))
    placement = Placement(mode, best.spans, directives=_hints(fit, site, topology, leaves))
    if mode == "strict" and (racks := _racks(topology, healthy, count, fit)):
        return replace(placement, constraint=racks, notes=("the job waits for any one rack",))
    now = choose(parts, free, count) if pool else None
    if mode == "strict":
        # A node that is down or drained now is left out of the pool, so that the job never waits for it.
        return _pooled(placement, now if now and now.spans <= best.spans else best, fit, site)
    if now is None or (topology.dragonfly and now.spans[-1] > 1):
        why = "too few nodes are free now for a pool" if pool else "a pool is chosen when the job becomes ready"
        return replace(placement, notes=(why,) if len(best.pool) < len(nodes) else ())
    return _pooled(placement, now, fit, site)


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
    return replace(place(fit, site, pool=False), notes=(why,))


def spans_of(nodes: Sequence[str], fit: Fit, site: Site) -> tuple[int, ...]:
    return spans(route_of(site.topology(fit.partition.name), nodes).values())


def _pooled(placement: Placement, choice: Choice, fit: Fit, site: Site) -> Placement:
    topology, inside = site.topology(fit.partition.name), set(choice.pool)
    # Excluding the rest works on every release and under every plugin, which listing the pool does not.
    exclude = tuple(name for name in fit.partition.nodes if name not in inside)
    if not exclude:
        return placement
    where = f"{hostlist.abridge(choice.nodes)}, on {describe_spans(choice.spans, topology.kind)}"
    if placement.mode == "strict":
        note = f"the job waits for the best shape there is, such as {where}"
    else:
        note = f"free now: {where}; the pool is released after {human_time(fit.needs.patience)}"
    # A smaller --switches than the pool needs would only make the job wait.
    return replace(
        placement,
        choice=choice,
        directives=_hints(fit, site, topology, choice.spans[-1], pooled=True),
        exclude=exclude,
        notes=(note,),
    )


def _hints(fit: Fit, site: Site, topology: Topology, leaves: int, pooled: bool = False) -> tuple[Directive, ...]:
    count, patience = fit.shape.nodes, fit.needs.patience
    if topology.source != "slurm":
        return ()
    if topology.kind == "tree":
        why = f"the fewest leaf switches that hold {count} such nodes{' in the pool' * pooled}"
        if patience > site.max_switch_wait:
            why += f"; the site cuts the wait to {human_time(site.max_switch_wait)}"
        return (Directive("switches", f"{leaves}@{slurm_time(min(patience, site.max_switch_wait))}", why),)
    if _has_segments(topology, site) and count > topology.block_sizes[-1] and count % leaves == 0:
        return (Directive("segment", str(count // leaves), f"equal parts, in {plural(leaves, 'block')}"),)
    return ()


def _has_segments(topology: Topology, site: Site) -> bool:
    return topology.kind == "block" and topology.source == "slurm" and site.version >= (24, 5)


def _racks(topology: Topology, nodes: Collection[str], count: int, fit: Fit) -> str:
    """`[a|b]` makes Slurm itself wait for whichever rack frees first. A job can have one such bracket."""
    if topology.source != "features" or "[" in (fit.needs.constraint or ""):
        return ""
    racks = [domain.name for domain in topology.domains if sum(node in nodes for node in domain.nodes) >= count]
    return f"[{'|'.join(racks[:MAX_ALTERNATIVES])}]" if racks else ""


def _is_free(node: Node, fit: Fit) -> bool:
    shape, offer, hardware, used = fit.shape, fit.offer, node.hardware, node.used
    if not node.open or not used.cpus:
        return node.open
    if fit.needs.exclusive or fit.partition.whole_nodes:
        return False
    gpus = hardware.count(offer.gres, offer.model) - used.count(offer.gres, offer.model) if offer else 0
    return (
        hardware.cpus - used.cpus >= shape.cpus * shape.processes_per_node
        and hardware.memory - used.memory >= (shape.memory or 0)
        and (not offer or gpus >= shape.gpus_per_node * offer.units)
    )
