"""Halos between the ranks of an MPI job, over whatever network the site's MPI uses."""

from __future__ import annotations

import ctypes
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
from mpi4py import MPI

from hpckit.domain.grid import Block, Face, Grid
from hpckit.domain.halo import TIMEOUT, Halo, Transfers, unequal_halos

#: Set to 1 or 0, it overrules what the MPI library says of itself.
CUDA_AWARE = "HPCKIT_CUDA_AWARE_MPI"
#: Cray's MPICH and MVAPICH take a GPU's buffers only if they are told to.
_SWITCHES = ("MPICH_GPU_SUPPORT_ENABLED", "MV2_USE_CUDA")
#: The tag of a neighbour's word that it has failed. A halo's tag tells its face.
_HUNG_UP = 0


@dataclass(frozen=True)
class _Receipt:
    """One array on its way in. It lands in `buffer`, which is a copy if `target` is not contiguous."""

    face: Face
    target: Any
    buffer: Any


class MpiHalo(Halo):
    def __init__(self, grid: Grid, block: Block, communicator: Any, timeout: float = TIMEOUT) -> None:
        """`communicator` must carry no other message from rank to rank."""
        super().__init__(grid, block, timeout)
        self.cuda_aware = is_cuda_aware()
        self._communicator = communicator
        self._alarm = communicator.Irecv(bytearray(), MPI.ANY_SOURCE, _HUNG_UP)
        #: The round that is under way: its receipts' requests first, then those of what is sent.
        self._requests: list[Any] = []
        self._has_hung_up = False

    @contextmanager
    def swapping(self, first: Transfers | None = None, *later: Transfers) -> Iterator[None]:
        receipts = self._post(first or {})
        yield
        self._finish(receipts)
        for transfers in later:
            self._finish(self._post(transfers))

    def hang_up(self) -> None:
        if self._has_hung_up:
            return
        self._has_hung_up = True
        for rank in set(self.block.neighbours.values()) - {self.block.rank}:
            self._communicator.Isend(b"", rank, _HUNG_UP).Free()

    def close(self) -> None:
        if self._alarm:
            self._alarm.Cancel()
            self._alarm.Wait()
        # MPI may still read and write the buffers of a round that failed, so they must outlive this halo.
        _ABANDONED.extend(filter(None, self._requests))

    def _post(self, transfers: Transfers) -> list[_Receipt]:
        transfers = self._wrap_around(transfers)
        receipts = []
        self._requests = []
        for (axis, side), (_, targets) in transfers.items():
            for target in targets:
                buffer = target if _is_contiguous(target) else np.empty(target.shape, target.dtype)
                receipts.append(_Receipt((axis, side), target, buffer))
                rank = self.block.neighbours[axis, side]
                self._requests.append(self._communicator.Irecv(_as_bytes(buffer), rank, _tag(axis, -side)))
        for face, (sources, _) in transfers.items():
            for source in sources:
                buffer = source if _is_contiguous(source) else np.ascontiguousarray(source)
                rank = self.block.neighbours[face]
                self._requests.append(self._communicator.Isend(_as_bytes(buffer), rank, _tag(*face)))
        return receipts

    def _finish(self, receipts: list[_Receipt]) -> None:
        deadline = time.monotonic() + self.timeout
        status = MPI.Status()
        for receipt, request in zip(receipts, self._requests, strict=False):
            sender, wanted = self.block.neighbours[receipt.face], receipt.buffer.nbytes
            try:
                self._await(request, status, receipt.face, deadline)
            except MPI.Exception as error:
                if error.Get_error_class() != MPI.ERR_TRUNCATE:
                    raise
                raise unequal_halos(sender, f"over {wanted:,}", self.block.rank, wanted) from None
            if status.Get_count(MPI.BYTE) != wanted:
                raise unequal_halos(sender, f"{status.Get_count(MPI.BYTE):,}", self.block.rank, wanted)
            if receipt.buffer is not receipt.target:
                receipt.target[...] = receipt.buffer
        for receipt, request in zip(receipts, self._requests[len(receipts) :], strict=True):
            self._await(request, status, receipt.face, deadline)

    def _await(self, request: Any, status: Any, face: Face, deadline: float) -> None:
        """MPI's own wait would last for ever once a neighbour has failed."""
        while not request.Test(status):
            if self._alarm.Test():
                raise self._lost(face, "it, or another neighbour, has failed")
            if time.monotonic() > deadline:
                raise self._lost(face, f"it was silent for {self.timeout:g} s")
            os.sched_yield()


_ABANDONED: list[Any] = []


def is_cuda_aware() -> bool:
    if CUDA_AWARE in os.environ:
        return os.environ[CUDA_AWARE] == "1"
    if any(os.environ.get(name) == "1" for name in _SWITCHES):
        return True
    # Open MPI and MPICH 4 have this function. A search in mpi4py's module finds those of the library that it links.
    query = getattr(ctypes.CDLL(MPI.__file__), "MPIX_Query_cuda_support", None)
    return bool(query and query())


def _tag(axis: int, side: int) -> int:
    """Of what leaves through this face. On a periodic axis of two blocks, one rank lies beyond both faces."""
    return 1 + 2 * axis + (side > 0)


def _is_contiguous(array: Any) -> bool:
    return not isinstance(array, np.ndarray) or array.flags.c_contiguous


def _as_bytes(array: Any) -> list[Any]:
    if isinstance(array, np.ndarray):
        return [array.reshape(-1).view(np.uint8), MPI.BYTE]
    return [array, MPI.BYTE]
