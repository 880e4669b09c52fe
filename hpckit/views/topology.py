"""Draws a network as a tree of text, folding its lower levels until it fits a screen or two."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from hpckit.model.site import Domain, Node, Topology
from hpckit.model.units import plural
from hpckit.placement import hostlist

MAX_LINES = 60
_BAR = 16


def draw_topology(topology: Topology, nodes: Mapping[str, Node], everything: bool = False) -> str:
    """`nodes` gives the GPUs that are free and busy; a captured network has none."""
    if topology.kind == "flat":
        usage = f"\n{plural(len(nodes), 'node')}  {_usage(list(nodes), nodes)}".rstrip() if nodes else ""
        return f"flat: no network is described; a site profile can supply one{usage}"
    named = {d.name: d for d in topology.domains if not nodes or any(node in nodes for node in d.nodes)}
    below = {child for domain in named.values() for child in domain.children}
    levels = Counter(domain.level for domain in named.values())
    floor = 0
    while (
        not everything
        and floor < max(levels, default=0) - 1
        and sum(n for level, n in levels.items() if level >= floor) > MAX_LINES
    ):
        floor += 1
    leaf = ("block", "blocks") if topology.kind == "block" else ("leaf", "leaves")
    seen: set[str] = set()

    def rows(domains: Sequence[Domain], indent: str | None) -> Iterator[tuple[str, ...]]:
        shown = domains if everything or len(domains) <= MAX_LINES else domains[: MAX_LINES - 1]
        for domain in shown:
            last = domain is domains[-1]
            label = domain.name if indent is None else f"{indent}{'└─' if last else '├─'} {domain.name}"
            own = [node for node in domain.nodes if not nodes or node in nodes]
            children = [named[child] for child in domain.children if child in named]
            unfold = domain.level > floor and not seen.issuperset(domain.children)
            detail = "" if unfold else hostlist.abridge(own)
            if children and not unfold:
                detail = (
                    plural(_leaves(domain, named), *leaf) if domain.level <= floor else "the same switches as above"
                )
            yield label, plural(len(own), "node"), _usage(own, nodes), detail
            if unfold:
                seen.update(domain.children)
                yield from rows(children, "" if indent is None else indent + ("   " if last else "│  "))
        if rest := domains[len(shown) :]:
            own = [node for domain in rest for node in domain.nodes if not nodes or node in nodes]
            yield f"{indent or ''}└─ {len(rest):,} more", plural(len(own), "node"), _usage(own, nodes), ""

    drawn = list(rows([domain for domain in named.values() if domain.name not in below], None))
    widths = [max(map(len, column)) for column in zip(*drawn, strict=True)]
    lines = [f"{a:<{widths[0]}}  {b:>{widths[1]}}  {c:<{widths[2]}}  {d}".rstrip() for a, b, c, d in drawn]
    total = len({node for domain in named.values() for node in domain.nodes if not nodes or node in nodes})
    title = f"{'dragonfly' if topology.dragonfly else topology.kind}{f' {topology.name}' if topology.name else ''}"
    folded = floor or any(row[0].endswith(" more") for row in drawn)
    return "\n".join(
        [
            f"{title}: {plural(total, 'node')} on {plural(levels[0], *leaf)}",
            *lines,
            *["--all shows every one"] * bool(folded),
        ]
    )


def _leaves(domain: Domain, named: Mapping[str, Domain]) -> int:
    return sum(_leaves(named[child], named) for child in domain.children if child in named) or 1


def _usage(names: Sequence[str], nodes: Mapping[str, Node]) -> str:
    known = [nodes[name] for name in names if name in nodes]
    if not (total := sum(node.hardware.count() for node in known)):
        return f"{sum(node.open and not node.used.cpus for node in known):,} idle" if known else ""
    busy = sum(node.used.count() for node in known)
    free = sum(node.hardware.count() - node.used.count() for node in known if node.open)
    bar = ("█" * round(_BAR * busy / total)).ljust(round(_BAR * (busy + free) / total), "░").ljust(_BAR, "·")
    out = f", {total - busy - free:,} out of use" if total > busy + free else ""
    return f"{bar} {free:,} GPUs free, {busy:,} busy{out}"
