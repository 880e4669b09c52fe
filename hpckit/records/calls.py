"""An executor's pickles, in a folder that only its user can enter. Nothing here loads one.

    setup         what a worker does first
    pickles       functions and arguments, one after another
    index         for each call, the offset and the size of its function and of its arguments
    names         a line of JSON, [CALL, NAME], for each call whose function has another name than the one before
    refused       the errors of submissions that could not be pickled, each with the index of the next call
    cancelled     the indices of the calls that are not to begin
    NAME.replies  what one worker's Python has begun, and what came of each

Each file has one writer, who appends. A torn entry at its end is no entry.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import struct
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from enum import IntEnum
from pathlib import Path
from typing import BinaryIO, NamedTuple

from hpckit.model.errors import HpckitError
from hpckit.records import files
from hpckit.records.feed import Feed
from hpckit.records.layout import RunDir

_PLACES = struct.Struct("<4Q")
_CANCELLED = struct.Struct("<Q")
#: The call's index, the reply's kind, and the size of its pickle.
_REPLY = struct.Struct("<QBQ")

#: The offset and the size of a pickle.
Place = tuple[int, int]


class Kind(IntEnum):
    BEGAN = 1
    RETURNED = 2
    RAISED = 3
    #: The worker found it cancelled.
    SKIPPED = 4
    #: The initializer raised.
    BROKEN = 5


class Reply(NamedTuple):
    call: int
    kind: Kind
    pickle: bytes


@dataclass(frozen=True)
class Calls:
    run: RunDir

    def path(self, name: str) -> Path:
        return self.run.calls / name

    def append(self, name: str, *parts: bytes) -> None:
        """The file is closed each time, which makes a network filesystem show it to others."""
        with _open_to_append(self.path(name)) as file:
            file.writelines(parts)

    def check_private(self) -> None:
        """Whoever can write a pickle can run code as the user who loads it."""
        status = self.run.calls.stat()
        if status.st_uid != os.getuid():
            raise HpckitError("these calls belong to another user", "Look with `hpckit status`.", str(self.run.calls))
        if status.st_mode & 0o022:
            raise HpckitError("others may write to this folder", "Give it the mode 700.", str(self.run.calls))

    def places(self, call: int) -> tuple[Place, Place]:
        """Those of a call's function and of its arguments."""
        numbers = _PLACES.unpack(self.read("index", (call * _PLACES.size, _PLACES.size)))
        return numbers[:2], numbers[2:]

    def read(self, name: str, place: Place) -> bytes:
        with self.path(name).open("rb") as file:
            file.seek(place[0])
            data = file.read(place[1])
        if len(data) < place[1]:
            raise HpckitError("this file was cut short", "Submit the call again.", str(self.path(name)))
        return data

    def names(self) -> Iterator[tuple[int, str]]:
        """Each with the first call that it holds for. They are for display, so what cannot be read is left out."""
        with contextlib.suppress(OSError, ValueError, TypeError), self.path("names").open("rb") as file:
            for first, name in map(json.loads, file):
                yield int(first), str(name)

    def cancel(self, calls: Iterable[int]) -> None:
        self.append("cancelled", *map(_CANCELLED.pack, calls))

    def refusals(self) -> list[Reply]:
        return list(ReplyReader(self).read_file("refused")) if self.path("refused").exists() else []

    def reply(self, worker: str, call: int, kind: Kind, pickle: bytes = b"") -> None:
        self.append(f"{worker}.replies", _REPLY.pack(call, kind, len(pickle)), pickle)


class CallWriter:
    """Calls count only once they are published."""

    def __init__(self, run: RunDir, setup: bytes) -> None:
        self._calls = Calls(run)
        run.calls.mkdir(mode=0o700)
        self._calls.append("setup", setup)
        self._calls.append("cancelled")
        self._pickles = _open_to_append(self._calls.path("pickles"))
        self._index = _open_to_append(self._calls.path("index"))
        self._names = _open_to_append(self._calls.path("names"))
        self._last_name: str | None = None
        #: By digest.
        self._functions: dict[bytes, Place] = {}
        self._last_function = b""
        self._last_place: Place = (0, 0)
        self.count = 0
        self.published = 0

    def add_call(self, name: str, function: bytes, arguments: bytes) -> int:
        """Gives its index. A function is stored once."""
        if name != self._last_name:
            self._names.write(json.dumps([self.count, name]).encode() + b"\n")
            self._last_name = name
        if function is not self._last_function:
            digest = hashlib.sha256(function).digest()
            if digest not in self._functions:
                self._functions[digest] = self._add(function)
            self._last_function, self._last_place = function, self._functions[digest]
        self._index.write(_PLACES.pack(*self._last_place, *self._add(arguments)))
        self.count += 1
        return self.count - 1

    def add_refusal(self, pickle: bytes) -> None:
        self._calls.append("refused", _REPLY.pack(self.count, Kind.RAISED, len(pickle)), pickle)

    def publish(self) -> None:
        if self.published == self.count:
            return
        for file in (self._pickles, self._index):
            file.flush()
            os.fsync(file.fileno())
        self._names.flush()
        files.publish(self._calls.run.feed, Feed(self.count))
        self.published = self.count

    def close(self) -> None:
        for file in (self._pickles, self._index, self._names):
            with contextlib.suppress(OSError):  # all that counts was flushed as it was published
                file.close()

    def _add(self, pickle: bytes) -> Place:
        offset = self._pickles.tell()
        self._pickles.write(pickle)
        return offset, len(pickle)


class CancelReader:
    def __init__(self, calls: Calls) -> None:
        self._path = calls.path("cancelled")
        self._length = 0
        self._found: set[int] = set()

    def read(self) -> set[int]:
        with self._path.open("rb", buffering=0) as file:
            file.seek(self._length)
            data = file.read()
        whole = data[: len(data) - len(data) % _CANCELLED.size]
        self._found.update(call for (call,) in _CANCELLED.iter_unpack(whole))
        self._length += len(whole)
        return self._found


class ReplyReader:
    def __init__(self, calls: Calls) -> None:
        self._calls = calls
        self._lengths: dict[str, int] = {}

    def read(self) -> Iterator[Reply]:
        """Those that are new."""
        for name in os.listdir(self._calls.run.calls):
            if name.endswith(".replies"):
                yield from self.read_file(name)

    def read_file(self, name: str) -> Iterator[Reply]:
        with self._calls.path(name).open("rb") as file:
            size = os.fstat(file.fileno()).st_size
            offset = file.seek(self._lengths.get(name, 0))
            while offset + _REPLY.size <= size:
                call, kind, length = _REPLY.unpack(file.read(_REPLY.size))
                offset += _REPLY.size + length
                if offset > size or kind == 0:  # a network filesystem shows zeros for what has yet to arrive
                    return
                self._lengths[name] = offset
                yield Reply(call, Kind(kind), file.read(length))


def _open_to_append(path: Path) -> BinaryIO:
    return open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600), "ab")
