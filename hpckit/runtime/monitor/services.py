"""Starts a task's services, waits until they are ready, and stops them."""

from __future__ import annotations

import os
import socket
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from typing import IO, NoReturn

from hpckit.model.services import Service
from hpckit.model.units import human_time
from hpckit.node.signals import Signals
from hpckit.records.attempt import End, Outcome, Reason
from hpckit.runtime import launch, software
from hpckit.runtime.monitor.agent import STOP_PATIENCE, Agent, Program
from hpckit.runtime.monitor.agents import Agents
from hpckit.runtime.monitor.messages import Event, Order, Report
from hpckit.runtime.monitor.output import Output
from hpckit.runtime.task import Task, service_variable

#: Seconds between two tries at a service, at first and at most.
_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 2
#: bash's exit code for a command that does not exist.
_NOT_FOUND = 127


class Services:
    """They run on the job's first node, in the step's software, and last through the restarts of its ranks."""

    def __init__(self, task: Task, signals: Signals) -> None:
        self._task, self._signals = task, signals
        self._started: dict[str, Agents] = {}
        #: Why the task cannot go on, if a service has ended or was not ready in time.
        self.fault: End | None = None
        #: What the latest `ready` that came to an end has printed.
        self._said = b""

    @property
    def inputs(self) -> list[int]:
        return [descriptor for agents in self._started.values() for descriptor in agents.inputs]

    def start(self) -> None:
        """One after another, so that each can use those before it."""
        task = self._task
        if not task.step.services:
            return
        # Strangers on other nodes cannot reach a service that listens on the loopback.
        host = launch.take_address(task) if task.batch.shape.nodes > 1 else "127.0.0.1"
        ports: set[int] = set()
        while len(ports) < len(task.step.services):
            ports.add(launch.free_port(host))
        addresses = {name: (host, port) for name, port in zip(task.step.services, ports, strict=True)}
        os.environ.update({service_variable(name): f"{host}:{port}" for name, (_, port) in addresses.items()})
        for name, service in task.step.services.items():
            self._started[name] = self._run(partial(self._become, service.run), f"[{name}] ", may_detach=True)
            self._await(name, service, addresses[name])
            if self.fault or self._signals.stopped:
                return

    def poll(self) -> None:
        for name, agents in self._started.items():
            end = _end_of(agents)
            if not self.fault and (end or not agents.running):
                self._fail(f"the service {name} has ended: {end.text if end and end.text else 'it exited'}")

    def stop(self) -> None:
        for agents in reversed(self._started.values()):
            self._end(agents, Order.STOP)
        self._started.clear()

    def _run(self, main: Callable[[], int], prefix: str = "", may_detach: bool = False) -> Agents:
        program = Program(0, main, Output(prefix, None), may_detach=may_detach)
        return Agents([lambda: Agent(program).run()])

    def _become(self, command: str, output: IO[bytes] | None = None) -> NoReturn:
        if output:
            os.dup2(output.fileno(), 1)
            os.dup2(output.fileno(), 2)
        software.set_environment(self._task)
        software.exec_command(self._task, command)

    def _end(self, agents: Agents, order: Order) -> None:
        agents.order(order)
        deadline = time.monotonic() + 3 * STOP_PATIENCE
        while agents.running and time.monotonic() < deadline:
            self._signals.sleep(deadline - time.monotonic(), agents.inputs)
            agents.poll()
        agents.close()

    def _await(self, name: str, service: Service, address: tuple[str, int]) -> None:
        deadline, pause = time.monotonic() + service.timeout, _FIRST_PAUSE
        self._said = b""
        while not (self._passes(name, service.ready, deadline) if service.ready else _takes_connections(address)):
            self._signals.await_stop(pause)
            self.poll()
            if self.fault or self._signals.stopped:
                return
            if time.monotonic() > deadline:
                self._show_what_ready_said(name)
                lack = "its `ready` still fails" if service.ready else f"nothing listens on its port, {address[1]}"
                self._fail(f"the service {name} is not ready after {human_time(service.timeout)}: {lack}")
                return
            pause = min(pause * 1.5, _LONGEST_PAUSE)
        print(f"hpckit: the service {name} is ready at {address[0]}:{address[1]}", file=sys.stderr, flush=True)

    def _passes(self, name: str, command: str, deadline: float) -> bool:
        """Its output is held back, since it is expected to fail many times."""
        with tempfile.TemporaryFile() as output:
            probe, end = self._run(partial(self._become, command, output)), None
            while not end and probe.running and time.monotonic() < deadline:
                if self.fault or self._signals.stopped:
                    break
                self._signals.sleep(deadline - time.monotonic(), [*probe.inputs, *self.inputs])
                self.poll()
                end = _end_of(probe)
            self._end(probe, Order.KILL)
            if end is None:
                return False
            output.seek(0)
            self._said = output.read()
        if end.code == _NOT_FOUND:
            self._show_what_ready_said(name)
            self._fail(f"the `ready` of the service {name} names a program that {launch.this_node()} does not have")
        return end.outcome is Outcome.SUCCEEDED

    def _show_what_ready_said(self, name: str) -> None:
        output = Output(f"[{name} ready] ", None)
        output.add(self._said)
        output.close()

    def _fail(self, message: str) -> None:
        self.fault = End(Outcome.FAILED, time.time(), Reason.SERVICE, message)


def _end_of(agents: Agents) -> Report | None:
    return next((report for report in agents.poll() if report.event is Event.ENDED), None)


def _takes_connections(address: tuple[str, int]) -> bool:
    try:
        socket.create_connection(address, timeout=1).close()
    except OSError:
        return False
    return True
