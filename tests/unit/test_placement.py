import itertools
import re
from dataclasses import replace
from subprocess import CompletedProcess

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hpckit import InputError
from hpckit.backends.base import Directive, Estimate, JobRequest
from hpckit.backends.slurm import commands
from hpckit.backends.slurm.client import SlurmBackend
from hpckit.backends.slurm.discovery import Discovery
from hpckit.model.profile import Profile
from hpckit.model.reservations import Reservation
from hpckit.model.resources import parse_needs
from hpckit.model.site import Hardware, Node, Partition, Site
from hpckit.model.where import Where
from hpckit.placement import hostlist
from hpckit.placement.choose import choose, fewest_leaves, rank_order, route_of, routes, spans
from hpckit.placement.topology import from_features, parse_topologies
from hpckit.planning.fit import fit
from hpckit.planning.place import place, settle
from hpckit.views.topology import draw_topology


def topology(text):
    return parse_topologies(text, "t.conf")[0]


@st.composite
def trees(draw):
    """A forest of uneven depth, with at most 11 nodes, and some of those."""
    lines, nodes = [], []

    def switch(depth):
        name = f"s{len(lines)}"
        lines.append(None)
        at = len(lines) - 1
        if depth and draw(st.integers(0, 3)):
            lines[at] = (
                f"SwitchName={name} Switches={','.join(switch(depth - 1) for _ in range(draw(st.integers(1, 3))))}"
            )
        else:
            own = [f"n{len(nodes) + i}" for i in range(min(draw(st.integers(1, 3)), 11 - len(nodes)))]
            nodes.extend(own)
            lines[at] = f"SwitchName={name} Nodes={','.join(own)}"
        return name

    for _ in range(draw(st.integers(1, 2))):
        switch(3)
    return topology("\n".join(lines)), [node for node in nodes if draw(st.integers(0, 4))]


@given(trees(), st.integers(1, 8))
def test_the_chooser_agrees_with_brute_force(tree, count):
    network, free = tree
    parts = routes(network)
    possible = [
        spans(part[node] for node in picked)
        for part in parts
        for picked in itertools.combinations(part.keys() & free, count)
    ]
    choice = choose(parts, free, count)
    assert (choice and choice.spans) == min(possible, default=None)
    assert fewest_leaves(parts, free, count) == min((own[-1] for own in possible), default=None)
    if choice:
        assert len(set(choice.nodes) & set(free) & set(choice.pool)) == count
        assert (
            spans(route_of(network, choice.nodes).values())
            == spans(route_of(network, choice.pool).values())
            == choice.spans
        )


@given(trees(), st.randoms(use_true_random=False))
def test_neighbouring_ranks_change_switch_as_seldom_as_can_be(tree, random):
    nodes = list(routed := route_of(*tree))
    random.shuffle(nodes)
    order = rank_order(nodes, routed)
    assert sorted(order) == sorted(nodes) and order[:1] == nodes[:1]
    for level, count in enumerate(spans(routed.values())):
        assert sum(routed[a][level] != routed[b][level] for a, b in itertools.pairwise(order)) == count - 1


def test_the_tightest_leaf_is_taken_and_redundant_spines_do_no_harm():
    network = topology(
        "SwitchName=a Nodes=a[1-8]\nSwitchName=b Nodes=b[1-3]\nSwitchName=s1 Switches=a,b\nswitchname=s2 switches=a,b"
    )
    everything = network.domains[-1].nodes
    assert choose(routes(network), everything, 3).nodes == ("b1", "b2", "b3")
    assert choose(routes(network), everything, 11).spans == (1, 2)


TWO_CELLS = """
SwitchName=l1 Nodes=n[01-04]
SwitchName=l2 Nodes=n[05-08]
SwitchName=l3 Nodes=n[09-12]
SwitchName=l4 Nodes=n[13-16]
SwitchName=c1 Switches=l[1-2]
SwitchName=c2 Switches=l[3-4]
SwitchName=top Switches=c[1-2]
"""
BLOCKS = "\n".join(f"BlockName=b{i} Nodes=n[{4 * i + 1:02}-{4 * i + 4:02}]" for i in range(4))


NOW = 1000


def placed(network, busy="", down="", pool=True, version=(24, 11), reservations=(), **resources):
    hardware, names = Hardware(8, 2**33), hostlist.expand("n[01-16]")
    nodes = {name: Node(name, hardware) for name in names}
    nodes |= {name: Node(name, hardware, hardware) for name in hostlist.expand(busy)}
    nodes |= {name: Node(name, hardware, healthy=False, open=False) for name in hostlist.expand(down)}
    for name in (name for own in reservations if own.start <= NOW < own.end for name in own.nodes):
        nodes[name] = replace(nodes[name], open=False)
    site = Site(
        "slurm", "t", version=version, nodes=nodes, partitions=(Partition("p", tuple(names)),), topologies={"": network}
    )
    site = replace(site, reservations=reservations)
    sized = fit(parse_needs(resources, Where()), "ranks", site, Where())
    return place(sized, site, pool, now=NOW), sized, site


def summary(placement):
    return placement.choice and hostlist.describe(placement.choice.pool), {
        d.name: d.value for d in placement.directives
    }


@pytest.mark.parametrize(
    ("options", "pool", "hints"),
    [
        ({"nodes": 4, "busy": "n01,n05,n13"}, "n[09-12]", {"switches": "1@00:05:00"}),
        ({"nodes": 5, "busy": "n[01-04],n09,n13"}, "n[09-16]", {"switches": "2@00:05:00"}),
        ({"nodes": 4, "busy": "n[01-04],n05,n09,n13"}, "n[09-16]", {"switches": "2@00:05:00"}),
        ({"nodes": 4, "busy": "n[01-13]", "patience": "1m"}, None, {"switches": "1@00:01:00"}),
        ({"nodes": 4, "pool": False, "patience": "1h"}, None, {"switches": "1@00:05:00"}),
        ({"nodes": 4, "placement": "any"}, None, {}),
        (
            {"nodes": 4, "placement": "strict", "busy": "n[02-03],n[05-07],n[09-16]"},
            "n[01-04]",
            {"switches": "1@00:05:00"},
        ),
        (
            {"nodes": 4, "placement": "strict", "busy": "n[05-07],n[09-16]", "down": "n01"},
            "n[05-08]",
            {"switches": "1@00:05:00"},
        ),
    ],
)
def test_pools_and_switches_on_a_tree(options, pool, hints):
    assert summary(placed(topology(TWO_CELLS), **options)[0]) == (pool, hints)


def reserved(nodes, start=0, end=10**6):
    return (Reservation("course", tuple(hostlist.expand(nodes)), start, end),)


ONE_OF_EACH_LEAF = "n01,n05,n09,n13"
OWN = {"sbatch": {"reservation": "course"}}


@pytest.mark.parametrize(
    ("options", "pool", "leaves"),
    [
        ({"pool": False, "sbatch": {"exclude": ONE_OF_EACH_LEAF}}, None, 2),
        ({"sbatch": {"exclude": "n[01-05],n09"}}, "n[13-16]", 1),
        ({"sbatch": {"exclude": "/a/file["}, "busy": "n[01-12]"}, "n[13-16]", 1),
        ({"pool": False, "reservations": reserved(ONE_OF_EACH_LEAF)}, None, 2),
        ({"pool": False, "reservations": reserved(ONE_OF_EACH_LEAF, start=NOW + 600), "time": "1h"}, None, 2),
        ({"pool": False, "reservations": reserved(ONE_OF_EACH_LEAF, start=NOW + 600), "time": "5m"}, None, 1),
        ({"pool": False, "reservations": reserved(ONE_OF_EACH_LEAF, end=NOW)}, None, 1),
        ({"placement": "strict", "reservations": reserved("n[01-12]"), "busy": "n13"}, "n[13-16]", 1),
        ({"placement": "strict", "reservations": reserved("n[01-16]"), "down": "n01,n05,n09"}, "n[13-16]", 1),
        ({"placement": "strict", "reservations": reserved("n[11-14]"), **OWN}, "n[09-16]", 2),
        ({"placement": "strict", "reservations": reserved("n[04-08]", start=NOW + 600), **OWN}, "n[05-08]", 1),
        ({"reservations": reserved("n[05-12]"), "busy": "n05", **OWN}, "n[09-12]", 1),
        ({"reservations": reserved("n[05-12]", start=NOW + 600), **OWN}, None, 1),
    ],
)
def test_only_the_nodes_that_the_job_may_have_count(options, pool, leaves):
    assert summary(placed(topology(TWO_CELLS), nodes=4, **options)[0]) == (pool, {"switches": f"{leaves}@00:05:00"})


def test_a_job_whose_reservation_is_not_shown_is_left_to_slurm():
    assert summary(placed(topology(TWO_CELLS), nodes=4, placement="strict", **OWN)[0]) == (None, {})


@pytest.mark.parametrize("switches", ["2@00:05:00", "2"])
def test_a_trial_does_not_wait_for_switches(monkeypatch, switches):
    scripts = []

    def sbatch(command, timeout, env, stdin, *rest, **options):
        scripts.append(stdin)
        said = "Job 1 to start at 2030-01-01T00:00:00 using 2 processors on nodes n1 in partition gpu"
        return CompletedProcess(command, 0, "", said)

    monkeypatch.setattr(commands, "run", sbatch)
    request = JobRequest("a", ("true",), (Directive("nodes", "2"), Directive("switches", switches)))
    assert SlurmBackend(Profile()).estimate(request).nodes == ("n1",)
    assert "--nodes=2\n#SBATCH --switches=2@0\n" in scripts[0]


@pytest.mark.parametrize(("nodes", "segment"), [(6, "3"), (8, None), (9, "3"), (12, "3"), (4, "2")])
def test_a_segment_is_never_larger_than_a_base_block_with_spare_nodes(nodes, segment):
    spare = topology(f"{BLOCKS}\nBlockSizes=3")
    assert summary(placed(spare, nodes=nodes, pool=False)[0])[1].get("segment") == segment


def test_a_pool_of_blocks_with_spare_nodes_gets_no_segments_that_it_cannot_hold():
    spare = topology(f"{BLOCKS}\nBlockSizes=3")
    assert summary(placed(spare, nodes=12, busy="n01")[0]) == ("n[05-16]", {})


RING = "RingName=ring0 Nodes=n[01-08] RingSize=8\nRingName=ring1 Nodes=n[09-16] RingSize=8\n"
TORUS = "TorusName=pod1 Dims=4x2x2 Nodes=n[01-16]\n  TorusName=pod1 PlacementDims=2x2x1(4) Anchors=4\n"


@pytest.mark.parametrize("shown", [RING, TORUS])
def test_a_ring_or_a_torus_is_left_to_slurm(shown):
    assert summary(placed(topology(shown), nodes=4)[0]) == (None, {})


def test_a_topology_yaml_may_hold_rings_and_toruses_beside_its_default():
    text = """
- topology: round
  ring: {rings: [{ring: ring0, nodes: "n[1-4]"}]}
- topology: cube
  torus3d: {toruses: [{name: pod1, dims: {x: 2, y: 2, z: 1}, nodes: "n[1-4]"}]}
- topology: fat
  cluster_default: true
  tree: {switches: [{switch: s1, nodes: "n[1-4]"}]}
"""
    found = parse_topologies(text, "topology.yaml")
    assert [(own.name, own.kind) for own in found] == [("fat", "tree"), ("round", "flat"), ("cube", "flat")]


@pytest.mark.parametrize(("version", "kind"), [("25.05.0", "tree"), ("24.11.5", "flat")])
def test_the_default_of_a_topology_yaml_is_found_although_the_plugin_reads_flat(monkeypatch, version, kind):
    answers = {"config": f"SLURM_VERSION = {version}\nTopologyPlugin = topology/flat\n", "topology": TWO_CELLS}
    monkeypatch.setattr(commands, "ask", lambda command, timeout: answers.get(command[-1], ""))
    nodes = {"n01": Node("n01", Hardware(1, 1))}
    site = Discovery(Profile(), lambda: nodes, lambda: "PartitionName=p Nodes=n01 State=UP").site()
    assert site.topology("p").kind == kind


def test_a_pool_is_dropped_if_slurm_expects_it_to_cost_time_or_spans():
    pooled, sized, site = placed(topology(TWO_CELLS), nodes=4, busy="n01,n05,n09,n13")
    scattered, one_leaf = Estimate(100, ("n02", "n06", "n10", "n14")), Estimate(100, ("n01", "n02", "n03", "n04"))
    assert settle(pooled, sized, site, Estimate(101, ()), scattered) == pooled
    for estimate, plain in ((Estimate(900, ()), scattered), (None, scattered), (Estimate(100, ()), one_leaf)):
        assert summary(settle(pooled, sized, site, estimate, plain)) == (None, {"switches": "1@00:05:00"})


def test_each_kind_of_network_gets_its_own_means():
    dragonfly, blocks = replace(topology(TWO_CELLS), dragonfly=True), topology(BLOCKS)
    assert summary(placed(dragonfly, nodes=4)[0])[1] == {"switches": "1@00:05:00"}
    assert summary(placed(dragonfly, nodes=5)[0]) == (None, {})
    assert summary(placed(blocks, nodes=6, pool=False)[0]) == (None, {"segment": "3"})
    assert summary(placed(blocks, nodes=6, pool=False, version=(23, 11))[0]) == (None, {})
    assert summary(placed(blocks, nodes=3, placement="any")[0]) == (None, {"segment": "1"})
    racks = from_features(
        (Node(f"n{i:02}", Hardware(1, 1, (), ("ib", f"rack{(i - 1) // 6}"))) for i in range(1, 17)), ["rack*"]
    )
    assert placed(racks, nodes=5, placement="strict")[0].constraint == "[rack0|rack1]"
    assert summary(placed(racks, nodes=5, busy="n[01-02]")[0]) == ("n[07-12]", {})


@pytest.mark.parametrize(
    ("text", "line", "cause"),
    [("SwitchName=a Nodes=n1\n\nhello", 3, "not Key=Value"), ("SwitchName=a Node=n1", 1, "Did you mean 'Nodes'"),
     ("SwitchName=a Nodes=n[1-", 1, "brackets"), ("SwitchName=a Switches=b", 1, "'b' is not defined"),
     ("SwitchName=a Switches=b\nSwitchName=b Switches=a", 1, "loop"), ("SwitchName=a\nSwitchName=a", 2, "twice"),
     ("SwitchName=a\nBlockName=b", 2, "mixed"), ("- topology: t\n  tree:\n    switches:\n      - swich: a", 4, "'switch'")],
)  # fmt: skip
def test_an_unreadable_topology_gets_its_line_and_cause(text, line, cause):
    with pytest.raises(InputError, match=rf"(?s)t\.conf:{line}\b.*{cause}"):
        topology(text)


#: Kind, domains at each level, and nodes, as counted from the files.
CAPTURES = {
    "jupiter.txt": ("tree", [368, 25, 1], 5884),
    "spartan-deeplearn.txt": ("tree", [4, 1], 30),
    "crusoe-gb200-block.txt": ("block", [10], 180),
    "nvidia-nvl576-aggregated.txt": ("block", [2, 3], 54),
    "nvidia-nvl72-block.txt": ("block", [3], 54),
    "oci-ip-node-names-block.txt": ("block", [1], 4),
    "azure-block.conf": ("block", [4], 72),
    "azure-sharp-guid-tree.conf": ("tree", [40, 8, 1], 128),
    "azure-tree.conf": ("tree", [5, 1], 16),
    "circe-tree-no-root.conf": ("tree", [5], 79),  # one node is on two leaves
    "rorqual-tree.conf": ("tree", [3, 1], 61),
    "slurm-testsuite-3-level.conf": ("tree", [20, 2, 1], 400),
    "slinky-tree-block-flat.yaml": ("tree", [2, 1], 4),
}


def test_every_captured_topology(shared):
    for path in (shared / "samples").glob("*topology*/*"):
        found = parse_topologies(text := path.read_text(), path.name)
        network = found[0]
        levels = [domain.level for domain in network.domains]
        nodes = {node for domain in network.domains for node in domain.nodes}
        if path.name in CAPTURES:
            assert (network.kind, [levels.count(n) for n in sorted(set(levels))], len(nodes)) == CAPTURES[path.name], (
                path
            )
        if path.suffix == ".yaml":
            assert [own.kind for own in found] == ["tree", "block", "flat"]
        else:
            written = re.findall(r"^(?:SwitchName|BlockName|AggregatedBlock)=(\S+)", text, re.MULTILINE)
            assert [domain.name for domain in network.domains][: len(written)] == written, path
            assert nodes == {
                n for listed in re.findall(r"^[^#\n]*Nodes=(\S+)", text, re.MULTILINE) for n in hostlist.expand(listed)
            }
        assert {node for part in routes(network) for node in part} == nodes
        drawn = draw_topology(network, {}).splitlines()
        assert len(drawn) <= 65 and max(map(len, drawn)) <= 120, path


def test_the_topology_command_reads_a_file(local):
    local.write("t.conf", BLOCKS + "\nBlockSizes=4,8")
    shown = local.json("topology", "t.conf")
    assert shown["kind"] == "block"
    assert [(d["name"], d["level"], len(d["nodes"])) for d in shown["domains"][3:]] == [
        ("b3", 0, 4),
        ("b[0-1]", 1, 8),
        ("b[2-3]", 1, 8),
    ]


@pytest.mark.parametrize(
    "text",
    [
        "".join(f"SwitchName=s{n} Nodes=r{n}n[1-60000]\n" for n in range(2000)),
        "".join(f"SwitchName=s{n} Nodes=n[1-60000]\n" for n in range(2000)),
        "SwitchName=leaf Nodes=n[1-60000]\n" + "".join(f"SwitchName=s{n} Switches=leaf\n" for n in range(2000)),
        "BlockName=b Nodes=n[1-60000]\nBlockSizes=" + ",".join(map(str, range(1, 2000))),
        "SwitchName=s Nodes=n" + "[1-999999]" * 2000,
        "SwitchName=s Nodes=" + "n" * 100_000 + "[1-999999]",
    ],
    ids=["different", "same", "above", "sizes", "product", "long"],
)
def test_a_topology_past_the_limits_is_refused(text):
    with pytest.raises(InputError, match=r"big\.conf:\d+: .*limit"):
        parse_topologies(text, "big.conf")
