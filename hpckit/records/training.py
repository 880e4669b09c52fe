"""What a running attempt records of itself: the metrics that its program reports, and its restarts."""

from __future__ import annotations

import contextlib
import json
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from hpckit.model.numbers import is_number
from hpckit.records import files
from hpckit.records.attempt import End
from hpckit.records.entry import Attempt
from hpckit.records.logs import tail

#: One line of a metrics file: its numbers, by name.
Metrics = dict[str, float]
#: The names that are axes, and no metrics.
TIME, STEP = "time", "step"
#: The latest value of each metric is looked for in so many lines.
_RECENT_LINES = 50


@dataclass(frozen=True)
class Restarts:
    """The failures after which an attempt's ranks were started again."""

    failures: tuple[End, ...] = ()


@dataclass(frozen=True)
class RecentMetrics:
    """What the end of a metrics file holds."""

    #: The latest value of each metric.
    latest: Metrics
    #: Whether it has lines, and none of them gives a number.
    is_unreadable: bool


def read_restarts(attempt: Attempt) -> tuple[End, ...]:
    restarts = files.read_intact(attempt.entry.dir.restarts(attempt.position), Restarts)
    return restarts.failures if restarts else ()


def read_metrics(attempt: Attempt) -> Iterator[Metrics]:
    with contextlib.suppress(FileNotFoundError), open(attempt.entry.dir.metrics(attempt.position), "rb") as file:
        yield from _parse(file)


def read_recent_metrics(attempt: Attempt) -> RecentMetrics:
    text = tail(Path(attempt.entry.dir.metrics(attempt.position)), _RECENT_LINES)
    latest: Metrics = {}
    for line in _parse(text.splitlines()):
        latest |= line
    is_unreadable = bool(text) and not latest
    latest.pop(TIME, None)
    if STEP in latest and latest[STEP].is_integer():
        latest[STEP] = int(latest[STEP])
    return RecentMetrics(latest, is_unreadable)


def is_finite(line: Metrics, name: str) -> bool:
    return name in line and math.isfinite(line[name])


def _parse(lines: Iterable[str | bytes]) -> Iterator[Metrics]:
    """A user's program writes them, and may be killed in the middle of one."""
    for line in lines:
        try:
            data = json.loads(line, parse_int=float)
        except (ValueError, RecursionError):
            continue
        if isinstance(data, dict):
            yield {name: value for name, value in data.items() if is_number(value)}
