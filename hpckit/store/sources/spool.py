"""Local, plain copies of the files that cannot be read in parts where they lie."""

from __future__ import annotations

import bz2
import gzip
import lzma
import os
import shutil
import zlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, Any

from hpckit.model.errors import InputError
from hpckit.model.units import MIB
from hpckit.store import durable
from hpckit.store.locations import is_web, request
from hpckit.store.sources.files import File

_PIECE = 4 * MIB


@dataclass(frozen=True)
class Compression:
    magic: bytes
    suffix: str
    open: Callable[[IO[bytes]], Any]


_COMPRESSIONS = (
    Compression(b"\x1f\x8b\x08", ".gz", gzip.open),
    Compression(b"BZh", ".bz2", bz2.open),
    Compression(b"\xfd7zXZ", ".xz", lzma.open),
)


def compression_of(head: bytes) -> Compression | None:
    return next((kind for kind in _COMPRESSIONS if head.startswith(kind.magic)), None)


def download(file: File, spool: Path) -> File:
    copy = _place(spool, file.name)

    def attempt() -> None:
        with file.filesystem.open(file.path, "rb", block_size=0) as stream, copy.open("wb") as out:
            shutil.copyfileobj(stream, out, _PIECE)
        if file.size not in (-1, copy.stat().st_size):
            raise ConnectionError(f"the server sent {copy.stat().st_size:,} of {file.size:,} bytes")

    with durable.writing(spool):
        if is_web(file.path):  # the server may give no ranges
            request(file.filesystem, attempt)
        else:
            with file.stream() as stream, copy.open("wb") as out:
                shutil.copyfileobj(stream, out, _PIECE)
    return _copy_of(file, copy)


def unpack(file: File, kind: Compression, spool: Path) -> File:
    """A compressed stream can be read only from its start, so it is unpacked once, a piece at a time."""
    copy = _place(spool, file.name.removesuffix(kind.suffix))

    def piece(stream: IO[bytes]) -> bytes:
        try:
            return stream.read(_PIECE)
        except (EOFError, OSError, zlib.error, lzma.LZMAError) as error:
            raise InputError(f"the file is damaged or cut short: {error}", "Copy or download it again.") from None

    with file.stream() as packed, kind.open(packed) as stream, durable.writing(spool), copy.open("wb") as out:
        while data := piece(stream):
            out.write(data)
    return _copy_of(file, copy)


def _place(spool: Path, name: str) -> Path:
    """The copy keeps the name, by which some libraries know a format."""
    folder = spool / os.urandom(8).hex()
    with durable.writing(spool):
        folder.mkdir(parents=True)
    return folder / (name.strip(".")[-60:] or "source")


def _copy_of(file: File, copy: Path) -> File:
    status = copy.stat()
    return replace(file, path=str(copy), size=status.st_size, version=str(status.st_mtime_ns), filesystem=None)
