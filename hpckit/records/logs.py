"""Reads logs."""

from __future__ import annotations

import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from hpckit.records.attempt import Outcome
from hpckit.records.entry import Attempt
from hpckit.records.layout import Mark

_BLOCK = 1 << 20


class Log(NamedTuple):
    """An attempt's lines: a whole file, or some bytes of its worker's."""

    path: Path
    first: int = 0
    stop: int | None = None

    def blocks(self, skip: int = 0) -> Iterator[bytes]:
        if self.stop is not None and self.first + skip >= self.stop:
            return
        with self.path.open("rb") as file:
            file.seek(self.first + skip)
            while block := file.read(_BLOCK if self.stop is None else min(_BLOCK, max(self.stop - file.tell(), 0))):
                yield block

    def tail(self, lines: int) -> str:
        """The last lines that are not blank; "" if there is no such file."""
        try:
            with self.path.open("rb") as file:
                stop = file.seek(0, os.SEEK_END) if self.stop is None else self.stop
                text = file.read(max(stop - file.seek(max(stop - 16384, self.first)), 0)).decode(errors="replace")
        except OSError:
            return ""
        return "\n".join([line.rstrip() for line in text.splitlines() if line.strip()][-lines:])


def tail(path: Path, lines: int) -> str:
    return Log(path).tail(lines)


def log_of(attempt: Attempt, rank: int | None = None) -> Log | None:
    """An attempt's lines, or those of one of its ranks.

    A job that died before the task began left only its own log. A failed packed task has a copy of its lines.
    """
    if rank is not None:
        path = attempt.entry.dir.rank_log(attempt.position, rank)
        return Log(path) if path.exists() else None
    entry, batch = attempt.entry, attempt.entry.batch
    line, candidates = entry.lines.get(attempt.position), []
    if attempt.started and not (line and attempt.succeeded):
        candidates.append(Log(entry.dir.mark(attempt.position, Mark.LOG)))
    if attempt.started and line:
        candidates.append(Log(entry.dir.worker_file(line.worker, Mark.LOG), line.log, line.log_end))
    if attempt.outcome is Outcome.FAILED:
        candidates.append(Log(entry.dir.job_log(attempt.position // (batch.share or len(batch.keys)))))
    return next((log for log in candidates if log.path.exists()), None)
