"""The processes below one, and which of them a signal is meant for."""

from __future__ import annotations

import contextlib
import os
import signal
from collections.abc import Collection, Iterator

import psutil

from hpckit.node.signals import WAITER, send

_TORCHRUN = ("torchrun", "torch.distributed.run", "torch.distributed.launch")


def children_of(pid: int, but: Collection[int] = ()) -> list[psutil.Process]:
    """Those that still run."""
    with contextlib.suppress(psutil.Error):
        return [child for child in psutil.Process(pid).children() if child.pid not in but and is_running(child)]
    return []


def walk(process: psutil.Process, with_helpers: bool = True) -> Iterator[psutil.Process]:
    """A process and all below it, parents first.

    Args:
        with_helpers: if False, without what a Python has started, such as the workers of a data loader.
    """
    yield process
    if with_helpers or not is_python(process) or _is_torchrun(process):
        for child in children_of(process.pid):
            yield from walk(child, with_helpers)


def warn(pid: int, number: int, with_helpers: bool = True) -> None:
    """Signal a program, with all that it has started, since bash passes no signal on.

    torchrun would die of it before its workers have saved. So it is passed over, and they get the signal.
    """
    for process in list(_to_warn(pid, with_helpers)):
        send(process, number)


def kill_all_below(pid: int, but: Collection[int] = ()) -> bool:
    """Gives True if there was any."""
    found = [process for child in children_of(pid, but) for process in walk(child)]
    for process in found:
        send(process.pid, signal.SIGKILL)
    return bool(found)


def is_python(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.Error):
        if process.name() == WAITER:
            return False
        return os.path.basename(process.exe()).startswith("python")
    return False


def is_program_in_python(process: psutil.Process) -> bool:
    return is_python(process) and not _is_torchrun(process)


def _to_warn(pid: int, with_helpers: bool) -> Iterator[int]:
    try:
        process = psutil.Process(pid)
    except psutil.Error:
        return
    if _is_torchrun(process):
        with_helpers = False
    else:
        yield pid
        if is_python(process) and not with_helpers:
            return
    for child in children_of(pid):
        yield from _to_warn(child.pid, with_helpers)


def _is_torchrun(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.Error):
        return is_python(process) and any(os.path.basename(word) in _TORCHRUN for word in process.cmdline()[:4])
    return False


def is_running(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.Error):
        return process.status() != psutil.STATUS_ZOMBIE
    return False
