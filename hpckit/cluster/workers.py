"""A node's Dask workers. Dask is imported once for the node, and they are forked before any of them touches a GPU."""

from __future__ import annotations

import asyncio
import contextlib
import json
import math
import mmap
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

from distributed import Worker, WorkerPlugin
from distributed.core import Status
from distributed.system import MEMORY_LIMIT

from hpckit.cluster import cuda_worker, processes
from hpckit.model.dask_options import require_dask_cuda, require_ucx, uses_dask_cuda
from hpckit.model.errors import GpuError, HpckitError, InputError
from hpckit.model.profile import Profile
from hpckit.node import network
from hpckit.node.binding import Share, apply_binding
from hpckit.node.children import Children, shell_code, supervise
from hpckit.node.signals import Signals, fork
from hpckit.records.batch import Shape
from hpckit.records.contact import CLOSED
from hpckit.system import durable

#: The part of a node's memory that its workers' limits add up to. The rest is for the scheduler and the driver.
WORKER_MEMORY = 0.85
#: A worker that dies this often in a row within SETTLED seconds, with no task running, will never work.
MAX_FALSE_STARTS = 5
SETTLED = 60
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

    @property
    def uses_dask_cuda(self) -> bool:
        return uses_dask_cuda(self.profile, self.shape.gpus_per_node > 0)


class QuietWorker(Worker):
    """Dask's own opens an HTTP port that asks for no credentials, and other users share this node's loopback."""

    def start_http_server(self, *arguments: Any, **options: Any) -> None:
        super().start_http_server([], "127.0.0.1:0")  # type: ignore[no-untyped-call]
        self.http_server.stop()


class _Excuse(WorkerPlugin):
    """Shows the parent, in a byte that they share, whether this worker's death would be no sign that it cannot work.

    That is so once it has served for a while, and while it runs a task: Dask gives up on one that kills workers.
    """

    name = "hpckit-excuse"

    def __init__(self, excuses: mmap.mmap, index: int) -> None:
        self._excuses, self._index = excuses, index
        self._is_settled = False

    def setup(self, worker: Worker) -> None:
        self._state = worker.state

    def transition(self, *_: Any, **__: Any) -> None:
        self._excuses[self._index] = bool(self._is_settled or self._state.executing or self._state.long_running)

    def settle(self) -> None:
        self._is_settled = True
        self._excuses[self._index] = True


def serve(crew: Crew) -> int:
    """Run the node's workers to their end, and give the exit code. Raises what keeps a worker from ever starting."""
    require_ucx(crew.profile, os.uname().nodename)
    require_dask_cuda(crew.profile, crew.shape.gpus_per_node > 0, os.uname().nodename)
    if not crew.on_loopback:
        network.take_address(crew.profile.interface)  # a wrong interface fails here, once and in words
    local = os.path.expandvars(crew.profile.scratch or tempfile.gettempdir())
    try:
        os.makedirs(local, mode=0o700, exist_ok=True)
        scratch = tempfile.mkdtemp(prefix="hpckit-", dir=local)
    except OSError as error:
        raise InputError(f"cannot write in {local}: {error.strerror}", "Set `scratch` in the site profile.") from None
    excuses = mmap.mmap(-1, len(crew.names))
    starters = [partial(_work, crew, index, scratch, _Excuse(excuses, index)) for index in range(len(crew.names))]
    try:
        if crew.lasting:
            code = _keep_alive(crew, starters, scratch, excuses)
        else:
            code = supervise([fork(start) for start in starters])
        _raise_obstacle(scratch)
        if code not in (0, 128 + signal.SIGTERM):
            print(f"hpckit: a Dask worker on {os.uname().nodename} ended with exit code {code}")
        return code
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def _keep_alive(crew: Crew, starters: list[partial[int]], scratch: str, excuses: mmap.mmap) -> int:
    signals, code = Signals(), 0
    started = {fork(start): (index, 0) for index, start in enumerate(starters)}
    workers = Children(started, signals)
    while workers.running:
        for pid, own in workers.wait().items():
            index, false_starts = started.pop(pid)
            false_starts = 0 if excuses[index] else false_starts + 1
            excuses[index] = False
            # An elastic cluster's worker that ends well was retired. A fixed cluster pays for its GPU in any case.
            if signals.stopped or code or (crew.keys / CLOSED).exists() or (crew.drain_at and not own):
                continue
            if false_starts >= MAX_FALSE_STARTS or _obstacle_file(scratch).exists():
                print(f"hpckit: a worker on {os.uname().nodename} cannot work, and is not started again")
                code = shell_code(own) or 1
                workers.stop()
                continue
            print(f"hpckit: a worker on {os.uname().nodename} ended with exit code {own}; starting it again")
            replacement = fork(starters[index])
            started[replacement] = index, false_starts
            workers.running.add(replacement)
    return code


def _obstacle_file(scratch: str) -> Path:
    """It has the error of a worker that found that it cannot start."""
    return Path(scratch, "obstacle.json")


def _raise_obstacle(scratch: str) -> None:
    if _obstacle_file(scratch).exists():
        is_of_node, *parts = json.loads(_obstacle_file(scratch).read_text())
        raise GpuError(*parts) if is_of_node else InputError(*parts)


def _work(crew: Crew, index: int, scratch: str, excuse: _Excuse) -> int:
    try:
        return _bind_and_work(crew, index, scratch, excuse)
    except HpckitError as error:
        obstacle = [isinstance(error, GpuError), error.cause, error.remedy, error.place]
        durable.write(_obstacle_file(scratch), json.dumps(obstacle).encode(), sync=False)
        return 1


def _bind_and_work(crew: Crew, index: int, scratch: str, excuse: _Excuse) -> int:
    shape, count, rank = crew.shape, len(crew.names), list(crew.names)[index]
    # dask-cuda takes the first visible GPU for the worker's own.
    binding = apply_binding(Share(index, count, shape.cpus), together=True, rotate=crew.rotate or crew.uses_dask_cuda)
    os.environ.update(HPCKIT_RANK=str(rank), HPCKIT_LOCAL_RANK=str(index))
    crew.prepare()
    if crew.uses_dask_cuda:
        cuda_worker.require_context()
    memory = shape.memory or MEMORY_LIMIT * crew.lasting
    options = {
        "name": crew.names[rank],
        "host": "127.0.0.1" if crew.on_loopback else network.take_address(crew.profile.interface, binding),
        # This is how the worker is reached. It reaches the scheduler over TLS in any case.
        "protocol": crew.profile.dask_protocol,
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
        asyncio.run(_run(crew, options, excuse))
    except TimeoutError:
        print(f"hpckit: no scheduler answers at {crew.scheduler}; check `interface` in the site profile")
        return 0 if crew.drain_at else 1
    return 0


async def _run(crew: Crew, options: dict[str, Any], excuse: _Excuse) -> None:
    scratch = options["local_directory"]
    if crew.uses_dask_cuda:
        workers_per_gpu = math.ceil(len(crew.names) / crew.shape.gpus_per_node)
        options |= await cuda_worker.cuda_options(crew.scheduler, options["memory_limit"], workers_per_gpu, scratch)
    if crew.profile.dask_protocol == "ucx":
        _start_ucx()
    options["plugins"] = (*options.get("plugins", ()), excuse)
    place = {"node": lambda _: os.uname().nodename, "gpu_id": lambda _: os.environ.get("HPCKIT_GPU")}
    resources = {"GPU": 1.0} if crew.shape.gpus_per_node else None
    worker = await QuietWorker(crew.scheduler, resources=resources, startup_information=place, **options)
    asyncio.get_running_loop().call_later(SETTLED, excuse.settle)
    if crew.drain_at:
        loop, leaving = asyncio.get_running_loop(), []
        loop.call_later(crew.drain_at - time.time(), lambda: leaving.append(loop.create_task(_drain(worker, None))))
        loop.add_signal_handler(signal.SIGTERM, lambda: leaving.append(loop.create_task(_drain(worker, LAST_WORDS))))
    await worker.finished()


def _start_ucx() -> None:
    """As the worker's listener would, whose failure Dask reports only as "Worker failed to start"."""
    try:
        from distributed_ucxx.ucxx import init_once

        init_once()
    except Exception as error:  # its libraries, UCX and CUDA each have errors of their own
        remedy = "Check distributed-ucxx's installation and the UCX_* variables, or use the protocol tls."
        raise InputError(f"UCX does not start: {type(error).__name__}: {error}", remedy, os.uname().nodename) from None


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
