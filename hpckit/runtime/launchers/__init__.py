"""The ways to start a task's processes. Each value of `launch` is a file here."""

from __future__ import annotations

from hpckit.runtime.launchers.base import Launcher
from hpckit.runtime.launchers.dask import Dask
from hpckit.runtime.launchers.ranks import Ranks
from hpckit.runtime.launchers.single import Single
from hpckit.runtime.launchers.torch import Torch
from hpckit.runtime.task import Task

_LAUNCHERS: dict[str, Launcher] = {"single": Single(), "ranks": Ranks(), "torch": Torch(), "dask": Dask()}


def launcher_of(task: Task) -> Launcher:
    return _LAUNCHERS[task.batch.shape.launch]
