"""Ranges of bytes from a file, here or at a URL."""

from __future__ import annotations

import contextlib
import io
import os
import stat
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import lru_cache, partial
from typing import IO, Any

import xxhash

from hpckit.model.errors import InputError
from hpckit.model.params import is_url
from hpckit.model.units import MIB
from hpckit.store.locations import filesystem_of, is_web, request, version_of

#: Fills a buffer from an offset.
Fill = Callable[[int, memoryview], None]

_REQUEST = 8 * MIB
_PAGE = MIB // 4


@dataclass(frozen=True)
class File:
    path: str
    size: int
    #: Changes when the file does.
    version: str = ""
    #: None for a file on this machine.
    filesystem: Any = field(default=None, compare=False)
    #: Whether it is one of a pattern's files. If so it stands for itself, and not for a set that it belongs to.
    in_pattern: bool = False

    @property
    def name(self) -> str:
        path = self.path.partition("?")[0] if is_web(self.path) else self.path
        return path.rpartition("/")[2]

    @property
    def suffix(self) -> str:
        """In lower case, with its dot."""
        return os.path.splitext(self.name)[1].lower()

    @property
    def seek(self) -> int:
        """The bytes that could be read in the time that it takes to start a read."""
        return 32 * 1024 if self.filesystem is None else 4 * MIB

    def require(self, size: int) -> None:
        if size > self.size:
            cause = f"the file is cut short: it has {self.size:,} bytes, and its header describes {size:,}"
            raise InputError(cause, "Copy or download it again.")

    @contextlib.contextmanager
    def opened(self) -> Iterator[Fill]:
        if self.filesystem is not None:
            yield self._fetch
            return
        descriptor = os.open(self.path, os.O_RDONLY)
        try:
            yield partial(_fill, descriptor)
        finally:
            os.close(descriptor)

    def read(self, offset: int, size: int) -> bytes:
        self.require(offset + size)
        with self.opened() as fill:
            fill(offset, memoryview(data := bytearray(size)))
        return bytes(data)

    def stream(self) -> IO[bytes]:
        """For headers, and for libraries that want a file."""
        return open(self.path, "rb") if self.filesystem is None else io.BufferedReader(_Pages(self))

    def _fetch(self, offset: int, into: memoryview) -> None:
        most = _REQUEST

        def attempt() -> bytes:
            nonlocal most
            size = min(most, len(into))
            # A link that breaks after so many bytes is asked for fewer.
            most, before = max(size // 4, 1), most
            data: bytes = self.filesystem.cat_file(self.path, start=offset, end=offset + size)
            if len(data) != size:
                raise ConnectionError(f"the server sent {len(data):,} bytes where {size:,} were asked for")
            most = before
            return data

        while len(into):
            data = request(self.filesystem, attempt)
            into[: len(data)] = data
            offset, into = offset + len(data), into[len(data) :]


def _fill(descriptor: int, offset: int, into: memoryview) -> None:
    while len(into):
        if not (count := os.preadv(descriptor, [into], offset)):
            raise InputError("the file ends too soon", "Stage it once it is complete, or copy it again.")
        offset, into = offset + count, into[count:]


def find_file(location: str) -> File | None:
    """None if it is a folder. A file at a URL that does not tell its size has the size -1."""
    if not is_url(location):
        status = os.stat(location)
        if not stat.S_ISDIR(status.st_mode) and not stat.S_ISREG(status.st_mode):
            raise InputError("this is a pipe or a device, which cannot be read in parts", "Save it as a file first.")
        return None if stat.S_ISDIR(status.st_mode) else File(location, status.st_size, str(status.st_mtime_ns))
    filesystem, path = filesystem_of(location)
    info = request(filesystem, lambda: filesystem.info(path))
    if info["type"] == "directory":
        return None
    size = -1 if info["size"] is None else info["size"]
    return File(path, size, version_of(info), filesystem)


def stamp(file: File) -> str:
    """Where a server tells no version, the file's two ends stand in for one."""
    if file.version or not has_ranges(file):
        return f"{file.size} {file.version}"
    ends = (file.read(offset, min(_PAGE, file.size)) for offset in (0, max(file.size - _PAGE, 0)))
    return f"{file.size} {xxhash.xxh3_64_hexdigest(b''.join(ends))}"


def has_ranges(file: File) -> bool:
    """A plain web server ignores a request for a range, and that shows only when one is tried."""

    def probe() -> bool:
        with file.filesystem.open(file.path, "rb", size=file.size, cache_type="none") as remote:
            try:
                remote.seek(file.size - 1)
                return len(remote.read(1)) == 1
            except ValueError:
                return False

    return file.size > 1 and request(file.filesystem, probe) if is_web(file.path) else file.size >= 0


class _Pages(io.RawIOBase):
    """A remote file, with its small reads served from a few cached pages."""

    def __init__(self, file: File) -> None:
        self._file, self._at = file, 0
        self._page = lru_cache(32)(lambda n: file.read(n * _PAGE, min(_PAGE, file.size - n * _PAGE)))

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self._at = offset + (0, self._at, self._file.size)[whence]
        return self._at

    def readinto(self, buffer: Any) -> int:
        into = memoryview(buffer).cast("B")[: max(self._file.size - self._at, 0)]
        if len(into) >= _PAGE:
            with self._file.opened() as fill:
                fill(self._at, into)
        elif len(into):
            number, start = divmod(self._at, _PAGE)
            into = into[: _PAGE - start]
            into[:] = self._page(number)[start : start + len(into)]
        self._at += len(into)
        return len(into)
