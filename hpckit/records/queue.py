"""Jobs, as a back end reports them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from enum import StrEnum

#: The reason of a cancelled job that no user cancelled.
BY_SLURM = "CancelledBySlurm"
#: Slurm's reason for a job whose parent did not end as the dependency demands.
NEVER_SATISFIED = "DependencyNeverSatisfied"
#: The reason of a job that waits inside its group's job.
IN_GROUP = "InGroup"


class JobState(StrEnum):
    PENDING = "pending"
    RUNNING = "running"
    COMPLETED = "completed"
    FAILED = "failed"
    CANCELLED = "cancelled"
    TIMEOUT = "timeout"
    OUT_OF_MEMORY = "out_of_memory"
    NODE_FAILURE = "node_failure"
    PREEMPTED = "preempted"
    #: The controller died before it had saved the job.
    LOST = "lost"
    #: It has ended, and nobody knows how any more.
    FORGOTTEN = "forgotten"


@dataclass(frozen=True)
class Job:
    """A job, or one job of an array."""

    id: str
    index: int
    name: str
    state: JobState
    reason: str = ""
    nodes: str = ""
    #: When it started, or is expected to.
    start: str = ""
    #: The log that says why it never ran, if that is not its own.
    log: str = ""
    #: One that waits may have several, with commas between them.
    partition: str = ""
    #: It waits at a limit that it is over by itself, so it can never start.
    is_stuck: bool = False

    @property
    def alive(self) -> bool:
        return self.state in (JobState.PENDING, JobState.RUNNING)

    @property
    def may_run(self) -> bool:
        return self.alive and not self.is_stuck

    @property
    def failed_to_launch(self) -> bool:
        """Slurm puts such a job back in the queue and holds it for good, unless it has `--no-requeue`."""
        return self.state is JobState.PENDING and self.reason.endswith("requeued held")


@dataclass(frozen=True)
class SharedAnswer:
    """One answer of the back end, kept so that many watchers make one query."""

    time: float
    #: By token, for every batch that had its receipt before the question was asked.
    jobs: Mapping[str, tuple[Job, ...]] = field(default_factory=dict)
    #: Since when the answer has been the same.
    since: float = 0.0

    def serves(self, now: float, interval: float) -> bool:
        """While nothing changes the interval grows, up to ten times."""
        return 0 <= now - self.time < min(max((self.time - (self.since or self.time)) / 10, interval), 10 * interval)

    def followed_by(self, answer: SharedAnswer) -> SharedAnswer:
        if self._states() == answer._states():
            return replace(answer, since=self.since or self.time)
        return answer

    def _states(self) -> dict[str, list[JobState]]:
        return {token: [job.state for job in jobs] for token, jobs in self.jobs.items()}
