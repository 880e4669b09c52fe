"""`launch: dask`: a driver with its scheduler on the first node, and a worker for each GPU."""

from __future__ import annotations

import os
import signal

from hpckit.node.children import supervise
from hpckit.node.signals import fork, send
from hpckit.runtime import launch
from hpckit.runtime.launchers.single import Single
from hpckit.runtime.task import Task


class Dask(Single):
    """To its monitor it is one program."""

    def prepare(self, task: Task) -> None:
        from hpckit.cluster.tls import write_keys

        if not task.restart:
            write_keys(task.private)
        # The address is fixed first, so that the scheduler and the workers can start side by side.
        address = launch.take_address(task)
        os.environ["DASK_SCHEDULER_ADDRESS"] = f"tls://{address}:{launch.free_port(address)}"

    def run(self, task: Task, play: launch.Play) -> int:
        shape = task.batch.shape
        nodes = launch.start(task, "node", task.nodes, shape.cpus * shape.processes_per_node, "none", play)
        head = fork(lambda: play("head", task))
        return supervise([head, *nodes], leader=head, spared=nodes if launch.spares_srun(task) else ())

    def warn(self, task: Task, pid: int, number: int) -> None:
        """A command watches for the stop file."""

    def terminate(self, task: Task, pid: int) -> None:
        """Its first process ends the others in order."""
        send(pid, signal.SIGTERM)
