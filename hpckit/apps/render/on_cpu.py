"""Marches rays on a CPU, a vector of neighbouring pixels at a time."""

from __future__ import annotations

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from numpy.typing import NDArray

from hpckit.apps import cpu
from hpckit.apps.cells import load
from hpckit.apps.lanes import WIDTH, store
from hpckit.apps.render.bricks import Brick, Floats, Region, make_brick
from hpckit.apps.render.canvas import Ground, paint_edges
from hpckit.apps.render.ray import Extent, Paint, Rays, trace

#: A tile's rows and columns. Its rays share their cells in the cache.
_ROWS, _COLUMNS = 16, 16


class CpuCanvas:
    """What the rays have gathered so far. Its rows are padded to whole tiles."""

    def __init__(self, rays: Rays, paint: Paint, table: Floats, ground: Ground, threads: int) -> None:
        self._paint, self._table, self._ground, self._threads = paint, table, ground, threads
        self._columns = ground.limits.shape[1]
        limits = np.pad(ground.limits, [(0, 0), (0, -self._columns % _COLUMNS)], constant_values=-np.inf)
        self._colour = np.zeros((4, *limits.shape), np.float32)
        self._colour[3] = 1
        self._scene = table.reshape(-1), rays, paint, np.arange(limits.shape[1], dtype=np.float32), limits

    def add(self, cells: Floats, own: Region, shape: Sequence[int]) -> None:
        self.march(make_brick(cells, own, shape, self._table, self._paint))

    def march(self, brick: Brick) -> None:
        def share(thread: int) -> None:
            _MARCH(brick.cells, brick.empty, brick.extent, *self._scene, self._colour, thread, self._threads)

        with ThreadPoolExecutor(max(self._threads - 1, 1)) as pool:
            others = pool.map(share, range(1, self._threads))
            share(0)
            list(others)

    def gathered(self) -> Floats:
        """Red, green, blue and the part of the ground that shows, as (4, row, column)."""
        return self._colour[..., : self._columns]

    def picture(self) -> NDArray[np.uint8]:
        gathered = np.moveaxis(self.gathered(), 0, -1)
        pixels = gathered[..., :3] + gathered[..., 3:] * self._ground.pixels
        paint_edges(pixels, self._ground.edges)
        return np.asarray(pixels.clip(0, 1) * 255 + 0.5, np.uint8)


def _march(
    cells: Floats,
    empty: Floats,
    extent: Extent,
    table: Floats,
    rays: Rays,
    paint: Paint,
    columns: Floats,
    limits: Floats,
    out: Floats,
    thread: int,
    threads: int,
) -> None:
    height, width = limits.shape
    for top in range(0, height, _ROWS):
        for left in range((top // _ROWS + thread) % threads * _COLUMNS, width, threads * _COLUMNS):
            for row in range(top, min(top + _ROWS, height)):
                for column in range(left, left + _COLUMNS, WIDTH):
                    at, plane, across = row * width + column, limits.size, load(columns, column)
                    pixel = across * np.float32(0) + np.float32(row), across, load(limits, at)
                    colour = load(out, at), load(out, at + plane), load(out, at + 2 * plane), load(out, at + 3 * plane)
                    colour = trace(cells, empty, table, rays, extent, paint, pixel, colour)
                    for channel in range(4):
                        store(out, at + channel * plane, colour[channel])


_MARCH = cpu.kernel(_march)
