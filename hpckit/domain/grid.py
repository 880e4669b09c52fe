"""A grid, and one worker's block of it."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hpckit.model.errors import InputError

#: An axis, and -1 for its lower end or 1 for its upper end.
Face = tuple[int, int]
Region = tuple[slice, ...]

_MOST_CELLS = 2**50


@dataclass(frozen=True, init=False)
class Grid:
    """Cells in up to three dimensions. `halo`, `periodic`, `spacing` and `origin` take one value, or one an axis.

    Args:
        shape: the cells along each axis.
        halo: how many cells away a kernel reads.
        periodic: whether an axis's ends meet.
        corners: false if a kernel reads only along the axes, which lets all faces travel at once.
        whole: the axes that are never cut.
        spacing: the length of a cell.
        origin: where the first cell lies.
        units: of those lengths, for the output.

    Example:
        grid = hpckit.Grid((128, 256), halo=1, periodic=(False, True), spacing=0.5, units="m")
    """

    shape: tuple[int, ...]
    halo: tuple[int, ...]
    periodic: tuple[bool, ...]
    corners: bool
    whole: tuple[int, ...]
    spacing: tuple[float, ...]
    origin: tuple[float, ...]
    units: str

    def __init__(
        self,
        shape: Sequence[int],
        halo: int | Sequence[int] = 1,
        *,
        periodic: bool | Sequence[bool] = False,
        corners: bool = True,
        whole: Sequence[int] = (),
        spacing: float | Sequence[float] = 1.0,
        origin: float | Sequence[float] = 0.0,
        units: str = "",
    ) -> None:
        if np.ndim(shape) != 1 or not 1 <= len(shape) <= 3 or not _counts(shape, 1):
            raise InputError(f"the grid's shape is {shape!r}", "Give one to three positive whole numbers.")
        if math.prod(map(int, shape)) > _MOST_CELLS:
            raise InputError(f"no machine holds a grid of {tuple(shape)} cells", "Check its spacing and its units.")
        values: dict[str, Any] = {"shape": shape, "halo": halo, "periodic": periodic}
        for name, given in (values | {"spacing": spacing, "origin": origin}).items():
            if np.shape(given) not in ((), (len(shape),)):
                raise InputError(f"the grid's {name} is {given!r}", f"Give one value, or {len(shape)}.")
            values[name] = tuple(np.broadcast_to(given, len(shape)).tolist())
        for name, value in (values | {"corners": corners, "whole": tuple(whole), "units": units}).items():
            object.__setattr__(self, name, value)
        if not _counts(self.halo, 0):
            raise InputError(f"the grid's halo is {halo!r}", "Give a whole number of cells, 0 or more.")
        if any(wraps and n < width for n, width, wraps in zip(self.shape, self.halo, self.periodic, strict=True)):
            raise InputError(f"a periodic axis of {self.shape} is shorter than its halo", "Use a larger grid.")

    @property
    def dims(self) -> tuple[str, ...]:
        return ("z", "y", "x")[-len(self.shape) :]

    def coordinates(self, axis: int) -> NDArray[np.float64]:
        """Where the cells lie.

        Args:
            axis: its number.

        Example:
            x = grid.coordinates(-1)
        """
        return self.origin[axis] + self.spacing[axis] * np.arange(self.shape[axis], dtype=np.float64)


@dataclass(frozen=True)
class Block:
    """One worker's part of a grid.

    Args:
        rank: the worker's.
        index: counts blocks along each axis.
        region: the block's cells in the grid.
        neighbours: the rank beyond each face that has one, by `(axis, -1 or 1)`. On a periodic axis that is not cut,
            it is the block's own.

    Example:
        own = whole_array[subdomain.block.region]
    """

    rank: int
    index: tuple[int, ...]
    region: Region
    neighbours: Mapping[Face, int]

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(part.stop - part.start for part in self.region)


def rim(outer: Region, inner: Region) -> list[Region]:
    """Boxes that together hold each cell of `outer` that is not in `inner`, once.

    Args:
        outer: a box, as a tuple of slices.
        inner: a box within it, which may be empty.

    Example:
        for box in hpckit.rim(subdomain.core(0), subdomain.core()):
            update(box)
    """
    if not is_filled(inner):
        return [outer] * is_filled(outer)
    boxes = [
        (*inner[:axis], part, *outer[axis + 1 :])
        for axis, (whole, kept) in enumerate(zip(outer, inner, strict=True))
        for part in (slice(whole.start, kept.start), slice(kept.stop, whole.stop))
    ]
    return [box for box in boxes if is_filled(box)]


def view(array: NDArray[Any], box: Iterable[slice]) -> NDArray[Any]:
    """`box` cuts the last axes."""
    index: Any = (..., *box)
    return np.asarray(array[index])


def is_filled(box: Region) -> bool:
    return all(part.start < part.stop for part in box)


def _counts(values: Sequence[Any], least: int) -> bool:
    return all(isinstance(value, int | np.integer) and value >= least for value in values)
