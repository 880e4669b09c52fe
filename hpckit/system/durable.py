"""Files that are whole or absent, whenever their writer is killed or their machine fails.

Each is written under a temporary name, synced, and only then given its own. Lustre can show a name before the bytes
behind it, so a file that was not synced first may be empty after a node's crash.
"""

from __future__ import annotations

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


def write(path: Path, data: bytes, *, mode: int = 0o666, sync: bool = True) -> None:
    """Write or replace a file. A reader sees the old one or the new one, whole.

    Leave `sync` on, unless the file is soon written again and its readers can do without it.
    """
    with _temporary(path, data, mode, sync) as temporary:
        os.replace(temporary, path)


def create(path: Path, data: bytes) -> bool:
    """Write a file unless one is there. Of any number of racing callers, exactly one gets True."""
    with _temporary(path, data, 0o666, sync=True) as temporary:
        try:
            os.link(temporary, path)
        except FileExistsError:
            # NFS may repeat a link whose reply was lost, and then report our own file as a rival's.
            return os.stat(temporary).st_nlink == 2
        except OSError as error:
            if error.errno not in (errno.EPERM, errno.ENOTSUP, errno.ENOSYS):
                raise
            return _create_without_links(path, data)
    return True


def is_disk_full(error: OSError) -> bool:
    return error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


@contextmanager
def _temporary(beside: Path, data: bytes, mode: int, sync: bool) -> Iterator[Path]:
    temporary = beside.with_name(f".{os.urandom(8).hex()}.tmp")
    try:
        _write_new(temporary, data, mode, sync)
        yield temporary
    finally:
        temporary.unlink(missing_ok=True)


def _create_without_links(path: Path, data: bytes) -> bool:
    """The file is empty for a moment."""
    try:
        _write_new(path, data, 0o666, sync=True)
    except FileExistsError:
        return False
    return True


def _write_new(path: Path, data: bytes, mode: int, sync: bool) -> None:
    with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
        file.write(data)
        if sync:
            file.flush()
            os.fsync(file.fileno())
