"""Parsers for what Slurm's commands print. Text is used, because no JSON schema spans Slurm's releases."""

from __future__ import annotations

import re
import time
from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import lru_cache

from hpckit.backends.base import Estimate
from hpckit.backends.slurm.refusals import is_stuck
from hpckit.model.accounting import Terms
from hpckit.model.reservations import Reservation
from hpckit.model.site import Gres, Hardware, Node, Partition
from hpckit.model.units import MIB, parse_size, parse_time
from hpckit.placement import hostlist
from hpckit.records.queue import BY_SLURM, Job, JobState

#: Free text comes last, so a `|` in it does no harm.
SQUEUE_FORMAT = "%F|%K|%T|%N|%S|%P|%r|%j"
SACCT_FORMAT = "JobID,State,NodeList,Start,JobName"
#: What a site with OverMemoryKill leaves in the log of a job, which it then cancels.
OVER_MEMORY_KILL = "Exceeded job memory limit"

_WAITING = ("PENDING", "REQUEUED", "REQUEUE_HOLD", "REQUEUE_FED", "RESV_DEL_HOLD", "SPECIAL_EXIT")
_STATES = {
    **dict.fromkeys(_WAITING, JobState.PENDING),
    **dict.fromkeys(("NODE_FAIL", "BOOT_FAIL"), JobState.NODE_FAILURE),
    **dict.fromkeys(("CANCELLED", "DEADLINE"), JobState.CANCELLED),
    **{state: JobState[state] for state in ("COMPLETED", "FAILED", "TIMEOUT", "OUT_OF_MEMORY", "PREEMPTED")},
}
#: In a federation, the state of a job's copy on each cluster but the one that runs it.
_REVOKED = "REVOKED"
_UNHEALTHY = {"DOWN", "DRAIN", "DRAINED", "DRAINING", "FAIL", "FUTURE", "UNKNOWN", "INVALID_REG", "NOT_RESPONDING"}
_HELD_BACK = {"RESERVED", "MAINTENANCE", "MAINT", "PLANNED", "BLOCKED", "POWERING_DOWN", "REBOOT_REQUESTED"}
_NODE_KEYS = re.compile(
    r"\s(CPUAlloc|CPUEfctv|CPUTot|AvailableFeatures|Gres|GresUsed|RealMemory|AllocMem|MemSpecLimit|State|AllocTRES"
    r"|Sockets|CoresPerSocket)=(\S*)"
)


@lru_cache(maxsize=1024)
def parse_gres(text: str) -> tuple[Gres, ...]:
    """From `gpu:a100:4(S:0-1),shard:8`. Parentheses hold commas and colons, and say nothing that is needed."""
    found = []
    for item in filter(None, re.sub(r"\([^)]*\)|N/A", "", text).split(",")):
        name, *rest = (part for part in item.split(":") if part != "no_consume")
        count = re.fullmatch(r"(\d+)([KMGTP]?)", rest[-1]) if rest else None
        amount = int(count[1]) << 10 * " KMGTP".index(count[2] or " ") if count else 1
        found.append(Gres(name, ":".join(rest[:-1] if count else rest), amount))
    return tuple(found)


def parse_nodes(text: str) -> dict[str, Node]:
    """From `scontrol show node`, on one line each or on several."""
    nodes = {}
    for record in re.split(r"^NodeName=", text, flags=re.MULTILINE)[1:]:
        # The first of each key counts, because a Reason or a Comment further on may hold any text.
        keys = dict(reversed(_NODE_KEYS.findall(record)))
        name = record[: record.index(" ")] if " " in record else record.strip()
        memory = int(keys.get("RealMemory", 0)) - int(keys.get("MemSpecLimit", 0))
        features = tuple(word for word in keys.get("AvailableFeatures", "").split(",") if word not in ("", "(null)"))
        cpus = int(keys.get("CPUEfctv") or keys.get("CPUTot", 0))
        # A site may count a core as one CPU whatever its threads, so ThreadsPerCore does not tell.
        cores = int(keys.get("Sockets", 0)) * int(keys.get("CoresPerSocket", 0))
        threads = max(int(keys.get("CPUTot", 0)) // cores, 1) if cores else 1
        hardware = Hardware(cpus, memory * MIB, parse_gres(keys.get("Gres", "")), features, threads)
        used_gres = (
            parse_gres(keys["GresUsed"]) if "GresUsed" in keys else _tres_gres(keys.get("AllocTRES", ""), hardware)
        )
        used = Hardware(int(keys.get("CPUAlloc", 0)), int(keys.get("AllocMem", 0)) * MIB, used_gres)
        state = keys.get("State", "UNKNOWN")
        flags = {flag.rstrip("*~#!%$@^-") for flag in state.split("+")}
        healthy = flags.isdisjoint(_UNHEALTHY) and "*" not in state
        nodes[name] = Node(name, hardware, used, healthy, healthy and flags.isdisjoint(_HELD_BACK))
    return nodes


def _tres_gres(tres: str, hardware: Hardware) -> tuple[Gres, ...]:
    counts = {(name, model): int(n) for name, model, n in re.findall(r"gres/(\w+)(?::([^=,]+))?=(\d+)", tres)}
    used = ((gres, counts.get((gres.name, gres.model), counts.get((gres.name, ""), 0))) for gres in hardware.gres)
    return tuple(Gres(gres.name, gres.model, min(count, gres.count)) for gres, count in used)


def parse_average_nodes(partitions: str) -> dict[str, Node]:
    """For a site that hides its nodes: each is its even share of its smallest partition's totals, and looks busy."""
    nodes: dict[str, Node] = {}
    shown = [dict(re.findall(r"(\w+)=(\S*)", line)) for line in partitions.splitlines()]
    for keys in sorted(shown, key=lambda keys: -int(keys.get("TotalNodes", 0))):
        count = int(keys.get("TotalNodes", 0))
        if count:
            hardware = _even_share(keys.get("TRES", ""), count)
            nodes |= {name: Node(name, hardware, used=hardware) for name in hostlist.expand(keys["Nodes"])}
    return nodes


def parse_grant(text: str) -> tuple[str, tuple[str, ...], Hardware]:
    """A running job's partition, nodes, and even share of each, from `scontrol --details show job`."""
    keys = _job_keys(text)
    names = tuple(hostlist.expand(keys["NodeList"]))
    hardware = _even_share(keys.get("AllocTRES") or keys["TRES"], len(names))
    # The totals have the GPUs only where accounting tracks those.
    gpus = Hardware(0, 0, parse_gres(keys.get("JOB_GRES", ""))).count() // len(names)
    return keys["Partition"], names, replace(hardware, gres=(Gres("gpu", "", gpus or hardware.count()),))


def _even_share(tres: str, nodes: int) -> Hardware:
    """From `cpu=16,mem=16G,gres/gpu=4`."""
    total = dict(re.findall(r"([^=,]+)=([^,]+)", tres))
    gres = (Gres("gpu", "", int(total["gres/gpu"]) // nodes),) if "gres/gpu" in total else ()
    return Hardware(int(total.get("cpu", 0)) // nodes, parse_size(total.get("mem", 0)) // nodes, gres)


def parse_terms(text: str) -> Terms:
    """From `scontrol show job`."""
    keys = {key: value.replace("(null)", "") for key, value in _job_keys(text).items()}
    limit = parse_time(keys["TimeLimit"]) if keys["TimeLimit"][:1].isdecimal() else None
    is_exclusive = keys["OverSubscribe"] == "NO"
    if "Exclusive" in keys:  # from 26.05
        is_exclusive = keys["Exclusive"] in ("NODE", "TOPO")
    return Terms(tuple(keys["Partition"].split(",")), keys["Account"], keys["QOS"], limit, is_exclusive)


def parse_config(text: str) -> dict[str, str]:
    return {match[1]: match[2].strip() for match in re.finditer(r"^(\w+) *= (.*)$", text, re.MULTILINE)}


def parse_version(text: str) -> tuple[int, ...]:
    return tuple(int(number) for number in re.findall(r"\d+", text)[:3])


def parse_partitions(text: str, config: Mapping[str, str], groups: Collection[str]) -> tuple[Partition, ...]:
    """From `scontrol -o show partition`. `groups` are the user's Unix groups."""
    lines = (line for line in text.splitlines() if line.startswith("PartitionName="))
    return tuple(_partition(dict(re.findall(r"(\w+)=(\S*)", line)), config, groups) for line in lines)


def _partition(keys: Mapping[str, str], config: Mapping[str, str], groups: Collection[str]) -> Partition:
    def number(key: str) -> int | None:
        return int(keys[key]) if keys.get(key, "").isdecimal() else None

    def memory(key: str) -> int | None:
        sizes = (value for value in (keys.get(key, ""), config.get(key, "")) if value.isdecimal() and int(value))
        return next(map(parse_size, sizes), None)

    def names(key: str) -> tuple[str, ...]:
        return tuple(name for name in keys.get(key, "").split(",") if name not in ("", "ALL", "N/A", "(null)"))

    allowed = keys.get("AllowGroups", "ALL")
    problems = {
        f"it is {keys.get('State', '').lower()}": keys.get("State") not in ("UP", "DOWN"),
        "it is for root only": keys.get("RootOnly") == "YES",
        f"it is for the groups {allowed}": allowed != "ALL" and set(allowed.split(",")).isdisjoint(groups),
    }
    limit = keys.get("MaxTime", "")
    is_exclusive = keys.get("OverSubscribe") == "EXCLUSIVE" or keys.get("Exclusive") in ("NODE", "TOPO")  # from 26.05
    return Partition(
        name=keys["PartitionName"],
        nodes=tuple(hostlist.expand(keys.get("Nodes", "").replace("(null)", ""))),
        default=keys.get("Default") == "YES",
        max_time=parse_time(limit) if limit[:1].isdecimal() else None,
        min_nodes=number("MinNodes") or 0,
        max_nodes=number("MaxNodes"),
        max_cpus_per_node=number("MaxCPUsPerNode"),
        max_memory_per_node=memory("MaxMemPerNode"),
        max_memory_per_cpu=memory("MaxMemPerCPU"),
        default_memory_per_cpu=memory("DefMemPerCPU"),
        whole_nodes=is_exclusive or config.get("SelectType") == "select/linear",
        preemptible=keys.get("PreemptMode", "OFF") != "OFF",
        restricted=keys.get("ReqResv") == "YES"
        or {keys.get(k, "ALL") for k in ("AllowAccounts", "AllowQos")} != {"ALL"},
        closed=next((problem for problem, holds in problems.items() if holds), ""),
        topology=keys.get("Topology", "").replace("(null)", ""),
        is_down=keys.get("State") == "DOWN",
        is_hidden=keys.get("Hidden") == "YES",
        is_suspended=keys.get("State") not in ("UP", "DOWN"),
        qos="".join(names("QoS")),
        allowed_accounts=names("AllowAccounts"),
        denied_accounts=names("DenyAccounts"),
        allowed_qos=names("AllowQos"),
        denied_qos=names("DenyQos"),
        needs_reservation=keys.get("ReqResv") == "YES",
    )


def parse_reservations(
    text: str, user: str, groups: Collection[str], accounts: Collection[str]
) -> tuple[Reservation, ...]:
    """From `scontrol -o show reservation`. `groups` and `accounts` are the user's."""
    found = []
    for line in text.splitlines():
        if line.startswith("ReservationName="):
            keys = {key: value.replace("(null)", "") for key, value in reversed(re.findall(r"(\w+)=(\S*)", line))}
            lists = {"Users": [user], "Groups": groups, "Accounts": accounts}
            is_usable = all(_admits(keys.get(key, ""), own) for key, own in lists.items())
            nodes, start, end = hostlist.expand(keys["Nodes"]), _moment(keys["StartTime"]), _moment(keys["EndTime"])
            name, partition = keys["ReservationName"], keys["PartitionName"]
            found.append(Reservation(name, tuple(nodes), start, end, partition, is_usable))
    return tuple(found)


def _admits(listed: str, own: Collection[str]) -> bool:
    """A reservation lists those whom it admits, or with a `-` before each name those whom it does not."""
    names = listed.split(",")
    if listed.startswith("-"):
        return any(f"-{name}" not in names for name in own)
    return not listed or any(name in names for name in own)


def parse_job_id(text: str) -> str | None:
    """`id` or `id;cluster`, among whatever a site's wrapper prints around it."""
    if found := re.findall(r"^Submitted batch job (\d+)(?: on cluster (\S+))?", text, re.MULTILINE):
        return ";".join(filter(None, found[-1]))
    return next(reversed(re.findall(r"^\s*(\d+(?:;[\w.-]+)?)\s*$", text, re.MULTILINE)), None)


def parse_estimate(text: str) -> Estimate | None:
    if match := re.search(r"to start at (\d{4}-\d\d-\d\dT[\d:]{8}).* on nodes (\S+) in partition (\S+)", text):
        return Estimate(_moment(match[1]), tuple(hostlist.expand(match[2])), partition=match[3])
    return None


def parse_queue(text: str, cluster: str = "") -> list[Job]:
    """A revoked copy says only that the job runs elsewhere, so it counts where no other line does."""
    jobs, revoked = list[Job](), list[Job]()
    for line in text.splitlines():
        if len(fields := line.split("|", 7)) == 8 and fields[0].isdecimal():
            number, indices, state, nodes, start, partition, reason, name = fields
            job_id, known_start = _qualified(number, cluster), start if start[:1].isdecimal() else ""
            first = _job(job_id, 0, name, state, reason, nodes, known_start, partition)
            own = revoked if state == _REVOKED else jobs
            own += (replace(first, index=index) for index in _indices(indices))
    listed = {job.id for job in jobs}
    return jobs + [job for job in revoked if job.id not in listed]


def parse_shown_jobs(text: str, user: int, cluster: str = "") -> list[Job]:
    """A user's jobs, from `scontrol show job`."""
    jobs: list[Job] = []
    for keys in map(_job_keys, re.split(r"^(?=JobId=)", text, flags=re.MULTILINE)[1:]):
        if not keys["UserId"].endswith(f"({user})"):
            continue
        job_id = _qualified(keys.get("ArrayJobId", keys["JobId"]), cluster)
        nodes, partition = keys.get("NodeList", "").replace("(null)", ""), keys.get("Partition", "")
        first = _job(job_id, 0, keys["JobName"], keys["JobState"], keys["Reason"], nodes, "", partition)
        jobs += (replace(first, index=index) for index in _indices(keys.get("ArrayTaskId", "")))
    return jobs


def parse_accounting(text: str, cluster: str = "") -> list[Job]:
    jobs = []
    for line in text.splitlines():
        if len(fields := line.split("|", 4)) == 5 and (match := re.fullmatch(r"(\d+)(?:_\[?(.+?)\]?)?", fields[0])):
            _, state, nodes, start, name = fields
            if state == _REVOKED:
                continue
            for index in _indices(match[2] or ""):
                known_nodes = "" if nodes.startswith("None") else nodes
                # Nobody cancelled it, or slurmd did, as it does with a job that it cannot launch and may not requeue.
                reason = BY_SLURM * (state in ("CANCELLED", "CANCELLED by 0"))
                jobs.append(Job(_qualified(match[1], cluster), index, name, _state(state), reason, known_nodes, start))
    return jobs


def parse_last_words(log: str) -> JobState | None:
    """How a job ended, from what slurmstepd left in its log. This outlasts the controller's memory of it."""
    if any(words in log for words in ("oom_kill event", "oom-kill event", OVER_MEMORY_KILL)):
        return JobState.OUT_OF_MEMORY
    if match := re.search(r"\*\*\* JOB \S+ ON \S+ CANCELLED AT .*", log):
        words = match[0].upper()
        causes = {
            "TIME LIMIT": JobState.TIMEOUT,
            "PREEMPTION": JobState.PREEMPTED,
            "NODE FAILURE": JobState.NODE_FAILURE,
        }
        return next((state for cause, state in causes.items() if cause in words), JobState.CANCELLED)
    return None


def _moment(text: str) -> float:
    return time.mktime(time.strptime(text, "%Y-%m-%dT%H:%M:%S"))


def _job_keys(record: str) -> dict[str, str]:
    """From `scontrol show job`. The first of each key counts, because a name, a command or a comment may hold any."""
    heading, _, body = record.partition("\n")
    numbers, _, name = heading.partition(" JobName=")
    return dict(reversed(re.findall(r"(?:^|\s)(\w+)=(\S*)", f"{numbers} {body}"))) | {"JobName": name}


def _job(job_id: str, index: int, name: str, state: str, reason: str, nodes: str, start: str, partition: str) -> Job:
    stuck = state == "PENDING" and is_stuck(reason, partition)
    return Job(job_id, index, name, _state(state), reason, nodes, start, partition=partition, is_stuck=stuck)


def _state(word: str) -> JobState:
    """A state that is not known here, such as COMPLETING or SUSPENDED, still holds its nodes."""
    return _STATES.get(word.partition(" ")[0], JobState.RUNNING)


def _indices(text: str) -> list[int]:
    """From `1,4-6` or `0-14:2%4`. A job that is no array has the one index 0."""
    indices: list[int] = []
    for first, last, step in re.findall(r"(\d+)(?:-(\d+)(?::(\d+))?)?", text.partition("%")[0]):
        indices += range(int(first), int(last or first) + 1, int(step or 1))
    return indices or [0]


def _qualified(job_id: str, cluster: str) -> str:
    return f"{job_id};{cluster}" if cluster else job_id
