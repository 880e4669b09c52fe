"""The edges between a workflow's steps, and the check of every placeholder's name."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from graphlib import CycleError, TopologicalSorter
from typing import Any

from hpckit.model.errors import suggest
from hpckit.model.resources import Resources
from hpckit.model.template import as_text, fill, names_in
from hpckit.model.where import Where
from hpckit.model.workflow import RESERVED, Step, Workflow
from hpckit.planning.scope import RUN_NAMES, TASK_NAMES

#: Keys that are filled in for each task before it runs, so they can also use its sweep.
_PLANNED = ("resources", "launch", "retries", "outputs", "inputs", "call", "version")
#: Keys that the running task fills in, so they can use everything.
_LATE = ("run", "stage", "args", "env", "modules", "container", "python")


@dataclass(frozen=True)
class Edges:
    each: str | None
    after: tuple[str, ...]
    references: tuple[str, ...]

    @property
    def parents(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(filter(None, (self.each, *self.references, *self.after))))


def order_steps(workflow: Workflow, params: Mapping[str, Any]) -> dict[str, Edges]:
    """Each step's edges, parents first and otherwise in the order written."""
    edges = {name: _edges(workflow, name, params) for name in workflow.steps}
    try:
        TopologicalSorter({name: own.parents for name, own in edges.items()}).prepare()
    except CycleError as error:
        cycle = error.args[1]
        cause = f"the steps form a cycle: {' -> '.join(cycle)}"
        raise (workflow.where / "steps" / cycle[0]).error(cause, "Remove one reference, each or after.") from None
    ordered: dict[str, Edges] = {}
    pending = list(reversed(edges))
    while pending:
        waiting = [parent for parent in edges[pending[-1]].parents if parent not in ordered]
        pending += reversed(waiting) if waiting else ()
        if not waiting:
            ordered.setdefault(name := pending.pop(), edges[name])
    return ordered


def early_value(value: Any, params: Mapping[str, Any], where: Where) -> Any:
    for name, at in names_in(value, where):
        if name not in params:
            raise at.error(f"{{{{ {name} }}}} is not a param, and only params can be used here", suggest(name, params))
    return fill(value, params.__getitem__)


def placeholders(step: Step, where: Where, keys: Collection[str]) -> Iterator[tuple[str, Where]]:
    for key in keys:
        value = getattr(step, key)
        yield from names_in(value.given() if isinstance(value, Resources) else value, where / key)


def names_used(step: Step) -> set[str]:
    """The placeholders that shape what the step does; those that shape only its job are left out."""
    return {name for name, _ in placeholders(step, Where(), (*_LATE, "outputs", "inputs", "call", "launch", "version"))}


def check_names(workflow: Workflow, name: str, variables: Collection[str]) -> None:
    """Every placeholder of the step means something. `variables` are the params and the names that it sweeps."""
    step, where = workflow.steps[name], workflow.where / "steps" / name
    planned = {*variables, "task.index", "run.label", "run.due", "run.date"}
    late = {
        *planned,
        *(f"task.{key}" for key in TASK_NAMES),
        *(f"run.{key}" for key in RUN_NAMES),
        *(f"inputs.{key}" for key in step.inputs),
        *(f"outputs.{key}" for key in step.outputs),
    }
    for keys, known in ((_PLANNED, planned), (_LATE, late)):
        for used, at in placeholders(step, where, keys):
            if used in known or (used.startswith("steps.") and keys is _LATE):
                continue
            if used in late or used.startswith("steps."):
                raise at.error(f"{{{{ {used} }}}} cannot be used here", "Use a param, or a name from the sweep.")
            section = used.partition(".")[0]
            similar = [other for other in sorted(known) if other.startswith(f"{section}.") or section not in RESERVED]
            remedy = suggest(used, similar) if similar else f"Declare it under the step's {section}."
            raise at.error(f"{{{{ {used} }}}} is not defined", remedy)


def _edges(workflow: Workflow, name: str, params: Mapping[str, Any]) -> Edges:
    step, where = workflow.steps[name], workflow.where / "steps" / name

    def existing(other: str, at: Where) -> str:
        if other not in workflow.steps:
            raise at.error(f"there is no step '{other}'", suggest(other, workflow.steps))
        return other

    references = []
    for used, at in placeholders(step, where, _LATE):
        section, *rest = used.split(".")
        if section != "steps":
            continue
        if len(rest) != 2:
            raise at.error(f"{{{{ {used} }}}} names no output", "Write {{ steps.STEP.OUTPUT }}.")
        parent = workflow.steps[existing(rest[0], at)]
        if rest[1] not in (offered := [*parent.outputs, *(["value"] if parent.call else [])]):
            remedy = suggest(rest[1], offered) if offered else "Declare it under that step's outputs."
            raise at.error(f"the step '{rest[0]}' has no output '{rest[1]}'", remedy)
        references.append(rest[0])
    each = step.each and existing(as_text(early_value(step.each, params, where / "each")), where / "each")
    after = as_text(early_value(step.after, params, where / "after")).split()
    return Edges(each, tuple(existing(other, where / "after") for other in after), tuple(dict.fromkeys(references)))
