"""Paints all of a frame but the volume: the box's far walls and its edges, and any slices."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from hpckit.apps.render.bricks import Floats
from hpckit.apps.render.camera import Camera
from hpckit.apps.render.canvas import Ground, paint_edges
from hpckit.apps.render.overlay import edge_cover
from hpckit.apps.render.ray import ENTRIES, Paint
from hpckit.apps.render.volume import Volume

_BACKGROUND = (0.035, 0.04, 0.06)
_WALL_TINT = np.array([0.92, 0.98, 1.1], np.float32)
#: Of the floor and the two walls.
_WALL_LIGHT = (0.75, 1.0, 0.85)


@dataclass(frozen=True)
class Walls:
    #: It shades them, from dark at the start of `span` to light at its end.
    backdrop: Volume | None
    span: tuple[float, float]
    cut: str | None


@lru_cache(maxsize=1)
def bare_ground(camera: Camera, walls: Walls) -> Ground:
    """All frames share it, unless the camera moves."""
    solids = _Solids(camera)
    solids.paint_walls(walls)
    return solids.ground()


def ground_with_slices(
    camera: Camera,
    walls: Walls,
    volume: Volume,
    snapshot: int,
    planes: Sequence[tuple[int, float]],
    table: Floats,
    paint: Paint,
) -> Ground:
    solids = _Solids(camera)
    solids.paint_walls(walls)
    for axis, fraction in planes:
        solids.paint_slice(volume, snapshot, axis, fraction, table, paint)
    return solids.ground()


class _Solids:
    """What lies behind the volume in each pixel, and after how many steps its ray meets a slice."""

    def __init__(self, camera: Camera) -> None:
        rays = camera.rays()
        self.camera, self.step = camera, np.array(rays.step)
        rows, columns = np.indices(camera.picture, np.float32, sparse=True)
        self.origins = [rays.corner[axis] + rows * rays.down[axis] + columns * rays.right[axis] for axis in range(3)]
        self.pixels = np.full((*camera.picture, 3), _BACKGROUND, np.float32)
        self.limits = np.full(camera.picture, np.inf, np.float32)

    def paint_walls(self, walls: Walls) -> None:
        """The wall behind a cut shows the backdrop's section at the cut."""
        for axis, length in enumerate(self.camera.shape):
            wall = length - 1 if self.step[axis] > 0 else 0
            hit, _, points = self._meet(axis, wall)
            level: Floats = np.full(len(points[0]), 0.2, np.float32)
            if walls.backdrop and hit.any():
                index = length // 2 if walls.cut == "zyx"[axis] else wall
                values = _interpolate(_wall(walls.backdrop, 0, axis, index), points)
                level = np.nan_to_num((values - walls.span[0]) / (walls.span[1] - walls.span[0])).clip(0, 1)
            self.pixels[hit] = ((0.09 + 0.25 * level) * _WALL_LIGHT[axis])[:, None] * _WALL_TINT

    def paint_slice(
        self, volume: Volume, snapshot: int, axis: int, fraction: float, table: Floats, paint: Paint
    ) -> None:
        """It is solid, but for its missing values."""
        index = round(fraction * (volume.shape[axis] - 1))
        hit, steps, points = self._meet(axis, index)
        values = _interpolate(_plane(volume, snapshot, axis, index), points)
        shown = np.isfinite(values) & (steps[hit] < self.limits[hit])
        hit[hit] = shown
        entries = ((values[shown].astype(float) - paint.base) * paint.scale + 0.5).clip(0, ENTRIES - 1).astype(np.intp)
        self.pixels[hit], self.limits[hit] = table[entries, :3], steps[hit]

    def ground(self) -> Ground:
        paint_edges(self.pixels, np.where(np.isfinite(self.limits), 0, edge_cover(self.camera, front=False)))
        return Ground(self.pixels, self.limits, edge_cover(self.camera, front=True))

    def _meet(self, axis: int, index: int) -> tuple[NDArray[np.bool_], Floats, list[Floats]]:
        """Which rays meet a plane within the box, after how many steps, and where in the plane."""
        steps = (index - self.origins[axis]) / self.step[axis]
        others = [other for other in range(3) if other != axis]
        u, v = (self.origins[other] + steps * self.step[other] for other in others)
        hit = (u >= 0) & (v >= 0) & (u <= self.camera.shape[others[0]] - 1) & (v <= self.camera.shape[others[1]] - 1)
        return hit, steps, [u[hit], v[hit]]


def _plane(volume: Volume, snapshot: int, axis: int, index: int) -> Floats:
    region = tuple(slice(index, index + 1) if other == axis else slice(0, n) for other, n in enumerate(volume.shape))
    return volume.read(snapshot, region).squeeze(axis)


#: Every frame shows the same walls, and an upright one takes a part of every chunk.
_wall = lru_cache(maxsize=6)(_plane)


def _interpolate(plane: Floats, points: list[Floats]) -> Floats:
    j, i = (np.minimum(along.astype(np.intp), n - 2) for along, n in zip(points, plane.shape, strict=True))
    v, u = (points[0] - j).astype(np.float32), (points[1] - i).astype(np.float32)
    with np.errstate(invalid="ignore", over="ignore"):
        near, far = (plane[row, i] * (1 - u) + plane[row, i + 1] * u for row in (j, j + 1))
        return np.asarray(near * (1 - v) + far * v)
