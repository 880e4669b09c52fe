"""A task's dealings with stores: the steps that stage in and out, and the check of every step's inputs."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from hpckit.model.errors import InputError
from hpckit.model.params import is_url
from hpckit.model.secrets import reveal
from hpckit.model.units import MIB
from hpckit.model.where import Where
from hpckit.planning.scope import Scope
from hpckit.planning.transfers import is_path, locations, names_of, stage_arguments
from hpckit.records.joins import Reach
from hpckit.runtime.task import Task
from hpckit.shim.context import Context
from hpckit.store.locations import resolve
from hpckit.store.manifest import WORK
from hpckit.store.options import with_profile
from hpckit.store.progress import Meter, Progress

#: The part of a process's memory that a stage may plan with. The rest is for the page cache of what it writes.
_MEMORY = 0.7


def transfer(task: Task, context: Context, arguments: Mapping[str, Any]) -> None:
    if task.step.kind != "stage":
        from hpckit.store.export import export

        task.report_value(export(**{"threads": context.cpus, **arguments}, progress=_progress(context)))
        return
    from hpckit.store.plan import StagePlan
    from hpckit.store.staging import Staging

    if not isinstance(source := reveal(task.scope.located(task.step.action)), str):
        raise InputError("the step has no single source", "Give one path, pattern or URL; for a sweep, use `each`.")
    options, destination = stage_arguments({"threads": context.cpus, **arguments}, Where(keys=("args",)))
    shape = task.batch.shape
    most = int(shape.memory * _MEMORY / shape.processes_per_node / shape.slots) if shape.memory else None

    def tell(plan: StagePlan) -> None:
        for note in plan.notes:
            print(f"hpckit: {note}")

    def write(store: Path) -> Any:
        staging = Staging(resolve(source), store, with_profile(options, task.plan.profile), not options.append, most)
        return staging.carry_out(tell, context.client, _progress(context))

    if options.append:
        from hpckit.runtime.appends import append_step

        append_step(task, resolve(source), destination, write)
    else:
        from hpckit.store.writer import destination_path

        write(destination_path(task.scope.output("store")))


def _progress(context: Context) -> Progress:
    """A transfer can go on anywhere, so one that nears its job's limit pauses for the next job."""
    meter = Meter()

    def tell(done: float, total: float) -> None:
        pace = meter.pace(done, total)
        context.progress(done / MIB, total / MIB, f"MiB, {pace}".rstrip(", "))
        if pace and done < total and context.stop_soon:
            context.pause()

    return tell


def check_stores(task: Task, passed: set[str]) -> None:
    """Refuse an incomplete store among what the task reads. `passed` spares a job's later tasks the same checks."""
    if not task.step.inputs and not task.step.reads:
        return
    references = [name for name in names_of(task.step) if name.startswith("steps.") and is_path(name, task.plan)]
    wholes = tuple(f"steps.{edge.label}." for edge in task.step.edges if edge.reach is Reach.ALL)
    for name in {*references, *(f"inputs.{name}" for name in task.step.inputs)} - passed:
        for path in locations(value := task.scope(name)):
            if path not in passed and not is_url(path) and not os.path.isfile(path):
                from hpckit.store.verify import require_whole

                require_whole(path)
            passed.add(path)
        if name.startswith(wholes) and isinstance(value, list):
            passed.add(name)  # a whole sweep's outputs, which are the same for every task and slow to list


def move_drafts(earlier: Scope, scope: Scope) -> None:
    """Take the unfinished stores of an earlier attempt. A writer knows whether it may go on with one.

    The earlier writer stops when it misses its draft, even if it is still running.
    """
    for name in scope.step.outputs:
        draft = f"{earlier.output(name)}.partial"
        if os.path.isdir(f"{draft}/{WORK}"):
            scope.run.make(os.path.dirname(scope.output(name)))
            os.rename(draft, f"{scope.output(name)}.partial")
