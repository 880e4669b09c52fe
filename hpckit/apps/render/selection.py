"""Gives each axis of an array its part: the movie runs along it, it is held at one place, or the picture shows it."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import Enum
from functools import cached_property
from typing import Any

import numpy as np

import hpckit
from hpckit.apps.arrays import assignments, dimension_names
from hpckit.apps.render.axis import Axis, Direction, read_axis
from hpckit.apps.render.bricks import Floats, Region
from hpckit.apps.render.field import Field


class View(Enum):
    AUTO = "auto"
    MAP = "map"
    VOLUME = "volume"


@dataclass(frozen=True)
class Selection:
    """Axes are given by their numbers in the array."""

    store: str
    name: str
    #: The axis that the movie runs along, if there is one.
    over: int | None
    #: The index at which each of the axes is held that are not shown.
    held: Mapping[int, int]
    #: The picture's axes: rows and columns, or z, y and x.
    shown: tuple[int, ...]

    def read(self, snapshots: slice, region: Region) -> Floats:
        """Unpacked, with an axis of snapshots before those that are shown."""
        where: dict[int, Any] = {**self.held, **dict(zip(self.shown, region, strict=True))}
        order = list(self.shown)
        if self.over is not None:
            where[self.over] = snapshots
            order.insert(0, self.over)
        try:
            stored = self._array[tuple(where[axis] for axis in sorted(where))]
        except (ValueError, RuntimeError) as error:
            cause = f"{self.name or 'the array'} cannot be decoded: {error}"
            raise hpckit.StoreError(cause, "`hpckit verify` tells which part is damaged.", self.store) from None
        values = hpckit.unpack(self._array, stored, only_valid=True)
        values = values.transpose([sorted(order).index(axis) for axis in order])
        return values[np.newaxis] if self.over is None else values

    @cached_property
    def _array(self) -> Any:
        root = hpckit.open_store(self.store, check=False)
        return root[self.name] if self.name else root


def parse_view(view: Any) -> View:
    try:
        return View(view)
    except ValueError:
        raise hpckit.InputError(f"view is {view!r}", "Give auto, map or volume.") from None


def select(field: Field, view: View, over: str | None = None, at: Any = None, index: Any = None) -> Selection:
    """The arguments are those of `render_movie`."""
    axes, held = field.axes, _held(field, at, index)
    along = _number(field, over, "over") if over else None
    if along in held:
        raise hpckit.InputError(f"the movie cannot run over {over}, which is held at one place", "Leave one out.")
    free = [number for number in range(len(axes)) if number not in held]
    least = 3 if view is View.VOLUME else 2
    if along is None and len(free) > least:
        along = _movie_axis(axes, free)
    shown = [number for number in free if number != along]
    for number in list(shown):
        others = [axes[other] for other in shown if other != number]
        if axes[number].length == 1 and _can_spare_one(others, view):
            held[number] = 0
            shown.remove(number)
    if along is None and len(shown) == (3 if view is View.MAP else 4):
        along = shown.pop(0)
    if len(shown) not in {View.AUTO: (2, 3), View.MAP: (2,), View.VOLUME: (3,)}[view]:
        raise _wrong_axes(field, view, [axes[number] for number in shown])
    return Selection(field.store, field.name, along, dict(sorted(held.items())), _upright(axes, shown))


def captions(field: Field, selection: Selection) -> tuple[str, ...]:
    """For each snapshot: its date or its place along the movie's axis, and where the other axes are held."""
    moving: Sequence[str] = ("",)
    if selection.over is not None:
        moving = field.axes[selection.over].captions()
    still = [
        field.axes[number].captions()[index]
        for number, index in selection.held.items()
        if field.axes[number].length > 1 or field.axes[number].values is not None
    ]
    texts = []
    for date, place in zip(_auxiliary_dates(field, selection, len(moving)), moving, strict=True):
        texts.append(", ".join(dict.fromkeys(filter(None, (date, place, *still)))))
    return tuple(texts)


def in_words(field: Field, selection: Selection) -> str:
    """For the log."""
    names = ", ".join(field.axes[number].name for number in selection.shown)
    words = f"{field.name or 'the array'} is drawn as a {'map' if len(selection.shown) == 2 else 'volume'} of ({names})"
    if selection.over is not None:
        words += f", over {field.axes[selection.over].name}"
    for number, index in selection.held.items():
        words += f", at {field.axes[number].captions()[index]}"
    return words


def _number(field: Field, name: str, argument: str) -> int:
    names = [axis.name for axis in field.axes]
    if name not in names:
        raise hpckit.InputError(f"there is no axis '{name}'", f"Give one of: {', '.join(names)}.", argument)
    return names.index(name)


def _held(field: Field, at: Any, index: Any) -> dict[int, int]:
    held = {}
    for name, text in assignments(at, "at", "level=500").items():
        number = _number(field, name, "at")
        held[number] = field.axes[number].find(text)
    for name, text in assignments(index, "index", "level=0").items():
        number = _number(field, name, "index")
        length = field.axes[number].length
        if number in held:
            raise hpckit.InputError(f"both `at` and `index` hold {name}", "Leave one out.")
        if not re.fullmatch(r"-?\d{1,18}", text) or not -length <= int(text) < length:
            remedy = f"Give a whole number from 0 to {length - 1}, or -1 for the last."
            raise hpckit.InputError(f"{name} has no index {text}", remedy, "index")
        held[number] = int(text) % length
    return held


def _movie_axis(axes: Sequence[Axis], free: Sequence[int]) -> int | None:
    """Time, wherever it stands. Or else the first of four axes, as in (time, z, y, x)."""
    times = [number for number in free if axes[number].direction is Direction.TIME]
    if times:
        return next((number for number in times if axes[number].length > 1), times[0])
    if len(axes) == 4 and 0 in free:
        return 0
    return None


def _can_spare_one(others: Sequence[Axis], view: View) -> bool:
    """Whether an axis of one cell is left out of the picture. Unless a map is asked for, a thin wall stays a volume."""
    if len(others) != 2:
        return len(others) > 2
    if view is View.AUTO:
        return {axis.direction for axis in others} == {Direction.Y, Direction.X}
    return view is View.MAP


def _wrong_axes(field: Field, view: View, shown: Sequence[Axis]) -> hpckit.InputError:
    needs = {View.AUTO: "a map shows 2 and a volume 3", View.MAP: "a map shows 2", View.VOLUME: "a volume shows 3"}
    cause = f"the axes left to show are ({', '.join(axis.name for axis in shown)}), and {needs[view]}"
    if len(shown) < 3:
        remedy = "Hold fewer with `at` and `index`, or leave out `over`, `view` and the options of volumes."
    else:
        remedy = f"Hold the others with `at` or `index`, as in --index {shown[0].name}=0."
    return hpckit.InputError(cause, remedy, field.store)


def _upright(axes: Sequence[Axis], shown: Sequence[int]) -> tuple[int, ...]:
    """The vertical first, and x last. A volume leaves its stored order only if its coordinates' attributes say so."""

    def rank(number: int) -> int:
        direction = axes[number].direction
        if len(shown) == 3 and all(axes[other].declared is Direction.UNKNOWN for other in shown):
            return 0
        if direction is Direction.TIME and len(shown) == 3:
            return 0
        return {Direction.VERTICAL: 0, Direction.X: 2}.get(direction, 1)

    return tuple(sorted(shown, key=rank))


def _auxiliary_dates(field: Field, selection: Selection, count: int) -> Sequence[str]:
    """From a coordinate that is no axis, such as a forecast's `valid_time` or the scalar time of one field."""
    where: dict[str, Any] = {field.axes[number].name: index for number, index in selection.held.items()}
    if selection.over is not None:
        where[field.axes[selection.over].name] = slice(None)
    coordinates = field.auxiliary_coordinates()
    names: list[str] = [name for name in ("valid_time", "time", "XTIME") if name in coordinates]
    names += [name for name, array in coordinates.items() if array.attrs.get("standard_name") == "time"]
    for name in names:
        dims = dimension_names(coordinates[name])
        if set(dims) <= where.keys():
            axis = read_axis(name, coordinates[name], tuple(where[dim] for dim in dims))
            if axis.values is not None and axis.length in (1, count) and (dates := axis.dates(axis.values)):
                return dates * (count // axis.length)
    return [""] * count
