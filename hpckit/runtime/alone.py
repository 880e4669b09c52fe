"""Lets a packed task see Slurm's variables as a job of its own would have them."""

from __future__ import annotations

from collections.abc import MutableMapping

from hpckit.model.units import MIB
from hpckit.records.batch import Shape


def as_if_alone(shape: Shape, env: MutableMapping[str, str]) -> None:
    """Otherwise Lightning takes the task for one rank of several, and a bare `srun` runs its command for each slot."""
    own = {
        **dict.fromkeys(("SLURM_NTASKS", "SLURM_NPROCS", "SLURM_NTASKS_PER_NODE", "SLURM_TASKS_PER_NODE"), 1),
        **dict.fromkeys(("SLURM_CPUS_PER_TASK", "SLURM_CPUS_ON_NODE", "SLURM_JOB_CPUS_PER_NODE"), shape.cpus),
        **dict.fromkeys(("SLURM_GPUS", "SLURM_GPUS_ON_NODE", "SLURM_GPUS_PER_NODE"), shape.gpus_per_node),
    }
    if shape.memory:
        own["SLURM_MEM_PER_NODE"] = shape.memory // MIB
    for name, count in own.items():
        if name in env:
            model, colon, _ = env[name].rpartition(":")
            env[name] = f"{model}{colon}{count}"
    # The steps of several slots run side by side. One would else wait for the other's CPUs.
    env["SLURM_OVERLAP"] = "1"
