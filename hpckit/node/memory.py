"""How much more memory this process may take."""

from __future__ import annotations

import os
from contextlib import suppress
from pathlib import Path

from hpckit.model.units import MIB


def free_memory(cgroups: Path = Path("/sys/fs/cgroup"), proc: Path = Path("/proc/self")) -> int:
    """Bytes: the least of what the node has free, what Slurm granted, and the limits of this process's cgroups."""
    import psutil

    limits = [MIB * int(os.environ.get("SLURM_MEM_PER_NODE") or 0)]
    with suppress(OSError):
        for _, controllers, group in (line.split(":", 2) for line in (proc / "cgroup").read_text().splitlines()):
            if not controllers or "memory" in controllers.split(","):
                top, name = (cgroups / "memory", "memory.limit_in_bytes") if controllers else (cgroups, "memory.max")
                own = Path(group.lstrip("/"))
                files = (top / folder / name for folder in (own, *own.parents))
                limits += [int(text) for file in files if file.exists() and (text := file.read_text().strip()) != "max"]
    used = psutil.Process().memory_info().rss
    return max(min([psutil.virtual_memory().available, *(limit - used for limit in limits if limit)]), 0)
