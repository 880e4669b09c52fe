"""The bytes of a shard: its chunks, each compressed and checksummed, and then their index."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import google_crc32c
import numpy as np
from numcodecs import VLenUTF8, blosc
from numpy.typing import NDArray

from hpckit.store.layout import ArraySpec, Index, Region, blocks_under, grid_of, overlap, region_of, within
from hpckit.store.metadata import BLOSC_LEVEL, fill_value, type_size

Read = Callable[[Region], NDArray[Any]]

#: The index entry of a chunk that the shard does not hold.
ABSENT = 2**64 - 1

blosc.use_threads = False  # its own pool is one for the process, and would serialise the writers' threads


def encode_shard(
    spec: ArraySpec, index: Index, tiles: Iterable[Region], read: Read, pad_with_zeros: bool = False
) -> Iterator[bytes]:
    """`tiles` are the parts of the shard that are read at once, in the array's coordinates. No two share a chunk.

    A chunk of fill values is written too, so that absence always means damage. A chunk at the array's edge is padded
    with the fill value; `pad_with_zeros` gives the bytes that hpckit 0.1.0 wrote.
    """
    if not spec.shape:
        yield from checked(encode_chunk(spec, np.asarray(read(()))))
        return
    entries, offset = empty_index(spec), 0
    for slot, encoded in encode_chunks(spec, index, tiles, read, pad_with_zeros):
        yield from checked(encoded)
        entries[slot] = offset, len(encoded) + 4
        offset += len(encoded) + 4
    yield from checked(entries.tobytes())


def empty_index(spec: ArraySpec) -> NDArray[Any]:
    """A shard's index: the offset and the size of each chunk."""
    return np.full((*grid_of(spec.shards, spec.chunks), 2), ABSENT, "<u8")


def encode_chunks(
    spec: ArraySpec, index: Index, tiles: Iterable[Region], read: Read, pad_with_zeros: bool = False
) -> Iterator[tuple[Index, bytes]]:
    """Each chunk under `tiles`, without its checksum, after its place in the shard's index."""
    counts = grid_of(spec.shards, spec.chunks)
    for tile in tiles:
        data = read(tile)
        for chunk in blocks_under(tile, spec.chunks):
            whole = region_of(chunk, spec.chunks, spec.shape)
            part = overlap(whole, tile)
            slot = tuple(c - i * n for c, i, n in zip(chunk, index, counts, strict=True))
            yield slot, encode_chunk(spec, data[within(part, tile)], within(part, whole), pad_with_zeros)
        del data  # or two tiles would be held while the next is read


def encode_chunk(
    spec: ArraySpec, data: NDArray[Any], place: Region | None = None, pad_with_zeros: bool = False
) -> bytes:
    """`place` is where `data` lies in a chunk that it does not fill; by default at its corner."""
    if data.shape != spec.chunks:
        whole = np.full(spec.chunks, fill_value(spec.dtype), spec.dtype)
        if pad_with_zeros and spec.dtype.kind != "O":
            whole = np.zeros_like(whole)
        whole[place or tuple(map(slice, data.shape))] = data
        data = whole
    flat = np.ascontiguousarray(data, spec.dtype).reshape(-1)
    raw = VLenUTF8().encode(flat) if spec.dtype.kind == "O" else flat.view(np.uint8)
    return bytes(blosc.compress(raw, b"lz4", BLOSC_LEVEL, blosc.SHUFFLE, 0, type_size(spec)))


def checked(data: bytes) -> tuple[bytes, bytes]:
    return data, google_crc32c.value(data).to_bytes(4, "little")


def unchecked(data: bytes) -> bytes:
    """`data` without its checksum, which must be right."""
    body = data[:-4]
    if checked(body)[1] != data[-4:]:
        raise ValueError("a chunk does not match its checksum")
    return body
