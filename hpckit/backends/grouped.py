"""Slurm, with the inner jobs of one run's groups shown as jobs of their own."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from hpckit.backends.base import Backend, Estimate, JobRequest, Submission, token_of
from hpckit.records import files, groups
from hpckit.records.batch import Dependency
from hpckit.records.groups import CLOSING, Host, HostDir, InnerStates, inner_id, is_inner, slurm_id
from hpckit.records.layout import RunDir
from hpckit.records.queue import IN_GROUP, NEVER_SATISFIED, Job, JobState

if TYPE_CHECKING:
    from hpckit.model.site import Site


@dataclass
class GroupedBackend:
    slurm: Backend
    run: RunDir

    def site(self) -> Site:
        return self.slurm.site()

    def estimate(self, request: JobRequest) -> Estimate | None:
        return self.slurm.estimate(request)

    def submit(self, submission: Submission) -> str:
        """Slurm can only wait for the whole host of an inner job. The task then checks its parents' records."""
        waits = [(Dependency.ANY, slurm_id(job)) if is_inner(job) else (kind, job) for kind, job in submission.waits]
        return self.slurm.submit(replace(submission, waits=tuple(dict.fromkeys(waits))))

    def jobs(self, known: Collection[str] = (), expected: Mapping[str, str] | None = None) -> list[Job]:
        """The hosts' files are read after Slurm has answered, so all that an ended host wrote is seen."""
        jobs = self.slurm.jobs({slurm_id(job) for job in known}, self._as_slurm_knows(expected or {}))
        by_token = {token_of(job): job for job in jobs}
        for folder in groups.all_hosts(self.run):
            record = files.read_intact(folder.record, Host)
            host = by_token.get(record.token) if record else None
            job = folder.job()
            if host:
                jobs += inner_jobs(folder, host)
            elif job:
                found = inner_jobs(folder, Job(job, 0, "", JobState.FORGOTTEN))
                jobs += (inner for inner in found if inner.state is not JobState.FORGOTTEN)
        return jobs

    def past(self, ids: Collection[str], since: float) -> list[Job]:
        jobs = self.slurm.past({slurm_id(job) for job in ids}, since)
        by_id = {job.id: job for job in jobs}
        for folder in groups.all_hosts(self.run):
            host = by_id.get(folder.job() or "")
            if host and host.alive:
                host = replace(host, state=JobState.LOST)  # the queue does not have it, and accounting saw no end
            if host:
                jobs += inner_jobs(folder, host)
        return jobs

    def failed_node(self, job: str, index: int | None) -> str | None:
        return self.slurm.failed_node(slurm_id(job), None if is_inner(job) else index)

    def memory(self) -> float:
        return self.slurm.memory()

    def cancel(self, jobs: Sequence[tuple[str, int | None]]) -> None:
        """Slurm is told first, since on a full disk the rest fails."""
        plain = [(job, index) for job, index in jobs if not is_inner(job)]
        if plain:
            self.slurm.cancel(plain)
        hosts = {slurm_id(job) for job, _ in jobs if is_inner(job)} - {job for job, _ in plain}
        for folder in groups.all_hosts(self.run) if hosts else ():
            host = folder.job()
            if host and host in hosts:
                self._cancel_within(folder, host, jobs)

    def confine(self, job: str, exclude: str, switches: str | None = None) -> None:
        self.slurm.confine(job, exclude, switches)

    def close(self) -> None:
        self.slurm.close()

    def _as_slurm_knows(self, expected: Mapping[str, str]) -> dict[str, str]:
        """With its host in place of each inner job."""
        tokens = {job: token for job, token in expected.items() if not is_inner(job)}
        hosts = {slurm_id(job) for job in expected if is_inner(job)}
        for folder in groups.all_hosts(self.run) if hosts else ():
            job, record = folder.job(), files.read_intact(folder.record, Host)
            if job and job in hosts and record:
                tokens[job] = record.token
        return tokens

    def _cancel_within(self, folder: HostDir, host: str, jobs: Sequence[tuple[str, int | None]]) -> None:
        """A host that is still queued, and has nothing left to run, is cancelled too."""
        postings = groups.read_postings(folder)
        places = {inner_id(host, place): place for place in range(len(postings))}
        for job, index in jobs:
            if job in places:
                files.mark(folder.cancellation(places[job], index))
        is_wanted = any(job.alive for job in inner_jobs(folder, Job(host, 0, "", JobState.PENDING)))
        if is_wanted or folder.tenure.exists():
            return
        if CLOSING in postings or files.claim(folder.posting(len(postings)), CLOSING):
            self.slurm.cancel([(host, None)])


def inner_jobs(folder: HostDir, host: Job) -> Iterator[Job]:
    """The closing is read before the states, which are complete by the time that it is there."""
    postings = groups.read_postings(folder)
    names = folder.names()
    recorded = [files.read_intact(folder.states(place), InnerStates) for place in range(len(postings))]
    has_worked = any(recorded)
    for place, posting in enumerate(postings):
        own = recorded[place] or InnerStates((JobState.PENDING,) * posting.jobs)
        unsatisfied = set(own.unsatisfied)
        for index, state in enumerate(own.states):
            job = Job(inner_id(host.id, place), index, posting.name, state)
            if index in unsatisfied:
                yield replace(job, reason=NEVER_SATISFIED)
            elif state is JobState.RUNNING:
                yield _running(job, host)
            elif state is not JobState.PENDING:
                yield job
            elif folder.is_cancelled(place, index, names):
                yield replace(job, state=JobState.CANCELLED)
            elif CLOSING in postings or _passes_on(host, has_worked or place > 0):
                yield replace(job, state=JobState.PREEMPTED)  # which releases its tasks, at no cost to them
            else:
                yield _waiting(job, host, folder)


def _running(job: Job, host: Job) -> Job:
    if host.alive:
        return job
    if host.state is JobState.TIMEOUT:
        return replace(job, state=JobState.PREEMPTED)  # the limit was the host's, and not its own
    if host.state is JobState.COMPLETED:
        return replace(job, state=JobState.FAILED)
    return replace(job, state=host.state)


def _passes_on(host: Job, is_blameless: bool) -> bool:
    """Whether a job that has not started is to go to another host.

    A host that died before it ran anything would do so again. Its first posting fails for that, so that the run ends.
    """
    return is_blameless and not host.alive and host.state not in (JobState.CANCELLED, JobState.FORGOTTEN)


def _waiting(job: Job, host: Job, folder: HostDir) -> Job:
    if host.state is JobState.PENDING:
        return replace(job, reason=host.reason, start=host.start, is_stuck=host.is_stuck)
    if host.state is JobState.RUNNING:
        return replace(job, reason=IN_GROUP)
    if host.state is JobState.CANCELLED:
        return replace(job, state=host.state)
    return replace(job, state=host.state, log=str(folder.job_log(0)))
