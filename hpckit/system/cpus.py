"""The CPUs that this process may use."""

from __future__ import annotations

import os


def usable_cpus() -> int:
    """How many CPUs this process may run on. In a Slurm job that is often fewer than the node has.

    A task's own share of them is `ctx.cpus`.

    Example:
        pool = ThreadPoolExecutor(hpckit.usable_cpus())
    """
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1
