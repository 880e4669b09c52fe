"""Draws one frame: the box's far walls, any slices, the volume in front of them, and the labels."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from hpckit.apps.device import cpu_threads
from hpckit.apps.render import bricks, overlay
from hpckit.apps.render.bricks import Floats
from hpckit.apps.render.camera import Camera, Doubles, make_paint
from hpckit.apps.render.canvas import Canvas, Ground
from hpckit.apps.render.ground import Walls, bare_ground, ground_with_slices
from hpckit.apps.render.on_cpu import CpuCanvas
from hpckit.apps.render.ray import Paint, Rays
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
        with ThreadPoolExecutor(self.together) as pool:
            return list(pool.map(lambda snapshot: self.volume.summary(snapshot, self.room), snapshots))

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
    walls = Walls(scene.backdrop, scene.limits, style.cut)
    if style.planes:
        ground = ground_with_slices(camera, walls, volume, snapshot, style.planes, table, paint)
    else:
        ground = bare_ground(camera, walls)
    with _canvas(scene, rays, paint, table, ground) as canvas:
        for own in bricks.front_to_back(bricks.split(volume.shape, scene.room, volume.chunks), rays.step):
            is_shown = all(
                part.stop + 1 >= lo and part.start - 1 <= hi for part, lo, hi in zip(own, low, high, strict=True)
            )
            if is_shown and table[:, 3].any():
                canvas.add(volume.read(snapshot, bricks.with_margin(own, volume.shape)), own, volume.shape)
        pixels = canvas.picture()
    if scene.axes:
        pixels = overlay.draw_axes(pixels, camera, volume.axes, volume.flipped)
    if style.labels:
        pixels = overlay.draw_labels(pixels, frame.caption, volume.title, colours, span, scene.remark)
    return pixels


def _depth(edges: Doubles) -> float:
    """The length that opacities refer to: the longest edge, unless a thin sheet would then be clear."""
    return float(np.clip(_THIN * edges.min(), edges.max() / _THINNEST, edges.max()))


def _canvas(scene: Scene, rays: Rays, paint: Paint, table: Floats, ground: Ground) -> AbstractContextManager[Canvas]:
    if not scene.cuda:
        return nullcontext(CpuCanvas(rays, paint, table, ground, max(cpu_threads() // scene.together, 1)))
    from hpckit.apps.render.on_gpu import gpu_canvas

    return gpu_canvas(rays, paint, table, ground)


def _shown_box(camera: Camera, cut: str | None) -> tuple[Doubles, Doubles]:
    """A cut takes away the half that is nearer, so that what lies inside a shell can be seen."""
    low, high = np.zeros(3), camera.corner
    if cut:
        axis = "zyx".index(cut)
        (high if camera.axes[0, axis] < 0 else low)[axis] = camera.shape[axis] // 2
    return low, high
