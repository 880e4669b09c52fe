"""A team whose members are the ranks of an MPI job. Every rank runs the same program, and makes the same calls."""

from __future__ import annotations

import os
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Concatenate, Generic, NoReturn, cast

from hpckit.domain.team import M, P, R, Worker, first_cause, own_place, portable
from hpckit.model.errors import InputError
from hpckit.model.ranks import PASSED_ON
from hpckit.node.memory import free_memory
from hpckit.shim.context import Context

_CALL_BYTES = 32


@dataclass(frozen=True)
class _Order:
    """From rank 0, while it leads."""

    method: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


@dataclass(frozen=True)
class _Outcome:
    value: Any = None
    error: BaseException | None = None


def mpi_world(ctx: Context) -> Any:
    """MPI's communicator of the step's ranks."""
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        cause = f"a domain on {ctx.world_size} ranks needs mpi4py: {str(error).splitlines()[0]}"
        remedy = "Install the extra 'mpi' for the site's MPI and load that in `modules`, or use `launch: dask`."
        raise InputError(cause, remedy) from None
    if MPI.COMM_WORLD.size != ctx.world_size:
        remedy = "MPI needs `launch: ranks`, Slurm, and `mpi` in the site profile. Mend that, or use `launch: dask`."
        raise InputError(f"MPI sees {MPI.COMM_WORLD.size} of the {ctx.world_size} ranks", remedy)
    return MPI.COMM_WORLD


def find_ranks(world: Any) -> list[Worker]:
    found = world.allgather((own_place(), free_memory()))
    nodes = [place[-1] for place, _ in found]
    return [Worker(None, place, memory // nodes.count(place[-1])) for place, memory in found]


class MpiTeam(Generic[M]):
    """`make(communicator)` gives this rank's member, or None if it has no part in the work."""

    def __init__(self, world: Any, make: Callable[[Any], M | None], timeout: float) -> None:
        # A communicator of its own keeps its messages apart from the program's.
        self._communicator = world.Dup()
        self._member = make(self._communicator)
        self._timeout = timeout
        self._is_leading = self._has_failed = False

    def agree_on(self, call: str) -> None:
        if self._has_failed or not self._communicator:
            return
        own, calls = call.encode().ljust(_CALL_BYTES)[:_CALL_BYTES], bytearray(_CALL_BYTES * self._communicator.size)
        self._meeting = self._communicator.Iallgather(own, calls)
        deadline = time.monotonic() + self._timeout
        while not self._meeting.Test():
            if time.monotonic() > deadline:
                self._disagree(
                    f"rank {self._communicator.rank} has waited {self._timeout:g} s for the others at `{call}`"
                )
            os.sched_yield()
        first, *others = (calls[at : at + _CALL_BYTES].decode().strip() for at in range(0, len(calls), _CALL_BYTES))
        for rank, other in enumerate(others, 1):
            if other != first:
                self._disagree(f"rank 0 calls the domain's `{first}`, and rank {rank} its `{other}`")

    def each(self, method: Callable[Concatenate[M, P], R], *args: P.args, **kwargs: P.kwargs) -> list[R]:
        order = _Order(method, args, kwargs)
        if self._is_leading:
            self._communicator.bcast(order)
            answers = self._communicator.gather(self._obey(order))
        else:
            answers = self._communicator.allgather(self._obey(order))
        outcomes = [outcome for outcome in answers if outcome]
        if cause := first_cause(outcome.error for outcome in outcomes if outcome.error):
            self._fail(cause)
        return [outcome.value for outcome in outcomes]

    def lead(self, function: Callable[[], R]) -> R:
        """Rank 0 calls it while the others serve. All then give its value, or raise its error."""
        if self._communicator.rank:
            return cast(R, self._serve())
        self._is_leading = True
        try:
            value = function()
        except BaseException as error:
            self._communicator.bcast(_Outcome(error=portable(error, "rank 0") if self._is_own_fault(error) else error))
            self._is_leading = False
            self._fail(error)
        self._is_leading = False
        self._communicator.bcast(_Outcome(value))
        return value

    def close(self) -> None:
        if self._member:
            self._member.close()
        # After a failure, stray messages would reach the next communicator that is given this one's number.
        if self._communicator and not self._has_failed:
            self._communicator.Free()

    def _fail(self, error: BaseException) -> NoReturn:
        self._has_failed = True
        notes, own = getattr(error, "__notes__", [""]), f"on rank {self._communicator.rank}:"
        # While rank 0 leads, the error has yet to go to the others, one of which may be its source.
        if notes[-1].startswith("on rank ") and not notes[-1].startswith(own) and not self._is_leading:
            notes.insert(0, PASSED_ON)
        raise error

    def _disagree(self, cause: str) -> NoReturn:
        self._has_failed = True
        raise InputError(cause, "Every rank must make the same calls. Call it on all, and use the result on one.")

    def _is_own_fault(self, error: BaseException) -> bool:
        """A member's error has its place already, and a pause is no fault."""
        return isinstance(error, Exception) and not self._has_failed

    def _serve(self) -> Any:
        while isinstance(word := self._communicator.bcast(None), _Order):
            self._communicator.gather(self._obey(word))
        if word.error:
            self._fail(word.error)
        return word.value

    def _obey(self, order: _Order) -> _Outcome | None:
        if self._member is None:
            return None
        try:
            return _Outcome(order.method(self._member, *order.args, **order.kwargs))
        except Exception as error:
            self._member.hang_up()
            return _Outcome(error=portable(error, f"rank {self._communicator.rank}"))
