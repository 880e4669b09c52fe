"""A standing Dask cluster as a run of one step, so that it is placed, watched and cancelled like any other.

Nothing here imports Dask.
"""

from __future__ import annotations

import contextlib
import logging
import os
import re
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from hpckit.api.run import Run, SiteChoice, profile_of
from hpckit.api.submit import Plan, plan, start
from hpckit.backends import default_backend, open_backend
from hpckit.engine.decide import needs_advance
from hpckit.engine.state import RunState
from hpckit.engine.task import TaskState
from hpckit.interactive.links import Links, links_to
from hpckit.model.dask_options import UCX_WARNING, with_protocol
from hpckit.model.errors import HpckitError, InputError, suggest
from hpckit.model.profile import Profile, state_folder
from hpckit.model.resources import parse_needs
from hpckit.model.secrets import conceal
from hpckit.model.units import parse_time
from hpckit.model.where import Where
from hpckit.model.workflow import Step, Workflow
from hpckit.records import files, ledger
from hpckit.records.contact import CONTACT, Contact
from hpckit.records.finding import list_runs
from hpckit.records.layout import Mark
from hpckit.records.plan import STANDING
from hpckit.system.imports import own_import_path
from hpckit.views.status import explain, log_ending

STEP = "dask"
#: Seconds for which an ended cluster's log is kept.
KEEP = 7 * 86400
_SIZES = ("gpus", "gpus_per_node", "nodes", "processes", "gpu_share")


@dataclass
class Standing:
    run: Run
    #: False if it was found running.
    is_new: bool = False

    @property
    def name(self) -> str:
        return self.run.name.removeprefix("cluster.")

    @classmethod
    def start(
        cls,
        name: str,
        resources: Mapping[str, Any],
        software: Mapping[str, Any],
        idle: int | str = "30m",
        site: SiteChoice = None,
        local: bool = False,
        protocol: str | None = None,
    ) -> Standing:
        """Submit it, unless one of this name and size is under way."""
        if not re.fullmatch(r"\w[\w.-]{0,63}", name):
            raise Where("name").expected("up to 64 letters, digits, dots, dashes and underscores", name)
        profile = with_protocol(profile_of(site), protocol)
        root, seconds = cluster_root(profile), Where("idle").parse(parse_time, idle)
        args = {"idle": seconds, "path": [folder.replace("{{", "{{ '{{' }}") for folder in own_import_path()]}
        step = Step(call=STANDING, args=args, launch="dask", resources=_shared_out(resources), **software)
        for old in map(Run, list_runs(root)):
            if old.name == f"cluster.{name}" and not (state := old.observe()).finished:
                return cls._found(old, state, step, profile.dask_protocol)
            if old.name == f"cluster.{name}" or old.submitted < time.time() - KEEP:
                with contextlib.suppress(HpckitError):
                    old.remove()
        prepared = _plan(step, name, replace(profile, run_root=str(root)), local)
        if profile.dask_protocol == "ucx":
            logging.getLogger("hpckit").warning("%s.", UCX_WARNING)
        try:
            return cls(start(prepared), is_new=True)
        except BaseException:
            if prepared.state.run.exists:
                Run(prepared.state.run).cancel()
            raise

    @classmethod
    def find(cls, name: str, site: SiteChoice = None) -> Standing:
        found = {cluster.name: cluster for cluster in cls.every(site)}
        if name not in found:
            raise InputError(f"there is no cluster '{name}'", suggest(name, found))
        return found[name]

    @classmethod
    def every(cls, site: SiteChoice = None) -> list[Standing]:
        return [cls(Run(run)) for run in list_runs(cluster_root(profile_of(site)))]

    @classmethod
    def _found(cls, run: Run, state: RunState, step: Step, protocol: str) -> Standing:
        assert isinstance(step.resources, Mapping)
        asked, held = parse_needs(step.resources, Where()), state.plan.steps[STEP].variants[0].needs
        running, software = state.plan.steps[STEP], Workflow("cluster", {STEP: step}).steps[STEP]
        same_software = all(
            conceal(value, {}) == getattr(running, key)
            for key in ("env", "modules", "python", "container", "conda")
            if (value := getattr(software, key))
        )
        same_software = same_software and protocol == state.plan.profile.dask_protocol
        if not same_software or any(getattr(asked, key) != getattr(held, key) for key in step.resources):
            name = cls(run).name
            remedy = f"Use it with Cluster.attach('{name}'), or end it with `hpckit cluster stop {name}`."
            raise InputError(f"the cluster '{name}' is under way with other resources, software or protocol", remedy)
        return cls(run)

    def await_scheduler(self, tell: Callable[[str], None], timeout: float | None = None) -> tuple[Contact, Path, int]:
        """Gives how to reach it, the folder of its keys, and how many workers it is to have."""
        began = time.monotonic()
        while True:
            state = self.check()
            look_again = time.monotonic() + min(max((time.monotonic() - began) / 50, 0.3), 5)
            tell(self.why(state))
            while time.monotonic() < look_again:
                if (live := _task(state).live) and (contact := _contact(state)):
                    return contact, live.entry.dir.mark(0, Mark.PRIVATE), live.entry.batch.shape.processes
                time.sleep(0.03)
            if timeout is not None and time.monotonic() - began > timeout:
                raise TimeoutError(f"the cluster '{self.name}' has not started in {timeout:g} s: {self.why(state)}")

    def check(self) -> RunState:
        """Raises if it has ended."""
        state = self.run.observe(shared=True)
        if not state.queue.unreachable and not state.finished and needs_advance(state, time.time()):
            state = self.run.advance()
        if state.finished:
            cause = f"the cluster '{self.name}' has ended: {self.why(state)}"
            failed = state.state == "failed"
            raise HpckitError(cause + log_ending(_task(state)) * failed, "Mend that, and start it again." * failed)
        return state

    def why(self, state: RunState) -> str:
        task = _task(state)
        if task.state == "running":
            return "" if _contact(state) else "its job has started"
        if end := task.success:
            return str(end.value)
        return "it was stopped" if state.records.cancelled else explain(state, state.plan.steps[STEP], task)

    def links(self, state: RunState) -> Links | None:
        contact = _contact(state)
        return links_to(contact) if contact else None

    def describe(self) -> dict[str, Any]:
        """What `hpckit cluster list --json` prints."""
        state = self.run.observe(shared=True)
        task, contact, links = _task(state), _contact(state), self.links(state)
        entry = task.latest.entry if task.latest else None
        began = ledger.read_start(state.run, task.latest) if task.latest else None
        return {
            "name": self.name,
            "state": "ended" if task.state in ("succeeded", "cancelled") else task.state.value,
            "message": self.why(state),
            "job": entry and entry.job,
            "nodes": list(began.nodes) if began else [],
            "gpus": entry and entry.batch.shape.gpus_per_node * entry.batch.shape.nodes,
            "workers": entry and entry.batch.shape.processes,
            "scheduler": contact and contact.scheduler,
            "protocol": state.plan.profile.dask_protocol,
            "dashboard": links and links.url,
            "tunnel": links and links.tunnel,
            "dir": str(self.run.dir),
        }


def cluster_root(profile: Profile) -> Path:
    """One place for each user, so that a name means the same from any directory."""
    return Path(profile.run_root, ".clusters") if profile.run_root else state_folder() / "clusters"


def _task(state: RunState) -> TaskState:
    if not state.records.has_plan:
        raise state.records.damage[-1]
    return state.tasks[STEP][0]


def _contact(state: RunState) -> Contact | None:
    live = _task(state).live
    return files.read(live.entry.dir.mark(0, Mark.PRIVATE) / CONTACT, Contact) if live else None


def _shared_out(resources: Mapping[str, Any]) -> dict[str, Any]:
    """With `gpus`, a `gpu_share` is each worker's part of one. Alone, it is the part of a GPU that the job holds."""
    given = {key: value for key, value in resources.items() if value is not None}
    needs = parse_needs(given, Where())
    if needs.gpus and needs.gpu_share:
        del given["gpu_share"]
        given.setdefault("processes", needs.gpus * int(1 / needs.gpu_share + 1e-9))
    return given


def _plan(step: Step, name: str, profile: Profile, local: bool) -> Plan:
    def planned(profile: Profile, local: bool, **defaults: int) -> Plan:
        assert isinstance(step.resources, Mapping)
        sized = {**(defaults if step.resources.keys().isdisjoint(_SIZES) else {}), **step.resources}
        workflow = Workflow("cluster", {STEP: replace(step, resources=sized)})
        return plan(workflow, label=name, site=profile, local=local)

    if not local and (job := os.environ.get("SLURM_JOB_ID")) and default_backend() == "slurm":
        within = replace(profile, allocation=job)
        nodes = open_backend("local", within).site().nodes.values()
        # A notebook in a small job may well want a large cluster, which then gets a job of its own.
        with contextlib.suppress(InputError):
            gpus = sum(node.hardware.count() for node in nodes)
            return planned(within, True, **({"gpus": gpus} if gpus else {"processes": len(nodes)}))
    return planned(profile, local, gpus=1)
