"""Plans a workflow, and turns a plan into a run."""

from __future__ import annotations

import os
import time
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Any

from hpckit.api.run import Run, SiteChoice, profile_of
from hpckit.backends.slurm.script import render
from hpckit.engine import revise
from hpckit.engine.prepare import Options, Proposal, prepare
from hpckit.model.loading import refuse_while_loading
from hpckit.model.workflow import Workflow, load
from hpckit.runtime.reentry import refuse_endless_runs
from hpckit.views.graph import mermaid
from hpckit.views.notes import plan_notes
from hpckit.views.preview import describe_plan, plan_json

#: Seconds for which a plan's snapshot of the site still shows which nodes are free.
FRESH = 10


@dataclass(frozen=True)
class Plan(Proposal):
    """What `submit` would do now, as `hpckit.plan` gives it. Print it, or hand it to `hpckit.submit`.

    Attributes:
        gpu_hours: the most that the jobs can use, if each runs to its time limit.
        reasons: by step, how many tasks run for each reason.

    Example:
        plan = hpckit.plan("train.yaml")
        if plan.gpu_hours < 100:
            hpckit.submit(plan)
    """

    @property
    def notes(self) -> list[str]:
        """What the user should know before walking away."""
        return plan_notes(self)

    def scripts(self) -> list[str]:
        """The script of each job that would be submitted now.

        Example:
            print(*plan.scripts(), sep="---")
        """
        hosts = [render(host.request) for host in self.hosts]
        return [*(render(job.request) for job in self.jobs if not job.group), *hosts]

    def graph(self) -> str:
        """The steps as a Mermaid flowchart.

        Example:
            Path("steps.mmd").write_text(plan.graph())
        """
        return mermaid(self.state.plan)

    def to_json(self) -> dict[str, Any]:
        """What `hpckit plan --json` prints.

        Example:
            plan.to_json()["steps"]["train"]["reasons"]
        """
        return plan_json(self)

    def _repr_html_(self) -> str:
        from hpckit.views.pages import plan_page

        return plan_page(self.to_json())

    def __repr__(self) -> str:
        return f"Plan(reasons={self.reasons!r})"

    def __str__(self) -> str:
        return describe_plan(self)


def plan(
    workflow: Workflow | str | os.PathLike[str],
    params: Mapping[str, Any] | None = None,
    *,
    label: str | None = None,
    site: SiteChoice = None,
    local: bool = False,
    retry: bool = False,
    reuse: bool | None = None,
    resume: Collection[str] | str = (),
    due: datetime | None = None,
    absent: list[str] | None = None,
    until: Collection[str] | str = (),
    force: Collection[str] | str = (),
    together: bool = False,
) -> Plan:
    """Check a workflow, and work out the jobs that its run still needs. It writes nothing.

    Args:
        workflow: a `Workflow`, or its file.
        params: values for its params.
        label: names the run; by default its params do.
        site: a site profile, or its name or file.
        local: use this machine, not Slurm.
        retry: run failed tasks again too.
        reuse: take identical results from this user's other runs, as `reuse: true` in the file does. With False no
            step does, and with None the file decides.
        resume: steps that go on from their checkpoints although their recipes changed. `STEP@N` chooses one.
        due: the time that the run stands for; by default the minute in which it was first submitted.
        absent: given a list, inputs that do not exist are no error, and are added to it.
        until: run only these steps and those that they need. The others are skipped until the next `submit`.
        force: steps that run again although they are up to date, and with them what is made from them.
        together: put all steps into one group, so that they share a job and wait in the queue once.

    Example:
        print(hpckit.plan("train.yaml", {"epochs": 20}, label="long", resume="train"))
    """
    workflow = workflow if isinstance(workflow, Workflow) else load(workflow)
    if reuse:
        workflow = replace(workflow, reuse=True)
    elif reuse is not None:
        workflow = replace(workflow, steps={name: replace(step, reuse=False) for name, step in workflow.steps.items()})
    resume, until, force = ((steps,) if isinstance(steps, str) else steps for steps in (resume, until, force))
    options = Options(label, local, retry, resume, due, absent, until, force, together)
    return Plan(**vars(prepare(workflow, params or {}, profile_of(site), options)))


def store(prepared: Plan) -> Run:
    """Make a plan its run's own, and submit nothing yet."""
    refuse_while_loading()
    refuse_endless_runs(prepared.state.run.path, (step.action for step in prepared.state.plan.steps.values()))
    revise.store(prepared)
    return Run(prepared.state.run, prepared.secrets)


def start(prepared: Plan) -> Run:
    """Store a plan, and submit what it needs."""
    run = store(prepared)
    run.advance(prepared.site if time.time() - prepared.state.head.submitted < FRESH else None)
    return run


def hand_over(prepared: Plan) -> Run:
    """As `start`, for a caller that goes on to `wait` for a local run, which is what carries that out."""
    return store(prepared) if prepared.state.plan.backend == "local" else start(prepared)


def submit(
    workflow: Plan | Workflow | str | os.PathLike[str],
    params: Mapping[str, Any] | None = None,
    *,
    label: str | None = None,
    site: SiteChoice = None,
    local: bool = False,
    retry: bool = False,
    reuse: bool | None = None,
    resume: Collection[str] | str = (),
    wait: bool = False,
    until: Collection[str] | str = (),
    force: Collection[str] | str = (),
    together: bool = False,
) -> Run:
    """Submit what a workflow's run is missing, and return. Repeating it is safe.

    Args:
        workflow: a `Workflow` or its file; or a `Plan`, with which only `wait` counts.
        params: values for its params.
        label: names the run; by default its params do.
        site: a site profile, or its name or file.
        local: use this machine, not Slurm.
        wait: follow the run to its end. A local run always does.
        retry, reuse, resume, until, force, together: as for `plan`.

    Example:
        run = hpckit.submit("train.yaml", {"epochs": 20}, label="long")
    """
    refuse_while_loading()
    if not isinstance(workflow, Plan):
        workflow = plan(
            workflow,
            params,
            label=label,
            site=site,
            local=local,
            retry=retry,
            reuse=reuse,
            resume=resume,
            until=until,
            force=force,
            together=together,
        )
    run = hand_over(workflow)
    if wait or run.is_local:
        run.wait()
    return run
