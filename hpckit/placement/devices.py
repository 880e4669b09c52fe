"""Deals a node's GPUs, CPUs and network interfaces out to its processes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise


@dataclass(frozen=True)
class Gpu:
    """`id` is opaque: an index, a UUID or a MIG id, as the device variable gave it."""

    id: str
    #: The CPUs next to it; empty if that is not known.
    cpus: frozenset[int] = frozenset()
    #: NVLink lanes to other GPUs, by id.
    links: Mapping[str, int] = field(default_factory=dict)
    #: Its PCI bridges, from the root down.
    path: tuple[str, ...] = ()
    numa: int | None = None


@dataclass(frozen=True)
class Interface:
    name: str
    address: str
    #: Mbit/s; 0 if unknown.
    speed: int = 0
    infiniband: bool = False
    path: tuple[str, ...] = ()
    numa: int | None = None


@dataclass(frozen=True)
class Binding:
    """What one process gets. `gpus` is every GPU that it sees, its own first."""

    gpus: tuple[Gpu, ...]
    cpus: tuple[int, ...]
    #: False if none of the CPUs next to its GPU was granted.
    near: bool = True


def link_order(gpus: Sequence[Gpu]) -> list[Gpu]:
    """A chain that follows the strongest links, so that neighbouring ranks share NVLink where there is any."""

    def chain_from(first: Gpu) -> list[Gpu]:
        chain, rest = [first], [gpu for gpu in gpus if gpu is not first]
        while rest:
            rest.sort(key=lambda gpu: (-chain[-1].links.get(gpu.id, 0), gpus.index(gpu)))
            chain.append(rest.pop(0))
        return chain

    def strength(chain: list[Gpu]) -> tuple[int, int]:
        lanes = [gpu.links.get(following.id, 0) for gpu, following in pairwise(chain)]
        return sum(map(bool, lanes)), sum(lanes)

    return max(map(chain_from, gpus), key=strength, default=[])


def bind(gpus: Sequence[Gpu], cores: Sequence[Sequence[int]], processes: int, share: bool = True) -> list[Binding]:
    """A binding for each process. `cores` holds the granted CPUs, with the threads of one core together.

    With `share`, each process sees every GPU in a rotated list, which keeps NVLink between them usable. Without it
    the processes are unrelated tasks, and each sees its own GPUs alone.
    """
    chain = link_order(gpus)
    seen: list[tuple[Gpu, ...]] = []
    for index in range(processes):
        first = index * len(chain) // processes
        if share:
            first = index if processes <= len(chain) else first
            seen.append((*chain[first:], *chain[:first]))
        else:
            seen.append(tuple(chain[first : max((index + 1) * len(chain) // processes, first + 1)]))
    wanted = [own[0].cpus if own else frozenset() for own in seen]
    return [
        Binding(own, cpus, not near or not near.isdisjoint(cpus))
        for own, near, cpus in zip(seen, wanted, _deal(cores, wanted), strict=True)
    ]


def _deal(cores: Sequence[Sequence[int]], wanted: Sequence[frozenset[int]]) -> list[tuple[int, ...]]:
    """Equal, disjoint shares. Everyone takes near cores before anyone takes far ones."""
    if len(cores) < len(wanted):
        cores = [(cpu,) for core in cores for cpu in core]
    if len(cores) < len(wanted):
        return [tuple(cpu for (cpu,) in cores)] * len(wanted)
    size, free = len(cores) // len(wanted), list(cores)
    shares: list[list[Sequence[int]]] = [[] for _ in wanted]
    for share, near in zip(shares, wanted, strict=True):
        local = [core for core in free if core[0] in near]
        rivals = sum(other == near and not taken for other, taken in zip(wanted, shares, strict=True))
        share += local[: min(size, -(-len(local) // rivals))]
        free = [core for core in free if core not in share]
    for share in shares:
        lacking = size - len(share)
        share += free[:lacking]
        free = free[lacking:]
    return [tuple(sorted(cpu for core in share for cpu in core)) for share in shares]


def nearest_interface(interfaces: Sequence[Interface], gpu: Gpu | None) -> Interface:
    """The fastest kind of interface, and among those the one with the fewest PCI bridges to the GPU."""

    def merit(interface: Interface) -> tuple[bool, int, int, bool]:
        path = gpu.path if gpu else ()
        shared = next((n for n, (a, b) in enumerate(zip(path, interface.path, strict=False)) if a != b), None)
        common = min(len(path), len(interface.path)) if shared is None else shared
        return interface.infiniband, interface.speed, common, gpu is not None and gpu.numa == interface.numa

    return max(interfaces, key=merit)
