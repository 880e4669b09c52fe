"""A site's limits, its way of counting cores, and what its jobs hold."""

from dataclasses import replace
from types import SimpleNamespace

import pytest

from hpckit import InputError, Profile
from hpckit.backends.base import Estimate, JobRequest, RefusedError
from hpckit.backends.slurm.limits import parse_accounting
from hpckit.engine.boosts import try_request
from hpckit.engine.room import Room
from hpckit.model.accounting import Cap, Terms
from hpckit.model.profile import SHIPPED, read_profile
from hpckit.model.reservations import Reservation
from hpckit.model.resources import Needs, parse_needs
from hpckit.model.where import Where
from hpckit.planning.fit import fit
from hpckit.planning.packing import divide
from hpckit.planning.requests import helper_fit
from hpckit.planning.sizing import Boost
from hpckit.records.queue import Job, JobState
from tests.unit.test_fit import flags, make_site

CONTROLLER = """
UserName=ana(1000) DefAccount=trainee DefWckey= AdminLevel=None
ClusterName=c Account=root UserName= Partition= ParentAccount= GrpSubmitJobs=N(90) MaxSubmitJobs= MaxWallPJ=
ClusterName=c Account=physics UserName= Partition= ParentAccount=root(1) GrpSubmitJobs=100(90) MaxSubmitJobs=
ClusterName=c Account=lab UserName= Partition= ParentAccount=physics(2) GrpSubmitJobs=N(3) MaxSubmitJobs=
ClusterName=c Account=lab UserName=ana(1000) Partition= ParentAccount= GrpSubmitJobs=N(3) MaxSubmitJobs=50(3) MaxWallPJ=60
ClusterName=c Account=trainee UserName=ana(1000) Partition= ParentAccount= GrpSubmitJobs=N(0) MaxSubmitJobs=0(0)
QOS=small(2) GrpSubmitJobs=N(3) GrpTRES=cpu=N(1),gres/gpu=N(0) MaxWallPJ=120 MaxTRESPJ=cpu=8,mem=65536 MinTRESPJ=
QOS=ofgpu(3) GrpSubmitJobs=N(9) MaxWallPJ= MinTRESPJ=gres/gpu=1 User Limits= bo(1001)={MaxSubmitJobsPU=32(6)} ana(1000)={MaxSubmitJobsPU=32(3)}
QOS=long(4) GrpSubmitJobs=N(0) MaxWallPJ=4320 MaxTRESPJ=
"""
QOS = "small||||\nofgpu||32||\nlong|OverPartQOS,PartitionTimeLimit|2||gres/gpu=8,mem=1.50T\n"
ASSOCIATIONS = "lab||long,small|small\ntrainee||small|\n"

BARE = make_site(
    Profile(account="lab"),
    gpu=([(16, 64, 512, "gpu:a100:4")], {"max_time": 86400, "qos": "ofgpu", "default": True}),
    cpu=([(4, 128, 256, "")], {"allowed_accounts": ("physics",)}),
)
LIMITED = replace(BARE, accounting=parse_accounting(CONTROLLER, QOS, ASSOCIATIONS, "ana"))


def sized(site, launch="single", boost=None, **resources):
    return fit(parse_needs(resources, Where()), launch, site, Where(), boost)


def test_what_hpckit_chooses_stays_within_the_job_s_qos():
    assert flags(LIMITED, gpus=1, time="90m", boost=Boost(time=2, memory=4)).items() >= {
        "time": "02:00:00", "cpus-per-task": "8", "mem": "64G"
    }.items()  # fmt: skip


@pytest.mark.parametrize(
    ("resources", "cause"),
    [
        ({"gpus": 1, "time": "3h"}, "the QOS small allows 2h, not 3h"),
        ({"gpus": 1, "cpus": 9}, "the QOS small allows 8 CPUs, not 9 CPUs"),
        ({"gpus": 12, "qos": "long"}, "the QOS long allows 8 GPUs, not 12 GPUs"),
        ({"partition": "gpu"}, "the QOS ofgpu takes jobs of 1 GPU or more"),
        ({"partition": "cpu", "account": "trainee"}, "it is not for the account trainee"),
    ],
)
def test_what_the_user_asks_for_beyond_a_limit_is_refused_with_its_holder(resources, cause):
    with pytest.raises(InputError, match=cause):
        sized(LIMITED, "ranks", **resources)


def test_a_qos_may_lift_the_partition_s_time():
    assert flags(LIMITED, gpus=1, time="3d", qos="long")["time"] == "3-00:00:00"


def test_a_qos_s_cap_comes_before_the_account_s_and_a_partition_s_before_the_job_s_unless_that_overrides():
    def caps(**resources):
        return {(cap.holder, cap.limit, cap.used) for cap in sized(LIMITED, **resources).caps}

    shared = ("the account physics", 100, 90)
    assert caps() == {("the account lab", 50, 3), shared}
    assert caps(gpus=1) == {("the QOS ofgpu", 32, 3), shared}
    assert caps(gpus=1, qos="long") == {("the QOS long", 2, 0), shared}


def test_a_default_account_that_may_not_submit_is_the_cause_and_blocks_no_other():
    site = replace(LIMITED, profile=Profile(), partitions=(replace(LIMITED.partitions[0], qos=""),))
    with pytest.raises(InputError, match="the account trainee lets you queue no jobs"):
        sized(site, gpus=1)
    assert flags(site, gpus=1, account="lab")["account"] == "lab"


def test_a_helper_goes_where_a_job_needs_no_gpu():
    assert helper_fit(LIMITED, Needs()).partition.name == "cpu"
    assert helper_fit(replace(LIMITED, partitions=LIMITED.partitions[:1], has_filter=True), Needs()) is None


def test_room_is_shared_among_drafts_and_keeps_a_place_for_the_helper():
    gpu, cpu = sized(LIMITED, gpus=1), sized(LIMITED)
    room = Room(helper_caps=cpu.caps)
    assert (room.take(gpu, 4), room.why) == (4, "")
    assert (room.take(cpu, 40), room.take(gpu, 1)) == (5, 0)
    assert room.why == "the account physics lets its members queue 100 jobs at once"


def test_a_partition_s_cap_in_the_profile_counts_the_jobs_in_it_alone():
    queued = [Job("1", index, "", JobState.PENDING, partition=name) for index, name in enumerate(["a", "b", "a,b"])]
    capped = replace(sized(BARE), caps=(Cap("the partition a", "you", 5, partition="a"),))
    assert Room(queued).take(capped, 9) == 3


@pytest.mark.parametrize(("qos", "is_refused"), [("small", True), ("long", False)])
def test_where_a_filter_may_change_the_qos_it_is_slurm_s_terms_that_decide(qos, is_refused):
    site = replace(LIMITED, has_filter=True)
    doubted = sized(site, gpus=1, time="2d")

    def estimate(request):
        return Estimate(0, (), Terms(("gpu",), "lab", qos, None) if request.asks_terms else None)

    if is_refused:
        with pytest.raises(RefusedError, match="allows 2h, not 2d"):
            try_request(JobRequest("a", ()), doubted, site, estimate)
    else:
        assert try_request(JobRequest("a", ()), doubted, site, estimate).terms.qos == "long"
    assert doubted.shape.time == 2 * 86400


def test_without_sacctmgr_the_controller_s_limits_serve_and_slurm_is_left_to_refuse():
    site = replace(BARE, accounting=parse_accounting(CONTROLLER, "", "", "ana"))
    assert ("the QOS ofgpu", 32, 3) in {(cap.holder, cap.limit, cap.used) for cap in sized(site, gpus=1).caps}
    assert sized(site, gpus=1, time="2d").doubt is not None


def with_threads(site):
    nodes = {name: replace(node, hardware=replace(node.hardware, threads=2)) for name, node in site.nodes.items()}
    return replace(site, nodes=nodes)


@pytest.mark.parametrize(
    ("profile", "resources", "expected"),
    [
        ({}, {}, ("7", "1")),
        ({}, {"cpus": 14}, ("14", None)),
        ({}, {"sbatch": {"hint": "multithread"}}, ("14", None)),
        ({"threads_per_core": 2}, {}, ("14", None)),
        ({"threads_per_core": 1}, {"cpus": 7}, ("7", "1")),
    ],
)
def test_the_default_cpus_are_cores_and_the_script_says_so(profile, resources, expected):
    found = flags(with_threads(make_site(Profile(**profile), p=([(9, 112, 512, "gpu:8")], {}))), gpus=8, **resources)
    assert (found["cpus-per-task"], found.get("threads-per-core")) == expected


WHOLE = make_site(p=([(9, 64, 512, "gpu:8")], {"whole_nodes": True}))


def step(**keys):
    plain = {"max_running": None, "is_fed": False, "pack": None, "checkpoint": None, "group": None}
    return SimpleNamespace(**{**plain, "warm": False, "folds": False, **keys})


@pytest.mark.parametrize(
    ("keys", "time", "jobs", "slots", "cpus"),
    [({}, "1h", 2, 8, 8), ({}, "1m", 2, 8, 8), ({"pack": 1}, "1h", 16, 1, 64), ({"max_running": 4}, "1h", 4, 4, 8)],
)
def test_one_gpu_tasks_share_a_whole_node_and_all_of_it_is_counted(keys, time, jobs, slots, cpus):
    (pack,) = divide(step(**keys), range(16), sized(WHOLE, gpus=1, time=time), WHOLE)
    shape = pack.fit.shape
    assert (pack.jobs, shape.slots, shape.cpus, shape.gpus_held, shape.cpus_held) == (jobs, slots, cpus, 8, 64)


def test_a_list_of_partitions_stays_a_list_of_those_that_can_take_the_job():
    kinds = [(2, 64, 512, "gpu:4")]
    site = make_site(a=(kinds, {}), b=(kinds, {}), short=(kinds, {"max_time": 600}), small=([(2, 4, 8, "gpu:4")], {}))
    assert flags(site, gpus=1, time="1h", cpus=8, partition="a,short,small,b")["partition"] == "a,b"
    assert flags(site, gpus=1, time="1h")["partition"] == "a"


def test_a_job_goes_to_its_reservation_s_partition():
    kinds = [(2, 64, 512, "gpu:4")]
    site = make_site(a=(kinds, {"default": True}), course=(kinds, {"needs_reservation": True, "is_hidden": True}))
    site = replace(site, reservations=(Reservation("r", site.partition("course").nodes, 0, 1),))
    assert flags(site, gpus=1, sbatch={"reservation": "r"})["partition"] == "course"
    with pytest.raises(InputError, match="only jobs with a reservation"):
        flags(site, gpus=1, partition="course")


def test_a_helper_is_found_although_the_profile_lists_whole_nodes_and_stays_on_its_job_s_cluster():
    kinds = [(2, 64, 512, "gpu:4")]
    site = make_site(Profile(partitions=("whole",)), whole=(kinds, {"whole_nodes": True}), shared=(kinds, {}))
    helper = helper_fit(site, Needs(sbatch=(("clusters", "b"), ("hold", ""))))
    assert (helper.partition.name, helper.needs.sbatch) == ("shared", (("clusters", "b"),))


def test_frontier_s_time_depends_on_the_nodes():
    site = make_site(read_profile(SHIPPED / "frontier.yaml"), batch=([(200, 56, 512, "gpu:8")], {"whole_nodes": True}))
    assert flags(site, nodes=92, time="6h")["time"] == "06:00:00"
    with pytest.raises(InputError, match="allows 2h, not 6h"):
        flags(site, nodes=91, time="6h")


def test_perlmutter_s_helper_takes_no_gpu_node_and_its_large_gpus_are_found_by_their_feature():
    site = make_site(
        read_profile(SHIPPED / "perlmutter.yaml"),
        gpus=([(8, 128, 256, "gpu:a100:4", "gpu", "hbm40g"), (2, 128, 256, "gpu:a100:4", "gpu", "hbm80g")], {}),
        cpus=([(8, 256, 512, "", "cpu")], {}),
    )
    helper = helper_fit(site, Needs(qos="regular", constraint="gpu"), borrow=True)
    assert (helper.needs.qos, helper.needs.constraint) == ("shared", "cpu")
    assert flags(site, gpus=1, gpu_memory="80G")["constraint"] == "gpu&hbm80g"
    assert flags(site, gpus=1, gpu_memory="30G")["constraint"] == "gpu"


@pytest.mark.parametrize(
    ("resources", "words"),
    [({"gpus": 1, "time": "2d"}, r"(?s)QOS small allows 2h, not 2d.*ask for `qos: long`"),
     ({"gpus": 1, "time": "9d"}, r"(?s)allows 2h, not 9d.*`hpckit site show`"),
     ({"partition": "cpu", "account": "trainee"}, "Your accounts are lab, trainee. `hpckit doctor --save`")],
)  # fmt: skip
def test_a_refusal_names_the_tightest_limit_and_the_way_out(resources, words):
    with pytest.raises(InputError, match=words):
        sized(LIMITED, **resources)


def test_where_nodes_are_hidden_gpu_memory_needs_a_model_that_has_it():
    hidden = replace(make_site(gpu=([(4, 64, 512, "gpu:4")], {"default": True})), hides_nodes=True)
    for model in ({}, {"gpu_type": "v100"}):
        with pytest.raises(InputError, match="hides its GPUs' models; name one that has 80 GiB"):
            sized(hidden, gpus=1, gpu_memory="80G", **model)
    assert sized(hidden, gpus=1, gpu_memory="80G", gpu_type="h100").offer.model == "h100"


def test_a_core_is_counted_as_the_threads_that_slurm_bills():
    nodes = {name: replace(node, hardware=replace(node.hardware, threads=2)) for name, node in BARE.nodes.items()}
    shapes = [sized(replace(BARE, nodes=nodes), gpus=1, **cpus).shape for cpus in ({}, {"cpus": 8})]
    assert [(shape.cpus, shape.cpus_held) for shape in shapes] == [(8, 16), (8, 8)]
