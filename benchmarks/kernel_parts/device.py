"""Speeds on a real GPU: the stencil against a plain copy, and the renderer's frames a second."""

from __future__ import annotations

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path

import numpy as np

import hpckit
from benchmarks.kernel_parts import rays
from benchmarks.kernel_parts.peers import seconds
from benchmarks.kernel_parts.work import Work, alone
from hpckit.apps.device import choose_device
from hpckit.apps.render.bricks import Floats
from hpckit.apps.render.camera import make_paint

STEPS = 40
ROUNDS = 5
#: A step reads two levels and the medium, and writes one level.
BYTES_PER_CELL = 16
FULL_HD = (1080, 1920)
IN_FLIGHT = 4


def on_a_gpu(folder: Path) -> dict[str, float]:
    if not choose_device("auto", hpckit.Context(), "hpckit.apps.wave.launches").cuda:
        print("there is no GPU here, so gpu_share_of_bandwidth is not measured")
        return {}
    return {"gpu_share_of_bandwidth": share_of_bandwidth()}


def share_of_bandwidth(cells: int = 512) -> float:
    from hpckit.apps.gpu import memory
    from hpckit.apps.gpu.streams import Stream

    with closing(Work(alone(cells), cuda=True)) as work, ExitStack() as owner:
        stream = Stream(owner)
        source, target = (memory.to_device(owner, work.start, stream) for _ in range(2))

        def copy() -> None:
            for _ in range(STEPS):
                memory.copy(target, source, stream)
            stream.synchronize()

        stepping, copying = np.min([(seconds(work.advance, 0, STEPS), seconds(copy)) for _ in range(ROUNDS)], axis=0)
    used, there = BYTES_PER_CELL * cells**3 * STEPS / stepping, 2 * source.nbytes * STEPS / copying
    print(
        f"{cells}^3: {used / BYTES_PER_CELL / 1e9:.1f} Gcell/s, {used / 1e9:.0f} GB/s; a copy moves {there / 1e9:.0f}"
    )
    return float(used / there)


def frames_a_second(picture: tuple[int, int] = FULL_HD, frames: int = 64) -> float:
    """Shaded, of the slower of two volumes. Each frame sends its volume anew, and ends as bytes on the host."""
    from hpckit.apps.render.on_gpu import gpu_canvas, release

    ground, rates = rays.empty_ground(picture), {}
    cameras = [replace(camera, picture=picture, pixel=1.6 * rays.CELLS / picture[0]) for camera in rays.CAMERAS]
    for name, (cells, table) in rays.volumes().items():

        def draw(number: int, cells: Floats = cells, table: Floats = table) -> None:
            camera = cameras[number % len(cameras)]
            with gpu_canvas(camera.rays(), make_paint(camera, (0, 1), True), table, ground) as canvas:
                canvas.add(cells, (slice(0, rays.CELLS),) * 3, cells.shape)
                canvas.picture()

        with ThreadPoolExecutor(IN_FLIGHT) as pool:
            rates[name] = frames / min(seconds(lambda: list(pool.map(draw, range(frames)))) for _ in range(2))
    release()
    print(", ".join(f"{name}: {rate:.0f} frames a second" for name, rate in rates.items()), f"at {picture[0]}p")
    return min(rates.values())
