"""A snapshot of a site: its nodes, partitions and network at one moment, with its profile."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from hpckit.model.accounting import Accounting
from hpckit.model.profile import Profile
from hpckit.model.reservations import Reservation


@dataclass(frozen=True)
class Domain:
    """A switch or a block, with every node below it. Leaves and base blocks are level 0."""

    name: str
    level: int
    nodes: tuple[str, ...]
    children: tuple[str, ...] = ()


@dataclass(frozen=True)
class Topology:
    """`kind` is tree, block or flat."""

    kind: str = "flat"
    domains: tuple[Domain, ...] = ()
    name: str = ""
    block_sizes: tuple[int, ...] = ()
    dragonfly: bool = False
    #: Who knows this network: slurm, or only the profile, through its file or its features.
    source: str = "slurm"


@dataclass(frozen=True)
class Gres:
    """A generic resource, such as `gpu:a100:4`. `model` is "" where the site names none."""

    name: str
    model: str
    count: int


@dataclass(frozen=True)
class Hardware:
    """What jobs can have of a node. Memory is bytes."""

    cpus: int
    memory: int
    gres: tuple[Gres, ...] = ()
    features: tuple[str, ...] = ()
    #: How many of `cpus` are one core.
    threads: int = 1

    def count(self, name: str = "gpu", model: str | None = None) -> int:
        return sum(gres.count for gres in self.gres if gres.name == name and model in (None, gres.model))


@dataclass(frozen=True)
class Node:
    name: str
    hardware: Hardware
    used: Hardware = Hardware(0, 0)
    #: False while it is down or drained.
    healthy: bool = True
    #: False also while it is reserved, planned for another job, or otherwise held back.
    open: bool = True


@dataclass(frozen=True)
class Partition:
    #: "" at a site that hides its partitions. A job then names none.
    name: str
    nodes: tuple[str, ...]
    default: bool = False
    max_time: int | None = None
    min_nodes: int = 0
    max_nodes: int | None = None
    max_cpus_per_node: int | None = None
    max_memory_per_node: int | None = None
    max_memory_per_cpu: int | None = None
    default_memory_per_cpu: int | None = None
    whole_nodes: bool = False
    preemptible: bool = False
    #: Open to some accounts or QOS only.
    restricted: bool = False
    #: Why this user cannot submit here; "" if they can.
    closed: str = ""
    #: The name of its topology; "" for the default one.
    topology: str = ""
    #: It takes jobs, and starts none until it is up again.
    is_down: bool = False
    #: It is used only where it is named.
    is_hidden: bool = False
    #: It is closed to everyone, as for maintenance, and is likely to open again.
    is_suspended: bool = False
    #: The QOS whose limits hold for all its jobs.
    qos: str = ""
    #: Each is empty where it allows all, or denies none.
    allowed_accounts: tuple[str, ...] = ()
    denied_accounts: tuple[str, ...] = ()
    allowed_qos: tuple[str, ...] = ()
    denied_qos: tuple[str, ...] = ()
    needs_reservation: bool = False


@dataclass(frozen=True)
class Site:
    """`backend` is slurm or local."""

    backend: str
    name: str
    profile: Profile = field(default_factory=Profile)
    version: tuple[int, ...] = ()
    nodes: Mapping[str, Node] = field(default_factory=dict)
    partitions: tuple[Partition, ...] = ()
    topologies: Mapping[str, Topology] = field(default_factory=dict)
    max_array: int = 1000
    #: How many jobs the user may have queued in all, if the profile says. `accounting` has Slurm's own caps.
    max_jobs: int | None = None
    max_switch_wait: int = 300
    counts_memory: bool = True
    reservations: tuple[Reservation, ...] = ()
    accounting: Accounting = field(default_factory=Accounting)
    #: Whether a submit filter may give a job another partition, QOS or account than it asks for.
    has_filter: bool = False
    #: Whether the site hides its nodes, so that `nodes` is worked out from its partitions' totals or the profile.
    hides_nodes: bool = False
    #: Whether it hides its partitions, so that `partitions` has only the profile's, each with every node.
    hides_partitions: bool = False

    def partition(self, name: str) -> Partition:
        return next(partition for partition in self.partitions if partition.name == name)

    def topology(self, partition: str | None = None) -> Topology:
        name = next((own.topology for own in self.partitions if own.name == partition), "")
        return self.topologies.get(name, Topology())
