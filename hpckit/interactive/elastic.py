"""`hpckit.ElasticCluster`: dask-jobqueue's SLURMCluster, with hpckit's scripts and workers."""

from __future__ import annotations

import asyncio
import itertools
import logging
import math
import os
import shlex
import shutil
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from unittest import mock

from distributed.core import Status
from distributed.deploy.cluster import Cluster as DaskCluster
from distributed.deploy.spec import ProcessInterface
from tornado.ioloop import PeriodicCallback

from hpckit.api.run import SiteChoice, profile_of
from hpckit.backends import default_backend, open_backend
from hpckit.backends.base import Backend, BusyError, Directive, JobRequest, Submission, token_of
from hpckit.backends.slurm.script import render
from hpckit.cluster.dashboard import GatedScheduler
from hpckit.cluster.processes import security
from hpckit.cluster.standing import WORKER_TTL
from hpckit.cluster.tls import write_keys
from hpckit.engine.boosts import try_request
from hpckit.interactive.cluster import workers_table
from hpckit.interactive.links import Links, links_to
from hpckit.interactive.standing import cluster_root
from hpckit.model.dask_options import UCX_WARNING, require_dask_cuda, require_ucx, with_protocol
from hpckit.model.errors import HpckitError, InputError, UnreachableError
from hpckit.model.resources import parse_needs
from hpckit.model.units import parse_time, plural
from hpckit.model.where import Where
from hpckit.node.hardware import find_interfaces
from hpckit.placement.devices import nearest_interface
from hpckit.planning.directives import directives
from hpckit.planning.fit import fit
from hpckit.planning.place import Placement
from hpckit.records import files
from hpckit.records.contact import CLOSED, ELASTIC, Elastic, gave_up_mark
from hpckit.records.logs import tail
from hpckit.system.imports import own_import_path
from hpckit.views import markup

# Importing it would replace the handler of Ctrl-C, and off the main thread it would fail to.
with mock.patch("signal.signal"):
    from dask_jobqueue.slurm import SLURMCluster, SLURMJob

#: After this many jobs in a row that end before any of their workers arrives, or whose workers cannot work, the
#: cluster gives up.
MAX_FALSE_STARTS = 3

logger = logging.getLogger("hpckit")


@dataclass(frozen=True)
class _Recipe:
    backend: Backend
    folder: Path
    request: Callable[[str], JobRequest]


class _Job(SLURMJob):  # type: ignore[misc]
    def __init__(self, scheduler: str, name: str, recipe: _Recipe, processes: int, **_: Any) -> None:
        ProcessInterface.__init__(self)
        self.name, self.recipe, self.worker_processes = name, recipe, processes
        self.token, self.job_name = os.urandom(5).hex(), "hpckit-elastic"
        self.job_id: str | None = None
        self.submitted = math.inf
        self.arrived = False
        self.refusal: HpckitError | None = None

    @property
    def job_header(self) -> str:
        return "\n".join(line for line in self.job_script().splitlines() if line.startswith("#SBATCH"))

    @property
    def log(self) -> Path:
        return self.recipe.folder / f"{self.name}.log"

    def job_script(self) -> str:
        return render(self.recipe.request(self.name))

    async def start(self) -> None:
        submission = Submission(self.recipe.request(self.name), self.log.with_suffix(".sh"), self.token)
        try:
            self.job_id = await asyncio.to_thread(self.recipe.backend.submit, submission)
        except HpckitError as error:
            self.refusal = error  # the next look at the queue shows whether the job exists all the same
        self.submitted = time.monotonic()
        await ProcessInterface.start(self)

    async def close(self) -> None:
        cluster = self._cluster() if hasattr(self, "_cluster") else None
        if cluster and cluster.status == Status.running and (workers := cluster.workers_of(self.name)):
            await cluster.scheduler.retire_workers([worker.address for worker in workers], close_workers=True)
        if self.job_id:
            try:
                await asyncio.to_thread(self.recipe.backend.cancel, [(self.job_id, None)])
            except UnreachableError as error:
                logger.warning("job %s may still be queued: %s", self.job_id, error.cause)
        await ProcessInterface.close(self)


class ElasticCluster(SLURMCluster):  # type: ignore[misc]
    """A scheduler in this process, and one-node jobs that come and go. `scale` and `adapt` count GPUs.

    Args:
        gpus: how many to start with.
        gpus_per_job: how many each job has.
        drain: how long before its time limit a job hands its work on; by default a quarter of its time, and 10 minutes
            at most.
        interface: the one of this machine by which the nodes reach the scheduler.
        site: a site profile, or its name or file.
        protocol: as for `Cluster`. With "ucx", whoever can reach a worker can run any code as you.
        resources: any other of a step's resources, for each job.

    Example:
        with hpckit.ElasticCluster(gpus=4, time="1h") as cluster:
            client = cluster.get_client()
            losses = client.gather(client.map(fit, arrays))
    """

    job_cls = _Job
    status = Status.closed

    def __init__(
        self,
        gpus: int = 0,
        *,
        gpus_per_job: int = 1,
        drain: int | str | None = None,
        interface: str | None = None,
        site: SiteChoice = None,
        protocol: str | None = None,
        **resources: Any,
    ) -> None:
        if default_backend() != "slurm":
            raise InputError("an elastic cluster needs Slurm", "Use hpckit.Cluster, which runs on this machine too.")
        profile = with_protocol(profile_of(site), protocol)
        require_ucx(profile, "ElasticCluster")  # the scheduler, which is in this process, calls the workers
        if not profile.modules:
            require_dask_cuda(profile, gpus_per_job > 0, "ElasticCluster")
        if profile.dask_protocol == "ucx":
            logger.warning("%s.", UCX_WARNING)
        self._backend = backend = open_backend("slurm", profile)
        snapshot, name = backend.site(), f"elastic-{os.urandom(3).hex()}"
        sized = fit(parse_needs({**resources, "gpus": gpus_per_job, "nodes": 1}, Where()), "dask", snapshot, Where())
        lead = min(sized.shape.time // 4, 600) if drain is None else Where("drain").parse(parse_time, drain)
        if lead * 2 > sized.shape.time:
            raise Where("drain").error("it is over half of a job's time", "Give less, or more time.")
        self._folder = folder = cluster_root(profile) / name
        flags = directives(sized, Placement(), snapshot, Directive("no-requeue"))

        def request(job: str) -> JobRequest:
            words = [sys.executable, "-P", "-m", "hpckit.runtime", "elastic", str(folder), job]
            return JobRequest(name, (f"exec {shlex.join(words)}",), flags, folder / f"{job}.log")

        try_request(replace(request("trial"), log=None), sized, snapshot, backend.estimate)
        host = nearest_interface(find_interfaces(interface or profile.interface), None).address
        folder.mkdir(mode=0o700, parents=True)
        write_keys(folder)
        self._leaving: list[_Job] = []
        self._interval, self._asked, self._false_starts = profile.poll_interval, 0.0, 0
        self._jobs_that_gave_up = 0
        self._numbers, self._gpus_per_job = itertools.count(), gpus_per_job
        #: Why it gave up, if it has.
        self.error: HpckitError | None = None
        super().__init__(
            name=name,
            security=security(folder),
            scheduler_cls=GatedScheduler,
            scheduler_options={"host": host, "worker_ttl": WORKER_TTL},
            recipe=_Recipe(backend, folder, request),
            processes=sized.shape.processes,
        )
        told = Elastic(self.scheduler_address, sized.shape, profile, os.getcwd(), lead, tuple(own_import_path()))
        files.publish(folder / ELASTIC, told)
        self.scale(gpus=gpus)

    @property
    def links(self) -> Links:
        return links_to(self.scheduler.contact)

    @property
    def dashboard_link(self) -> str:
        """The address of Dask's dashboard, with its token."""
        return self.links.proxied or self.links.direct

    def workers_of(self, job: str) -> list[Any]:
        """The scheduler's records of one job's workers.

        Args:
            job: the job's name in this cluster.

        :meta private:
        """
        return [worker for worker in list(self.scheduler.workers.values()) if _job_of(worker) == job]

    def scale(self, n: int | None = None, jobs: int = 0, *, gpus: int | None = None, **others: object) -> Any:
        """Keep a certain size, in whole jobs. Jobs that still wait are the first to go.

        Args:
            n: so many workers, which by default is so many GPUs.
            jobs: or so many jobs.
            gpus: or so many GPUs.
            others: dask-jobqueue's `cores` and `memory`, which are refused.

        Example:
            cluster.scale(gpus=8)
        """
        if given := [key for key, value in others.items() if value is not None]:
            raise InputError(f"this cluster does not scale by {given[0]}", "Give workers, gpus= or jobs=.")
        jobs = jobs if n is None else -(-n // self._job_kwargs["processes"])
        jobs = jobs if gpus is None else -(-gpus // (self._gpus_per_job or 1))
        by_worth = sorted(self.worker_spec, key=lambda name: not self.workers_of(name))
        for name in by_worth[jobs:]:
            del self.worker_spec[name]
        return super().scale(jobs=jobs)

    def adapt(self, minimum: int = 0, maximum: float = math.inf, **options: Any) -> Any:
        """Grow and shrink with the work.

        Args:
            minimum, maximum: the fewest and the most GPUs.
            options: those of Dask's `Adaptive`, such as `wait_count`.

        Example:
            cluster.adapt(minimum=0, maximum=16)
        """
        workers = self._job_kwargs["processes"]
        each = self._gpus_per_job or workers
        if maximum < max(minimum, each):
            raise InputError(f"a maximum of {maximum} is less than the minimum, or than one job", "Give more.")
        most = maximum if math.isinf(maximum) else maximum // each * workers
        least = min(-(-minimum // each) * workers, most)
        return super().adapt(minimum=least, maximum=most, **{"worker_key": _job_of, **options})

    def wait_for_workers(self, n_workers: int, timeout: float | None = None) -> None:
        """Return once enough workers are running. If the cluster gives up, this raises its `error`.

        Args:
            n_workers: how many.
            timeout: the seconds after which `TimeoutError` is raised.

        Example:
            cluster.wait_for_workers(4, timeout=600)
        """
        began = time.monotonic()
        while len(self.scheduler.running) < n_workers:
            if self.status != Status.running:
                raise self.error or HpckitError("the cluster is closed")
            if timeout is not None and time.monotonic() - began > timeout:
                raise TimeoutError(f"only {len(self.scheduler.running)} of {n_workers} workers came in {timeout:g} s")
            time.sleep(0.05)

    def _repr_html_(self, cluster_status: object = None) -> str:
        if self.status != Status.running:
            return markup.card(f"Dask cluster {self.name}", "ended", str(self.error or ""))
        waiting = sum(not self.workers_of(name) for name in self.worker_spec)
        jobs = f"{plural(len(self.worker_spec), 'job')}, {waiting} of them waiting"
        facts = markup.facts([("jobs", jobs), ("dashboard", self.links.to_html())])
        return markup.card(f"Dask cluster {self.name}", "running", facts, workers_table(self.scheduler_info))

    async def _start(self) -> None:
        self.periodic_callbacks["tend"] = PeriodicCallback(self._tend, 500)
        await super()._start()

    async def _close(self) -> None:
        if self.status == Status.running:
            (self._folder / CLOSED).touch()
            await asyncio.gather(*(job.close() for job in self._leaving))
        await super()._close()
        if not self.error:
            shutil.rmtree(self._folder, ignore_errors=True)

    def _update_worker_status(self, op: str, msg: Any) -> None:
        """Dask's own would cancel a job whose worker is gone for a while, though that worker is coming back."""
        for worker in msg["workers"].values() if op == "add" else ():
            if job := self.workers.get(worker["name"].partition("-")[0]):
                job.arrived, self._false_starts = True, 0
        DaskCluster._update_worker_status(self, op, msg)

    async def _tend(self) -> None:
        """Replace the jobs that are draining or dead."""
        for name, job in list(self.workers.items()):
            if any(worker.status == Status.closing_gracefully for worker in self.workers_of(name)) and job.arrived:
                self._replace(job)
        absent = [job for job in (*self.workers.values(), *self._leaving) if not self.workers_of(job.name)]
        if self.status != Status.running or not absent or time.monotonic() < self._asked + self._interval:
            return
        self._asked = asked = time.monotonic()
        try:
            expected = {job.job_id: job.token for job in absent if job.job_id}
            listed = await asyncio.to_thread(self._backend.jobs, list(expected), expected)
        except UnreachableError:
            return
        alive = {token_of(job): job.id for job in listed if job.alive}
        for job in absent:
            job.job_id = alive.get(job.token, job.job_id)
            if job.token not in alive and job.submitted < asked and self.status == Status.running:
                await self._bury(job)

    async def _bury(self, job: _Job) -> None:
        began = job.log.exists() or (job.refusal and not isinstance(job.refusal, BusyError | UnreachableError))
        self._false_starts += bool(began and not job.arrived and job.name in self.workers)
        # Workers that arrive and then die are no false start, and would have their job replaced for ever.
        gave_up = gave_up_mark(self._folder, job.name).exists()
        self._jobs_that_gave_up = self._jobs_that_gave_up + 1 if gave_up else 0
        self._replace(job)
        if job in self._leaving:
            self._leaving.remove(job)
        await ProcessInterface.close(job)
        if max(self._false_starts, self._jobs_that_gave_up) >= MAX_FALSE_STARTS:
            said = job.refusal.cause if job.refusal else tail(job.log, 10).replace("\n", "\n    ")
            how = "since their workers kept dying" if job.arrived else "before their workers arrived"
            cause = f"{MAX_FALSE_STARTS} jobs in a row ended {how}:\n    {said}"
            self.error = HpckitError(cause, f"Mend that, and start the cluster again. The logs are in {self._folder}.")
            logger.error("%s", self.error)
            await self._close()

    def _replace(self, job: _Job) -> None:
        if self.workers.pop(job.name, None):
            self._leaving.append(job)
            if self.worker_spec.pop(job.name, None):
                super().scale(jobs=len(self.worker_spec) + 1)

    def _new_worker_name(self, number: int) -> str:
        """A name is never used twice, since a job that is leaving still has it."""
        return f"job{next(self._numbers)}"


def _job_of(worker: Any) -> str:
    return str(worker.name).partition("-")[0]
