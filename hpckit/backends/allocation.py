"""The job that this process runs in, and how to start processes on its nodes."""

from __future__ import annotations

import os
import socket
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from hpckit.backends.base import INNER_JOB
from hpckit.backends.slurm.commands import clean_environment
from hpckit.model.errors import InputError
from hpckit.placement import hostlist

#: The part of a job's time that may have passed before its script begins.
_LONGEST_START = 0.1


@dataclass(frozen=True)
class Allocation:
    backend: str
    job: str
    index: int
    #: This node, as the back end names it, and then the others.
    nodes: tuple[str, ...]
    cluster: str = ""
    #: When the back end will end the job, by this node's clock, if it says.
    deadline: float | None = None


def current_allocation() -> Allocation:
    env = os.environ
    if local := env.get("HPCKIT_LOCAL_JOB"):
        job, _, index = local.partition(".")
        return Allocation("local", job, int(index), (socket.gethostname(),))
    if "SLURM_JOB_ID" not in env:
        raise InputError("this must run inside a job", "Submit the script with sbatch.")
    here = env["SLURMD_NODENAME"]
    job, _, index = env.get(INNER_JOB, "").partition(".")
    return Allocation(
        "slurm",
        job or env.get("SLURM_ARRAY_JOB_ID") or env["SLURM_JOB_ID"],
        int(index or env.get("SLURM_ARRAY_TASK_ID", "0")),
        (here, *(node for node in hostlist.expand(env["SLURM_JOB_NODELIST"]) if node != here)),
        env.get("SLURM_CLUSTER_NAME", ""),
        _deadline(time.time()),
    )


def _deadline(now: float) -> float | None:
    """Slurm's times are by the controller's clock. This node's is believed only as far as it is plausible."""
    if "SLURM_JOB_END_TIME" not in os.environ or "SLURM_JOB_START_TIME" not in os.environ:
        return None
    start = float(os.environ["SLURM_JOB_START_TIME"])
    limit = float(os.environ["SLURM_JOB_END_TIME"]) - start
    spent = min(max(now - start, 0), limit * _LONGEST_START)
    return now + limit - spent


def srun(
    hosts: Sequence[str], cpus: int, hostfile: Path, mpi: str | None, within: str | None = None
) -> tuple[list[str], dict[str, str]]:
    """The words and the environment that start one process for each of `hosts`, in that rank order.

    `within` is a job that hpckit did not submit, whose resources the user's other steps may be using.
    """
    hostfile.write_text("".join(f"{host}\n" for host in hosts))
    env = _without_counts()
    if within:
        env = clean_environment() | {"SLURM_JOB_ID": within, "SLURM_OVERLAP": "1"}
    command = ["srun", f"--ntasks={len(hosts)}", f"--cpus-per-task={cpus}", "--distribution=arbitrary"]
    # hpckit binds CPUs and GPUs itself. Slurm's binding of GPUs to tasks would cut the NVLinks between them.
    command += ["--cpu-bind=none", "--kill-on-bad-exit=1", "--export=ALL", *([f"--mpi={mpi}"] if mpi else [])]
    return command, env | {"SLURM_HOSTFILE": str(hostfile)}


def srun_beside(node: str, cpus: int) -> tuple[list[str], dict[str, str]]:
    """The words and the environment that start one process on a node, whatever else of this job runs there."""
    command = ["srun", "--overlap", "--nodes=1", "--ntasks=1", f"--nodelist={node}", f"--cpus-per-task={cpus}"]
    return [*command, "--cpu-bind=none", "--export=ALL", "--mpi=none"], _without_counts()


def _without_counts() -> dict[str, str]:
    """srun reads the job's own counts as options, and they would contradict those that it is given."""
    inherited = ("SLURM_NTASKS", "SLURM_NPROCS", "SLURM_CPUS_PER_TASK", "SLURM_TRES_PER_TASK", "SLURM_NNODES")
    return {name: value for name, value in os.environ.items() if not name.startswith(inherited)}
