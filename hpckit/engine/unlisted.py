"""Spares a plan from listing a large sweep that has never run. All its tasks are new, so their number says it all."""

from __future__ import annotations

from collections.abc import Collection

from hpckit.engine.reuse import Finder
from hpckit.engine.state import RunState
from hpckit.records.plan import RunPlan, StepPlan
from hpckit.records.tasks import MAX_FOLDERS


def can_stay_unlisted(state: RunState, name: str, unlisted: Collection[str], finder: Finder) -> bool:
    """`state` has the steps before it, and `unlisted` are those among them that were not listed."""
    plan, step = state.plan, state.plan.steps[name]
    follows_one = any(parent in unlisted for parent in step.parents)
    if name in state.records.folded and not follows_one:
        return False
    if not (follows_one or len(step.tasks) > MAX_FOLDERS) or not _is_plain(plan, step) or name in state.head.held:
        return False
    if not all(parent in unlisted or _will_supply(state, parent) for parent in step.parents):
        return False
    if any(state.records.ledger(other).entries for other in plan.descendants(name)):
        return False
    return follows_one or not finder.may_have_hits(step)


def _is_plain(plan: RunPlan, step: StepPlan) -> bool:
    """Whether all its tasks would be submitted at once, and alike."""
    if step.late or step.when is not True or step.tolerate or step.repeat or len(step.variants) > 1:
        return False
    joins = (plan.join(step, edge) for edge in step.edges)
    return len(step.tasks) > 0 and all(join.fan_out or not (join.is_single and join.shared) for join in joins)


def _will_supply(state: RunState, parent: str) -> bool:
    tasks = state.tasks[parent]
    is_whole = all(task.due or task.live or (task.result and not task.result.freed) for task in tasks)
    return is_whole and parent not in state.unexpanded and not any(task.is_open for task in tasks)
