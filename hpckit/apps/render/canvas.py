"""What the CPU's and the GPU's ray marchers have in common."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from hpckit.apps.render.bricks import Floats, Region

#: The colour of the box's edges.
EDGE = np.array([0.41, 0.45, 0.53], np.float32)


@dataclass(frozen=True, eq=False)
class Ground:
    """All of a picture but the volume. Frames with one camera share it, so nobody may change it."""

    #: What lies behind the volume, as (row, column, 3).
    pixels: Floats
    #: After how many steps each ray meets something solid.
    limits: Floats
    #: How much of each pixel the edges in front of the volume cover, out of 255.
    edges: NDArray[np.uint8]


class Canvas(Protocol):
    """It is made with the rays, the paint, the table of colours and the ground."""

    def add(self, cells: Floats, own: Region, shape: Sequence[int]) -> None:
        """The brick `own` of a volume of `shape`, behind those that came before. `cells` include its margin."""

    def picture(self) -> NDArray[np.uint8]:
        """The volume over the ground, as (row, column, 3)."""


def paint_edges(pixels: Floats, cover: NDArray[np.uint8]) -> None:
    on = np.nonzero(cover)
    pixels[on] += (cover[on] / np.float32(255))[:, None] * (EDGE - pixels[on])
