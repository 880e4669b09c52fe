"""The stencil's work: the simulation's own stepper, on a field that fills the grid. It needs NumPy and Numba alone."""

from __future__ import annotations

from typing import Any

import numpy as np

import hpckit
from hpckit.apps.wave.on_cpu import CpuStepper
from hpckit.apps.wave.patch import Floats, Layout, Patch, Stepper
from hpckit.domain.cutting import cut
from hpckit.domain.halo import Halo

CELLS = 256


def grid(cells: int = CELLS) -> hpckit.Grid:
    return hpckit.Grid((cells,) * 3, (4, 4, 0), corners=False, whole=(2,))


def alone(cells: int = CELLS) -> hpckit.Subdomain:
    (block,) = cut(grid(cells), [("here",)]).blocks
    return hpckit.Subdomain(grid(cells), block, Halo(grid(cells), block))


def medium(subdomain: hpckit.Subdomain) -> tuple[Floats, Floats]:
    """(v dt / h) squared, and the first two time levels."""
    z, y, x = (axis.astype(np.float32) for axis in subdomain.coordinates)
    courant = 0.1 + 0.05 * np.sin(z / 17) * np.cos(y / 23) * np.cos(x / 29)
    return courant.astype(np.float32), (np.sin(z / 2.3) * np.sin(y / 3.1) * np.sin(x / 1.9)).astype(np.float32)


class Work(hpckit.Solver):
    def __init__(self, subdomain: hpckit.Subdomain, threads: int = 1, cuda: bool = False) -> None:
        self.layout = layout = Layout(subdomain.block.shape)
        courant, self.start, none = layout.zeros(), layout.zeros(), np.zeros(0, np.int64)
        layout.inside(courant)[...], layout.inside(self.start)[...] = medium(subdomain)
        patch = Patch(layout, courant, tuple(np.ones(length, np.float32) for length in layout.shape), none, none)
        if cuda:
            from hpckit.apps.wave.on_gpu import GpuStepper
        self.stepper: Stepper = GpuStepper(patch, subdomain) if cuda else CpuStepper(patch, subdomain, threads)
        self.rewind()

    def rewind(self) -> None:
        self.step = 0
        for level in range(2):
            self.stepper.write(level, self.start)

    def advance(self, first: int, last: int) -> None:
        self.stepper.advance(first, np.zeros((last - first, 0), np.float32))
        self.step = last

    def state(self) -> hpckit.Fields:
        return {"pressure": self.layout.inside(self.stepper.read(self.step))}

    def restore(self, step: int, state: hpckit.Fields) -> None:
        raise hpckit.HpckitError("a timed run cannot go on from a checkpoint")

    def close(self) -> None:
        self.stepper.close()


def difference(ours: Any, theirs: Any) -> float:
    return float(np.abs(ours - theirs).max() / np.abs(theirs).max())
