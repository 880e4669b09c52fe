"""Runs every CUDA kernel beside the CPU's, which must give the same bits. It needs NumPy, Numba and cuda-bindings."""

from __future__ import annotations

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from typing import Any

import numpy as np

import hpckit
from hpckit.apps.render import bricks
from hpckit.apps.render.camera import Camera, make_paint
from hpckit.apps.render.canvas import Canvas, Ground
from hpckit.apps.render.on_cpu import CpuCanvas
from hpckit.apps.render.transfer import colour_map, make_table, opacity_curve
from hpckit.apps.wave.exchange import longest_interval
from hpckit.apps.wave.patch import Patch, Setting, lie_within
from hpckit.apps.wave.solver import make_stepper
from hpckit.domain.cutting import cut
from hpckit.domain.sockets import SocketHalo


def stepped(
    shape: tuple[int, int, int], steps: int, cuda: bool, ranks: int = 1, interval: int = 1, share: bool = True
) -> Any:
    """Random fields with sources, receivers, damping and a free surface. Gives the last two levels and the traces.

    Each rank is a thread. With `share` their halos go through shared memory, and otherwise through sockets.
    """
    random = np.random.default_rng(1)
    grid = hpckit.Grid(shape, (4, 4 * (shape[1] > 1), 0), corners=False, whole=(2,))
    courant, levels = 0.05 * random.random(shape, np.float32), random.random((2, *shape), np.float32)
    damping = [random.uniform(0.9, 1, length).astype(np.float32) for length in shape]
    damping[0][0] = 0
    points = np.unique([(1, 0, 2), np.subtract(shape, 1), *random.integers((1, 0, 0), shape, (40, 3))], axis=0)
    sources, receivers = points[:-3], points[::2]
    forces, traces = random.random((steps, len(sources)), np.float32), np.empty((steps, len(receivers)), np.float32)
    blocks, fields = cut(grid, [("here",)] * ranks).blocks, np.empty_like(levels)
    halos = [SocketHalo(grid, block, timeout=60) for block in blocks]
    addresses = {halo.block.rank: halo.addresses for halo in halos}

    def run(halo: SocketHalo) -> None:
        halo.connect(addresses, b"secret", share)
        own = halo.block.region
        patch = Patch(hpckit.Subdomain(grid, halo.block, halo), min(interval, longest_interval(blocks)))
        corner, fired, heard = (
            [part.start for part in patch.region],
            lie_within(sources, patch.region),
            lie_within(receivers, own),
        )
        factors = tuple(along[part] for along, part in zip(damping, patch.region, strict=True))
        setting = Setting(factors, sources[fired] - corner, receivers[heard] - corner, surface=not own[0].start)
        with closing(make_stepper(patch, setting, courant[patch.region], cuda, threads=1)) as stepper:
            for step, level in enumerate(levels):
                stepper.write(step, level[own])
            for first, last in ((0, 1), (1, steps)):
                traces[first:last, heard] = stepper.advance(first, np.ascontiguousarray(forces[first:last, fired]))
            held = stepper.hold(steps)
            fields[0][own] = stepper.read(steps - 1)
            if held is None:
                held = np.copy(stepper.read(steps))
            stepper.advance(steps, np.zeros((2, fired.sum()), np.float32))
            fields[1][own] = held

    def guarded(halo: SocketHalo) -> None:
        with closing(halo):
            run(halo)

    with ThreadPoolExecutor(ranks) as pool:
        list(pool.map(guarded, halos))
    return np.concatenate([fields.ravel(), traces.ravel()])


def marched(cells: int, pixels: int, cuda: bool, shaded: bool = True, room: int = bricks.MAX_CELLS) -> Any:
    """The picture of a volume with empty space and a NaN, partly behind something solid. `room` bounds a brick."""
    z, y, x = np.ix_(*[np.linspace(-1, 1, length, dtype=np.float32) for length in (cells, cells + 1, cells + 3)])
    volume = np.sin(4 * x + y) * np.exp(-5 * ((z - 0.3) ** 2 + y**2 + x**2))
    volume[cells // 2, cells // 2, cells // 3] = np.nan
    volume[0, -1] = 0.5
    camera = Camera(volume.shape, (1, 1, 1), (pixels, pixels + 3), 1.5 * cells / pixels, 50, 20, 0.7)
    table = make_table(colour_map("signed", True), opacity_curve("signed", -1, 1), 0.2 / cells)
    rays, paint, random = camera.rays(), make_paint(camera, (-0.7, 0.7), shaded), np.random.default_rng(2)
    limits = np.where(np.indices(camera.picture)[0] % 4, np.inf, 1).astype(np.float32)
    edges = random.integers(0, 256, camera.picture, np.uint8) * (random.random(camera.picture) < 0.1)
    ground = Ground(0.1 * random.random((*camera.picture, 3), np.float32), limits, edges)

    def draw(canvas: Canvas) -> Any:
        for own in bricks.front_to_back(bricks.split(volume.shape, room), rays.step):
            canvas.add(volume[bricks.with_margin(own, volume.shape)], own, volume.shape)
        return canvas.picture()

    if not cuda:
        return draw(CpuCanvas(rays, paint, table, ground, threads=1))
    from hpckit.apps.render.on_gpu import gpu_canvas

    with gpu_canvas(rays, paint, table, ground) as canvas:
        return draw(canvas)


def differences(large: bool) -> dict[str, int]:
    """For each case, how many values are not the CPU's. The small cases are for an emulator."""
    volume, section, steps = ((150, 141, 133), (300, 1, 1100), 60) if large else ((25, 37, 70), (50, 1, 1030), 9)
    found = {}
    for shape, ranks in ((volume, 4), (section, 3)):
        wanted = stepped(shape, steps, cuda=False)
        for options in ((1, 1, True), (ranks, 1, True), (ranks, 1, False), (ranks, 3, True)):
            name = "stencil {} x {} x {}, {} blocks, an exchange every {}".format(*shape, *options[:2])
            name += "" if options[2] else ", by socket"
            found[name] = int(np.count_nonzero(stepped(shape, steps, True, *options) != wanted))
    cells, pixels = (160, 300) if large else (40, 37)
    for shaded, room in ((True, bricks.MAX_CELLS), (False, bricks.MAX_CELLS), (True, cells**3 // 3)):
        name = f"rays, {'shaded' if shaded else 'unshaded'}{', in bricks' if room < cells**3 else ''}"
        found[name] = int(
            np.count_nonzero(marched(cells, pixels, True, shaded, room) != marched(cells, pixels, False, shaded))
        )
    return found
