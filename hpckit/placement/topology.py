"""Reads a network from `scontrol show topology`, topology.conf or topology.yaml, or from node features."""

from __future__ import annotations

import fnmatch
import itertools
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from hpckit.model.errors import InputError, suggest
from hpckit.model.site import Domain, Node, Topology
from hpckit.model.where import Where, parse_count, parse_flag
from hpckit.model.yamlfile import parse_yaml
from hpckit.placement import hostlist

_KEYS = (
    *("SwitchName", "Level", "LinkSpeed", "Nodes", "Switches"),
    *("BlockName", "AggregatedBlock", "BlockIndex", "BlockSize", "BlockSizes", "BlockLevels"),
)
_FORMATS = "Give the output of `scontrol show topology`, a topology.conf or a topology.yaml."

MAX_ENTRIES = 100_000
#: Names in the different host lists of a file, and nodes when each counts once for every switch or block above it.
MAX_NAMES = 2_000_000
MAX_MEMBERS = 20_000_000
_TOO_LARGE = "Check the ranges, or give the part of the network that you use."


@dataclass
class _HostLists:
    """Expands the host lists of one file. Upper switches repeat a list, which is then expanded and held once."""

    known: dict[str, list[str]] = field(default_factory=dict)
    names: int = 0
    members: int = 0

    def expand(self, text: str, place: str) -> list[str]:
        if text == "(null)":
            return []
        if text not in self.known:
            try:
                self.names += hostlist.count(text)
            except ValueError as error:
                raise InputError(str(error), "Write a host list, such as gpu[01-04].", place) from None
            if self.names > MAX_NAMES:
                raise InputError(f"the lists up to here pass the limit of {MAX_NAMES:,} names", _TOO_LARGE, place)
            self.known[text] = hostlist.expand(text)
        self.members += len(self.known[text])
        _check_members(self.members, place)
        return self.known[text]


def _check_members(members: int, place: str) -> None:
    if members > MAX_MEMBERS:
        cause = f"its switches and blocks together hold more than the limit of {MAX_MEMBERS:,} nodes"
        raise InputError(cause, _TOO_LARGE, place)


@dataclass(frozen=True)
class _Entry:
    name: str
    nodes: list[str]
    children: list[str]
    place: str
    level: int = 0
    size: int = 0


def parse_topologies(text: str, file: str) -> list[Topology]:
    """Every topology in the text, the default one first."""
    if re.search(r"^\s*-?\s*topology\s*:", text, re.MULTILINE):
        return _from_yaml(text, file)
    if re.search(r"^\s*(Ring|Torus)Name\s*=", text, re.MULTILINE | re.IGNORECASE):
        return [Topology()]  # Slurm gives each job a contiguous part of these, and hpckit has nothing to add
    return [_from_lines(text, file)]


def from_features(nodes: Iterable[Node], patterns: Sequence[str]) -> Topology:
    """A tree with a leaf for each node feature that matches a pattern."""
    racks: dict[str, list[str]] = {}
    for node in nodes:
        matching = (name for name in node.hardware.features if any(fnmatch.fnmatchcase(name, p) for p in patterns))
        if rack := next(matching, None):
            racks.setdefault(rack, []).append(node.name)
    leaves = [_Entry(name, racks[name], [], "") for name in sorted(racks, key=hostlist.natural)]
    return replace(_tree(leaves), source="features")


def _from_lines(text: str, file: str) -> Topology:
    switches: list[_Entry] = []
    blocks: list[_Entry] = []
    groups: list[_Entry] = []
    sizes: list[int] = []
    lists = _HostLists()
    for number, line in _logical_lines(text):
        place = f"{file}:{number}"
        if len(switches) + len(blocks) + len(groups) >= MAX_ENTRIES:
            raise InputError(f"there are more switches or blocks than the limit of {MAX_ENTRIES:,}", _TOO_LARGE, place)
        keys = _pairs(line, place)
        nodes = lists.expand(keys.get("nodes", ""), place)
        if "switchname" in keys:
            children = lists.expand(keys.get("switches", ""), place)
            switches.append(_Entry(keys["switchname"], nodes, children, place, level=_number(keys, "level", place)))
        elif "blockname" in keys:
            blocks.append(_Entry(keys["blockname"], nodes, [], place, size=_number(keys, "blocksize", place)))
        elif name := keys.get("aggregatedblock"):
            members = lists.expand(name, place)
            groups.append(_Entry(name, nodes, members, place, size=_number(keys, "blocksize", place)))
        elif listed := keys.get("blocksizes") or keys.get("blocklevels"):
            sizes = [Where(place).parse(parse_count, size) for size in listed.split(",")]
        else:
            raise InputError(
                "this line names no switch and no block", "Start it with SwitchName= or BlockName=.", place
            )
        if switches and blocks:
            raise InputError(
                "switches and blocks are mixed", "Keep one topology to a file, or use topology.yaml.", place
            )
    return _blocks(blocks, groups, sizes) if blocks else _tree(switches)


def _logical_lines(text: str) -> Iterable[tuple[int, str]]:
    joined, start = "", 0
    for number, line in enumerate([*text.split("\n"), ""], 1):
        start = start if joined else number
        joined += line.partition("#")[0].strip()
        if joined.endswith("\\"):
            joined = joined[:-1]
        elif joined:
            yield start, joined
            joined = ""


def _pairs(line: str, place: str) -> dict[str, str]:
    pairs = {}
    for word in re.sub(r"\s*=\s*(?!\w+=)", "=", line).split():
        key, equals, value = word.partition("=")
        if not equals:
            raise InputError(f"'{word[:40]}' is not Key=Value", _FORMATS, place)
        if key.lower() not in map(str.lower, _KEYS):
            raise InputError(f"unknown key '{key[:40]}'", suggest(key, _KEYS), place)
        pairs[key.lower()] = value.strip('"')
    return pairs


def _number(keys: Mapping[str, str], key: str, place: str) -> int:
    return Where(place).parse(lambda value: parse_count(value, least=0), keys.get(key, "0"))


def _by_name(entries: Sequence[_Entry]) -> dict[str, _Entry]:
    named: dict[str, _Entry] = {}
    for entry in entries:
        if (first := named.setdefault(entry.name, entry)) is not entry:
            raise InputError(f"'{entry.name}' is defined twice, first at {first.place}", "Remove one.", entry.place)
    return named


def _without_uplinks(named: Mapping[str, _Entry]) -> dict[str, _Entry]:
    """A dump of a fabric lists a cable at both its ends. The end that is further from the nodes is the parent."""
    height: dict[str, int] = {}
    reached = [name for name, entry in named.items() if not entry.children]
    while reached:
        height |= dict.fromkeys(reached, len(height))
        reached = [name for name, e in named.items() if name not in height and not height.keys().isdisjoint(e.children)]

    def is_uplink(name: str, other: str) -> bool:
        return height.get(other, 0) > height.get(name, 0) and name in named[other].children

    return {name: replace(e, children=[c for c in e.children if not is_uplink(name, c)]) for name, e in named.items()}


def _tree(entries: Sequence[_Entry]) -> Topology:
    named = _without_uplinks(_by_name(entries))
    domains: dict[str, Domain] = {}
    members = 0

    def build(entry: _Entry, above: tuple[str, ...]) -> Domain:
        nonlocal members
        if entry.name in above or len(above) > 100:
            loop = " -> ".join((*above, entry.name)[-8:])
            raise InputError(f"the switches form a loop: {loop}", "Remove one of those links.", entry.place)
        if entry.name not in domains:
            for child in entry.children:
                # scontrol repeats the nodes on upper switches, so an excerpt of its output can still be read.
                if child not in named and not entry.nodes:
                    raise InputError(f"the switch '{child}' is not defined", suggest(child, named), entry.place)
            below = [build(named[child], (*above, entry.name)) for child in entry.children if child in named]
            nodes = dict.fromkeys(itertools.chain(*(child.nodes for child in below), entry.nodes))
            members += len(nodes)
            _check_members(members, entry.place)
            level = max([entry.level, *(child.level + 1 for child in below)])
            domains[entry.name] = Domain(entry.name, level, tuple(nodes), tuple(child.name for child in below))
        return domains[entry.name]

    built = tuple(build(entry, ()) for entry in named.values())
    return Topology("tree" if built else "flat", built)


def _blocks(blocks: Sequence[_Entry], groups: Sequence[_Entry], sizes: Sequence[int]) -> Topology:
    _by_name(blocks)
    sizes = sorted(set(sizes or [entry.size for entry in (*blocks, *groups) if entry.size]))
    base = sizes[0] if sizes else min((len(block.nodes) for block in blocks if block.nodes), default=1)
    if blocks:
        _check_members(sum(len(block.nodes) for block in blocks) * len(sizes), blocks[0].place)
    if not groups:
        # Slurm joins neighbouring base blocks, in the order of the file, into each larger size.
        groups = [
            _Entry(
                hostlist.compress(names := [b.name for b in run]),
                [n for b in run for n in b.nodes],
                names,
                "",
                size=size,
            )
            for size in sizes[1:]
            for start in range(0, len(blocks), max(size // base, 1))
            if len(run := blocks[start : start + max(size // base, 1)]) > 1
        ]
    domains = {block.name: Domain(block.name, 0, tuple(dict.fromkeys(block.nodes))) for block in blocks}
    top = {block.name: block.name for block in blocks}
    for level, size in enumerate(sorted({group.size for group in groups}), 1):
        for group in (group for group in groups if group.size == size and group.name not in domains):
            members = [name for name in group.children if name in top]
            children = tuple(dict.fromkeys(top[name] for name in members))
            nodes = dict.fromkeys([*(node for child in children for node in domains[child].nodes), *group.nodes])
            domains[group.name] = Domain(group.name, level, tuple(nodes), children)
            top |= dict.fromkeys(members, group.name)
    return Topology("block", tuple(domains.values()), block_sizes=tuple(sizes or [base]))


def _from_yaml(text: str, file: str) -> list[Topology]:
    data, where = parse_yaml(text, file)
    if not isinstance(data, list):
        raise where.expected("a list of topologies, each starting with `- topology: NAME`", data)
    found = []
    lists = _HostLists()
    for index, item in enumerate(data):
        at = where / index
        keys = at.mapping(item, ("topology", "cluster_default", "tree", "block", "flat", "ring", "torus3d"))
        if keys.get("tree"):
            tree = (at / "tree").mapping(keys["tree"], ("switches",))
            topology = _tree(_yaml_entries(tree.get("switches"), "switch", at / "tree" / "switches", lists))
        elif keys.get("block"):
            block = (at / "block").mapping(keys["block"], ("blocks", "block_sizes"))
            listed = (at / "block" / "block_sizes").texts(block.get("block_sizes"))
            sizes = [(at / "block" / "block_sizes").parse(parse_count, size) for size in listed]
            topology = _blocks(_yaml_entries(block.get("blocks"), "block", at / "block" / "blocks", lists), [], sizes)
        else:
            topology = Topology()
        is_default = (at / "cluster_default").parse(parse_flag, keys.get("cluster_default", False))
        found.append((not is_default, replace(topology, name=(at / "topology").text(keys.get("topology")))))
    return [topology for _, topology in sorted(found, key=lambda pair: pair[0])]


def _yaml_entries(items: Any, kind: str, where: Where, lists: _HostLists) -> list[_Entry]:
    if not isinstance(items, list):
        raise where.expected(f"a list, each item starting with `- {kind}: NAME`", items)
    entries = []
    for index, item in enumerate(items):
        at = where / index
        keys = at.mapping(item, (kind, "nodes", "children"))
        nodes, children = (
            lists.expand(",".join((at / k).texts(keys.get(k))), str(at / k)) for k in ("nodes", "children")
        )
        entries.append(_Entry((at / kind).text(keys.get(kind)), nodes, children, str(at)))
    return entries
