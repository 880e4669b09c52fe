"""The stencil against Devito, and what snapshots add to it."""

from __future__ import annotations

import itertools
import shutil
from pathlib import Path

import numpy as np

import hpckit
from benchmarks.kernel_parts import peers
from benchmarks.kernel_parts.peers import CORES, seconds
from benchmarks.kernel_parts.work import CELLS, Work, alone, difference, grid, medium

STEPS = 40
ROUNDS = 7
BLOCKS = ((8, 8), (16, 16), (32, 8), (32, 16), (32, 32), (64, 8), (64, 16), (64, 32), (128, 16), (128, 32), (128, 64))


def against_devito(folder: Path) -> dict[str, float]:
    peers.install()
    for name, array in zip(("courant", "start"), medium(alone()), strict=True):
        np.save(folder / name, array)
    return {"stencil_vs_devito": min(_with_threads(folder, threads) for threads in sorted({1, CORES}))}


def _with_threads(folder: Path, threads: int) -> float:
    work = Work(alone(), threads)
    env = {"DEVITO_LANGUAGE": "openmp" if threads > 1 else "C", "OMP_NUM_THREADS": str(threads)}
    with peers.running("peer_devito.py", folder, **env, **({"OMP_PROC_BIND": "true"} if threads > 1 else {})) as ask:
        settings = [{"block": block, "padded": padded} for block, padded in itertools.product(BLOCKS, (False, True))]
        settings += [{"block": ask(tune=True, padded=padded), "padded": padded} for padded in (False, True)]
        finalists = sorted(settings, key=lambda setting: min(ask(steps=4, **setting) for _ in range(2)))[:4]
        finalists += settings[-2:]
        best = min(finalists, key=lambda setting: min(ask(steps=16, **setting) for _ in range(2)))
        ours, theirs = [], []
        for number in range(ROUNDS):
            work.rewind()
            ours.append(seconds(work.advance, 0, STEPS))
            theirs.append(ask(steps=STEPS, save=not number, **best))
    off = difference(work.state()["pressure"], np.load(folder / "devito.npy"))
    assert off < 1e-4, f"the fields differ by {off}"
    rates = [CELLS**3 * STEPS / min(times) / 1e9 for times in (ours, theirs)]
    print(f"threads={threads}: hpckit {rates[0]:.2f}, Devito {rates[1]:.2f} Gcell/s with {best}; within {off:.0e}")
    return rates[0] / rates[1]


def with_snapshots(folder: Path, steps: int = 400) -> dict[str, float]:
    """One core is left free. The field has no zeros, so it hardly compresses; every snapshot is synced to disk."""
    times: dict[int, list[float]] = {0: [], 20: []}
    for number, every in itertools.product(range(3), times):
        with hpckit.Domain(grid(), lambda subdomain: Work(subdomain, max(CORES - 1, 1))) as domain:
            out = folder / f"{number}-{every}.zarr"
            times[every].append(seconds(domain.run, steps, hpckit.Output(out, every)))
            assert not every or np.array_equal(hpckit.open_store(out)["pressure"][-1], domain.gather("pressure"))
        shutil.rmtree(out)
    without, with_them = map(min, times.values())
    print(f"{steps} steps: {without:.2f} s, and {with_them / without - 1:.1%} more with a snapshot every 20")
    return {"snapshots_vs_none": without / with_them}
