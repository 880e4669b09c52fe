"""The keys that say whether and how often a task runs: `tolerate`, `repeat` and `when`."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass

from hpckit.model.where import Where, parse_count, parse_flag, parse_whole

MAX_ROUNDS = 1000


@dataclass(frozen=True)
class Tolerance:
    """How many of the tasks in a list may have failed: a count, or a share of them."""

    count: int = 0
    percent: float = 0.0

    def allows(self, failed: int, total: int) -> bool:
        return failed <= self.count or failed * 100 <= self.percent * total

    def __str__(self) -> str:
        return f"{self.percent:g}%" if self.percent else str(self.count)


@dataclass(frozen=True)
class Repetition:
    """With no `until`, a task runs all its `rounds`."""

    rounds: int
    until: str | None = None


def parse_tolerance(value: object) -> Tolerance | None:
    """None if nothing is tolerated."""
    word = str(value).strip().lower()
    share = re.fullmatch(r"(\d{1,3}(?:\.\d+)?) ?%", word)
    if word in ("true", "yes"):
        return Tolerance(percent=100.0)
    if word in ("false", "no", "0", "0%"):
        return None
    if share and float(share[1]) <= 100:
        return Tolerance(percent=float(share[1]))
    try:
        return Tolerance(count=parse_whole(value))
    except ValueError:
        raise ValueError("a count such as 2, a share such as 10%, or true") from None


def parse_repetition(value: object, where: Where) -> Repetition | None:
    if value is None:
        return None
    if not isinstance(value, Mapping):
        return Repetition(where.parse(_rounds, value))
    keys = where.mapping(value, ("until", "max"))
    if "max" not in keys:
        raise where.error("this loop has no bound", "Add one, as in {until: converged, max: 20}.")
    until = keys.get("until")
    if until is not None and not (isinstance(until, str) and re.fullmatch(r"[\w-]+(\.[\w-]+)*", until)):
        raise (where / "until").expected("the name of a field of the task's value, such as converged", until)
    return Repetition((where / "max").parse(_rounds, keys["max"]), until)


def is_true(value: object) -> bool:
    """Null, 0 and an empty list are false. Raises ValueError for text that is neither true nor false."""
    if isinstance(value, str) and value:
        return parse_flag(value)
    return bool(value)


def _rounds(value: object) -> int:
    try:
        rounds = parse_count(value)
    except ValueError:
        rounds = 0
    if not 1 <= rounds <= MAX_ROUNDS:
        raise ValueError(f"a number of rounds, from 1 to {MAX_ROUNDS:,}")
    return rounds
