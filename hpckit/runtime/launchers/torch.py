"""`launch: torch`: ranks that see what torchrun would give them.

torchrun itself is not started. Its agent loads PyTorch once more on each node, and its rendezvous orders the nodes by
name and not by switch.
"""

from __future__ import annotations

import os
import signal

from hpckit.model.ranks import torchrun_variables
from hpckit.node import network
from hpckit.runtime.launchers.ranks import Ranks, place_of
from hpckit.runtime.task import Task


class Torch(Ranks):
    def mpi(self, task: Task) -> str | None:
        return "none"

    def rotates(self, task: Task) -> bool:
        return False

    def take_place(self, task: Task, rank: int) -> None:
        super().take_place(task, rank)
        os.environ.update(torchrun_variables(place_of(task, rank), task.batch.token, task.restart, task.step.restarts))
        os.environ.setdefault("TORCH_NCCL_ASYNC_ERROR_HANDLING", "1")
        if task.plan.on_nodes:
            # All ranks of a node take the one that leads to the rendezvous. NCCL finds InfiniBand by itself.
            interface = network.choose_interface(task.plan.profile.interface).name
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
            os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={interface}")

    def warn(self, task: Task, pid: int, number: int) -> None:
        """A data loader's worker that died of the signal would fail its rank before that has saved."""
        from hpckit.node import processes

        processes.warn(pid, number, with_helpers=False)

    def terminate(self, task: Task, pid: int) -> None:
        """A rank that saves needs its data loader's workers until it has."""
        if task.step.checkpoint:
            self.warn(task, pid, signal.SIGTERM)
        else:
            super().terminate(task, pid)
