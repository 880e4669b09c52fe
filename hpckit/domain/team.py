"""Objects that live on Dask workers, one on each, and are called all at once.

They are no Dask tasks: the scheduler would wait for ever for a worker that died, or that paused because a resident
field fills its memory.
"""

from __future__ import annotations

import asyncio
import os
import pickle
import socket
import traceback
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Concatenate, Generic, ParamSpec, Protocol, TypeVar
from urllib.parse import urlsplit

from hpckit.domain.halo import LostNeighbour
from hpckit.model.errors import HpckitError, InputError
from hpckit.node.memory import free_memory
from hpckit.shim.context import Context


class Member:
    def hang_up(self) -> None:
        """Stop whatever the member waits for, and whoever waits for it."""

    def close(self) -> None:
        """Free what the member holds."""


M = TypeVar("M", bound=Member, covariant=True)
R = TypeVar("R")
P = ParamSpec("P")

#: Seconds between two looks at the other workers, while one is busy.
_PATIENCE = 2.0


@dataclass(frozen=True)
class Worker:
    #: Dask's name for it; None stands for this process, or for a rank.
    address: str | None
    #: Its switches from the top down, then its node.
    place: tuple[str, ...]
    #: The bytes that it may still take.
    memory: int

    @property
    def host(self) -> str:
        """Where the other workers reach it."""
        url = urlsplit(self.address or "")
        return url.hostname if url.hostname and url.scheme != "inproc" else "127.0.0.1"


class Team(Protocol[M]):
    def each(self, method: Callable[Concatenate[M, P], R], *args: P.args, **kwargs: P.kwargs) -> list[R]:
        """Call `method(member, ...)` on every member at once, and give the results in the members' order."""

    def agree_on(self, call: str) -> None:
        """Where every member runs the user's program, raise unless all of them have come to this call."""

    def lead(self, function: Callable[[], R]) -> R:
        """Call `function`, which may call `each`, in just one process."""

    def close(self) -> None: ...


@dataclass
class _Resident:
    member: Any
    #: Always the same one, since a GPU's context belongs to a thread.
    thread: ThreadPoolExecutor = field(default_factory=lambda: ThreadPoolExecutor(1, "team"))
    call: Future[tuple[str, Any]] = field(default_factory=Future)


_RESIDENT: dict[str, _Resident] = {}


def find_workers(ctx: Context) -> list[Worker]:
    """By rank, so that neighbours in the list are close on the network. With no client, this process alone."""
    if (client := ctx.client) is None:
        if ctx.world_size > 1:
            cause = f"each of this step's {ctx.world_size} processes would do all the work, and write the same files"
            raise InputError(cause, "Make it a `call` with `launch: dask`.")
        return [Worker(None, own_place(), free_memory())]
    if not (found := client.run(_whereabouts)):
        raise HpckitError("the Dask cluster has no workers", "Wait for them with `client.wait_for_workers`.")
    nodes = [place[-1] for _, place, _, _ in found.values()]
    return [
        Worker(address, place, min(own, shared // nodes.count(place[-1])))
        for address, (_, place, shared, own) in sorted(found.items(), key=lambda item: (*item[1][:2], item[0]))
    ]


def worker_memory(ctx: Context) -> int:
    """The bytes that every worker may still take.

    Args:
        ctx: its `client` has the workers. With none, this process is the only one.

    Example:
        planes_at_once = hpckit.worker_memory(ctx) // (2 * plane.nbytes)
    """
    return min(worker.memory for worker in find_workers(ctx))


class DaskTeam(Generic[M]):
    """`makers` gives each worker's address, and the function that makes its member there."""

    def __init__(self, client: Any, makers: Mapping[str | None, Callable[[], M]]) -> None:
        self._client, self._workers, self._name = client, list(makers), os.urandom(8).hex()
        self._here = makers[None]() if client is None else None
        if client is not None:
            self._ask(self._workers, _settle, makers)

    def each(self, method: Callable[Concatenate[M, P], R], *args: P.args, **kwargs: P.kwargs) -> list[R]:
        if self._here is not None:
            return [method(self._here, *args, **kwargs)]
        answers = self._ask(self._workers, _start, method, args, kwargs)
        while True:
            errors = [value for state, value in answers.values() if state == "failed"]
            busy = [worker for worker in self._workers if answers[worker][0] == "busy"]
            cause = first_cause(errors)
            if cause and not (busy and isinstance(cause, LostNeighbour)):
                raise cause
            if not busy:
                return [answers[worker][1] for worker in self._workers]
            answers |= self._ask(busy, _answer)

    def agree_on(self, call: str) -> None:
        pass

    def lead(self, function: Callable[[], R]) -> R:
        return function()

    def close(self) -> None:
        if self._here is not None:
            self._here.close()
            return
        with suppress(OSError, HpckitError):  # after an error, the cluster may be past asking
            if living := self._living(self._workers):
                self._ask(living, _leave)

    def _living(self, workers: list[str | None]) -> list[str | None]:
        known = self._client.nthreads()
        return [worker for worker in workers if worker in known]

    def _ask(self, workers: list[str | None], function: Any, *args: Any) -> dict[str | None, Any]:
        gone = set(workers).difference(self._living(workers))
        answers = {} if gone else self._client.run(function, self._name, *args, workers=workers, on_error="return")
        if gone := gone or {worker for worker, answer in answers.items() if isinstance(answer, OSError)}:
            remedy = "See its log. With `retries` and `checkpoint: true`, a step goes on from its last checkpoint."
            raise HpckitError(f"the worker {gone.pop()} is gone, and its part of the field with it", remedy)
        for answer in answers.values():
            if isinstance(answer, BaseException):
                raise answer
        return answers


def first_cause(errors: Iterable[BaseException]) -> BaseException | None:
    """One rank's error makes its neighbours fail too, and only the first tells the cause."""
    return min(errors, key=lambda error: isinstance(error, LostNeighbour), default=None)


def own_place() -> tuple[str, ...]:
    """Slurm tells each process the path to its node, as in top.leaf3.gpu07."""
    return (*os.environ.get("SLURM_TOPOLOGY_ADDR", "").split(".")[:-1], socket.gethostname())


def _whereabouts(dask_worker: Any) -> tuple[int, tuple[str, ...], int, int]:
    """The rank, the place, and the free memory of the node and of this worker."""
    shared, limit = free_memory(), dask_worker.memory_manager.memory_limit
    return (
        Context.current().rank,
        own_place(),
        shared,
        limit - dask_worker.monitor.get_process_memory() if limit else shared,
    )


def _settle(name: str, makers: Mapping[str, Callable[[], Member]], dask_worker: Any) -> None:
    _RESIDENT[name + dask_worker.address] = _Resident(makers[dask_worker.address]())


async def _start(name: str, method: Any, args: Any, kwargs: Any, dask_worker: Any) -> tuple[str, Any]:
    resident = _RESIDENT[name + dask_worker.address]

    def call() -> tuple[str, Any]:
        try:
            return "done", method(resident.member, *args, **kwargs)
        except Exception as error:
            resident.member.hang_up()
            return "failed", portable(error, f"worker {dask_worker.name}")

    resident.call = resident.thread.submit(call)
    return await _answer(name, dask_worker)


async def _answer(name: str, dask_worker: Any) -> tuple[str, Any]:
    call = _RESIDENT[name + dask_worker.address].call
    await asyncio.wait([asyncio.wrap_future(call)], timeout=_PATIENCE)
    return call.result() if call.done() else ("busy", None)


async def _leave(name: str, dask_worker: Any) -> None:
    if resident := _RESIDENT.pop(name + dask_worker.address, None):
        resident.member.hang_up()
        closing = resident.thread.submit(resident.member.close)
        resident.thread.shutdown(wait=False)
        await asyncio.wait([asyncio.wrap_future(closing)], timeout=2 * _PATIENCE)


def portable(error: BaseException, process: str) -> BaseException:
    """An error that survives the way to the driver, with the place where it arose."""
    trace = "".join(traceback.format_tb(error.__traceback__)[1:])
    try:
        pickle.loads(pickle.dumps(error))
    except Exception:
        error = RuntimeError(f"{type(error).__name__}: {error}")
    if not isinstance(error, HpckitError):
        error.add_note(f"on {process}:\n{trace.rstrip()}")
    return error
