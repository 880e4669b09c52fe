"""The monitor's side of some agents: it starts them, sends them orders, and reads their reports."""

from __future__ import annotations

import contextlib
import os
import signal
import sys
from collections.abc import Callable, Sequence
from functools import partial

from hpckit.node.signals import fork, reap, send
from hpckit.runtime.monitor.messages import Order, Report, parse_line

#: The ends that this process writes orders to. A child that kept one would hide this process's death from an agent.
_order_pipes: set[int] = set()


class Agents:
    def __init__(self, mains: Sequence[Callable[[], int]], are_agents: bool = True) -> None:
        """Each of `mains` runs in a child. It is an agent, or else becomes the srun that starts all of them."""
        self._reports, sink = os.pipe()
        os.set_blocking(self._reports, False)
        self._unfinished = b""
        self._orders: list[int] = []
        #: The exit code of each child; None while it runs.
        self.codes: dict[int, int | None] = {}
        for main in mains:
            source, orders = os.pipe()
            self._orders.append(orders)
            _order_pipes.add(orders)
            # An agent outlives its monitor for as long as it takes to end its program.
            self.codes[fork(partial(_connect, main, source, sink), own_group=True, outlives=are_agents)] = None
            os.close(source)
        os.close(sink)
        self._is_open = True

    @property
    def running(self) -> list[int]:
        return [pid for pid, code in self.codes.items() if code is None]

    @property
    def inputs(self) -> list[int]:
        return [self._reports] if self._is_open else []

    def order(self, order: Order) -> None:
        for pipe in self._orders:
            with contextlib.suppress(BrokenPipeError):
                os.write(pipe, f"{order}\n".encode())

    def poll(self) -> list[Report]:
        """The reports that have come. Anything else on their stream, such as srun's errors, goes to the log."""
        for pid, code in reap(self.running).items():
            self.codes[pid] = code
            if code:
                send(-pid, signal.SIGKILL)  # the program of an agent that was killed
        with contextlib.suppress(BlockingIOError):
            while self._is_open:
                block = os.read(self._reports, 1 << 16)
                self._unfinished += block
                self._is_open = bool(block)
        *lines, self._unfinished = self._unfinished.split(b"\n")
        reports = []
        for other, report in map(parse_line, lines):
            if other:
                print(other.decode(errors="replace"), file=sys.stderr, flush=True)
            if report:
                reports.append(report)
        return reports

    def close(self) -> None:
        """Any that still runs is killed."""
        for pipe in (*self._orders, self._reports):
            os.close(pipe)
        _order_pipes.difference_update(self._orders)
        for pid in self.running:
            send(-pid, signal.SIGKILL)


def _connect(main: Callable[[], int], orders: int, reports: int) -> int:
    os.dup2(orders, 0)
    os.dup2(reports, 2)
    for pipe in (orders, reports, *_order_pipes):
        os.close(pipe)
    _order_pipes.clear()
    return main()
