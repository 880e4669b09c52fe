"""Checks the CUDA kernels against the CPU's. It needs NumPy and Numba, and refuses to load much else.

python -m tests.gpu_agreement                           on this machine's GPU
NUMBA_ENABLE_CUDASIM=1 python -m tests.gpu_agreement    in Numba's simulator, on a tiny grid
"""

import json
import sys
from concurrent.futures import ThreadPoolExecutor
from threading import Lock

import numpy as np
from numba import config

SIMULATED = config.ENABLE_CUDASIM


def stepped(shape, ranks, steps, cuda):
    """Random fields with sources, receivers, damping and a free surface. Gives the last level and the traces."""
    import hpckit
    from hpckit.apps.wave.on_cpu import CpuStepper
    from hpckit.apps.wave.on_gpu import GpuStepper
    from hpckit.apps.wave.patch import Layout, Patch
    from hpckit.domain.cutting import cut
    from hpckit.domain.halo import Halo

    flat, draw = shape[1] == 1, np.random.default_rng(1).random
    grid = hpckit.Grid(shape, (4, 0 if flat else 4, 0), corners=False, whole=(2,))
    courant, levels, damping = 0.2 * draw(shape, "f4"), draw((2, *shape), "f4"), [1 - draw(n, "f4") / 9 for n in shape]
    damping[0][0] = 0
    points = np.array([[1, 0, 2], [shape[0] - 2, shape[1] - 1, shape[2] - 1]])
    forces, blocks = draw((steps, 2), "f4"), cut(grid, [("here",)] * ranks).blocks
    halos = [Halo(grid, block) for block in blocks]
    addresses, field, traces = dict(enumerate(halo.addresses for halo in halos)), np.empty(shape), np.empty((steps, 2))

    def run(block, halo):
        halo.connect(addresses, b"secret")
        layout, corner = Layout(block.shape, flat), np.array([part.start for part in block.region])

        def laid_out(values):
            layout.inside(array := layout.zeros())[...] = values[block.region]
            return array

        own = ((points >= corner) & (points < corner + block.shape)).all(axis=1)
        cells, factors = layout.index(points[own] - corner), tuple(map(np.ndarray.__getitem__, damping, block.region))
        patch = Patch(layout, laid_out(courant), factors, cells, cells, surface=not corner[0])
        subdomain = hpckit.Subdomain(grid, block, halo)
        stepper = GpuStepper(patch, subdomain) if cuda else CpuStepper(patch, subdomain, threads=1)
        for step, level in enumerate(levels):
            stepper.write(step, laid_out(level))
        traces[:, own] = stepper.advance(0, np.ascontiguousarray(forces[:, own]))
        field[block.region] = layout.inside(stepper.read(steps))

    def guarded(block, halo):
        try:
            run(block, halo)
        finally:
            halo.close()

    with ThreadPoolExecutor(ranks) as pool:
        list(pool.map(guarded, blocks, halos))
    return np.concatenate([field.ravel(), traces.ravel()])


def marched(cells, pixels, room, cuda):
    """A shaded volume with empty space and a NaN, in front of something solid."""
    from hpckit.apps.render import bricks
    from hpckit.apps.render.camera import Camera, make_paint
    from hpckit.apps.render.on_cpu import CpuCanvas
    from hpckit.apps.render.on_gpu import GpuCanvas
    from hpckit.apps.render.transfer import colour_map, make_table, opacity_curve

    z, y, x = np.ix_(*[np.linspace(-1, 1, cells, dtype="f4")] * 3)
    volume = np.sin(4 * x + y) * np.exp(-5 * ((z - 0.3) ** 2 + y**2 + x**2))
    volume[cells // 2, cells // 2, cells // 3] = np.nan
    camera = Camera(volume.shape, (1, 1, 1), (pixels, pixels + 3), cells / pixels, 50, 20, 0.7)
    table = make_table(colour_map("signed", True), opacity_curve("signed", -1, 1), 0.2 / cells)
    rays, paint = camera.rays(), make_paint(camera, (-0.7, 0.7), shaded=True)
    limits = np.where(np.indices(camera.picture)[0] % 2, np.inf, 1).astype("f4")
    canvas = GpuCanvas(rays, paint, table, limits) if cuda else CpuCanvas(rays, paint, table, limits, threads=1)
    for own in bricks.front_to_back(bricks.split(volume.shape, room), rays.step):
        canvas.add(bricks.make_brick(volume[bricks.with_margin(own, volume.shape)], own, volume.shape, table, paint))
    return canvas.result()


def take_turns():
    """The simulator keeps the running kernel in globals, so ranks that are threads must not launch at once."""
    from numba.cuda.simulator.kernel import FakeCUDAKernel

    lock = Lock()
    configure = FakeCUDAKernel.__getitem__

    def configured(kernel, configuration):
        def launch(*arguments):
            with lock:
                configure(kernel, configuration)(*arguments)

        return launch

    FakeCUDAKernel.__getitem__ = configured


def main():
    sys.modules.update(dict.fromkeys(("zarr", "dask", "distributed", "PIL", "av", "matplotlib", "psutil", "xxhash")))
    from hpckit.apps import gpu

    print(f"on {gpu.open_device()}", file=sys.stderr)
    if SIMULATED:
        take_turns()
    shapes, steps = ([(10, 9, 5), (70, 1, 6)], 3) if SIMULATED else ([(150, 141, 133), (300, 1, 500)], 60)
    errors = {}
    for shape, ranks in zip(shapes, (4, 2), strict=True):
        wanted, alone = (stepped(shape, 1, steps, cuda) for cuda in (False, True))
        errors[f"stencil {shape}"] = float(np.abs(alone - wanted).max() / np.abs(wanted).max())
        assert errors[f"stencil {shape}"] < 1e-4, errors
        assert np.array_equal(stepped(shape, ranks, steps, cuda=True), alone), f"{ranks} ranks changed {shape}"
    cells, pixels = (20, 8) if SIMULATED else (160, 300)
    wanted, whole = (marched(cells, pixels, cells**3, cuda) for cuda in (False, True))
    errors["rays"] = float(np.sqrt(np.mean((whole - wanted) ** 2)))
    assert wanted[3].min() < 0.5 and errors["rays"] < 1e-3, errors
    assert np.array_equal(marched(cells, pixels, cells**3 * 4 // 5, cuda=True), whole), "bricks changed the picture"
    print(json.dumps(errors))


if __name__ == "__main__":
    main()
