"""One block as the kernels see it: flat arrays in a padded layout, which the CPU and the GPU share."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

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

    def index(self, cells: Indices) -> Indices:
        """Of cells that are given as rows of z, y and x."""
        return self.origin + cells @ np.array([self.plane, self.pitch, 1], np.int64)


@dataclass(frozen=True)
class Patch:
    layout: Layout
    #: (v dt / h) squared.
    courant: Floats
    #: The absorbing layer's factors for one step, along z, y and x.
    damping: tuple[Floats, ...]
    #: Cells, each once and in rising order.
    sources: Indices
    receivers: Indices
    #: Whether the block's first plane is a free surface.
    surface: bool = False


class Stepper(Protocol):
    """Holds two time levels: that of step n is in `n % 2`."""

    def advance(self, first: int, forces: Floats) -> Floats:
        """Take a step for each row of `forces`, which is added at the sources. Gives each step's receivers."""

    def read(self, step: int) -> Floats:
        """A time level, in the patch's layout. The next call of any method may change it."""

    def write(self, step: int, level: Floats) -> None: ...

    def close(self) -> None: ...
