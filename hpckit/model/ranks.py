"""The variables that tell a rank its place. A job's runner sets them, and so does the bash of `hpckit script`."""

from __future__ import annotations

from dataclasses import dataclass

#: The launches that start the same program once for each rank.
#: A note on an exception that every rank raises, on those that did not have it first.
PASSED_ON = "this error is another rank's"

RANKED = ("ranks", "torch")


@dataclass(frozen=True)
class Place:
    """A script gives shell expressions for the numbers that differ from rank to rank."""

    rank: int | str
    local_rank: int | str
    node_rank: int | str
    world_size: int
    local_world_size: int
    nodes: int


def rendezvous_variables(address: str, port: str) -> dict[str, str]:
    """Where the ranks meet. It is the same for them all."""
    return {"MASTER_ADDR": address, "MASTER_PORT": port, "JAX_COORDINATOR_ADDRESS": f"{address}:{port}"}


def rank_variables(place: Place, own_gpu_first: bool) -> dict[str, str]:
    return {
        "RANK": str(place.rank),
        "LOCAL_RANK": str(place.local_rank),
        "WORLD_SIZE": str(place.world_size),
        "LOCAL_WORLD_SIZE": str(place.local_world_size),
        "NODE_RANK": str(place.node_rank),
        "GROUP_RANK": str(place.node_rank),
        "JAX_LOCAL_DEVICE_IDS": "0" if own_gpu_first else str(place.local_rank),
    }


def torchrun_variables(place: Place, run_id: str, restart: int = 0, max_restarts: int = 0) -> dict[str, str]:
    """What torchrun adds to those. Lightning takes its place from the variables once it sees TORCHELASTIC_RUN_ID."""
    return {
        "ROLE_NAME": "default",
        "ROLE_RANK": str(place.rank),
        "ROLE_WORLD_SIZE": str(place.world_size),
        "GROUP_WORLD_SIZE": str(place.nodes),
        "TORCHELASTIC_RUN_ID": run_id,
        "TORCHELASTIC_RESTART_COUNT": str(restart),
        "TORCHELASTIC_MAX_RESTARTS": str(max_restarts),
        "TORCHELASTIC_USE_AGENT_STORE": "False",
    }
