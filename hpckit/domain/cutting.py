"""Cuts a grid into blocks and deals them to workers, so that the fewest bytes cross switches. Pure."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from hpckit.domain.grid import Block, Grid

#: A worker's switches from the top down, then its node.
Place = tuple[str, ...]
#: A cut may have blocks this much larger than the smallest possible, if it saves traffic.
_SLACK = 1.1


@dataclass(frozen=True)
class Cut:
    """Every block is `block` cells, but for the last along each axis: so each is one shard of a store."""

    counts: tuple[int, ...]
    block: tuple[int, ...]
    #: Each block's rank is its worker's position in the list of places. Workers that would only slow it have none.
    blocks: tuple[Block, ...]
    #: Cells that one exchange sends across each level: the top switches first, then nodes, and last all of them.
    traffic: tuple[int, ...]


@dataclass(frozen=True)
class _Mesh:
    """Each block's index, and for each pair of neighbours their numbers and the cells that they swap."""

    indices: NDArray[np.intp]
    lower: NDArray[np.intp]
    upper: NDArray[np.intp]
    cells: NDArray[np.intp]


def cut(grid: Grid, places: Sequence[Place]) -> Cut:
    choices = list(_choices(grid, len(places)))
    smallest = min(math.prod(_block(grid, counts)) for counts in choices)
    even = [counts for counts in choices if math.prod(_block(grid, counts)) <= _SLACK * smallest]
    most = max(map(math.prod, even))
    # Workers were asked for, so hardly any are left out to save traffic.
    dealt = {counts: _deal(grid, counts, places) for counts in even if math.prod(counts) * _SLACK >= most}
    # Among equals, cut the first axes, whose faces are contiguous in memory.
    counts = min(dealt, key=lambda counts: (dealt[counts][0], counts[::-1]))
    traffic, owners = dealt[counts]
    blocks = [_describe(grid, counts, index, owners.reshape(counts)) for index in np.ndindex(counts)]
    return Cut(counts, _block(grid, counts), tuple(sorted(blocks, key=lambda block: block.rank)), traffic)


def _block(grid: Grid, counts: Sequence[int]) -> tuple[int, ...]:
    return tuple(-(-length // count) for length, count in zip(grid.shape, counts, strict=True))


def _choices(grid: Grid, workers: int, axis: int = 0) -> Iterator[tuple[int, ...]]:
    """The numbers of blocks along each axis that leave none empty, and let each halo come from one neighbour."""
    if axis == len(grid.shape):
        yield ()
        return
    length = grid.shape[axis]
    for count in range(1, 2 if axis in grid.whole else min(workers, length) + 1):
        size = -(-length // count)
        last = length - size * (count - 1)
        if count == 1 or (last > 0 and (last if grid.periodic[axis] else size) >= grid.halo[axis]):
            yield from ((count, *rest) for rest in _choices(grid, workers // count, axis + 1))


def _mesh(grid: Grid, counts: tuple[int, ...]) -> _Mesh:
    indices = np.indices(counts).reshape(len(counts), -1).T
    block = np.array(_block(grid, counts))
    shapes = np.minimum(block, grid.shape - indices * block)
    numbers, pairs = np.arange(len(indices)), []
    for axis, count in enumerate(counts):
        linked = (indices[:, axis] + 1 < count) | (grid.periodic[axis] and count > 1)
        upper = np.roll(numbers.reshape(counts), -1, axis).ravel()
        pairs.append(np.stack([numbers, upper, 2 * grid.halo[axis] * shapes.prod(1) // shapes[:, axis]])[:, linked])
    return _Mesh(indices, *np.hstack(pairs))


def _deal(grid: Grid, counts: tuple[int, ...], places: Sequence[Place]) -> tuple[tuple[int, ...], NDArray[np.intp]]:
    """The traffic, and each block's worker."""
    mesh, depth = _mesh(grid, counts), max(map(len, places))
    paths = [(*[""] * (depth - len(place)), *place, rank) for rank, place in enumerate(places)]
    groups = np.array([_number([path[: level + 1] for path in paths]) for level in range(depth + 1)])
    owners = np.empty(len(mesh.indices), np.intp)
    _bisect(mesh, np.arange(len(owners)), np.lexsort(groups[::-1])[: len(owners)], groups, owners)
    return tuple(int(mesh.cells[of[owners[mesh.lower]] != of[owners[mesh.upper]]].sum()) for of in groups), owners


def _number(keys: Sequence[object]) -> list[int]:
    numbers: dict[object, int] = {}
    return [numbers.setdefault(key, len(numbers)) for key in keys]


def _bisect(
    mesh: _Mesh, blocks: NDArray[np.intp], workers: NDArray[np.intp], groups: NDArray[np.intp], owners: NDArray[np.intp]
) -> None:
    """Part the workers at the highest switch between them, and the blocks where the fewest cells cross."""
    if len(blocks) == 1:
        owners[blocks] = workers
        return
    borders = next(found for level in groups if (found := np.flatnonzero(np.diff(level[workers])) + 1).size)
    half = borders[np.abs(2 * borders - len(workers)).argmin()]

    def crossing(order: NDArray[np.intp]) -> int:
        side = np.zeros(len(owners), np.int8)
        side[order[:half]], side[order[half:]] = 1, -1
        return int(mesh.cells[side[mesh.lower] * side[mesh.upper] < 0].sum())

    keys = itertools.permutations(mesh.indices[blocks].T)
    order = min((blocks[np.lexsort(key[::-1])] for key in keys), key=crossing)
    _bisect(mesh, order[:half], workers[:half], groups, owners)
    _bisect(mesh, order[half:], workers[half:], groups, owners)


def _describe(grid: Grid, counts: tuple[int, ...], index: tuple[int, ...], owners: NDArray[np.intp]) -> Block:
    neighbours = {
        (axis, side): int(owners[(*index[:axis], (index[axis] + side) % count, *index[axis + 1 :])])
        for axis, count in enumerate(counts)
        for side in (-1, 1)
        if grid.halo[axis] and (grid.periodic[axis] or 0 <= index[axis] + side < count)
    }
    axes = zip(index, _block(grid, counts), grid.shape, strict=True)
    region = tuple(slice(i * size, min((i + 1) * size, length)) for i, size, length in axes)
    return Block(int(owners[index]), index, region, neighbours)
