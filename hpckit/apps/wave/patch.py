"""One block as the kernels see it: flat arrays in a padded layout, which the CPU and the GPU share."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

import hpckit
from hpckit.apps.wave.stencil import REACH

Floats = NDArray[np.float32]
Indices = NDArray[np.int64]
#: A box of cells.
Region = tuple[slice, ...]

#: Cells to a cache line. Each row starts on one, after one of zeros that is its halo and the last row's.
LINE = 16
_PAGE = 1024


def has_cells(box: Region) -> bool:
    return all(part.start < part.stop for part in box)


def lie_within(cells: Indices, box: Region) -> NDArray[np.bool_]:
    """For each row of z, y and x."""
    starts, stops = [part.start for part in box], [part.stop for part in box]
    return np.asarray(((cells >= starts) & (cells < stops)).all(axis=1))


@dataclass(frozen=True)
class Layout:
    """x is never cut, so its halo is always zero. A `flat` model has one row and no halo along y."""

    shape: tuple[int, ...]
    flat: bool = False

    @property
    def margin(self) -> int:
        return 0 if self.flat else REACH

    @property
    def pitch(self) -> int:
        """An odd number of lines, or the rows of a stencil would all compete for the same few places in the cache."""
        return LINE * ((-(-self.shape[2] // LINE) + 1) | 1)

    @property
    def row(self) -> int:
        return 0 if self.flat else self.pitch

    @property
    def plane(self) -> int:
        rows = self.shape[1] + 2 * self.margin
        return self.pitch * (rows + (rows % 16 == 0))

    @property
    def origin(self) -> int:
        return REACH * self.plane + self.margin * self.pitch + LINE

    @property
    def size(self) -> int:
        return (self.shape[0] + 2 * REACH) * self.plane

    def zeros(self, number: int = 0) -> Floats:
        """Arrays of different `number` start at different places in a page, for the cache's sake again."""
        memory = np.zeros(self.size + 2 * _PAGE, np.float32)
        start = -(memory.ctypes.data // memory.itemsize) % _PAGE + 21 * LINE * number
        return memory[start : start + self.size]

    def padded(self, array: NDArray[Any]) -> NDArray[Any]:
        """A flat array as (z, y, x), with its halos along z and y. Its rows are whole, so its planes mostly are too."""
        cube = array.reshape(self.shape[0] + 2 * REACH, -1, self.pitch)
        return cube[:, : self.shape[1] + 2 * self.margin]

    def inside(self, array: NDArray[Any]) -> NDArray[Any]:
        return self.padded(array)[REACH:-REACH, self.margin : self.margin + self.shape[1], LINE : LINE + self.shape[2]]

    def box(self, array: NDArray[Any], box: Region) -> NDArray[Any]:
        """Some planes and rows, which may lie in the halo."""
        planes, rows = box[:2]
        along_y = slice(rows.start + self.margin, rows.stop + self.margin)
        return self.padded(array)[planes.start + REACH : planes.stop + REACH, along_y, LINE : LINE + self.shape[2]]

    def index(self, cells: Indices) -> Indices:
        """Of cells that are given as rows of z, y and x."""
        return self.origin + cells @ np.array([self.plane, self.pitch, 1], np.int64)


@dataclass(frozen=True)
class Patch:
    """A block's own cells, and around them those of its neighbours that it computes too, to exchange less often."""

    subdomain: hpckit.Subdomain
    #: The time steps that one exchange serves.
    interval: int = 1

    @property
    def region(self) -> Region:
        """In the grid."""
        block, ghosts = self.subdomain.block, REACH * (self.interval - 1)
        return tuple(
            slice(
                part.start - ghosts * ((axis, -1) in block.neighbours),
                part.stop + ghosts * ((axis, 1) in block.neighbours),
            )
            for axis, part in enumerate(block.region)
        )

    @cached_property
    def layout(self) -> Layout:
        return Layout(tuple(part.stop - part.start for part in self.region), flat=not self.subdomain.grid.halo[1])

    @cached_property
    def own(self) -> Region:
        return self.core(0)

    def core(self, steps: int) -> Region:
        """The cells that so many steps reach from the block's own. Below 0, those from which they reach all its own."""
        parts = zip(self.subdomain.core(steps), self.subdomain.block.region, self.region, strict=True)
        return tuple(
            slice(core.start + own.start - whole.start, core.stop + own.start - whole.start)
            for core, own, whole in parts
        )


@dataclass(frozen=True)
class Setting:
    """What a patch's steps need besides the medium."""

    #: The absorbing layer's factors for one step, along z, y and x.
    damping: tuple[Floats, ...]
    #: Cells as rows of z, y and x in the patch, each once and in rising order. Receivers are of the block's own cells.
    sources: Indices
    receivers: Indices
    #: Whether the first plane is a free surface.
    surface: bool = False


class Stepper(Protocol):
    """Holds two time levels: that of step n is in `n % 2`. It is made with the patch's (v dt / h) squared."""

    def advance(self, first: int, forces: Floats) -> Floats:
        """Take a step for each row of `forces`, which is added at the sources. Gives each step's receivers."""

    def read(self, step: int) -> Any:
        """The block's own cells of a time level, as an array or like one. The next `advance` changes them."""

    def hold(self, step: int) -> Any:
        """The same, but they stay as they are until the next call. None if that takes a copy on the host."""

    def write(self, step: int, values: Floats) -> None: ...

    def close(self) -> None: ...


def mirror_image(values: Floats) -> Floats:
    """The planes above a free surface, from those that start at it. A block that has one is at least REACH thick."""
    return -values[REACH - 1 : 0 : -1]
