"""One array that is made of the arrays of many files, each at a place of its own."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hpckit.model.secrets import redact
from hpckit.model.units import MIB
from hpckit.store.codec import Read
from hpckit.store.layout import Region, Shape, extent, gather_blocks, item_bytes, overlap, region_at, split, within
from hpckit.store.locations import reading
from hpckit.store.sources.base import Variable

#: How much of each of two arrays is held at once to compare them.
COMPARED_BYTES = 16 * MIB


@dataclass(frozen=True)
class Tile:
    """One file's array, with its corner in the whole."""

    variable: Variable
    corner: Shape
    location: str

    @property
    def region(self) -> Region:
        return region_at(self.corner, self.variable.shape)

    @property
    def file(self) -> str:
        return redact(self.location)

    def read(self, region: Region) -> NDArray[Any]:
        """`region` is counted from the corner of the whole."""
        with reading(self.location):
            return np.asarray(self.variable.read(within(region, self.region)))

    def whole(self) -> NDArray[Any]:
        if not all(self.variable.shape):
            return np.empty(self.variable.shape, self.variable.dtype)
        return self.read(self.region)


def mosaic(tiles: Sequence[Tile], shape: Shape) -> Variable:
    """Its name, type and attributes are the first tile's. Where tiles overlap, the later one counts."""
    variables = [tile.variable for tile in tiles]
    grains = [tuple(map(min, variable.grain, variable.shape)) for variable in variables if variable.grain]
    grain = tuple(max(*lengths, 1) for lengths in zip(*grains, strict=True))
    return replace(
        variables[0],
        shape=shape,
        grain=grain or None,
        copies=1 + max(variable.copies for variable in variables),
        read=_Mosaic(tuple(tiles), variables[0].dtype),
    )


def repeated(variable: Variable, lengths: Mapping[str, int]) -> Variable:
    """With new first axes, along which it has the same values."""
    if not lengths:
        return variable
    return replace(
        variable,
        shape=(*lengths.values(), *variable.shape),
        dims=(*lengths, *dims_of(variable)),
        grain=None if variable.grain is None else (*lengths.values(), *variable.grain),
        fortran=False,
        read=_Repeated(variable.read, len(lengths)),
    )


def dims_of(variable: Variable) -> tuple[str, ...]:
    """As the store will name them."""
    return variable.dims or tuple(f"dim_{axis}" for axis in range(len(variable.shape)))


def same_values(one: NDArray[Any], other: NDArray[Any]) -> bool:
    """NaN equals NaN here."""
    return bool(np.array_equal(one, other, equal_nan=one.dtype.kind in "fcMm" and other.dtype.kind in "fcMm"))


def pieces_of(region: Region, variable: Variable) -> Iterator[Region]:
    """`region` in pieces that are small enough to compare, and that suit the variable's blocks."""
    if min(extent(region), default=1) > 0:
        grain = variable.grain or (1,) * len(region)
        yield from split(region, gather_blocks(extent(region), grain, COMPARED_BYTES // item_bytes(variable.dtype)))


def is_large(variable: Variable) -> bool:
    return math.prod(variable.shape) * item_bytes(variable.dtype) > COMPARED_BYTES


@dataclass(frozen=True)
class _Repeated:
    read: Read
    axes: int

    def __call__(self, region: Region) -> NDArray[Any]:
        return np.broadcast_to(self.read(region[self.axes :]), extent(region))


@dataclass(frozen=True)
class _Mosaic:
    tiles: tuple[Tile, ...]
    dtype: np.dtype[Any]

    @cached_property
    def _bounds(self) -> tuple[NDArray[Any], NDArray[Any]]:
        starts = np.array([tile.corner for tile in self.tiles], np.int64)
        return starts, starts + np.array([tile.variable.shape for tile in self.tiles], np.int64)

    def __call__(self, region: Region) -> NDArray[Any]:
        starts, stops = self._bounds
        first, last = [part.start for part in region], [part.stop for part in region]
        touched = (np.maximum(starts, first) < np.minimum(stops, last)).all(axis=1)
        out = np.empty(extent(region), self.dtype)
        for number in np.flatnonzero(touched):
            tile = self.tiles[number]
            part = overlap(tile.region, region)
            out[within(part, region)] = tile.read(part)
        return out
