"""The box's edges, the caption and the colour bar."""

from __future__ import annotations

import itertools

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont

from hpckit.apps.render.bricks import Floats
from hpckit.apps.render.camera import Camera, Doubles

_EDGE = np.array([0.41, 0.45, 0.53], np.float32)
_TEXT = (215, 220, 230)
#: Lines are drawn this many times too large and then shrunk, which smooths them.
_FINER = 2


def draw_edges(picture: Floats, camera: Camera, front: bool, solid: NDArray[np.bool_] | None = None) -> Floats:
    """Those of the box's edges that belong to a face towards the camera, or the others. `solid` pixels hide them."""
    mask = Image.new("L", (_FINER * picture.shape[1], _FINER * picture.shape[0]))
    pen, nearest = ImageDraw.Draw(mask), camera.axes[0] < 0
    for start, axis in itertools.product(itertools.product((0, 1), repeat=3), range(3)):
        if not start[axis] and any(start[other] == nearest[other] for other in range(3) if other != axis) == front:
            ends = (np.array(camera.project(end * camera.corner)) for end in (start, start + np.eye(3)[axis]))
            pen.line([tuple(_FINER * (end + 0.5)) for end in ends], 255, _FINER * max(len(picture) // 600, 1))
    cover = np.asarray(mask.reduce(_FINER))
    on = cover > 0 if solid is None else (cover > 0) & ~solid
    picture[on] += (cover[on] / np.float32(255))[:, None] * (_EDGE - picture[on])
    return picture


def draw_labels(
    pixels: NDArray[np.uint8], caption: str, title: str, colours: Doubles, span: tuple[float, float]
) -> NDArray[np.uint8]:
    image = Image.fromarray(pixels)
    unit = max(min(image.size) // 32, 8)
    pen, font = ImageDraw.Draw(image), ImageFont.load_default(unit)
    pen.text((unit, unit // 2), caption, _TEXT, font)
    pen.text((image.width - unit, unit // 2), title, _TEXT, font, anchor="ra")
    length, top = image.width // 2, image.height - 3 * unit // 2
    bar = (colours[np.linspace(0, len(colours) - 1, length).astype(np.intp)] * 255).astype(np.uint8)
    left = (image.width - length) // 2
    image.paste(Image.fromarray(np.tile(bar, (2 * unit // 3, 1, 1))), (left, top))
    digits = next((n for n in range(3, 8) if abs(span[1] - span[0]) > 10 ** (2 - n) * max(map(abs, span))), 8)
    low, high = (f"{value:.0f}" if 10**digits <= abs(value) < 1e6 else f"{value:.{digits}g}" for value in span)
    pen.text((left - unit // 2, top + unit // 3), low, _TEXT, font, anchor="rm")
    pen.text((left + length + unit // 2, top + unit // 3), high, _TEXT, font, anchor="lm")
    return np.asarray(image)
