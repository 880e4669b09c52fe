"""A description of a site for a bug report. It is built from a list of what may be told, so no name can slip in."""

from __future__ import annotations

import platform
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

from hpckit.model import VERSION
from hpckit.model.accounting import Cap, Limit
from hpckit.model.profile import Profile
from hpckit.model.site import Hardware, Partition, Site

#: The profile's keys that hold numbers, flags or hpckit's own words. Of the others it tells only that they are set.
_PLAIN_KEYS = (
    *("default_time", "max_jobs", "submit_from_nodes", "client", "gpus_per_node", "gpu_flag", "memory_flag"),
    *("dask_worker", "simulated_gpus", "schedule_via", "poll_interval", "whole_nodes", "threads_per_core"),
    *("cores_per_node", "update_jobs", "dask_protocol"),
)
_PLAIN_PARTITION_KEYS = (
    *("default", "max_time", "min_nodes", "max_nodes", "max_cpus_per_node", "max_memory_per_node"),
    *("max_memory_per_cpu", "whole_nodes", "preemptible", "restricted", "is_down", "is_hidden", "needs_reservation"),
)


def site_report(site: Site | None, profile: Profile, checks: Mapping[str, tuple[str, Sequence[str]]]) -> dict[str, Any]:
    """`checks` has each one's state and the keys that it learnt. Their messages hold names, and are left out."""
    blank = asdict(Profile())
    given = {key: value for key, value in asdict(profile).items() if value != blank[key]}
    return {
        "hpckit": VERSION,
        "python": platform.python_version(),
        "machine": platform.machine(),
        "checks": {name: {"state": state, "learnt": list(keys)} for name, (state, keys) in checks.items()},
        "profile": {key: value if key in _PLAIN_KEYS else "set" for key, value in given.items()},
        "site": _site(site) if site else None,
    }


def _site(site: Site) -> dict[str, Any]:
    accounting = site.accounting
    numbers = {name: number for number, name in enumerate(accounting.qos)}
    return {
        "slurm": list(site.version),
        "max_array": site.max_array,
        "has_filter": site.has_filter,
        "hides_nodes": site.hides_nodes,
        "hides_partitions": site.hides_partitions,
        "hides_limits": not accounting.is_complete,
        "reservations": len(site.reservations),
        "partitions": [_partition(site, own) | {"qos": numbers.get(own.qos)} for own in site.partitions],
        "qos": [_limits(own.limits, own.user_cap) for own in accounting.qos.values()],
        "accounts": [
            _limits(own.limits, own.user_cap)
            | {"default": own.account == accounting.default_account, "default_qos": numbers.get(own.default_qos)}
            for own in accounting.associations
        ],
    }


def _partition(site: Site, partition: Partition) -> dict[str, Any]:
    kinds = Counter(site.nodes[name].hardware for name in partition.nodes if name in site.nodes)
    return {key: getattr(partition, key) for key in _PLAIN_PARTITION_KEYS} | {
        "closed": bool(partition.closed),
        "topology": site.topology(partition.name).kind,
        "nodes": [_nodes(kind, count) for kind, count in kinds.items()],
    }


def _nodes(kind: Hardware, count: int) -> dict[str, int]:
    return {"count": count, "cpus": kind.cpus, "threads": kind.threads, "memory": kind.memory, "gpus": kind.count()}


def _limits(limits: Mapping[Limit, int], cap: Cap | None) -> dict[str, Any]:
    return {limit.name.lower(): value for limit, value in limits.items()} | {"max_jobs": cap.limit if cap else None}
