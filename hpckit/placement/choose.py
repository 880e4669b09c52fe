"""Chooses the nodes that span the fewest switches, comparing from the top level down.

A placement's *spans* are the number of domains that it touches at each level, top level first, so the better of two
placements is simply the smaller tuple.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from hpckit.model.site import Domain, Topology
from hpckit.model.units import plural
from hpckit.placement.hostlist import natural

#: A node's domain at each level, top level first.
Route = tuple[str, ...]
#: Packed spans, nodes that they hold, and the leaves used, as nested pairs.
_Option = tuple[int, int, Any]
_LEVEL_BITS = 24


@dataclass(frozen=True)
class Choice:
    spans: tuple[int, ...]
    #: Every node of the chosen leaves. Any nodes from this pool have these spans, or better.
    pool: tuple[str, ...]
    #: The ones that the job is expected to get; none where that cannot be told.
    nodes: tuple[str, ...]


def routes(topology: Topology) -> list[dict[str, Route]]:
    """For each part of the network that one job may span, the route to each of its nodes.

    Where a switch has several parents, it counts under the first. Where a branch skips a level, its switch stands
    for that level too.
    """
    named = {domain.name: domain for domain in topology.domains}
    below = {child for domain in topology.domains for child in domain.children}
    tops = [domain for domain in topology.domains if domain.name not in below]
    depth = max((domain.level for domain in tops), default=0) + 1

    def walk(domain: Domain, above: Route, found: dict[str, Route], seen: set[str]) -> None:
        route = above + (domain.name,) * (depth - domain.level - len(above))
        for child in domain.children:
            if child not in seen:
                seen.add(child)
                walk(named[child], route, found, seen)
        full = route + (domain.name,) * (depth - len(route))
        for node in domain.nodes:
            found.setdefault(node, full)

    # Slurm's tree plugin keeps a job under one top switch. Blocks, and networks it does not know, have no such rule.
    apart = topology.kind == "tree" and topology.source == "slurm"
    parts: list[dict[str, Route]] = []
    for group in [[top] for top in tops] if apart else [tops]:
        parts.append({})
        for top in group:
            walk(top, (), parts[-1], set())
    return parts


def route_of(topology: Topology, nodes: Collection[str]) -> dict[str, Route]:
    """The routes of nodes that share a job. A node that the topology leaves out has none."""
    part = max(routes(topology), key=lambda part: sum(node in part for node in nodes), default={})
    return {node: part[node] for node in nodes if node in part}


def spans(placed: Iterable[Route]) -> tuple[int, ...]:
    return tuple(len(set(level)) for level in zip(*placed, strict=True))


def describe_spans(counts: Sequence[int], kind: str) -> str:
    """Such as "4 leaves under 2 level-1 switches"."""
    if not counts:
        return "an unknown part of the network"
    words = [plural(counts[-1], "block") if kind == "block" else plural(counts[-1], "leaf", "leaves")]
    for level, count in enumerate(reversed(counts[1:-1] if counts[0] == 1 else counts[:-1]), 1):
        noun = f"level-{level} {'block' if kind == 'block' else 'switch'}"
        words.append(plural(count, noun, noun + ("s" if kind == "block" else "es")))
    return " under ".join(words)


def rank_order(nodes: Sequence[str], routed: Mapping[str, Route]) -> list[str]:
    """The nodes with each switch's own together. The first node's switches come first, so it keeps rank 0."""
    seen: dict[Route, int] = {}
    keys = {}
    for node in nodes:
        route = (*routed.get(node, ()), node)
        keys[node] = [seen.setdefault(route[: length + 1], len(seen)) for length in range(len(route))]
    return sorted(nodes, key=keys.__getitem__)


def fewest_leaves(parts: Sequence[Mapping[str, Route]], nodes: Collection[str], count: int) -> int | None:
    """The smallest `--switches` that these nodes can ever meet. It counts leaves, whatever lies above them."""
    leaves = ({node: route[-1:] for node, route in part.items()} for part in parts)
    return best.spans[0] if (best := choose(list(leaves), nodes, count)) else None


def choose(
    parts: Sequence[Mapping[str, Route]], nodes: Collection[str], count: int, prefer: Collection[str] = ()
) -> Choice | None:
    """The best `count` of `nodes`, if there are that many.

    Among equals it takes leaves with many of the `prefer` nodes, and then a tight fit, which leaves the large gaps
    to large jobs.
    """
    nodes, prefer = set(nodes), set(prefer)
    choices = []
    for part in parts:
        tree: dict[str, Any] = {}
        for node, route in part.items():
            if node in nodes:
                branch = tree
                for name in route[:-1]:
                    branch = branch.setdefault(name, {})
                branch.setdefault(route[-1], []).append(node)
        if not tree:
            continue
        cost, held, picked = _options(tree, len(next(iter(part.values()))), count, prefer)[-1]
        if held >= count:
            usable = sorted(_flatten(picked), key=lambda node: (node not in prefer, natural(node)))
            leaves = {part[node] for node in usable}
            pool = tuple(node for node, route in part.items() if route in leaves)
            choices.append(((cost, held), Choice(spans(leaves), pool, tuple(usable[:count]))))
    return min(choices, key=lambda pair: pair[0])[1] if choices else None


def _options(branches: Mapping[str, Any], depth: int, count: int, prefer: Collection[str]) -> list[_Option]:
    """The cheapest way to hold each number of nodes, up to `count`, in these sibling domains.

    Spans are packed into one integer, so adding and comparing them is cheap; the lowest digit breaks ties. Only
    options that hold more than every cheaper one are kept, which bounds the list by `count` and keeps this exact.
    """
    front: list[_Option] = [(0, 0, None)]
    price = 1 << (_LEVEL_BITS * depth)
    for branch in branches.values():
        if depth == 1:
            lacking = min(len(branch), count) - sum(node in prefer for node in branch) if prefer else 0
            own = [(price + max(lacking, 0), len(branch), branch)]
        else:
            own = [
                (price + cost, held, picked) for cost, held, picked in _options(branch, depth - 1, count, prefer)[1:]
            ]
        merged = front + [
            (cost + more, held + extra, (picked, added))
            for cost, held, picked in front
            if held < count
            for more, extra, added in own
        ]
        merged.sort(key=lambda option: (option[0], option[1] < count, abs(option[1] - count)))
        front = []
        for option in merged:
            if not front or front[-1][1] < min(option[1], count):
                front.append(option)
    return front


def _flatten(picked: Any) -> list[str]:
    nodes: list[str] = []
    pending = [picked]
    while pending:
        item = pending.pop()
        if isinstance(item, tuple):
            pending += item
        elif item:
            nodes += item
    return nodes
