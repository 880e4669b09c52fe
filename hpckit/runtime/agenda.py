"""Which of a host's inner jobs start when, and on which nodes and GPUs. It reads no file and no clock."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from hpckit.planning.hosting import amount_of
from hpckit.records.batch import Batch, Dependency, Shape, Wait, parse_attempt_name
from hpckit.records.queue import JobState

#: Seconds before the host's limit by which its inner jobs have ended, so that it can hand the rest on.
HANDOVER = 15


@dataclass(frozen=True)
class Seat:
    """What an inner job has of its host. Nodes and GPUs are given by their places in the host's lists."""

    nodes: tuple[int, ...]
    gpus: tuple[int, ...]
    deadline: float


@dataclass(eq=False)
class Gate:
    """Jobs that others wait for. Many may share one."""

    jobs: list[InnerJob]
    needs_success: bool
    #: So many of them have passed.
    _passed: int = 0

    def verdict(self) -> bool | None:
        """Whether the jobs behind it may start; None while that is open."""
        while self._passed < len(self.jobs):
            state = self.jobs[self._passed].state
            if state in (JobState.PENDING, JobState.RUNNING):
                return None
            if self.needs_success and state is not JobState.COMPLETED:
                return False
            self._passed += 1
        return True


@dataclass(eq=False)
class InnerJob:
    #: That of its posting, and its own in the batch's array.
    place: int
    index: int
    batch: Batch
    throttle: int | None = None
    gates: list[Gate] = field(default_factory=list)
    state: JobState = JobState.PENDING
    #: Whether it was given up because a job before it failed.
    is_unsatisfied: bool = False
    seat: Seat | None = None


@dataclass
class Agenda:
    shape: Shape
    deadline: float
    #: By the place of their posting.
    arrays: dict[int, list[InnerJob]] = field(default_factory=dict)
    _has_started: bool = False

    def add(self, place: int, batch: Batch, parents: Mapping[str, str], throttle: int | None = None) -> None:
        """`parents` has the step behind each label of `batch.parents`.

        What the batch waits for outside this host had ended before the host started.
        """
        jobs = [InnerJob(place, index, batch, throttle) for index in range(batch.jobs)]
        posted = {(array[0].batch.step, array[0].batch.number): array for array in self.arrays.values()}
        for wait in batch.waits:
            if (wait.step, wait.number) in posted:
                labels = [label for label, step in parents.items() if step == wait.step]
                _put_behind(jobs, wait, posted[wait.step, wait.number], labels)
        self.arrays[place] = jobs

    def jobs(self, state: JobState) -> list[InnerJob]:
        return [job for array in self.arrays.values() for job in array if job.state is state]

    def step(self, now: float) -> Iterator[InnerJob]:
        """Seat the jobs that can start, give up those that never can, and give both. Parents come first.

        A job starts only if it can have all its time. The first ones start anyway, so that every host does something.
        """
        running, is_first = self.jobs(JobState.RUNNING), not self._has_started
        counts = Counter(job.place for job in running)
        without_room: set[int] = set()
        for job in self.jobs(JobState.PENDING):
            verdicts = {gate.verdict() for gate in job.gates}
            if False in verdicts:
                job.state, job.is_unsatisfied = JobState.CANCELLED, True
                yield job
                continue
            has_time = is_first or now + job.batch.shape.time + HANDOVER <= self.deadline
            if None in verdicts or not has_time or job.place in without_room or counts[job.place] == job.throttle:
                continue
            last = self.deadline if is_first else self.deadline - HANDOVER
            whole_minutes = -(-job.batch.shape.time // 60) * 60  # as Slurm would give it
            job.seat = self._seat(job.batch.shape, running, min(now + whole_minutes, last))
            if job.seat is None:
                without_room.add(job.place)
                continue
            job.state, self._has_started = JobState.RUNNING, True
            running.append(job)
            counts[job.place] += 1
            yield job

    def _seat(self, shape: Shape, running: Sequence[InnerJob], deadline: float) -> Seat | None:
        """Ranks and Dask workers see all that the host has on their nodes, so they have those to themselves."""
        tenants = [[job for job in running if job.seat and node in job.seat.nodes] for node in range(self.shape.nodes)]
        if shape.launch != "single":
            if any(tenants[: shape.nodes]):
                return None
            return Seat(tuple(range(shape.nodes)), tuple(range(self.shape.gpus_per_node)), deadline)
        held, needed = amount_of(self.shape), amount_of(shape)
        for node, others in enumerate(tenants):
            if any(job.batch.shape.launch != "single" for job in others):
                continue
            used = map(sum, zip(needed, *(amount_of(job.batch.shape) for job in others), strict=True))
            if all(amount <= limit for amount, limit in zip(used, held, strict=True)):
                taken = {gpu for job in others if job.seat for gpu in job.seat.gpus}
                free = [gpu for gpu in range(held.gpus) if gpu not in taken]
                return Seat((node,), tuple(free[: needed.gpus]), deadline)
        return None


def _put_behind(jobs: Sequence[InnerJob], wait: Wait, parents: list[InnerJob], labels: Sequence[str]) -> None:
    """A job of one task waits only for the jobs whose results it consumes, which Slurm could not do."""
    batch, share = jobs[0].batch, parents[0].batch.share
    needs_success = wait.kind is not Dependency.ANY
    if batch.packed or len(batch.keys) != batch.jobs or share is None or not labels:
        whole = Gate(parents, needs_success)
        for job in jobs:
            job.gates.append(whole)
        return
    for pins in (batch.parents[label] for label in labels):
        gates = []
        for names in pins.attempts:
            attempts = map(parse_attempt_name, names)
            own = [parents[position // share] for number, position in attempts if number == wait.number]
            gates.append(Gate(own, needs_success or share == 1))
        for job in jobs:
            job.gates.append(gates[pins.groups[job.index]])
