"""Turns a worker's reply, or the lack of one, into what a future gives."""

from __future__ import annotations

import pickle
from concurrent.futures import BrokenExecutor, CancelledError
from typing import Any

from hpckit.engine.state import RunState
from hpckit.engine.task import State, TaskState
from hpckit.executor.runs import STEP
from hpckit.model.errors import CallError
from hpckit.records.attempt import End
from hpckit.records.calls import Kind, Reply
from hpckit.runtime.pickled import Raised
from hpckit.views.status import explain, log_ending


class RemoteTracebackError(Exception):
    """The cause of an exception that a call raised, so that its traceback is printed too."""


def load(reply: Reply) -> tuple[Any, BaseException | None]:
    """The value, or else the exception."""
    if reply.kind is Kind.SKIPPED:
        return None, CancelledError()
    try:
        loaded = pickle.loads(reply.pickle)
    except BaseException as error:  # an object may raise anything as it is loaded
        return None, error
    if reply.kind is Kind.RETURNED:
        return loaded, None
    if reply.kind is Kind.BROKEN:
        broken = BrokenExecutor(f"a worker could not be set up: {loaded.summary}")
        broken.__cause__ = _exception(loaded)
        return None, broken
    return None, _exception(loaded)


def _exception(raised: Raised) -> BaseException:
    error: BaseException
    try:
        error = pickle.loads(raised.pickle or b"")
    except Exception:
        error = CallError(raised.summary, "The exception itself could not be brought here as a pickle.")
    error.__cause__ = RemoteTracebackError(f'\n"""\n{raised.traceback}"""')
    return error


def lack_of_reply(state: RunState, task: TaskState, call: int) -> CallError:
    place = f"call {call} of {state.run.name}"
    if task.state is State.SUCCEEDED:
        return CallError("it returned, but its value is missing", "Submit the call again.", place)
    cause = explain(state, state.plan.steps[STEP], task) + log_ending(task)
    return CallError(cause, f"See `hpckit logs {state.run.name} {STEP} --task {call}`.", place)


def is_about(reply: Reply, end: End) -> bool:
    """Whether an attempt ended with this exception, and not in some other way on a later try."""
    raised: Raised = pickle.loads(reply.pickle)
    return end.message.partition(":")[0] == raised.summary.partition(":")[0]
