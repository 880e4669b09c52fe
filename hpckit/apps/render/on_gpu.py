"""Marches rays on an NVIDIA GPU, one to a thread. The picture stays there until the last brick is in it."""

from __future__ import annotations

from typing import Any

import numpy as np
from numba import cuda

from hpckit.apps import gpu
from hpckit.apps.cells import real
from hpckit.apps.render.bricks import Brick, Floats
from hpckit.apps.render.ray import Extent, Paint, Rays, trace

#: Threads along a row and down a column. A warp is a compact patch, so its rays read the same cells.
_TILE = (8, 2) if gpu.SIMULATED else (8, 16)


class GpuCanvas:
    def __init__(self, rays: Rays, paint: Paint, table: Floats, limits: Floats) -> None:
        gpu.select_own()
        colour = np.zeros((4, *limits.shape), np.float32)
        colour[3] = 1
        self._colour = cuda.to_device(colour)
        self._scene = cuda.to_device(table.reshape(-1)), rays, paint, cuda.to_device(np.ascontiguousarray(limits))
        self._grid = gpu.blocks(limits.shape[1], _TILE[0]), gpu.blocks(limits.shape[0], _TILE[1])

    def add(self, brick: Brick) -> None:
        gpu.select_own()
        cells, empty = cuda.to_device(brick.cells), cuda.to_device(brick.empty)
        _MARCH[self._grid, _TILE](cells, empty, brick.extent, *self._scene, self._colour)
        cuda.synchronize()

    def result(self) -> Floats:
        gpu.select_own()
        return np.asarray(self._colour.copy_to_host())


def march(cells: Any, empty: Any, extent: Extent, table: Any, rays: Rays, paint: Paint, limits: Any, out: Any) -> None:
    x, y = cuda.grid(2)
    if y < limits.shape[0] and x < limits.shape[1]:
        colour = out[0, y, x], out[1, y, x], out[2, y, x], out[3, y, x]
        colour = trace(cells, empty, table, rays, extent, paint, (real(y), real(x), limits[y, x]), colour)
        out[0, y, x], out[1, y, x], out[2, y, x], out[3, y, x] = colour


_MARCH = gpu.kernel(march)
