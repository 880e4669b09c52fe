"""Puts a transfer's progress in words."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import dataclass

from hpckit.model.units import human_size, human_time

#: Is told the bytes done, and the total.
Progress = Callable[[float, float], None]


@dataclass
class Meter:
    """The first reading is the start, so that what an earlier attempt did does not count as speed."""

    _start: tuple[float, float] | None = None

    def pace(self, done: float, total: float) -> str:
        """The rate and the time left, once there is something to tell them by."""
        began, before = self._start = self._start or (time.monotonic(), done)
        if done <= before:
            return ""
        rate = (done - before) / max(time.monotonic() - began, 1e-6)
        return f"{human_size(rate)}/s, {human_time((total - done) / rate)} left"
