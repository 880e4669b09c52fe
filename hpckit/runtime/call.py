"""Calls a step's function, or stages its source, in this process."""

from __future__ import annotations

import os
import sys
from typing import Any

from hpckit.model.errors import InputError
from hpckit.model.numbers import unspelled
from hpckit.model.secrets import reveal
from hpckit.model.template import fill
from hpckit.model.values import as_argument, plain_result
from hpckit.model.where import Where
from hpckit.planning.transfers import is_transfer
from hpckit.records.layout import Mark
from hpckit.runtime.software import has_own_python, import_folders
from hpckit.runtime.task import Task
from hpckit.runtime.transfers import transfer
from hpckit.shim import call as shim
from hpckit.shim.context import Context


def open_imports(task: Task) -> None:
    """The run's copy of the code comes first. The workflow's folder comes last, for what only a run can discover."""
    of_notebook = arguments_of(task).get("path", []) if task.step.is_standing else []
    shim.open_imports([*import_folders(task), *of_notebook], task.home)


def heed_termination(task: Task) -> None:
    if task.step.checkpoint:
        shim.take_termination_as_warning(task.mark(Mark.STOP))


def call(task: Task, client: Any = None) -> None:
    if is_transfer(task.step):
        transfer(task, _context(client), arguments_of(task))
        return
    function, takes_context = shim.find_function(target_of(task))
    arguments = arguments_of(task)
    if takes_context:
        arguments["ctx"] = _context(client)
    is_first = is_first_rank(task)
    value = function(**arguments)
    python = sys.version.split()[0] if has_own_python(task) else None
    if is_first and (value is not None or python):
        task.report_value(_plain(value), python)


def target_of(task: Task) -> str:
    return task.text(task.step.action) if "{{" in task.step.action else task.step.action


def arguments_of(task: Task) -> Any:
    arguments = fill(reveal(task.step.args), task.lookup)
    if is_transfer(task.step) or target_of(task).startswith("hpckit."):
        return unspelled(arguments)  # these functions take lists, as a workflow file gives them
    return as_argument(arguments)


def is_first_rank(task: Task) -> bool:
    """Its value is the task's."""
    return task.worker is not None or os.environ.get("HPCKIT_RANK", "0") == "0"


def _context(client: Any) -> Context:
    context = Context.current()
    context.client = client
    return context


def _plain(value: Any) -> Any:
    try:
        return plain_result(value, Where(keys=("value",)))
    except InputError as error:
        cause = f"the function's value cannot be kept as JSON: {error.place}: {error.cause}"
        raise InputError(cause, f"{error.remedy} {shim.rescue(value)}".strip()) from None
