"""Which steps may keep their Python between tasks, and which can be recorded as runs of indices."""

from __future__ import annotations

from hpckit.planning.packing import is_pulled
from hpckit.planning.written import Written, head_of
from hpckit.records.joins import Reach
from hpckit.records.plan import RunPlan, StepPlan
from hpckit.records.tasks import FOLD_ABOVE


def check_warm(step: StepPlan, written: Written) -> None:
    if not step.warm:
        return
    where = written.where / "warm"
    if step.kind != "call":
        raise where.error("only a function can keep its process", "Remove warm, or make the step a `call`.")
    obstacles = {
        "checkpoint": step.checkpoint,
        "scratch": step.scratch,
        "stall": step.stall,
        "restarts": step.restarts,
        "services": step.services,
        "launch": any(variant.launch != "single" for variant in step.variants),
        "exclusive": any(variant.needs.exclusive for variant in step.variants),
        "pack: false": step.pack == 1,
    }
    for key in (key for key, is_there in obstacles.items() if is_there):
        raise where.error(f"a step with {key} gives each task a process of its own", "Remove one of the two.")
    for name, at in written.placeholders(("env", "modules", "container", "python", "conda")):
        if head_of(name) in (*step.tasks.names, "steps", "task", "inputs", "outputs") and name != "task.code":
            raise at.error(f"{{{{ {name} }}}} may differ between tasks, which share one process", "Pass it under args.")


def folds(step: StepPlan, plan: RunPlan) -> bool:
    """Whether its tasks are many, make no files, and are all submitted at once and alike. `plan` has its parents."""
    if step.is_fed:
        return True
    if len(step.tasks) <= FOLD_ABOVE or step.outputs or step.max_failures or len(step.variants) > 1:
        return False
    if not is_pulled(step, step.variants[0].needs, step.variants[0].launch, plan.backend):
        return False
    family = [step, *(plan.steps[name] for name in plan.ancestors(*step.upstream))]
    if any(own.late or own.when is not True or own.tolerate or own.repeat for own in family):
        return False
    return all(edge.reach is Reach.ALL for edge in step.edges) and step.tasks.plain_keys
