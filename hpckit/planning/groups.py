"""Checks that the steps of each group can share a job, and gives them the terms that they share. It is pure."""

from __future__ import annotations

import graphlib
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from hpckit.model.errors import InputError
from hpckit.model.resources import Needs
from hpckit.model.site import Site
from hpckit.model.where import FALSE_WORDS, TRUE_WORDS, Where
from hpckit.planning.fit import fit
from hpckit.records.plan import RunPlan, StepPlan
from hpckit.records.recipe import digest

#: The group of `--together`.
TOGETHER = "together"
#: A job has one of each. A step that leaves one out takes that of the others.
_SHARED = ("partition", "account", "qos", "gpu_type", "constraint", "licenses")

WhereOf = Callable[[str], Where]


def parse_group(value: object) -> str | None:
    """False, in any of a flag's spellings, and "" take a step out of a default's group."""
    word = str(value).lower()
    if value is None or word in ("", *FALSE_WORDS):
        return None
    if not isinstance(value, str) or word in TRUE_WORDS or not re.fullmatch(r"[A-Za-z][\w-]{0,63}", value, re.ASCII):
        raise ValueError("a name of up to 64 letters, digits, dashes and underscores that starts with a letter")
    return value


def members(plan: RunPlan, group: str) -> list[StepPlan]:
    return [step for step in plan.steps.values() if step.group == group]


def terms_of(needs: Needs, plan: RunPlan) -> str:
    """The digest of all that must be the same for two batches to share a job."""
    shared = [getattr(needs, key) for key in _SHARED]
    return digest([shared, needs.sbatch, needs.gpu_memory, needs.gpu_share, needs.exclusive, plan.python])


def settle_groups(plan: RunPlan, site: Site, together: bool, where: WhereOf) -> RunPlan:
    """The plan with each group's steps next to each other, and on the same terms. This machine has no groups."""
    steps = list(plan.steps.values())
    if plan.backend == "local":
        return replace(plan, steps={step.name: replace(step, group=None) for step in steps})
    if together:
        steps = [replace(step, group=TOGETHER) for step in steps]
    if not any(step.group for step in steps):
        return plan
    settled: list[StepPlan] = []
    for unit in _in_order(steps, where):
        settled += _on_common_terms(unit, site, where) if unit[0].group else unit
    return replace(plan, steps={step.name: step for step in settled})


def _in_order(steps: Sequence[StepPlan], where: WhereOf) -> Iterator[list[StepPlan]]:
    """Each group, and each other step, after all that it waits for."""
    labels = {step.name: f"the group {step.group}" if step.group else step.name for step in steps}
    units: dict[str, list[StepPlan]] = {}
    sorter = graphlib.TopologicalSorter[str]()
    for step in steps:
        label = labels[step.name]
        units.setdefault(label, []).append(step)
        sorter.add(label, *(labels[name] for name in step.upstream if labels[name] != label))
    try:
        order = list(sorter.static_order())
    except graphlib.CycleError as error:
        raise _circle(error.args[1][:0:-1], units, where) from None
    return (units[label] for label in order)


def _circle(labels: list[str], units: Mapping[str, list[StepPlan]], where: WhereOf) -> InputError:
    """Each of `labels` waits for the next, and the last for the first."""
    first = next(place for place, label in enumerate(labels) if units[label][0].group)
    group, *between = labels[first:] + labels[:first]
    awaited = {step.name for step in units[between[0]]}
    step = next(step for step in units[group] if not awaited.isdisjoint(step.upstream))
    cause = f"{group} would wait for {', which waits for '.join([*between, group])}"
    remedy = f"Put {' and '.join(between)} into {group}, or take {step.name} out of it."
    return (where(step.name) / "group").error(cause, remedy)


def _on_common_terms(steps: Sequence[StepPlan], site: Site, where: WhereOf) -> list[StepPlan]:
    """Unless a step names the partition, it is the first that suits them all, of those that suit each best."""
    common = _common_terms(steps, where)
    sized = [
        fit(_with_terms(variant.needs, common), variant.launch, site, where(step.name) / "resources")
        for step in steps
        for variant in step.variants
    ]
    sized.sort(key=lambda own: (own.shape.gpus_per_node, own.shape.nodes, own.shape.memory or 0), reverse=True)
    errors = []
    for partition in dict.fromkeys(own.partitions for own in sized):
        try:
            return [_moved(step, {**common, "partition": partition or None}, site, where) for step in steps]
        except InputError as error:
            errors.append(error)
    cause = f"the steps of the group {steps[0].group} share one job, and for this one {errors[0].cause}"
    raise InputError(cause, "Take this step out of the group, or name a partition that suits all.", errors[0].place)


def _moved(step: StepPlan, terms: Mapping[str, Any], site: Site, where: WhereOf) -> StepPlan:
    variants = tuple(replace(variant, needs=_with_terms(variant.needs, terms)) for variant in step.variants)
    for variant in variants:
        fit(variant.needs, variant.launch, site, where(step.name) / "resources")
    return replace(step, variants=variants)


def _with_terms(needs: Needs, terms: Mapping[str, Any]) -> Needs:
    """A type of GPU implies one GPU, which a step that asked for none must not get."""
    if needs.gpus is None and not (needs.gpus_per_node or needs.gpu_type or needs.gpu_memory):
        needs = replace(needs, gpus=0)
    return replace(needs, **terms)


def _common_terms(steps: Sequence[StepPlan], where: WhereOf) -> dict[str, Any]:
    #: By key or sbatch flag: its value, and the first step that gave it.
    stated: dict[str, tuple[str, str]] = {}
    all_needs = [(step, variant.needs) for step in steps for variant in step.variants]
    for step, needs in all_needs:
        place = where(step.name) / "resources"
        if needs.gpu_share:
            cause = f"the group {step.group} hands out whole GPUs"
            raise (place / "gpu_share").error(cause, "Remove gpu_share, or run this step outside the group.")
        own = {key: getattr(needs, key) for key in _SHARED if getattr(needs, key)}
        own |= {f"--{flag}": value for flag, value in needs.sbatch}
        for key, value in own.items():
            first, other = stated.setdefault(key, (value, step.name))
            if first != value:
                cause = f"the group {step.group} shares one job, but {key} is {value} here and {first} in {other}"
                at = place / (key if key in _SHARED else "sbatch")
                raise at.error(cause, "Give its tasks the same, or put the steps into different groups.")
    return {
        **{key: value for key, (value, _) in stated.items() if key in _SHARED},
        "sbatch": tuple((key[2:], value) for key, (value, _) in stated.items() if key not in _SHARED),
        "gpu_memory": max(needs.gpu_memory or 0 for _, needs in all_needs) or None,
        "exclusive": any(needs.exclusive for _, needs in all_needs),
    }
