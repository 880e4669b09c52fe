"""How an array is cut into shards, which are files, and chunks, which are what a reader decodes."""

from __future__ import annotations

import itertools
import math
from bisect import bisect_left
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hpckit.model.errors import InputError
from hpckit.model.units import MIB
from hpckit.store.manifest import MANIFEST, WORK

CHUNK_BYTES = 1 * MIB
SHARD_BYTES = 64 * MIB
_MAX_CHUNK_BYTES = 2**31 - 32
_RESERVED = frozenset(("", ".", "..", "zarr.json", MANIFEST, WORK))

Index = tuple[int, ...]
Shape = tuple[int, ...]
Region = tuple[slice, ...]


@dataclass(frozen=True)
class ArraySpec:
    """One array of a store that is to be written. Chunks and shards that are not given are chosen.

    Args:
        name: the array's path in its store.
        shape: its lengths. For a `RegionWriter`, a first length of 0 lets it grow.
        dtype: its NumPy type.
        dims: a name for each axis; by default `dim_0`, `dim_1` and so on.
        attrs: its attributes.
        chunks: the shape that a reader decodes at once.
        shards: the shape that one file holds, in whole chunks.

    Example:
        spec = hpckit.ArraySpec("pressure", (100, 64, 64), np.dtype("f4"), ("time", "y", "x"), shards=(10, 64, 64))
    """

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
        if dtype.kind in "Mm" and (np.datetime_data(dtype)[0] == "generic" or not np.datetime_data(dtype)[1]):
            remedy = f"Give it one first, as with astype('{dtype.name}[s]')."
            raise InputError(f"{self.name} has the type {dtype.name} with no unit, which no reader opens", remedy)
        if not _RESERVED.isdisjoint(self.name.split("/")) or "\0" in self.name:
            raise InputError(f"'{self.name}' cannot name an array in a store", "Give it another name.")
        for what, given in (("chunks", self.chunks), ("shards", self.shards)):
            if given and (len(given) != len(self.shape) or not all(isinstance(n, Integral) and n > 0 for n in given)):
                raise InputError(f"{what} {given} do not suit {self.name} {self.shape}", "Give a length for each axis.")
        if self.dims and len(self.dims) != len(self.shape):
            raise InputError(f"dims {self.dims} do not suit {self.name} {self.shape}", "Give a name for each axis.")
        shape, size = tuple(map(int, self.shape)), item_bytes(dtype)
        chunks = tuple(map(int, self.chunks)) or rows(self.shards or shape, CHUNK_BYTES // size, bool(self.shards))
        shards = tuple(map(int, self.shards)) or gather_blocks(shape, chunks, SHARD_BYTES // size)
        if math.prod(chunks) * size > _MAX_CHUNK_BYTES:
            raise InputError(f"chunks {chunks} of {self.name} are over Blosc's limit of 2 GiB", "Make them smaller.")
        if any(shard % chunk for shard, chunk in zip(shards, chunks, strict=True)):
            raise InputError(
                f"shards {shards} are not whole chunks {chunks}", "Make each length a multiple of its chunk."
            )
        dims = tuple(self.dims) or tuple(f"dim_{axis}" for axis in range(len(self.shape)))
        for key, value in {"shape": shape, "dtype": dtype, "dims": dims, "chunks": chunks, "shards": shards}.items():
            object.__setattr__(self, key, value)

    @property
    def grid(self) -> tuple[int, ...]:
        """How many shards lie along each axis."""
        return grid_of(self.shape, self.shards)

    @property
    def nbytes(self) -> int:
        """Its size before compression."""
        return math.prod(self.shape) * item_bytes(self.dtype)

    @property
    def files(self) -> int:
        """With its folders, which count against a quota of files too."""
        return 2 + (sum(math.prod(self.grid[:axes]) for axes in range(len(self.grid) + 1)) if all(self.grid) else 0)

    def shard_indices(self) -> Iterator[Index]:
        """The place of each shard in `grid`.

        Example:
            records = [writer.write_shard(spec.name, index, data[spec.region(index)]) for index in spec.shard_indices()]
        """
        return itertools.product(*map(range, self.grid))

    def region(self, index: Index) -> Region:
        """The slices of the array that a shard holds.

        Args:
            index: the shard's place in `grid`.

        Example:
            first_shard = data[spec.region((0, 0, 0))]
        """
        return region_of(index, self.shards, self.shape)

    def key(self, index: Index) -> str:
        """The shard's path in the store.

        Args:
            index: the shard's place in `grid`.

        Example:
            spec.key((3, 0, 0))  # "pressure/c/3/0/0"
        """
        return "/".join((self.name, "c", *map(str, index)))


def item_bytes(dtype: np.dtype[Any]) -> int:
    """What an element takes in memory. For text that is a guess."""
    return 64 if dtype.kind in "OT" else max(dtype.itemsize, 1)


def grid_of(shape: Sequence[int], block: Sequence[int]) -> Shape:
    return tuple(-(-length // n) for length, n in zip(shape, block, strict=True))


def region_of(index: Index, block: Sequence[int], shape: Sequence[int]) -> Region:
    return tuple(slice(i * n, min((i + 1) * n, length)) for i, n, length in zip(index, block, shape, strict=True))


def region_at(start: Sequence[int], shape: Sequence[int]) -> Region:
    return tuple(slice(first, first + n) for first, n in zip(start, shape, strict=True))


def extent(region: Region) -> Shape:
    return tuple(part.stop - part.start for part in region)


def within(region: Region, outer: Region) -> Region:
    """`region`, counted from the corner of `outer`."""
    return tuple(slice(a.start - b.start, a.stop - b.start) for a, b in zip(region, outer, strict=True))


def cut(data: NDArray[Any], region: Region) -> NDArray[Any]:
    """A view of a region. It is an array even where there are no axes."""
    return data[region or ...]


def overlap(one: Region, other: Region) -> Region:
    return tuple(slice(max(a.start, b.start), min(a.stop, b.stop)) for a, b in zip(one, other, strict=True))


def blocks_under(region: Region, block: Sequence[int]) -> Iterator[Index]:
    """The blocks of a regular grid that a region touches."""
    spans = (range(p.start // n, -(-p.stop // n) * (p.stop > p.start)) for p, n in zip(region, block, strict=True))
    return itertools.product(*spans)


def split(region: Region, block: Sequence[int]) -> Iterator[Region]:
    """A region in blocks that start at its own corner."""
    return itertools.product(
        *(
            [slice(first, min(first + n, part.stop)) for first in range(part.start, part.stop, n)]
            for part, n in zip(region, block, strict=True)
        )
    )


def find_hole(region: Region, parts: Sequence[Region]) -> Region | None:
    """A box that no part covers. The parts' edges cut the region into cells, each of which is covered or not."""
    if not all(extent(region)):
        return None
    parts = [inside for part in parts if min(extent(inside := overlap(part, region)), default=1) > 0]
    edges = [
        sorted({end for box in (region, *parts) for end in (box[a].start, box[a].stop)}) for a in range(len(region))
    ]
    covered = np.zeros([len(ends) - 1 for ends in edges], bool)
    for part in parts:
        cells = zip(edges, part, strict=True)
        covered[tuple(slice(bisect_left(e, p.start), bisect_left(e, p.stop)) for e, p in cells)] = True
    if covered.all():
        return None
    cell = np.unravel_index(covered.argmin(), covered.shape)
    return tuple(slice(ends[i], ends[i + 1]) for ends, i in zip(edges, cell, strict=True))


def describe(name: str, region: Region) -> str:
    return f"{name}[{', '.join(f'{part.start}:{part.stop}' for part in region)}]"


def rows(shape: Sequence[int], room: int, divide: bool = False, order: Sequence[int] | None = None) -> Shape:
    """A block of up to `room` elements: whole rows, then whole planes, as far as they fit.

    `order` lists the axes as they are filled; by default the last comes first. With `divide`, it divides `shape`.
    """
    block = [1] * len(shape)
    for axis in reversed(range(len(shape))) if order is None else order:
        block[axis] = part_of(int(shape[axis]), room, divide)
        room //= block[axis]
    return tuple(block)


def part_of(length: int, most: int, divide: bool = False) -> int:
    """The length of the fewest even parts that are no longer than `most`."""
    length, most = max(length, 1), max(most, 1)
    if not divide:
        return -(-length // -(-length // most))
    small = [n for n in range(1, math.isqrt(length) + 1) if not length % n]
    divisors = sorted({*small, *(length // n for n in small)})
    below = max(n for n in divisors if n <= most)
    # A prime length has no good divisor, and one part that is too long beats countless tiny ones.
    return below if below * 64 >= min(most, length) else min(n for n in divisors if n > most)


def gather_blocks(shape: Sequence[int], block: Sequence[int], room: int, order: Sequence[int] | None = None) -> Shape:
    """A shape of up to `room` elements that is made of whole blocks, one at least."""
    counts = rows(grid_of(shape, block), room // math.prod(block), order=order)
    return tuple(count * n for count, n in zip(counts, block, strict=True))
