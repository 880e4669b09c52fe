"""Starts a task's services, waits until they are ready, and stops them."""

from __future__ import annotations

import os
import socket
import sys
import time
from functools import partial
from typing import NoReturn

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


class Services:
    """They run on the job's first node, in the step's software, and last through the restarts of its ranks."""

    def __init__(self, task: Task, signals: Signals) -> None:
        self._task, self._signals = task, signals
        self._started: dict[str, Agents] = {}
        #: Why the task cannot go on, if a service has ended or was not ready in time.
        self.fault: End | None = None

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
            self._started[name] = self._run(service.run, Output(f"[{name}] ", None), may_detach=True)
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

    def _run(self, command: str, output: Output, may_detach: bool = False) -> Agents:
        program = Program(0, partial(self._become, command), output, may_detach=may_detach)
        return Agents([lambda: Agent(program).run()])

    def _become(self, command: str) -> NoReturn:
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
        while not (self._passes(service.ready, deadline) if service.ready else _takes_connections(address)):
            self._signals.await_stop(pause)
            self.poll()
            if self.fault or self._signals.stopped:
                return
            if time.monotonic() > deadline:
                lack = "its `ready` still fails" if service.ready else f"nothing listens on its port, {address[1]}"
                self._fail(f"the service {name} is not ready after {human_time(service.timeout)}: {lack}")
                return
            pause = min(pause * 1.5, _LONGEST_PAUSE)
        print(f"hpckit: the service {name} is ready at {address[0]}:{address[1]}", file=sys.stderr, flush=True)

    def _passes(self, command: str, deadline: float) -> bool:
        """Its output is dropped, since it is expected to fail many times."""
        probe, end = self._run(f"exec >/dev/null 2>&1; {command}", Output("", None)), None
        while not end and probe.running and time.monotonic() < deadline and not (self.fault or self._signals.stopped):
            self._signals.sleep(deadline - time.monotonic(), [*probe.inputs, *self.inputs])
            self.poll()
            end = _end_of(probe)
        self._end(probe, Order.KILL)
        return end is not None and end.outcome is Outcome.SUCCEEDED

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
