"""Starts an attempt's processes on the nodes of its job, in rank order, and waits for them."""

from __future__ import annotations

import os
import signal
import socket
import time
from collections.abc import Callable, Sequence
from functools import partial

from hpckit.backends.allocation import srun
from hpckit.model.ranks import rendezvous_variables
from hpckit.node import health, network
from hpckit.node.children import supervise
from hpckit.node.signals import fork, send
from hpckit.placement.devices import Binding
from hpckit.records import files
from hpckit.records.attempt import End, Outcome, Reason
from hpckit.records.layout import Mark
from hpckit.runtime.task import Task, deal_ranks

Play = Callable[[str, Task], int]


def run_ranks(task: Task, play: Play) -> int:
    shape = task.batch.shape
    address = take_address(task)
    port = str(_free_port(address))
    os.environ.update(rendezvous_variables(address, port))
    dealt = zip(_nodes(task), deal_ranks(shape.processes, shape.nodes), strict=True)
    hosts = [node for node, ranks in dealt for _ in ranks]
    started = _start(task, "rank", hosts, shape.cpus, task.plan.profile.mpi, play)
    if saving := task.step.checkpoint:
        # The runner's warning reaches this process alone. srun passes USR1 and USR2 on to every rank.
        number = saving.number

        def relay(*_: object) -> None:
            for pid in started:
                send(pid, number)

        signal.signal(signal.SIGUSR1, relay)
    return supervise(started, spared=started if _spares_srun(task) else ())


def run_dask(task: Task, play: Play) -> int:
    from hpckit.cluster.tls import write_keys

    shape = task.batch.shape
    write_keys(task.private)
    address = take_address(task)
    # The address is fixed first, so that the scheduler and the workers can start side by side.
    os.environ["DASK_SCHEDULER_ADDRESS"] = f"tls://{address}:{_free_port(address)}"
    nodes = _start(task, "node", _nodes(task), shape.cpus * shape.processes_per_node, "none", play)
    head = fork(lambda: play("head", task))
    return supervise([head, *nodes], leader=head, spared=nodes if _spares_srun(task) else ())


def run_on_nodes(task: Task, role: str, play: Play) -> int:
    """One process on each of the job's nodes."""
    return supervise(_start(task, role, _nodes(task), task.batch.shape.cpus, "none", play))


def take_address(task: Task, binding: Binding | None = None) -> str:
    return network.take_address(task.plan.profile.interface, binding) if task.plan.on_nodes else "127.0.0.1"


def gpu_fault(task: Task) -> End | None:
    """The end of an attempt whose node fails the site's GPU check."""
    check = task.plan.profile.gpu_check
    if not check or not task.batch.shape.gpus_per_node or (said := health.gpu_fault(check)) is None:
        return None
    node = os.environ.get("SLURMD_NODENAME") or socket.gethostname()
    return End(Outcome.FAILED, time.time(), Reason.GPU, f"the GPU check failed on {node}: {said}", node)


def check_gpus(task: Task) -> bool:
    if fault := gpu_fault(task):
        files.claim(task.mark(Mark.FAULT), fault)
    return fault is None


def _nodes(task: Task) -> Sequence[str]:
    assert task.start is not None
    return task.start.nodes


def _start(task: Task, role: str, hosts: Sequence[str], cpus: int, mpi: str | None, play: Play) -> list[int]:
    def here(index: int) -> int:
        os.environ["HPCKIT_PROCESS"] = str(index)
        return play(role, task)

    def through_slurm() -> int:
        command, env = srun(hosts, cpus, task.private / "hosts", mpi, task.plan.profile.allocation)
        if task.is_debugged and role != "rank":
            command.append("--input=none")  # srun would take what the user types to the driver's debugger
        os.execvpe(command[0], [*command, task.plan.python, *task.argv(role)], env)

    if not task.plan.on_nodes:
        return [fork(partial(here, index)) for index in range(len(hosts))]
    return [fork(through_slurm, own_group=_spares_srun(task))]


def _spares_srun(task: Task) -> bool:
    """srun answers a TERM by killing its processes. Slurm tells them itself, and leaves them time to save."""
    return task.step.checkpoint is not None and task.plan.backend == "slurm"


def _free_port(address: str) -> int:
    with socket.create_server((address, 0)) as probe:
        return int(probe.getsockname()[1])
