"""What a store adds to `system.durable`: checksums, folders that are replaced whole, and errors in words."""

from __future__ import annotations

import contextlib
import errno
import os
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path

import xxhash

from hpckit.model.errors import HpckitError
from hpckit.model.units import MIB
from hpckit.store.manifest import FileRecord
from hpckit.system.durable import TemporaryFile, is_disk_full

_WRITE_BEHIND = 8 * MIB


class Unsynced(TemporaryFile):
    """A file that is written but has no name yet. Syncing is a step of its own, since it needs no CPU."""

    record: FileRecord


def write_unsynced(folder: Path, key: str, pieces: Iterable[bytes]) -> Unsynced:
    target = folder / key
    target.parent.mkdir(parents=True, exist_ok=True)
    written = Unsynced(target)
    checksum, size, sent = xxhash.xxh3_128(), 0, 0
    try:
        for piece in pieces:
            checksum.update(piece)
            size += written.file.write(piece)
            if size - sent >= _WRITE_BEHIND and hasattr(os, "posix_fadvise"):
                # This sets the disk going while the rest is encoded, and leaves little for the sync to wait for.
                # What has reached the disk leaves the page cache, so a large store does not flood it.
                os.posix_fadvise(written.file.fileno(), 0, size, os.POSIX_FADV_DONTNEED)
                sent = size
    except BaseException:
        written.discard()
        raise
    written.record = FileRecord(key, size, checksum.hexdigest())
    return written


def write_file(folder: Path, key: str, pieces: Iterable[bytes]) -> FileRecord:
    written = write_unsynced(folder, key, pieces)
    try:
        written.sync()
        written.rename()
    finally:
        written.discard()
    return written.record


def record_of(key: str, pieces: Iterable[bytes]) -> FileRecord:
    checksum, size = xxhash.xxh3_128(), 0
    for piece in pieces:
        checksum.update(piece)
        size += len(piece)
    return FileRecord(key, size, checksum.hexdigest())


def copy_file(file: Path, target: Path) -> None:
    with file.open("rb") as stream:
        write_file(target.parent, target.name, iter(lambda: stream.read(4 * MIB), b""))


def link_or_copy(file: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    target.unlink(missing_ok=True)
    try:
        os.link(file, target)
    except OSError:  # some filesystems have no hard links
        copy_file(file, target)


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
        first = "Free some space or quota" if is_disk_full(error) else "Check the path and its permissions"
        cause = f"cannot write {error.filename or 'the store'}: {error.strerror or error}"
        raise HpckitError(cause, f"{first}, then run this again.", str(path)) from None
