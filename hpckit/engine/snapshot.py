"""What a back end said of a run's jobs at one moment, as plain data."""

from __future__ import annotations

from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass, field, replace

from hpckit.model.errors import UnreachableError
from hpckit.records.entry import Attempt, Entry
from hpckit.records.queue import Job, JobState


@dataclass(frozen=True)
class EndedJob:
    """A job that has left attempts without an end, with all that could be learnt of it."""

    job: Job
    #: The last line of its log; None if it wrote none.
    last_line: str | None
    #: Which of its several nodes has failed.
    failed_node: str | None = None


@dataclass(frozen=True)
class Queue:
    #: By token.
    jobs: Mapping[str, Sequence[Job]] = field(default_factory=dict)
    #: The tokens of the batches that had a job before the question was asked. Only for those does absence mean an end.
    covered: Set[str] = frozenset()
    #: When this process asked; None if it did not, or took another's answer.
    asked: float | None = None
    #: By token and index.
    ended: Mapping[tuple[str, int], EndedJob] = field(default_factory=dict)
    #: The processes that claimed a batch, left no receipt, and are known to have died.
    dead_owners: Set[str] = frozenset()
    #: Why the back end could not be asked, if so.
    unreachable: UnreachableError | None = None

    def unanswered(self, error: UnreachableError) -> Queue:
        return replace(self, unreachable=error)

    def jobs_of(self, entry: Entry) -> Sequence[Job]:
        return self.jobs.get(entry.batch.token, ())

    def job_of(self, attempt: Attempt) -> Job | None:
        """The job that has the attempt, or is next to take it."""
        share, jobs = attempt.entry.batch.share, self.jobs_of(attempt.entry)
        if share is None:
            return min(jobs, key=lambda job: job.state is not JobState.RUNNING, default=None)
        index = attempt.position // share
        if index < len(jobs) and jobs[index].index == index:
            return jobs[index]
        return next((job for job in jobs if job.index == index), None)
