"""The next version of a shard that a store already has, which readers may be in the middle of.

A reader fetches a shard's index and then its chunks, and the file may be replaced in between. So each version keeps the
chunks of the one before at their offsets, even those that it replaces. Such waste is taken back in steps that each keep
that rule: the chunks are copied to the end, then to the front, and then the end is cut off.
"""

from __future__ import annotations

import heapq
import os
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from hpckit.model.units import MIB
from hpckit.store.codec import ABSENT, checked, empty_index, unchecked
from hpckit.store.layout import ArraySpec, Index

#: Seconds for which a reader may still go by an index that was replaced.
READER_PATIENCE = 60
#: A shard is left as it is if its waste is no more than this part of its chunks, or than these bytes.
_TOLERATED, _TOLERATED_BYTES = 1 / 8, 16 * 1024
#: Where appends follow each other quickly, waste is taken back early once it is this many times the chunks.
_MOST_WASTE = 4
_BLOCK = 4 * MIB


class _Shard:
    def __init__(self, spec: ArraySpec, stream: BinaryIO) -> None:
        self.stream = stream
        status, empty = os.fstat(stream.fileno()), empty_index(spec)
        #: The bytes before the index.
        self.length = status.st_size - empty.nbytes - 4
        self.index = np.frombuffer(unchecked(self.read(self.length, empty.nbytes + 4)), "<u8").reshape(empty.shape)
        self.present = self.index[..., 0] != ABSENT
        offsets, sizes = self.index[self.present].T
        #: The span of the chunks that the index leads to, and their bytes.
        self.start, self.stop = int(offsets.min(initial=self.length)), int((offsets + sizes).max(initial=0))
        self.used = int(sizes.sum())
        self.age = time.time() - status.st_mtime

    def read(self, offset: int, size: int) -> bytes:
        self.stream.seek(offset)
        return self.stream.read(size)

    def span(self, start: int, stop: int) -> Iterator[bytes]:
        for offset in range(start, stop, _BLOCK):
            yield self.read(offset, min(_BLOCK, stop - offset))

    def wastes(self, length: int) -> bool:
        """Whether its first `length` bytes hold too much besides its chunks."""
        return length - self.used > max(self.used * _TOLERATED, _TOLERATED_BYTES)

    @property
    def must_stay_whole(self) -> bool:
        """Whether a reader may yet want a chunk that an earlier index led to."""
        return self.age < READER_PATIENCE and self.length - self.used <= _MOST_WASTE * max(self.used, _TOLERATED_BYTES)


def is_wasteful(spec: ArraySpec, file: Path) -> bool:
    with file.open("rb") as stream:
        shard = _Shard(spec, stream)
        return shard.wastes(shard.length)


def may_shrink(spec: ArraySpec, file: Path) -> bool:
    """Whether its next version would come nearer to having no waste."""
    with file.open("rb") as stream:
        return not _Shard(spec, stream).must_stay_whole


def next_version(spec: ArraySpec, file: Path, chunks: Iterable[tuple[Index, bytes]]) -> Iterator[bytes]:
    """The bytes of the shard `file` with these encoded chunks, which come in the order of its index."""
    with file.open("rb") as stream:
        old = _Shard(spec, stream)
        index = old.index.copy()
        fresh = ((slot, b"".join(checked(chunk))) for slot, chunk in chunks)
        if old.must_stay_whole:
            yield from _extended(old, old.length, fresh, index)
        elif not old.wastes(old.stop):
            yield from _extended(old, old.stop, fresh, index)
        else:
            yield from _repacked(old, fresh, index)
        yield from checked(index.tobytes())


def _extended(old: _Shard, kept: int, fresh: Iterable[tuple[Index, bytes]], index: NDArray[Any]) -> Iterator[bytes]:
    """The first `kept` bytes, and then the fresh chunks. `index` is brought up to date."""
    yield from old.span(0, kept)
    offset = kept
    for slot, chunk in fresh:
        index[slot] = offset, len(chunk)
        offset += len(chunk)
        yield chunk


def _repacked(old: _Shard, fresh: Iterable[tuple[Index, bytes]], index: NDArray[Any]) -> Iterator[bytes]:
    """All chunks side by side: before the old ones as far as they fit, and else after them."""
    slots = (tuple(slot) for slot in np.argwhere(old.present).tolist())
    kept = ((slot, old.read(*old.index[slot].tolist())) for slot in slots)
    offset, last, is_before = 0, None, True
    for slot, chunk in heapq.merge(fresh, kept, key=lambda pair: pair[0]):
        if slot == last:
            continue  # the old chunk, after the fresh one that replaces it
        if is_before and offset + len(chunk) > old.start:
            yield from old.span(offset, old.stop)
            offset, is_before = old.stop, False
        index[slot] = offset, len(chunk)
        offset, last = offset + len(chunk), slot
        yield chunk
    if is_before:
        yield from old.span(offset, old.stop)
