"""Calls a step's function in the step's own Python, through the shim."""

from __future__ import annotations

import faulthandler
import io
import json
import os
import pickle
import resource
import signal
import sys
import tempfile
from typing import IO, Any

from hpckit.model.errors import GpuError, InputError
from hpckit.node.signals import call_oneself_waiter, fork
from hpckit.records.attempt import Outcome, Reason
from hpckit.runtime import call, launch, software
from hpckit.runtime.task import Task
from hpckit.shim.call import Request
from hpckit.shim.context import Paused

#: The oldest Python that the shim runs in can read this one.
_PROTOCOL = 5


def uses_shim(task: Task) -> bool:
    """hpckit's own functions need all of hpckit, and with it a Python that it supports."""
    step = task.step
    return step.has_own_interpreter and step.kind == "call" and not step.action.startswith(("hpckit.", "hpckit:"))


def call_through_shim(task: Task) -> int:
    """Gives the exit code. The files have no names, since the arguments and the value may hold secrets."""
    with tempfile.TemporaryFile() as request, tempfile.TemporaryFile() as reply:
        pickle.dump(_request(task), request, _PROTOCOL)
        request.seek(0)
        code = _run(task, request, reply)
        reply.seek(0)
        answer = json.loads(reply.read() or b"{}")
    if "paused" in answer:
        raise Paused
    if "error" in answer:
        _report_error(task, answer["error"], answer["kinds"])
    elif "value" in answer and call.is_first_rank(task):
        task.report_value(answer["value"], answer["python"])
    if code < 0:
        _die_of(-code)
    return code


def _die_of(number: int) -> None:
    """As that Python did, so that the runner sees the signal."""
    faulthandler.disable()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    if number != signal.SIGKILL:
        signal.signal(number, signal.SIG_DFL)
    os.kill(os.getpid(), number)


def _request(task: Task) -> Request:
    arguments = io.BytesIO()
    _Pickler(arguments, _PROTOCOL).dump(call.arguments_of(task))
    return Request(
        target=call.target_of(task),
        arguments=arguments.getvalue(),
        first=software.import_folders(task),
        last=task.home,
        saves=task.step.checkpoint is not None,
        wants_value=call.is_first_rank(task),
        wants_debugger=task.is_debugged and task.batch.shape.processes == 1,
    )


def _run(task: Task, *shared: IO[bytes]) -> int:
    def main() -> int:
        for file in shared:
            os.set_inheritable(file.fileno(), True)
        command = [software.python_of(task), str(software.shim(task)), *(str(file.fileno()) for file in shared)]
        try:
            software.exec_in_software(task, command)
        except InputError as error:
            print(f"error: {error}", file=sys.stderr)
            task.report_fault(Outcome.FAILED, Reason.ERROR, error.cause)
            return 1

    pid = fork(main)
    call_oneself_waiter()
    # Whoever signals the task signals that Python too, and this process must outlast it.
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, signal.SIG_IGN)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def _report_error(task: Task, error: str, kinds: list[str]) -> None:
    message = error.partition("\n")[0][:500]
    if f"{GpuError.__module__}.{GpuError.__name__}" in kinds:
        task.report_fault(Outcome.FAILED, Reason.GPU, message, node=launch.this_node())
    else:
        reason = Reason.OUT_OF_MEMORY if "builtins.MemoryError" in kinds else Reason.ERROR
        task.report_fault(Outcome.FAILED, reason, message)


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """NumPy's own pickles name a private module, which differs between its versions."""
        numpy = sys.modules.get("numpy")
        if numpy and type(value) is numpy.ndarray:
            return numpy.ndarray, ((0,),), value.__reduce__()[2]
        return NotImplemented
