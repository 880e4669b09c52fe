"""The order in which a CPU visits a block's cells: several time steps of one tile, while it is in the cache.

A cell's step needs its neighbours' last one, so each step of a tile lies REACH cells behind the step before, and
each step of a thread's share is REACH cells narrower. That also makes two time levels enough: no value is overwritten
while any cell still needs it. What the narrowing leaves out is done afterwards: wedges between threads, and rims along
the block's neighbours, one exchange at a time. No cell is computed twice, unless halos are deep (see `exchange`).
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise, product

import numpy as np

import hpckit
from hpckit.apps.wave.patch import Indices, Region, has_cells
from hpckit.apps.wave.stencil import REACH

#: Time steps to a tile.
DEPTH = 8
#: A tile's planes, and the cells of one of them: the nine planes that a step reads fit a level 2 cache.
_PLANES = 8
_PLANE_CELLS = 8192
#: Below this many cells, a thread costs more than it saves.
_THREAD_CELLS = 2**16

#: For each thread, rows of a step, the first and last plane, and the first and last row, to be taken in order.
Phase = tuple[Indices, ...]


@dataclass(frozen=True)
class Round:
    """The phases that go with one halo exchange: those that overlap it, and those that need it."""

    during: tuple[Phase, ...]
    after: tuple[Phase, ...]


def most_steps(shape: Sequence[int], threads: int) -> int:
    """As many as leave room for the wedges between the threads' shares."""
    threads = _useful(threads, int(np.prod(shape)), shape[0] // (2 * REACH))
    return DEPTH if threads == 1 else min(DEPTH, max(shape[0] // (2 * REACH * threads), 1))


def schedule(cores: Sequence[Region], threads: int) -> list[Round]:
    """A round for each step. `cores[n]` holds the cells that n steps can reach without an exchange."""
    whole, width = cores[0][:2], cores[0][2].stop
    inner = [core[:2] for core in cores[1:]]
    edges = hpckit.rim(whole, inner[0])
    rounds = [Round(_inside(inner, width, threads), _shared(0, edges, width, threads))]
    for step in range(1, len(inner)):
        between = hpckit.rim(inner[0], inner[step])
        rounds.append(Round(_shared(step, between, width, threads), _shared(step, edges, width, threads)))
    return rounds


def deep_round(outer: Sequence[Region], inner: Sequence[Region], threads: int) -> Round:
    """The steps that one exchange of deep halos serves. Step n computes `outer[n]`, and `inner[n]` needs no halo."""
    width, regions = outer[0][2].stop, [box[:2] for box in inner]
    after: list[Phase] = []
    for step, (whole, core) in enumerate(zip(outer, regions, strict=True)):
        after += _shared(step, hpckit.rim(whole[:2], core), width, threads)
    if all(len(phase) == 1 for phase in after):  # one thread can take them all in one call
        after = [(np.concatenate([tiles for (tiles,) in after]),)]
    return Round(_inside(regions, width, threads), tuple(after))


def _inside(regions: Sequence[Region], width: int, threads: int) -> tuple[Phase, ...]:
    if not has_cells(regions[0]):
        return ()
    planes, lag = regions[0][0], REACH * len(regions)
    count = planes.stop - planes.start
    threads = _useful(threads, _cells(regions[0]) * width, count // (2 * lag))
    if threads == 1:
        return _phases([[_tiles(enumerate(regions), width)]])

    def part(top: int, bottom: int, growth: int) -> list[tuple[int, ...]]:
        steps = ((n, _within(region, top - growth * n, bottom + growth * n)) for n, region in enumerate(regions))
        return list(_tiles(steps, width))

    cuts = [planes.start + count * number // threads for number in range(threads + 1)]
    # The shares narrow at the block's ends too. That leaves two half wedges for the thread that would have none.
    top, *wedges, bottom = (part(cut, cut, REACH) for cut in cuts)
    return _phases([[part(*share, -REACH) for share in pairwise(cuts)], [*wedges, top + bottom]])


def _shared(step: int, boxes: Sequence[Region], width: int, threads: int) -> tuple[Phase, ...]:
    """One step of some boxes, each cut among the threads along its longer side."""
    threads = _useful(threads, sum(map(_cells, boxes)) * width, threads)

    def share(box: Region, part: int) -> Iterator[tuple[int, ...]]:
        axis = int(box[1].stop - box[1].start > box[0].stop - box[0].start)
        start, length = box[axis].start, box[axis].stop - box[axis].start
        piece = slice(start + length * part // threads, start + length * (part + 1) // threads)
        return _tiles([(step, (box[0], piece) if axis else (piece, box[1]))], width)

    return _phases([[[tile for box in boxes for tile in share(box, part)] for part in range(threads)]])


def _tiles(steps: Iterable[tuple[int, Region]], width: int) -> Iterator[tuple[int, ...]]:
    """Each step's region is moved on by its lag and cut on one grid, so that its tiles lie that far behind."""
    boxes = [(step, REACH * step, region[0], region[1]) for step, region in steps if has_cells(region)]
    if not boxes:
        return
    z0, y0 = np.min([(lag + z.start, lag + y.start) for _, lag, z, y in boxes], axis=0).tolist()
    z1, y1 = np.max([(lag + z.stop, lag + y.stop) for _, lag, z, y in boxes], axis=0).tolist()
    rows = min(max(_PLANE_CELLS // width, 3 * REACH), 128)
    planes = max(_PLANES, 4 * _PLANE_CELLS // (width * max(y.stop - y.start for _, _, _, y in boxes)))
    for row, plane, (step, lag, z, y) in product(range(y0, y1, rows), range(z0, z1, planes), boxes):
        top, bottom = max(plane - lag, z.start), min(plane - lag + planes, z.stop)
        front, back = max(row - lag, y.start), min(row - lag + rows, y.stop)
        if top < bottom and front < back:
            yield step, top, bottom, front, back


def _phases(phases: Iterable[Sequence[Iterable[tuple[int, ...]]]]) -> tuple[Phase, ...]:
    """Without the threads and phases that have nothing to do."""
    arrays = ([np.array(list(tiles), np.int64) for tiles in phase] for phase in phases)
    return tuple(filter(None, (tuple(tiles for tiles in phase if len(tiles)) for phase in arrays)))


def _within(region: Region, top: int, bottom: int) -> Region:
    return slice(max(region[0].start, top), min(region[0].stop, bottom)), region[1]


def _cells(region: Region) -> int:
    return int((region[0].stop - region[0].start) * (region[1].stop - region[1].start))


def _useful(threads: int, cells: int, limit: int) -> int:
    return max(min(threads, cells // _THREAD_CELLS, limit), 1)
