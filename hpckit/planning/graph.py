"""The order of a workflow's steps, and the check of every placeholder's name."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from graphlib import CycleError, TopologicalSorter
from typing import Any

from hpckit.model.errors import suggest
from hpckit.model.services import SERVICE_FIELDS, service_named
from hpckit.model.template import as_text
from hpckit.model.where import Where
from hpckit.model.workflow import RESERVED
from hpckit.planning.scope import LOOP_NAMES, RUN_NAMES, TASK_NAMES, split_reference
from hpckit.planning.written import PLANNED, RUNNING, Written, head_of


@dataclass(frozen=True)
class Links:
    """The other steps that a step names."""

    each: str | None
    after: tuple[str, ...]
    #: In what it does, in its `when`, and in its `sweep`.
    references: tuple[str, ...]
    conditions: tuple[str, ...]
    sources: tuple[str, ...]
    #: The outputs that it names, as STEP.OUTPUT.
    reads: tuple[str, ...]

    @property
    def parents(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(filter(None, (self.each, *self.references, *self.after))))

    @property
    def upstream(self) -> tuple[str, ...]:
        return (*self.parents, *self.conditions, *self.sources)


def order_steps(steps: Mapping[str, Written], params: Mapping[str, Any]) -> dict[str, Links]:
    """Each step's links, parents first and otherwise in the order written."""
    links = {name: _links(written, steps, params) for name, written in steps.items()}
    try:
        TopologicalSorter({name: own.upstream for name, own in links.items()}).prepare()
    except CycleError as error:
        cycle = error.args[1]
        cause = f"the steps form a cycle: {' -> '.join(cycle)}"
        raise steps[cycle[0]].where.error(cause, "Remove one reference, each or after.") from None
    ordered: dict[str, Links] = {}
    pending = list(reversed(links))
    while pending:
        waiting = [parent for parent in links[pending[-1]].upstream if parent not in ordered]
        if waiting:
            pending += reversed(waiting)
        else:
            name = pending.pop()
            ordered.setdefault(name, links[name])
    return ordered


def check_names(written: Written, variables: Collection[str]) -> None:
    """Every placeholder of the step means something. `variables` are the params and the names that it sweeps."""
    step = written.step
    planned = {*variables, "task.index", "run.label", "run.due", "run.date"}
    running = {
        *planned,
        *(f"task.{key}" for key in (*TASK_NAMES, *LOOP_NAMES)),
        *(f"run.{key}" for key in RUN_NAMES),
        *(f"inputs.{key}" for key in step.inputs),
        *(f"outputs.{key}" for key in step.outputs),
    }
    for keys, known in ((PLANNED, planned), (("when",), {*planned, "steps"}), (RUNNING, {*running, "steps"})):
        for used, at in written.placeholders(keys):
            section, stem = head_of(used), ".".join(used.split(".")[:2])
            if section == "task" and stem.removeprefix("task.") in LOOP_NAMES and step.repeat is None:
                raise at.error(f"{{{{ {used} }}}} belongs to a loop, and this step has none", "Give it `repeat`.")
            if section in known or stem in known:
                continue
            if section == "services":
                _check_service(used, at, written)
                continue
            if stem in running or section == "steps":
                raise at.error(f"{{{{ {used} }}}} cannot be used here", "Use a param, or a name from the sweep.")
            similar = [
                name for name in sorted(known - {"steps"}) if head_of(name) == section or section not in RESERVED
            ]
            remedy = suggest(used, similar) if similar else f"Declare it under the step's {section}."
            raise at.error(f"{{{{ {used} }}}} is not defined", remedy)


def _check_service(used: str, at: Where, written: Written) -> None:
    services = written.step.services
    if not service_named(used, services):
        known = [f"services.{name}.{field}" for name in services for field in SERVICE_FIELDS]
        remedy = suggest(used, known) if known else "Declare it under the step's services."
        raise at.error(f"{{{{ {used} }}}} is not defined", remedy)
    if used in dict(written.placeholders((*PLANNED, "when", "templates"))):
        cause = f"{{{{ {used} }}}} is known only once the task has started"
        raise at.error(cause, "Use it under run, args, env or services.")


def _links(written: Written, steps: Mapping[str, Written], params: Mapping[str, Any]) -> Links:
    def existing(other: str, at: Where) -> str:
        if other not in steps:
            raise at.error(f"there is no step '{other}'", suggest(other, steps))
        return other

    def named(*keys: str) -> list[tuple[str, str]]:
        found = (_reference(used, at, steps) for used, at in written.placeholders(keys) if head_of(used) == "steps")
        return list(dict.fromkeys(found))

    def steps_of(references: list[tuple[str, str]]) -> tuple[str, ...]:
        return tuple(dict.fromkeys(parent for parent, _ in references))

    where, references = written.where, named(*RUNNING)
    for parent, output in named("sweep"):
        if output in steps[parent].step.temporary:
            cause = f"the output {output} of {parent} is temporary, and a sweep reads it at every plan"
            raise (where / "sweep").error(cause, "Take it out of that step's `temporary`.")
    each = written.step.each and existing(as_text(written.early("each", params)), where / "each")
    after = tuple(existing(other, where / "after") for other in as_text(written.early("after", params)).split())
    reads = tuple(f"{parent}.{output}" for parent, output in references if output in steps[parent].step.outputs)
    return Links(each, after, steps_of(references), steps_of(named("when")), steps_of(named("sweep")), reads)


def _reference(used: str, at: Where, steps: Mapping[str, Written]) -> tuple[str, str]:
    """The step that a placeholder names, and what of it."""
    name, rest = split_reference(used, steps)
    if name and name not in steps:
        raise at.error(f"there is no step '{name}'", suggest(name, steps))
    if not rest:
        raise at.error(f"{{{{ {used} }}}} names no output", "Write {{ steps.STEP.OUTPUT }}.")
    parent = steps[name]
    offered = list(parent.step.outputs)
    if parent.has_value:
        offered.append("value")
    if parent.step.sweep is not None or parent.step.each:
        offered.append("params")
    if rest[0] not in offered:
        remedy = suggest(rest[0], offered) if offered else "Declare it under that step's outputs."
        if rest[0] == "value" and parent.step.run:
            remedy = "Let its command write JSON to {{ task.value }}."
        raise at.error(f"the step '{name}' has no output '{rest[0]}'", remedy)
    return name, rest[0]
