"""Draws one frame: the box's far walls, any slices, the volume in front of them, and the labels."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from hpckit.apps.device import cpu_threads
from hpckit.apps.render import bricks, overlay
from hpckit.apps.render.bricks import Brick, Floats
from hpckit.apps.render.camera import Camera, Doubles, make_paint
from hpckit.apps.render.on_cpu import CpuCanvas
from hpckit.apps.render.ray import ENTRIES, Paint, Rays
from hpckit.apps.render.shooting import Frame
from hpckit.apps.render.style import Style
from hpckit.apps.render.transfer import Summary, colour_map, make_table, opacity_curve
from hpckit.apps.render.volume import Volume

#: Cells between two samples of a ray.
STEP = 0.7
#: A sheet is as dense as a volume this many times its thickness, up to a limit that bounds the samples of a ray.
_THIN, _THINNEST = 20, 500
#: Through the volume, at least: with fewer, a small volume shows bands.
_SAMPLES = 180
_BACKGROUND = (0.035, 0.04, 0.06)
_WALL_TINT = np.array([0.92, 0.98, 1.1], np.float32)
#: Of the floor and the two walls.
_WALL_LIGHT = (0.75, 1.0, 0.85)


class Canvas(Protocol):
    def add(self, brick: Brick) -> None:
        """Behind those that came before."""

    def result(self) -> Floats:
        """Red, green, blue and the part of the background that shows, as (4, row, column)."""


@dataclass(frozen=True)
class Scene:
    """What all the frames of a movie share."""

    volume: Volume
    #: It shades the walls, from dark at the first of its `limits` to light at the second.
    backdrop: Volume | None
    limits: tuple[float, float]
    style: Style
    frames: int
    #: Cells that may be held at once.
    room: int
    cuda: bool = False
    #: Frames that one process draws at once, which then share its CPUs.
    together: int = 1
    #: Whether three of the box's edges have ticks.
    axes: bool = False
    #: Written on each frame, if the volume is not to scale.
    remark: str = ""

    @property
    def spacing(self) -> tuple[float, ...]:
        """The lengths that a cell is drawn with."""
        if not self.style.aspect:
            return self.volume.spacing
        return tuple(np.array(self.style.aspect) / max(self.style.aspect) / (np.array(self.volume.shape) - 1))

    def summarise(self, snapshots: Sequence[int]) -> list[Summary | None]:
        return [self.volume.summary(snapshot, self.room) for snapshot in snapshots]

    def draw(self, frames: Sequence[Frame]) -> Iterator[NDArray[np.uint8]]:
        return (_draw(self, frame) for frame in frames)

    def camera(self, frame: int) -> Camera:
        """The picture holds the box from every side that the orbit will show."""
        style, shape = self.style, self.volume.shape
        edges, spacing = np.array(shape) - 1, np.array(self.spacing)
        turned = style.azimuth + style.orbit * frame / self.frames
        camera = Camera(shape, tuple(spacing), style.picture, 1, turned, style.elevation, 1)
        views = np.linspace(0, min(abs(style.orbit), 180), 37 if style.orbit else 1) * np.sign(style.orbit)
        outline = np.max([replace(camera, azimuth=style.azimuth + turn).outline() for turn in views], axis=0)
        filled = (0.8 if style.labels else 0.94, 0.94)
        if self.axes:
            filled = (filled[0] - 0.14, 0.7)
        pixel = float((outline / style.picture / filled).max()) / style.zoom
        step = min(STEP / float(np.linalg.norm(camera.axes[0] / spacing)), _depth(edges * spacing) / _SAMPLES)
        return replace(camera, pixel=pixel, step=step)


def _draw(scene: Scene, frame: Frame) -> NDArray[np.uint8]:
    style, volume, camera = scene.style, scene.volume, scene.camera(frame.number)
    snapshot, span = frame.snapshot, frame.span
    low, high = _shown_box(camera, style.cut)
    rays = camera.rays(low, high)
    colours = colour_map(style.colors, signed=span[0] == -span[1])
    depth = _depth(camera.corner * camera.spacing)
    table = make_table(colours, style.density * opacity_curve(style.opacity, *span), camera.step / depth)
    paint = make_paint(camera, span, style.shading)
    ground = _Ground(camera, rays)
    ground.paint_walls(scene)
    for axis, fraction in style.planes:
        ground.paint_slice(volume, snapshot, axis, fraction, table, paint)
    picture = overlay.draw_edges(ground.pixels, camera, front=False, solid=np.isfinite(ground.limits))
    if table[:, 3].any():
        canvas = _canvas(scene, rays, paint, table, ground.limits)
        for own in bricks.front_to_back(bricks.split(volume.shape, scene.room, volume.chunks), rays.step):
            if all(part.stop + 1 >= lo and part.start - 1 <= hi for part, lo, hi in zip(own, low, high, strict=True)):
                held = bricks.with_margin(own, volume.shape)
                canvas.add(bricks.make_brick(volume.read(snapshot, held), own, volume.shape, table, paint))
        gathered = np.moveaxis(canvas.result(), 0, -1)
        picture = gathered[..., :3] + gathered[..., 3:] * picture
    picture = overlay.draw_edges(picture, camera, front=True)
    pixels = np.asarray(picture.clip(0, 1) * 255 + 0.5, np.uint8)
    if scene.axes:
        pixels = overlay.draw_axes(pixels, camera, volume.axes, volume.flipped)
    if style.labels:
        pixels = overlay.draw_labels(pixels, frame.caption, volume.title, colours, span, scene.remark)
    return pixels


def _depth(edges: Doubles) -> float:
    """The length that opacities refer to: the longest edge, unless a thin sheet would then be clear."""
    return float(np.clip(_THIN * edges.min(), edges.max() / _THINNEST, edges.max()))


def _canvas(scene: Scene, rays: Rays, paint: Paint, table: Floats, limits: Floats) -> Canvas:
    if not scene.cuda:
        return CpuCanvas(rays, paint, table, limits, max(cpu_threads() // scene.together, 1))
    from hpckit.apps.render.on_gpu import GpuCanvas

    return GpuCanvas(rays, paint, table, limits)


def _shown_box(camera: Camera, cut: str | None) -> tuple[Doubles, Doubles]:
    """A cut takes away the half that is nearer, so that what lies inside a shell can be seen."""
    low, high = np.zeros(3), camera.corner
    if cut:
        axis = "zyx".index(cut)
        (high if camera.axes[0, axis] < 0 else low)[axis] = camera.shape[axis] // 2
    return low, high


class _Ground:
    """What lies behind the volume in each pixel, and after how many steps its ray meets a slice."""

    def __init__(self, camera: Camera, rays: Rays) -> None:
        self.camera, self.step = camera, np.array(rays.step)
        rows, columns = np.indices(camera.picture, np.float32, sparse=True)
        self.origins = [rays.corner[axis] + rows * rays.down[axis] + columns * rays.right[axis] for axis in range(3)]
        self.pixels = np.full((*camera.picture, 3), _BACKGROUND, np.float32)
        self.limits = np.full(camera.picture, np.inf, np.float32)

    def paint_walls(self, scene: Scene) -> None:
        """The wall behind a cut shows the backdrop's section at the cut."""
        for axis, length in enumerate(self.camera.shape):
            wall = length - 1 if self.step[axis] > 0 else 0
            hit, _, points = self._meet(axis, wall)
            level: Floats = np.full(len(points[0]), 0.2, np.float32)
            if scene.backdrop and hit.any():
                index = length // 2 if scene.style.cut == "zyx"[axis] else wall
                values = _interpolate(_wall(scene.backdrop, 0, axis, index), points)
                level = np.nan_to_num((values - scene.limits[0]) / (scene.limits[1] - scene.limits[0])).clip(0, 1)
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
