"""One direct connection between two workers. Dask's own channels would cost a stencil a third of its speed.

Both ends prove that they know their team's secret. The data are not encrypted. Two workers on one node pass them
through shared memory, and use the socket only to say so and to notice each other's death.
"""

from __future__ import annotations

import hmac
import mmap
import os
import select
import socket
import struct
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hpckit.domain.halo import Arrays, LostNeighbour, unequal_halos

Address = tuple[str, int]

#: Seconds for a neighbour to turn up.
CONNECT_TIMEOUT = 120.0
_HANDSHAKE_TIMEOUT = 5.0
_NONCE = 32
#: A process id, and its descriptors of two files in memory that start with a random token.
_OFFER = struct.Struct("<3i16s")
_LENGTH = struct.Struct("<Q")
#: Bytes that the two ends of a connection buffer between them, with Linux's defaults.
_SOCKETS_HOLD = 2**22
#: A node that vanishes sends no word. These notice it in about a minute.
_KEEPALIVE = {"TCP_KEEPIDLE": 20, "TCP_KEEPINTVL": 10, "TCP_KEEPCNT": 4}


class _Mailbox:
    """A file in memory that one process fills and its neighbour reads. It has no name, so a kill leaves nothing."""

    def __init__(self, descriptor: int, own: bool) -> None:
        self.file = os.fdopen(descriptor, "r+b" if own else "rb", buffering=0)
        self._own, self._bytes = own, np.empty(0, np.uint8)

    def space(self, size: int) -> NDArray[np.uint8]:
        if size > len(self._bytes):
            if self._own:
                self.file.truncate(size)
            access = mmap.ACCESS_WRITE if self._own else mmap.ACCESS_READ
            self._bytes = np.frombuffer(mmap.mmap(self.file.fileno(), size, access=access), np.uint8)
        return self._bytes[:size]


class Link:
    """A swap is `post`, then `pump` until nothing is left, then `deliver`."""

    def __init__(self, connection: socket.socket, rank: int, peer: int) -> None:
        self.socket, self.rank, self.peer = connection, rank, peer
        self._outgoing: list[memoryview] = []
        self._incoming: list[memoryview] = []
        self._targets: Arrays = ()
        self._expected = 0
        self._length = bytearray(_LENGTH.size)
        self._buffers = np.empty((2, 0), np.uint8)
        #: Used in turn: a neighbour's message proves that it has read the last but one of ours.
        self._own: list[_Mailbox] = []
        self._theirs: list[_Mailbox] = []

    @classmethod
    def call(cls, address: Address, rank: int, peer: int, secret: bytes, share: bool) -> Link:
        try:
            link = cls(socket.create_connection(address, CONNECT_TIMEOUT), rank, peer)
        except OSError as error:
            remedy = "Set `interface` in the site profile to a network that all nodes share."
            raise LostNeighbour(f"rank {rank} cannot reach rank {peer} at {address[0]}: {error}", remedy) from None
        if not link._greet(secret, share):
            raise link.lost("whoever answered does not know the team's secret")
        return link

    @classmethod
    def answer(cls, listener: socket.socket, rank: int, peer: int, secret: bytes, share: bool) -> Link:
        deadline = time.monotonic() + CONNECT_TIMEOUT
        with suppress(OSError):
            while (left := deadline - time.monotonic()) > 0:
                listener.settimeout(left)
                link = cls(listener.accept()[0], rank, peer)
                link.socket.settimeout(_HANDSHAKE_TIMEOUT)
                if link._greet(secret, share):
                    return link
        raise LostNeighbour(f"rank {rank} was never called by its neighbour, rank {peer}")

    @property
    def shares_memory(self) -> bool:
        return bool(self._theirs)

    @property
    def needs_tending(self) -> bool:
        """Whether this end or the other would stall, if nobody pumped until the swap's result is needed."""
        return bool(self._outgoing) or (not self.shares_memory and self._expected > _SOCKETS_HOLD)

    @property
    def events(self) -> int:
        """What the swap still waits for."""
        return select.POLLOUT * bool(self._outgoing) | select.POLLIN * bool(self._incoming)

    def post(self, sources: Arrays, targets: Arrays) -> None:
        """With no arrays, only a word is swapped."""
        size = sum(source.nbytes for source in sources)
        self._outgoing, self._incoming = [memoryview(_LENGTH.pack(size))], [memoryview(self._length)]
        self._expected, self._targets = sum(target.nbytes for target in targets), targets
        if not sources and not targets:
            pass
        elif self.shares_memory:
            self._own.reverse()
            self._theirs.reverse()
            _pack(sources, self._own[0].space(size))
        elif all(array.flags.c_contiguous for array in (*sources, *targets)):
            self._outgoing += map(_bytes_of, sources)
            self._incoming += map(_bytes_of, targets)
            self._targets = ()
        else:
            if self._buffers.shape[1] != size:
                self._buffers = np.empty((2, size), np.uint8)
            _pack(sources, self._buffers[0])
            self._outgoing.append(self._buffers[0].data)
            self._incoming.append(self._buffers[1].data)
        self._move(self._outgoing, self.socket.send)

    def pump(self) -> bool:
        """Send and receive what can be without waiting. Gives whether the swap is through."""
        self._move(self._outgoing, self.socket.send)
        self._move(self._incoming, self.socket.recv_into)
        return not self._outgoing and not self._incoming

    def deliver(self) -> None:
        if not self._targets:
            return
        space = self._theirs[0].space(self._expected) if self.shares_memory else self._buffers[1]
        for target, part in zip(self._targets, _parts(space, self._targets), strict=True):
            target[...] = part

    def lost(self, why: str) -> LostNeighbour:
        return LostNeighbour(f"rank {self.rank} lost its neighbour, rank {self.peer}: {why}")

    def close(self) -> None:
        hang_up(self.socket)
        self.socket.close()
        for mailbox in (*self._own, *self._theirs):
            mailbox.file.close()

    def _move(self, queue: list[memoryview], move: Callable[[memoryview], int]) -> None:
        while queue:
            try:
                moved = move(queue[0])
            except BlockingIOError:
                return
            except OSError as error:
                raise self.lost(error.strerror or str(error)) from None
            if not moved and queue[0]:
                raise self.lost("it closed the connection")
            queue[0] = queue[0][moved:]
            if not queue[0] and queue.pop(0).obj is self._length:
                (sent,) = _LENGTH.unpack(self._length)
                if sent != self._expected:
                    raise unequal_halos(self.peer, f"{sent:,}", self.rank, self._expected)

    def _greet(self, secret: bytes, share: bool) -> bool:
        """Each side signs the other's random challenge, with both ranks, so that no answer can be replayed."""

        def signed(challenge: bytes, signer: int, reader: int) -> bytes:
            return hmac.digest(secret, b"%d>%d:%b" % (signer, reader, challenge), "sha256")

        with suppress(OSError):
            self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            challenge = os.urandom(_NONCE)
            proof = self._trade(signed(self._trade(challenge), self.rank, self.peer))
            if hmac.compare_digest(proof, signed(challenge, self.peer, self.rank)):
                self.socket.settimeout(CONNECT_TIMEOUT)
                self._share_memory(share)
                self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
                for name in _KEEPALIVE.keys() & dir(socket):
                    self.socket.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), _KEEPALIVE[name])
                self.socket.setblocking(False)
                return True
        self.close()
        return False

    def _share_memory(self, wanted: bool) -> None:
        """If each side can read the other's token. Containers on one node may not see each other's processes."""
        token, descriptors = os.urandom(16), [-1, -1]
        if wanted and hasattr(os, "memfd_create"):
            descriptors = [os.memfd_create("hpckit-halo") for _ in descriptors]
            self._own = [_Mailbox(descriptor, own=True) for descriptor in descriptors]
            for mailbox in self._own:
                mailbox.file.write(token)
        pid, *descriptors, token = _OFFER.unpack(self._trade(_OFFER.pack(os.getpid(), *descriptors, token)))
        opened = []
        with suppress(OSError):
            for path in (f"/proc/{pid}/fd/{descriptor}" for descriptor in descriptors if self._own):
                if "hpckit-halo" in os.readlink(path):
                    opened.append(_Mailbox(os.open(path, os.O_RDONLY), own=False))
        works = [mailbox.file.read(len(token)) for mailbox in opened] == [token, token]
        self._theirs = opened
        if self._trade(bytes([works])) != b"\1" or not works:
            for mailbox in (*self._own, *opened):
                mailbox.file.close()
            self._own, self._theirs = [], []

    def _trade(self, message: bytes) -> bytes:
        """Send a message, and receive one of its length."""
        self.socket.sendall(message)
        answer = b""
        while len(answer) < len(message):
            if not (piece := self.socket.recv(len(message) - len(answer))):
                raise ConnectionResetError
            answer += piece
        return answer


def hang_up(connection: socket.socket) -> None:
    """Unlike `close`, this wakes a thread that waits on the socket."""
    with suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)


def _bytes_of(array: NDArray[Any]) -> memoryview:
    return array.reshape(-1).view(np.uint8).data


def _pack(arrays: Arrays, space: NDArray[np.uint8]) -> None:
    for array, part in zip(arrays, _parts(space, arrays), strict=True):
        part[...] = array


def _parts(space: NDArray[np.uint8], arrays: Arrays) -> list[NDArray[Any]]:
    """`space` as arrays like these, one after another."""
    parts, offset = [], 0
    for array in arrays:
        parts.append(np.ndarray(array.shape, array.dtype, space.data, offset))
        offset += array.nbytes
    return parts
