"""`launch: single`: one process on one node."""

from __future__ import annotations

import signal
from collections.abc import Sequence

from hpckit.node.signals import adopt_orphans
from hpckit.runtime.launch import Play
from hpckit.runtime.task import Task


class Single:
    def hosts(self, task: Task) -> Sequence[str]:
        return ()

    def mpi(self, task: Task) -> str | None:
        return None

    def prepare(self, task: Task) -> None:
        """It has nobody to meet."""

    def take_place(self, task: Task, rank: int) -> None:
        """Its slot is bound already."""

    def run(self, task: Task, play: Play) -> int:
        if task.step.checkpoint:
            adopt_orphans()  # so that the warning finds what the command has left in the background
        return play("command", task)

    def warn(self, task: Task, pid: int, number: int) -> None:
        from hpckit.node import processes

        processes.warn(pid, number)

    def terminate(self, task: Task, pid: int) -> None:
        from hpckit.node import processes

        processes.warn(pid, signal.SIGTERM)
