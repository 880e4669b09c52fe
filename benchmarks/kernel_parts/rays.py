"""The ray marcher against VTK: the same volume, table, step and camera, from four sides, on all cores."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.kernel_parts import peers
from benchmarks.kernel_parts.peers import CORES, seconds
from hpckit.apps.render.bricks import Brick, Floats, make_brick
from hpckit.apps.render.camera import Camera, make_paint, triple
from hpckit.apps.render.canvas import Ground
from hpckit.apps.render.on_cpu import CpuCanvas
from hpckit.apps.render.ray import AMBIENT, DIFFUSE
from hpckit.apps.render.scene import STEP
from hpckit.apps.render.transfer import colour_map, make_table, opacity_curve

CELLS, PIXELS = 256, 512
ROUNDS = 5
DECIBELS = 40
CAMERAS = [
    Camera((CELLS,) * 3, (1, 1, 1), (PIXELS, PIXELS), 1.6 * CELLS / PIXELS, azimuth, 24, STEP)
    for azimuth in (12, 62, 100, 215)
]


def volumes() -> dict[str, tuple[Floats, Floats]]:
    """Values from 0 to 1, with their tables: wavefronts in empty space, and a haze in which nothing can be skipped."""
    z, y, x = np.ix_(*[np.linspace(-1, 1, CELLS, dtype=np.float32)] * 3)
    phases = [
        ((np.sqrt((z - down) ** 2 + y**2 + x**2) - radius) / 0.045) ** 2 for down, radius in ((-0.1, 0.7), (0.3, 0.35))
    ]
    fronts = 0.5 + 0.5 * np.clip(sum((1 - 2 * phase) * np.exp(-phase) for phase in phases), -1, 1)
    haze = 0.55 + 0.25 * np.sin(7 * z + 2 * np.sin(5 * x)) * np.cos(6 * y) + 0.2 * np.sin(11 * x * y + 3 * z)
    signed = make_table(colour_map("signed", True), opacity_curve("signed", -1, 1), STEP / CELLS)
    thin = make_table(colour_map("viridis", False), 0.15 * opacity_curve("ramp", 0, 1), STEP / CELLS)
    return {"sparse": (fronts.astype(np.float32), signed), "dense": (haze.astype(np.float32), thin)}


def against_vtk(folder: Path) -> dict[str, float]:
    """Both have the volume prepared. What a new volume costs each, as in a movie, is printed too."""
    peers.install()
    with peers.running("peer_vtk.py", folder) as ask:
        return {
            key: min(_compare(folder, ask, name, *volume, shaded) for name, volume in volumes().items())
            for key, shaded in (("render_vs_vtk", False), ("render_shaded_vs_vtk", True))
        }


def _compare(folder: Path, ask: Callable[..., Any], name: str, cells: Floats, table: Floats, shaded: bool) -> float:
    np.save(folder / name, cells)
    np.save(folder / f"{name}-table", table)
    prepare = partial(
        make_brick, cells, (slice(0, CELLS),) * 3, cells.shape, table, make_paint(CAMERAS[0], (0, 1), False)
    )
    brick, march = prepare(), partial(_march, shaded=shaded)

    def vtk(dtype: str, camera: Camera, **more: bool) -> float:
        view = {"forward": camera.axes[0].tolist(), "down": camera.axes[1].tolist(), "pixel": camera.pixel}
        scene = {"name": name, "dtype": dtype, "size": PIXELS, "step": STEP, "threads": CORES}
        scene["light"] = (float(AMBIENT), float(DIFFUSE)) if shaded else None
        return float(ask(scene=scene, view=view, **more))

    def agreement(dtype: str, camera: Camera) -> float:
        vtk(dtype, camera, save=True)
        error = np.moveaxis(march(brick, table, camera)[:3], 0, -1) - np.load(folder / "vtk.npy")
        return -10 * math.log10(np.mean(error**2))

    decibels = {dtype: min(agreement(dtype, camera) for camera in CAMERAS) for dtype in ("u1", "u2", "f4")}
    assert decibels["f4"] >= DECIBELS, decibels
    fair = (dtype for dtype, value in decibels.items() if value >= DECIBELS)
    best = min(fair, key=lambda dtype: min(vtk(dtype, CAMERAS[1]) for _ in range(3)))
    turns = [[(seconds(march, brick, table, c), vtk(best, c)) for c in CAMERAS] for _ in range(ROUNDS)]
    ours, theirs = np.min(turns, axis=0).mean(axis=0)
    anew = [(seconds(lambda: march(prepare(), table, CAMERAS[1])), vtk(best, CAMERAS[1], fresh=True)) for _ in range(3)]
    print(
        f"{name}{', shaded' * shaded}: hpckit {ours * 1000:.0f} ms, VTK {theirs * 1000:.0f} ms with {best},"
        f" at {decibels[best]:.1f} dB;"
        " with a new volume {:.0f} and {:.0f} ms".format(*1000 * np.min(anew, axis=0))
    )
    return float(theirs / ours)


def _march(brick: Brick, table: Floats, camera: Camera, shaded: bool) -> Floats:
    # The lamp is at the camera. Elsewhere VTK would leave dark what faces the camera and not the lamp.
    paint = make_paint(camera, (0, 1), shaded)._replace(lamp=triple(camera.axes[0]))
    canvas = CpuCanvas(camera.rays(), paint, table, empty_ground(camera.picture), CORES)
    canvas.march(brick)
    return canvas.gathered()


@cache
def empty_ground(picture: tuple[int, int]) -> Ground:
    return Ground(
        np.zeros((*picture, 3), np.float32), np.full(picture, np.inf, np.float32), np.zeros(picture, np.uint8)
    )
