"""One worker's part of the simulation: a slab of planes, its snapshots and its checkpoint."""

from __future__ import annotations

import math
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import numpy as np

import hpckit
from hpckit.apps.wave.kernel import REACH, advance_planes
from hpckit.apps.wave.velocity import Floats, Model

#: What the absorbing layer leaves of a wave that crosses it and comes back, in theory.
_REFLECTION = 1e-2
#: Below this many cells, threads cost more than they save.
_THREADED = 2**18


@dataclass(frozen=True)
class Setup:
    """What every slab must agree on. Lengths are metres and times are seconds."""

    model: Model
    grid: int
    #: Planes to a slab; the last may have fewer.
    thickness: int
    spacing: float
    dt: float
    frequency: float
    source: tuple[int, int, int]
    #: The absorbing layer's width, in cells.
    layer: int
    #: Time steps between snapshots.
    every: int

    def wavelet(self, step: int) -> float:
        """A Ricker wavelet, delayed until it starts from nothing."""
        phase = (math.pi * (self.frequency * step * self.dt - 1.2)) ** 2
        return (1 - 2 * phase) * math.exp(-phase)

    def damping(self) -> Floats:
        """Each cell's factor for one step along one axis. It sets in gently, since its own edge would reflect."""
        cells = np.arange(self.grid)
        depth = np.maximum(self.layer - np.minimum(cells, cells[::-1]), 0) / self.layer
        typical = math.sqrt(self.model.slowest * self.model.fastest) * self.dt / self.spacing
        peak = 1.5 * math.log(1 / _REFLECTION) * typical / self.layer
        return np.asarray(np.exp(-peak * depth**2), np.float32)


class Slab:
    def __init__(self, setup: Setup, writer: hpckit.StoreWriter, halo: hpckit.Halo) -> None:
        self.setup, self.writer, self.halo = setup, writer, halo
        self.planes = range(halo.rank * setup.thickness, min((halo.rank + 1) * setup.thickness, setup.grid))
        self.velocity = setup.model.resample(setup.grid, self.planes)
        self.courant = np.square(self.velocity * np.float32(setup.dt / setup.spacing))
        self.damp = setup.damping()
        padded = tuple(length + 2 * REACH for length in self.courant.shape)
        self.old, self.now = np.zeros(padded, np.float32), np.zeros(padded, np.float32)
        #: The snapshots of the shard that is being filled.
        self.pending = np.zeros((writer.array("pressure").shards[0], *self.courant.shape), np.float32)
        self.threads = hpckit.Context.current().cpus if self.courant.size >= _THREADED else 1
        self.pool = ThreadPoolExecutor(self.threads)

    def write_velocity(self) -> hpckit.FileRecord:
        return self.writer.write_shard("velocity", (self.halo.rank, 0, 0), self.velocity)

    def run(self, snapshot: int, first: int, last: int) -> hpckit.FileRecord | None:
        """Take the time steps up to a snapshot. Gives the shard that this completes, if it does."""
        for step in range(first, last):
            self._step(step)
        shard, slot = divmod(snapshot, len(self.pending))
        self.pending[slot] = self.now[REACH:-REACH, REACH:-REACH, REACH:-REACH]
        if slot + 1 < len(self.pending) and snapshot + 1 < self.writer.array("pressure").shape[0]:
            return None
        return self.writer.write_shard("pressure", (shard, self.halo.rank, 0, 0), self.pending[: slot + 1])

    def save(self, folder: Path) -> None:
        np.savez(folder / f"{self.halo.rank}.npz", old=self.old, now=self.now, pending=self.pending)

    def restore(self, folder: Path) -> None:
        with np.load(folder / f"{self.halo.rank}.npz") as saved:
            self.old, self.now, self.pending = saved["old"], saved["now"], saved["pending"]

    def _step(self, step: int) -> None:
        count = len(self.planes)
        lower = min(REACH, count)
        upper = max(count - REACH, lower)
        with self.halo.exchanging(self.now, REACH):
            self._advance(lower, upper)
        self._advance(0, lower)
        self._advance(upper, count)
        z, y, x = self.setup.source
        if z in self.planes:
            plane = z - self.planes.start
            self.old[plane + REACH, y + REACH, x + REACH] += self.courant[plane, y, x] * self.setup.wavelet(step)
        self.old, self.now = self.now, self.old

    def _advance(self, first: int, last: int) -> None:
        arrays = (self.old, self.now, self.courant, self.damp[self.planes.start :], self.damp)
        parts = min(self.threads, (last - first) // REACH)
        if parts > 1:
            bounds = pairwise(first + (last - first) * part // parts for part in range(parts + 1))
            list(self.pool.map(lambda span: advance_planes(*arrays, *span), bounds))
        elif last > first:
            advance_planes(*arrays, first, last)
