"""The filesystem under a destination: its kind, the room that space and quotas leave, and Lustre's striping."""

from __future__ import annotations

import os
import re
import shutil
import subprocess
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from hpckit.model.errors import InputError
from hpckit.model.units import MIB
from hpckit.store.layout import SHARD_BYTES

MOUNTS = Path("/proc/self/mounts")
_GPFS_TOOLS = "/usr/lpp/mmfs/bin"


@dataclass(frozen=True)
class Striping:
    count: int | None = None
    size: int | None = None


@dataclass(frozen=True)
class Room:
    """What one limit leaves. None where it sets no bound."""

    limit: str
    bytes: int | None
    files: int | None


@dataclass(frozen=True)
class Filesystem:
    #: lustre, gpfs, or whatever else the kernel calls it.
    kind: str
    #: The nearest folder of the destination that exists.
    folder: Path
    device: str = ""

    @property
    def parallel(self) -> bool:
        return self.kind in ("lustre", "gpfs")

    @property
    def shard_bytes(self) -> int:
        """Opening a file costs far more on a parallel filesystem, and quotas count files."""
        return 256 * MIB if self.parallel else SHARD_BYTES

    def striping(self, asked: Striping) -> Striping | None:
        """What to set. A centre's own default is usually best, so that is nothing unless something was asked for."""
        return asked if asked != Striping() and self.kind == "lustre" else None


def find_filesystem(path: Path) -> Filesystem:
    folder = next(folder for folder in path.parents if folder.exists()).resolve()
    device, kind, depth = "", "unknown", -1
    for line in MOUNTS.read_text(errors="surrogateescape").splitlines() if MOUNTS.exists() else ():
        name, escaped, mounted, *_ = line.split(" ")
        point = re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), escaped)
        if len(point) >= depth and folder.is_relative_to(point):
            device, kind, depth = name, mounted, len(point)
    # A container or a forwarding layer may mount Lustre under another name.
    if kind not in ("lustre", "gpfs") and "stripe" in _ask("lfs", "getstripe", "-d", str(folder)):
        kind = "lustre"
    return Filesystem(kind, folder, device)


def rooms(filesystem: Filesystem) -> list[Room]:
    """A quota that cannot be read sets no bound: a full disk is still survived."""
    status = os.statvfs(filesystem.folder)
    free = status.f_bavail * status.f_frsize if status.f_blocks else None
    found = [Room("the filesystem", free, status.f_favail if status.f_files else None)]
    if filesystem.kind == "lustre":
        found += _lustre_quotas(filesystem.folder)
    elif filesystem.kind == "gpfs":
        found += _gpfs_quotas(filesystem)
    return found


def _lustre_quotas(folder: Path) -> Iterator[Room]:
    project = re.match(r"\s*([1-9]\d*)\s+P\s", _ask("lfs", "project", "-d", str(folder)))
    owners = [("your", "-u", os.getuid()), ("the group's", "-g", _group(folder))]
    for whose, flag, number in [*owners, *([("the project's", "-p", int(project[1]))] if project else [])]:
        # The mount's name, then used, soft limit, hard limit and grace, for KiB and again for files.
        answer = _ask("lfs", "quota", "-q", flag, str(number), str(folder))
        if match := re.search(r"\s(\d+)\*?\s+(\d+)\s+(\d+)\s+(\S+)\s+(\d+)\*?\s+(\d+)\s+(\d+)\s+(\S+)", answer):
            fields = match.groups()
            yield Room(f"{whose} quota", _left(fields[:4], 1024), _left(fields[4:]))


def _gpfs_quotas(filesystem: Filesystem) -> Iterator[Room]:
    device = filesystem.device.removeprefix("/dev/")
    named = re.search(r"fileset name:\s*(\S+)", _ask("mmlsattr", "-L", str(filesystem.folder)))
    fileset = named[1] if named else "root"
    owners = (
        ("your", "-u", os.getuid()),
        ("the group's", "-g", _group(filesystem.folder)),
        ("the fileset's", "-j", fileset),
    )
    for whose, flag, name in owners:
        lines = [line.split(":") for line in _ask("mmlsquota", flag, str(name), "-Y", device).splitlines()]
        header = next((line for line in lines if "HEADER" in line), [])
        for row in (dict(zip(header, line, strict=False)) for line in lines if line != header):
            if row.get("blockUsage", "").isdigit() and row.get("filesetname", "") in ("", fileset):
                space, files = (
                    [row.get(f"{kind}{part}", "0") for part in ("Usage", "Quota", "Limit", "Grace")]
                    for kind in ("block", "files")
                )
                yield Room(f"{whose} quota", _left(space, 1024), _left(files))


def _left(quota: Sequence[str], unit: int = 1) -> int | None:
    """A soft limit binds only once its grace has run out. Lustre then says `none`, and GPFS `expired`."""
    used, soft, hard, grace = quota
    expired = grace in ("none", "expired") and 0 < int(soft) < int(used)
    limit = int(soft) if expired else int(hard)
    return max(limit - int(used), 0) * unit if limit else None


def _group(folder: Path) -> int:
    """The group that new files here are charged to."""
    status = folder.stat()
    return status.st_gid if status.st_mode & 0o2000 else os.getegid()


def set_striping(folder: Path, striping: Striping) -> None:
    """Files inherit it from their folder as they are made, and it cannot be changed afterwards."""
    count = ["-c", str(striping.count)] if striping.count else []
    size = ["-S", str(striping.size)] if striping.size else []
    command = ["lfs", "setstripe", *count, *size, str(folder)]
    try:
        done = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=120, check=False)
        said = (done.stderr.strip() or f"exit code {done.returncode}") if done.returncode else ""
    except (OSError, subprocess.TimeoutExpired) as error:
        said = str(error)
    if said:
        remedy = "Change stripe_count and stripe_size, or give neither."
        raise InputError(f"`{' '.join(command[:-1])}` failed: {said}", remedy, str(folder))


def _ask(tool: str, *words: str) -> str:
    """What a filesystem's own tool prints; nothing if it is absent, fails or hangs."""
    if (program := shutil.which(tool) or shutil.which(tool, path=_GPFS_TOOLS)) is None:
        return ""
    try:
        done = subprocess.run(
            [program, *words], capture_output=True, text=True, errors="replace", timeout=20, check=False
        )
    except (OSError, subprocess.TimeoutExpired):
        return ""
    return "" if done.returncode else done.stdout
