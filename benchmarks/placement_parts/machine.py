"""A machine to replay: its network, and the nodes of its largest partition."""

from __future__ import annotations

import random
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from hpckit.model.site import Topology
from hpckit.placement import hostlist
from hpckit.placement.topology import parse_topologies

#: Seeds, and the part of the nodes that each leaves free.
OCCUPANCIES = {1: 0.2, 2: 0.4, 3: 0.7}


@dataclass(frozen=True)
class Machine:
    name: str
    #: As `scontrol show topology` or topology.conf has it.
    topology: str
    nodes: tuple[str, ...]
    idle: frozenset[str]


def captured(topology: Path, sinfo: Path) -> Machine:
    rows = [words for line in sinfo.read_text().splitlines()[1:] if len(words := line.split()) == 6]
    largest = max({row[0] for row in rows}, key=lambda name: sum(int(row[3]) for row in rows if row[0] == name))
    states = {node: row[4] for row in rows if row[0] == largest for node in hostlist.expand(row[5])}
    idle = frozenset(node for node, state in states.items() if state == "idle")
    return Machine(topology.stem, topology.read_text(), tuple(sorted(states, key=hostlist.natural)), idle)


def made_up() -> Machine:
    """Twenty cells of ten leaves, whose nodes are not consecutive by name."""
    lines = [
        f"SwitchName=l{leaf} Nodes={','.join(f'n{leaf // 10 * 120 + leaf % 10 + 10 * i}' for i in range(12))}"
        for leaf in range(200)
    ]
    lines += [f"SwitchName=c{cell} Switches=l[{cell * 10}-{cell * 10 + 9}]" for cell in range(20)]
    nodes = tuple(hostlist.expand("n[0-2399]"))
    return Machine("made-up", "\n".join([*lines, "SwitchName=top Switches=c[0-19]"]), nodes, frozenset(nodes[1:]))


def occupancies(machine: Machine) -> dict[str, Collection[str]]:
    """The free nodes as they were captured, and as jobs of mixed sizes might have left them."""
    free_sets: dict[str, Collection[str]] = {"captured": machine.idle}
    for seed, part in OCCUPANCIES.items():
        draw, free = random.Random(seed), set(machine.nodes)
        while len(free) > part * len(machine.nodes):
            first = draw.randrange(len(machine.nodes))
            free -= set(machine.nodes[first : first + 2 ** draw.randrange(6)])
        free_sets[f"{part:.0%} free"] = free
    return free_sets


def sinfo_text(machine: Machine, free: Collection[str]) -> str:
    states = {"idle": set(free), "alloc": set(machine.nodes) - set(free)}
    return "".join(f"gpu* up infinite {len(own)} {state} {hostlist.describe(own)}\n" for state, own in states.items())


def own_topology(machine: Machine) -> str:
    """A topology.conf without the nodes of other partitions, which would only slow the controller."""
    kept, nodes = {}, set(machine.nodes)
    for domain in sorted(network(machine.topology).domains, key=lambda domain: domain.level):
        if domain.children:
            key, members = "Switches", [child for child in domain.children if child in kept]
        else:
            key, members = "Nodes", [node for node in domain.nodes if node in nodes]
        if members:
            kept[domain.name] = f"SwitchName={domain.name} {key}={hostlist.compress(members)}\n"
    return "".join(kept.values())


def network(text: str) -> Topology:
    return parse_topologies(text, "topology")[0]


def switches_of_nodes(topology: Topology) -> list[dict[str, str]]:
    """Each node's switch at each level below the root: those just under it first, and the leaves last."""
    top = max(domain.level for domain in topology.domains)
    return [
        {node: domain.name for domain in topology.domains if domain.level == level for node in domain.nodes}
        for level in reversed(range(top))
    ]
