"""What a job used on one node. None always means that it could not be measured."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple


@dataclass(frozen=True)
class GpuUsage:
    id: str
    #: The mean, from 0 to 1.
    use: float | None = None
    #: Peaks, in bytes, degrees Celsius and watts.
    memory: int | None = None
    temperature: float | None = None
    power: float | None = None
    #: Joules.
    energy: float | None = None
    #: Uncorrected memory errors during the job.
    errors: int | None = None
    #: Seconds for which it has been idle now, and at the longest.
    idle: float | None = None
    longest_idle: float | None = None


class Point(NamedTuple):
    """Counters run from the job's start."""

    time: float
    cpu: float
    memory: int
    read: int
    written: int
    gpu: float | None


@dataclass(frozen=True)
class Usage:
    node: str
    began: float
    #: The time of the last sample.
    time: float
    #: Seconds, and the peak in bytes, summed over the job's processes.
    cpu: float | None = None
    memory: int | None = None
    #: The peak of its largest process.
    largest: int | None = None
    #: Bytes that the processes read and wrote, whatever the filesystem and its cache did.
    read: int | None = None
    written: int | None = None
    #: Bytes through the whole node's interfaces, since the kernel does not count them by job.
    received: int | None = None
    sent: int | None = None
    gpus: tuple[GpuUsage, ...] = ()
    #: Each is a Point.
    points: tuple[tuple[float | None, ...], ...] = ()
    #: The sampler's own CPU seconds.
    overhead: float = 0.0


@dataclass(frozen=True)
class Alert:
    message: str
