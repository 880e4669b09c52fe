"""A patch's arrays on a GPU, and the launches of wave.cu's kernels on them."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

from hpckit.apps.gpu import memory
from hpckit.apps.gpu.compiler import read_source
from hpckit.apps.gpu.context import own_device
from hpckit.apps.gpu.streams import DeviceMemory, Launch, Stream, blocks_for
from hpckit.apps.wave import stencil
from hpckit.apps.wave.patch import Floats, Indices, Layout, Patch, Region, Setting, has_cells, lie_within
from hpckit.apps.wave.stencil import REACH

THREADS = 256
#: A tile is so many rows of 64 cells; that of a section is one row of 1,024.
TILE_ROWS = 16
#: Tiles at once on a multiprocessor. Their threads then have 128 registers each, and 24 KiB of loads in flight.
RESIDENT = 2
SOURCE = read_source(
    Path(__file__).with_name("wave.cu"),
    {
        **{name: getattr(stencil, name) for name in ("REACH", "CENTRE", "W1", "W2", "W3", "W4")},
        "THREADS": THREADS,
        "TILE_ROWS": TILE_ROWS,
        "RESIDENT": RESIDENT,
    },
)

#: The planes of a tile. It reads eight more, so few waste bandwidth; many leave multiprocessors idle at the end.
_WALKS = (64, 32, 16, 8)
#: Times that the tiles should fill the GPU.
_WAVES = 3
_COPYING_BLOCKS = 16
#: The most steps, and the most values of forces or of receivers, between two copies of those.
_MOST_STEPS, _MOST_VALUES = 1024, 2**22


class DevicePatch:
    def __init__(self, owner: ExitStack, stream: Stream, patch: Patch, setting: Setting, courant: Floats) -> None:
        self.layout = layout = patch.layout
        self._owner, self._stream, self._setting = owner, stream, setting
        self._struct = np.array([layout.origin, layout.plane, layout.pitch, layout.shape[2]], np.int64)
        *self.levels, self._courant = (memory.allocate(owner, 4 * layout.size) for _ in range(3))
        for array in (*self.levels, self._courant):
            memory.clear(array, stream)
        memory.upload_box(place_in(self._courant, layout, 0, 0), courant, stream)
        # The last quad of a row runs on into the padding, and must leave it zero.
        damping = *setting.damping[:2], np.pad(setting.damping[2], (0, 3))
        self._damping = [self._table(factors) for factors in damping]

        self._cells, self._points = _join_points(layout, setting)
        widest = max(len(setting.sources), len(setting.receivers), 1)
        #: Steps whose forces and receivers the GPU has room for. It holds whole intervals, so all ranks' stay in step.
        self.most_steps = patch.interval * max(min(_MOST_VALUES // widest, _MOST_STEPS) // patch.interval, 1)
        self.forces = memory.allocate(owner, 4 * self.most_steps * len(setting.sources))
        self.heard = memory.allocate(owner, 4 * self.most_steps * len(setting.receivers))
        self.visits = memory.allocate(owner, 4 * len(self._points))

    def step(self, number: int, boxes: Sequence[Region], points: Any) -> list[Launch]:
        """From the level of step `number` to the next, in some boxes. `points` is a mask, as `points_in` gives."""
        now, new = self.levels[number % 2], self.levels[(number + 1) % 2]
        boxes, launches = [box for box in boxes if has_cells(box)], []
        if boxes:
            tiles, kernel = _tiles(self.layout, boxes), "step_section" if self.layout.flat else "step_volume"
            arrays = now, new, self._courant, *self._damping
            launches.append(Launch(SOURCE, kernel, (len(tiles), 1), THREADS, self._table(tiles), self._struct, *arrays))
        if count := int(points.sum()):
            table, grid = self._table(self._points[points]), (blocks_for(count, THREADS), 1)
            values = self.forces, len(self._setting.sources), self.heard, len(self._setting.receivers)
            launches.append(Launch(SOURCE, "visit_points", grid, THREADS, table, count, self.visits, new, *values))
        shallow = [(max(z.start, 1), min(z.stop, REACH), y.start, y.stop, 0) for z, y, _ in boxes if z.start < REACH]
        if self._setting.surface and shallow:
            grid = blocks_for(self.layout.shape[1] * self.layout.pitch, THREADS), len(shallow)
            table = self._table(np.array(shallow, np.int32))
            launches.append(Launch(SOURCE, "mirror", grid, THREADS, table, self._struct, new))
        return launches

    def points_in(self, box: Region) -> Any:
        return lie_within(self._cells, box)

    def copy_strips(self, strips: Sequence[tuple[int, Region, int]], packing: bool) -> Launch:
        """Each strip is the number of its level's step, its planes and rows, and the address of its buffer."""
        table = []
        for step, (planes, rows), buffer in strips:
            first = place_in(self.levels[step % 2], self.layout, planes.start, rows.start)
            table.append((first.address, buffer, planes.stop - planes.start, rows.stop - rows.start))
        arguments = self._table(np.array(table, np.uint64)), self._struct, int(packing)
        return Launch(SOURCE, "copy_strips", (_COPYING_BLOCKS, len(table)), THREADS, *arguments)

    def strip_bytes(self, box: Region) -> int:
        planes, rows = (part.stop - part.start for part in box)
        return int(16 * planes * rows * blocks_for(self.layout.shape[2], 4))

    def _table(self, rows: Any) -> DeviceMemory:
        return memory.to_device(self._owner, rows, self._stream)


def place_in(level: DeviceMemory, layout: Layout, z: int, y: int, x: int = 0) -> memory.Box:
    cell = layout.origin + z * layout.plane + y * layout.pitch + x
    return memory.Box(level.address + 4 * cell, 4 * layout.pitch, layout.plane // layout.pitch)


def _join_points(layout: Layout, setting: Setting) -> tuple[Indices, Indices]:
    """The cells that have a source or a receiver, and a row of the kernel's `Point` for each."""
    cells = np.unique(np.concatenate([setting.sources, setting.receivers]), axis=0)
    points = np.full((len(cells), 4), -1, np.int64)
    points[:, 0], points[:, 1] = np.arange(len(cells)), layout.index(cells)
    for column, own in ((2, setting.sources), (3, setting.receivers)):
        points[np.searchsorted(points[:, 1], layout.index(own)), column] = np.arange(len(own))
    return cells, points


def _tiles(layout: Layout, boxes: Sequence[Region]) -> Any:
    """Rows of the kernel's `Tile`. Neighbours follow each other, so that one finds its halo in the cache."""
    rows = 1 if layout.flat else TILE_ROWS
    lefts = range(0, layout.shape[2], 4 * THREADS // rows)
    enough = _WAVES * RESIDENT * own_device().multiprocessors
    for walk in _WALKS:
        tiles = [
            (top, min(top + walk, z.stop), front, min(front + rows, y.stop), left)
            for z, y, _ in boxes
            for top, front, left in product(range(z.start, z.stop, walk), range(y.start, y.stop, rows), lefts)
        ]
        if len(tiles) >= enough:
            break
    return np.array(tiles, np.int32)
