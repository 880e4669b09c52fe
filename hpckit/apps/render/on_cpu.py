"""Marches rays on a CPU, a vector of neighbouring pixels at a time."""

from __future__ import annotations

from concurrent.futures import ThreadPoolExecutor

import numpy as np

from hpckit.apps import cpu
from hpckit.apps.cells import load
from hpckit.apps.lanes import WIDTH, store
from hpckit.apps.render.bricks import Brick, Floats
from hpckit.apps.render.ray import Extent, Paint, Rays, trace

#: A tile's rows and columns. Its rays share their cells in the cache.
_ROWS, _COLUMNS = 16, 16


class CpuCanvas:
    """What the rays have gathered so far. Its rows are padded to whole tiles."""

    def __init__(self, rays: Rays, paint: Paint, table: Floats, limits: Floats, threads: int) -> None:
        self._columns, self._threads = limits.shape[1], threads
        limits = np.pad(limits, [(0, 0), (0, -self._columns % _COLUMNS)], constant_values=-np.inf)
        self._colour = np.zeros((4, *limits.shape), np.float32)
        self._colour[3] = 1
        self._scene = table.reshape(-1), rays, paint, np.arange(limits.shape[1], dtype=np.float32), limits

    def add(self, brick: Brick) -> None:
        def march(thread: int) -> None:
            _MARCH(brick.cells, brick.empty, brick.extent, *self._scene, self._colour, thread, self._threads)

        with ThreadPoolExecutor(max(self._threads - 1, 1)) as pool:
            others = pool.map(march, range(1, self._threads))
            march(0)
            list(others)

    def result(self) -> Floats:
        return self._colour[..., : self._columns]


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
