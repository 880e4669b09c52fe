"""Whether a batch's job must advance the run, or have a helper behind it, for the run to end with nobody logged in."""

from __future__ import annotations

from collections.abc import Sequence

from hpckit.engine.task import TaskState
from hpckit.model.site import Site
from hpckit.planning.packing import Pack
from hpckit.records.layout import BUCKET
from hpckit.records.plan import RunPlan, StepPlan


def decides(plan: RunPlan, step: StepPlan) -> bool:
    """Whether there is work that cannot be submitted before the step's tasks have ended."""
    for other in plan.steps.values():
        if step.name in other.deciders or (other.tolerate and step.name in other.parents):
            return True
    return step.repeat is not None


def needs_followup(plan: RunPlan, step: StepPlan, pack: Pack, tasks: Sequence[TaskState], site: Site) -> bool:
    """Whether the run needs a look even if this batch succeeds: to submit more, place a child, publish or tidy up."""
    temporary = {f"{other.name}.{output}" for other in plan.steps.values() for output in other.temporary}
    if decides(plan, step) or step.publish or step.temporary or not temporary.isdisjoint(step.reads):
        return True
    if plan.needs_standby:
        return False
    children = (child for child in plan.steps.values() if step.name in child.parents and not child.group)
    spread = any(v.launch != "single" and v.needs.placement != "any" for child in children for v in child.variants)
    networked = any(topology.kind != "flat" for topology in site.topologies.values())
    leaves_idle_jobs = pack.share is None and pack.jobs > 1
    replaces = any(attempt.workspace for task in tasks for attempt in task.history)
    is_limited = bool(pack.fit.caps)
    return (spread and networked) or is_limited or leaves_idle_jobs or replaces or len(pack.indices) > BUCKET


def leaves_work(plan: RunPlan, step: StepPlan) -> bool:
    """Whether a helper would have work to do after the death of any job of the step."""
    if step.group:
        return False  # its group's job outlives it, and has a helper of its own
    if not _helpers_submit(plan):
        return plan.needs_standby and bool(step.publish)
    if decides(plan, step) or step.publish or step.checkpoint or step.restarts:
        return True
    if any(variant.retries for variant in step.variants):
        return True
    return any(plan.steps[name].tolerate for name in plan.descendants(step.name))


def needs_guard(plan: RunPlan, step: StepPlan, pack: Pack) -> bool:
    """Whether the death of its job would leave work to do."""
    if step.group:
        return False
    may_be_preempted = pack.fit.partition.preemptible and step.slices > 1
    return leaves_work(plan, step) or (_helpers_submit(plan) and (may_be_preempted or pack.share != 1))


def _helpers_submit(plan: RunPlan) -> bool:
    return plan.backend != "local" and plan.profile.submit_from_nodes
