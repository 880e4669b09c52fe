"""One worker's part of the simulation."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

import hpckit
from hpckit.apps.device import cpu_threads
from hpckit.apps.wave import exchange
from hpckit.apps.wave.on_cpu import CpuStepper
from hpckit.apps.wave.patch import Floats, Patch, Setting, Stepper
from hpckit.apps.wave.points import Doubles, Footprint
from hpckit.apps.wave.scheme import Scheme


@dataclass(frozen=True)
class Shot:
    scheme: Scheme
    sources: Footprint
    #: Each source's strength at each step, as (step, source).
    wavelets: Doubles
    receivers: Footprint
    cuda: bool = False
    #: Steps between two exchanges of halos, at most. None takes the number that should be quickest.
    exchange_every: int | None = None

    def interval(self, blocks: Sequence[hpckit.Block]) -> int:
        if self.exchange_every:
            return min(self.exchange_every, exchange.longest_interval(blocks))
        return exchange.best_interval(blocks, exchange.GPU if self.cuda else exchange.CPU)

    def seismograms(self, blocks: Sequence[hpckit.Block], parts: Sequence[Floats]) -> Doubles:
        """Cells are put together before they are weighed, so that no sum depends on the split."""
        cells = np.empty((len(parts[0]), len(self.receivers.cells)), np.float32)
        for block, part in zip(blocks, parts, strict=True):
            cells[:, self.receivers.within(block.region)] = part
        return self.receivers.read(cells)


class WaveSolver(hpckit.Solver):
    def __init__(self, shot: Shot, subdomain: hpckit.Subdomain) -> None:
        scheme, patch = shot.scheme, Patch(subdomain, shot.interval(subdomain.blocks))
        self.shot, self.region, self.step = shot, subdomain.block.region, 0
        courant = scheme.velocity(patch.region)
        courant *= np.float32(scheme.dt / scheme.spacing)
        np.square(courant, out=courant)
        self.own_sources, corner = shot.sources.within(patch.region), [part.start for part in patch.region]
        sources = shot.sources.cells[self.own_sources] - corner
        receivers = shot.receivers.cells[shot.receivers.within(self.region)] - corner
        damping = tuple(scheme.damping(axis)[part] for axis, part in enumerate(patch.region))
        setting = Setting(damping, sources, receivers, scheme.surface and not self.region[0].start)
        # A point source is spread over the volume of a cell, or in two dimensions over its area.
        self.strength = courant[*sources.T] / np.float64(1 if scheme.flat else scheme.spacing)
        self.stepper = make_stepper(patch, setting, courant, shot.cuda, cpu_threads())

    def advance(self, first: int, last: int) -> Floats:
        forces = self.shot.sources.spread(self.shot.wavelets[first:last])[:, self.own_sources] * self.strength
        self.step = last
        return self.stepper.advance(first, np.ascontiguousarray(forces, np.float32))

    def snapshot(self) -> hpckit.Fields:
        return {"pressure": self.stepper.read(self.step)}

    def hold_snapshot(self) -> dict[str, Any] | None:
        held = self.stepper.hold(self.step)
        return None if held is None else {"pressure": held}

    def constants(self) -> hpckit.Fields:
        return {"velocity": self.shot.scheme.velocity(self.region)}

    def state(self) -> hpckit.Fields:
        return {"before": self.stepper.read(self.step - 1), **self.snapshot()}

    def restore(self, step: int, state: hpckit.Fields) -> None:
        self.step = step
        self.stepper.write(step, state["pressure"])
        self.stepper.write(step - 1, state["before"])

    def close(self) -> None:
        self.stepper.close()


def make_stepper(patch: Patch, setting: Setting, courant: Floats, cuda: bool, threads: int) -> Stepper:
    if not cuda:
        return CpuStepper(patch, setting, courant, threads)
    from hpckit.apps.wave.on_gpu import GpuStepper

    return GpuStepper(patch, setting, courant)
