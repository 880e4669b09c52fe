"""Halo exchange: fills the cells around a block from its neighbours, while the block's inside is computed."""

from __future__ import annotations

import os
import selectors
import socket
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

from numpy.typing import NDArray

from hpckit.domain.grid import Block, Face, Grid, view
from hpckit.domain.link import Address, Arrays, Link, hang_up
from hpckit.model.errors import InputError

#: Seconds of silence after which a neighbour that still lives counts as lost.
TIMEOUT = 1800.0
#: Seconds for which a neighbour is awaited without sleeping: waking a core costs more than most waits last.
_SPIN = 0.002

#: For each face: what is sent through it, and what is filled from it.
Transfers = Mapping[Face, tuple[Arrays, Arrays]]


class Halo:
    """One block's links to its neighbours. Every rank must make the same exchanges in the same order."""

    def __init__(self, grid: Grid, block: Block, host: str = "127.0.0.1", timeout: float = TIMEOUT) -> None:
        self.grid, self.block, self.timeout = grid, block, timeout
        self.links: dict[Face, Link] = {}
        called = [axis for (axis, side), rank in block.neighbours.items() if side < 0 and rank != block.rank]
        self._listeners = {axis: socket.create_server((host, 0)) for axis in called}
        self._courier = ThreadPoolExecutor(1, "halo")

    @property
    def addresses(self) -> dict[int, Address]:
        """Where the lower neighbour along each axis is to call."""
        return {axis: listener.getsockname() for axis, listener in self._listeners.items()}

    def connect(self, addresses: Mapping[int, Mapping[int, Address]], secret: bytes, share: bool = True) -> None:
        """Every rank calls this at once, with each rank's `addresses`. Without `share`, all data go by socket."""
        rank = self.block.rank
        for axis, position in enumerate(self.block.index):
            # Even blocks call first and odd blocks answer first, so that no wait runs down the whole line.
            for side in (-1, 1) if position % 2 else (1, -1):
                if (peer := self.block.neighbours.get((axis, side), rank)) == rank:
                    continue
                if side > 0:
                    self.links[axis, side] = Link.call(addresses[peer][axis], rank, peer, secret, share)
                else:
                    self.links[axis, side] = Link.answer(self._listeners[axis], rank, peer, secret, share)
                    self._listeners[axis].close()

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

    @contextmanager
    def swapping(self, first: Transfers | None = None, *later: Transfers) -> Iterator[None]:
        """Swap any arrays with the neighbours, such as copies of a GPU's faces, in one round or several."""
        links = self._post(first or {})
        # What the sockets took at once travels by itself. The rest needs a thread to keep it moving.
        if any(link.events & selectors.EVENT_WRITE for link in links) or (later and self.links):
            arrival = self._courier.submit(self._finish, links, later)
            yield
            arrival.result()
        else:
            yield
            deadline = time.perf_counter() + _SPIN
            while any(link.events for link in links) and time.perf_counter() < deadline:
                for link in links:
                    link.pump()
                os.sched_yield()
            self._finish(links, later)

    def hang_up(self) -> None:
        """Any thread may call this. The neighbours, and a thread that waits for them, get an error at once."""
        for connection in (*self._listeners.values(), *(link.socket for link in list(self.links.values()))):
            hang_up(connection)

    def close(self) -> None:
        self.hang_up()
        self._courier.shutdown()
        for listener in self._listeners.values():
            listener.close()
        for link in self.links.values():
            link.close()

    def _post(self, transfers: Transfers) -> list[Link]:
        for (axis, side), (sources, targets) in transfers.items():
            if link := self.links.get((axis, side)):
                link.post(sources, targets)
            else:
                for target, source in zip(targets, transfers[axis, -side][0], strict=True):
                    target[...] = source
        return [self.links[face] for face in transfers if face in self.links]

    def _finish(self, links: list[Link], later: Sequence[Transfers]) -> None:
        for link in links:
            link.pump()
        while busy := [link for link in links if link.events]:
            with selectors.PollSelector() as selector:
                for link in busy:
                    selector.register(link.socket, link.events, link)
                if not (ready := selector.select(self.timeout)):
                    raise busy[0].lost(f"it was silent for {self.timeout:g} s")
            for key, _ in ready:
                key.data.pump()
        for link in links:
            link.deliver()
        if later:
            self._finish(self._post(later[0]), later[1:])
