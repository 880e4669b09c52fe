"""Checks a site with a small real job, and says how to mend what fails."""

from __future__ import annotations

import contextlib
import itertools
import json
import os
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from hpckit.api.run import Run
from hpckit.api.submit import Plan, plan, start
from hpckit.backends import default_backend, open_backend
from hpckit.model.errors import HpckitError, InputError
from hpckit.model.profile import SHIPPED, Profile, profile_folders, read_profile
from hpckit.model.resources import Needs
from hpckit.model.site import Site
from hpckit.model.units import human_size, plural
from hpckit.model.workflow import Step, Workflow
from hpckit.placement.choose import route_of
from hpckit.planning.directives import directives
from hpckit.planning.place import Placement
from hpckit.planning.requests import helper_fit
from hpckit.system.durable import atomic_write
from hpckit.views.status import failure
from hpckit.views.watching import Watcher

#: Below these, work will suffer: bytes a second between nodes and to storage, and files created a second.
SLOW_NETWORK = 200e6
SLOW_STORAGE = 50e6
SLOW_CREATES = 100

Findings = Sequence[Mapping[str, Any]]


@dataclass(frozen=True)
class Check:
    """`state` is ok, warning, failed or skipped. `learnt` are keys for the profile."""

    name: str
    state: str
    message: str
    remedy: str = ""
    figures: Mapping[str, Any] = field(default_factory=dict)
    learnt: Mapping[str, Any] = field(default_factory=dict)


def examine(profile: Profile, timeout: float, watcher: Watcher) -> Iterator[Check]:
    """It stops at a failure that the later checks depend on."""
    if default_backend() != "slurm":
        yield Check("slurm", "failed", "sbatch is not on PATH", "Run this on a login node. --local needs no Slurm.")
        return
    stage, run = "slurm", None
    try:
        site = open_backend("slurm", profile).site()
        version = f"{site.version[0]}.{site.version[1]:02}" if site.version else "unknown"
        yield Check(stage, "ok", f"{site.name} answers: Slurm {version}, {plural(len(site.nodes), 'node')}")
        stage = "account"
        # The site's own GPU check would end the job, and here it is one finding among others.
        prepared = _plan(site, replace(profile, gpu_check=None))
        partition = prepared.jobs[0].pack.fit.partition.name
        yield Check(stage, "ok", f"a job is accepted on {partition}, for {profile.account or 'your default account'}")
        stage, run = "job", start(prepared)
        if run.wait(timeout, watcher=watcher) != "succeeded":
            raise failure(run.observe())
    except (HpckitError, TimeoutError) as error:
        yield Check(stage, "failed", getattr(error, "cause", str(error)), _REMEDIES[stage])
        return
    else:
        found = run.values()[0]["value"]
        yield from (_python(found), _paths(found), _submitting(found, site), _gpus(found, profile))
        yield from (*_network(found, site, partition), _storage(found))
    finally:
        _tidy(run)


_REMEDIES = {
    "slurm": "Try `sinfo`; if that works, check `partitions` and `topology_file` in the site profile.",
    "account": "Set account, qos or constraint in the site profile; `sacctmgr show assoc user=$USER` lists yours.",
    "job": "This Python, this directory and run_root must lie on a filesystem that compute nodes share. "
    "If the job only waited, give a longer --timeout.",
}


def save(profile: Profile, learnt: Mapping[str, Any]) -> Path:
    """Into the profile, keeping its comments. If it is not the user's to change, into one of theirs that extends it."""
    own, current = profile_folders()[0] / "site.yaml", profile.file and Path(profile.file)
    if current and current.parent != SHIPPED and os.access(current, os.W_OK):
        file, text = current, current.read_text()
    elif own.exists() and own.stat().st_size:
        raise InputError(f"{current} cannot be changed, and {own} is another profile", "Extend it in a file of yours.")
    else:
        base = current and (current.stem if current.parent == SHIPPED else str(current))
        file, text = own, "version: 1\n" + (f"extends: {json.dumps(base)}\n" if base else "")
    if text.lstrip().startswith("{"):
        text = "".join(f"{key}: {json.dumps(value)}\n" for key, value in _flow_keys(text).items())
    for key, value in learnt.items():
        text = re.sub(rf"^{key}:.*\n?", "", text, flags=re.MULTILINE).rstrip("\n") + f"\n{key}: {json.dumps(value)}\n"
    file.parent.mkdir(parents=True, exist_ok=True)
    with atomic_write(file) as draft:
        draft.write_text(text)
        read_profile(draft)
    return file


def _flow_keys(text: str) -> Mapping[str, Any]:
    from hpckit.model.yamlfile import parse_yaml

    return dict(parse_yaml(text, "profile")[0])


def _plan(site: Site, profile: Profile) -> Plan:
    """The largest of these that Slurm accepts. Three nodes can show a link within a switch and one across."""
    helper = helper_fit(replace(site, profile=replace(profile, submit_from_nodes=True)), Needs())
    trial = (
        [f"--{d.name}{f'={d.value}' * bool(d.value)}" for d in directives(helper, Placement(), site)] if helper else []
    )
    paths = [path for path in (str(Path.home()), os.getcwd(), profile.container) if path and os.path.exists(path)]
    args = {"paths": paths, "trial": trial or ["--nodes=1", "--time=1"], "gpu_check": site.profile.gpu_check}
    errors = []
    healthy = sum(node.open for node in site.nodes.values())
    for gpus, nodes in itertools.product((1, None), dict.fromkeys(min(n, healthy or 1) for n in (3, 2, 1))):
        resources: dict[str, Any] = {"nodes": nodes, "gpus_per_node": gpus, "cpus": 1, "memory": "1G", "time": "5m"}
        for extra in ([{"sbatch": {"nodelist": trio}}] if nodes == 3 and (trio := _trio(site)) else []) + [{}]:
            step = Step(
                call="hpckit.operations.probe:probe",
                args=args,
                launch="ranks",
                resources=resources | extra | {"placement": "any"},
            )
            try:
                return plan(Workflow("doctor", {"probe": step}), label=os.urandom(3).hex(), site=profile)
            except InputError as error:
                errors.append(error)
    raise errors[-1]


def _trio(site: Site) -> str:
    """Two idle GPU nodes on one leaf and a third on another, if there are such."""
    leaves = (domain for domain in site.topology().domains if domain.level == 0)
    nodes = ((site.nodes[name] for name in leaf.nodes if name in site.nodes) for leaf in leaves)
    idle = [[n.name for n in own if n.open and n.hardware.count() and not n.used.cpus] for own in nodes]
    idle = sorted(filter(None, idle), key=len, reverse=True)
    return ",".join(idle[0][:2] + idle[1][:1]) if len(idle) > 1 and len(idle[0]) > 1 else ""


def _tidy(run: Run | None) -> None:
    if run:
        with contextlib.suppress(HpckitError):
            if run.cancel() != "failed":  # a failed one is kept for its logs
                run.remove()


def _python(found: Findings) -> Check:
    if other := [own["node"] for own in found if own["python"] != [os.path.realpath(sys.executable), sys.version]]:
        remedy = "Build your environment on a Python from the shared filesystem, such as a module's."
        return Check("python", "warning", f"{sys.executable} is another Python on {', '.join(other)}", remedy)
    return Check("python", "ok", f"the same on {', '.join(own['node'] for own in found)}")


def _paths(found: Findings) -> Check:
    if unseen := [f"{own['node']} has no {path}" for own in found for path in own["unseen"]]:
        return Check("paths", "failed", "; ".join(unseen), "Work on a shared filesystem, and set run_root to one.")
    return Check("paths", "ok", "the nodes share your home, this directory and the runs")


def _submitting(found: Findings, site: Site) -> Check:
    if said := found[0]["submit"]:
        state = "failed" if site.profile.submit_from_nodes else "ok"
        remedy = "Set submit_from_nodes: false, and let `hpckit wait` or `hpckit tick` submit retries."
        learnt: dict[str, Any] = {"submit_from_nodes": False}
        return Check("submitting", state, f"a node may not submit: {said}", remedy * (state != "ok"), learnt=learnt)
    helper = helper_fit(replace(site, profile=replace(site.profile, submit_from_nodes=True)), Needs())
    learnt = {"submit_from_nodes": True, **({"service_partition": helper.partition.name} if helper else {})}
    return Check("submitting", "ok", "a node may submit jobs, so runs recover by themselves", learnt=learnt)


def _gpus(found: Findings, profile: Profile) -> Check:
    if faults := [f"{own['node']}: {fault}" for own in found for fault in own["gpus"]["faults"]]:
        remedy = "Tell the site, and until then exclude the node with `sbatch: {exclude: NODE}` in the profile."
        return Check("gpus", "failed", "; ".join(faults), remedy)
    granted, answering = (sum(own["gpus"][key] for own in found) for key in ("granted", "answering"))
    if not granted or (profile.simulated_gpus and not answering):
        return Check("gpus", "skipped", "the GPUs are simulated" if granted else "the job got no GPU")
    if answering < granted:
        remedy = "Install hpckit's extra `nvidia`, or put amd-smi on PATH. If it is there, tell the site."
        return Check("gpus", "failed", f"only {answering} of {plural(granted, 'GPU')} answer", remedy)
    return Check("gpus", "ok", f"{plural(granted, 'GPU')} answer, with no memory errors")


def _network(found: Findings, site: Site, partition: str) -> Iterator[Check]:
    routes = route_of(site.topology(partition), [own["node"] for own in found])
    links = {routes.get(a["node"]) == routes.get(b["node"]): (a, b) for a, b in itertools.pairwise(found)}
    remedy = "Set `interface` in the site profile to the fast network that all nodes share, such as ib0."
    for within, name in ((True, "network within a switch"), (False, "network across switches")):
        if within not in links:
            yield Check(name, "skipped", "the job got no such pair of nodes")
            continue
        one, other = links[within]
        way, rate = f"from {one['node']} to {other['node']} over {one['interface']}", one["bandwidth"].get("rate")
        if rate is None:
            yield Check(name, "failed", f"no connection {way}: {one['bandwidth']['error']}", remedy)
        else:
            slow, message = rate < SLOW_NETWORK, f"{human_size(rate)}/s {way}, in one TCP stream"
            yield Check(name, "warning" if slow else "ok", message, remedy * slow, {"bytes_per_second": rate})


def _storage(found: Findings) -> Check:
    figures, remedy = found[0]["storage"], "Set run_root to the site's scratch filesystem, and check your quota."
    if "error" in figures:
        return Check("storage", "failed", figures["error"], remedy)
    slow = min(figures["write"], figures["read"]) < SLOW_STORAGE or figures["creates"] < SLOW_CREATES
    message = f"one process writes {human_size(figures['write'])}/s, reads {human_size(figures['read'])}/s"
    message += f" and creates {figures['creates']:,.0f} files/s"
    return Check("storage", "warning" if slow else "ok", message, remedy * slow, figures)
