"""Objects that live on the Dask workers, one on each, in rank order and linked for halo exchange."""

from __future__ import annotations

import os
from collections.abc import Callable
from types import TracebackType
from typing import Any, Concatenate, Generic, ParamSpec, Self, TypeVar

from hpckit.cluster.halo import Halo
from hpckit.node.context import Context

M = TypeVar("M")
R = TypeVar("R")
P = ParamSpec("P")

#: In a worker: each team's links and member. They hold sockets, so Dask must never try to move or spill them.
_RESIDENT: dict[str, tuple[Halo, Any]] = {}


class Team(Generic[M]):
    """`build(halo)` makes the member on each of the first `size` workers. With no client, it does so here."""

    def __init__(self, client: Any, size: int, build: Callable[[Halo], M]) -> None:
        self._client = client
        self._name = os.urandom(8).hex()
        self._workers = workers_in_order(client)[:size]
        if len(self._workers) < size:
            raise ValueError(f"a team of {size} needs as many workers, and there are {len(self._workers)}")
        secret = os.urandom(32)
        addresses = self._everywhere(lambda rank: (_listen, self._name, rank, size, secret))
        self._everywhere(lambda _: (_join, self._name, addresses, build))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        if not isinstance(error, Exception):  # after an error, the workers may be past asking
            self._everywhere(lambda _: (_leave, self._name))

    def each(self, method: Callable[Concatenate[M, P], R], *args: P.args, **kwargs: P.kwargs) -> list[R]:
        """Call `method(member, ...)` on every worker at once, and give the results in rank order."""
        return self._everywhere(lambda _: (_apply, self._name, lambda member: method(member, *args, **kwargs)))

    def _everywhere(self, call_for: Callable[[int], tuple[Any, ...]]) -> list[Any]:
        calls = [call_for(rank) for rank in range(len(self._workers))]
        if self._client is None:
            return [function(*arguments) for function, *arguments in calls]
        futures = [
            self._client.submit(*call, workers=[worker], pure=False)
            for call, worker in zip(calls, self._workers, strict=True)
        ]
        return list(self._client.gather(futures))


def workers_in_order(client: Any) -> list[str]:
    """The workers' addresses by rank, so that neighbours in the list are close on the network."""
    if client is None:
        return [""]
    ranks = client.run(lambda: Context.current().rank)
    return sorted(ranks, key=lambda address: (ranks[address], address))


def _listen(name: str, rank: int, size: int, secret: bytes) -> tuple[str, int]:
    halo = Halo(rank, size, Context.current().address, secret)
    _RESIDENT[name] = halo, None
    return halo.address


def _join(name: str, addresses: list[tuple[str, int]], build: Callable[[Halo], Any]) -> None:
    halo = _RESIDENT[name][0]
    halo.connect(addresses)
    _RESIDENT[name] = halo, build(halo)


def _apply(name: str, function: Callable[[Any], R]) -> R:
    return function(_RESIDENT[name][1])


def _leave(name: str) -> None:
    _RESIDENT.pop(name)[0].close()
