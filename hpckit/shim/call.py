"""Calls a step's function, and says what came of it."""

from __future__ import annotations

import atexit
import importlib
import inspect
import io
import json
import os
import pickle
import signal
import sys
import traceback
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache, reduce
from pathlib import Path
from typing import Any

from hpckit.shim.context import Context, Paused
from hpckit.shim.secrets import held_secrets

#: In the attempt's folder: a function's value that JSON cannot hold.
RESCUE_FILE = "value.pickle"
#: The module of a step's function, while this process imports it.
importing: list[str] = []


@dataclass(frozen=True)
class Request:
    #: As module:function.
    target: str
    #: A pickle. It is loaded once the import path is set.
    arguments: bytes
    #: The folders that go first on the import path, and the one that goes last.
    first: list[str]
    last: str
    saves: bool
    wants_value: bool
    wants_debugger: bool


def serve(request_file: int, reply_file: int) -> int:
    """The reply is JSON. It has `python`, and one of `value`, `paused` and `error` unless the function has exited."""
    with open(request_file, "rb") as file:
        request: Request = pickle.load(file)
    os.set_inheritable(reply_file, False)
    open_imports(request.first, request.last)
    if request.saves:
        take_termination_as_warning(Path(os.environ["HPCKIT_STOP_FILE"]))
    pid, reply = os.getpid(), _call(request)
    if os.getpid() == pid:
        with open(reply_file, "w") as file:
            json.dump({"python": sys.version.split()[0], **reply}, file)
    if "error" in reply:
        abandon_mpi()
    return int("error" in reply)


def abandon_mpi() -> None:
    """Let a rank that has failed exit. mpi4py would call MPI_Finalize, and wait there for ranks that wait for it.

    MPI_Abort would do too, but it has srun kill every rank before this one's error is reported.
    """

    def leave() -> None:
        atexit.unregister(leave)
        atexit._run_exitfuncs()
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(1)

    if "mpi4py.MPI" in sys.modules:
        atexit.register(leave)


def open_imports(first: list[str], last: str) -> None:
    sys.path[:0] = first
    sys.path.append(last)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(line_buffering=True)  # a crash would lose what the task had printed


def take_termination_as_warning(stop_file: Path) -> None:
    """Slurm sends TERM at preemption, and kills only later. A forked child dies of it, as a Pool expects."""

    def warn(*_: object) -> None:
        stop_file.open("a").close()

    def in_child() -> None:
        if signal.getsignal(signal.SIGTERM) is warn:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)

    signal.signal(signal.SIGTERM, warn)
    os.register_at_fork(after_in_child=in_child)


@cache
def find_function(target: str) -> tuple[Any, bool]:
    """The function, and whether it takes a context."""
    module, _, name = target.partition(":")
    importing.append(module)
    try:
        function: Any = reduce(getattr, name.split("."), importlib.import_module(module))
    finally:
        importing.pop()
    try:
        return function, "ctx" in inspect.signature(function).parameters
    except ValueError:  # some built-in functions have no signature
        return function, False


def rescue(value: Any) -> str:
    """Save what may have taken hours, and give a sentence that says where. A secret in it could not be masked."""
    if held_secrets():
        return ""
    try:
        data = pickle.dumps(value)
        path = Context.current().directory / RESCUE_FILE
        path.write_bytes(data)
    except Exception:  # an object may raise anything as it is pickled
        return ""
    return f"This attempt's value is saved in {path}."


def _call(request: Request) -> dict[str, Any]:
    try:
        function, takes_context = find_function(request.target)
        arguments = pickle.loads(request.arguments)
        if takes_context:
            arguments["ctx"] = Context.current()
        value = function(**arguments)
    except Paused:
        return {"paused": True}
    except Exception as error:
        frames = error.__traceback__
        traceback.print_exception(type(error), error, frames and frames.tb_next)
        if request.wants_debugger:
            import pdb

            pdb.post_mortem(frames)
        kinds = [f"{kind.__module__}.{kind.__name__}" for kind in type(error).__mro__]
        return {"error": f"{type(error).__name__}: {error}", "kinds": kinds}
    try:
        return {"value": _plain(value, "value") if request.wants_value else None}
    except (TypeError, RecursionError) as error:
        cause = f"the function's value cannot be kept as JSON: {error}"
        print(f"error: {cause}\n  Write it to an output, and return JSON or nothing. {rescue(value)}", file=sys.stderr)
        return {"error": cause, "kinds": []}


def _plain(value: Any, place: str) -> Any:
    if isinstance(value, os.PathLike):
        return str(value)
    if hasattr(value, "tolist"):
        return _plain(value.tolist(), place)
    if isinstance(value, Mapping):
        return {_plain_key(key, place): _plain(item, f"{place}.{key}") for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [_plain(item, f"{place}[{index}]") for index, item in enumerate(value)]
    if value is None or isinstance(value, (str, int, float)):
        return value
    raise TypeError(f"{place}: it is a {type(value).__name__}")


def _plain_key(key: Any, place: str) -> Any:
    plain = _plain(key, place)
    if isinstance(plain, (list, dict)):
        raise TypeError(f"{place}: it has a {type(key).__name__} for a key")
    return plain
