"""Files that are whole or absent, whenever their writer is killed or their machine fails.

Each is written under a temporary name, synced, and only then given its own. Lustre can show a name before the bytes
behind it, so a file that was not synced first may be empty after a node's crash.
"""

from __future__ import annotations

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO


class TemporaryFile:
    """A new file beside `target`, for a writer that takes the steps itself: write to `file`, `sync`, `rename`.

    Call `discard` in the end, whatever happened.
    """

    def __init__(self, target: Path, mode: int = 0o666) -> None:
        self.target = target
        self.path = target.parent / f".{os.urandom(8).hex()}.tmp"
        self.file = _open_new(self.path, mode)

    def sync(self) -> None:
        """Wait until the bytes are on the disk, and close the file."""
        _sync(self.file)
        self.file.close()

    def rename(self, target: Path | None = None) -> None:
        """Give the file its name, or else the name `target`."""
        self.file.close()
        os.replace(self.path, target or self.target)

    def discard(self) -> None:
        """Harmless after a rename."""
        with suppress(OSError):  # closing flushes, which a full disk refuses again
            self.file.close()
        self.path.unlink(missing_ok=True)


def write(path: Path, data: bytes, *, mode: int = 0o666, sync: bool = True) -> None:
    """Write or replace a file. A reader sees the old one or the new one, whole.

    Leave `sync` on, unless the file is soon written again and its readers can do without it.
    """
    with _temporary(path, data, mode, sync) as temporary:
        temporary.rename()


def create(path: Path, data: bytes) -> bool:
    """Write a file unless one is there. Of any number of racing callers, exactly one gets True."""
    with _temporary(path, data, 0o666, sync=True) as temporary:
        try:
            os.link(temporary.path, path)
        except FileExistsError:
            # NFS may repeat a link whose reply was lost, and then report our own file as a rival's.
            return os.stat(temporary.path).st_nlink == 2
        except OSError as error:
            if error.errno not in (errno.EPERM, errno.ENOTSUP, errno.ENOSYS):
                raise
            return _create_without_links(path, data)
    return True


@contextmanager
def atomic_write(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Give a path to write to, which is synced and replaces `path` when the block ends without an error.

    The draft always has the same name, so that killed writers do not pile drafts up. One process at a time may
    therefore write `path`.

    Args:
        path: the file to make or replace.

    Example:
        with hpckit.atomic_write("model.pt") as draft:
            torch.save(model, draft)
    """
    target = Path(path)
    draft = target.with_name(f".{target.name}.partial")
    draft.unlink(missing_ok=True)
    try:
        yield draft
        sync_file(draft)
        os.replace(draft, target)
    finally:
        draft.unlink(missing_ok=True)


def sync_file(path: str | os.PathLike[str]) -> None:
    """Wait until a file that another writer has closed is on the disk."""
    with open(path, "rb") as file:
        _sync(file)


def remove_temporaries(folder: Path) -> None:
    """Remove each `TemporaryFile` that a killed writer left anywhere below `folder`."""
    for file in folder.rglob(".*????????.tmp"):
        file.unlink(missing_ok=True)


def is_disk_full(error: OSError) -> bool:
    return error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


@contextmanager
def _temporary(target: Path, data: bytes, mode: int, sync: bool) -> Iterator[TemporaryFile]:
    temporary = TemporaryFile(target, mode)
    try:
        temporary.file.write(data)
        if sync:
            temporary.sync()
        yield temporary
    finally:
        temporary.discard()


def _create_without_links(path: Path, data: bytes) -> bool:
    """The file is empty for a moment."""
    try:
        with _open_new(path, 0o666) as file:
            file.write(data)
            _sync(file)
    except FileExistsError:
        return False
    return True


def _open_new(path: Path, mode: int) -> BinaryIO:
    return open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb")


def _sync(file: BinaryIO) -> None:
    file.flush()
    os.fsync(file.fileno())
