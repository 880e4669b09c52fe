"""Dask workers for the tests of what runs on them."""

from contextlib import contextmanager

import hpckit


@contextmanager
def workers(count, processes=False):
    """Threads of this process, unless `processes`. They listen on loopback alone."""
    from distributed import Client, LocalCluster

    quiet = {"dashboard_address": "127.0.0.1:0", "scheduler_kwargs": {"dashboard": False}, "silence_logs": 100}
    options = {
        "processes": processes,
        "host": "127.0.0.1",
        "protocol": "tcp",
        "worker_dashboard_address": "127.0.0.1:0",
    }
    with (
        LocalCluster(n_workers=count, threads_per_worker=1, memory_limit=0, **options, **quiet) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        yield client


class Some:
    """A client that knows only the first few workers."""

    def __init__(self, client, count):
        self.client, self.workers = client, sorted(client.nthreads())[:count]

    def run(self, *arguments, **options):
        return self.client.run(*arguments, **{"workers": self.workers, **options})

    def __getattr__(self, name):
        return getattr(self.client, name)


class Hurried(hpckit.Context):
    """Every attempt is told to stop at once."""

    stop_soon = True
