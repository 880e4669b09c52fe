"""What a launcher does."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol

from hpckit.runtime.launch import Play
from hpckit.runtime.task import Task


class Launcher(Protocol):
    def hosts(self, task: Task) -> Sequence[str]:
        """The node of each rank, in rank order. With none, the task is one program on the job's first node."""

    def mpi(self, task: Task) -> str | None:
        """srun's plugin for the ranks. None leaves that to the site."""

    def prepare(self, task: Task) -> None:
        """Set the variables that all ranks share. The task's first process calls it before each start."""

    def take_place(self, task: Task, rank: int) -> None:
        """Bind this process to its rank's GPU and CPUs, and set that rank's variables."""

    def run(self, task: Task, play: Play) -> int:
        """Be one rank's program, and give its exit code."""

    def warn(self, task: Task, pid: int, number: int) -> None:
        """Pass the warning on to the command that the process `pid` runs."""

    def terminate(self, task: Task, pid: int) -> None:
        """Tell the program that the process `pid` runs to end."""
