"""Finds out where a program that hangs stands.

A Python that was started with PYTHONFAULTHANDLER prints its stack as it dies of SIGABRT, so a script needs no change.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import re
import resource
import shutil
import signal
import subprocess
from dataclasses import dataclass

import psutil

from hpckit.node.processes import children_of, is_program_in_python, walk
from hpckit.node.signals import send

PY_SPY_TIMEOUT = 10
_FRAME = re.compile(r'^ +File "(.*)", line (\d+) in (.*)$', re.MULTILINE)
_THREAD = re.compile(r"^(?:Current thread|Thread) 0x.*$", re.MULTILINE)
_LIBRARY = re.compile(r"/(site|dist)-packages/|/lib/python3|^<|/hpckit/(runtime|node|shim)/")
#: The backward pass waits for the gradients of the others.
_COLLECTIVE = re.compile(r"/torch/(distributed|autograd|nn/parallel)/")


@dataclass(frozen=True)
class Position:
    #: The same for ranks that stand at the same place.
    digest: str
    #: Such as "is at train.py:41 in load".
    words: str
    is_in_collective: bool = False


@dataclass(frozen=True)
class Frozen:
    """A program whose processes are stopped, so that the death of another rank cannot move it."""

    #: Its Python, or else its innermost process, and what that was doing.
    main: psutil.Process
    state: str
    #: What that Python has started.
    helpers: list[psutil.Process]

    @classmethod
    def freeze(cls, pid: int) -> Frozen | None:
        try:
            processes = list(walk(psutil.Process(pid), with_helpers=False))
            main = next(filter(is_program_in_python, processes), processes[-1])
            frozen = cls(main, f"the program {main.name()}, which is {main.status()}", children_of(main.pid))
        except psutil.Error:
            return None  # it has just ended
        for process in processes:
            send(process.pid, signal.SIGSTOP)
        return frozen

    def position(self, dump: str) -> Position:
        return position_in(dump, self.state)


def ask_py_spy(python: psutil.Process) -> bytes:
    """What py-spy prints, if it is installed beside that Python or on its PATH."""
    try:
        beside = os.path.dirname(python.cmdline()[0])
        spy = shutil.which("py-spy", path=os.pathsep.join([beside, python.environ().get("PATH", "")]))
        if spy is None:
            return b""
        command = [spy, "dump", "--nonblocking", "--pid", str(python.pid)]
        return subprocess.run(command, capture_output=True, timeout=PY_SPY_TIMEOUT, check=False).stdout
    except (psutil.Error, subprocess.TimeoutExpired, IndexError):
        return b""


def abort(python: psutil.Process) -> None:
    """Let it print its stack and die."""
    with contextlib.suppress(OSError):
        resource.prlimit(python.pid, resource.RLIMIT_CORE, (0, 0))
    send(python.pid, signal.SIGABRT)
    send(python.pid, signal.SIGCONT)


def position_in(dump: str, state: str) -> Position:
    """`dump` is what faulthandler printed, which has the main thread last."""
    frames = _FRAME.findall(_THREAD.split(dump)[-1])
    if not frames:
        return Position(state, f"is in {state}")
    file, line, function = next((frame for frame in frames if not _LIBRARY.search(frame[0])), frames[0])
    is_stopped = state.endswith(psutil.STATUS_STOPPED)
    digest = hashlib.sha256(repr([frames, is_stopped]).encode()).hexdigest()[:12]
    words = f"{'was stopped by a signal' if is_stopped else 'is'} at {os.path.basename(file)}:{line} in {function}"
    return Position(digest, words, bool(_COLLECTIVE.search(frames[0][0])) and not is_stopped)
