"""How a movie is to look, checked before anything is drawn."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

import hpckit
from hpckit.apps.render.transfer import OPACITIES, colour_map

RANGES = ("auto", "fixed", "follow")
_LARGEST = 8192


@dataclass(frozen=True)
class Style:
    """The fields are `render_movie`'s arguments of the same names."""

    size: Any
    colors: Any
    opacity: Any
    density: float
    range: Any
    shading: bool
    azimuth: float
    elevation: float
    orbit: float
    zoom: float
    aspect: Any
    slices: Any
    cut: str | None
    labels: bool

    def __post_init__(self) -> None:
        def insist(name: str, holds: Callable[[Any], object], remedy: str) -> None:
            if not holds(value := getattr(self, name)):
                raise hpckit.InputError(f"{name} is {value!r}", remedy)

        even = f"Give an even number of pixels from 16 to {_LARGEST}, as H.264 needs, or [width, height]."
        insist("size", lambda size: _is_side(size) or (numbers(size, 2) and all(map(_is_side, size))), even)
        curve = f"Give one of {', '.join(OPACITIES)}, or [value, opacity] pairs with rising values."
        insist("opacity", lambda given: given in OPACITIES or _is_curve(given), curve)
        span = f"Give one of {', '.join(RANGES)}, or [low, high]."
        insist("range", lambda given: given in RANGES or (numbers(given, 2) and given[1] - given[0] > 1e-30), span)
        insist("density", lambda value: numbers([value], 1) and value > 0, "Give a positive number.")
        insist("zoom", lambda value: numbers([value], 1) and 0.01 <= value <= 100, "Give 0.01 to 100.")
        for name in ("azimuth", "orbit"):
            insist(name, lambda value: numbers([value], 1), "Give a number of degrees.")
        insist("elevation", lambda value: numbers([value], 1) and abs(value) <= 90, "Give -90 to 90 degrees.")
        for name in ("shading", "labels"):
            insist(name, lambda value: isinstance(value, bool), "Give true or false.")
        edges = "Give the lengths of the box's edges, as [z, y, x], within a factor of 10,000."
        insist(
            "aspect", lambda given: given is None or (numbers(given, 3) and 0 < max(given) <= 1e4 * min(given)), edges
        )
        insist("cut", lambda axis: axis in (None, "z", "y", "x"), "Give z, y or x.")
        planes = "Give an axis and a fraction from 0 to 1 for each, as in z=0.5."
        insist("slices", lambda _: all(0 <= fraction <= 1 for _, fraction in self.planes), planes)
        colour_map(self.colors, signed=True)

    @property
    def picture(self) -> tuple[int, int]:
        """Rows and columns."""
        return (self.size, self.size) if isinstance(self.size, int) else (self.size[1], self.size[0])

    @property
    def planes(self) -> list[tuple[int, float]]:
        """Each slice's axis, and how far along it it lies. A bare axis means its middle."""
        given = self.slices if isinstance(self.slices, list | tuple) else [self.slices] * (self.slices is not None)
        matches = (re.fullmatch(r"([zyx])(?:=(\d*\.?\d+))?", str(text).replace(" ", "")) for text in given)
        return [("zyx".index(match[1]), float(match[2] or 0.5)) if match else (0, -1.0) for match in matches]


def numbers(given: Any, count: int) -> bool:
    if not isinstance(given, list | tuple) or len(given) != count:
        return False
    return all(isinstance(n, int | float) and not isinstance(n, bool) and abs(n) < 1e38 for n in given)


def _is_side(pixels: Any) -> bool:
    return isinstance(pixels, int) and 16 <= pixels <= _LARGEST and pixels % 2 == 0


def _is_curve(given: Any) -> bool:
    if not isinstance(given, list | tuple) or not given or not all(numbers(pair, 2) for pair in given):
        return False
    values, opacities = np.transpose(given)
    return bool((np.diff(values) >= 0).all() and (opacities >= 0).all())
