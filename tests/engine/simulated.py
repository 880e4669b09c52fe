"""A back end that lives in one process. It passes the same contract suite as the real ones."""

import itertools
import time
from dataclasses import dataclass, replace

from hpckit.backends.base import BusyError, RefusedError, Submission
from hpckit.model.errors import UnreachableError
from hpckit.model.site import Gres, Hardware, Node, Partition, Site
from hpckit.records.queue import NEVER_SATISFIED, Job, JobState


@dataclass
class SimulatedJob:
    job: Job
    submission: Submission
    begin: float
    process: object = None


class SimulatedBackend:
    """`launch(job)` starts a job's script, and gives something with `poll()` and `kill()`, as a Popen has.

    `in_job()` says whether the caller runs on a compute node.
    """

    def __init__(self, profile, launch, on_call=lambda: None, in_job=lambda: False, now=time.time):
        self.profile, self.launch, self.on_call = profile, launch, on_call
        self.in_job, self.now = in_job, now
        #: What jobs have tried to submit, at a site that forbids it.
        self.refused = []
        self.all = []
        self.max_array, self.max_jobs = 1000, None
        self.ids = itertools.count(1)
        #: Faults for the next submissions: "reply" loses the answer, "request" loses the job.
        self.losses = []

    def site(self):
        hardware = Hardware(1, 1 << 34, (Gres(name="gpu", model="a100", count=1),))
        nodes = {name: Node(name, hardware) for name in (f"n{number}" for number in range(40))}
        partitions = (Partition("all", tuple(nodes), True),)
        limits = {"max_array": self.max_array, "max_jobs": self.max_jobs}
        return Site("slurm", "simulated", self.profile, nodes=nodes, partitions=partitions, **limits)

    def estimate(self, request):
        return None

    def submit(self, submission):
        self.on_call()
        if self.in_job() and not self.profile.submit_from_nodes:
            self.refused.append(submission)
            raise RefusedError("Access/permission denied", "Submit from a login node.")
        if self.max_jobs and sum(own.job.alive for own in self.all) + submission.request.jobs > self.max_jobs:
            raise BusyError("QOSMaxSubmitJobPerUserLimit", "Wait for some jobs to end.")
        delays = [int(own.value.removeprefix("now+")) for own in submission.request.directives if own.name == "begin"]
        begin = self.now() + sum(delays)
        loss = self.losses.pop() if self.losses else None
        job_id, name = str(next(self.ids)), f"{submission.request.name}.{submission.token}"
        if loss != "request":
            indices = range(submission.request.jobs)
            self.all += [SimulatedJob(Job(job_id, i, name, JobState.PENDING), submission, begin) for i in indices]
        self.on_call()
        if loss:
            raise UnreachableError("the controller did not answer")
        return job_id

    def jobs(self, known=(), expected=None):
        self.on_call()
        self.schedule()
        answer = [own.job for own in self.all]
        self.on_call()
        return answer

    def past(self, ids, since):
        return []

    def failed_node(self, job, index):
        return None

    def memory(self):
        return 0

    def cancel(self, jobs):
        self.on_call()
        for own in self.all:
            if own.job.alive and ((own.job.id, None) in jobs or (own.job.id, own.job.index) in jobs):
                self.end(own, JobState.CANCELLED)

    def confine(self, job, exclude, switches=None):
        """Nodes play no part here."""

    def close(self):
        """Its jobs need nothing of the caller."""

    def end(self, own, state, reason="", kill=True):
        own.job = replace(own.job, state=state, reason=reason)
        if own.process and kill:
            own.process.kill()

    def running(self):
        return [own for own in self.all if own.job.state is JobState.RUNNING]

    def schedule(self):
        """Note the jobs that have ended, and start those whose dependencies are met."""
        for own in self.running():
            if (code := own.process.poll()) is not None:
                self.end(own, JobState.FAILED if code else JobState.COMPLETED)
        for own in self.all:
            if own.job.state is JobState.PENDING and not own.job.reason.endswith("held"):
                met = {self._is_met(kind, parent, own.job.index) for kind, parent in own.submission.waits}
                if False in met:
                    self.end(own, JobState.CANCELLED, NEVER_SATISFIED)
                elif None not in met and own.begin <= self.now() and not self._is_throttled(own):
                    own.job = replace(own.job, state=JobState.RUNNING)
                    own.process = self.launch(own)

    def _is_throttled(self, own):
        throttle = own.submission.request.throttle
        return throttle is not None and sum(other.job.id == own.job.id for other in self.running()) >= throttle

    def _is_met(self, kind, parent, index):
        """None while that is open."""
        jobs = [own.job for own in self.all if own.job.id == parent and (kind != "aftercorr" or own.job.index == index)]
        if any(job.alive for job in jobs):
            return None
        return kind == "afterany" or all(job.state is JobState.COMPLETED for job in jobs) != (kind == "afternotok")
