"""Supervises forked processes: waits for them, and passes a request to stop on to them."""

from __future__ import annotations

import os
import signal
import time
from collections.abc import Collection, Iterable

from hpckit.node.signals import Signals, reap, send


class Children:
    """Some children of this process. When it is asked to stop, so are they, once, but for the `spared`."""

    def __init__(self, pids: Iterable[int], signals: Signals, spared: Collection[int] = ()) -> None:
        self.running = set(pids)
        self._signals = signals
        self._spared = spared
        self._stopping = False

    def wait(self, timeout: float | None = None) -> dict[int, int]:
        """Gives the exit codes of those that have ended. It returns with none after `timeout`, or on any signal."""
        if self._signals.stopped:
            self.stop()
        ended = reap(self.running)
        if not ended:
            self._signals.sleep(timeout)
            ended = reap(self.running)
        self.running -= ended.keys()
        return ended

    def stop(self) -> None:
        if not self._stopping:
            self._stopping = True
            for pid in self.running.difference(self._spared):
                send(pid, signal.SIGTERM)

    def send(self, number: int) -> None:
        for pid in self.running:
            send(pid, number)


def shell_code(code: int) -> int:
    """An exit code as a shell gives it: 128 and the signal, for a process that one killed."""
    return 128 - code if code < 0 else code


def describe_exit(code: int, is_shell: bool = False) -> str:
    """With `is_shell`, a code that stands for a signal is explained."""
    names = {number.value: number.name for number in signal.Signals}
    if -code in names:
        return f"killed by {names[-code]}"
    if is_shell and code - 128 in names:
        return f"killed by {names[code - 128]} (exit code {code})"
    return f"exit code {code}"


def wait_for(pid: int) -> int:
    """Gives its exit code as a shell would."""
    return shell_code(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))


def supervise(
    pids: Collection[int], leader: int | None = None, patience: float = 5, spared: Collection[int] = ()
) -> int:
    """Wait for children that work together, and give the exit code, as a shell would, of the first that failed.

    When one fails, the others are asked to stop. When the `leader` ends, they have a while to do so unasked. A
    request to stop is passed on to all but the `spared`.
    """
    children, code = Children(pids, Signals(), spared), 0
    #: The signals still to send, each with its time.
    due: list[tuple[float, int]] | None = None
    while children.running:
        if due and time.monotonic() >= due[0][0]:
            children.send(due.pop(0)[1])
        for pid, own in children.wait(due[0][0] - time.monotonic() if due else None).items():
            if due is None and (own or pid == leader):
                code, first = shell_code(own), time.monotonic() + patience * (pid == leader)
                due = [(first, signal.SIGTERM), (first + patience, signal.SIGKILL)]
    return code
