"""Halo exchange against mpi4py, on the mini cluster: one kernel and one schedule, so only the exchange differs.

hpckit runs under `launch: dask`, timed from its driver, and under `launch: ranks`. The peer sends its planes in place.
"""

from __future__ import annotations

import hashlib
import json
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import hpckit
from benchmarks.kernel_parts.peers import seconds
from benchmarks.kernel_parts.work import CELLS, Work, grid
from hpckit.domain.cutting import cut

CLUSTER = Path(__file__).resolve().parents[2] / "slurm/cluster"
STEPS = 64
ROUNDS, REPEATS = 3, 5


def against_mpi(folder: Path) -> dict[str, float]:
    subprocess.run([CLUSTER, "up"], check=True)
    on_dask, on_ranks = zip(*(_on_nodes(nodes) for nodes in (1, 2)), strict=True)
    return {"halo_vs_mpi": min(on_dask), "halo_on_ranks_vs_mpi": min(on_ranks)}


def _on_nodes(nodes: int) -> tuple[float, float]:
    """On one node both use shared memory, and on two TCP."""
    steps: dict[str, Any] = {}
    for number in range(ROUNDS):
        for function, launch in (("ours", "dask"), ("ours", "ranks"), ("theirs", "ranks")):
            resources = {"nodes": nodes, "processes": 2, "cpus": 1, "memory": "2G", "time": "5m"}
            step = {"call": f"{__name__}:{function}", "launch": launch, "resources": resources, "after": [*steps][-1:]}
            steps[f"{function}_{launch}{number}"] = step
    script = (
        'cd "$(mktemp -d /shared/.bench-XXXX)" && cat > halos.yaml &&'
        ' PYTHONPATH=/opt/hpckit hpckit submit halos.yaml --wait --json 2> log || cat log >&2; rm -rf "$PWD"'
    )
    told = subprocess.check_output([CLUSTER, "exec", "sh", "-c", script], input=json.dumps({"steps": steps}), text=True)
    values = {name: step["tasks"][0]["value"] for name, step in json.loads(told)["steps"].items()}
    assert len({tuple(value["digests"]) for value in values.values()}) == 1, values
    sockets, ranks, by_hand = (
        min(values[f"{name}{number}"]["seconds"] for number in range(ROUNDS)) / STEPS * 1000
        for name in ("ours_dask", "ours_ranks", "theirs_ranks")
    )
    print(f"halos, nodes={nodes}: Dask {sockets:.2f}, ranks {ranks:.2f}, mpi4py by hand {by_hand:.2f} ms a step")
    return by_hand / sockets, by_hand / ranks


def ours(ctx: hpckit.Context) -> dict[str, Any]:
    with hpckit.Domain(grid(), Work, ctx) as domain:
        assert domain.cut.block == (CELLS // 2, CELLS, CELLS)
        times = [seconds(domain.advance, STEPS) for _ in range(REPEATS)]
        return {"seconds": min(times), "digests": domain.each(_digest)}


def theirs() -> dict[str, Any]:
    from mpi4py import MPI

    world = MPI.COMM_WORLD
    block = cut(grid(), [("node",)] * world.size).blocks[world.rank]
    halo: Any = _ByHand(MPI)
    work = Work(hpckit.Subdomain(grid(), block, halo))

    def advance(first: int) -> None:
        work.advance(first, first + STEPS)
        world.Barrier()

    world.Barrier()
    times = [seconds(advance, number * STEPS) for number in range(REPEATS)]
    return {"seconds": min(times), "digests": world.gather(_digest(work))}


class _ByHand:
    """The exchange as one would write it for two slabs."""

    def __init__(self, mpi: Any) -> None:
        self.mpi = mpi

    @contextmanager
    def exchanging(self, level: Any) -> Iterator[None]:
        world = self.mpi.COMM_WORLD
        leaving, halo = (level[4:8], level[:4]) if world.rank else (level[-8:-4], level[-4:])
        requests = [world.Irecv(halo, 1 - world.rank), world.Isend(leaving, 1 - world.rank)]
        yield
        self.mpi.Request.Waitall(requests)


def _digest(work: Work) -> str:
    return hashlib.sha256(work.state()["pressure"].tobytes()).hexdigest()
