"""How an array gets from its source's layout to its own within a budget of memory: in one pass, or in two.

A shard is written as a stream, so only a *tile* of the source is in memory. Where no tile that fits avoids decoding
the source over and over, a first pass cuts it into pieces that the second can gather.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from hpckit.model.units import MIB
from hpckit.store.layout import ArraySpec, Region, Shape, extent, gather_blocks, grid_of, item_bytes, rows
from hpckit.store.sources.base import Variable

#: A tile is at least this large where it can be: enough to be worth a read, and small enough for the CPU's cache.
_TILE_BYTES = 4 * MIB
#: The pieces between two passes are at least this large where memory allows.
_PIECE_BYTES = MIB // 2
#: Writing and reading the pieces costs as much as this many readings of the source.
_SECOND_PASS = 1.5
#: Rather than read the source more often than this, fewer threads are used, with more memory each.
_MOST_READINGS = 8

#: The allocator keeps some of what was freed.
_SLACK = 1.25


@dataclass(frozen=True)
class Pass:
    spec: ArraySpec
    #: What is read at once: whole chunks of one shard, or whole shards.
    tile: Shape
    #: What a thread needs, in bytes.
    memory: int
    #: How many times over it reads its input.
    readings: float = 1.0
    #: The corner of a chunk, before which the array is written already. Empty if it is all to be written.
    start: Shape = ()

    @property
    def region(self) -> Region:
        """What it writes."""
        return tuple(map(slice, self.start or (0,) * len(self.spec.shape), self.spec.shape))

    @property
    def nbytes(self) -> int:
        return math.prod(extent(self.region)) * item_bytes(self.spec.dtype)

    @property
    def files(self) -> int:
        """As many files and folders as an array of the size of its region has."""
        shards = self.spec.shards
        shape = tuple(part.stop - part.start // n * n for part, n in zip(self.region, shards, strict=True))
        return replace(self.spec, shape=shape).files

    def beginning_at(self, corner: Shape) -> Pass:
        """Without the chunks that lie before `corner`."""
        return replace(self, start=tuple(first // n * n for first, n in zip(corner, self.spec.chunks, strict=True)))

    @property
    def block(self) -> Shape:
        """What one thread writes in one go."""
        return tuple(map(max, self.tile, self.spec.shards))


@dataclass(frozen=True)
class Route:
    variable: Variable
    last: Pass
    #: Writes the pieces, where there are two passes.
    first: Pass | None = None

    @property
    def memory(self) -> int:
        return max(self.last.memory, self.first.memory if self.first else 0)

    def beginning_at(self, corner: Shape) -> Route:
        last = self.last.beginning_at(corner)
        return Route(self.variable, last, self.first and self.first.beginning_at(last.start))

    @property
    def is_cramped(self) -> bool:
        """Whether its pieces are so small that opening their files would take most of the time."""
        return self.first is not None and _bytes(self.first.spec, self.first.spec.chunks) < _PIECE_BYTES // 8


def find_route(variable: Variable, spec: ArraySpec, room: int) -> Route | None:
    """None if `room` bytes are too few."""
    if (direct := one_pass(variable, spec, room)) is None:
        return None
    if direct.readings > 1 + _SECOND_PASS and (route := _two_passes(variable, spec, room)):
        assert route.first
        if route.first.readings + route.last.readings - 1 + _SECOND_PASS < direct.readings:
            return route
    return Route(variable, direct) if direct.readings <= _MOST_READINGS else None


def one_pass(variable: Variable, spec: ArraySpec, room: int, spanning: bool = True) -> Pass | None:
    """The smallest tile among those that read least. Only with `spanning` may it cover several shards."""
    if not spec.shape or not all(spec.shape):
        return Pass(spec, spec.shards, MIB)
    tiles = [*_slabs(spec, _grain(variable)), *(_groups(spec, _grain(variable)) if spanning else ())]
    fitting = [option for tile in tiles if (option := _pass(variable, spec, tile)).memory <= room]
    least = min((option.readings for option in fitting), default=0)
    best = sorted((option for option in fitting if option.readings <= least * 1.05), key=lambda option: option.memory)
    in_shard = [option for option in best if option.block == spec.shards] or best[:1]
    large = (option for option in in_shard if _bytes(spec, option.tile) >= _TILE_BYTES)
    return next(large, in_shard[-1] if in_shard else None)


def _pass(variable: Variable, spec: ArraySpec, tile: Shape) -> Pass:
    size = max(item_bytes(variable.dtype), item_bytes(spec.dtype))
    held = math.prod(map(min, tile, spec.shape)) * size * variable.copies
    # A block of the source is held as it is stored, decoded, and unshuffled.
    source = 3 * math.prod(variable.grain) * size if variable.grain else min(8 * MIB, spec.nbytes)
    source += 6 * variable.seek  # a remote answer is held as it arrives, and joined
    return Pass(spec, tile, round(held * _SLACK) + source + _writing(spec), _readings(variable, spec, tile))


def _writing(spec: ArraySpec) -> int:
    return 3 * math.prod(spec.chunks) * item_bytes(spec.dtype) + 32 * math.prod(grid_of(spec.shards, spec.chunks))


def _bytes(spec: ArraySpec, block: Sequence[int]) -> int:
    return math.prod(map(min, block, spec.shape)) * item_bytes(spec.dtype)


def _grain(variable: Variable) -> Shape:
    """For a source without blocks, the shortest run of bytes that is worth a read."""
    order = range(len(variable.shape)) if variable.fortran else None
    grain = variable.grain or rows(variable.shape, variable.seek // item_bytes(variable.dtype), order=order)
    return tuple(map(min, grain, variable.shape))


def _readings(variable: Variable, spec: ArraySpec, tile: Shape) -> float:
    axes = zip(spec.shape, _grain(variable), tile, spec.shards, strict=True)
    if variable.grain is None:
        return math.prod(max(grain / step, 1) for _, grain, step, _ in axes)
    return math.prod(_along(*axis) for axis in axes)


def _along(length: int, grain: int, tile: int, shard: int) -> float:
    """Elements decoded for each one that is wanted, along one axis. Its first tiles stand for all."""
    start = decoded = 0
    for _ in range(64):
        stop = min(start + tile, length, (start // shard + 1) * shard if tile < shard else length)
        decoded += min(-(-stop // grain) * grain, length) - start // grain * grain
        if (start := stop) == length:
            break
    return decoded / start


def _counts(step: int, grain: int, most: int) -> list[int]:
    """Numbers of steps that are worth a try, up to `most`."""
    bases = (1, -(-grain // step), math.lcm(step, grain) // step)
    return sorted({min(base << power, most) for base in bases for power in range(most.bit_length() + 1)})


def _slabs(spec: ArraySpec, grain: Shape) -> Iterator[Shape]:
    """Tiles that keep a shard's chunks in order, so that its bytes do not depend on how much memory there was."""
    for axis, count in enumerate(grid_of(spec.shards, spec.chunks)):
        for steps in _counts(spec.chunks[axis], grain[axis], count):
            yield (*spec.chunks[:axis], steps * spec.chunks[axis], *spec.shards[axis + 1 :])


def _groups(spec: ArraySpec, grain: Shape) -> Iterator[Shape]:
    """Tiles of several shards, for a source whose blocks are longer than a shard."""
    for power in range(max(spec.grid).bit_length() + 1):
        needed = zip(grid_of(grain, spec.shards), spec.grid, spec.shards, strict=True)
        yield tuple(min(count, 1 << power, most) * shard for count, most, shard in needed)


def _two_passes(variable: Variable, spec: ArraySpec, room: int) -> Route | None:
    """Each tile of the first pass has a piece for each tile of the second, so both are as large as the pieces need."""
    wanted = max(math.isqrt(spec.nbytes * _PIECE_BYTES), _TILE_BYTES)
    slabs = sorted(set(_slabs(spec, spec.chunks)), key=math.prod)
    routes = []
    for tile in reversed([tile for tile in slabs if _bytes(spec, tile) + _writing(spec) <= room]):
        if first := _first_pass(variable, spec, tile, room, wanted):
            pieces = Variable(spec.name, spec.shape, spec.dtype, grain=first.spec.chunks, read=variable.read)
            if (last := _pass(pieces, spec, tile)).memory <= room:
                routes.append(Route(variable, last, first))
    large = [route for route in routes if _bytes(spec, route.last.tile) >= wanted] or routes[:1]
    return min(reversed(large), key=lambda r: round(r.last.readings + (r.first or r.last).readings, 1), default=None)


def _first_pass(variable: Variable, spec: ArraySpec, tile: Shape, room: int, wanted: int) -> Pass | None:
    def build(block: Shape) -> Pass:
        """Where the block is longer than the second pass's tile, it is cut where those end."""
        pieces = tuple(min(n, step, length) for n, step, length in zip(block, tile, spec.shape, strict=True))
        block = tuple(count * n for count, n in zip(grid_of(block, pieces), pieces, strict=True))
        shards = gather_blocks(spec.shape, block, math.prod(spec.shards))
        return _pass(variable, ArraySpec("pieces", spec.shape, spec.dtype, chunks=pieces, shards=shards), block)

    if _bytes(spec, block := _grain(variable)) > room or (best := build(block)).memory > room:
        return None
    # Growing along the axes in which the second pass's tile is longer makes the pieces larger. Growing along the
    # others lets a block end where the source's do.
    for axis in reversed(range(len(block))):
        while block[axis] < spec.shape[axis] and (block[axis] < tile[axis] or best.readings > 1.05):
            grown = (*block[:axis], min(2 * block[axis], spec.shape[axis]), *block[axis + 1 :])
            if _bytes(spec, grown) > min(2 * wanted, room) or (option := build(grown)).memory > room:
                break
            if block[axis] >= tile[axis] and option.readings >= best.readings:
                break
            block, best = grown, option
    return best
