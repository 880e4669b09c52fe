"""Which nodes of its partition a job could be given, ever and now."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass

from hpckit.model.reservations import Reservation
from hpckit.model.site import Node, Site
from hpckit.placement import hostlist
from hpckit.planning.policy import flags_of
from hpckit.planning.sizing import Fit


@dataclass(frozen=True)
class Candidates:
    """Each set holds the next."""

    #: Of the right kind, not excluded, and inside the job's reservation if it has one.
    eligible: frozenset[str]
    #: Not down, drained, or reserved for others while the job would run.
    usable: frozenset[str]
    #: With room for the job now.
    idle: frozenset[str]
    #: And not held back, as for another job that waits.
    free: frozenset[str]


def candidates(fit: Fit, site: Site, now: float) -> Candidates:
    flags = flags_of(site, fit.needs)
    names = set(fit.partition.nodes) - set(fit.avoid) - _listed(flags.get("exclude", ""))
    wanted = set(filter(None, flags.get("reservation", "").split(",")))
    own = [reservation for reservation in site.reservations if reservation.name in wanted]
    if wanted:
        names &= {node for reservation in own for node in reservation.nodes}
    nodes = [site.nodes[name] for name in names if name in site.nodes and site.nodes[name].hardware in fit.hardware]
    healthy = [node for node in nodes if node.healthy]
    if wanted:
        # Slurm shows these nodes as reserved, which holds back every job but this one.
        has_begun = any(reservation.start <= now for reservation in own)
        usable = healthy
        idle = free = [node for node in usable if has_begun and _has_room(node, fit)]
    else:
        reserved = _reserved(site.reservations, now, now + fit.shape.time)
        usable = [node for node in healthy if node.name not in reserved]
        idle = [node for node in usable if _has_room(node, fit)]
        free = [node for node in idle if node.open]
        if len(usable) < fit.shape.nodes:
            usable = healthy  # the job has to wait until the reservations are over, as for maintenance
    return Candidates(*(frozenset(node.name for node in some) for some in (nodes, usable, idle, free)))


def _listed(text: str) -> set[str]:
    """Slurm also takes the name of a file here, and refuses what is neither."""
    try:
        return set(hostlist.expand(text))
    except ValueError:
        return set()


def _reserved(reservations: Collection[Reservation], start: float, end: float) -> set[str]:
    overlapping = (own for own in reservations if own.start < end and own.end > start)
    return {node for reservation in overlapping for node in reservation.nodes}


def _has_room(node: Node, fit: Fit) -> bool:
    shape, offer, hardware, used = fit.shape, fit.offer, node.hardware, node.used
    if not used.cpus:
        return True
    if fit.needs.exclusive or fit.partition.whole_nodes:
        return False
    gpus = hardware.count(offer.gres, offer.model) - used.count(offer.gres, offer.model) if offer else 0
    return (
        hardware.cpus - used.cpus >= shape.cpus * shape.processes_per_node
        and hardware.memory - used.memory >= (shape.memory or 0)
        and (not offer or gpus >= shape.gpus_per_node * offer.units)
    )
