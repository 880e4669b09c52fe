"""Checks that a `launch: dask` step's workers have the packages that they need, before its job waits in the queue."""

from __future__ import annotations

from hpckit.model.dask_options import require_dask_cuda, require_ucx
from hpckit.model.where import Where
from hpckit.records.plan import RunPlan, StepPlan


def check_dask_packages(step: StepPlan, plan: RunPlan, where: Where) -> None:
    """A step whose software may differ from this Python's is checked on its nodes, as its workers start."""
    site_has_modules = bool(plan.profile.modules) and plan.backend != "local"
    if step.has_own_interpreter or step.modules or site_has_modules or "PYTHONPATH" in step.env:
        return
    place = f"cluster {plan.label}" if step.is_standing else str(where / "launch")
    for variant in step.variants:
        if variant.launch == "dask":
            needs = variant.needs
            require_ucx(plan.profile, place)
            require_dask_cuda(plan.profile, bool(needs.gpus or needs.gpus_per_node or needs.gpu_share), place)
