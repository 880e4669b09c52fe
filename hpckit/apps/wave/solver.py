"""One worker's part of the simulation."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

import hpckit
from hpckit.apps.device import cpu_threads
from hpckit.apps.wave.on_cpu import CpuStepper
from hpckit.apps.wave.patch import Floats, Layout, Patch, Stepper
from hpckit.apps.wave.points import Doubles, Footprint
from hpckit.apps.wave.scheme import Scheme
from hpckit.apps.wave.stencil import REACH


@dataclass(frozen=True)
class Shot:
    scheme: Scheme
    sources: Footprint
    #: Each source's strength at each step, as (step, source).
    wavelets: Doubles
    receivers: Footprint
    cuda: bool = False

    def seismograms(self, blocks: Sequence[hpckit.Block], parts: Sequence[Floats]) -> Doubles:
        """Cells are put together before they are weighed, so that no sum depends on the split."""
        cells = np.empty((len(parts[0]), len(self.receivers.cells)), np.float32)
        for block, part in zip(blocks, parts, strict=True):
            cells[:, self.receivers.within(block.region)] = part
        return self.receivers.read(cells)


class WaveSolver(hpckit.Solver):
    def __init__(self, shot: Shot, subdomain: hpckit.Subdomain) -> None:
        scheme, region = shot.scheme, subdomain.block.region
        self.shot, self.region, self.step = shot, region, 0
        self.layout = layout = Layout(subdomain.block.shape, scheme.flat)
        courant = layout.zeros()
        velocity = scheme.velocity(region)
        velocity *= np.float32(scheme.dt / scheme.spacing)
        np.square(velocity, out=layout.inside(courant))
        self.own_sources, corner = shot.sources.within(region), [part.start for part in region]
        sources = layout.index(shot.sources.cells[self.own_sources] - corner)
        receivers = layout.index(shot.receivers.cells[shot.receivers.within(region)] - corner)
        damping = tuple(scheme.damping(axis)[part] for axis, part in enumerate(region))
        self.patch = Patch(layout, courant, damping, sources, receivers, scheme.surface and not corner[0])
        # A point source is spread over the volume of a cell, or in two dimensions over its area.
        self.strength = courant[sources] / np.float64(1 if scheme.flat else scheme.spacing)
        self.stepper = _stepper(self.patch, subdomain, shot.cuda)

    def advance(self, first: int, last: int) -> Floats:
        forces = self.shot.sources.spread(self.shot.wavelets[first:last])[:, self.own_sources] * self.strength
        self.step = last
        return self.stepper.advance(first, np.ascontiguousarray(forces, np.float32))

    def snapshot(self) -> hpckit.Fields:
        return {"pressure": self.layout.inside(self.stepper.read(self.step))}

    def constants(self) -> hpckit.Fields:
        return {"velocity": self.shot.scheme.velocity(self.region)}

    def state(self) -> hpckit.Fields:
        before = self.layout.inside(self.stepper.read(self.step - 1))
        # A GPU reads both levels into one buffer.
        return {"before": before.copy() if self.shot.cuda else before, **self.snapshot()}

    def restore(self, step: int, state: hpckit.Fields) -> None:
        self.step, level = step, self.layout.zeros()
        for back, name in enumerate(("pressure", "before")):
            self.layout.inside(level)[...] = state[name]
            if self.patch.surface:
                planes = self.layout.padded(level)
                planes[1:REACH] = -planes[2 * REACH - 1 : REACH : -1]
            self.stepper.write(step - back, level)

    def close(self) -> None:
        self.stepper.close()


def _stepper(patch: Patch, subdomain: hpckit.Subdomain, cuda: bool) -> Stepper:
    if not cuda:
        return CpuStepper(patch, subdomain, cpu_threads())
    from hpckit.apps.wave.on_gpu import GpuStepper

    return GpuStepper(patch, subdomain)
