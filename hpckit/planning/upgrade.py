"""Lets the unchanged tasks of a run that was begun in format 1 keep their results."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache

from hpckit.code import Code
from hpckit.planning.recipes import locations
from hpckit.planning.scope import Scope
from hpckit.planning.written import Written
from hpckit.records import format1
from hpckit.records.layout import RunDir
from hpckit.records.plan import RunPlan


def keep_fingerprints(
    plan: RunPlan, written: Mapping[str, Written], codes: Sequence[Code], run: RunDir, known: Mapping[str, str]
) -> RunPlan:
    """The plan, in which each task that is as format 1 last planned it has its old fingerprint for a recipe.

    A fingerprint missed some changes that a recipe sees. So it stands for the first recipe that matches it and for no
    other; `known` has those that earlier plans have settled, by step, key and recipe.
    """
    last = format1.read_last_plan(run)
    if last is None:
        return plan
    fingerprints, steps, stamp = dict(known), {}, cache(format1.stamp)
    settled = {name.rpartition(" ")[0] for name in known}
    for (name, step), code in zip(plan.steps.items(), codes, strict=True):
        own, old_tasks = written[name], {}
        as_written = replace(step, action=own.step.run or step.action)
        if format1.unchanged_step(last, plan, as_written, own.used) and format1.unchanged_code(
            run, last, name, code.files, code.listed, code.versions
        ):
            old_tasks = {task.key: (index, task) for index, task in enumerate(last.plan.steps[name].tasks)}
        recipes = []
        for index, task in enumerate(step.tasks):
            if task.key in old_tasks and f"{name} {task.key}" not in settled:
                old_index, old = old_tasks[task.key]
                stamps = [stamp(location) for _, location in locations(Scope(run, plan, step, index), own.where)]
                same_launch = last.plan.steps[name].variants[old.variant].launch == step.variants[task.variant].launch
                # Format 1 counted the index only where a placeholder named it, and not where a variable did.
                used_index = index if "task.index" in own.named else None
                same_index = index == old_index or "task.index" not in own.used
                if same_launch and same_index and format1.unchanged_task(last, name, old_index, stamps, used_index):
                    fingerprints[f"{name} {task.key} {task.recipe}"] = old.recipe
            recipes.append(fingerprints.get(f"{name} {task.key} {task.recipe}", task.recipe))
        steps[name] = replace(step, tasks=replace(step.tasks, recipes=tuple(recipes)), folds=False)
    return replace(plan, steps=steps, fingerprints=fingerprints)
