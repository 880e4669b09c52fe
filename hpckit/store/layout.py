"""How an array is cut into shards, which are files, and chunks, which are what a reader decodes."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from hpckit.model.errors import InputError
from hpckit.model.units import MIB

CHUNK_BYTES = 1 * MIB
SHARD_BYTES = 64 * MIB

Index = tuple[int, ...]
Region = tuple[slice, ...]


@dataclass(frozen=True)
class ArraySpec:
    """`name` is the array's path in its store. Chunks and shards that are not given are chosen."""

    name: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    dims: tuple[str, ...] = ()
    attrs: Mapping[str, Any] = field(default_factory=dict)
    chunks: tuple[int, ...] = ()
    shards: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        dtype = np.dtype(self.dtype)
        dtype = np.dtype(object) if dtype.kind in "UT" else dtype.newbyteorder("<")
        if dtype.kind not in "biufcSOMm" or dtype.itemsize > {"f": 8, "c": 16}.get(dtype.kind, dtype.itemsize):
            raise InputError(f"{self.name} has the type {dtype}, which Zarr 3 has no standard for", "Convert it first.")
        for what, given in (("chunks", self.chunks), ("shards", self.shards)):
            if given and (len(given) != len(self.shape) or not all(isinstance(n, int) and n > 0 for n in given)):
                raise InputError(f"{what} {given} do not suit {self.name} {self.shape}", "Give a length for each axis.")
        itemsize = 64 if dtype.kind == "O" else dtype.itemsize
        chunks = tuple(self.chunks) or _chunks(self.shards or self.shape, itemsize, divide=bool(self.shards))
        shards = tuple(self.shards) or _shards(self.shape, chunks, itemsize)
        if any(shard % chunk for shard, chunk in zip(shards, chunks, strict=True)):
            raise InputError(
                f"shards {shards} are not whole chunks {chunks}", "Make each length a multiple of its chunk."
            )
        dims = tuple(self.dims) or tuple(f"dim_{axis}" for axis in range(len(self.shape)))
        for key, value in {"dtype": dtype, "dims": dims, "chunks": chunks, "shards": shards}.items():
            object.__setattr__(self, key, value)

    @property
    def grid(self) -> tuple[int, ...]:
        return tuple(-(-length // shard) for length, shard in zip(self.shape, self.shards, strict=True))

    def shard_indices(self) -> Iterator[Index]:
        return itertools.product(*map(range, self.grid))

    def region(self, index: Index) -> Region:
        return region_of(index, self.shards, self.shape)

    def key(self, index: Index) -> str:
        """The shard's path in the store."""
        return "/".join((self.name, "c", *map(str, index)))


def region_of(index: Index, block: Sequence[int], shape: Sequence[int]) -> Region:
    return tuple(slice(i * n, min((i + 1) * n, length)) for i, n, length in zip(index, block, shape, strict=True))


def _chunks(shape: Sequence[int], itemsize: int, divide: bool) -> tuple[int, ...]:
    """Whole rows, then whole planes, as far as they fit: the order in which sources are stored and slices are read."""
    room, chunks = max(CHUNK_BYTES // itemsize, 1), []
    for length in (max(length, 1) for length in reversed(shape)):
        chunk = -(-length // -(-length // room))
        while divide and length % chunk:
            chunk -= 1
        chunks.append(chunk)
        room = max(room // chunk, 1)
    return tuple(reversed(chunks))


def _shards(shape: Sequence[int], chunks: Sequence[int], itemsize: int) -> tuple[int, ...]:
    room, shards = max(SHARD_BYTES // (math.prod(chunks) * itemsize), 1), []
    for length, chunk in zip(reversed(shape), reversed(chunks), strict=True):
        available = max(-(-length // chunk), 1)
        count = -(-available // -(-available // room))
        shards.append(count * chunk)
        room = max(room // count, 1)
    return tuple(reversed(shards))
