"""An orthographic camera. Vectors are (z, y, x), with z down."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike, NDArray

from hpckit.apps.render.ray import ENTRIES, Paint, Rays, Triple

Doubles = NDArray[np.float64]


def triple(values: ArrayLike) -> Triple:
    z, y, x = np.asarray(values, np.float32)
    return z, y, x


@dataclass(frozen=True)
class Camera:
    """It looks at the middle of a volume of `shape` cells, each of which has the lengths `spacing`."""

    shape: tuple[int, ...]
    spacing: tuple[float, ...]
    #: Pixels: rows and columns.
    picture: tuple[int, int]
    #: The length that one pixel shows.
    pixel: float
    #: Degrees. At 0 it stands on the side of high x, at 90 of high y; and it looks down by `elevation`.
    azimuth: float
    elevation: float
    #: The length between two samples of a ray.
    step: float

    @cached_property
    def axes(self) -> Doubles:
        """Forward, down and right."""
        turn, tilt = math.radians(self.azimuth), math.radians(self.elevation)
        level = np.array([0, -math.sin(turn), -math.cos(turn)])
        plumb = np.array([1.0, 0, 0])
        forward, down = level * math.cos(tilt) + plumb * math.sin(tilt), plumb * math.cos(tilt) - level * math.sin(tilt)
        return np.array([forward, down, [0, -math.cos(turn), math.sin(turn)]])

    @property
    def corner(self) -> Doubles:
        """The last cell."""
        return np.array(self.shape, np.float64) - 1

    def rays(self, low: ArrayLike | None = None, high: ArrayLike | None = None) -> Rays:
        """Through the box from `low` to `high`; by default the whole volume."""
        step, down, right = self.axes / self.spacing * np.array([[self.step], [self.pixel], [self.pixel]])
        corner = self.corner / 2 - (self.picture[0] - 1) / 2 * down - (self.picture[1] - 1) / 2 * right
        box = np.zeros(3) if low is None else low, self.corner if high is None else high
        return Rays(*map(triple, (corner, down, right, np.where(np.abs(step) < 1e-9, 1e-9, step), *box)))

    def project(self, point: Doubles) -> tuple[float, float]:
        """A cell's column and row in the picture."""
        row, column = self.axes[1:] @ ((point - self.corner / 2) * self.spacing) / self.pixel
        return float(column + (self.picture[1] - 1) / 2), float(row + (self.picture[0] - 1) / 2)

    def outline(self) -> Doubles:
        """The height and width of the volume as it is seen, in lengths."""
        return np.asarray(np.abs(self.axes[1:]) @ (self.corner * self.spacing))


def make_paint(camera: Camera, span: tuple[float, float], shaded: bool) -> Paint:
    """`span` is the range of the transfer function. The lamp stands above the camera, and to its left."""
    scale = (ENTRIES - 1) / (span[1] - span[0])
    lamp = camera.axes.T @ (1, 0.6, 0.4)
    slope = scale * min(camera.spacing) / np.array(camera.spacing)
    return Paint(np.float32(span[0]), np.float32(scale), shaded, triple(slope), triple(lamp / np.linalg.norm(lamp)))
