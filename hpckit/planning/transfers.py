"""Checks the steps that move data, and what a step copies to node-local scratch, before anything waits in a queue."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

from hpckit.model.defaults import EXPORT
from hpckit.model.errors import InputError, suggest
from hpckit.model.params import is_url
from hpckit.model.template import fill, names_in
from hpckit.model.where import Where, parse_count
from hpckit.planning.scope import Scope, is_value
from hpckit.records.plan import RunPlan, StepPlan
from hpckit.store.locations import check_destination, check_protocol, is_remote
from hpckit.store.options import Options, parse_options


def is_transfer(step: StepPlan) -> bool:
    return step.kind == "stage" or step.is_export


def names_of(step: StepPlan) -> list[str]:
    """The placeholders that the step's own work uses."""
    return list(dict.fromkeys(name for name, _ in names_in([step.action, dict(step.args), dict(step.env)], Where())))


def check_transfer(scope: Scope, where: Where) -> None:
    """`where` is the step."""
    step = scope.step
    # What an earlier step returns is not known yet.
    later = frozenset(
        key for key, value in step.args.items() if any(is_value(n, scope.plan.steps) for n, _ in names_in(value, where))
    )
    arguments = fill(dict(step.args), scope)
    if step.kind == "stage":
        stage_arguments(arguments, where / "args", later)
    else:
        _check_export({key: value for key, value in arguments.items() if key not in later}, step.args, where / "args")
    try:
        if isinstance(url := _far_end(scope), str):
            # Software of the step's own may have a reader that this Python lacks.
            check_protocol(url, installed=not (step.has_own_interpreter or step.modules))
            if step.kind != "stage":
                check_destination(url)
    except InputError as error:
        at = where / "stage" if step.kind == "stage" else where / "args" / "destination"
        raise at.error(error.cause, error.remedy) from None


def stage_arguments(
    arguments: Mapping[str, Any], where: Where, later: frozenset[str] = frozenset()
) -> tuple[Options, str | None]:
    """A stage step's options, and the store outside the run that it appends to, if it names one."""
    options = parse_options({key: value for key, value in arguments.items() if key != "destination"}, where, later)
    destination, at = arguments.get("destination"), where / "destination"
    if destination is None or "destination" in later:
        return options, None
    if not arguments.get("append"):
        raise at.error("only a step that appends has a destination", "Add `append`, or `publish` the step's store.")
    if not isinstance(destination, str) or not destination or is_url(destination):
        raise at.expected("the path of a store", destination)
    return options, destination


def _check_export(known: Mapping[str, Any], given: Collection[str], where: Where) -> None:
    where.mapping(dict.fromkeys(given), ("source", "destination", "overwrite", "threads"))
    for key in ("source", "destination"):
        if key not in given:
            raise where.error(f"{EXPORT} needs the argument '{key}'", "Add it under args.")
        if not isinstance(known.get(key, "later"), str) or not known.get(key, "later"):
            raise (where / key).expected("one path or URL; for a sweep, give this step `each`", known[key])
    if not isinstance(known.get("overwrite", False), bool):
        raise (where / "overwrite").expected("true or false", known["overwrite"])
    (where / "threads").parse(parse_count, known.get("threads", 1))


def is_path(name: str, plan: RunPlan) -> bool:
    return name.startswith(("inputs.", "outputs.", "steps.")) and not is_value(name, plan.steps)


def _far_end(scope: Scope) -> Any:
    return fill(scope.step.action if scope.step.kind == "stage" else scope.step.args.get("destination"), scope)


def partition_for(scope: Scope) -> str | None:
    """Where the site allows a task that needs the network, if this is one."""
    partition = scope.plan.profile.transfer_partition
    is_far = partition and is_transfer(scope.step) and isinstance(url := _far_end(scope), str) and is_remote(url)
    return partition if is_far else None


def check_scratch(scope: Scope, where: Where) -> None:
    """`where` is the step's `scratch`."""
    step = scope.step
    if step.scratch and is_transfer(step):
        raise where.error("a step that only moves data gains nothing from scratch", "Remove it.")
    paths = [name for name in names_of(step) if is_path(name, scope.plan)]
    for index, name in enumerate(step.scratch):
        if name not in paths:
            hint = suggest(name, paths) if paths else "Name one as in inputs.NAME, outputs.NAME or steps.STEP.OUTPUT."
            raise (where / index).error(f"'{name}' is not an input or an output that this step uses", hint)
        if name.startswith("outputs.") and step.checkpoint:
            cause = "an output in scratch would be lost at a checkpoint"
            raise (where / index).error(cause, "Keep only inputs in scratch, or remove checkpoint.")
        if name.startswith("inputs.") and any(map(is_url, locations(scope(name)))):
            raise (where / index).error("a URL cannot be copied to scratch", "Fetch it with a stage step first.")


def locations(value: Any) -> list[str]:
    """The paths of an input or a reference, which may be a list of them, or None."""
    return [path for item in value for path in locations(item)] if isinstance(value, list) else [value] if value else []
