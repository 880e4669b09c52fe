"""The program that mpi.yaml runs: each rank passes a message to the next, and rank 0 writes down who is where."""

import json
import socket
from pathlib import Path

from mpi4py import MPI

import hpckit


def main(out: str, ctx: hpckit.Context) -> int:
    world = MPI.COMM_WORLD
    if world.size != ctx.world_size:
        cause = f"MPI sees {world.size} of the {ctx.world_size} ranks"
        raise hpckit.InputError(
            cause, "Run this on Slurm, with `mpi` in the site profile; `srun --mpi=list` has the choices."
        )
    heard = world.sendrecv(world.rank, dest=(world.rank + 1) % world.size, source=(world.rank - 1) % world.size)
    places = world.gather({"rank": world.rank, "node": socket.gethostname(), "gpu": ctx.gpu, "heard_from": heard})
    if world.rank == 0:
        Path(out).write_text(json.dumps(places, indent=1))
    return int(world.allreduce(world.rank))
