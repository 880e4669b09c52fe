"""Runs an executor's calls in a warm worker."""

from __future__ import annotations

import io
import marshal
import os
import pickle
import sys
import traceback
from collections import ChainMap
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, lru_cache, partial
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any

from hpckit.model.errors import InputError
from hpckit.model.secrets import redact
from hpckit.records.attempt import Outcome, Reason
from hpckit.records.calls import Calls, CancelReader, Kind, Place
from hpckit.records.layout import RunDir


@dataclass(frozen=True)
class Setup:
    #: The folders that the submitter imports its own modules from.
    path: list[str]
    python: tuple[int, int]
    #: The pickle of the initializer with its arguments.
    initializer: bytes | None


@dataclass(frozen=True)
class Raised:
    """An exception, with its traceback as text for a reader who cannot load it."""

    pickle: bytes | None
    summary: str
    traceback: str


class CallEndedError(Exception):
    """A call has not returned. Its reply and its log are written."""

    def __init__(self, outcome: Outcome, reason: Reason, message: str) -> None:
        super().__init__(message)
        self.outcome, self.reason = outcome, reason


def run_call(call: int, idle: float) -> None:
    """The function of a fed step. `idle` is for its book."""
    _worker(os.environ["HPCKIT_RUN_DIR"]).run(call)


def dumps(value: Any) -> bytes:
    file = io.BytesIO()
    _pickler()(file).dump(value)
    return file.getvalue()


@cache
def _pickler() -> Any:
    try:
        import cloudpickle
    except ImportError:
        raise InputError("this Python lacks cloudpickle", "Install it there.", sys.executable) from None
    # Some releases of cloudpickle drop the name of a function's file, which a traceback needs.
    table = ChainMap({CodeType: _reduce_code}, *cloudpickle.Pickler.dispatch_table.maps)
    return type("Pickler", (cloudpickle.Pickler,), {"dispatch_table": table})


def _reduce_code(code: CodeType) -> tuple[Any, ...]:
    return marshal.loads, (marshal.dumps(code),)


@cache
def _worker(run: str) -> _Worker:
    return _Worker(Calls(RunDir(Path(run))))


class _Worker:
    def __init__(self, calls: Calls) -> None:
        calls.check_private()
        self._calls = calls
        self._cancelled = CancelReader(calls)
        self._reply = partial(calls.reply, os.urandom(6).hex())
        self._function = lru_cache(maxsize=16)(self._load_function)
        self._is_set_up = False
        self._initialized = _Initialized(None, {}, [])

    def run(self, call: int) -> None:
        # Whoever cancels writes first and looks for this reply afterwards, so one of the two sees the other.
        self._reply(call, Kind.BEGAN)
        if call in self._cancelled.read():
            self._reply(call, Kind.SKIPPED)
            raise CallEndedError(Outcome.CANCELLED, Reason.NONE, "its future was cancelled")
        try:
            if not self._is_set_up:
                self._set_up()
            function, arguments = self._calls.places(call)
            args, kwargs = pickle.loads(self._calls.read("pickles", arguments))
            loaded = self._function(function)
            for kind, name, value in self._initialized.attributes:
                setattr(kind, name, value)
            self._reply(call, Kind.RETURNED, dumps(loaded(*args, **kwargs)))
        except BaseException as error:  # the worker goes on, even after sys.exit
            raised = describe(error)
            print(redact(raised.traceback), end="", file=sys.stderr)
            self._reply(call, Kind.RAISED if self._is_set_up else Kind.BROKEN, pickle.dumps(raised))
            reason = Reason.OUT_OF_MEMORY if isinstance(error, MemoryError) else Reason.ERROR
            raise CallEndedError(Outcome.FAILED, reason, raised.summary.partition("\n")[0][:500]) from None

    def _set_up(self) -> None:
        setup: Setup = pickle.loads(self._calls.path("setup").read_bytes())
        if setup.python != sys.version_info[:2]:
            wanted, found = ("{}.{}".format(*version) for version in (setup.python, sys.version_info))
            cause = f"the calls were pickled by Python {wanted}, and the workers have Python {found}"
            raise InputError(cause, "Use the same version for both.", sys.executable)
        sys.path[:0] = setup.path
        if setup.initializer:
            initializer, arguments = pickle.loads(setup.initializer)
            self._initialized = _initialize(initializer, arguments)
        self._is_set_up = True

    def _load_function(self, place: Place) -> Callable[..., Any]:
        """A script's or a notebook's function comes with its own copy of the globals, which lacks the initializer's."""
        function: Callable[..., Any] = pickle.loads(self._calls.read("pickles", place))
        own, module = _globals_of(function), self._initialized.module
        is_a_copy = own is not getattr(sys.modules.get(module or ""), "__dict__", None)
        if is_a_copy and own.get("__name__") == module:
            own.update(self._initialized.variables)
        return function


@dataclass(frozen=True)
class _Initialized:
    """What the initializer has left in its module."""

    module: str | None
    #: The globals that it has set, or may have changed in place.
    variables: dict[str, Any]
    #: What it has set on classes. Each pickle that holds such a class puts its first attributes back.
    attributes: list[tuple[type, str, Any]]


def _initialize(initializer: Callable[..., object], arguments: tuple[Any, ...]) -> _Initialized:
    before = dict(_globals_of(initializer))
    classes = [(own, dict(vars(own))) for own in before.values() if isinstance(own, type)]
    initializer(*arguments)
    after = _globals_of(initializer)
    # A notebook may define a function or a class anew, and a later call must then get the new one.
    unchanged_code = {
        name for name, own in before.items() if isinstance(own, FunctionType | type) and after.get(name) is own
    }
    variables = {name: own for name, own in after.items() if name not in unchanged_code}
    attributes = [
        (kind, name, value)
        for kind, earlier in classes
        for name, value in vars(kind).items()
        if name not in earlier or earlier[name] is not value
    ]
    return _Initialized(after.get("__name__"), variables, attributes)


def _globals_of(function: Any) -> dict[str, Any]:
    while isinstance(function, partial):
        function = function.func
    return getattr(function, "__globals__", {})


def describe(error: BaseException) -> Raised:
    frames = error.__traceback__
    text = "".join(traceback.format_exception(type(error), error, frames.tb_next if frames else None))
    summary = f"{type(error).__name__}: {error}"
    try:
        return Raised(dumps(error), summary, text)
    except Exception:  # an object may raise anything as it is pickled
        return Raised(None, summary, text)
