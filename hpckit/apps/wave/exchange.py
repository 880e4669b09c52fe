"""What a patch swaps with its neighbours, and how often. Pure.

An exchange that serves n steps fills a halo n times as deep, of both time levels. The patch then computes the halo's
inner part itself, REACH cells less of it in each step. That doubles the bytes and saves waiting, so it pays where
faces are small.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import hpckit
from hpckit.apps.wave.patch import Patch, Region
from hpckit.apps.wave.stencil import REACH

Face = tuple[int, int]

LONGEST_INTERVAL = 8


@dataclass(frozen=True)
class Strip:
    """Planes and rows of one time level that leave through a face, and those beyond it that are filled."""

    #: 0 for the present level, and 1 for the one before.
    age: int
    leaving: Region
    filled: Region


#: The strips that travel at once.
Round = dict[Face, list[Strip]]


@dataclass(frozen=True)
class Speeds:
    """Rough figures, by which the interval is chosen."""

    cells_a_second: float
    bytes_a_second: float
    #: The seconds that a round takes however little it carries.
    latency: float


#: The GPU's are estimates, for an H100 with halos that pass through the host. The CPU's are of one core.
GPU = Speeds(1.2e11, 2e10, 1e-4)
CPU = Speeds(1e9, 2e9, 6e-5)


def rounds(patch: Patch, surface: bool) -> list[Round]:
    """A deep halo has corners, which the second round fetches from the halos that the first has filled."""
    faces, (planes, rows, _) = patch.subdomain.block.neighbours, patch.own
    depth, ages = REACH * patch.interval, range(min(patch.interval, 2))
    if surface and patch.interval > 1:
        planes = slice(1 - REACH, planes.stop)  # the field's image above the surface

    def strips(face: Face, across: slice) -> list[Strip]:
        axis, side = face
        leaving, filled = _ends(patch.own[axis], side, depth)
        if axis == 0:
            return [Strip(age, (leaving, across), (filled, across)) for age in ages]
        return [Strip(age, (across, leaving), (across, filled)) for age in ages]

    first = {face: strips(face, planes if face[0] else rows) for face in faces}
    halos = [_ends(patch.own[0], side, depth)[1] for side in (-1, 1) if (0, side) in faces]
    if patch.interval == 1 or not halos:
        return [first] if first else []
    corners = {face: [strip for halo in halos for strip in strips(face, halo)] for face in faces if face[0] == 1}
    return [first, corners] if corners else [first]


def longest_interval(blocks: Sequence[hpckit.Block]) -> int:
    """A halo must come from one neighbour."""
    thicknesses = [block.shape[axis] for block in blocks for axis, _ in block.neighbours]
    return max(min(min(thicknesses, default=0) // REACH, LONGEST_INTERVAL), 1)


def best_interval(blocks: Sequence[hpckit.Block], speeds: Speeds) -> int:
    """The same for every block, and the quickest for the slowest one."""

    def cost(interval: int) -> float:
        return max((_cost_a_step(block, interval, speeds) for block in blocks), default=0)

    return min(range(1, longest_interval(blocks) + 1), key=cost)


def _cost_a_step(block: hpckit.Block, interval: int, speeds: Speeds) -> float:
    """The seconds that the neighbours add."""
    area = sum(math.prod(block.shape) // block.shape[axis] for axis, _ in block.neighbours)
    sent = 4 * REACH * area
    if interval == 1:
        return speeds.latency + sent / speeds.bytes_a_second
    waits = len({axis for axis, _ in block.neighbours})
    computed_twice = REACH * area * (interval - 1) / 2
    return waits * speeds.latency / interval + 2 * sent / speeds.bytes_a_second + computed_twice / speeds.cells_a_second


def _ends(own: slice, side: int, depth: int) -> tuple[slice, slice]:
    """The last cells of a block towards one side, and those beyond them."""
    if side < 0:
        return slice(own.start, own.start + depth), slice(own.start - depth, own.start)
    return slice(own.stop - depth, own.stop), slice(own.stop, own.stop + depth)
