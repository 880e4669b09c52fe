"""Sets of whole numbers as runs of them, so that a million tasks in a row cost no more than one."""

from __future__ import annotations

import itertools
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

T = TypeVar("T")

#: Each is a first number and the one after the last. They are in order, and do not touch.
Spans = tuple[tuple[int, ...], ...]


def merge(spans: Iterable[Sequence[int]]) -> Spans:
    merged: list[tuple[int, int]] = []
    for first, stop in sorted((span[0], span[1]) for span in spans if span[0] < span[1]):
        if merged and first <= merged[-1][1]:
            merged[-1] = (merged[-1][0], max(merged[-1][1], stop))
        else:
            merged.append((first, stop))
    return tuple(merged)


def of(numbers: Iterable[int]) -> Spans:
    return merge((number, number + 1) for number in numbers)


def subtract(spans: Spans, others: Spans) -> Spans:
    left = []
    for first, stop in spans:
        for other in others[max(_place(others, first), 0) : _place(others, stop - 1) + 1]:
            left.append((first, min(other[0], stop)))
            first = max(first, other[1])
        left.append((first, stop))
    return merge(left)


def find(spans: Spans, number: int) -> tuple[int, ...] | None:
    """The span that holds a number."""
    place = _place(spans, number)
    return spans[place] if place >= 0 and number < spans[place][1] else None


def size(spans: Spans) -> int:
    return sum(stop - first for first, stop in spans)


def _place(spans: Spans, number: int) -> int:
    """That of the last span which begins at or before a number; -1 if none does."""
    return bisect_right(spans, number, key=lambda span: span[0]) - 1


class Column(Sequence[T]):
    """A sequence whose items are worked out when they are asked for. A record stores nothing of it."""

    def __init__(self, length: int, item: Callable[[int], T]) -> None:
        self._length, self._item = length, item

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, position: Any) -> Any:
        if isinstance(position, slice):
            return [self._item(own) for own in range(self._length)[position]]
        return self._item(range(self._length)[position])

    def __iter__(self) -> Iterator[T]:
        return map(self._item, range(self._length))


def numbers(spans: Spans) -> Column[int]:
    """All the numbers, in order."""
    offsets = [0, *itertools.accumulate(stop - first for first, stop in spans)]

    def number(position: int) -> int:
        place = bisect_right(offsets, position) - 1
        return spans[place][0] + position - offsets[place]

    return Column(offsets[-1], number)
