"""Calls a step's function, or stages its source, in this process."""

from __future__ import annotations

import importlib
import inspect
import json
import os
import signal
import sys
from functools import reduce
from typing import Any

from hpckit.model.errors import InputError
from hpckit.model.secrets import reveal
from hpckit.model.template import fill
from hpckit.model.units import MIB, human_size
from hpckit.node.context import Context
from hpckit.planning.transfers import is_transfer
from hpckit.runtime.software import import_folders
from hpckit.runtime.task import Task
from hpckit.runtime.transfers import transfer

MAX_VALUE = 1 * MIB


def open_imports(task: Task) -> None:
    """The run's copy of the code comes first. The workflow's folder comes last, for what only a run can discover."""
    sys.path[:0] = import_folders(task)
    sys.path.append(task.home)


def heed_termination(task: Task) -> None:
    """For a step that checkpoints, a TERM is a warning: Slurm sends it at preemption, and kills only later."""
    if task.step.checkpoint:
        signal.signal(signal.SIGTERM, lambda *_: task.ask_to_stop())


def call(task: Task, client: Any = None) -> None:
    context = Context.current()
    context.client = client
    arguments = fill(reveal(task.step.args), task.lookup)
    if is_transfer(task.step):
        transfer(task, context, arguments)
        return
    module, _, name = task.text(task.step.action).partition(":")
    function: Any = reduce(getattr, name.split("."), importlib.import_module(module))
    if _takes_context(function):
        arguments["ctx"] = context
    value = function(**arguments)
    if value is not None and context.rank == 0:
        task.report_value(_plain(value))


def _takes_context(function: Any) -> bool:
    try:
        return "ctx" in inspect.signature(function).parameters
    except ValueError:  # some built-in functions have no signature
        return False


def _plain(value: Any) -> Any:
    def convert(item: Any) -> Any:
        if isinstance(item, os.PathLike):
            return str(item)
        if hasattr(item, "tolist"):
            return item.tolist()
        raise TypeError(f"it holds a {type(item).__name__}")

    try:
        text = json.dumps(value, default=convert)
        if len(text) > MAX_VALUE:
            raise ValueError(f"it is over the limit of {human_size(MAX_VALUE)}")
    except (TypeError, ValueError) as error:
        remedy = "Write the result to an output, and return JSON or nothing."
        raise InputError(f"the function's value cannot be kept: {error}", remedy) from None
    # JSON has no NaN and no infinity.
    return json.loads(text, parse_constant=lambda _: None)
