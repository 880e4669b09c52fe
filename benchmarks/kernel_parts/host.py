"""The host's cost of a GPU's time step, under the tests' emulated driver, in which launches do nothing.

It says how fast Python can feed a GPU, and nothing of the GPU's speed. A real driver adds some microseconds a call.
"""

from __future__ import annotations

import json
import os
import struct
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

import hpckit
from benchmarks.kernel_parts.peers import seconds
from benchmarks.kernel_parts.work import CELLS, Work, alone
from hpckit.domain.sockets import SocketHalo

STEPS = 1000
ROUNDS = 9


def against_one_launch(folder: Path) -> dict[str, float]:
    from tests.cuda import emulator

    env = {**os.environ, **emulator.environment(folder, idle=1)}
    env["NUMBA_CUDA_DRIVER"] = str(emulator.build() / "libcuda.so.1")
    root = Path(__file__).parents[2]
    launch, step, lone = json.loads(subprocess.check_output([sys.executable, "-m", __name__], cwd=root, env=env))
    print(
        f"the host's cost, with no GPU: a numba-cuda launch {launch * 1e6:.0f} us;"
        f" a step {step * 1e6:.0f} us with four neighbours, and {lone * 1e6:.1f} us with none"
    )
    return {"host_step_vs_one_launch": launch / step}


def _plain_launches() -> Any:
    """Of a kernel with a stencil's arguments: two time levels, the medium, three factors, and the layout."""
    from numba import cuda

    def stencil(now: Any, new: Any, medium: Any, z: Any, y: Any, x: Any, layout: Any, box: Any) -> None:
        new[layout[0]] = now[box[0]] * medium[0] * z[0] * y[0] * x[0]

    kernel, arrays = cuda.jit(stencil), [cuda.device_array(1, np.float32) for _ in range(6)]

    def launch() -> None:
        for _ in range(STEPS):
            kernel[(8, 16, 4), (32, 16)](*arrays, (0, 0, 0, 0, 0), (0, 0, 0, 0))

    return launch


def _measure() -> list[float]:
    """Four blocks of a torus share this process. One is timed, and its neighbours' words are already on their way."""
    grid = hpckit.Grid(
        (2 * CELLS, 2 * CELLS, CELLS), (4, 4, 0), periodic=(True, True, False), corners=False, whole=(2,)
    )
    blocks = []
    for z, y in np.ndindex(2, 2):
        region = slice(z * CELLS, (z + 1) * CELLS), slice(y * CELLS, (y + 1) * CELLS), slice(0, CELLS)
        beyond = {0: 2 * (1 - z) + y, 1: 2 * z + 1 - y}
        neighbours = {(axis, side): rank for axis, rank in beyond.items() for side in (-1, 1)}
        blocks.append(hpckit.Block(2 * z + y, (z, y, 0), region, neighbours))
    halos = [SocketHalo(grid, block) for block in blocks]
    addresses = {halo.block.rank: halo.addresses for halo in halos}

    def build(halo: SocketHalo) -> Work:
        halo.connect(addresses, b"secret")
        return Work(hpckit.Subdomain(grid, halo.block, halo), cuda=True)

    with ThreadPoolExecutor(len(halos)) as pool:
        work, *_ = pool.map(build, halos)
    others = [halos[rank].links[axis, -side].socket for (axis, side), rank in halos[0].block.neighbours.items()]
    words, launch, lone, times = struct.pack("<Q", 0) * STEPS, _plain_launches(), Work(alone(), cuda=True), []
    for _ in range(ROUNDS):
        for socket in others:
            socket.setblocking(True)
            socket.sendall(words)
        times.append([seconds(launch), seconds(work.advance, 0, STEPS), seconds(lone.advance, 0, STEPS)])
        for socket in others:
            with socket.makefile("rb") as file:
                assert file.read(len(words)) == words
    return [float(least) / STEPS for least in np.min(times, axis=0)]


if __name__ == "__main__":
    print(json.dumps(_measure()))
