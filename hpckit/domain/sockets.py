"""Halos between Dask's workers: over a socket of their own, and through shared memory on one node."""

from __future__ import annotations

import os
import select
import socket
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hpckit.domain.grid import Block, Face, Grid
from hpckit.domain.halo import TIMEOUT, Buffers, Channel, Halo, Transfers, pages
from hpckit.domain.link import Address, Link, hang_up

#: Seconds for which a neighbour is awaited without sleeping: waking a core costs more than most waits last.
_SPIN = 0.002
#: In milliseconds.
_LONGEST_POLL = 2**31 - 1


class SocketHalo(Halo):
    def __init__(self, grid: Grid, block: Block, host: str = "127.0.0.1", timeout: float = TIMEOUT) -> None:
        super().__init__(grid, block, timeout)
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

    @contextmanager
    def swapping(self, first: Transfers | None = None, *later: Transfers) -> Iterator[None]:
        links = self._post(first or {})
        # What the sockets took at once travels by itself. The rest needs a thread to keep it moving.
        if any(link.needs_tending for link in links) or (later and self.links):
            arrival = self._courier.submit(self._finish, links, later, 0)
            yield
            arrival.result()
        else:
            yield
            self._finish(links, later, _SPIN)

    def channel(self, sizes: Mapping[Face, int], allocate: Callable[[int], Any] | None = None) -> Channel:
        """A neighbour on this node reads the very pages that were filled, so the host copies nothing."""
        near = {face: size for face, size in sizes.items() if face in self.links and self.links[face].shares_memory}
        if allocate or not near:
            return super().channel(sizes, allocate)
        far = {face: (pages(size), pages(size)) for face, size in sizes.items() if face not in near}
        transfers: Transfers = {
            **dict.fromkeys(near, ((), ())),
            **{face: ([outgoing], [incoming]) for face, (outgoing, incoming) in far.items()},
        }
        # Two sets take turns: a neighbour's word proves only that it has read the last but one.
        return Channel(self, [({**self._share(near), **far}, transfers) for _ in range(2)])

    def hang_up(self) -> None:
        """Any thread may call this."""
        for connection in (*self._listeners.values(), *(link.socket for link in list(self.links.values()))):
            hang_up(connection)

    def close(self) -> None:
        self.hang_up()
        self._courier.shutdown()
        for listener in self._listeners.values():
            listener.close()
        for link in self.links.values():
            link.close()

    def _share(self, sizes: Mapping[Face, int]) -> Buffers:
        """For each face, a file in memory of this process's and one of the neighbour's."""
        own: dict[Face, NDArray[np.uint8]] = {}
        offers = {}
        with ExitStack() as files:
            for face, size in sizes.items():
                file = files.enter_context(open(os.memfd_create("hpckit-halo"), "r+b"))
                file.truncate(size)
                own[face] = pages(size, file.fileno())
                offers[face] = [np.array([os.getpid(), file.fileno()])], [np.zeros(2, int)]
            with self.swapping(offers):
                pass
            buffers = {}
            for face, (_, [(pid, descriptor)]) in offers.items():
                with open(f"/proc/{pid}/fd/{descriptor}", "r+b") as theirs:
                    buffers[face] = own[face], pages(sizes[face], theirs.fileno())
            # The files stay open until the neighbours have opened them too.
            with self.swapping(dict.fromkeys(sizes, ((), ()))):
                return buffers

    def _post(self, transfers: Transfers) -> list[Link]:
        links = []
        for face, (sources, targets) in self._wrap_around(transfers).items():
            self.links[face].post(sources, targets)
            links.append(self.links[face])
        return links

    def _finish(self, links: list[Link], later: Sequence[Transfers], spin: float) -> None:
        sleep_after = time.perf_counter() + spin
        while busy := [link for link in links if not link.pump()]:
            if time.perf_counter() < sleep_after:
                os.sched_yield()
                continue
            poll = select.poll()
            for link in busy:
                poll.register(link.socket, link.events)
            if not poll.poll(min(1000 * self.timeout, _LONGEST_POLL)):
                raise busy[0].lost(f"it was silent for {self.timeout:g} s")
        for link in links:
            link.deliver()
        if later:
            self._finish(self._post(later[0]), later[1:], spin)
