"""Numbers that remember how they were written, so that `3.10` reaches a command as 3.10 and a function as 3.1."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any


class SpelledFloat(float):
    text: str


class SpelledInt(int):
    text: str


Spelled = SpelledFloat | SpelledInt


def spelled(number: float, text: str) -> float:
    """A plain number if that prints as `text` anyway."""
    if text == repr(number):
        return number
    written = SpelledInt(number) if isinstance(number, int) else SpelledFloat(number)
    written.text = text
    return written


def spellings_of(value: Any) -> dict[str, str]:
    """What JSON would lose of a nested value: the text of each spelled number, by its place."""
    return dict(_spellings(value, ""))


def respell(value: Any, spellings: Mapping[str, str], place: str = "") -> Any:
    """Undoes that loss."""
    if not spellings:
        return value
    if isinstance(value, Mapping):
        return {key: respell(item, spellings, f"{place}/{key}") for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(respell(item, spellings, f"{place}/{index}") for index, item in enumerate(value))
    if place in spellings and type(value) in (int, float):
        return spelled(value, spellings[place])
    return value


def _spellings(value: Any, place: str) -> Iterator[tuple[str, str]]:
    if isinstance(value, Spelled):
        yield place, value.text
    elif isinstance(value, Mapping):
        for key, item in value.items():
            yield from _spellings(item, f"{place}/{key}")
    elif isinstance(value, list | tuple):
        for index, item in enumerate(value):
            yield from _spellings(item, f"{place}/{index}")
