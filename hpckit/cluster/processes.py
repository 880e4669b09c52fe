"""A Dask scheduler and a client that listen and talk to each other over TLS alone, and open no other port."""

from __future__ import annotations

import asyncio
import logging
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import dask.config
from distributed import Client, Scheduler, Security, Worker

from hpckit.cluster.tls import CERTIFICATE_FILE, KEY_FILE, Socket
from hpckit.model.errors import HpckitError
from hpckit.model.units import plural

#: Seconds that the parts of a cluster wait for each other at its start. Imports are slow on a busy filesystem.
START_TIMEOUT = 600

_SETTINGS = {
    "distributed.scheduler.http.routes": [],
    "distributed.worker.http.routes": [],
    "distributed.worker.profile.enabled": False,
    # A kernel may hold the GIL for long. A worker that really died is noticed by the process that started it.
    "distributed.scheduler.worker-ttl": None,
    "distributed.admin.tick.limit": "1h",
}


class _Security(Security):
    def get_connection_args(self, role: str) -> dict[str, Any]:
        return _with_own_sockets(Security.get_connection_args(self, role))

    def get_listen_args(self, role: str) -> dict[str, Any]:
        return _with_own_sockets(Security.get_listen_args(self, role))


def _with_own_sockets(arguments: dict[str, Any]) -> dict[str, Any]:
    arguments["ssl_context"].sslsocket_class = Socket
    return arguments


def security(keys: Path) -> Security:
    certificate, key = str(keys / CERTIFICATE_FILE), str(keys / KEY_FILE)
    roles = {
        f"tls_{role}_{part}": file
        for role in ("client", "scheduler", "worker")
        for part, file in (("cert", certificate), ("key", key))
    }
    return _Security(require_encryption=True, tls_ca_file=certificate, **roles)  # type: ignore[no-untyped-call]


def run_scheduler(address: str, keys: Path) -> int:
    """Serve until killed."""

    async def serve() -> None:
        url = urlsplit(address)
        options: dict[str, Any] = {"dashboard": False, "dashboard_address": "127.0.0.1:0", "security": security(keys)}
        async with Scheduler(host=url.hostname, port=url.port or 0, protocol="tls", **options) as scheduler:
            scheduler.http_server.stop()  # it asks for no credentials, and other users share this node's loopback
            await scheduler.finished()

    configure()
    asyncio.run(serve())
    return 0


@contextmanager
def connect(address: str, keys: Path, workers: int) -> Iterator[Client]:
    """A client of the cluster, once all its workers are there. Dask's collections use it by default."""
    dask.config.refresh()  # the environment now names the keys, for any other Client that the task makes
    configure()
    deadline = time.monotonic() + START_TIMEOUT
    with Client(address, security=security(keys), timeout=START_TIMEOUT) as client:
        while (present := len(client.nthreads())) < workers:
            if time.monotonic() > deadline:
                cause = f"only {present} of {workers} Dask workers reached the scheduler at {address}"
                raise HpckitError(cause, "Set `interface` in the site profile to a network that all nodes share.")
            time.sleep(0.05)
        try:
            yield client
        finally:
            # An orderly close waits for running tasks and fills the log with lost connections, below the real error.
            with suppress(Exception):
                client.run_on_scheduler(logging.disable)
                client.run(_quit, on_error="ignore", callback_timeout=10)


def describe(client: Client) -> str:
    places = client.run(_whereabouts)
    lines = [f"\n  worker {rank}: {host}{f', GPU {gpu}' if gpu else ''}" for rank, host, gpu in sorted(places.values())]
    nodes = len({host for _, host, _ in places.values()})
    way = "UCX, with no TLS" if any(address.startswith("ucx") for address in places) else "TLS"
    return f"{plural(len(places), 'Dask worker')} on {plural(nodes, 'node')}, over {way}{''.join(lines)}"


def _whereabouts(dask_worker: Worker) -> tuple[int, str, str | None]:
    return dask_worker.name, os.uname().nodename, os.environ.get("HPCKIT_GPU")


def _quit() -> None:
    logging.disable()
    asyncio.get_running_loop().call_later(0.05, os._exit, 0)


def configure() -> None:
    dask.config.set(_SETTINGS)
    logging.getLogger("distributed").setLevel(logging.WARNING)
    # A task's exception reaches the client, which prints it once and legibly.
    logging.getLogger("distributed.worker").addFilter(lambda record: not str(record.msg).startswith("Compute Failed"))
