"""A seeded stream of whole-node jobs. Every way of submitting gets the same one."""

from __future__ import annotations

import random
from collections.abc import Iterator
from dataclasses import dataclass, replace

HOUR = 3600
#: The work that arrives, as a part of what the machine can do. A backlog of so much is there from the start.
LOAD = 0.91
BACKLOG = 1 * HOUR
#: Other users' jobs. Each size is three quarters as common as the one before.
SIZES = tuple(2**power for power in range(10))
WEIGHTS = tuple(0.75**power for power in range(10))
LIMITS = tuple(int(hours * HOUR) for hours in (0.5, 1, 2, 4, 8, 12, 24))
#: The measured jobs come after the machine has had time to fragment.
MEASURED_SIZES = (16, 32, 64, 128, 256)
MEASURED_LIMITS = LIMITS[1:5]
WARM_UP = 8 * HOUR
MEASURED_EVERY = 20 * 60
#: Each such period gets its share of the work, at random times within it.
PERIOD = 4 * HOUR
#: Other jobs go on arriving for so long after the last measured one.
AFTERMATH = 48 * HOUR


@dataclass(frozen=True)
class Arrival:
    """Times are seconds."""

    time: float
    nodes: int
    limit: int
    duration: float
    is_measured: bool = False


def arrivals(seed: int, nodes: int, measured: int) -> list[Arrival]:
    """For a machine of so many nodes, in the order of their times."""
    draw = random.Random(seed)
    jobs = list(_already_running(draw, nodes))
    for job in _evenly_spaced(draw, nodes, measured):
        if job.time <= 0:
            jobs.append(replace(job, time=0))
        else:
            jobs.append(replace(job, time=(job.time // PERIOD + draw.random()) * PERIOD))
    return sorted(jobs, key=lambda job: job.time)


def _evenly_spaced(draw: random.Random, nodes: int, measured: int) -> Iterator[Arrival]:
    """Each job comes when the machine could have done the work of those before it."""
    time, count = float(-BACKLOG), 0
    while time < WARM_UP + measured * MEASURED_EVERY + AFTERMATH:
        if count < measured and time >= WARM_UP + count * MEASURED_EVERY:
            job = _job(draw, MEASURED_SIZES[count % len(MEASURED_SIZES)], draw.choice(MEASURED_LIMITS))
            job = replace(job, is_measured=True)
            count += 1
        else:
            job = _other_job(draw, nodes)
        yield replace(job, time=time)
        time += job.nodes * job.duration / (nodes * LOAD)


def _already_running(draw: random.Random, nodes: int) -> Iterator[Arrival]:
    """What is left of the jobs that one would meet on such a machine. The longer a job, the likelier that is."""
    room = int(nodes * LOAD)
    while room:
        job = _other_job(draw, nodes)
        if job.nodes <= room and draw.random() * max(LIMITS) < job.duration:
            elapsed = int(draw.random() * job.duration)
            yield replace(job, limit=job.limit - elapsed, duration=job.duration - elapsed)
            room -= job.nodes


def _other_job(draw: random.Random, nodes: int) -> Arrival:
    return _job(draw, min(draw.choices(SIZES, WEIGHTS)[0], nodes), draw.choice(LIMITS))


def _job(draw: random.Random, nodes: int, limit: int) -> Arrival:
    """It runs for a tenth of its limit or more, and one job in ten runs to its limit."""
    return Arrival(0, nodes, limit, limit * min(draw.uniform(0.1, 1.1), 1))
