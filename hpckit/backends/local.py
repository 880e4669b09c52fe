"""Runs jobs as processes of this machine.

The submitting process is the scheduler: it starts what is ready whenever it is asked for its jobs. Each job is also
a file, so that another shell can see and cancel it.
"""

from __future__ import annotations

import contextlib
import os
import signal
import socket
import subprocess
import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from hpckit.backends import process
from hpckit.backends.base import PLACE_VARIABLES, Estimate, JobRequest, Submission
from hpckit.model.errors import UnreachableError
from hpckit.model.profile import Profile
from hpckit.model.site import Gres, Hardware, Node, Partition, Site
from hpckit.records import files
from hpckit.records.queue import NEVER_SATISFIED, Job, JobState
from hpckit.system.cpus import usable_cpus
from hpckit.system.durable import is_disk_full

#: Seconds between asking a job to stop and killing it.
KILL_WAIT = 10


@dataclass(frozen=True)
class _Listing:
    job: Job
    #: The job's process once it runs; until then, the scheduler's.
    process: str


@dataclass
class _Local:
    job: Job
    submission: Submission
    child: subprocess.Popen[bytes] | None = None
    gpus: tuple[str, ...] = ()
    stopped: float | None = None


def local_gpus() -> list[str]:
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return [gpu for gpu in visible.split(",") if gpu not in ("", "-1")]
    return [str(index) for index in range(len(files.list_folder(Path("/proc/driver/nvidia/gpus"))))]


class LocalBackend:
    def __init__(self, profile: Profile, folder: Path | None) -> None:
        self.profile = profile
        self.folder = folder or Path(os.devnull)
        self.own: dict[str, list[_Local]] = {}

    def site(self) -> Site:
        if self.profile.allocation:
            from hpckit.backends.slurm.client import SlurmBackend

            return SlurmBackend(self.profile).granted(self.profile.allocation)
        name = socket.gethostname()
        memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
        hardware = Hardware(usable_cpus(), memory, (Gres("gpu", "", len(local_gpus())),))
        partition = Partition("local", (name,), default=True)
        return Site("local", name, self.profile, nodes={name: Node(name, hardware)}, partitions=(partition,))

    def estimate(self, request: JobRequest) -> Estimate | None:
        return None

    def submit(self, submission: Submission) -> str:
        request = submission.request
        submission.script.write_text("\n".join(("#!/bin/bash", *request.body, "")), errors="surrogateescape")
        job_id = f"local-{os.urandom(4).hex()}"
        name = f"{request.name}.{submission.token}"
        self.own[job_id] = [
            _Local(Job(job_id, index, name, JobState.PENDING), submission) for index in range(request.jobs)
        ]
        for local in self.own[job_id]:
            self._set(local, JobState.PENDING)
        return job_id

    def jobs(self, known: Collection[str] = (), expected: Mapping[str, str] | None = None) -> list[Job]:
        self._schedule()
        found = [local.job for array in self.own.values() for local in array]
        for listing in self._others():
            if not listing.job.alive or (lives := process.lives(listing.process)):
                found.append(listing.job)
            elif lives is None:
                host = listing.process.partition(":")[0]
                raise UnreachableError(f"this run's processes are on {host}", "Ask on that machine.")
            else:
                # Its scheduler was killed. Like a preempted job, it is not at fault.
                found.append(replace(listing.job, state=JobState.PREEMPTED))
        return found

    def past(self, ids: Collection[str], since: float) -> list[Job]:
        return []

    def failed_node(self, job: str, index: int | None) -> str | None:
        return None

    def memory(self) -> float:
        return 0

    def cancel(self, jobs: Sequence[tuple[str, int | None]]) -> None:
        def wanted(job: Job) -> bool:
            return job.alive and ((job.id, None) in jobs or (job.id, job.index) in jobs)

        for listing in self._others():
            if wanted(listing.job):
                with _unless_disk_full():
                    self._cancellation(listing.job).touch()
                if listing.job.state == JobState.RUNNING and process.lives(listing.process):
                    _signal_group(process.pid_of(listing.process), signal.SIGTERM)
        for array in self.own.values():
            for local in array:
                if wanted(local.job):
                    self._stop(local)

    def confine(self, job: str, exclude: str, switches: str | None = None) -> None:
        """There is one node, so there is nothing to choose."""

    def close(self) -> None:
        self.cancel([(job_id, None) for job_id in self.own])
        while any(local.job.alive for array in self.own.values() for local in array):
            time.sleep(0.05)
            self._schedule()

    def _others(self) -> list[_Listing]:
        names = [name for name in files.list_folder(self.folder) if name.endswith(".json")]
        foreign = (name for name in names if name.partition(".")[0] not in self.own)
        return [listing for name in foreign if (listing := files.read_intact(self.folder / name, _Listing))]

    def _cancellation(self, job: Job) -> Path:
        return self.folder / f"{job.id}.{job.index}.cancel"

    def _set(self, local: _Local, state: JobState, reason: str = "") -> None:
        local.job = job = replace(
            local.job, state=state, reason=reason, nodes=socket.gethostname() if local.child else ""
        )
        owner = process.identify(local.child.pid if local.child else None)
        with _unless_disk_full():
            files.publish(self.folder / f"{job.id}.{job.index}.json", _Listing(job, owner), sync=False)

    def _stop(self, local: _Local) -> None:
        if local.child is None:
            self._set(local, JobState.CANCELLED)
        elif local.stopped is None:
            local.stopped = time.monotonic()
            _signal_group(local.child.pid, signal.SIGTERM)

    def _schedule(self) -> None:
        alive = [local for array in self.own.values() for local in array if local.job.alive]
        marks = set(files.list_folder(self.folder)) if alive else set()
        for local in alive:
            if self._cancellation(local.job).name in marks:
                self._stop(local)
            if local.child:
                self._reap(local, local.child)
        running = [local for local in alive if local.job.state == JobState.RUNNING]
        for local in (local for local in alive if local.job.state == JobState.PENDING):
            verdicts = {self._met(kind, job_id, local.job.index) for kind, job_id in local.submission.waits}
            if False in verdicts:
                self._set(local, JobState.CANCELLED, NEVER_SATISFIED)
            elif None not in verdicts and self._start(local, running):
                running.append(local)

    def _reap(self, local: _Local, child: subprocess.Popen[bytes]) -> None:
        overdue = local.stopped is not None and time.monotonic() > local.stopped + KILL_WAIT
        if child.poll() is not None or overdue:
            _signal_group(child.pid, signal.SIGKILL)  # as in Slurm, nothing outlives its job
            code = child.wait()
            if local.stopped:
                self._set(local, JobState.CANCELLED)
            else:
                self._set(local, JobState.FAILED if code else JobState.COMPLETED)

    def _met(self, kind: str, job_id: str, index: int) -> bool | None:
        """Whether a dependency is met; None while that is open."""
        if job_id in self.own:
            array = [local.job for local in self.own[job_id]]
        else:
            listings = [listing for listing in self._others() if listing.job.id == job_id]
            # A job whose scheduler died counts as met; the task then checks its parents' records itself.
            array = [listing.job for listing in listings if not listing.job.alive or process.lives(listing.process)]
        array = [job for job in array if kind != "aftercorr" or job.index == index]
        if any(job.alive for job in array):
            return None
        return kind == "afterany" or all(job.state == JobState.COMPLETED for job in array) != (kind == "afternotok")

    def _start(self, local: _Local, running: Sequence[_Local]) -> bool:
        request, every_gpu = local.submission.request, local_gpus()
        if request.throttle and sum(other.job.id == local.job.id for other in running) >= request.throttle:
            return False
        free = [gpu for gpu in every_gpu if not any(gpu in other.gpus for other in running)]
        cpus = request.cpus + sum(other.submission.request.cpus for other in running)
        # A job larger than the machine runs alone, on all of it.
        if running and (cpus > usable_cpus() or len(free) < min(request.gpus, len(every_gpu))):
            return False
        local.gpus = tuple(free[: request.gpus])
        env = {**os.environ, **local.submission.env, "HPCKIT_LOCAL_JOB": f"{local.job.id}.{local.job.index}"}
        env = {name: value for name, value in env.items() if name not in PLACE_VARIABLES}
        env["CUDA_VISIBLE_DEVICES"] = ",".join(local.gpus)
        log = request.log and request.log.with_name(request.log.name.format(index=local.job.index))
        with open(log or os.devnull, "ab") as output:
            command = ["bash", str(local.submission.script), local.submission.token]
            local.child = subprocess.Popen(
                command, env=env, stdin=subprocess.DEVNULL, stdout=output, stderr=output, start_new_session=True
            )
        self._set(local, JobState.RUNNING)
        return True


@contextlib.contextmanager
def _unless_disk_full() -> Iterator[None]:
    """Jobs must be stopped and reaped even if other shells cannot be told of it."""
    try:
        yield
    except OSError as error:
        if not is_disk_full(error):
            raise


def _signal_group(leader: int, number: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(leader, number)
