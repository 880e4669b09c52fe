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
from hpckit.backends.base import RefusedError
from hpckit.backends.slurm.client import SlurmBackend
from hpckit.backends.slurm.discovery import HiddenSiteError
from hpckit.engine.boosts import try_request
from hpckit.model.errors import HpckitError, InputError
from hpckit.model.profile import SHIPPED, Profile, profile_folders, read_profile
from hpckit.model.resources import Needs
from hpckit.model.site import Site
from hpckit.model.units import human_size, plural, slurm_size
from hpckit.model.workflow import Step, Workflow
from hpckit.operations.gpus import judge_extra, judge_health
from hpckit.operations.learning import (
    LARGEST_NODE,
    TRIAL_TIME,
    Trials,
    learn_dialect,
    learn_hidden_nodes,
    learn_node_size,
    may_update_jobs,
)
from hpckit.placement.choose import route_of
from hpckit.planning.requests import helper_fit
from hpckit.planning.sizing import Fit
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


@dataclass
class Examination:
    """`profile` grows by what is learnt, so that each check tries what hpckit would submit once that is saved."""

    profile: Profile
    #: The latest snapshot; None if Slurm gave none.
    site: Site | None = None

    def checks(self, timeout: float, watcher: Watcher) -> Iterator[Check]:
        """It stops at a failure that the later checks depend on."""
        if default_backend() != "slurm":
            yield Check("slurm", "failed", "sbatch is not on PATH", "Run this on a login node. --local needs no Slurm.")
            return
        stage, run = "slurm", None
        try:
            try:
                trials, size_check = self._look(), _node_size
            except HiddenSiteError:
                self.profile = replace(self.profile, **LARGEST_NODE)
                trials, size_check = self._look(), _hidden_node_size
            yield _slurm(trials.site)
            stage = "account"
            for make_check in (_account, size_check, _sharing, _updating):
                check = make_check(trials)
                yield check
                if check.learnt:
                    self.profile = replace(self.profile, **check.learnt)
                    trials = self._look()
            helper, why_none = _helper(trials)
            stage = "job"
            prepared = _plan(trials, helper)
            run = start(prepared)
            if run.wait(timeout, watcher=watcher) != "succeeded":
                raise failure(run.observe())
        except (HpckitError, TimeoutError) as error:
            yield Check(stage, "failed", getattr(error, "cause", str(error)), _REMEDIES[stage])
        else:
            found, partition = run.values()[0]["value"], prepared.jobs[0].pack.fit.partition.name
            yield from (_python(found), _paths(found), _submitting(found, self.profile, helper, why_none))
            yield from (*_gpus(found, trials.site), *_network(found, trials.site, partition), _storage(found))
        finally:
            _tidy(run)

    def _look(self) -> Trials:
        backend = open_backend("slurm", self.profile)
        assert isinstance(backend, SlurmBackend)
        self.site = backend.site()
        return Trials(self.site, backend)


_SAVE = "`hpckit doctor --save` puts that into your profile."
_REMEDIES = {
    "slurm": "Try `sinfo`; if that works, check `partitions` and `topology_file` in the site profile.",
    "account": "Set account, qos or constraint in the site profile; `sacctmgr show assoc user=$USER` lists yours.",
    "job": "This Python, this directory and run_root must lie on a filesystem that compute nodes share. "
    "If the job only waited, give a longer --timeout.",
}


def mended(check: Check) -> Check:
    """As it is once what it has learnt is saved."""
    is_mended = check.learnt and (check.state == "failed" or check.remedy == _SAVE)
    return replace(check, state="ok", remedy="") if is_mended else check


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
        text = re.sub(rf"^{key}:.*\n?", "", text, flags=re.MULTILINE).rstrip("\n")
        text += f"\n{key}: {_as_written(key, value)}\n"
    file.parent.mkdir(parents=True, exist_ok=True)
    with atomic_write(file) as draft:
        draft.write_text(text)
        read_profile(draft)
    return file


def _flow_keys(text: str) -> Mapping[str, Any]:
    from hpckit.model.yamlfile import parse_yaml

    return dict(parse_yaml(text, "profile")[0])


def _slurm(site: Site) -> Check:
    version = f"{site.version[0]}.{site.version[1]:02}" if site.version else "unknown"
    hidden = {"nodes": site.hides_nodes, "partitions": site.hides_partitions, "limits": not site.accounting.is_complete}
    hides = " and ".join(what for what, is_hidden in hidden.items() if is_hidden)
    message = f"{site.name} answers: Slurm {version}"
    if not site.hides_partitions:
        message += f", {plural(len(site.nodes), 'node')}"
    return Check("slurm", "ok", f"{message}; it hides its {hides}" if hides else message)


def _account(trials: Trials) -> Check:
    learnt = learn_dialect(trials)
    changed = trials.under(learnt)
    sized = changed.size(changed.smallest)
    terms = changed.terms(sized)
    partition = ",".join(terms.partitions) if terms else sized.partition.name
    account = changed.site.profile.account or "your default account"
    message = f"a job is accepted on {partition}, for {account}"
    if sized.partition.name not in (partition, ""):
        message += f"; the site moves it there from {sized.partition.name}"
    others = {own.account for own in trials.site.accounting.associations} - {account}
    if "account" in learnt and others:
        message += f"; your other accounts are {', '.join(sorted(others))}"
    if learnt:
        return Check("account", "failed", f"with {_spelt(learnt)}, {message}", _SAVE, learnt=learnt)
    return Check("account", "ok", message)


def _node_size(trials: Trials) -> Check:
    learnt = learn_node_size(trials)
    if "cores_per_node" in learnt or "memory_per_node" in learnt:
        message = f"a job may have less of a node than Slurm lists: {_spelt(learnt)}"
        return Check("node size", "failed", message, _SAVE, learnt=learnt)
    return Check("node size", "ok", "a job may have the CPUs and memory that go with its GPUs", learnt=learnt)


def _hidden_node_size(trials: Trials) -> Check:
    learnt = learn_hidden_nodes(trials)
    return Check("node size", "failed", f"by trials, a job may have {_spelt(learnt)}", _SAVE, learnt=learnt)


def _sharing(trials: Trials) -> Check:
    sized = trials.size(trials.smallest)
    message = "a job gets whole nodes, and is counted so; a sweep's tasks share them"
    if sized.partition.whole_nodes:
        return Check("sharing", "ok", message)
    if trials.gets_whole_nodes(sized):
        message = "a job gets whole nodes, though its partition does not say so"
        return Check("sharing", "failed", message, _SAVE, learnt={"whole_nodes": True})
    return Check("sharing", "ok", "a job holds only what it asks for")


def _updating(trials: Trials) -> Check:
    allowed = may_update_jobs(trials)
    if allowed is None:
        return Check("updating", "skipped", "the queue has no room for a trial job")
    learnt = {} if allowed == trials.site.profile.update_jobs else {"update_jobs": allowed}
    if allowed:
        return Check("updating", "ok", "a waiting job may be changed, so its pool can be renewed", learnt=learnt)
    message = "a waiting job may not be changed, so only one that starts at once gets a pool"
    return Check("updating", "warning" if learnt else "ok", message, _SAVE if learnt else "", learnt=learnt)


def _spelt(learnt: Mapping[str, Any]) -> str:
    return ", ".join(f"{key}: {_as_written(key, value)}" for key, value in learnt.items())


def _as_written(key: str, value: object) -> str:
    return slurm_size(value) if key == "memory_per_node" and isinstance(value, int) else json.dumps(value)


def _helper(trials: Trials) -> tuple[Fit | None, str]:
    """One that the site takes from here, or why there is none."""
    site = trials.under({"submit_from_nodes": True}).site
    helper = helper_fit(site, Needs())
    if helper is None:
        return None, "no partition takes a small job without billing a whole node"
    try:
        try_request(trials.request(helper), helper, site, trials.backend.estimate)
    except RefusedError as error:
        return None, error.cause
    return helper, ""


def _plan(trials: Trials, helper: Fit | None) -> Plan:
    """The largest of these that Slurm accepts. Three nodes can show a link within a switch and one across."""
    site = trials.site
    tried = trials.request(helper or trials.size(trials.smallest))
    flags = [f"--{own.name}={own.value}" if own.value else f"--{own.name}" for own in tried.directives]
    paths = [path for path in (str(Path.home()), os.getcwd(), site.profile.container) if path and os.path.exists(path)]
    profile = site.profile
    check = profile.gpu_check and profile.gpu_check.replace("{{", "{{ '{{' }}")
    of_gpus = {"check": check, "modules": list(profile.modules), "is_simulated": profile.simulated_gpus}
    args = {"paths": paths, "trial": flags, "gpus": of_gpus}
    # The site's own GPU check would end the job, and here it is one finding among others. As in any job, it runs
    # outside the profile's container.
    profile = replace(profile, gpu_check=None, container=None)
    errors = []
    healthy = sum(node.open for node in site.nodes.values())
    node_counts = dict.fromkeys(min(n, healthy or 1) for n in (3, 2, 1))
    for gpus, nodes in itertools.product(_gpu_counts(trials), node_counts):
        resources: dict[str, Any] = {"nodes": nodes, "gpus_per_node": gpus, "time": f"{TRIAL_TIME}s"}
        if gpus:
            resources["processes"] = nodes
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


def _gpu_counts(trials: Trials) -> list[int | None]:
    """The GPUs for each node to ask for, in turn: all that the usual partition's nodes have, then one, then none."""
    usual = trials.size(trials.smallest)
    whole = sorted({kind.count() for kind in usual.hardware if kind.count() > 1}, reverse=True)
    return [*whole, 1, None]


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


def _submitting(found: Findings, profile: Profile, helper: Fit | None, why_none: str) -> Check:
    if said := found[0]["submit"]:
        state = "failed" if profile.submit_from_nodes else "ok"
        remedy = "Set submit_from_nodes: false, and let `hpckit wait` or `hpckit tick` submit retries."
        learnt: dict[str, Any] = {"submit_from_nodes": False}
        return Check("submitting", state, f"a node may not submit: {said}", remedy * (state != "ok"), learnt=learnt)
    learnt = {"submit_from_nodes": True}
    if helper is None:
        message = f"a node may submit jobs, but there can be no helper job: {why_none}"
        remedy = "Set service_partition or service_qos, or let `hpckit wait` or `hpckit tick` retry a killed job."
        return Check("submitting", "warning", message, remedy, learnt=learnt)
    if helper.partition.name:
        learnt["service_partition"] = helper.partition.name
    return Check("submitting", "ok", "a node may submit jobs, so runs recover by themselves", learnt=learnt)


def _gpus(found: Findings, site: Site) -> Iterator[Check]:
    nodes = {own["node"]: own["gpus"] for own in found}
    installed = {name: site.nodes[name].hardware.count() for name in nodes if name in site.nodes}
    health = judge_health(nodes, installed)
    yield Check("gpus", health.state, health.message, health.remedy)
    extra = judge_extra(nodes)
    if extra:
        yield Check("cuda", extra.state, extra.message, extra.remedy)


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
