"""Marches rays on an NVIDIA GPU, one to a thread. It is given cells, and gives back the picture's bytes.

Each frame in flight has a stream and memory of its own, which later frames use again. So while one frame is marched,
other threads read snapshots, send them, and write labels and PNG files.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hpckit.apps.gpu import memory
from hpckit.apps.gpu.compiler import read_source
from hpckit.apps.gpu.context import own_device
from hpckit.apps.gpu.streams import Argument, DeviceMemory, Launch, Stream, blocks_for
from hpckit.apps.render import bricks, ray
from hpckit.apps.render.bricks import Floats, Region
from hpckit.apps.render.canvas import EDGE, Ground
from hpckit.apps.render.ray import Paint, Rays

THREADS = 128
#: The columns of a block's pixels. A warp is then a compact patch, whose rays read the same cells.
TILE_COLUMNS = 8
_SHARED = ("ENTRIES", "SHIFT", "OPAQUE", "FAR", "ALMOST", "FLAT", "AMBIENT", "DIFFUSE")
SOURCE = read_source(
    Path(__file__).with_name("march.cu"),
    {
        **{name: getattr(ray, name) for name in _SHARED},
        "FARTHEST": bricks.FARTHEST,
        "THREADS": THREADS,
        "TILE_COLUMNS": TILE_COLUMNS,
    },
)


class _Workspace:
    """The stream and the memory of one frame in flight."""

    def __init__(self) -> None:
        self._owner = ExitStack()
        self.stream = Stream(self._owner)
        #: The one whose arrays are on the GPU.
        self.ground: Ground | None = None
        self._buffers: dict[str, tuple[DeviceMemory, ExitStack]] = {}

    def buffer(self, name: str, nbytes: int) -> DeviceMemory:
        """Freeing memory stops the whole GPU, so a buffer is replaced only by a larger one."""
        if name in self._buffers and self._buffers[name][0].nbytes < nbytes:
            self.stream.synchronize()
            self._buffers.pop(name)[1].close()
        if name not in self._buffers:
            owner = ExitStack()
            self._buffers[name] = memory.allocate(owner, nbytes), owner
        return self._buffers[name][0]

    def send(self, name: str, array: NDArray[Any]) -> DeviceMemory:
        target = self.buffer(name, array.nbytes)
        memory.upload(target, array, self.stream)
        return target

    def close(self) -> None:
        self.stream.drain()
        with self._owner:
            for _, owner in self._buffers.values():
                self._owner.push(owner)


_IDLE: list[_Workspace] = []


class GpuCanvas:
    def __init__(self, space: _Workspace, rays: Rays, paint: Paint, table: Floats, ground: Ground) -> None:
        self._space, self._rays = space, np.array(rays, np.float32)
        self._paint = np.array([paint.base, paint.scale, paint.shaded, *paint.slope, *paint.lamp], np.float32)
        self._rows, self._columns = ground.limits.shape
        self._table, self._shown = space.send("table", table), space.send("shown", bricks.count_shown(table))
        place = space.buffer
        self._behind, self._limits = place("behind", ground.pixels.nbytes), place("limits", ground.limits.nbytes)
        self._edges, self._colour = place("edges", ground.edges.nbytes), place("colour", 16 * ground.limits.size)
        if space.ground is not ground:
            memory.upload(self._behind, ground.pixels, space.stream)
            memory.upload(self._limits, ground.limits, space.stream)
            memory.upload(self._edges, ground.edges, space.stream)
            space.ground = ground
        self._for_each(ground.limits.size, "begin_picture", self._colour)

    def add(self, cells: Floats, own: Region, shape: Sequence[int]) -> None:
        brick = self._space.send("cells", np.asarray(cells, np.float32))
        empty, extent = self._map_empty_space(brick, cells.shape), bricks.extent_of(own, shape)
        box, strides = np.array(extent[:-1], np.float32), np.array(extent.strides, np.int32)
        grid = blocks_for(self._columns, TILE_COLUMNS), blocks_for(self._rows, THREADS // TILE_COLUMNS)
        scene = self._table, self._rays, self._paint, self._limits, self._rows, self._columns
        Launch(SOURCE, "march", grid, THREADS, brick, empty, box, strides, *scene, self._colour)(self._space.stream)

    def picture(self) -> NDArray[np.uint8]:
        pixels = np.empty((self._rows, self._columns, 3), np.uint8)
        done = self._space.buffer("picture", pixels.nbytes)
        self._for_each(pixels.size // 3, "compose", self._colour, self._behind, self._edges, EDGE, done)
        memory.download(pixels, done, self._space.stream)
        return pixels

    def _map_empty_space(self, brick: DeviceMemory, shape: Sequence[int]) -> DeviceMemory:
        cubes = bricks.cubes_of(shape)
        count, lengths = math.prod(cubes), np.array(cubes, np.int32)
        empty, spare = self._space.buffer("empty", count), self._space.buffer("spare", count)
        self._for_each(count, "mark_cubes", brick, np.array(shape, np.int32), lengths, self._paint, self._shown, empty)
        for axis, length in enumerate(cubes):
            self._for_each(count, "spread", empty, length, math.prod(cubes[axis + 1 :]), spare)
            empty, spare = spare, empty
        return empty

    def _for_each(self, count: int, kernel: str, *arguments: Argument) -> None:
        Launch(SOURCE, kernel, (blocks_for(count, THREADS), 1), THREADS, count, *arguments)(self._space.stream)


@contextmanager
def gpu_canvas(rays: Rays, paint: Paint, table: Floats, ground: Ground) -> Iterator[GpuCanvas]:
    own_device()
    try:
        space = _IDLE.pop()
    except IndexError:
        space = _Workspace()
    try:
        yield GpuCanvas(space, rays, paint, table, ground)
    finally:
        _IDLE.append(space)


def release() -> None:
    """Free the GPU's memory, once a movie is drawn."""
    own_device()
    while _IDLE:
        _IDLE.pop().close()
