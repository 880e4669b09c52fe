"""Files and folders that are whole or absent, whenever their writer is killed or their machine fails."""

from __future__ import annotations

import contextlib
import errno
import os
import shutil
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import xxhash

from hpckit.model.errors import HpckitError
from hpckit.model.units import MIB
from hpckit.store.manifest import FileRecord

_WRITE_BEHIND = 8 * MIB


@dataclass(frozen=True)
class Unsynced:
    """A file that is written but has no name yet. Syncing is a step of its own, since it needs no CPU."""

    file: IO[bytes]
    target: Path
    record: FileRecord

    def sync(self) -> None:
        self.file.flush()
        os.fsync(self.file.fileno())
        self.file.close()

    def rename(self, target: Path | None = None) -> None:
        os.replace(self.file.name, target or self.target)

    def discard(self) -> None:
        """Harmless after a rename."""
        _discard(self.file)


def write_unsynced(folder: Path, key: str, pieces: Iterable[bytes]) -> Unsynced:
    target = folder / key
    target.parent.mkdir(parents=True, exist_ok=True)
    file = target.with_name(f".{target.name}.{os.urandom(4).hex()}.tmp").open("xb")
    checksum, size, sent = xxhash.xxh3_128(), 0, 0
    try:
        for piece in pieces:
            checksum.update(piece)
            size += file.write(piece)
            if size - sent >= _WRITE_BEHIND and hasattr(os, "posix_fadvise"):
                # This sets the disk going while the rest is encoded, and leaves little for the sync to wait for.
                # What has reached the disk leaves the page cache, so a large store does not flood it.
                os.posix_fadvise(file.fileno(), 0, size, os.POSIX_FADV_DONTNEED)
                sent = size
    except BaseException:
        _discard(file)
        raise
    return Unsynced(file, target, FileRecord(key, size, checksum.hexdigest()))


def write_file(folder: Path, key: str, pieces: Iterable[bytes]) -> FileRecord:
    written = write_unsynced(folder, key, pieces)
    try:
        written.sync()
        written.rename()
    finally:
        written.discard()
    return written.record


def copy_file(file: Path, target: Path) -> None:
    with file.open("rb") as stream:
        write_file(target.parent, target.name, iter(lambda: stream.read(4 * MIB), b""))


def _discard(file: IO[bytes]) -> None:
    with contextlib.suppress(OSError):  # closing flushes, which a full disk refuses again
        file.close()
    Path(file.name).unlink(missing_ok=True)


def remove_temporaries(folder: Path) -> None:
    for file in folder.rglob(".*.????????.tmp"):
        file.unlink(missing_ok=True)


def folders_of(root: Path, keys: Iterable[str]) -> set[Path]:
    return {root / folder for key in keys for folder in Path(key).parents}


def sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # some network filesystems sync no folder
            raise
    finally:
        os.close(descriptor)


def replace_folder(new: Path, path: Path) -> None:
    """What stood at `path` is removed only once `new` stands there."""
    restore(path)
    if os.path.lexists(path):
        path.rename(_set_aside(path))
    try:
        new.rename(path)
        sync_folder(path.parent)
    finally:
        restore(path)


def restore(path: Path) -> None:
    """Settle a replacement that was cut short."""
    old = _set_aside(path)
    if os.path.lexists(path):
        remove(old)
    elif os.path.lexists(old):
        old.rename(path)


def _set_aside(path: Path) -> Path:
    return path.with_name(f"{path.name}.hpckit-replaced")


def remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    """Put a failure of the destination's filesystem in words."""
    try:
        yield
    except OSError as error:
        full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        first = "Free some space or quota" if full else "Check the path and its permissions"
        cause = f"cannot write {error.filename or 'the store'}: {error.strerror or error}"
        raise HpckitError(cause, f"{first}, then run this again.", str(path)) from None
