"""A worker's journal: one line of JSON for each thing that it does. It alone appends, and a torn line is no record.

["h", NODES, TIME]                              where it runs, and since when
["r", FIRST, STOP]                              it has claimed these positions, and takes them in order
["s", POSITION, TIME, LOG]                      a start, and how long its log was then
["o", POSITION, TIME, ENDED, LOG, LOG_END, ...] a success that made no file, with its value and its Python
["e", POSITION, TIME, LOG, LOG_END, END]        any other end
["k", FIRST, STOP, TIME]                        it leaves, and gives these positions back
"""

from __future__ import annotations

import json
import os
import re
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from hpckit.records import files, spans
from hpckit.records.attempt import End, Outcome

#: Seconds for which a line may wait in the node's cache.
SYNC_INTERVAL = 1.0
_BLOCK = 4 << 20
#: For a reader that goes through the journals of all workers side by side.
_SMALL_BLOCK = 32 << 10
_SUCCESS_LINE = re.compile(rb'^\["o",.*\]$', re.MULTILINE)
#: A success whose line is sound as far as its value. A crash leaves zero bytes where it lost a part of a file.
_SOUND_SUCCESS = re.compile(rb'\n\["o",\d+,[\d.]+,[\d.]+,\d+,\d+,[^\0\n]*\](?=\n)')
_EVERY_LINE = re.compile(rb'^\["[hroek]",.*\]$', re.MULTILINE)
_RARE_LINE = re.compile(rb'\n(\["[hrek]",.*\])(?=\n)')
_encode = json.JSONEncoder(separators=(",", ":")).encode


@dataclass(frozen=True)
class RangeClaim:
    """A worker's claim on the positions from the one that names this record. The next claim begins at `stop`."""

    stop: int
    worker: str


@dataclass
class Journal:
    """What has been read of one. If it is `folded`, successes that made no file are counted and not kept."""

    folded: bool = False
    #: The positions whose successes are kept even so.
    focus: tuple[int, ...] = ()
    #: In bytes.
    length: int = 0
    nodes: tuple[str, ...] = ()
    began: float = 0.0
    ranges: tuple[tuple[int, ...], ...] = ()
    returned: tuple[tuple[float, ...], ...] = ()
    #: The lines of the ends, and that of a start which has no end yet.
    ends: list[Any] = field(default_factory=list)
    running: Any = None
    #: The position after the last one that it has ended or given back, and when that was.
    reached: int = 0
    time: float = 0.0
    last_ended: int = -1
    #: If it is folded, the passed positions that have no end: those given up or back, and those of damaged lines.
    unrecorded: spans.Spans = ()

    @property
    def passed(self) -> spans.Spans:
        """The positions of its ranges that it is done with."""
        return self._passed_from(0)

    def _passed_from(self, first_range: int) -> spans.Spans:
        last = [(first, min(stop, self.reached)) for first, stop in self.ranges[-1:]]
        return spans.merge([*self.ranges[first_range:-1], *last])

    def read(self, path: Path) -> None:
        """What was appended since the last time."""
        try:
            file = path.open("rb")
        except FileNotFoundError:
            return
        with file:
            file.seek(self.length)
            while block := file.read(_BLOCK):
                block += file.readline()
                whole = block[: block.rfind(b"\n") + 1]
                if self.folded:
                    self._fold(whole)
                else:
                    self._take(_parse(_EVERY_LINE.findall(whole)), whole)
                self.length += len(whole)
                if len(whole) < len(block):
                    return

    def _fold(self, block: bytes) -> None:
        """Successes are only counted, unless there are too few for the positions that the worker has passed."""
        text = b"\n" + block
        lines = _parse(_RARE_LINE.findall(text))
        ended = [line[1] for line in lines if line[0] == "e"]
        for position in self.focus:
            lines += _parse(re.findall(rb'\n(\["o",%d,.*\])(?=\n)' % position, text))

        open_range = max(len(self.ranges) - 1, 0)
        passed_before = self._passed_from(open_range)
        self._take(lines, block)
        passed = spans.subtract(self._passed_from(open_range), passed_before)

        successes = _SOUND_SUCCESS.findall(text)
        if len(ended) + len(successes) != spans.size(passed):
            ended += [line[1] for line in _parse(successes)]
            self.unrecorded = spans.merge([*self.unrecorded, *spans.subtract(passed, spans.of(ended))])

    def _take(self, lines: list[Any], block: bytes) -> None:
        ranges, returned = list(self.ranges), list(self.returned)
        for line in lines:
            if line[0] in ("o", "e"):
                self.ends.append(line)
            elif line[0] == "r":
                ranges.append((line[1], line[2]))
            elif line[0] == "k":
                returned.append(tuple(line[1:]))
            else:
                self.nodes, self.began = tuple(line[1]), line[2]
        self.ranges, self.returned = tuple(ranges), tuple(returned)
        for line in _parse(block.rsplit(b"\n", 5)[-5:-1]):
            self._note_progress(line)

    def _note_progress(self, line: Any) -> None:
        if line[0] == "s":
            self.running, self.reached = line, line[1]
        elif line[0] in ("o", "e"):
            self.running, self.reached, self.last_ended = None, line[1] + 1, line[1]
            self.time = line[3] if line[0] == "o" else line[-1]["time"]
        elif line[0] == "k":
            self.running, self.reached = None, line[2]


def success_lines(path: Path, length: int) -> Iterator[Any]:
    """The "o" lines in the first `length` bytes, which are in the order of their positions. It keeps no file open."""
    offset = 0
    while offset < length:
        try:
            with path.open("rb") as file:
                file.seek(offset)
                block = file.read(_SMALL_BLOCK) + file.readline()
        except FileNotFoundError:
            return
        if not block:
            return
        yield from _parse(_SUCCESS_LINE.findall(block[: length - offset]))
        offset += len(block)


def _parse(lines: list[bytes]) -> list[Any]:
    """Without those that are damaged."""
    try:
        return list(json.loads(b"[" + b",".join(lines) + b"]"))
    except ValueError:
        if len(lines) == 1:
            return []
    return _parse(lines[: len(lines) // 2]) + _parse(lines[len(lines) // 2 :])


class JournalWriter:
    def __init__(self, path: Path, length: int) -> None:
        """`length` is that of its whole lines. A torn one is cut off, so that no line is joined to it."""
        self._file = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
        if os.fstat(self._file).st_size > length:
            os.ftruncate(self._file, length)
        self._synced = time.monotonic()

    def header(self, nodes: tuple[str, ...]) -> None:
        self._append(["h", nodes, time.time()])

    def claimed(self, first: int, stop: int) -> None:
        self._append(["r", first, stop])

    def started(self, position: int, began: float, log: int) -> None:
        append(self._file, b'["s",%d,%.4f,%d]\n' % (position, began, log))

    def ended(self, position: int, began: float, log: tuple[int, int], end: End) -> None:
        if end.outcome is Outcome.SUCCEEDED and end.workspace and not (end.workspace.has_files or end.input_changed):
            given = _encode([end.value, end.python])[1:].encode()
            append(self._file, b'["o",%d,%.4f,%.4f,%d,%d,%b\n' % (position, began, end.time, *log, given))
        else:
            self._append(["e", position, round(began, 4), *log, json.loads(files.dumps(end))])
        if time.monotonic() - self._synced > SYNC_INTERVAL:
            self.sync()

    def returned(self, first: int, stop: int) -> None:
        self._append(["k", first, stop, time.time()])

    def sync(self) -> None:
        os.fsync(self._file)
        self._synced = time.monotonic()

    def close(self) -> None:
        self.sync()
        os.close(self._file)

    def _append(self, line: list[Any]) -> None:
        append(self._file, _encode(line).encode() + b"\n")


def append(file: int, data: bytes) -> None:
    while data:
        data = data[os.write(file, data) :]
