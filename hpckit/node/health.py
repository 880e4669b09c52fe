"""Signs that a node, and not the task, is at fault, or that memory ran out."""

from __future__ import annotations

import re
import subprocess
from functools import cache
from pathlib import Path

CHECK_TIMEOUT = 120


def gpu_fault(check: str) -> str | None:
    """Run the site's GPU check, and give what it said if it failed."""
    try:
        result = subprocess.run(
            ["bash", "-c", check], capture_output=True, text=True, timeout=CHECK_TIMEOUT, check=False
        )
    except subprocess.TimeoutExpired:
        return f"it hung for {CHECK_TIMEOUT} s"
    said = (result.stderr.strip() or result.stdout.strip()).splitlines()[-1:]
    return "".join(said) or f"exit code {result.returncode}" if result.returncode else None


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
