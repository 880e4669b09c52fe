"""Signs that memory ran out."""

from __future__ import annotations

import re
from functools import cache
from pathlib import Path


@cache
def oom_counter(proc: Path = Path("/proc/self")) -> Path | None:
    """The file that counts the out-of-memory kills in this process's Slurm cgroup, of either version."""
    try:
        groups = [line.split(":", 2) for line in (proc / "cgroup").read_text().splitlines()]
        mounts = [line.split() for line in (proc / "mountinfo").read_text().splitlines()]
    except OSError:
        return None
    for _, controllers, group in groups:
        if "slurm" not in group or (controllers and "memory" not in controllers.split(",")):
            continue
        for mount in mounts:
            root, point, kind, options = mount[3], mount[4], mount[-3], mount[-1].split(",")
            if (kind == "cgroup" and "memory" in options if controllers else kind == "cgroup2") and group.startswith(
                root
            ):
                file = Path(
                    point,
                    group.removeprefix(root).lstrip("/"),
                    "memory.oom_control" if controllers else "memory.events",
                )
                if file.exists():
                    return file
    return None


def oom_kills(counter: Path | None) -> int:
    match = re.search(r"^oom_kill (\d+)", counter.read_text(), re.MULTILINE) if counter else None
    return int(match[1]) if match else 0
