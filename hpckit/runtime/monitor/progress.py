"""Notices that a task has stopped making progress.

Progress is a line of output, a metric, `ctx.progress`, or a change in its checkpoint or its folder. A heartbeat or a
busy GPU is none, since a rank that hangs in a collective shows both.
"""

from __future__ import annotations

import time
from dataclasses import dataclass, field

from hpckit.records.layout import Mark
from hpckit.runtime.checkpoints import stamp_of
from hpckit.runtime.task import Task

#: Until its first progress, a task has so many times its `stall`, to load its libraries and its data.
START_FACTOR = 3
#: It looks so many times within one `stall`.
LOOKS = 10


@dataclass
class Watchdog:
    task: Task
    stall: int
    _last: float = field(default_factory=time.monotonic)
    _looked: float = field(default_factory=time.monotonic)
    _has_begun: bool = False
    _stamp: object = None

    def __post_init__(self) -> None:
        self._stamp = self._stamp_files()

    @property
    def interval(self) -> float:
        return self.stall / LOOKS

    @property
    def limit(self) -> int:
        return self.stall if self._has_begun else self.stall * START_FACTOR

    def wind(self) -> None:
        """Start the clock anew, as when a rank has only now started."""
        self._last = time.monotonic()

    def note_progress(self) -> None:
        self._last, self._has_begun = time.monotonic(), True

    def has_stalled(self) -> bool:
        """The files are looked at only while nothing is printed. Agents report output at most once in an interval."""
        now = time.monotonic()
        if now - max(self._last, self._looked) > 2 * self.interval or now - self._last > self.limit + self.interval:
            self._looked, stamp = now, self._stamp_files()
            if stamp != self._stamp:
                self._stamp = stamp
                self.note_progress()
        return now - self._last > self.limit + self.interval

    def _stamp_files(self) -> object:
        task = self.task
        paths = (task.dir.metrics(task.position), task.mark(Mark.PROGRESS), task.scope.checkpoint, task.scope.directory)
        return [stamp_of(path) for path in paths]
