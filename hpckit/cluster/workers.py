"""A node's Dask workers. Dask is imported once for the node, and they are forked before any of them touches a GPU."""

from __future__ import annotations

import asyncio
import contextlib
import os
import shutil
import signal
import tempfile
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from distributed import Worker
from distributed.core import Status
from distributed.system import MEMORY_LIMIT

from hpckit.cluster import processes
from hpckit.model.errors import InputError
from hpckit.model.profile import Profile
from hpckit.node import network
from hpckit.node.binding import Share, apply_binding
from hpckit.node.children import Children, shell_code, supervise
from hpckit.node.signals import Signals, fork
from hpckit.records.batch import Shape
from hpckit.records.contact import CLOSED

#: The part of a node's memory that its workers' limits add up to. The rest is for the scheduler and the driver.
WORKER_MEMORY = 0.85
#: A worker that dies this often in a row before it reaches the scheduler will never work.
MAX_FALSE_STARTS = 5
#: Seconds that a worker takes to hand its results on when its job is ended early.
LAST_WORDS = 5


@dataclass(frozen=True)
class Crew:
    """The workers of one node."""

    scheduler: str
    keys: Path
    shape: Shape
    profile: Profile
    #: Each worker's name, by its rank.
    names: Mapping[int, int | str]
    on_loopback: bool = False
    rotate: bool = True
    #: Runs in each worker once it is bound.
    prepare: Callable[[], None] = lambda: None
    #: Whether a dead worker comes back. A step's workers hold state that a new one would lack, so theirs do not.
    lasting: bool = False
    #: When to hand the work on and leave.
    drain_at: float | None = None


class QuietWorker(Worker):
    """Dask's own opens an HTTP port that asks for no credentials, and other users share this node's loopback."""

    def start_http_server(self, *arguments: Any, **options: Any) -> None:
        super().start_http_server([], "127.0.0.1:0")  # type: ignore[no-untyped-call]
        self.http_server.stop()


def serve(crew: Crew) -> int:
    if not crew.on_loopback:
        network.take_address(crew.profile.interface)  # a wrong interface fails here, once and in words
    local = os.path.expandvars(crew.profile.scratch or tempfile.gettempdir())
    try:
        os.makedirs(local, mode=0o700, exist_ok=True)
        scratch = tempfile.mkdtemp(prefix="hpckit-", dir=local)
    except OSError as error:
        raise InputError(f"cannot write in {local}: {error.strerror}", "Set `scratch` in the site profile.") from None
    starters = [partial(_work, crew, index, scratch) for index in range(len(crew.names))]
    try:
        code = _keep_alive(crew, starters, scratch) if crew.lasting else supervise([fork(start) for start in starters])
        if code not in (0, 128 + signal.SIGTERM):
            print(f"hpckit: a Dask worker on {os.uname().nodename} ended with exit code {code}")
        return code
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def _keep_alive(crew: Crew, starters: list[partial[int]], scratch: str) -> int:
    signals, code = Signals(), 0
    started = {fork(start): (start, 0) for start in starters}
    workers = Children(started, signals)
    while workers.running:
        for pid, own in workers.wait().items():
            start, false_starts = started.pop(pid)
            false_starts = 0 if _arrival(scratch, pid).exists() else false_starts + 1
            _arrival(scratch, pid).unlink(missing_ok=True)
            # An elastic cluster's worker that ends well was retired. A fixed cluster pays for its GPU in any case.
            if signals.stopped or code or (crew.keys / CLOSED).exists() or (crew.drain_at and not own):
                continue
            if false_starts >= MAX_FALSE_STARTS:
                code = shell_code(own) or 1
                workers.stop()
                continue
            print(f"hpckit: a worker on {os.uname().nodename} ended with exit code {own}; starting it again")
            replacement = fork(start)
            started[replacement] = start, false_starts
            workers.running.add(replacement)
    return code


def _arrival(scratch: str, pid: int) -> Path:
    return Path(scratch, f"{pid}.arrived")


def _work(crew: Crew, index: int, scratch: str) -> int:
    shape, count, rank = crew.shape, len(crew.names), list(crew.names)[index]
    binding = apply_binding(Share(index, count, shape.cpus), together=True, rotate=crew.rotate)
    os.environ.update(HPCKIT_RANK=str(rank), HPCKIT_LOCAL_RANK=str(index))
    crew.prepare()
    memory = shape.memory or MEMORY_LIMIT * crew.lasting
    options = {
        "name": crew.names[rank],
        "host": "127.0.0.1" if crew.on_loopback else network.take_address(crew.profile.interface, binding),
        "protocol": "tls",
        "security": processes.security(crew.keys),
        # A GPU runs one task at a time; CPUs each run their own.
        "nthreads": 1 if shape.gpus_per_node else int(os.environ["HPCKIT_CPUS"]),
        "memory_limit": int(memory * WORKER_MEMORY / count),
        "local_directory": scratch,
        "dashboard": False,
        # An elastic cluster's scheduler was up before this job was submitted, so a long wait would be in vain.
        "death_timeout": 30 if crew.drain_at else processes.START_TIMEOUT,
    }
    processes.configure()
    try:
        asyncio.run(_run(crew, options))
    except TimeoutError:
        print(f"hpckit: no scheduler answers at {crew.scheduler}; check `interface` in the site profile")
        return 0 if crew.drain_at else 1
    return 0


async def _run(crew: Crew, options: dict[str, Any]) -> None:
    arrival = _arrival(options["local_directory"], os.getpid())
    if crew.profile.dask_worker == "dask-cuda" and crew.shape.gpus_per_node:
        nannies = await _cuda_worker(crew.scheduler, options)
        arrival.touch()
        await nannies.finished()
        return
    place = {"node": lambda _: os.uname().nodename, "gpu_id": lambda _: os.environ.get("HPCKIT_GPU")}
    resources = {"GPU": 1.0} if crew.shape.gpus_per_node else None
    worker = await QuietWorker(crew.scheduler, resources=resources, startup_information=place, **options)
    arrival.touch()
    if crew.drain_at:
        loop, leaving = asyncio.get_running_loop(), []
        loop.call_later(crew.drain_at - time.time(), lambda: leaving.append(loop.create_task(_drain(worker, None))))
        loop.add_signal_handler(signal.SIGTERM, lambda: leaving.append(loop.create_task(_drain(worker, LAST_WORDS))))
    await worker.finished()


def _cuda_worker(scheduler: str, options: dict[str, Any]) -> Any:
    try:
        from dask_cuda import CUDAWorker
    except ImportError:
        raise InputError("dask-cuda is not installed", "Install it, or remove dask_worker from the profile.") from None
    # It starts a worker for each GPU that it sees.
    os.environ["CUDA_VISIBLE_DEVICES"] = os.environ["HPCKIT_GPU"]
    return CUDAWorker(scheduler, resources="GPU=1", worker_class=QuietWorker, **options)


async def _drain(worker: Worker, patience: float | None) -> None:
    """Take no more tasks, finish those that run, and leave once other workers hold the results."""
    worker.status = Status.closing_gracefully
    with contextlib.suppress(TimeoutError, OSError):
        async with asyncio.timeout(patience):
            while worker.state.all_running_tasks and not patience:
                await asyncio.sleep(0.1)
            while not await worker.scheduler.retire_workers(workers=[worker.address], close_workers=False):
                await asyncio.sleep(1)
    await worker.close(timeout=0, executor_wait=False, reason="its job is about to end")
