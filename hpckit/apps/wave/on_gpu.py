"""Time steps on an NVIDIA GPU. The field stays there: only faces, receivers and snapshots cross the bus."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
from numba import cuda

import hpckit
from hpckit.apps import gpu
from hpckit.apps.cells import load
from hpckit.apps.wave.patch import Floats, Patch, Region, has_cells
from hpckit.apps.wave.stencil import REACH, column_at, moved_on, next_pressure

#: A block of threads along x and y. It shares its rows through the level 1 cache. The simulator's threads are slow.
_TILE = (8, 4) if gpu.SIMULATED else (32, 16)
_LINE = 16 if gpu.SIMULATED else 128
#: Planes that one thread walks through. It reads eight more, so few would waste bandwidth, and many would idle cores.
_WALK = 64


@dataclass(frozen=True)
class _Face:
    """The first cells that leave and that are filled, the shape of both, and buffers on the device and the host."""

    leaving: int
    filled: int
    shape: tuple[int, int, int]
    device: Any
    outgoing: Floats
    incoming: Floats


class GpuStepper:
    def __init__(self, patch: Patch, subdomain: hpckit.Subdomain) -> None:
        gpu.select_own()
        layout = patch.layout
        gpu.check_memory(f"a block of {' x '.join(map(str, layout.shape))} cells", 3 * patch.courant.nbytes)
        self._patch, self._halo = patch, subdomain.halo
        self._geometry = (layout.origin, layout.plane, layout.pitch, layout.row, layout.shape[2])
        self._host = cuda.pinned_array(layout.size, np.float32)
        self._host[:] = 0
        self._levels = [cuda.to_device(self._host) for _ in range(2)]
        self._medium = [cuda.to_device(array) for array in (patch.courant, *patch.damping)]
        self._sources, self._receivers = (_to_device(points) for points in (patch.sources, patch.receivers))
        self._core, self._edges = subdomain.core(), hpckit.rim(subdomain.core(0), subdomain.core())
        self._faces = {face: self._face(face) for face in subdomain.block.neighbours}

    def advance(self, first: int, forces: Floats) -> Floats:
        """A launch returns at once, so the GPU works on the core while the host swaps the faces."""
        gpu.select_own()
        patch, layout = self._patch, self._patch.layout
        heard = np.zeros((len(forces), len(patch.receivers)), np.float32)
        pushes, record = _to_device(forces), _to_device(heard)
        transfers = {face: ([own.outgoing], [own.incoming]) for face, own in self._faces.items()}
        for step in range(len(forces)):
            now, new = self._levels[(first + step) % 2], self._levels[(first + step + 1) % 2]
            for face in self._faces.values():
                self._copy(now, face, face.leaving, packing=True)
                face.device.copy_to_host(face.outgoing)
            self._update(now, new, self._core)
            with self._halo.swapping(transfers):
                pass
            for face in self._faces.values():
                face.device.copy_to_device(face.incoming)
                self._copy(now, face, face.filled, packing=False)
            for box in self._edges:
                self._update(now, new, box)
            _launch(_INJECT, len(patch.sources), new, self._sources, pushes, step)
            _launch(_LISTEN, len(patch.receivers), new, self._receivers, record, step)
            _launch(_MIRROR, layout.plane * patch.surface, new, layout.plane)
        cuda.synchronize()
        return record.copy_to_host() if heard.size else heard

    def read(self, step: int) -> Floats:
        gpu.select_own()
        self._levels[step % 2].copy_to_host(self._host)
        return np.asarray(self._host)

    def write(self, step: int, level: Floats) -> None:
        gpu.select_own()
        self._levels[step % 2].copy_to_device(level)

    def close(self) -> None:
        self._levels.clear()
        self._medium.clear()

    def _update(self, now: Any, new: Any, box: Region) -> None:
        if has_cells(box):
            planes, rows, columns = (part.stop - part.start for part in box)
            tile = (_LINE, 1) if rows == 1 else _TILE
            grid = gpu.blocks(columns, tile[0]), gpu.blocks(rows, tile[1]), gpu.blocks(planes, _WALK)
            bounds = box[0].start, box[0].stop, box[1].start, box[1].stop
            _STEP[grid, tile](now, new, *self._medium, self._geometry, bounds)

    def _copy(self, level: Any, face: _Face, start: int, packing: bool) -> None:
        strides = self._patch.layout.plane, self._patch.layout.pitch
        _launch(_COPY, face.outgoing.size, level, face.device, start, face.shape, strides, packing)

    def _face(self, face: tuple[int, int]) -> _Face:
        layout, (axis, side) = self._patch.layout, face
        stride, length = (layout.plane, layout.pitch)[axis], layout.shape[axis]
        leaving, filled = (0, -REACH) if side < 0 else (length - REACH, length)
        planes, rows, columns = (REACH if other == axis else n for other, n in enumerate(layout.shape))
        outgoing, incoming = (cuda.pinned_array(planes * rows * columns, np.float32) for _ in range(2))
        starts = layout.origin + leaving * stride, layout.origin + filled * stride
        return _Face(*starts, (planes, rows, columns), cuda.device_array_like(outgoing), outgoing, incoming)


def _to_device(array: Any) -> Any:
    return cuda.to_device(array) if array.size else None


def _launch(kernel: Any, threads: int, *arguments: Any) -> None:
    if threads:
        kernel[gpu.blocks(threads, _LINE), _LINE](*arguments)


def step_cells(
    now: Any, new: Any, courant: Any, damp_z: Any, damp_y: Any, damp_x: Any, geometry: Any, bounds: Any
) -> None:
    """Each thread walks along z with its column in registers, so each value comes from memory about once."""
    origin, plane, pitch, row, width = geometry
    x, y, part = cuda.grid(3)
    y, top = y + bounds[2], bounds[0] + part * _WALK
    if x < width and y < bounds[3]:
        at = origin + top * plane + y * pitch + x
        column, along_y, along_x = column_at(now, at, plane), load(damp_y, y), load(damp_x, x)
        for z in range(top, min(top + _WALK, bounds[1])):
            if z > top:
                column = moved_on(column, load(now, at + REACH * plane))
            damping = load(damp_z, z) * along_y * along_x
            new[at] = next_pressure(now, at, row, column, load(new, at), load(courant, at), damping)
            at += plane


def inject(new: Any, sources: Any, forces: Any, step: int) -> None:
    point = cuda.grid(1)
    if point < len(sources):
        new[sources[point]] += forces[step, point]


def listen(new: Any, receivers: Any, heard: Any, step: int) -> None:
    point = cuda.grid(1)
    if point < len(receivers):
        heard[step, point] = new[receivers[point]]


def mirror(new: Any, plane: int) -> None:
    cell = cuda.grid(1)
    if cell < plane:
        for z in range(1, REACH):
            new[(REACH - z) * plane + cell] = -new[(REACH + z) * plane + cell]


def copy_face(level: Any, face: Any, start: int, shape: Any, strides: Any, packing: bool) -> None:
    cell = cuda.grid(1)
    if cell < len(face):
        line, x = divmod(cell, shape[2])
        z, y = divmod(line, shape[1])
        at = start + z * strides[0] + y * strides[1] + x
        if packing:
            face[cell] = level[at]
        else:
            level[at] = face[cell]


_STEP, _INJECT, _LISTEN, _MIRROR, _COPY = map(gpu.kernel, (step_cells, inject, listen, mirror, copy_face))
