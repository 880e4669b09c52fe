"""Direct halo exchange between neighbouring workers.

Planes go from one array's memory straight into the other's, over a socket of their own: Dask's own channels cost a
third of the speed. Both ends prove that they know the team's secret. The planes themselves are not encrypted.
"""

from __future__ import annotations

import hmac
import os
import selectors
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from numpy.typing import NDArray

from hpckit.model.errors import HpckitError

#: Seconds of silence after which a neighbour counts as lost. One that died on a living node is noticed at once.
TIMEOUT = 600.0
_HANDSHAKE_TIMEOUT = 5.0
_NONCE = 32


class Halo:
    """One worker's links to the ranks before and after it."""

    def __init__(self, rank: int, size: int, host: str, secret: bytes) -> None:
        self.rank = rank
        self.size = size
        self._secret = secret
        self._listener = socket.create_server((host, 0))
        self._links: dict[int, socket.socket] = {}

    @property
    def address(self) -> tuple[str, int]:
        host, port = self._listener.getsockname()
        return host, port

    def connect(self, addresses: list[tuple[str, int]]) -> None:
        """Every rank calls this at the same time, with the same list."""
        # Even ranks call first and odd ranks answer first, so that no wait runs down the whole line.
        for calling in (True, False) if self.rank % 2 == 0 else (False, True):
            if calling and self.rank + 1 < self.size:
                self._links[self.rank + 1] = self._call(addresses[self.rank + 1])
            elif not calling and self.rank > 0:
                self._links[self.rank - 1] = self._answer()
        self._listener.close()
        for link in self._links.values():
            link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            link.setblocking(False)

    @contextmanager
    def exchanging(self, field: NDArray[Any], width: int) -> Iterator[None]:
        """Fill the `width` outer planes at each end of `field` from the neighbours' inner ones.

        Sending starts on entry, so work on planes further in can overlap it. The halo is complete on exit.
        """
        ends = {
            self.rank - 1: (field[width : 2 * width], field[:width]),
            self.rank + 1: (field[-2 * width : -width], field[-width:]),
        }
        transfers = {peer: [part.data.cast("B") for part in ends[peer]] for peer in self._links}
        for peer, (outgoing, _) in transfers.items():
            transfers[peer][0] = self._move(peer, outgoing, sending=True)
        yield
        self._complete(transfers)

    def close(self) -> None:
        for link in (self._listener, *self._links.values()):
            link.close()

    def _complete(self, transfers: dict[int, list[memoryview]]) -> None:
        while True:
            for peer, (outgoing, incoming) in transfers.items():
                transfers[peer] = [self._move(peer, outgoing, sending=True), self._move(peer, incoming, sending=False)]
            if not (transfers := {peer: parts for peer, parts in transfers.items() if any(parts)}):
                return
            with selectors.PollSelector() as selector:
                for peer, (outgoing, incoming) in transfers.items():
                    events = selectors.EVENT_WRITE * bool(outgoing) | selectors.EVENT_READ * bool(incoming)
                    selector.register(self._links[peer], events)
                if not selector.select(TIMEOUT):
                    raise self._lost(next(iter(transfers)), f"it was silent for {TIMEOUT:.0f} s")

    def _move(self, peer: int, rest: memoryview, sending: bool) -> memoryview:
        """Send or receive what can be without waiting, and give what is left."""
        if not rest:
            return rest
        try:
            moved = self._links[peer].send(rest) if sending else self._links[peer].recv_into(rest)
        except BlockingIOError:
            return rest
        except OSError as error:
            raise self._lost(peer, str(error)) from None
        if not moved:
            raise self._lost(peer, "it closed the connection")
        return rest[moved:]

    def _lost(self, peer: int, why: str) -> HpckitError:
        return HpckitError(
            f"rank {self.rank} lost its neighbour, rank {peer}: {why}", "See that rank's error in the log."
        )

    def _call(self, address: tuple[str, int]) -> socket.socket:
        link = socket.create_connection(address, TIMEOUT)
        if not self._greet(link, self.rank + 1):
            link.close()
            raise self._lost(self.rank + 1, "whoever answered does not know the team's secret")
        return link

    def _answer(self) -> socket.socket:
        deadline = time.monotonic() + TIMEOUT
        self._listener.settimeout(TIMEOUT)
        while time.monotonic() < deadline:
            link, _ = self._listener.accept()
            link.settimeout(_HANDSHAKE_TIMEOUT)
            if self._greet(link, self.rank - 1):
                return link
            link.close()
        raise self._lost(self.rank - 1, "it did not call")

    def _greet(self, link: socket.socket, peer: int) -> bool:
        """Each side signs the other's random challenge, with both ranks, so that no answer can be replayed."""

        def signed(challenge: bytes, signer: int, reader: int) -> bytes:
            return hmac.digest(self._secret, b"%d>%d:%b" % (signer, reader, challenge), "sha256")

        own = os.urandom(_NONCE)
        try:
            with link.makefile("rb", buffering=0) as stream:

                def receive() -> bytes:
                    return b"".join(stream.read(1) or b"" for _ in range(_NONCE))

                link.sendall(own)
                link.sendall(signed(receive(), self.rank, peer))
                return hmac.compare_digest(receive(), signed(own, peer, self.rank))
        except OSError:
            return False
