"""The variables that tell a rank its place. A job's runner sets them, and so does the bash of `hpckit script`."""

from __future__ import annotations


def rendezvous_variables(address: str, port: str) -> dict[str, str]:
    """Where the ranks meet. It is the same for them all."""
    return {"MASTER_ADDR": address, "MASTER_PORT": port, "JAX_COORDINATOR_ADDRESS": f"{address}:{port}"}


def rank_variables(
    rank: int | str, local_rank: int | str, world_size: int, local_world_size: int, own_gpu_first: bool
) -> dict[str, str]:
    """A script gives shell expressions for the numbers that differ from rank to rank."""
    return {
        "RANK": str(rank),
        "LOCAL_RANK": str(local_rank),
        "WORLD_SIZE": str(world_size),
        "LOCAL_WORLD_SIZE": str(local_world_size),
        "JAX_LOCAL_DEVICE_IDS": "0" if own_gpu_first else str(local_rank),
    }
