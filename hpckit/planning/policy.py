"""What a site allows a job in one partition, under one account and QOS. The order of the limits is Slurm's own."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from hpckit.model.accounting import Association, Cap, Limit, Qos, Terms
from hpckit.model.profile import PartitionLimits
from hpckit.model.resources import Needs
from hpckit.model.site import Partition, Site
from hpckit.model.units import human_size, human_time, plural
from hpckit.records.batch import Shape


class Bound(NamedTuple):
    limit: Limit
    value: int
    #: What sets it, as in "the QOS debug".
    holder: str


class Breach(NamedTuple):
    """Why a site would not run a job, and the key of `resources` at fault."""

    key: str
    why: str


class _Measure(NamedTuple):
    key: str
    of: Callable[[Shape], int]
    spell: Callable[[int], str]


def _cpus(shape: Shape) -> int:
    return shape.cpus * shape.processes_per_node * shape.slots


def _gpus(shape: Shape) -> int:
    return shape.gpus_per_node * shape.slots


def _memory(shape: Shape) -> int:
    return (shape.memory or 0) * shape.slots


_NODES = _Measure("nodes", lambda shape: shape.nodes, lambda count: plural(count, "node"))
_CPUS = _Measure("cpus", lambda shape: _cpus(shape) * shape.nodes, lambda count: plural(count, "CPU"))
_GPUS = _Measure("gpus", lambda shape: _gpus(shape) * shape.nodes, lambda count: plural(count, "GPU"))
_MEASURES = {
    Limit.TIME: _Measure("time", lambda shape: shape.time, human_time),
    Limit.NODES: _NODES,
    Limit.CPUS: _CPUS,
    Limit.GPUS: _GPUS,
    Limit.MEMORY: _Measure("memory", lambda shape: _memory(shape) * shape.nodes, human_size),
    Limit.CPUS_PER_NODE: _Measure("cpus", _cpus, lambda count: f"{plural(count, 'CPU')} on a node"),
    Limit.GPUS_PER_NODE: _Measure("gpus", _gpus, lambda count: f"{plural(count, 'GPU')} on a node"),
    Limit.MEMORY_PER_NODE: _Measure("memory", _memory, lambda size: f"{human_size(size)} on a node"),
    Limit.MIN_NODES: _NODES,
    Limit.MIN_CPUS: _CPUS,
    Limit.MIN_GPUS: _GPUS,
}
_LOWER = (Limit.MIN_NODES, Limit.MIN_CPUS, Limit.MIN_GPUS)


@dataclass(frozen=True)
class Policy:
    bounds: tuple[Bound, ...] = ()
    caps: tuple[Cap, ...] = ()
    #: Why no job at all is allowed, if so.
    bar: Breach | None = None
    told: PartitionLimits = field(default_factory=PartitionLimits)

    def breach(self, shape: Shape) -> Breach | None:
        if self.bar:
            return self.bar
        bounds = list(self._bounds_for(shape.nodes))
        for limit, value, holder in bounds:
            if limit not in _LOWER and any(other.limit is limit and other.value < value for other in bounds):
                continue  # a tighter one is the one to tell
            key, measure, spell = _MEASURES[limit]
            asked = measure(shape)
            if limit in _LOWER and asked < value:
                return Breach(key, f"{holder} takes jobs of {spell(value)} or more")
            if limit not in _LOWER and asked > value:
                return Breach(key, f"{holder} allows {spell(value)}, not {spell(asked)}")
        return None

    def max_time(self, nodes: int) -> int | None:
        return min((bound.value for bound in self._bounds_for(nodes) if bound.limit is Limit.TIME), default=None)

    def max_cpus(self, nodes: int) -> int | None:
        """On each node of a job of so many, as are the next two."""
        return self._per_node(Limit.CPUS, Limit.CPUS_PER_NODE, nodes)

    def max_gpus(self, nodes: int) -> int | None:
        return self._per_node(Limit.GPUS, Limit.GPUS_PER_NODE, nodes)

    def max_memory(self, nodes: int) -> int | None:
        return self._per_node(Limit.MEMORY, Limit.MEMORY_PER_NODE, nodes)

    @property
    def fewest_nodes(self) -> int:
        return max((bound.value for bound in self.bounds if bound.limit is Limit.MIN_NODES), default=0)

    def _per_node(self, total: Limit, each: Limit, nodes: int) -> int | None:
        values = [bound.value // nodes for bound in self.bounds if bound.limit is total]
        return min(values + [bound.value for bound in self.bounds if bound.limit is each], default=None)

    def _bounds_for(self, nodes: int) -> Iterator[Bound]:
        yield from self.bounds
        if seconds := self.told.time_for(nodes):
            yield Bound(Limit.TIME, seconds, f"for {plural(nodes, 'node')} the site profile")


def policy_of(site: Site, partition: Partition, needs: Needs) -> Policy:
    accounting = site.accounting
    association = accounting.association(needs.account, partition.name)
    qos_name = (needs.qos or (association.default_qos if association else "")).lower()
    own = accounting.qos.get(qos_name)
    order = [accounting.qos.get(partition.qos), own]
    if own and own.overrides_partition:
        order.reverse()
    in_order = [qos for qos in order if qos]
    told = site.profile.limits.get(partition.name, PartitionLimits())
    caps = _caps(in_order, association)
    bar = _bar(site, partition, needs, association, qos_name, caps)
    if site.max_jobs:
        caps = [Cap("the site profile", "you", site.max_jobs)]
    if told.max_jobs:
        caps.append(Cap(f"the partition {partition.name}", "you", told.max_jobs, partition=partition.name))
    return Policy((*_of_partition(partition, own), *_of_accounting(in_order, association)), tuple(caps), bar, told)


def breach_under(terms: Terms, site: Site, needs: Needs, shape: Shape) -> Breach | None:
    """Of a job as Slurm has taken it. None too if the site hides something that may let it run."""
    known = {partition.name: partition for partition in site.partitions}
    if not site.accounting.is_complete or not known.keys() >= set(terms.partitions):
        return None
    needs = replace(needs, account=terms.account, qos=terms.qos)
    shape = replace(shape, time=min(shape.time, terms.time or shape.time))
    breaches = [policy_of(site, replace(known[name], closed=""), needs).breach(shape) for name in terms.partitions]
    return breaches[0] if all(breaches) else None


def flags_of(site: Site, needs: Needs) -> Mapping[str, str]:
    """The sbatch flags that the profile and the step add."""
    return dict((*site.profile.sbatch, *needs.sbatch))


def _of_partition(partition: Partition, qos: Qos | None) -> Iterator[Bound]:
    limits = {Limit.TIME: partition.max_time, Limit.NODES: partition.max_nodes, Limit.MIN_NODES: partition.min_nodes}
    for limit, value in limits.items():
        if value and not (qos and limit in qos.lifts):
            yield Bound(limit, value, "it")


def _of_accounting(in_order: Sequence[Qos], association: Association | None) -> Iterator[Bound]:
    """The first that sets a limit decides it, even where a later one is lower."""
    holders = [(f"the QOS {qos.name}", qos.limits) for qos in in_order]
    if association:
        holders.append((f"the account {association.account}", association.limits))
    for limit in Limit:
        bounds = [Bound(limit, limits[limit], holder) for holder, limits in holders if limit in limits]
        yield from bounds[:1]


def _caps(in_order: Sequence[Qos], association: Association | None) -> list[Cap]:
    def first(*caps: Cap | None) -> list[Cap]:
        return [cap for cap in caps if cap][:1]

    account, own_cap = (association.account, association.user_cap) if association else ("", None)
    of_groups = first(*(qos.group_cap for qos in in_order)) or list(association.group_caps if association else ())
    return [
        *first(*(qos.user_cap for qos in in_order), own_cap),
        *first(*(qos.account_caps.get(account) for qos in in_order)),
        *of_groups,
    ]


def _bar(
    site: Site, partition: Partition, needs: Needs, association: Association | None, qos: str, caps: Sequence[Cap]
) -> Breach | None:
    if partition.closed:
        return Breach("partition", partition.closed)
    if partition.needs_reservation and not flags_of(site, needs).get("reservation"):
        return Breach("partition", "it takes only jobs with a reservation")
    if association and not _is_allowed(association.accounts, partition.allowed_accounts, partition.denied_accounts):
        return Breach("account", f"it is not for the account {association.account}")
    if qos and not _is_allowed([qos], partition.allowed_qos, partition.denied_qos):
        return Breach("qos", f"it is not for the QOS {qos}")
    return next((Breach("account", str(cap)) for cap in caps if cap.limit == 0), None)


def _is_allowed(names: Sequence[str], allowed: Sequence[str], denied: Sequence[str]) -> bool:
    """Slurm reads a deny list only where there is no allow list."""
    if allowed:
        return any(name in allowed for name in names)
    return not any(name in denied for name in names)
