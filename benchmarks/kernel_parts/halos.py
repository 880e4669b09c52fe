"""Halo exchange against mpi4py, on the mini cluster: one kernel and one schedule, so only the exchange differs.

hpckit is timed from its driver, so Dask's part counts too. MPI sends the planes in place, without a copy of ours.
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
from hpckit.apps.wave.patch import Layout
from hpckit.domain.cutting import cut

CLUSTER = Path(__file__).resolve().parents[2] / "slurm/cluster"
STEPS = 64
ROUNDS, REPEATS = 3, 5


def against_mpi(folder: Path) -> dict[str, float]:
    subprocess.run([CLUSTER, "up"], check=True)
    return {"halo_vs_mpi": min(_on_nodes(nodes) for nodes in (1, 2))}


def _on_nodes(nodes: int) -> float:
    """On one node both use shared memory, and on two TCP."""
    steps: dict[str, Any] = {}
    for number in range(ROUNDS):
        for function, launch in (("ours", "dask"), ("theirs", "ranks")):
            resources = {"nodes": nodes, "processes": 2, "cpus": 1, "memory": "2G", "time": "5m"}
            step = {"call": f"{__name__}:{function}", "launch": launch, "resources": resources, "after": [*steps][-1:]}
            steps[f"{function}{number}"] = step
    script = (
        'cd "$(mktemp -d /shared/.bench-XXXX)" && cat > halos.yaml &&'
        ' PYTHONPATH=/opt/hpckit hpckit submit halos.yaml --wait --json 2> log || cat log >&2; rm -rf "$PWD"'
    )
    told = subprocess.check_output([CLUSTER, "exec", "sh", "-c", script], input=json.dumps({"steps": steps}), text=True)
    values = {name: step["tasks"][0]["value"] for name, step in json.loads(told)["steps"].items()}
    assert len({tuple(value["digests"]) for value in values.values()}) == 1, values
    mine, mpi = (min(values[f"{name}{n}"]["seconds"] for n in range(ROUNDS)) for name in ("ours", "theirs"))
    print(
        f"halos, nodes={nodes}: hpckit {mine / STEPS * 1000:.2f}, mpi4py {mpi / STEPS * 1000:.2f} ms a step; same bits"
    )
    return float(mpi / mine)


def ours(ctx: hpckit.Context) -> dict[str, Any]:
    with hpckit.Domain(grid(), Work, ctx) as domain:
        assert domain.cut.block == (CELLS // 2, CELLS, CELLS)
        times = [seconds(domain.advance, STEPS) for _ in range(REPEATS)]
        return {"seconds": min(times), "digests": domain.each(_digest)}


def theirs() -> dict[str, Any]:
    from mpi4py import MPI

    world = MPI.COMM_WORLD
    block = cut(grid(), [("node",)] * world.size).blocks[world.rank]
    halo: Any = _MpiHalo(MPI, Layout(block.shape))
    work = halo.work = Work(hpckit.Subdomain(grid(), block, halo))

    def advance(first: int) -> None:
        work.advance(first, first + STEPS)
        world.Barrier()

    world.Barrier()
    times = [seconds(advance, number * STEPS) for number in range(REPEATS)]
    return {"seconds": min(times), "digests": world.gather(_digest(work))}


class _MpiHalo:
    work: Work

    def __init__(self, mpi: Any, layout: Layout) -> None:
        self.mpi, self.face, self.exchanges = mpi, 4 * layout.plane, 0

    @contextmanager
    def exchanging(self, _: Any) -> Iterator[None]:
        world, level, n = self.mpi.COMM_WORLD, self.work.stepper.read(self.exchanges), self.face
        leaving, halo = (level[n : 2 * n], level[:n]) if world.rank else (level[-2 * n : -n], level[-n:])
        requests = [world.Irecv(halo, 1 - world.rank), world.Isend(leaving, 1 - world.rank)]
        self.exchanges += 1
        yield
        self.mpi.Request.Waitall(requests)


def _digest(work: Work) -> str:
    return hashlib.sha256(work.state()["pressure"].tobytes()).hexdigest()
