"""The box's edges and their ticks, the caption and the colour bar."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont

from hpckit.apps.render.axis import Axis
from hpckit.apps.render.camera import Camera, Doubles

_TEXT = (215, 220, 230)
_REMARK = (230, 190, 120)
#: Lines are drawn this many times too large and then shrunk, which smooths them.
_FINER = 2


def edge_cover(camera: Camera, front: bool) -> NDArray[np.uint8]:
    """How much of each pixel the box's edges cover: those that belong to a face towards the camera, or the others."""
    rows, columns = camera.picture
    mask = Image.new("L", (_FINER * columns, _FINER * rows))
    pen, nearest = ImageDraw.Draw(mask), camera.axes[0] < 0
    for start, axis in itertools.product(itertools.product((0, 1), repeat=3), range(3)):
        if not start[axis] and any(start[other] == nearest[other] for other in range(3) if other != axis) == front:
            ends = (np.array(camera.project(end * camera.corner)) for end in (start, start + np.eye(3)[axis]))
            pen.line([tuple(_FINER * (end + 0.5)) for end in ends], 255, _FINER * max(rows // 600, 1))
    return np.asarray(mask.reduce(_FINER))


def draw_axes(
    pixels: NDArray[np.uint8], camera: Camera, axes: Sequence[Axis], flipped: Sequence[bool]
) -> NDArray[np.uint8]:
    """Ticks along the box's leftmost upright edge, and along its lowest edges in y and in x."""
    image = Image.fromarray(pixels)
    unit = max(min(image.size) / 44, 8)
    pen, font = ImageDraw.Draw(image), ImageFont.load_default(unit)
    for number, axis in enumerate(axes):
        start, end, outward = _outer_edge(camera, number)
        length = float(np.linalg.norm(end - start))
        if length < 0.1:  # seen end on
            continue
        ticks = axis.ticks(int(np.clip(length / (4 * unit), 2, 6)))
        widest = max((pen.textlength(text, font) for _, text in ticks), default=0)
        if length < 3 * unit:
            ticks = ticks[:1]
        for value, text in ticks:
            part = _part_of_edge(axis, value)
            point = start + (end - start) * (1 - part if flipped[number] else part)
            pen.line([tuple(point), tuple(point + 0.4 * unit * outward)], _TEXT)
            reach = 0.6 * unit + np.abs(outward) @ (pen.textlength(text, font) / 2, unit / 2)
            pen.text(tuple(point + reach * outward), text, _TEXT, font, anchor="mm")
        reach = 1.6 * unit + np.abs(outward) @ (widest, unit)
        _write_along(image, axis.label, font, (start + end) / 2 + reach * outward, end - start)
    return np.asarray(image)


def _outer_edge(camera: Camera, axis: int) -> tuple[Doubles, Doubles, Doubles]:
    """Its ends in the picture as (column, row), and the direction that leads away from the box."""
    corners = [np.array(corner) for corner in itertools.product((0, 1), repeat=3) if not corner[axis]]
    edges = [[np.array(camera.project(end * camera.corner)) for end in (at, at + np.eye(3)[axis])] for at in corners]
    along = edges[0][1] - edges[0][0]
    outward = np.array([-along[1], along[0]]) / max(float(np.linalg.norm(along)), 1e-9)
    if outward @ (-1e-3, 1) < 0:  # down, or else left
        outward = -outward
    start, end = max(edges, key=lambda edge: float(edge[0] @ outward))
    return start, end, outward


def _part_of_edge(axis: Axis, value: float) -> float:
    """How far `value` lies from the first cell to the last. Cells are drawn evenly, whatever their coordinates."""
    positions = axis.positions
    if positions is None:
        positions = np.arange(axis.length, dtype=np.float64)
    sign = 1 if positions[-1] >= positions[0] else -1
    return float(np.interp(sign * value, sign * positions, np.linspace(0, 1, axis.length)))


def _write_along(image: Image.Image, text: str, font: Any, middle: Doubles, direction: Doubles) -> None:
    """An upright text reads from below."""
    side = math.ceil(font.getlength(text) + 2 * font.size)
    mask = Image.new("L", (side, side))
    ImageDraw.Draw(mask).text((side / 2, side / 2), text, 255, font, anchor="mm")
    angle = 90 - (90 + math.degrees(math.atan2(direction[1], direction[0])) + 1e-3) % 180
    corner = (round(middle[0] - side / 2), round(middle[1] - side / 2))
    image.paste(_TEXT, corner, mask.rotate(angle, Image.Resampling.BICUBIC))


def draw_labels(
    pixels: NDArray[np.uint8], caption: str, title: str, colours: Doubles, span: tuple[float, float], remark: str
) -> NDArray[np.uint8]:
    image = Image.fromarray(pixels)
    unit = max(min(image.size) // 32, 8)
    pen, font = ImageDraw.Draw(image), ImageFont.load_default(unit)
    pen.text((unit, unit // 2), caption, _TEXT, font)
    pen.text((image.width - unit, unit // 2), title, _TEXT, font, anchor="ra")
    if remark:
        small = ImageFont.load_default(0.8 * unit)
        fitting = min(1, (image.width - 2 * unit) / pen.textlength(remark, small))
        pen.text((unit, 1.7 * unit), remark, _REMARK, ImageFont.load_default(max(0.8 * unit * fitting, 1)))
    length, top = image.width // 2, image.height - 3 * unit // 2
    bar = (colours[np.linspace(0, len(colours) - 1, length).astype(np.intp)] * 255).astype(np.uint8)
    left = (image.width - length) // 2
    image.paste(Image.fromarray(np.tile(bar, (2 * unit // 3, 1, 1))), (left, top))
    digits = next((n for n in range(3, 8) if abs(span[1] - span[0]) > 10 ** (2 - n) * max(map(abs, span))), 8)
    low, high = (f"{value:.0f}" if 10**digits <= abs(value) < 1e6 else f"{value:.{digits}g}" for value in span)
    pen.text((left - unit // 2, top + unit // 3), low, _TEXT, font, anchor="rm")
    pen.text((left + length + unit // 2, top + unit // 3), high, _TEXT, font, anchor="lm")
    return np.asarray(image)
