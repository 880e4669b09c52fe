"""A program's output on its way to its logs, and what its last lines say of how it ended."""

from __future__ import annotations

import re
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from hpckit.model.ranks import PASSED_ON
from hpckit.runtime.secrets import Redactor
from hpckit.shim.secrets import held_secrets

#: Bytes that are kept to explain an end, and the most that a line may have before it is passed on in parts.
_KEPT = 1 << 16
#: An older traceback is one that the program has survived.
_FRESH = 60
_CRASH = re.compile(rb"Traceback \(most recent call last\)|Fatal Python error|terminate called")
#: PyTorch puts this before each line of a traceback.
_TORCH_PREFIX = re.compile(r"^\[rank\d+\]:? ?", re.MULTILINE)
_COLLECTIVE = re.compile(r"gloo|nccl|c10d|Dist(Backend|Network|Store)Error", re.IGNORECASE)
_LOST_PEER = re.compile(
    r"closed by (remote )?peer|reset by peer|broken pipe|timed out|timeout|remote process exited|failed to recv",
    re.IGNORECASE,
)
#: CUDA's and NVML's words for a GPU that is broken, and not misused.
_BROKEN_GPU = re.compile(r"uncorrectable (ECC|NVLink) error|fallen off the bus|GPU is lost")


@dataclass(frozen=True)
class Ending:
    #: The exception, as in "ValueError: bad sample", if it has just printed one.
    error: str = ""
    age: float = 0.0
    has_lost_a_peer: bool = False
    has_broken_gpu: bool = False


class Output:
    """It goes to this process's standard output with `prefix` before each line, and as it is to a log of its own."""

    def __init__(self, prefix: str, log: Path | None) -> None:
        self._prefix, self._path = prefix.encode(), log
        self._log: BinaryIO | None = None
        self._redactor = Redactor(held_secrets())
        self._unfinished = b""
        self._recent = b""
        self._crashed_at: float | None = None

    def add(self, block: bytes) -> None:
        self._pass_on(self._redactor.feed(block))

    def close(self) -> None:
        self._pass_on(self._redactor.rest())
        if self._unfinished:
            _print(self._prefix + self._unfinished + b"\n")
        if self._log:
            self._log.close()

    def forget(self) -> None:
        self._recent, self._crashed_at = b"", None

    @property
    def recent(self) -> str:
        return self._recent.decode(errors="replace")

    def ending(self) -> Ending:
        if self._crashed_at is None or time.monotonic() - self._crashed_at > _FRESH:
            return Ending()
        return read_ending(self.recent, time.monotonic() - self._crashed_at)

    def _pass_on(self, block: bytes) -> None:
        if not block:
            return
        self._recent = (self._recent + block)[-_KEPT:]
        if _CRASH.search(self._recent, max(len(self._recent) - len(block) - 40, 0)):
            self._crashed_at = time.monotonic()
        self._keep(block)
        if not self._prefix:
            _print(block)
            return
        lines = (self._unfinished + block).splitlines(keepends=True)
        self._unfinished = b"" if lines[-1].endswith((b"\n", b"\r")) else lines.pop()
        if len(self._unfinished) > _KEPT:
            lines.append(self._unfinished + b"\n")
            self._unfinished = b""
        _print(b"".join(self._prefix + line for line in lines))

    def _keep(self, block: bytes) -> None:
        """A rank that prints nothing costs no file."""
        if self._path is None:
            return
        try:
            if self._log is None:
                self._path.parent.mkdir(exist_ok=True)
                self._log = self._path.open("ab", buffering=0)
            self._log.write(block)
        except OSError as error:  # a full disk must not end the rank
            self._path = None
            _print(f"hpckit: {error}\n".encode())


def read_ending(text: str, age: float) -> Ending:
    """`text` has a traceback, or the last words of a C++ exception."""
    text = _TORCH_PREFIX.sub("", text)
    _, traceback, below = text.rpartition("Traceback (most recent call last):\n")
    if traceback:
        lines = [line for line in below.splitlines() if line and not line.startswith(" ")]
    else:
        lines = re.findall(r"what\(\): +(.*)", text)[-1:]
    message = "\n".join(lines[:5])
    has_lost_a_peer = PASSED_ON in message or bool(_COLLECTIVE.search(message) and _LOST_PEER.search(message))
    return Ending("".join(lines[:1])[:500], age, has_lost_a_peer, bool(_BROKEN_GPU.search(message)))


def _print(data: bytes) -> None:
    try:
        sys.stdout.buffer.write(data)
        sys.stdout.buffer.flush()
    except OSError:
        pass  # the log's disk is full, or srun has gone
