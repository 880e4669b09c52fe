"""Lets a task that shares its job see Slurm as a job of its own would."""

from __future__ import annotations

import os
from pathlib import Path

from hpckit.backends.base import DEVICE_VARIABLES, INNER_JOB
from hpckit.model.units import MIB
from hpckit.records.batch import Shape

#: A step sees all the job's GPUs on its node. Slurm runs this before each of its processes, and obeys what it prints.
_PROLOG = "#!/bin/sh\n" + "".join(
    f'[ -z "${{HPCKIT_OWN_{name}+set}}" ] || echo "export {name}=$HPCKIT_OWN_{name}"\n' for name in DEVICE_VARIABLES
)


def as_if_alone(shape: Shape, node: str, stem: Path) -> None:
    """Otherwise Lightning takes the task for one rank of several, and a bare `srun` runs its command for each slot.

    Args:
        stem: begins the names of the files that srun needs for this.
    """
    env = os.environ
    own = {
        **dict.fromkeys(("SLURM_NTASKS", "SLURM_NPROCS", "SLURM_NTASKS_PER_NODE", "SLURM_TASKS_PER_NODE"), 1),
        **dict.fromkeys(("SLURM_CPUS_PER_TASK", "SLURM_CPUS_ON_NODE", "SLURM_JOB_CPUS_PER_NODE"), shape.cpus),
        "SLURM_GPUS_ON_NODE": shape.gpus_per_node,
    }
    if shape.memory:
        own["SLURM_MEM_PER_NODE"] = shape.memory // MIB
    env.update({name: str(count) for name, count in own.items() if name in env})
    # The steps of several slots run side by side. One would else wait for the other's CPUs.
    env["SLURM_OVERLAP"] = "1"
    if INNER_JOB in env:
        hosts = Path(f"{stem}.hosts")
        hosts.write_text(f"{node}\n")
        env["SLURM_HOSTFILE"] = str(hosts)
    if shape.slots > 1 or INNER_JOB in env:
        _keep_own_gpus(Path(f"{stem}.prolog"))


def _keep_own_gpus(prolog: Path) -> None:
    """Asked for one GPU, Slurm would give the same one to the steps of all slots."""
    env = os.environ
    devices = {f"HPCKIT_OWN_{name}": env[name] for name in DEVICE_VARIABLES if name in env}
    if not devices:
        return
    for name in ("SLURM_GPUS", "SLURM_GPUS_PER_NODE"):
        env.pop(name, None)
    prolog.write_text(_PROLOG)
    prolog.chmod(0o755)
    env.update(devices, SLURM_TASK_PROLOG=str(prolog))
