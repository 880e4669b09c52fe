"""From what a step needs and what a site has, to directives."""

import pytest

from hpckit import InputError, Profile
from hpckit.backends.slurm.parse import parse_gres
from hpckit.model.resources import parse_needs
from hpckit.model.site import Hardware, Node, Partition, Site
from hpckit.model.units import GIB
from hpckit.model.where import Where
from hpckit.planning.constraint import satisfies
from hpckit.planning.directives import directives
from hpckit.planning.fit import fit
from hpckit.planning.place import place
from hpckit.planning.requests import helper_fit
from hpckit.planning.sizing import Boost


def make_site(profile=None, **partitions):
    """Each partition is (kinds, options), and each kind is (nodes, CPUs, GiB, GRES, features...)."""
    nodes, listed = {}, []
    for name, (kinds, options) in partitions.items():
        own = {
            f"{name}{kind}-{index}": Hardware(cpus, memory * GIB, parse_gres(gres), tuple(features))
            for kind, (count, cpus, memory, gres, *features) in enumerate(kinds)
            for index in range(count)
        }
        nodes |= {node: Node(node, hardware) for node, hardware in own.items()}
        listed.append(Partition(name, tuple(own), **options))
    return Site("slurm", "test", profile or Profile(), (24, 11), nodes, tuple(listed))


CENTRE = make_site(
    cpu=([(50, 128, 256, "")], {"default": True, "max_time": 7 * 86400}),
    gpu=([(16, 64, 512, "gpu:a100:4"), (4, 64, 512, "gpu:a100_80gb:4")], {"max_time": 86400}),
    long=([(4, 32, 128, "gpu:a10:2")], {"max_time": 5 * 86400}),
    spot=([(64, 128, 1024, "gpu:h100:8")], {"preemptible": True, "max_time": 86400}),
    staff=([(9, 64, 512, "gpu:h200:8")], {"closed": "it is for the groups staff"}),
)


def flags(site=CENTRE, launch="ranks", boost=None, **resources):
    sized = fit(parse_needs(resources, Where()), launch, site, Where(), boost)
    return {directive.name: directive.value for directive in directives(sized, place(sized, site, True), site)}


@pytest.mark.parametrize(
    ("resources", "expected"),
    [
        (
            {"gpus": 8},
            {"partition": "gpu", "nodes": "2", "gpus-per-node": "a100:4", "cpus-per-task": "16", "mem": "512G"},
        ),
        ({"gpus": 1}, {"nodes": "1", "cpus-per-task": "16", "mem": "128G"}),
        ({"gpus": 6}, {"nodes": "2", "gpus-per-node": "a100:3", "ntasks-per-node": "3"}),
        ({"gpus": 7}, {"nodes": "2", "gpus-per-node": "a100:4"}),
        ({"gpus": 4, "memory": "200G"}, {"partition": "gpu", "nodes": "2", "mem": "400G"}),
        ({"gpus": 4, "time": "3d"}, {"partition": "long", "nodes": "2", "gpus-per-node": "2", "time": "3-00:00:00"}),
        ({"gpus": 2, "gpu_type": "A10"}, {"partition": "long"}),
        ({"gpus": 2, "gpu_memory": "30G"}, {"gpus-per-node": "a100:2"}),
        ({"gpus": 2, "gpu_memory": "64G"}, {"gpus-per-node": "a100_80gb:2"}),
        ({"gpus": 256}, {"partition": "spot", "nodes": "32"}),
        ({"gpus": 4, "processes": 8}, {"nodes": "1", "ntasks-per-node": "8", "cpus-per-task": "8"}),
        ({"gpus_per_node": 2, "nodes": 3}, {"nodes": "3", "ntasks-per-node": "2"}),
        ({"processes": 200}, {"partition": "cpu", "nodes": "2", "ntasks-per-node": "100", "mem": "200G"}),
        (
            {"sbatch": ["--mail-type=END", "--hold"], "licenses": "a:2"},
            {"mail-type": "END", "hold": "", "licenses": "a:2"},
        ),
    ],
)
def test_a_request_is_worked_out(resources, expected):
    assert flags(**resources).items() >= expected.items()


@pytest.mark.parametrize(
    ("resources", "cause"),
    [({"gpus": 1, "time": "6d"}, "it allows 5d"), ({"gpus": 513}, "it can give"), ({"gpu_type": "h200"}, "groups staff"),
     ({"gpu_memory": "100G"}, "known to have 100 GiB"), ({"cpus": 129}, "at most 128 CPUs"), ({"constraint": "ib"}, "no node meets")],
)  # fmt: skip
def test_what_can_never_run_is_refused_with_each_partitions_reason(resources, cause):
    with pytest.raises(InputError, match=cause):
        flags(**resources)


def test_a_partition_where_no_gpu_is_stranded_is_preferred():
    site = make_site(small=([(2, 32, 256, "gpu:4")], {"default": True}), large=([(2, 128, 512, "gpu:4")], {}))
    assert flags(site, gpus=1, cpus=8)["partition"] == "small"
    assert flags(site, gpus=1, cpus=32)["partition"] == "large"


@pytest.mark.parametrize(
    ("gres", "expected"),
    [("gpu:A100:8,shard:A100:640", {"gres": "shard:20"}), ("gpu:4,mps:400", {"gres": "mps:25"}),
     ("gpu:a100_1g.5gb:7,gpu:a100_2g.10gb:4,gpu:a100_3g.20gb:3", {"gpus-per-node": "a100_2g.10gb:1"}), ("gpu:4", {"gpus-per-node": "1"})],
)  # fmt: skip
def test_a_share_of_a_gpu_uses_what_the_site_has(gres, expected):
    found = flags(make_site(p=([(2, 64, 512, gres)], {})), "single", gpu_share="1/4")
    assert {name: value for name, value in found.items() if name in ("gres", "gpus-per-node")} == expected


def test_a_whole_gpu_is_never_a_mig_slice_and_features_can_name_models():
    site = make_site(p=([(2, 64, 512, "gpu:a100_1g.5gb:28"), (2, 64, 512, "gpu:4", "v100", "32gb")], {}))
    assert flags(site, gpus=8)["nodes"] == "2"
    assert flags(site, gpus=1, gpu_type="v100")["constraint"] == "v100"
    assert flags(site, gpus=1, gpu_memory="32G")["constraint"] == "32gb"


def test_a_model_that_the_user_asks_for_is_named_even_where_there_is_no_other():
    assert flags(gpus=2, gpu_type="a10")["gpus-per-node"] == "a10:2"
    assert flags(gpus=2, partition="long")["gpus-per-node"] == "2"


def test_a_partition_that_is_down_is_the_last_choice_and_a_hidden_one_needs_its_name():
    kinds = [(2, 16, 64, "")]
    site = make_site(
        down=(kinds, {"default": True, "is_down": True}),
        short=(kinds, {"max_time": 3600}),
        lab=(kinds, {"is_hidden": True}),
    )
    asked = ({"time": "1h"}, {"time": "2h"}, {"partition": "lab"})
    assert [flags(site, **resources)["partition"] for resources in asked] == ["short", "down", "lab"]


def test_memory_per_cpu_limits_add_cpus_and_boosts_stop_at_the_partitions_limits():
    site = make_site(p=([(2, 16, 64, "")], {"max_memory_per_cpu": 2 * GIB, "max_time": 7200}))
    assert flags(site, memory="7G")["cpus-per-task"] == "4"
    boosted = flags(site, boost=Boost(8, 4, ("p0-0",)), memory="7G", time="1h")
    assert (boosted["mem"], boosted["time"], boosted["exclude"]) == ("32G", "02:00:00", "p0-0")
    assert "exclude" not in flags(site, boost=Boost(avoid=("p0-0",)), nodes=2)


def test_a_helper_goes_to_cpu_nodes_and_never_takes_a_whole_node():
    needs = parse_needs({}, Where())
    assert helper_fit(CENTRE, needs).partition.name == "cpu"
    whole = {"p": ([(2, 64, 512, "gpu:4")], {"whole_nodes": True})}
    assert helper_fit(make_site(**whole), needs) is None
    assert helper_fit(make_site(Profile(service_partition="p"), **whole), needs).partition.name == "p"


@pytest.mark.parametrize(
    ("constraint", "holds"),
    [("a&b", True), ("a&c", False), ("c|b", True), ("[c|d]", False), ("a|c&d", False), ("a&(c|b)", True)],
)
def test_constraints(constraint, holds):
    assert satisfies({"a", "b"}, constraint) is holds
