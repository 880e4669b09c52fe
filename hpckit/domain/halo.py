"""Halo exchange: fills the cells around a block from its neighbours, while the block's inside is computed."""

from __future__ import annotations

import mmap
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hpckit.domain.grid import Block, Face, Grid, view
from hpckit.model.errors import HpckitError, InputError

#: Seconds of silence after which a neighbour that still lives counts as lost.
TIMEOUT = 1800.0

Arrays = Sequence[NDArray[Any]]
#: For each face: what is sent through it, and what is filled from it.
Transfers = Mapping[Face, tuple[Arrays, Arrays]]
#: For each face: the buffer that is sent through it, and the one that is filled from it.
Buffers = Mapping[Face, tuple[Any, Any]]


class LostNeighbour(HpckitError):
    """Mostly the echo of another rank's error."""

    def __init__(self, cause: str, remedy: str = "See that rank's error in the log.", place: str = "") -> None:
        super().__init__(cause, remedy, place)


def unequal_halos(sender: int, sent: str, receiver: int, wanted: int) -> HpckitError:
    cause = f"rank {sender} sent a halo of {sent} bytes, and rank {receiver} expects {wanted:,}"
    return HpckitError(cause, "Exchange the same fields, of the same type and in the same order, on every rank.")


class Halo(ABC):
    """One block's links to its neighbours. Every rank must make the same exchanges in the same order."""

    #: Whether `swapping` takes a GPU's arrays: any contiguous ones with a `__cuda_array_interface__`.
    cuda_aware = False

    def __init__(self, grid: Grid, block: Block, timeout: float = TIMEOUT) -> None:
        self.grid, self.block, self.timeout = grid, block, timeout

    def faces(self, field: NDArray[Any], face: Face) -> tuple[NDArray[Any], NDArray[Any]]:
        """The cells of `field` that leave through a face, and the halo beyond it."""
        axis, side = face
        width, length = self.grid.halo[axis], self.block.shape[axis]
        after = len(self.grid.shape) - axis - 1
        if field.ndim <= after or field.shape[-after - 1] != length + 2 * width:
            cause = f"a field of shape {field.shape} is not the block {self.block.shape} with a halo {self.grid.halo}"
            raise InputError(cause, "Make it with `subdomain.padded`.")
        inner, outer = (width, 0) if side < 0 else (length, length + width)
        rest = (slice(None),) * after
        return view(field, [slice(inner, inner + width), *rest]), view(field, [slice(outer, outer + width), *rest])

    @contextmanager
    def exchanging(self, *fields: NDArray[Any]) -> Iterator[None]:
        """Fill the fields' halos. Meanwhile, write neither to them nor to the cells that are a neighbour's halo."""
        rounds: dict[int, dict[Face, tuple[Arrays, Arrays]]] = {}
        for face in self.block.neighbours:
            pairs = [self.faces(field, face) for field in fields]
            # A corner travels as part of one axis's halo after another's.
            own = rounds.setdefault(face[0] if self.grid.corners else 0, {})
            own[face] = [pair[0] for pair in pairs], [pair[1] for pair in pairs]
        with self.swapping(*rounds.values()):
            yield

    @abstractmethod
    def swapping(self, first: Transfers | None = None, *later: Transfers) -> AbstractContextManager[None]:
        """Swap any arrays with the neighbours, in one round or several. They have arrived when the block ends."""

    def channel(self, sizes: Mapping[Face, int], allocate: Callable[[int], Any] | None = None) -> Channel:
        """Buffers of so many bytes for each face, for a GPU to fill and read. Every rank calls this at once.

        They are whole pages of the host's memory, which can be pinned, unless `allocate` makes them.
        """
        allocate = allocate or pages
        buffers = {face: (allocate(size), allocate(size)) for face, size in sizes.items()}
        transfers = {face: ([outgoing], [incoming]) for face, (outgoing, incoming) in buffers.items()}
        return Channel(self, [(buffers, transfers)])

    @abstractmethod
    def hang_up(self) -> None:
        """The neighbours, and a thread that waits for them, get an error at once."""

    @abstractmethod
    def close(self) -> None: ...

    def _wrap_around(self, transfers: Transfers) -> Transfers:
        """Fill the faces beyond which the block meets itself. Gives the others."""
        others = {}
        for (axis, side), (sources, targets) in transfers.items():
            if self.block.neighbours[axis, side] != self.block.rank:
                others[axis, side] = sources, targets
                continue
            for target, source in zip(targets, transfers[axis, -side][0], strict=True):
                target[...] = source
        return others

    def _lost(self, face: Face, why: str) -> LostNeighbour:
        return LostNeighbour(f"rank {self.block.rank} lost its neighbour, rank {self.block.neighbours[face]}: {why}")


class Channel:
    """Fill the outgoing ones of `buffers[turn]`, call `swap`, and read the incoming ones of those same buffers.

    They must have been read before the next swap.
    """

    def __init__(self, halo: Halo, turns: Sequence[tuple[Buffers, Transfers]]) -> None:
        self.buffers: list[Buffers] = [buffers for buffers, _ in turns]
        self.turn = 0
        self._halo, self._transfers = halo, [transfers for _, transfers in turns]

    def swap(self) -> None:
        with self._halo.swapping(self._transfers[self.turn]):
            pass
        self.turn = (self.turn + 1) % len(self.buffers)


def pages(size: int, descriptor: int = -1) -> NDArray[np.uint8]:
    """Bytes that share no page with anything else: of a file, or else of this process alone."""
    flags = mmap.MAP_PRIVATE if descriptor < 0 else mmap.MAP_SHARED
    return np.frombuffer(mmap.mmap(descriptor, size, flags), np.uint8)
