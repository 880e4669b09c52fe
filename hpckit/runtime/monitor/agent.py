"""An agent: it runs one program, passes its output on, carries out its monitor's orders, and leaves no process."""

from __future__ import annotations

import contextlib
import os
import signal
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import psutil

from hpckit.node import health, processes, stacks
from hpckit.node.children import describe_exit
from hpckit.node.signals import Signals, adopt_orphans, fork, run_program
from hpckit.node.stacks import Frozen
from hpckit.records import files
from hpckit.records.attempt import End, Outcome, Reason
from hpckit.runtime.launch import this_node
from hpckit.runtime.monitor.messages import Event, Order, Report
from hpckit.runtime.monitor.output import Output

_ORDERS, _REPORTS = 0, 2
#: Seconds between TERM and KILL, and for a Python to print its stack.
STOP_PATIENCE = 5
DUMP_PATIENCE = 3


@dataclass
class Program:
    index: int
    main: Callable[[], int]
    output: Output
    #: Each is given its process. The first tells it to save, and the second that its job is ending.
    warn: Callable[[int], None] = lambda pid: None
    terminate: Callable[[int], None] = lambda pid: None
    #: What to do if Slurm signals the agent, which it does before a preemption.
    on_signal: Callable[[int], None] = lambda pid: None
    #: Where it may say why it does not succeed.
    fault_file: Path | None = None
    #: The seconds between two reports that it has printed; None for no reports.
    print_interval: float | None = None
    #: Whether it lasts for as long as any process that it has started, as a server that detaches itself does.
    may_detach: bool = False


@dataclass
class Agent:
    program: Program
    signals: Signals = field(default_factory=Signals)
    _pid: int = 0
    _code: int | None = None
    #: The descriptors that are still open.
    _inputs: dict[int, Callable[[bytes], None]] = field(default_factory=dict)
    _output: int = -1
    #: The children that it had before, such as a sampler.
    _others: frozenset[int] = frozenset()
    _done: set[str] = field(default_factory=set)
    _told_at: float = 0.0
    _kill_at: float | None = None
    _frozen: Frozen | None = None

    def run(self) -> int:
        """It gives 0 whatever the program does, so that srun leaves it to the monitor to end the other ranks."""
        adopt_orphans()
        self._others = frozenset(child.pid for child in processes.children_of(os.getpid()))
        counter = health.oom_counter()
        kills = health.oom_kills(counter)
        self._start()
        self._report(Event.STARTED)
        while self._is_alive():
            self._turn(1 if self._kill_at or self._code is not None else None)
        self._drain()
        self._send(self._ended(health.oom_kills(counter) > kills))
        while processes.kill_all_below(os.getpid(), self._others):  # a GPU's memory is free only once they are gone
            self.signals.sleep(0.05)
        self.program.output.close()
        return 0

    def _start(self) -> None:
        self._output, sink = os.pipe()

        def main() -> int:
            os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
            os.dup2(sink, 1)
            os.dup2(sink, 2)
            os.close(sink)
            os.close(self._output)
            signal.signal(signal.SIGUSR1, signal.SIG_DFL)
            return run_program(self.program.main, is_whole=True)

        self._pid = fork(main)
        os.close(sink)
        self._inputs = {self._output: self._take_output, _ORDERS: self._take_orders}

    def _is_alive(self) -> bool:
        with contextlib.suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if ended[0] == self._pid:
                    self._code = os.waitstatus_to_exitcode(ended[1])
        if self._code == 0 and self.program.may_detach:
            return bool(processes.children_of(os.getpid(), self._others))
        return self._code is None

    def _turn(self, timeout: float | None) -> None:
        for descriptor in self.signals.sleep(timeout, self._inputs):
            self._read(descriptor)
        if self.signals.stopped and self._is_first(Event.SIGNALLED):
            self._report(Event.SIGNALLED)
            self.program.on_signal(self._pid)
        if self._kill_at and time.monotonic() >= self._kill_at:
            processes.kill_all_below(os.getpid(), self._others)

    def _read(self, descriptor: int) -> None:
        take = self._inputs.get(descriptor)
        if take:
            block = os.read(descriptor, 1 << 16)
            if not block:
                del self._inputs[descriptor]
            take(block)

    def _drain(self) -> None:
        """What is in the pipe now. A process in the background may hold it open, and go on printing."""
        for _ in range(64):
            if self._output not in self._inputs or not self.signals.sleep(0, [self._output]):
                return
            self._read(self._output)

    def _take_output(self, block: bytes) -> None:
        self.program.output.add(block)
        interval = self.program.print_interval
        if block and interval and time.monotonic() - self._told_at > interval:
            self._told_at = time.monotonic()
            self._report(Event.PRINTED)

    def _take_orders(self, block: bytes) -> None:
        """They end if the monitor has died."""
        actions: dict[Order, Callable[[], None]] = {
            Order.WARN: partial(self.program.warn, self._pid),
            Order.TERMINATE: partial(self.program.terminate, self._pid),
            Order.FREEZE: self._freeze,
            Order.DUMP: self._dump,
            Order.STOP: self._stop,
            Order.KILL: self._kill,
        }
        for order in map(Order, block.decode().split() or [Order.KILL]):
            if self._is_first(order):
                actions[order]()

    def _is_first(self, what: str) -> bool:
        is_first = what not in self._done
        self._done.add(what)
        return is_first

    def _stop(self) -> None:
        for child in processes.children_of(os.getpid(), self._others):
            processes.warn(child.pid, signal.SIGTERM)
        self._kill_at = time.monotonic() + STOP_PATIENCE

    def _kill(self) -> None:
        self._kill_at = time.monotonic()

    def _freeze(self) -> None:
        self._frozen = Frozen.freeze(self._pid)
        ending = self.program.output.ending()
        self._report(Event.FROZEN, text=ending.error, age=ending.age, is_victim=ending.has_lost_a_peer)

    def _dump(self) -> None:
        frozen = self._frozen
        if frozen is None:
            return
        position = frozen.position(self._take_stack(frozen.main, "its stack follows"))
        # A data loader's worker may be the one that hangs.
        deadline = time.monotonic() + DUMP_PATIENCE
        for helper in () if position.is_in_collective else frozen.helpers:
            if time.monotonic() < deadline:
                self._take_stack(helper, f"the stack of its child {helper.pid} follows")
        self._report(Event.STACK, text=position.words, digest=position.digest, is_victim=position.is_in_collective)
        self._kill()

    def _take_stack(self, process: psutil.Process, heading: str) -> str:
        """Gives what a Python printed as it died; "" for any other program."""
        output = self.program.output
        if not processes.is_program_in_python(process):
            return ""
        self._drain()
        output.add(f"hpckit: {heading}\n".encode() + stacks.ask_py_spy(process))
        output.forget()
        stacks.abort(process)
        deadline = time.monotonic() + DUMP_PATIENCE
        while processes.is_running(process) and time.monotonic() < deadline:
            for descriptor in self.signals.sleep(0.02, {self._output} & self._inputs.keys()):
                self._read(descriptor)
        self._drain()
        return output.recent

    def _ended(self, lost_a_process_to_memory: bool) -> Report:
        report, fault = self._new_report(Event.ENDED), self._take_fault()
        if not self._code and fault is None:
            return report
        ending = self.program.output.ending()
        is_fatal = abs(self._code or 0) % 128 in (signal.SIGSEGV, signal.SIGBUS, signal.SIGABRT, signal.SIGFPE)
        report = replace(
            report,
            code=self._code or 0,
            outcome=Outcome.FAILED,
            reason=Reason.ERROR,
            text=ending.error or describe_exit(self._code or 0, is_shell=True),
            has_crashed=bool(ending.error) or is_fatal,
            age=ending.age,
            is_victim=ending.has_lost_a_peer,
        )
        if fault:
            report = replace(report, outcome=fault.outcome, reason=fault.reason, text=fault.message)
        if ending.has_broken_gpu:
            return replace(report, reason=Reason.GPU, is_victim=False)
        if lost_a_process_to_memory and not report.is_victim and self._kill_at is None:
            return replace(report, reason=Reason.OUT_OF_MEMORY)
        return report

    def _take_fault(self) -> End | None:
        path = self.program.fault_file
        if path is None:
            return None
        fault = files.read_intact(path, End)
        path.unlink(missing_ok=True)
        return fault

    def _new_report(self, event: Event) -> Report:
        return Report(event, self.program.index, this_node(), os.environ.get("HPCKIT_GPU"))

    def _report(self, event: Event, **fields: object) -> None:
        self._send(replace(self._new_report(event), **fields))  # type: ignore[arg-type]

    def _send(self, report: Report) -> None:
        with contextlib.suppress(OSError):  # the monitor has died, and the end of its orders will say so
            os.write(_REPORTS, report.line())
