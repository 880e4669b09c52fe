"""Forks processes and signals them, and sleeps without missing a signal."""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import fcntl
import os
import select
import signal
import stat
import sys
import threading
import time
import traceback
from collections.abc import Callable, Collection
from typing import Protocol

#: The name of a process of hpckit's that only waits for the user's Python.
WAITER = "hpckit-waiter"
_PR_SET_PDEATHSIG, _PR_SET_NAME, _PR_SET_CHILD_SUBREAPER = 1, 15, 36
_libc = ctypes.CDLL(None)
_prctl = _libc.prctl if sys.platform == "linux" else None


class Signals:
    """Notes a request to stop, and wakes a sleeper for that or for a child's end. One to a process."""

    def __init__(self) -> None:
        #: When this process was first asked to stop.
        self.stopped: float | None = None
        self._wakeups, alarm = os.pipe()
        os.set_blocking(alarm, False)
        signal.set_wakeup_fd(alarm, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, self._stop)

    def _stop(self, *_: object) -> None:
        self.stopped = self.stopped or time.time()

    def sleep(self, seconds: float | None, inputs: Collection[int] = ()) -> list[int]:
        """Returns early on any signal, or with those of the descriptors `inputs` that can be read."""
        ready = select.select([self._wakeups, *inputs], [], [], None if seconds is None else max(seconds, 0))[0]
        if self._wakeups in ready:
            os.read(self._wakeups, 4096)
            ready.remove(self._wakeups)
        return ready

    def await_stop(self, seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        while not self.stopped and time.monotonic() < deadline:
            self.sleep(deadline - time.monotonic())
        return self.stopped is not None


class Sleeper(Protocol):
    stopped: float | None

    def await_stop(self, seconds: float) -> bool: ...


class Deaf:
    """In place of `Signals`, for a process that leaves its signals to the user's code, and is stopped by another."""

    stopped: float | None = None

    def await_stop(self, seconds: float) -> bool:
        time.sleep(seconds)
        return False


def flush_all() -> None:
    """Python's buffers and C's."""
    _flush()
    _libc.fflush(None)


def fork(main: Callable[[], int], own_group: bool = False, outlives: bool = False) -> int:
    """Run `main` in a child, and give its id. It dies with this process, unless it `outlives` it."""
    _flush()
    if pid := os.fork():
        if own_group:
            with contextlib.suppress(OSError):
                os.setpgid(pid, pid)  # here too, so that the group exists whichever of the two runs first
        return pid
    code = 1
    try:
        signal.set_wakeup_fd(-1)
        for number in (signal.SIGCHLD, signal.SIGTERM, signal.SIGINT):
            signal.signal(number, signal.SIG_DFL)
        if own_group:
            os.setpgid(0, 0)
        if _prctl and not outlives:
            _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        code = main()
    except BaseException:
        traceback.print_exc()
    finally:
        _flush()
        os._exit(code)


def adopt_orphans() -> None:
    """Make this process, and any program that it becomes, the parent of each descendant whose own parent ends."""
    if _prctl:
        _prctl(_PR_SET_CHILD_SUBREAPER, 1)


def call_oneself_waiter() -> None:
    if _prctl:
        _prctl(_PR_SET_NAME, WAITER.encode())


def run_program(main: Callable[[], int], is_whole: bool = False) -> int:
    """Run a user's code in a forked process, and end it as Python ends a program, which `fork` does not.

    Threads are waited for and exit handlers run. Python's whole exit takes several times as long as an empty task, so
    it is kept for code that has left a file open: the buffers of Python, C and Fortran are then written out.
    `is_whole` asks for it in any case, as MPI needs.
    """
    inherited = set(filter(_is_file_for_writing, _descriptors()))
    code = main()
    threading._shutdown()  # type: ignore[attr-defined]
    atexit._run_exitfuncs()
    if is_whole or any(map(_is_file_for_writing, _descriptors() - inherited)):
        ctypes.pythonapi.Py_Exit(code)
    _libc.fflush(None)
    return code


def _descriptors() -> set[int]:
    return set(map(int, os.listdir("/dev/fd")))


def _is_file_for_writing(descriptor: int) -> bool:
    try:
        is_read_only = fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY
        return stat.S_ISREG(os.fstat(descriptor).st_mode) and not is_read_only
    except OSError:
        return False  # it was that of the listing itself


def reap(pids: Collection[int]) -> dict[int, int]:
    """The exit code of each of these children that has ended; minus the signal if one killed it."""
    polled = (os.waitpid(pid, os.WNOHANG) for pid in pids)
    return {pid: os.waitstatus_to_exitcode(status) for pid, status in polled if pid}


def send(pid: int, number: int) -> None:
    """Signal a process, or with a negative id its group, if it is still there."""
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.kill(pid, number)


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, ValueError):
            stream.flush()
