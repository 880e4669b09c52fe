import re

import pytest

from hpckit.backends.base import (
    BusyError,
    DependencyError,
    NodesUnavailableError,
    RefusedError,
    UserCapError,
    token_of,
    with_tokens,
)
from hpckit.backends.slurm import parse
from hpckit.backends.slurm.refusals import refusal
from hpckit.model.errors import UnreachableError
from hpckit.model.site import Gres
from hpckit.model.units import GIB, MIB
from hpckit.records.queue import Job, JobState


@pytest.mark.parametrize(
    ("text", "expected"),
    [("(null)", []), ("gpu:2", [("gpu", "", 2)]), ("gpu:h100:3(IDX:0,2-3)", [("gpu", "h100", 3)]),
     ("gpu:a_3g.20gb:3(S:1,3,7),shard:A:0(0/80,0/80)", [("gpu", "a_3g.20gb", 3), ("shard", "A", 0)]),
     ("gpu:(null):0(IDX:N/A)", [("gpu", "", 0)]), ("pfs:scratch:no_consume:1,tmp:2K", [("pfs", "scratch", 1), ("tmp", "", 2048)])],
)  # fmt: skip
def test_gres(text, expected):
    assert parse.parse_gres(text) == tuple(Gres(*item) for item in expected)


def test_every_captured_gres_string(shared):
    texts = [path.read_text() for path in (shared / "samples").glob("s[ic][no]*/*")]
    strings = {found for text in texts for found in re.findall(r"(?<![\w/])gpu:[^\s|]+", text)}
    for string in strings:
        bare = re.sub(r"\([^)]*\)", "", string)
        counts = [int(item.rpartition(":")[2]) for item in bare.split(",") if item.startswith("gpu:")]
        assert [gres.count for gres in parse.parse_gres(string) if gres.name == "gpu"] == counts, string
    assert len(strings) > 40


def test_every_captured_node_record(shared):
    found = {}
    for path in (shared / "samples/scontrol-node").iterdir():
        nodes = parse.parse_nodes(path.read_text())
        assert list(nodes) == list(dict.fromkeys(re.findall(r"^NodeName=(\S+)", path.read_text(), re.MULTILINE)))
        assert nodes and all(node.hardware.cpus > 0 and node.hardware.memory > GIB for node in nodes.values())
        assert all(node.used.count() <= node.hardware.count() for node in nodes.values())
        found |= nodes
    full = found["trig0002"]
    assert (full.hardware.count("gpu", "h100"), full.used.count(), full.used.memory, full.open) == (
        4,
        4,
        768000 * MIB,
        True,
    )
    assert found["test-node"].hardware.features == ("x86_64", "turing", "48gb")


@pytest.mark.parametrize(
    ("state", "healthy", "is_open"),
    [("IDLE", True, True), ("MIXED+PLANNED", True, False), ("IDLE+DRAIN", False, False), ("IDLE*", False, False),
     ("IDLE+CLOUD+POWERED_DOWN", True, True), ("IDLE+RESERVED", True, False)],
)  # fmt: skip
def test_node_states(state, healthy, is_open):
    (node,) = parse.parse_nodes(
        f"NodeName=n CPUTot=8 RealMemory=900 MemSpecLimit=100 State={state} Reason=x State=DOWN CPUTot=1"
    ).values()
    assert (node.healthy, node.open, node.hardware.cpus, node.hardware.memory) == (healthy, is_open, 8, 800 * MIB)


@pytest.mark.parametrize(
    ("text", "job"),
    [("12\n", "12"), ("12;other\n", "12;other"), ("Quota: 80 of 100\n12\nTicket 99\n", "12"), ("no id 12", None),
     ("note 1\nSubmitted batch job 12 on cluster b\n", "12;b")],
)  # fmt: skip
def test_job_ids(text, job):
    assert parse.parse_job_id(text) == job


def test_queue_and_accounting_rows():
    queue = parse.parse_queue(
        "CLUSTER: b\n7|2|COMPLETING|n1|N/A|p|None|a|b.tok\n8|N/A|OUT_OF_MEMORY|n1|N/A|p|x|c\n", "b"
    )
    assert [(j.id, j.index, j.state, j.name) for j in queue] == [
        ("7;b", 2, "running", "a|b.tok"),
        ("8;b", 0, "out_of_memory", "c"),
    ]
    past = parse.parse_accounting("7_[1-2%4]|CANCELLED by 5|None assigned|None|x\n9|NODE_FAIL|n[1-2]|t|y\n")
    assert [(j.id, j.index, j.state, j.nodes) for j in past] == [
        ("7", 1, "cancelled", ""),
        ("7", 2, "cancelled", ""),
        ("9", 0, "node_failure", "n[1-2]"),
    ]


@pytest.mark.parametrize(
    ("text", "indices"),
    [("0-14:2", [0, 2, 4, 6, 8, 10, 12, 14]), ("1,4-6,9%2", [1, 4, 5, 6, 9]), ("3-9:3%1", [3, 6, 9]), ("N/A", [0])],
)
def test_every_waiting_job_of_an_array_is_listed(text, indices):
    assert [job.index for job in parse.parse_queue(f"7|{text}|PENDING||N/A|p|None|a")] == indices


@pytest.mark.parametrize(
    ("keys", "is_whole"),
    [("OverSubscribe=EXCLUSIVE", True), ("Exclusive=NODE OverSubscribe=NO", True), ("Exclusive=USER", False)],
)
def test_a_partition_of_whole_nodes_in_each_release_s_spelling(keys, is_whole):
    assert parse.parse_partitions(f"PartitionName=a State=UP {keys}", {}, ())[0].whole_nodes == is_whole


@pytest.mark.parametrize(
    ("site", "verdict", "kind"),
    [
        ("two-factor authentication has lapsed; timeout", "Access/permission denied", RefusedError),
        ("that GPU is not available to you", "Unspecified error", RefusedError),
        ("", "Socket timed out on send/recv operation", UnreachableError),
        ("", "Connection timed out reading", UnreachableError),
        ("", "Rate limit exceeded, please retry later", BusyError),
        ("QOSMaxSubmitJobPerUserLimit", "Job violates accounting/QOS policy (job submit limit, ...)", UserCapError),
        ("AssocGrpSubmitJobsLimit", "Job violates accounting/QOS policy (job submit limit, ...)", BusyError),
        ("", "Required partition not available (inactive or drain)", BusyError),
        ("", "Job dependency problem", DependencyError),
        ("", "Requested node configuration is not available", NodesUnavailableError),
    ],
)
def test_a_refusal_is_known_by_slurm_s_verdict_and_not_by_the_site_s_words(site, verdict, kind):
    assert type(refusal(f"{site}\nBatch job submission failed: {verdict}")) is kind


@pytest.mark.parametrize(
    ("name", "is_ours"),
    [("flow.a.{}", True), ("x-flow.a.{}_gpu", True), ("flow.a.{}1", True), ("other", True), ("b." + "e" * 18, False)],
)
def test_a_job_is_known_by_its_id_unless_that_was_given_out_again(name, is_ours):
    token = "0123456789abcdef01"
    (job,) = with_tokens([Job("7", 0, name.format(token), JobState.RUNNING)], {"7": token})
    assert (token_of(job) == token) == is_ours


def test_partitions_that_the_user_cannot_use():
    text = "PartitionName=a AllowGroups=x,y State=UP MaxTime=UNLIMITED\nPartitionName=b State=DRAIN\nPartitionName=c AllowGroups=z State=UP"
    partitions = parse.parse_partitions(text, {"DefMemPerCPU": "1024"}, {"y"})
    assert [partition.closed for partition in partitions] == ["", "it is drain", "it is for the groups z"]
    assert (partitions[0].max_time, partitions[0].default_memory_per_cpu) == (None, GIB)


@pytest.mark.parametrize(
    ("ending", "state"),
    [(" DUE TO TIME LIMIT ***", "timeout"), (" DUE TO PREEMPTION ***", "preempted"), (" ***", "cancelled")],
)
def test_last_words(ending, state):
    assert (
        parse.parse_last_words(f"x\nslurmstepd: error: *** JOB 5 ON n1 CANCELLED AT 2026-01-01T00:00:00{ending}")
        == state
    )


@pytest.mark.parametrize(
    ("partition", "reason", "is_stuck"),
    [
        ("gpu", "QOSMaxWallDurationPerJobLimit", True),
        ("gpu", "AssocMaxGRESPerJob", True),
        ("gpu", "QOSMinGRES", True),
        ("gpu", "PartitionTimeLimit", True),
        ("gpu", "Job's QOS not permitted to use this partition (gpu allows a not b)", True),
        ("gpu,long", "PartitionTimeLimit", False),
        ("gpu", "QOSMaxJobsPerUserLimit", False),
        ("gpu", "QOSMaxGRESPerUser", False),
        ("gpu", "AssocGrpGRESMinutes", False),
        ("gpu", "PartitionDown", False),
    ],
)
def test_a_job_is_stuck_only_at_a_limit_that_it_is_over_by_itself(partition, reason, is_stuck):
    (job,) = parse.parse_queue(f"7|N/A|PENDING||N/A|{partition}|{reason}|a")
    assert job.is_stuck == is_stuck and job.alive


def test_a_federation_s_revoked_copy_is_no_end():
    revoked, real = "7|N/A|REVOKED||N/A|p|None|a\n", "7|N/A|COMPLETED|n1|N/A|p|None|a\n"
    assert [job.state for job in parse.parse_queue(revoked)] == ["running"]
    assert [job.state for job in parse.parse_queue(revoked + real)] == ["completed"]
    assert parse.parse_accounting("7|REVOKED|None assigned|None|a") == []


def test_a_job_that_over_memory_kill_has_cancelled_ran_out_of_memory():
    log = "slurmstepd: error: Exceeded job memory limit\nslurmstepd: error: *** JOB 7 ON n1 CANCELLED AT 2026-01-01 ***"
    assert parse.parse_last_words(log) == "out_of_memory"


def test_a_job_s_gpus_are_found_where_accounting_does_not_track_them():
    shown = "JobId=7 JobName=a\n Partition=p\n NodeList=n[1-2]\n AllocTRES=cpu=8,mem=4G,node=2\n JOB_GRES=gpu:a100:4\n"
    _, names, hardware = parse.parse_grant(shown)
    assert (names, hardware.cpus, hardware.count()) == (("n1", "n2"), 4, 2)


@pytest.mark.parametrize(("total", "threads"), [(128, 2), (64, 1)])
def test_a_node_s_threads_count_only_where_slurm_counts_them_as_cpus(total, threads):
    shown = f"NodeName=n1 CoresPerSocket=64 CPUTot={total} Sockets=1 ThreadsPerCore=2 State=IDLE"
    assert parse.parse_nodes(shown)["n1"].hardware.threads == threads


@pytest.mark.parametrize(
    ("users", "accounts", "is_usable"),
    [("ana", "(null)", True), ("bo", "(null)", False), ("-bo", "lab", True), ("-ana", "lab", False), ("(null)", "other", False)],
)  # fmt: skip
def test_a_reservation_is_usable_by_those_whom_it_admits(users, accounts, is_usable):
    shown = (
        "ReservationName=r StartTime=2026-01-01T08:00:00 EndTime=2026-01-01T10:00:00 Nodes=n[1-2] PartitionName=(null)"
        f" Users={users} Groups=(null) Accounts={accounts}"
    )
    (found,) = parse.parse_reservations(shown, "ana", ["staff"], ["lab"])
    assert (found.nodes, found.end - found.start, found.partition, found.is_usable) == (
        ("n1", "n2"),
        7200,
        "",
        is_usable,
    )
