"""Sources and receivers: where a user puts them, and the cells that stand for a point between cells."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

import hpckit
from hpckit.apps.wave.patch import Floats, Indices, Region, lie_within

Doubles = NDArray[np.float64]

#: A Ricker wavelet peaks this many periods after its start, so that it starts from nothing.
DELAY = 1.2
_LONGEST = 100_000
_AROUND = np.arange(-1, 3)


@dataclass(frozen=True)
class Source:
    """In a uniform medium it makes the pressure amplitude x wavelet(t - delay - r / v) / (4 pi r)."""

    at: tuple[float, ...]
    amplitude: float = 1.0
    delay: float = 0.0

    def wavelet(self, frequency: float, times: Doubles) -> Doubles:
        phase = (np.pi * (frequency * (times - self.delay) - DELAY)) ** 2
        return np.asarray(self.amplitude * (1 - 2 * phase) * np.exp(-phase))


@dataclass(frozen=True)
class Footprint:
    """Point p is the sum over k of `weights[p, k]` times the cell `cells[members[p, k]]`."""

    #: Rows of z, y and x, in rising order.
    cells: Indices
    members: Indices
    weights: Doubles

    def within(self, region: Region) -> NDArray[np.bool_]:
        return lie_within(self.cells, region)

    def read(self, values: Floats) -> Doubles:
        """From (step, cell) to (step, point)."""
        points = np.zeros((len(values), len(self.members)))
        for members, weights in zip(self.members.T, self.weights.T, strict=True):
            points += values[:, members] * weights
        return points

    def spread(self, values: Doubles) -> Doubles:
        """From (step, point) to (step, cell)."""
        cells = np.zeros((len(values), len(self.cells)))
        for point, (members, weights) in enumerate(zip(self.members, self.weights, strict=True)):
            np.add.at(cells.T, members, np.outer(weights, values[:, point]))
        return cells


def footprint(points: Doubles, grid: hpckit.Grid, surface: bool) -> Footprint:
    """Cubic interpolation along each axis: linear would cost 8 % of the amplitude at 8 cells to a wavelength."""
    position = np.round((points - grid.origin) / grid.spacing, 9)
    below = np.floor(position).astype(np.int64)
    t = (position - below)[..., None]
    along = np.concatenate(
        [-t * (t - 1) * (t - 2) / 6, (t * t - 1) * (t - 2) / 2, -t * (t + 1) * (t - 2) / 2, t * (t * t - 1) / 6],
        axis=-1,
    )
    index = below[..., None] + _AROUND
    if surface:  # above it lies the field's negative image
        along[:, 0] *= np.sign(index[:, 0])
        index[:, 0] = np.abs(index[:, 0])
    along *= (index >= 0) & (index < np.array(grid.shape)[:, None])
    z, y, x = np.indices([len(_AROUND)] * 3).reshape(3, -1)
    weights = along[:, 0, z] * along[:, 1, y] * along[:, 2, x]
    flat = np.ravel_multi_index((index[:, 0, z], index[:, 1, y], index[:, 2, x]), grid.shape, mode="clip")
    used = np.unique(flat[weights != 0])
    kept = (weights != 0).any(axis=0)
    members = np.where(weights != 0, np.searchsorted(used, flat), 0)
    return Footprint(np.stack(np.unravel_index(used, grid.shape), axis=1), members[:, kept], weights[:, kept])


def read_sources(given: Any, size: Sequence[float]) -> list[Source]:
    """Each is a position, or {at, amplitude, delay}. `size` is the model's, in metres."""
    sources = []
    for place, item in _items("sources", given):
        if not isinstance(item, Mapping):
            item = {"at": item}
        numbers = {key: value for key, value in item.items() if key != "at"}
        if (
            "at" not in item
            or not numbers.keys() <= {"amplitude", "delay"}
            or not all(map(is_number, numbers.values()))
        ):
            raise hpckit.InputError(f"this is {item!r}", "Give a position, or {at, amplitude, delay}.", place)
        if numbers.get("delay", 0) < 0:
            raise hpckit.InputError(f"the delay is {numbers['delay']}", "Give 0 or more seconds.", place)
        sources.append(Source(_position(item["at"], size, place), **numbers))
    return sources


def read_receivers(given: Any, size: Sequence[float]) -> Doubles:
    """Each is a position, or a line {from, to, count}."""
    points: list[Any] = []
    for place, item in _items("receivers", given):
        if not isinstance(item, Mapping):
            points.append(_position(item, size, place))
        elif (
            item.keys() == {"from", "to", "count"} and isinstance(item["count"], int) and 0 < item["count"] <= _LONGEST
        ):
            first, last = (_position(item[end], size, place) for end in ("from", "to"))
            points += [*np.linspace(first, last, item["count"])]
        else:
            raise hpckit.InputError(
                f"this is {item!r}", f"Give a position, or a line as {{from, to, count}} of up to {_LONGEST:,}.", place
            )
    return np.array(points, np.float64).reshape(-1, 3)


def is_number(value: Any) -> bool:
    return isinstance(value, int | float | np.number) and not isinstance(value, bool) and math.isfinite(value)


def _items(name: str, given: Any) -> list[tuple[str, Any]]:
    """One item may stand for a list of it."""
    given = given.tolist() if isinstance(given, np.ndarray) else given
    if given is None:
        return []
    if not isinstance(given, list | tuple) or (given and is_number(given[0])):
        return [(name, given)]
    return [(f"{name}[{number}]", item) for number, item in enumerate(given)]


def _position(given: Any, size: Sequence[float], place: str) -> tuple[float, ...]:
    axes = "zyx" if size[1] else "zx"
    if not isinstance(given, list | tuple | np.ndarray) or len(given) != len(axes) or not all(map(is_number, given)):
        raise hpckit.InputError(f"the position is {given!r}", f"Give [{', '.join(axes)}] in metres.", place)
    point = dict.fromkeys("zyx", 0.0) | dict(zip(axes, map(float, given), strict=True))
    for (axis, value), length in zip(point.items(), size, strict=True):
        if not 0 <= value <= length * (1 + 1e-9):
            raise hpckit.InputError(f"{axis} = {value:g} m is outside the model", f"Give 0 to {length:g} m.", place)
    return tuple(point.values())
