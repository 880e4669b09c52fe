"""The stencil's work: the simulation's own stepper, on a field that fills the grid."""

from __future__ import annotations

from typing import Any

import numpy as np

import hpckit
from hpckit.apps.wave.patch import Floats, Patch, Setting
from hpckit.apps.wave.solver import make_stepper
from hpckit.domain.cutting import cut
from hpckit.domain.sockets import SocketHalo

CELLS = 256


def grid(cells: int = CELLS) -> hpckit.Grid:
    return hpckit.Grid((cells,) * 3, (4, 4, 0), corners=False, whole=(2,))


def alone(cells: int = CELLS) -> hpckit.Subdomain:
    (block,) = cut(grid(cells), [("here",)]).blocks
    return hpckit.Subdomain(grid(cells), block, SocketHalo(grid(cells), block))


def medium(subdomain: hpckit.Subdomain) -> tuple[Floats, Floats]:
    """(v dt / h) squared, and the first two time levels."""
    z, y, x = (axis.astype(np.float32) for axis in subdomain.coordinates)
    courant = 0.1 + 0.05 * np.sin(z / 17) * np.cos(y / 23) * np.cos(x / 29)
    return courant.astype(np.float32), (np.sin(z / 2.3) * np.sin(y / 3.1) * np.sin(x / 1.9)).astype(np.float32)


class Work(hpckit.Solver):
    def __init__(self, subdomain: hpckit.Subdomain, threads: int = 1, cuda: bool = False) -> None:
        self.patch, none = Patch(subdomain), np.zeros((0, 3), np.int64)
        courant, self.start = medium(subdomain)
        setting = Setting(tuple(np.ones(length, np.float32) for length in courant.shape), none, none)
        self.stepper = make_stepper(self.patch, setting, courant, cuda, threads)
        self.rewind()

    def rewind(self) -> None:
        self.step = 0
        for level in range(2):
            self.stepper.write(level, self.start)

    def advance(self, first: int, last: int) -> None:
        self.stepper.advance(first, np.zeros((last - first, 0), np.float32))
        self.step = last

    def state(self) -> hpckit.Fields:
        return {"pressure": np.asarray(self.stepper.read(self.step))}

    def restore(self, step: int, state: hpckit.Fields) -> None:
        raise hpckit.HpckitError("a timed run cannot go on from a checkpoint")

    def close(self) -> None:
        self.stepper.close()


def difference(ours: Any, theirs: Any) -> float:
    return float(np.abs(ours - theirs).max() / np.abs(theirs).max())
