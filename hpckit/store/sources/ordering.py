"""Puts files in order by their coordinates, along any number of dimensions, and names what does not fit."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hpckit.model.errors import InputError
from hpckit.store.cf import decode_dates, is_time
from hpckit.store.layout import Index
from hpckit.store.sources.mosaic import Tile, same_values
from hpckit.store.sources.parts import Part
from hpckit.store.sources.units import harmonise

#: A step from one file to the next is a gap if it is this much longer than the usual one. Months differ by less.
_GAP = 1.5
_GAPS_NAMED = 5


class OrderError(InputError):
    """The files have no order along `dim`: they overlap, or are not sorted within themselves."""

    dim: str = ""


class UnsortedError(OrderError):
    pass


@dataclass(frozen=True)
class Axis:
    """One dimension's coordinate in each of some files, all in the same units."""

    dim: str
    attrs: Mapping[str, Any]
    values: Sequence[NDArray[Any]]
    files: Sequence[str]

    @property
    def differs(self) -> bool:
        return not all(same_values(values, self.values[0]) for values in self.values[1:])

    def span(self, number: int) -> str:
        return describe_span(self.values[number], self.attrs)


def read_axis(parts: Sequence[Part], dim: str, name: str) -> Axis:
    variables, files = [part.variables[name] for part in parts], [part.file for part in parts]
    variables = harmonise(variables, [variable.attrs for variable in variables], files)
    tiles = [Tile(v, (0,) * len(v.shape), part.location) for v, part in zip(variables, parts, strict=True)]
    return Axis(dim, variables[0].attrs, [tile.whole().reshape(-1) for tile in tiles], files)


def describe_value(value: Any, attrs: Mapping[str, Any]) -> str:
    """A time as its date, where its units are understood."""
    if is_time(attrs) and np.asarray(value).dtype.kind in "iuf":
        try:
            return str(decode_dates([value], attrs)[0]).removesuffix(" 00:00:00")
        except InputError:
            return str(value)
    return str(value)


def describe_span(values: NDArray[Any], attrs: Mapping[str, Any]) -> str:
    first, last = describe_value(values[0], attrs), describe_value(values[-1], attrs)
    return first if first == last else f"{first} to {last}"


def is_sorted(values: NDArray[Any], descending: bool = False) -> bool:
    """A value may repeat. NaN has no place in any order."""
    if descending:
        values = values[::-1]
    return bool((values == values).all() and (values[:-1] <= values[1:]).all())


def place_files(axes: Sequence[Axis]) -> list[Index]:
    """Each file's cell in the grid that the files form, with a rank for each axis. Every cell must have one file."""
    ranks = [_rank(axis) for axis in axes]
    cells: dict[Index, int] = {}
    for number, cell in enumerate(zip(*ranks, strict=True)):
        if cell in cells:
            raise _overlap(axes[0], cells[cell], number)
        cells[cell] = number
    for cell in itertools.product(*(range(max(own) + 1) for own in ranks)):
        if cell not in cells:
            spans = (f"{axis.dim} {axis.span(own.index(n))}" for axis, own, n in zip(axes, ranks, cell, strict=True))
            beside = axes[0].files[ranks[0].index(cell[0])]
            cause = f"there is a gap: no file has {' and '.join(spans)}, beside {beside}"
            raise InputError(cause, "Add that file, or narrow the pattern to files that make up a whole grid.")
    return list(cells)


def _rank(axis: Axis) -> list[int]:
    """Files with the same values share a rank."""
    numbers = range(len(axis.values))
    if not axis.differs:
        return [0 for _ in numbers]
    descending = any(len(values) and values[0] > values[-1] for values in axis.values)
    for values, file in zip(axis.values, axis.files, strict=True):
        if not len(values) or not is_sorted(values, descending):
            cause = f"its {axis.dim} does not {'fall' if descending else 'rise'} throughout, so it gives no order"
            error = UnsortedError(cause, f"Sort it, or give `join` {axis.dim} to join the files by their names.", file)
            error.dim = axis.dim
            raise error
    order = sorted(numbers, key=lambda number: axis.values[number][0], reverse=descending)
    ranks = {order[0]: 0}
    for before, after in itertools.pairwise(order):
        earlier, later = axis.values[before], axis.values[after]
        if same_values(earlier, later):
            ranks[after] = ranks[before]
        elif earlier[-1] != later[0] and is_sorted(np.array([earlier[-1], later[0]]), descending):
            ranks[after] = ranks[before] + 1
        else:
            raise _overlap(axis, before, after)
    return [ranks[number] for number in numbers]


def find_repeats(axis: Axis) -> dict[int, int] | None:
    """The files in order, each with how many of its first steps are the last of the one before.

    None if they overlap in any other way.
    """
    descending = any(values[0] > values[-1] for values in axis.values)
    numbers = range(len(axis.values))
    order = sorted(numbers, key=lambda n: (axis.values[n][0], axis.values[n][-1]), reverse=descending)
    repeats = {order[0]: 0}
    for before, after in itertools.pairwise(order):
        earlier, later = axis.values[before], axis.values[after]
        count = int(np.sum(earlier <= later[0] if descending else earlier >= later[0]))
        if not same_values(earlier[len(earlier) - count :], later[:count]):
            return None
        repeats[after] = count
    return repeats


def _overlap(axis: Axis, one: int, other: int) -> OrderError:
    cause = f"its {axis.dim}, {axis.span(other)}, overlaps that of {axis.files[one]}, {axis.span(one)}"
    remedy = f"Leave one of them out, or give `join` {axis.dim} to put the files end to end, in order of name."
    error = OrderError(cause, remedy, axis.files[other])
    error.dim = axis.dim
    return error


def gap_notes(axis: Axis) -> list[str]:
    """For files that are in order: where the step from one to the next is longer than the steps elsewhere."""
    notes = list(_gaps(axis))
    if len(notes) > _GAPS_NAMED:
        notes[_GAPS_NAMED:] = [f"{axis.dim} has {len(notes) - _GAPS_NAMED} more such gaps"]
    for values, file in zip(axis.values, axis.files, strict=True):
        twice = np.flatnonzero(values[1:] == values[:-1])
        if len(twice):
            return [*notes, f"{file} has the {axis.dim} {describe_value(values[twice[0]], axis.attrs)} twice"]
    return notes


def _gaps(axis: Axis) -> Iterator[str]:
    if any(values.dtype.kind not in "iufMm" for values in axis.values):
        return
    steps = np.abs(np.diff(np.concatenate(axis.values).astype(np.float64)))
    seams = np.cumsum([len(values) for values in axis.values[:-1]], dtype=int) - 1
    if not len(seams):
        return
    usual = np.sort(steps)[(len(steps) - 1) // 2]
    for number, seam in enumerate(seams):
        # Levels often lie ever further apart, so the steps on either side count too, unless they are seams themselves.
        beside = [steps[at] for at in (seam - 1, seam + 1) if 0 <= at < len(steps) and at not in seams]
        if steps[seam] > _GAP * max([usual, *beside]):
            end, start = (describe_value(axis.values[number + n][n - 1], axis.attrs) for n in (0, 1))
            yield f"{axis.dim} has a gap from {end} in {axis.files[number]} to {start} in {axis.files[number + 1]}"
