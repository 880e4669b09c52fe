"""The scheduler of a cluster that stands until it is closed or idle."""

from __future__ import annotations

import asyncio
import os
from collections.abc import Sequence
from urllib.parse import urlsplit

from hpckit.cluster import processes, tls
from hpckit.cluster.dashboard import GatedScheduler
from hpckit.records import files
from hpckit.records.contact import CLOSED, CONTACT

#: Seconds of silence after which a worker's tasks go to others, as when its node hangs.
WORKER_TTL = 300


def hold(idle: int, path: Sequence[str] = ()) -> str:
    """Gives why it ended. `path` has the notebook's import path, which the job's processes have taken already."""
    keys, url = tls.folder_of(os.environ), urlsplit(os.environ["DASK_SCHEDULER_ADDRESS"])

    class Scheduler(GatedScheduler):
        why = "it was shut down"

        async def close(self, timeout: float | None = None, reason: str = "unknown") -> None:
            (keys / CLOSED).touch()
            self.why = "it was idle" if "idle" in reason else self.why
            await super().close(timeout, reason)

    async def serve() -> str:
        options = {"security": processes.security(keys), "idle_timeout": idle or None, "worker_ttl": WORKER_TTL}
        async with Scheduler(url.hostname or "", port=url.port, protocol="tls", **options) as scheduler:
            files.publish(keys / CONTACT, scheduler.contact)
            await scheduler.finished()
        return str(scheduler.why)

    processes.configure()
    return asyncio.run(serve())
