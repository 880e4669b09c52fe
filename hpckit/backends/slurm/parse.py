"""Parsers for what Slurm's commands print. Text is used, because no JSON schema spans Slurm's releases."""

from __future__ import annotations

import re
import time
from collections.abc import Collection, Mapping
from functools import lru_cache

from hpckit.backends.base import Estimate
from hpckit.model.site import Gres, Hardware, Node, Partition
from hpckit.model.units import MIB, parse_size, parse_time
from hpckit.placement import hostlist
from hpckit.records.queue import BY_SLURM, Job, JobState

#: Free text comes last, so a `|` in it does no harm.
SQUEUE_FORMAT = "%F|%K|%T|%N|%S|%r|%j"
SACCT_FORMAT = "JobID,State,NodeList,Start,JobName"

_WAITING = ("PENDING", "REQUEUED", "REQUEUE_HOLD", "REQUEUE_FED", "RESV_DEL_HOLD", "SPECIAL_EXIT")
_STATES = {
    **dict.fromkeys(_WAITING, JobState.PENDING),
    **dict.fromkeys(("NODE_FAIL", "BOOT_FAIL"), JobState.NODE_FAILURE),
    **dict.fromkeys(("CANCELLED", "DEADLINE", "REVOKED"), JobState.CANCELLED),
    **{state: JobState[state] for state in ("COMPLETED", "FAILED", "TIMEOUT", "OUT_OF_MEMORY", "PREEMPTED")},
}
_UNHEALTHY = {"DOWN", "DRAIN", "DRAINED", "DRAINING", "FAIL", "FUTURE", "UNKNOWN", "INVALID_REG", "NOT_RESPONDING"}
_HELD_BACK = {"RESERVED", "MAINTENANCE", "MAINT", "PLANNED", "BLOCKED", "POWERING_DOWN", "REBOOT_REQUESTED"}
_NODE_KEYS = re.compile(
    r"\s(CPUAlloc|CPUEfctv|CPUTot|AvailableFeatures|Gres|GresUsed|RealMemory|AllocMem|MemSpecLimit|State|AllocTRES)=(\S*)"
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
        hardware = Hardware(cpus, memory * MIB, parse_gres(keys.get("Gres", "")), features)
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


def parse_grant(text: str) -> tuple[str, tuple[str, ...], Hardware]:
    """From `partition|nodes|cpu=16,mem=16G,gres/gpu=4`. The hardware is each node's even share."""
    partition, nodes, tres = text.strip().splitlines()[-1].split("|")
    names, total = hostlist.expand(nodes), dict(re.findall(r"([^=,]+)=([^,]+)", tres))
    cpus, memory, gpus = int(total["cpu"]), parse_size(total.get("mem", 0)), int(total.get("gres/gpu", 0))
    count = len(names)
    return partition, tuple(names), Hardware(cpus // count, memory // count, (Gres("gpu", "", gpus // count),))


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
    )


def parse_job_cap(text: str, user: str) -> int | None:
    """The limit on the user's queued jobs, from `scontrol -o show assoc_mgr`: their default association and QOS."""
    lines = text.splitlines()
    own = [line for line in lines if f" UserName={user}(" in line]
    default = next((line for line in own if "DefAssoc=Yes" in line), "".join(own[:1]))
    caps = re.findall(r" MaxSubmitJobs=(\d+)", default)
    # The output does not tie a QOS to an association, so only a QOS that stands alone or is named normal is trusted.
    qos = [line for line in lines if line.startswith("QOS=")]
    for line in qos if len(qos) == 1 else [line for line in qos if line.startswith("QOS=normal(")]:
        caps += re.findall(r"MaxSubmitJobsPU=(\d+)", line)[:1]
    return min(map(int, caps), default=None)


def parse_job_id(text: str) -> str | None:
    """`id` or `id;cluster`, among whatever a site's wrapper prints around it."""
    if found := re.findall(r"^Submitted batch job (\d+)(?: on cluster (\S+))?", text, re.MULTILINE):
        return ";".join(filter(None, found[-1]))
    return next(reversed(re.findall(r"^\s*(\d+(?:;[\w.-]+)?)\s*$", text, re.MULTILINE)), None)


def parse_estimate(text: str) -> Estimate | None:
    if match := re.search(r"to start at (\d{4}-\d\d-\d\dT[\d:]{8}).* on nodes (\S+)", text):
        return Estimate(time.mktime(time.strptime(match[1], "%Y-%m-%dT%H:%M:%S")), tuple(hostlist.expand(match[2])))
    return None


def parse_queue(text: str, cluster: str = "") -> list[Job]:
    jobs = []
    for line in text.splitlines():
        if len(fields := line.split("|", 6)) == 7 and fields[0].isdecimal():
            job_id, indices, state, nodes, start, reason, name = fields
            for index in _indices(indices):
                known_start = start if start[:1].isdecimal() else ""
                jobs.append(Job(_qualified(job_id, cluster), index, name, _state(state), reason, nodes, known_start))
    return jobs


def parse_shown_jobs(text: str, user: int, cluster: str = "") -> list[Job]:
    """A user's jobs, from `scontrol show job`."""
    jobs: list[Job] = []
    for record in re.split(r"^(?=JobId=)", text, flags=re.MULTILINE)[1:]:
        heading, _, body = record.partition("\n")
        numbers, _, name = heading.partition(" JobName=")
        # The first of each key counts, because a command or a comment further on may hold any text.
        keys = dict(reversed(re.findall(r"(?:^|\s)(\w+)=(\S*)", f"{numbers} {body}")))
        if not keys["UserId"].endswith(f"({user})"):
            continue
        job_id = _qualified(keys.get("ArrayJobId", keys["JobId"]), cluster)
        state, nodes = _state(keys["JobState"]), keys.get("NodeList", "").replace("(null)", "")
        jobs += (Job(job_id, i, name, state, keys["Reason"], nodes) for i in _indices(keys.get("ArrayTaskId", "")))
    return jobs


def parse_accounting(text: str, cluster: str = "") -> list[Job]:
    jobs = []
    for line in text.splitlines():
        if len(fields := line.split("|", 4)) == 5 and (match := re.fullmatch(r"(\d+)(?:_\[?(.+?)\]?)?", fields[0])):
            _, state, nodes, start, name = fields
            for index in _indices(match[2] or ""):
                known_nodes = "" if nodes.startswith("None") else nodes
                # Nobody cancelled it, or slurmd did, as it does with a job that it cannot launch and may not requeue.
                reason = BY_SLURM * (state in ("CANCELLED", "CANCELLED by 0"))
                jobs.append(Job(_qualified(match[1], cluster), index, name, _state(state), reason, known_nodes, start))
    return jobs


def parse_last_words(log: str) -> JobState | None:
    """How a job ended, from what slurmstepd left in its log. This outlasts the controller's memory of it."""
    if "oom_kill event" in log or "oom-kill event" in log:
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
