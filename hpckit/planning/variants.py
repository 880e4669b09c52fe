"""The resources of a step's tasks, which may depend on their swept values."""

from __future__ import annotations

from dataclasses import replace

from hpckit.model.ranks import RANKED
from hpckit.model.resources import Needs, Resources, parse_needs
from hpckit.model.template import fill, names_in
from hpckit.model.where import parse_whole
from hpckit.model.workflow import LAUNCHES
from hpckit.planning import transfers
from hpckit.planning.checks import Sample
from hpckit.planning.written import Written, head_of
from hpckit.records.plan import Variant
from hpckit.records.tasks import Varying


def plan_variants(written: Written, sample: Sample) -> tuple[tuple[Variant, ...], Varying]:
    """The different variants, and which one each task is."""
    step, where, tasks = written.step, written.where, sample.step.tasks
    assert isinstance(step.resources, Resources)
    template = {"resources": step.resources.given(), "launch": step.launch, "retries": step.retries}
    for name, at in names_in(template, where) if sample.step.late else ():
        if head_of(name) in tasks.names or name == "task.index":
            cause = f"{{{{ {name} }}}} cannot size a step whose tasks are not known at the plan"
            raise at.error(cause, "Use a param, or the largest value.")
    if not sample.is_known(template):
        return (Variant(Needs()),), Varying()  # its sweep is empty
    names = sample.names(template)
    far_end = [sample.step.action, sample.step.args] if transfers.is_transfer(sample.step) else None
    axes = () if sample.step.late else tasks.axes_of(names | sample.names(far_end))
    numbers: dict[Variant, int] = {}
    known: dict[str, int] = {}
    chosen = []
    for scope in map(sample.scope, tasks.along(axes)):
        partition = transfers.partition_for(scope)
        with (where / "resources").blame():
            values = repr([partition, *map(scope, names)])
        if values not in known:
            filled = fill(template, scope)
            needs = parse_needs(filled["resources"], where / "resources")
            variant = Variant(
                replace(needs, partition=needs.partition or partition),
                (where / "launch").choice(filled["launch"], LAUNCHES),
                (where / "retries").parse(parse_whole, filled["retries"]),
            )
            if transfers.is_transfer(scope.step) and variant.launch in RANKED:
                remedy = "Remove launch. To spread a stage over nodes, give launch: dask."
                raise (where / "launch").error("a step that moves data cannot run as ranks", remedy)
            known[values] = numbers.setdefault(variant, len(numbers))
        chosen.append(known[values])
    return tuple(numbers), Varying(axes, tuple(chosen))
