"""`hpckit site`."""

from __future__ import annotations

import json
from collections import Counter
from dataclasses import asdict
from typing import Any

import click

from hpckit.backends import default_backend, open_backend
from hpckit.cli.common import json_option, print_json, say, site_option
from hpckit.model.profile import PROFILE_VERSION, Profile, find_profile, profile_folders
from hpckit.model.resources import Needs
from hpckit.model.site import Hardware, Site
from hpckit.model.units import human_size, human_time, plural
from hpckit.planning.policy import policy_of
from hpckit.planning.requests import helper_fit
from hpckit.views.text import table

_CARRIED_OVER = ("account", "qos", "max_jobs", "run_root", "mpi", "simulated_gpus")


@click.group()
def site() -> None:
    """Look at the cluster, and write its profile.

    Example: hpckit site show
    """


@site.command()
@site_option
@json_option
def show(site: str | None, as_json: bool) -> None:
    """Show what hpckit knows of this site, from Slurm and from its profile.

    Example: hpckit site show
    """
    snapshot = open_backend(default_backend(), find_profile(site)).site()
    facts = _facts(snapshot)
    if as_json:
        print_json(facts | {"profile": asdict(snapshot.profile)})
        return
    defaults = asdict(Profile())
    settings = [
        (f"  {key}", value)
        for key, value in asdict(snapshot.profile).items()
        if value != defaults[key] and key != "file"
    ]
    click.echo(
        "\n".join(
            [*_describe(snapshot, facts), "", f"profile: {snapshot.profile.file or 'none'}", table(settings)]
        ).rstrip()
    )


@site.command()
@json_option
def detect(as_json: bool) -> None:
    """Print a profile for this site, from Slurm's own answers, to save and edit.

    Example: hpckit site detect > ~/.config/hpckit/site.yaml
    """
    current = find_profile()
    snapshot = open_backend(default_backend(), current).site()
    facts, helper = _facts(snapshot), helper_fit(snapshot, Needs(account=current.account))
    detected = {
        "version": PROFILE_VERSION,
        "name": snapshot.name,
        "service_partition": helper and helper.partition.name,
        # Slurm cannot tell these, so what the profile in force says is carried over.
        **{key: getattr(current, key) or None for key in _CARRIED_OVER},
    }
    profile = {key: value for key, value in detected.items() if value is not None}
    if as_json:
        print_json(facts | {"profile": profile})
        return
    lines = [f"# {line}".rstrip() for line in _describe(snapshot, facts)]
    lines += (f"{key}: {json.dumps(value)}" for key, value in profile.items())
    hints = {"account": "my-project", "run_root": "$SCRATCH/hpckit", "submit_from_nodes": "false"}
    click.echo(
        "\n".join(
            [*lines, "", "# Slurm cannot tell these:", *(f"# {k}: {v}" for k, v in hints.items() if k not in profile)]
        )
    )
    say(f"to use it, save it as {profile_folders()[0] / 'site.yaml'}")


def _facts(snapshot: Site) -> dict[str, Any]:
    partitions = []
    for partition in snapshot.partitions:
        kinds = Counter(snapshot.nodes[name].hardware for name in partition.nodes if name in snapshot.nodes)
        partitions.append(
            {
                "name": partition.name,
                "default": partition.default,
                "max_time": partition.max_time,
                "closed": partition.closed or None,
                "topology": snapshot.topology(partition.name).kind,
                "nodes": [_kind(kind, count) for kind, count in kinds.items()],
            }
        )
    version = ".".join(f"{part:02}" if index == 1 else str(part) for index, part in enumerate(snapshot.version))
    limits = {"max_array": snapshot.max_array, "max_jobs": _tightest_cap(snapshot)}
    return {
        "name": snapshot.name,
        "backend": snapshot.backend,
        "slurm": version or None,
        "partitions": partitions,
    } | limits


def _tightest_cap(snapshot: Site) -> int | None:
    """On the jobs in the default partition, under the profile's account and QOS."""
    needs = Needs(account=snapshot.profile.account, qos=snapshot.profile.qos)
    policies = (policy_of(snapshot, partition, needs) for partition in snapshot.partitions if partition.default)
    return min((cap.limit for policy in policies for cap in policy.caps), default=snapshot.max_jobs)


def _kind(kind: Hardware, count: int) -> dict[str, Any]:
    gpus = {gres.model or "gpu": gres.count for gres in kind.gres if gres.name == "gpu" and gres.count}
    cpus = {"cpus": kind.cpus, "cores": kind.cpus // kind.threads}
    return {"count": count, **cpus, "memory": kind.memory, "gpus": gpus, "features": kind.features}


def _describe(snapshot: Site, facts: dict[str, Any]) -> list[str]:
    rows: list[tuple[object, ...]] = [("PARTITION", "TIME", "NETWORK", "NODES", "CPUS", "MEMORY", "GPUS")]
    for partition in facts["partitions"]:
        name = partition["name"] + "*" * partition["default"] + " (closed)" * bool(partition["closed"])
        own = snapshot.partition(partition["name"])
        name += " (hidden)" * own.is_hidden + " (with a reservation)" * own.needs_reservation
        limit = human_time(partition["max_time"]) if partition["max_time"] else "any"
        counts: Counter[tuple[object, ...]] = Counter()
        for kind in partition["nodes"]:
            gpus = ", ".join(f"{count} x {model}" for model, count in kind["gpus"].items())
            cpus = f"{kind['cpus']} ({kind['cores']} cores)" if kind["cores"] < kind["cpus"] else kind["cpus"]
            counts[cpus, human_size(kind["memory"]), gpus or "none"] += kind["count"]
        rows += ((name, limit, partition["topology"], count, *kind) for kind, count in counts.items())
    system = f"Slurm {facts['slurm']}" if facts["slurm"] else "no Slurm, so workflows run on this machine"
    lines = [f"{snapshot.name}: {system}, {plural(len(snapshot.nodes), 'node')}", "", *table(rows).splitlines()]
    if snapshot.hides_nodes:
        lines.append("The site hides its nodes, so these are averages, and the GPUs' models are not known.")
    return [*lines, *_accounts(snapshot)]


def _accounts(snapshot: Site) -> list[str]:
    accounting = snapshot.accounting
    rows = {
        (own.account + "*" * (own.account == accounting.default_account), ", ".join(own.qos))
        for own in accounting.associations
    }
    return ["", *table([("ACCOUNT", "QOS"), *sorted(rows)]).splitlines()] if rows else []
