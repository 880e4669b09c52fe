"""Lays out a map: its place in the picture, its axes, and the cell that each pixel shows."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

import hpckit
from hpckit.apps.arrays import dimension_names
from hpckit.apps.render.axis import Axis, Direction
from hpckit.apps.render.field import Field
from hpckit.apps.render.proportions import Scale, cell_lengths, not_to_scale, stretch
from hpckit.apps.render.selection import Selection
from hpckit.apps.render.style import Style, numbers

#: The picture, unless its size is given: this wide, and as high as the map needs, up to the second number.
WIDTH, _HIGHEST = 960, 800
_SMALLEST_LABELLED = 64
#: Height over width, for a map that has no true proportions.
_PLAIN_SHAPE = 0.6
#: A map that is thinner than this is stretched.
_THINNEST = 1 / 8
#: The margins, in heights of a letter. The left one also holds the ticks' texts.
_TOP, _BOTTOM, _LEFT, _RIGHT = 4.0, 5.4, 3.0, 9.5
#: A digit's width, in heights of a letter.
_DIGIT = 0.64


@dataclass(frozen=True)
class Ruler:
    """One edge of the map."""

    label: str
    #: Each tick's distance from the left or the top, as a part of the edge, and its text.
    ticks: tuple[tuple[float, str], ...]
    #: For each pixel along the edge, the index of its cell.
    cells: tuple[int, ...]


@dataclass(frozen=True)
class Sheet:
    """What all the frames of a map share. Lengths are in pixels."""

    width: int
    height: int
    #: The map's first pixel.
    left: int
    top: int
    rows: Ruler
    columns: Ruler
    #: The height of a letter. 0 if there are no labels.
    letter: float
    title: str
    #: Beside the colour bar.
    quantity: str
    scale: Scale


def lay_out(field: Field, selection: Selection, style: Style, aspect: Any, fit_height: bool) -> Sheet:
    """With `fit_height`, the picture's height is not the style's but what the map needs."""
    y, x = (field.axes[number] for number in selection.shown)
    height, width = style.picture
    if aspect is not None and not (numbers(aspect, 2) and 0 < max(aspect) <= 1e4 * min(aspect)):
        raise hpckit.InputError(f"aspect is {aspect!r}", "Give the lengths of the map's edges, as [height, width].")
    if style.labels and min(height, width) < _SMALLEST_LABELLED:
        remedy = f"Give at least {_SMALLEST_LABELLED} pixels, or turn `labels` off."
        raise hpckit.InputError(f"a size of {width} by {height} leaves no room for a map's labels", remedy)
    letter = 0.0
    if style.labels:
        letter = width / 64 if fit_height else min(max(width / 64, 11), width / 42, height / 26)
    longest = min(max((len(text) for _, text in y.ticks(8)), default=0), 22)
    left, top = letter * (_LEFT + _DIGIT * longest), letter * _TOP
    room_across = width - left - letter * _RIGHT
    room_down = (_HIGHEST if fit_height else height) - top - letter * _BOTTOM

    true_shape = _true_shape(y, x)
    if aspect:
        shape = aspect[0] / aspect[1]
    elif true_shape:
        shape = min(max(true_shape, _THINNEST), 1 / _THINNEST)
    else:
        shape = _PLAIN_SHAPE if fit_height else room_down / room_across
    across = max(round(min(room_across, room_down / shape)), 1)
    down = max(round(min(room_down, room_across * shape)), 1)
    if fit_height:
        room_down = max(down, 12 * letter, 16)
        height = 2 * math.ceil((top + room_down + letter * _BOTTOM) / 2)

    remark = not_to_scale(stretch([y, x], [shape, true_shape])) if true_shape else ""
    notes = [f"the map is {remark}"] if remark else []
    for axis in (y, x):
        if axis.values is not None and axis.positions is None:
            notes.append(f"the coordinate {axis.name} has gaps or does not run one way, so its index is shown")
    curved = _curved_latitude(field, selection) if y.positions is None else None
    if curved is not None:
        notes.append("the grid is curved, and is drawn by its indices and not by latitude and longitude")
    own = field.name.rpartition("/")[2]
    return Sheet(
        width,
        height,
        int(left + (room_across - across) / 2),
        int(top + (room_down - down) / 2),
        _ruler(y, down, _rises(y, curved), down / (3 * max(letter, 1))),
        _ruler(x, across, False, across / (max(letter, 1) * _tick_room(x))),
        letter,
        str(field.array.attrs.get("long_name") or own),
        field.title,
        Scale(remark, tuple(notes)),
    )


def _edges(axis: Axis) -> NDArray[np.float64]:
    """Of its cells, in their stored order. They lie halfway between the centres."""
    centres = axis.positions
    if centres is None:
        return np.arange(axis.length + 1, dtype=np.float64) - 0.5
    if axis.length == 1:
        return np.array([centres[0] - 0.5, centres[0] + 0.5])
    middles = (centres[1:] + centres[:-1]) / 2
    edges = np.concatenate([[2 * centres[0] - middles[0]], middles, [2 * centres[-1] - middles[-1]]])
    if axis.is_latitude and np.abs(centres).max() <= 90:
        return edges.clip(-90, 90)
    return edges


def _true_shape(y: Axis, x: Axis) -> float | None:
    """Height over width. A map in degrees is true at its middle latitude, and one of indices has square cells."""
    if y.positions is None and x.positions is None:
        return y.length / x.length
    height, width = (float(np.ptp(_edges(axis))) for axis in (y, x))
    in_degrees = all(not axis.units or "deg" in axis.units.lower() for axis in (y, x))
    if y.is_latitude and x.is_longitude and in_degrees and y.positions is not None and x.positions is not None:
        middle = (y.positions[0] + y.positions[-1]) / 2
        return height / (width * max(math.cos(math.radians(middle)), 0.1))
    if min(y.length, x.length) > 1 and cell_lengths([y, x]):
        return height * (y.metres or 1) / (width * (x.metres or 1))
    return None


def _curved_latitude(field: Field, selection: Selection) -> NDArray[np.float64] | None:
    """Of a latitude that depends on both of the map's axes: its values down the map's middle column."""
    y, x = (field.axes[number] for number in selection.shown)
    for array in field.auxiliary_coordinates().values():
        dims = dimension_names(array)
        is_latitude = array.attrs.get("standard_name") == "latitude" or "north" in str(array.attrs.get("units"))
        if is_latitude and {y.name, x.name} <= set(dims):
            where = {y.name: slice(None), x.name: x.length // 2}
            return hpckit.unpack(array, array[tuple(where.get(dim, 0) for dim in dims)], np.float64)
    return None


def _rises(y: Axis, latitudes: NDArray[np.float64] | None) -> bool:
    """Whether larger values lie higher in the picture. Depth runs down, and so do the rows of an image."""
    if latitudes is not None:
        steps = np.diff(latitudes)
        return bool((steps > 0).sum() > (steps < 0).sum())
    if y.direction is Direction.VERTICAL:
        return y.points_up
    return y.positions is not None and y.direction is not Direction.TIME


def _tick_room(axis: Axis) -> float:
    """In heights of a letter."""
    return 3 + _DIGIT * max((len(text) for _, text in axis.ticks(8)), default=0)


def _ruler(axis: Axis, pixels: int, backwards: bool, most_ticks: float) -> Ruler:
    edges = _edges(axis)
    first, last = sorted((edges[0], edges[-1]), reverse=backwards)
    centres = first + (np.arange(pixels) + 0.5) / pixels * (last - first)
    sign = np.sign(edges[-1] - edges[0])
    cells = (np.searchsorted(sign * edges, sign * centres) - 1).clip(0, axis.length - 1)
    ticks = axis.ticks(min(max(int(most_ticks), 2), 8))
    places = tuple((float((value - first) / (last - first)), text) for value, text in ticks)
    return Ruler(axis.label, places, tuple(cells.tolist()))
