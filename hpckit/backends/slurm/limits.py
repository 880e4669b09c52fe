"""Parses the user's limits. The controller has most, and what is used of them; only sacctmgr has the rest."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import replace

from hpckit.model.accounting import Accounting, Association, Cap, Limit, Qos
from hpckit.model.units import MIB, parse_size

#: For `sacctmgr --noheader --parsable2 show qos` and `show assoc`.
QOS_FORMAT = "Name,Flags,MaxSubmitJobsPerUser,MaxSubmitJobsPerAccount,MaxTRESPerUser"
ASSOCIATION_FORMAT = "Account,Partition,QOS,DefaultQOS"

_PER_JOB = {"node": Limit.NODES, "cpu": Limit.CPUS, "gres/gpu": Limit.GPUS, "mem": Limit.MEMORY}
_PER_NODE = {"cpu": Limit.CPUS_PER_NODE, "gres/gpu": Limit.GPUS_PER_NODE, "mem": Limit.MEMORY_PER_NODE}
_AT_LEAST = {"node": Limit.MIN_NODES, "cpu": Limit.MIN_CPUS, "gres/gpu": Limit.MIN_GPUS}
#: What a user or a group may hold in all is also the most that one job may.
_RESOURCE_KEYS = {
    **dict.fromkeys(("MaxTRESPJ", "MaxTRESPU", "GrpTRES"), _PER_JOB),
    "MaxTRESPN": _PER_NODE,
    "MinTRESPJ": _AT_LEAST,
}
_LIFTS = {"PartitionTimeLimit": Limit.TIME, "PartitionMaxNodes": Limit.NODES, "PartitionMinNodes": Limit.MIN_NODES}

Keys = Mapping[str, str]


def parse_accounting(controller: str, qos_table: str, association_table: str, user: str) -> Accounting:
    """From `scontrol -o show assoc_mgr users=USER`, and sacctmgr's two tables, which are "" if it gave no answer."""
    lines = controller.splitlines()
    members = [_keys(line) for line in lines if line.startswith("ClusterName=")]
    accounts = {own["Account"]: own for own in members if not own["UserName"]}
    qos_of = {(row[0], row[1]): row[2:] for row in _rows(association_table, 4)}
    associations = tuple(
        _association(own, accounts, *qos_of.get((own["Account"], own["Partition"]), ("", "")))
        for own in members
        if _name(own["UserName"]) == user
    )
    rows = {row[0]: row[1:] for row in _rows(qos_table, 5)}
    shown = {_name(_keys(line)["QOS"]): line for line in lines if line.startswith("QOS=")}
    own_accounts = [own.account for own in associations]
    qos = {name: _qos(name, shown.get(name, ""), rows.get(name), user, own_accounts) for name in {**shown, **rows}}
    if len(qos) == 1:
        associations = tuple(replace(own, default_qos=next(iter(qos))) for own in associations)
    default = next((_keys(line)["DefAccount"] for line in lines if line.startswith(f"UserName={user}(")), "")
    is_complete = bool(rows and associations) and all(own.default_qos for own in associations)
    return Accounting(associations, qos, default, is_complete)


def without_limits(accounting: Accounting) -> Accounting:
    """For a site that records them and does not enforce them."""
    return replace(
        accounting,
        associations=tuple(replace(own, limits={}, user_cap=None, group_caps=()) for own in accounting.associations),
        qos={name: Qos(name, lifts=own.lifts) for name, own in accounting.qos.items()},
    )


def _association(own: Keys, accounts: Mapping[str, Keys], allowed: str, default: str) -> Association:
    lineage = [own["Account"]]
    while parent := _name(accounts.get(lineage[-1], {}).get("ParentAccount", "")):
        lineage.append(parent)
    holder = f"the account {own['Account']}"
    group_caps = [_cap(holder, "your jobs under it", own["GrpSubmitJobs"])]
    group_caps += (
        _cap(f"the account {name}", "its members", accounts[name]["GrpSubmitJobs"])
        for name in lineage
        if name in accounts
    )
    qos = tuple(filter(None, allowed.split(",")))
    if qos and not default:
        default = qos[0] if len(qos) == 1 else "normal"
    return Association(
        accounts=tuple(lineage),
        partition=own["Partition"],
        limits=_limits(own),
        user_cap=_cap(holder, "you", own["MaxSubmitJobs"]),
        group_caps=tuple(filter(None, group_caps)),
        queued=_used(own["GrpSubmitJobs"]),
        qos=qos,
        default_qos=default,
    )


def _qos(name: str, line: str, row: list[str] | None, user: str, accounts: list[str]) -> Qos:
    """The controller shows a limit for each user or account only beside one that has used the QOS."""
    keys, holder = dict(_keys(line)), f"the QOS {name}"
    flags, per_user, per_account, held = row or (
        "",
        keys.get("MaxSubmitJobsPU", ""),
        keys.get("MaxSubmitJobsPA", ""),
        keys.get("MaxTRESPU", ""),
    )
    keys["MaxTRESPU"] = held

    def cap(whose: str, limit: str, heading: str, key: str) -> Cap | None:
        found = _cap(holder, whose, limit)
        own = re.search(rf" {heading}=\{{[^}}]*{key}=([^ }}]+)", line)
        return found and replace(found, used=_used(own[1]) if own else 0)

    account_caps = {
        account: cap(f"the account {account}", per_account, re.escape(account), "MaxSubmitJobsPA")
        for account in accounts
    }
    return Qos(
        name=name,
        limits=_limits(keys),
        user_cap=cap("you", per_user, rf"{re.escape(user)}\(\d+\)", "MaxSubmitJobsPU"),
        account_caps={account: own for account, own in account_caps.items() if own},
        group_cap=_cap(holder, "all its users", keys.get("GrpSubmitJobs", "")),
        lifts=frozenset(_LIFTS[flag] for flag in flags.split(",") if flag in _LIFTS),
        overrides_partition="OverPartQOS" in flags.split(","),
    )


def _limits(keys: Keys) -> dict[Limit, int]:
    limits = {}
    if keys.get("MaxWallPJ"):
        limits[Limit.TIME] = int(keys["MaxWallPJ"]) * 60
    for key, kinds in _RESOURCE_KEYS.items():
        for resource, amount, unit in re.findall(r"([\w/:]+)=([\d.]+)([KMGTP]?)", keys.get(key, "")):
            if resource not in kinds:
                continue
            value = int(float(amount))
            if resource == "mem":
                value = parse_size(amount + unit) if unit else value * MIB
            limits[kinds[resource]] = min(value, limits.get(kinds[resource], value))
    return limits


def _cap(holder: str, whose: str, text: str) -> Cap | None:
    """From `32(5)`, which is a limit and what is used of it. With no limit there is `N(5)`, or nothing."""
    limit = text.partition("(")[0]
    return Cap(holder, whose, int(limit), _used(text)) if limit.isdecimal() else None


def _used(text: str) -> int:
    return int(text.partition("(")[2].rstrip(")") or 0)


def _name(text: str) -> str:
    """From `name(id)`."""
    return text.partition("(")[0]


def _keys(line: str) -> Keys:
    """The first of each key counts, because a comment further on may hold any text."""
    return dict(reversed(re.findall(r"(?:^|[ {])(\w+)=([^ {}]*)", line)))


def _rows(table: str, columns: int) -> list[list[str]]:
    rows = (line.split("|") for line in table.splitlines())
    return [row for row in rows if len(row) == columns]
