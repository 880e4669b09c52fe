"""Works out the tasks of a late step, once the results that its sweep reads are there."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import replace

from hpckit.model.errors import suggest
from hpckit.model.template import names_in
from hpckit.model.where import Where
from hpckit.planning import checks, recipes, shape
from hpckit.planning.scope import Results, Scope
from hpckit.planning.sweep import SweepReader
from hpckit.planning.written import head_of
from hpckit.records.layout import RunDir
from hpckit.records.plan import RunPlan, StepPlan
from hpckit.records.tasks import MAX_TASKS, Axis, TaskSet

#: Given the step with its inherited tasks and one's index, the results that its sweep reads. None leaves it out.
Sources = Callable[[StepPlan, int], Results | None]


def expand(
    run: RunDir,
    plan: RunPlan,
    step: StepPlan,
    sources: Sources,
    stamp: Callable[[str], str],
    known: Collection[str],
    where: Where,
) -> TaskSet:
    """Raises InputError. `known` are the keys that the step's tasks have had, and `where` is the step."""
    late = step.late
    assert late is not None
    tasks = TaskSet(_axes(run, plan, step, sources, where))
    if len(tasks) > late.bound:
        cause = f"the sweep gives {len(tasks):,} tasks, and the step may have {late.bound:,}"
        raise (where / "max_tasks").error(cause, "Raise max_tasks, and submit again.")
    for name in late.expected if len(tasks) else ():
        if name not in tasks.names:
            raise (where / "sweep").error(
                f"the step uses {{{{ {name} }}}}, which its sweep lacks", suggest(name, tasks.names)
            )
    if not len(tasks):
        return tasks
    sample = checks.Sample(run, plan, replace(step, tasks=tasks), where)
    checks.check_values(sample)
    list(checks.publish_targets(sample))
    return recipes.with_recipes(sample, late.used, stamp).with_filing(known)


def _axes(run: RunDir, plan: RunPlan, step: StepPlan, sources: Sources, where: Where) -> tuple[Axis, ...]:
    late = step.late
    assert late is not None
    base = TaskSet(shape.inherited_axes(plan.steps[late.each].tasks, late.by, where / "by") if late.each else ())
    if late.sweep is None or not len(base):
        return base.axes
    inheriting, at = replace(step, tasks=base), where / "sweep"
    reader = SweepReader(step.name, Scope(run, plan, step, 0).home, late.expected)

    def own(index: int) -> list[Axis] | None:
        results = sources(inheriting, index)
        if results is None:
            return None
        return shape.own_axes(late.sweep, late.axes, Scope(run, plan, inheriting, index, results=results), reader, at)

    uses_the_row = any(head_of(name) in base.names for name, _ in names_in(late.sweep, at))
    if uses_the_row or any(plan.join(inheriting, edge).shared for edge in late.sources):
        return shape.row_by_row(base, own, MAX_TASKS, at)
    return shape.product(base.axes, own(0) or [Axis(())], MAX_TASKS, at)
