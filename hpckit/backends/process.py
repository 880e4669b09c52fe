"""Names a process, so that another one can tell later whether it still lives."""

from __future__ import annotations

import os
from pathlib import Path


def identify(pid: int | None = None) -> str:
    pid = pid or os.getpid()
    return f"{os.uname().nodename}:{pid}:{_birth(pid) or ''}"


def pid_of(identity: str) -> int:
    return int(identity.rsplit(":", 2)[1])


def lives(identity: str) -> bool | None:
    """None for a process on another host."""
    host, pid, birth = identity.rsplit(":", 2)
    return _birth(int(pid)) == birth if host == os.uname().nodename else None


def _birth(pid: int) -> str | None:
    """The process's start time, which tells it from a later one with the same id; None if it has ended."""
    try:
        if not os.path.exists("/proc/self/stat"):
            os.kill(pid, 0)
            return ""
        fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    except OSError:
        return None
    return None if fields[0] == b"Z" else fields[19].decode()
