"""Samples what a job uses on this node, from a small process of its own, and keeps one record of it up to date."""

from __future__ import annotations

import contextlib
import os
import signal
import sys
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TypeVar

from hpckit.model.units import human_time
from hpckit.node import gauges
from hpckit.node.signals import Signals, fork, send
from hpckit.records import files
from hpckit.records.usage import Alert, GpuUsage, Point, Usage

#: The pause between samples is at least this many times what a sample costs, which bounds it at 0.5 % of a core.
THRIFT = 200
MAX_PAUSE = 30
MAX_POINTS = 120
#: A GPU that is used less than this is idle.
IDLE = 0.03

N = TypeVar("N", int, float)


@dataclass
class Tally:
    usage: Usage
    _network: tuple[int, int] | None = None
    #: For each GPU: the seconds over which its use is known, and its errors before the job.
    _known: dict[str, float] = field(default_factory=dict)
    _errors: dict[str, int] = field(default_factory=dict)

    def add(
        self,
        now: float,
        processes: gauges.Processes | None,
        network: tuple[int, int] | None,
        gpus: Mapping[str, gauges.GpuReading],
        is_last: bool = False,
    ) -> Usage:
        old, self._network = self.usage, self._network or network
        new = replace(old, time=now, gpus=tuple(self._gpu(gpu, gpus.get(gpu.id), now - old.time) for gpu in old.gpus))
        if network and self._network:
            new = replace(new, received=network[0] - self._network[0], sent=network[1] - self._network[1])
        if processes:
            # Counters fall when a process that srun started ends. By the last sample the tasks' memory is gone.
            new = replace(
                new,
                cpu=_most(old.cpu, processes.cpu),
                memory=old.memory if is_last else _most(old.memory, processes.memory),
                largest=old.largest if is_last else _most(old.largest, processes.largest),
                read=_most(old.read, processes.read),
                written=_most(old.written, processes.written),
            )
            uses = [reading.use for reading in gpus.values() if reading.use is not None]
            counters = (new.cpu or 0, processes.memory, new.read or 0, new.written or 0)
            points = (*old.points, Point(round(now, 2), *counters, sum(uses) / len(uses) if uses else None))
            new = replace(new, points=_thinned(points) if len(points) > MAX_POINTS else points)
        self.usage = new
        return new

    def _gpu(self, old: GpuUsage, reading: gauges.GpuReading | None, seconds: float) -> GpuUsage:
        if reading is None:
            return old
        new = replace(old, memory=_most(old.memory, reading.memory), power=_most(old.power, reading.power))
        new = replace(new, temperature=_most(old.temperature, reading.temperature))
        if reading.power is not None:
            new = replace(new, energy=(old.energy or 0) + reading.power * seconds)
        if reading.errors is not None:
            new = replace(new, errors=reading.errors - self._errors.setdefault(old.id, reading.errors))
        if reading.use is not None and seconds > 0:
            known = self._known[old.id] = self._known.get(old.id, 0) + seconds
            idle = ((old.idle or 0) + seconds) * (reading.use < IDLE)
            use = (old.use or 0) + (reading.use - (old.use or 0)) * seconds / known
            new = replace(new, use=use, idle=idle, longest_idle=_most(old.longest_idle, idle))
        return new


def start_sampler(record: Path, node: str, marker: str, gpus: list[str], idle_limit: int) -> int:
    """Gives the sampler's process id. It dies with this process."""
    began = time.time()
    return fork(lambda: _sample(record, Usage(node, began, began, gpus=tuple(map(GpuUsage, gpus))), marker, idle_limit))


@contextlib.contextmanager
def finishing(sampler: int) -> Iterator[None]:
    """Has the sampler take a last sample on the way out."""
    try:
        yield
    finally:
        send(sampler, signal.SIGTERM)
        deadline = time.monotonic() + 2  # a GPU that has failed can hang its driver
        while not os.waitpid(sampler, os.WNOHANG)[0] and time.monotonic() < deadline:
            time.sleep(0.002)


def _sample(record: Path, usage: Usage, marker: str, idle_limit: int) -> int:
    signals, tally, written = Signals(), Tally(usage), 0.0
    for number in (signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, signal.SIG_IGN)  # a task's warning to save
    tally.add(usage.began, None, gauges.read_network(), {})
    processes, alert, gpus = gauges.ProcessGauge(marker.encode()), record.with_suffix(".alert"), None
    processes.adopt(os.getppid())  # if it was forked, the kernel shows the environment of its parent
    pause, alerted = 0.25, False
    while True:
        is_last, before = signals.await_stop(pause), _own_cpu()
        gpus = gpus or gauges.gpu_gauge([] if is_last else [gpu.id for gpu in usage.gpus])
        usage = replace(
            tally.add(time.time(), processes(), gauges.read_network(), gpus(), is_last), overhead=_own_cpu()
        )
        age = usage.time - usage.began
        idle = [gpu for gpu in usage.gpus if (gpu.idle or 0) >= idle_limit]
        with contextlib.suppress(OSError):  # a full disk is for the task to report
            if is_last or usage.time - written > min(age / 10, 60):
                files.publish(record, usage)
                written = usage.time
            if idle:
                since = human_time(min(gpu.idle or 0 for gpu in idle))
                message = f"GPU {','.join(gpu.id for gpu in idle)} on {usage.node} has been idle for {since}"
                files.publish(alert, Alert(message))
                if not alerted:
                    print(f"hpckit: {message}", file=sys.stderr, flush=True)
            elif alerted:
                alert.unlink(missing_ok=True)
        if is_last:
            return 0
        pause, alerted = max(min(max(age / 30, 1), MAX_PAUSE), THRIFT * (_own_cpu() - before) * (age > 1)), bool(idle)


def _own_cpu() -> float:
    children = os.times()
    return time.process_time() + children.children_user + children.children_system


def _most(old: N | None, new: N | None) -> N | None:
    return old if new is None else new if old is None else max(old, new)


def _thinned(points: tuple[tuple[float | None, ...], ...]) -> tuple[tuple[float | None, ...], ...]:
    """Without the point whose neighbours are closest, so that a long job's points stay evenly spread."""
    drop = min(range(1, len(points) - 1), key=lambda i: (points[i + 1][0] or 0) - (points[i - 1][0] or 0))
    return points[:drop] + points[drop + 1 :]
