"""`hpckit.Cluster`: a standing cluster, as the object that Dask expects."""

from __future__ import annotations

import asyncio
import atexit
import os
import time
from collections.abc import Mapping, Sequence
from typing import Any, Self

from distributed import Client, rpc
from distributed.core import Status
from distributed.deploy.cluster import Cluster as DaskCluster

from hpckit.api.run import SiteChoice
from hpckit.cluster.processes import START_TIMEOUT, security
from hpckit.interactive.links import Links, links_to
from hpckit.interactive.standing import Standing
from hpckit.model.errors import HpckitError
from hpckit.model.units import human_size, plural
from hpckit.views import markup
from hpckit.views.watching import status_line


class Cluster(DaskCluster):
    """One well-placed job that holds a Dask scheduler and a worker for each GPU. It returns when every worker answers.

    Args:
        gpus: how many in all.
        name: by which `attach` finds it. With a name it outlives this process; without, it is closed when Python exits.
        idle: it ends itself after this long with no task; 0 for never.
        timeout: the most seconds to wait for it to start. Its job is then cancelled.
        site: a site profile, or its name or file.
        local: use this machine, not Slurm.
        env, modules, python, container, conda: the workers' software, as a step's.
        protocol: how workers are reached: "tls", or "ucx" for InfiniBand and NVLink. By default it is the profile's
            `dask_protocol`. UCX has no TLS and asks for no key, so whoever can reach a worker can run any code as you.
        resources: any other of a step's resources, such as `time`.

    Example:
        with hpckit.Cluster(gpus=8, time="1h") as cluster:
            print(cluster.get_client().submit(sum, [40, 2]).result())
    """

    _supports_scaling = False
    status = Status.closed

    def __init__(
        self,
        gpus: int | None = None,
        *,
        name: str | None = None,
        idle: int | str = "30m",
        timeout: float | None = None,
        site: SiteChoice = None,
        local: bool = False,
        env: Mapping[str, str] | None = None,
        modules: Sequence[str] | str = (),
        python: str | None = None,
        container: str | None = None,
        conda: str | None = None,
        protocol: str | None = None,
        **resources: Any,
    ) -> None:
        software = {"env": env or {}, "modules": modules, "python": python, "container": container, "conda": conda}
        own_name = name or f"unnamed-{os.urandom(3).hex()}"
        standing = Standing.start(own_name, {"gpus": gpus, **resources}, software, idle, site, local, protocol)
        try:
            self._connect(standing, timeout)
        except BaseException:
            if standing.is_new:
                standing.run.cancel()
            raise
        atexit.register(self.detach if name else self.close)

    @classmethod
    def attach(cls, name: str, *, timeout: float | None = None, site: SiteChoice = None) -> Self:
        """The cluster of this name, with the data that was published on it.

        Args:
            name: the one that it was started with.
            timeout: the most seconds to wait, if it has not started yet.
            site: a site profile whose `run_root` holds its records.

        Example:
            field = hpckit.Cluster.attach("analysis").get_client().get_dataset("field")
        """
        cluster = cls.__new__(cls)
        cluster._connect(Standing.find(name, site), timeout)
        atexit.register(cluster.detach)
        return cluster

    @classmethod
    def from_name(cls, name: str) -> Self:
        """The same as `attach`, under Dask's name for it.

        Args:
            name: the one that it was started with.

        Example:
            cluster = hpckit.Cluster.from_name("analysis")
        """
        return cls.attach(name)

    @property
    def links(self) -> Links:
        return links_to(self._contact)

    @property
    def dashboard_link(self) -> str:
        """The address of Dask's dashboard, with its token."""
        return self.links.proxied or self.links.direct

    @property
    def job(self) -> str | None:
        """The id of its job."""
        job: str | None = self._standing.describe()["job"]
        return job

    def logs(self) -> str:
        """What the job has printed, its workers included.

        Example:
            print(cluster.logs())
        """
        return self._standing.run.logs("dask")

    def close(self, timeout: float | None = None) -> None:
        """End the job, and with it every result that it holds.

        Args:
            timeout: has no effect. Dask passes it.

        Example:
            hpckit.Cluster.attach("analysis").close()
        """
        self.detach()
        self._standing.run.cancel()

    def detach(self) -> None:
        """Let go of the cluster, and leave it running.

        Example:
            hpckit.Cluster(gpus=4, name="analysis").detach()
        """
        atexit.unregister(self.close)
        atexit.unregister(self.detach)
        if self._loop_runner.is_started():
            for client in [client for client in Client._instances if client.cluster is self]:
                client.close()
            self.status = Status.running  # Dask would skip tidying up after a scheduler that has gone
            super().close()
            self._loop_runner.stop()

    def scale(self, n: int) -> None:
        """Dask's way to resize a cluster, which this one refuses.

        Args:
            n: the workers that were asked for.

        :meta private:
        """
        raise HpckitError("this cluster is one job, and keeps its size", "Use hpckit.ElasticCluster to scale.")

    def __repr__(self) -> str:
        if self.status != Status.running:
            return "<hpckit.Cluster, closed>"
        workers = plural(len(self.scheduler_info["workers"]), "worker")
        return f"<hpckit.Cluster {self.name}: {workers} at {self.scheduler_address}>\n{self.links}"

    def _repr_html_(self, cluster_status: object = None) -> str:
        facts = self._standing.describe()
        rows = [("job", f"{facts['job']} on {', '.join(facts['nodes'])}"), ("dashboard", self.links.to_html())]
        body = [markup.facts(rows), workers_table(self.scheduler_info)] if self.status == Status.running else []
        return markup.card(f"Dask cluster {self.name}", facts["state"], *body or [facts["message"]])

    def _ipython_display_(self, **_: Any) -> None:
        from IPython.display import display

        display({"text/html": self._repr_html_(), "text/plain": repr(self)}, raw=True)

    def _connect(self, standing: Standing, timeout: float | None) -> None:
        self._standing = standing
        with status_line() as show:
            self._contact, keys, workers = standing.await_scheduler(
                lambda why: show(why and f"cluster {standing.name}: {why}"), timeout
            )
            super().__init__(name=standing.name, quiet=True)  # type: ignore[no-untyped-call]
            self._loop_runner.start()
            try:
                self.security = security(keys)
                self.sync(self._start)  # type: ignore[no-untyped-call]
                self._await_workers(workers)
            except BaseException as error:
                self.detach()
                if isinstance(error, OSError):
                    standing.run.wait(60)  # its records say why it has gone
                    standing.check()
                raise

    def _await_workers(self, count: int) -> None:
        deadline = time.monotonic() + START_TIMEOUT
        while (present := len(self.scheduler_info["workers"])) < count:
            if self.status != Status.running:
                raise ConnectionError("the scheduler has gone")
            if time.monotonic() > deadline:
                cause = f"only {present} of {count} workers reached the scheduler at {self.scheduler_address}"
                raise HpckitError(cause, "Set `interface` in the site profile to a network that all nodes share.")
            time.sleep(0.02)

    async def _start(self) -> None:
        arguments = self.security.get_connection_args("client")
        self.scheduler_comm = rpc(self._contact.scheduler, connection_args=arguments, timeout=10)
        await super()._start()  # type: ignore[no-untyped-call]

    async def _sync_cluster_info(self) -> None:
        """Dask's own repeats a message every second, which nothing here reads."""
        await asyncio.sleep(0)

    async def _watch_worker_status(self, comm: Any) -> None:
        await super()._watch_worker_status(comm)  # type: ignore[no-untyped-call]
        if self.status == Status.running:
            self.status = Status.closed  # so a client fails at once, and does not wait for the scheduler to return


def workers_table(info: Mapping[str, Any]) -> markup.Html:
    workers = sorted(info["workers"].values(), key=lambda worker: (len(str(worker["name"])), str(worker["name"])))
    rows = [
        (w["name"], w.get("node", ""), w.get("gpu_id") or "", w["nthreads"], human_size(w["memory_limit"] or 0))
        for w in workers
    ]
    return markup.table(("worker", "node", "GPU", "threads", "memory"), rows)
