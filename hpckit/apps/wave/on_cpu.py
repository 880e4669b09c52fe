"""Time steps on a CPU."""

from __future__ import annotations

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from functools import cache
from typing import Any

import numpy as np

from hpckit.apps import cpu
from hpckit.apps.cells import load_wide as load
from hpckit.apps.lanes import WIDEST, store, update_float_mode
from hpckit.apps.wave import exchange, tiling
from hpckit.apps.wave.patch import LINE, Floats, Indices, Patch, Setting, mirror_image
from hpckit.apps.wave.stencil import REACH, column_at, next_pressure

_FLUSH_TO_ZERO = 0x8040
#: A block of this many cells gets a kernel of its own, with its strides as constants. That frees a dozen registers.
_SPECIALISED = 2**21
_ROW = _PLANE = 0


class CpuStepper:
    def __init__(self, patch: Patch, setting: Setting, courant: Floats, threads: int) -> None:
        layout = patch.layout
        self._patch, self._surface, self._threads = patch, setting.surface, threads
        self._levels, self._courant = (layout.zeros(1), layout.zeros(2)), layout.zeros()
        layout.inside(self._courant)[...] = courant
        self._sweep = _kernel(layout.row, layout.plane) if layout.size >= _SPECIALISED else _kernel(0, 0)
        # The last vector of a row runs on into the padding, and must leave it zero.
        self._damping = (*setting.damping[:2], np.pad(setting.damping[2], (0, LINE)), _undamped(setting.damping[2]))
        self._geometry = (layout.origin, layout.plane, layout.pitch, layout.row, layout.shape[2], int(setting.surface))
        self._sources, self._receivers = layout.index(setting.sources), layout.index(setting.receivers)
        self._rounds = exchange.rounds(patch, setting.surface)
        self._schedules: dict[int, list[tiling.Round]] = {}
        self._pool = ThreadPoolExecutor(max(threads - 1, 1), "stencil")

    def advance(self, first: int, forces: Floats) -> Floats:
        heard = np.zeros((len(forces), len(self._receivers)), np.float32)
        depth = self._patch.interval
        if depth == 1:
            depth = tiling.most_steps(self._patch.layout.shape, self._threads)
        passes = -(-len(forces) // depth)
        for number in range(passes):
            start, stop = (len(forces) * part // passes for part in (number, number + 1))
            levels = self._levels[(first + start) % 2], self._levels[(first + start + 1) % 2]
            points = self._sources, forces[start:stop], self._receivers, heard[start:stop]
            arguments = (*levels, self._courant, *self._damping, self._geometry, *points)
            for step, part in enumerate(self._schedule(stop - start), first + start):
                if part.after:
                    with self._exchanging(step):
                        self._run(part.during, arguments)
                    self._run(part.after, arguments)
                else:
                    self._run(part.during, arguments)
        return heard

    def read(self, step: int) -> Floats:
        return self._patch.layout.box(self._levels[step % 2], self._patch.own)

    def hold(self, step: int) -> None:
        return None

    def write(self, step: int, values: Floats) -> None:
        self.read(step)[...] = values
        if self._surface:
            above = slice(1 - REACH, 0), self._patch.own[1]
            self._patch.layout.box(self._levels[step % 2], above)[...] = mirror_image(values)

    def close(self) -> None:
        self._pool.shutdown()

    def _exchanging(self, step: int) -> AbstractContextManager[None]:
        layout, halo = self._patch.layout, self._patch.subdomain.halo
        if self._patch.interval == 1:
            return halo.exchanging(layout.padded(self._levels[step % 2]))
        transfers: list[dict[exchange.Face, tuple[list[Floats], list[Floats]]]] = []
        for strips_by_face in self._rounds:
            own = {}
            for face, strips in strips_by_face.items():
                sources = [layout.box(self._levels[(step - strip.age) % 2], strip.leaving) for strip in strips]
                targets = [layout.box(self._levels[(step - strip.age) % 2], strip.filled) for strip in strips]
                # The steps that overlap the exchange overwrite what the first round sends.
                own[face] = sources if transfers else [source.copy() for source in sources], targets
            transfers.append(own)
        return halo.swapping(*transfers)

    def _schedule(self, steps: int) -> list[tiling.Round]:
        if steps not in self._schedules:
            cores = [self._patch.core(depth) for depth in range(steps + 1)]
            if self._patch.interval == 1:
                self._schedules[steps] = tiling.schedule(cores, self._threads)
            else:
                outer = [self._patch.core(step + 1 - steps) for step in range(steps)]
                self._schedules[steps] = [tiling.deep_round(outer, cores[1:], self._threads)]
        return self._schedules[steps]

    def _run(self, phases: Sequence[tiling.Phase], arguments: tuple[Any, ...]) -> None:
        for own, *others in phases:
            helpers = [self._pool.submit(self._sweep, tiles, *arguments) for tiles in others]
            self._sweep(own, *arguments)
            for helper in helpers:
                helper.result()


def _undamped(factors: Floats) -> tuple[int, int]:
    """The first stretch of whole vectors in which every factor is 1."""
    ones = [bool((factors[x : x + WIDEST] == 1).all()) for x in range(0, len(factors) - WIDEST + 1, WIDEST)]
    first = [*ones, True].index(True)
    return WIDEST * first, WIDEST * [*ones, False].index(False, first)


@cache
def _kernel(row: int, plane: int) -> Any:
    return cpu.kernel(_sweep, _ROW=row, _PLANE=plane)


def _sweep(
    tiles: Indices,
    even: Floats,
    odd: Floats,
    courant: Floats,
    damp_z: Floats,
    damp_y: Floats,
    damp_x: Floats,
    undamped: tuple[int, int],
    geometry: tuple[int, int, int, int, int, int],
    sources: Indices,
    forces: Floats,
    receivers: Indices,
    heard: Floats,
) -> None:
    """Each tile's new values replace its last but one. `even` holds the level that step 0 reads."""
    # Ahead of the wavefront the field decays into denormal numbers, which are several times slower.
    mode = update_float_mode(np.uint32(0xFFFFFFFF), np.uint32(_FLUSH_TO_ZERO))
    origin, plane, pitch, row, width, surface = geometry
    if _PLANE:
        row, plane = _ROW, _PLANE
    for number in range(len(tiles)):
        step, front, back = tiles[number, 0], tiles[number, 3], tiles[number, 4]
        now, new = (odd, even) if step % 2 else (even, odd)
        for z in range(tiles[number, 1], tiles[number, 2]):
            start = origin + z * plane
            for y in range(front, back):
                across, line = damp_z[z] * damp_y[y], start + y * pitch
                # Outside the absorbing layer, a factor that is known to be 1 saves a tenth of the arithmetic.
                low, high = undamped if across == 1 else (0, 0)
                for x in range(0, low, WIDEST):
                    _update(now, new, courant, line + x, row, plane, across * load(damp_x, x))
                for x in range(low, high, WIDEST):
                    _update(now, new, courant, line + x, row, plane, np.float32(1))
                for x in range(high, width, WIDEST):
                    _update(now, new, courant, line + x, row, plane, across * load(damp_x, x))
            first, last = start + front * pitch, start + (back - 1) * pitch + width
            for point in range(_rank(sources, first), _rank(sources, last)):
                new[sources[point]] += forces[step, point]
            for point in range(_rank(receivers, first), _rank(receivers, last)):
                heard[step, point] = new[receivers[point]]
            if surface and 0 < z < REACH:
                for at in range(first, last):
                    new[at - 2 * z * plane] = -new[at]
    update_float_mode(np.uint32(0), mode)


def _update(now: Floats, new: Floats, courant: Floats, at: int, row: int, plane: int, damping: Any) -> None:
    store(new, at, next_pressure(now, at, row, column_at(now, at, plane), load(new, at), load(courant, at), damping))


def _rank(rising: Indices, value: int) -> int:
    """How many are below `value`."""
    low, high = 0, len(rising)
    while low < high:
        middle = (low + high) >> 1
        low, high = (middle + 1, high) if rising[middle] < value else (low, middle)
    return low
