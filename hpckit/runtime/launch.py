"""Starts an attempt's processes on the nodes of its job, in rank order."""

from __future__ import annotations

import os
import socket
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import NoReturn

from hpckit.backends.allocation import srun
from hpckit.node import network
from hpckit.node.children import supervise
from hpckit.node.signals import fork
from hpckit.placement.devices import Binding
from hpckit.records.attempt import End, Outcome, Reason
from hpckit.runtime.gpu_check import run_gpu_check
from hpckit.runtime.task import Task

Play = Callable[[str, Task], int]


def run_on_nodes(task: Task, role: str, play: Play) -> int:
    """One process on each of the job's nodes."""
    return supervise(start(task, role, task.nodes, task.batch.shape.cpus, "none", play))


def start(task: Task, role: str, hosts: Sequence[str], cpus: int, mpi: str | None, play: Play) -> list[int]:
    """Gives the ids of this process's new children."""
    if not task.plan.on_nodes:
        return [fork(partial(play_here, task, role, index, play)) for index in range(len(hosts))]
    return [fork(partial(become_srun, task, role, hosts, cpus, mpi), own_group=spares_srun(task))]


def play_here(task: Task, role: str, index: int, play: Play) -> int:
    os.environ["HPCKIT_PROCESS"] = str(index)
    return play(role, task)


def become_srun(task: Task, role: str, hosts: Sequence[str], cpus: int, mpi: str | None) -> NoReturn:
    command, env = srun(hosts, cpus, task.private / "hosts", mpi, task.plan.profile.allocation)
    if role not in ("rank", "agent"):
        command.append("--input=none")  # srun would take what the user types to the driver's debugger
    env.pop("HPCKIT_PROCESS", None)
    os.execvpe(command[0], [*command, task.plan.python, *task.argv(role)], env)


def spares_srun(task: Task) -> bool:
    """srun answers a TERM by killing its processes. Slurm tells them itself, and leaves them time to save."""
    return task.step.checkpoint is not None and task.plan.backend == "slurm"


def take_address(task: Task, binding: Binding | None = None) -> str:
    return network.take_address(task.plan.profile.interface, binding) if task.plan.on_nodes else "127.0.0.1"


def free_port(address: str) -> int:
    with socket.create_server((address, 0)) as probe:
        return int(probe.getsockname()[1])


def this_node() -> str:
    return os.environ.get("SLURMD_NODENAME") or socket.gethostname()


def gpu_fault(task: Task) -> End | None:
    """The end of an attempt for which the site's GPU check does not pass. Only a check that ran blames the node."""
    profile = task.plan.profile
    if not profile.gpu_check or not task.batch.shape.gpus_per_node:
        return None
    fault = run_gpu_check(profile.gpu_check, profile.modules if task.plan.backend != "local" else ())
    if fault is None:
        return None
    if fault.is_of_node:
        return End(Outcome.FAILED, time.time(), Reason.GPU, fault.cause, this_node())
    return End(Outcome.FAILED, time.time(), Reason.ERROR, f"{fault.cause.rstrip('.')}. {fault.remedy}")


def check_gpus(task: Task) -> bool:
    if fault := gpu_fault(task):
        task.report_end(fault)
    return fault is None
