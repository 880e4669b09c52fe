"""Draws one frame: a volume of signed values in its box, seen from above a corner."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from hpckit.apps.render.kernel import STEP, Floats, brick_peaks, march

_BACKGROUND = (0.035, 0.04, 0.06)
_EDGE = (105, 115, 135)
_TEXT = (215, 220, 230)
#: Values below this part of the range are clear.
_THRESHOLD = 0.14
#: Red, green and blue at -1, near 0 from either side, and at 1.
_STOPS = {
    -1: (0.55, 0.9, 1),
    -0.45: (0.1, 0.5, 1),
    -0.01: (0.1, 0.15, 0.6),
    0.01: (0.6, 0.08, 0.1),
    0.45: (1, 0.4, 0.08),
    1: (1, 0.93, 0.55),
}


@dataclass(frozen=True)
class Camera:
    """An orthographic view of a box of `shape` cells. z points down."""

    shape: tuple[int, ...]
    size: int
    #: Degrees.
    azimuth: float = 62
    elevation: float = 24

    @property
    def axes(self) -> Floats:
        """The view's own directions: forward, right and down."""
        turn, tilt = math.radians(self.azimuth), math.radians(self.elevation)
        forward = np.array([math.sin(tilt), -math.cos(tilt) * math.sin(turn), -math.cos(tilt) * math.cos(turn)])
        right = np.array([0, -math.cos(turn), math.sin(turn)])
        return np.array([forward, right, np.cross(forward, right) * np.sign(np.cross(forward, right)[0])], np.float32)

    @property
    def corner(self) -> Floats:
        return np.array(self.shape, np.float32) - 1

    @property
    def cells_per_pixel(self) -> float:
        return 1.12 * float((np.abs(self.axes[1:]) @ self.corner).max()) / self.size

    def rays(self) -> tuple[Floats, Floats]:
        """Each pixel's origin, and the distances at which its ray enters and leaves the box."""
        forward, right, down = self.axes
        offsets = (np.arange(self.size, dtype=np.float32) - (self.size - 1) / 2) * np.float32(self.cells_per_pixel)
        origins = self.corner / 2 + offsets[:, None, None] * down + offsets[None, :, None] * right
        walls = np.stack([-origins, self.corner - origins]) / np.where(forward == 0, np.float32(1e-9), forward)
        return origins, np.stack([walls.min(axis=0).max(axis=-1), walls.max(axis=0).min(axis=-1)], axis=-1)

    def project(self, point: Floats) -> tuple[float, float]:
        x, y = self.axes[1:] @ (point - self.corner / 2) / self.cells_per_pixel + (self.size - 1) / 2
        return float(x), float(y)


def draw(volume: Floats, scale: float, backdrop: Floats | None, size: int, caption: str) -> Image.Image:
    """`volume` is cut open and coloured from -`scale` to `scale`. `backdrop`, from 0 to 1, shades the walls."""
    camera = Camera(volume.shape, size)
    origins, spans = camera.rays()
    forward, right, down = camera.axes
    pixels = np.full((size, size, 3), _BACKGROUND, np.float32)
    _paint_walls(pixels, camera, origins, spans, backdrop)

    # Only the far half is shown, so that the wavefronts inside the outermost one can be seen.
    middle = volume.shape[1] // 2
    spans[..., 0] = np.maximum(spans[..., 0], (middle - origins[..., 1]) / forward[1])
    half = np.nan_to_num(volume[:, : middle + 2], nan=0, posinf=0, neginf=0)
    half /= scale or 1
    lamp = forward + 0.6 * down + 0.4 * right
    table = _transfer_function(max(volume.shape))
    march(half, brick_peaks(half) > _THRESHOLD, table, origins, forward, spans, lamp / np.linalg.norm(lamp), pixels)

    image = Image.fromarray((pixels.clip(0, 1) * 255).astype(np.uint8))
    pen = ImageDraw.Draw(image)
    for start, axis in itertools.product(itertools.product((0, 1), repeat=3), range(3)):
        if not start[axis]:
            ends = (np.array(start, np.float32), np.array(start, np.float32) + np.eye(3, dtype=np.float32)[axis])
            pen.line([camera.project(end * camera.corner) for end in ends], _EDGE)
    pen.text((size // 40, size // 60), caption, _TEXT, ImageFont.load_default(max(size // 28, 8)))
    return image


def value_range(volume: Floats) -> float:
    """A magnitude that a few cells exceed. The very largest, next to a source, would leave all else dark."""
    magnitudes = np.abs(np.nan_to_num(volume[::2, ::2, ::2], posinf=0, neginf=0)).ravel()
    active = magnitudes[magnitudes > 0.02 * magnitudes.max()]
    return float(np.quantile(active, 0.97)) if active.size else 0.0


def scales(ranges: Sequence[float]) -> list[float]:
    """Each frame's colour scale: its own range, which follows a wave as it spreads and fades.

    Spreading alone dims a wave as 1/t. A frame far dimmer than that holds only what is left over, and stays dim.
    """
    ages = np.arange(1, len(ranges) + 1)
    return [float(scale) for scale in np.maximum(ranges, 0.45 * np.quantile(ages * ranges, 0.65) / ages)]


def _transfer_function(cells: int) -> Floats:
    values = np.linspace(-1, 1, 511)
    colours = [np.interp(values, list(_STOPS), [colour[part] for colour in _STOPS.values()]) for part in range(3)]
    strength = np.clip((np.abs(values) - _THRESHOLD) / (1 - _THRESHOLD), 0, 1)
    # The density is per box and not per cell, so that a finer grid does not look thicker.
    opacity = 1 - np.exp(-STEP * max(110 / cells, 0.5) * strength**1.2)
    return np.stack([*colours, opacity], axis=1).astype(np.float32)


def _paint_walls(pixels: Floats, camera: Camera, origins: Floats, spans: Floats, backdrop: Floats | None) -> None:
    """Shade the box's far walls where each ray leaves it; the back wall shows the backdrop's middle section."""
    inside = spans[..., 1] > spans[..., 0]
    exits = (origins + spans[..., 1:] * camera.axes[0])[inside]
    wall = np.minimum(exits, camera.corner - exits).argmin(axis=1)
    level: Floats | float = 0.2
    if backdrop is not None:
        z, y, x = np.rint(exits).clip(0, camera.corner).astype(np.intp).T
        level = backdrop[z, np.where(wall == 1, backdrop.shape[1] // 2, y), x]
    grey = (0.09 + 0.25 * level) * np.array([0.75, 1.0, 0.85], np.float32)[wall]
    pixels[inside] = grey[:, None] * np.array([0.92, 0.98, 1.1], np.float32)
