"""A volume in pieces that fit in memory, each with a map of the space that has nothing to show."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from hpckit.apps import cpu
from hpckit.apps.render.camera import triple
from hpckit.apps.render.ray import ENTRIES, SHIFT, Extent, Paint

Floats = NDArray[np.float32]
Region = tuple[slice, ...]

#: A sample reads the next cell, and its slope the one beyond. One more allows for rounding.
MARGIN = 2
#: A CPU's lanes count cells in 32 bits.
MAX_CELLS = 2**30
_CUBE = 2**SHIFT
#: Cubes: the longest leap that the map of empty space allows.
FARTHEST = 12
_OUTSIDE = 2.0**24


@dataclass(frozen=True)
class Brick:
    cells: Floats
    #: For each cube, how many cubes away the nearest visible one is, at least.
    empty: Floats
    extent: Extent


def split(shape: Sequence[int], most: int, chunks: Sequence[int] = (1, 1, 1)) -> list[list[slice]]:
    """The bricks' bounds along each axis. None has more than `most` cells with its margins, unless that is tiny."""
    sizes = list(shape)
    while math.prod(min(size + 2 * MARGIN + 1, n) for size, n in zip(sizes, shape, strict=True)) > min(most, MAX_CELLS):
        # A chunk that is cut is decoded twice, so the axis with the most of them goes first.
        if not (long := [axis for axis in range(3) if sizes[axis] > 2 * _CUBE]):
            break
        axis = max(
            long, key=lambda axis: (sizes[axis] / chunks[axis] if sizes[axis] > chunks[axis] else 0, sizes[axis])
        )
        sizes[axis] = -(-sizes[axis] // 2)
    return [[slice(at, min(at + size, n)) for at in range(0, n, size)] for size, n in zip(sizes, shape, strict=True)]


def front_to_back(bounds: Sequence[Sequence[slice]], step: Sequence[float]) -> Iterator[Region]:
    """Parallel rays all cross an axis's bricks in the same direction."""
    return itertools.product(*(parts[:: 1 if along > 0 else -1] for parts, along in zip(bounds, step, strict=True)))


def with_margin(own: Region, shape: Sequence[int]) -> Region:
    return tuple(slice(max(p.start - MARGIN, 0), min(p.stop + MARGIN + 1, n)) for p, n in zip(own, shape, strict=True))


def make_brick(cells: Floats, own: Region, shape: Sequence[int], table: Floats, paint: Paint) -> Brick:
    """`cells` are those of `with_margin(own, shape)`."""
    cells = np.ascontiguousarray(cells, np.float32)
    empty = _distances(_visible(cells, table, paint))
    return Brick(cells.reshape(-1), empty.reshape(-1), extent_of(own, shape))


def extent_of(own: Region, shape: Sequence[int]) -> Extent:
    held = with_margin(own, shape)
    lengths = [part.stop - part.start for part in held]
    cubes = cubes_of(lengths)
    return Extent(
        low=triple([part.start or -_OUTSIDE for part in own]),
        high=triple([_OUTSIDE if part.stop == n else part.stop for part, n in zip(own, shape, strict=True)]),
        first=triple([part.start for part in held]),
        last=triple(np.nextafter(np.array([part.stop - 1 for part in held], np.float32), np.float32(0))),
        top=triple([length - 1 for length in lengths]),
        strides=(lengths[1] * lengths[2], lengths[2], cubes[1] * cubes[2], cubes[2]),
    )


def cubes_of(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(-(-(length - 1) // _CUBE) for length in shape)


def count_shown(table: Floats) -> NDArray[np.int16]:
    """For each entry of the table, how many before it have some opacity."""
    return np.concatenate([[0], np.cumsum(table[:ENTRIES, 3] > 0)]).astype(np.int16)


def _visible(cells: Floats, table: Floats, paint: Paint) -> NDArray[np.bool_]:
    """Whether any value between each cube's least and greatest has some opacity."""
    cubes = cubes_of(cells.shape)
    bounds = np.empty((2, *cubes), np.float32)
    _BOUND(cells, bounds[0], bounds[1], *np.empty((2, cells.shape[2]), np.float32))
    with np.errstate(over="ignore"):
        low, high = ((bounds - paint.base) * paint.scale).clip(0, ENTRIES - 1).astype(np.int16)
    shown = count_shown(table)
    return np.asarray(shown[np.minimum(high + 2, ENTRIES)] > shown[low])


def _distances(visible: NDArray[np.bool_]) -> Floats:
    distances = np.zeros(visible.shape, np.uint8)
    for _ in range(FARTHEST):
        if visible.all():
            break
        distances += ~visible
        for axis in range(3):
            grown = np.moveaxis(visible, axis, 0)
            grown[1:] |= grown[:-1]
            grown[:-1] |= grown[1:]
    return distances.astype(np.float32)


def _bound(cells: Floats, lows: Floats, highs: Floats, low: Floats, high: Floats) -> None:
    """Of each cube with the cells just beyond it, and without NaN. `low` and `high` are room for one row."""
    planes, rows, columns = cells.shape
    for k in range(lows.shape[0]):
        for j in range(lows.shape[1]):
            for x in range(columns):
                low[x], high[x] = np.inf, -np.inf
            for z in range(k * _CUBE, min((k + 1) * _CUBE + 1, planes)):
                for y in range(j * _CUBE, min((j + 1) * _CUBE + 1, rows)):
                    line = cells[z, y]
                    for x in range(columns):
                        low[x] = line[x] if line[x] < low[x] else low[x]
                        high[x] = line[x] if line[x] > high[x] else high[x]
            for i in range(lows.shape[2]):
                least, most = low[i * _CUBE], high[i * _CUBE]
                for x in range(i * _CUBE + 1, min((i + 1) * _CUBE + 1, columns)):
                    least, most = min(least, low[x]), max(most, high[x])
                lows[k, j, i], highs[k, j, i] = least, most


_BOUND = cpu.kernel(_bound)
