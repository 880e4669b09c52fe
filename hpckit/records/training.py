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


def read_restarts(attempt: Attempt) -> tuple[End, ...]:
    restarts = files.read_intact(attempt.entry.dir.restarts(attempt.position), Restarts)
    return restarts.failures if restarts else ()


def read_metrics(attempt: Attempt) -> Iterator[Metrics]:
    with contextlib.suppress(FileNotFoundError), open(attempt.entry.dir.metrics(attempt.position), "rb") as file:
        yield from _parse(file)


def latest_metrics(attempt: Attempt) -> Metrics:
    latest: Metrics = {}
    for line in _parse(tail(Path(attempt.entry.dir.metrics(attempt.position)), _RECENT_LINES).splitlines()):
        latest |= line
    latest.pop(TIME, None)
    return {name: int(value) if name == STEP and value.is_integer() else value for name, value in latest.items()}


def has_unreadable_metrics(attempt: Attempt) -> bool:
    text = tail(Path(attempt.entry.dir.metrics(attempt.position)), _RECENT_LINES)
    return bool(text) and not any(_parse(text.splitlines()))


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
