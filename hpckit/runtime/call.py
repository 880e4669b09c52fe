"""Calls a step's function, or stages its source, in this process."""

from __future__ import annotations

import inspect
import io
import os
import pickle
import signal
import sys
from functools import cache, reduce
from typing import Any

from hpckit.model.errors import InputError
from hpckit.model.numbers import unspelled
from hpckit.model.secrets import held_secrets, reveal
from hpckit.model.template import fill
from hpckit.model.values import as_argument, plain_result
from hpckit.model.where import Where
from hpckit.node.context import Context
from hpckit.planning.transfers import is_transfer
from hpckit.runtime.reentry import import_step_module
from hpckit.runtime.software import has_own_python, import_folders
from hpckit.runtime.task import Task
from hpckit.runtime.transfers import transfer

#: In the attempt's folder: a function's value that JSON cannot hold.
RESCUE_FILE = "value.pickle"


def open_imports(task: Task) -> None:
    """The run's copy of the code comes first. The workflow's folder comes last, for what only a run can discover."""
    sys.path[:0] = import_folders(task)
    sys.path.append(task.home)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(line_buffering=True)  # a crash would lose what the task had printed


def heed_termination(task: Task) -> None:
    """For a step that checkpoints, a TERM is a warning: Slurm sends it at preemption, and kills only later."""
    if task.step.checkpoint:
        signal.signal(signal.SIGTERM, lambda *_: task.ask_to_stop())


def call(task: Task, client: Any = None) -> None:
    arguments = fill(reveal(task.step.args), task.lookup)
    if is_transfer(task.step):
        transfer(task, _context(client), unspelled(arguments))
        return
    module, function, takes_context = _find(
        task.text(task.step.action) if "{{" in task.step.action else task.step.action
    )
    if module.startswith("hpckit."):
        arguments = unspelled(arguments)  # these functions take lists, as a workflow file gives them
    else:
        arguments = as_argument(arguments)
    if takes_context:
        arguments["ctx"] = _context(client)
    rank = os.environ.get("HPCKIT_RANK", "0") if task.worker is None else "0"
    value = function(**arguments)
    python = sys.version.split()[0] if has_own_python(task) else None
    if rank == "0" and (value is not None or python):
        task.report_value(_plain(value), python)


def _context(client: Any) -> Context:
    context = Context.current()
    context.client = client
    return context


@cache
def _find(target: str) -> tuple[str, Any, bool]:
    """The module's name, the function, and whether that takes a context."""
    module, _, name = target.partition(":")
    function = reduce(getattr, name.split("."), import_step_module(module))
    return module, function, _takes_context(function)


def _takes_context(function: Any) -> bool:
    try:
        return "ctx" in inspect.signature(function).parameters
    except ValueError:  # some built-in functions have no signature
        return False


def _plain(value: Any) -> Any:
    try:
        return plain_result(value, Where(keys=("value",)))
    except InputError as error:
        cause = f"the function's value cannot be kept as JSON: {error.place}: {error.cause}"
        raise InputError(cause, f"{error.remedy} {_rescue(value, Context.current())}".strip()) from None


def _rescue(value: Any, context: Context) -> str:
    """Save what may have taken hours, and give a sentence that says where. A secret in it could not be masked."""
    if held_secrets():
        return ""
    try:
        data = pickle.dumps(value)
        path = context.directory / RESCUE_FILE
        path.write_bytes(data)
    except Exception:  # an object may raise anything as it is pickled
        return ""
    return f"This attempt's value is saved in {path}."
