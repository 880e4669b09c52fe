"""One dimension of an array that is rendered: its coordinate, which way it runs, and how its values are written."""

from __future__ import annotations

import datetime
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any

import numpy as np
from numpy.typing import NDArray

import hpckit
from hpckit.apps.arrays import points_up

_TIME_NAMES = ("time", "t", "valid_time", "date")
_VERTICAL_NAMES = ("z", "depth", "level", "lev", "plev", "height", "altitude", "elevation", "radius")
_EPOCH = {"units": "seconds since 1970-01-01", "calendar": "proleptic_gregorian"}


class Direction(Enum):
    TIME = auto()
    VERTICAL = auto()
    Y = auto()
    X = auto()
    UNKNOWN = auto()


@dataclass(frozen=True)
class Axis:
    #: The dimension's name, or dim_0 and so on.
    name: str
    length: int
    #: Its coordinate, unpacked. None if it has no coordinate of numbers or dates.
    values: NDArray[np.float64] | None = None
    attrs: Mapping[str, Any] = field(default_factory=dict)
    #: Its coordinate, if that is of text.
    words: tuple[str, ...] = ()

    @property
    def units(self) -> str:
        return str(self.attrs.get("units") or "").strip()

    @property
    def is_dated(self) -> bool:
        return "since" in self.units.lower().split()

    @property
    def is_latitude(self) -> bool:
        return self.values is not None and (self.name.lower().startswith("lat") or "north" in self.units)

    @property
    def is_longitude(self) -> bool:
        return self.values is not None and (self.name.lower().startswith("lon") or "east" in self.units)

    @property
    def declared(self) -> Direction:
        """By its coordinate's attributes alone."""
        letter = str(self.attrs.get("axis", "")).upper()
        if letter == "T" or self.is_dated or self.attrs.get("standard_name") in ("time", "forecast_period"):
            return Direction.TIME
        if letter == "Z" or "positive" in self.attrs:
            return Direction.VERTICAL
        return {"Y": Direction.Y, "X": Direction.X}.get(letter, Direction.UNKNOWN)

    @property
    def direction(self) -> Direction:
        """By its attributes, or else by its name."""
        name = self.name.lower()
        if self.declared is not Direction.UNKNOWN:
            return self.declared
        if name in _TIME_NAMES or name.startswith("time_"):
            return Direction.TIME
        if name in _VERTICAL_NAMES:
            return Direction.VERTICAL
        if name in ("y", "lat", "latitude") or self.is_latitude:
            return Direction.Y
        if name in ("x", "lon", "longitude") or self.is_longitude:
            return Direction.X
        return Direction.UNKNOWN

    @property
    def points_up(self) -> bool:
        return self.values is not None and points_up(self.name, self.attrs)

    @property
    def positions(self) -> NDArray[np.float64] | None:
        """Where its cells lie. None unless the coordinate is finite and runs one way."""
        if self.values is None or not np.isfinite(self.values).all():
            return None
        values = self.values
        if self.is_longitude and not _runs_one_way(values):
            values = np.unwrap(values, period=360)
        if self.length > 1 and not _runs_one_way(values):
            return None
        return values

    @property
    def metres(self) -> float | None:
        """In one of its units. None unless that is a known length."""
        try:
            return hpckit.in_metres(self.units)
        except hpckit.InputError:
            return None

    @property
    def label(self) -> str:
        if self.positions is None:
            return self.name if self.words else f"{self.name} (index)"
        if self.units and self.dates(self.positions[:1]) is None:
            return f"{self.name} ({self.units})"
        return self.name

    def dates(self, values: NDArray[np.float64]) -> list[str] | None:
        """None if it does not count from a date, or does so in a way that has no one meaning."""
        if not self.is_dated:
            return None
        try:
            return _written(hpckit.decode_dates(values, self.attrs))
        except hpckit.InputError:
            return None

    def captions(self) -> tuple[str, ...]:
        """One for each of its cells."""
        if self.words:
            return tuple(f"{self.name} = {word}" for word in self.words)
        if self.values is None:
            name = "frame" if self.name.startswith("dim_") else self.name
            return tuple(f"{name} {index}" for index in range(self.length))
        if dates := self.dates(self.values):
            return tuple(dates)
        name, form = "t" if self.name == "time" else self.name, _number_format(self.values)
        return tuple(f"{name} = {value:{form}} {self.units}".strip() for value in self.values)

    def ticks(self, most: int) -> list[tuple[float, str]]:
        """Round values among its `positions`, or else among its indices, each with its text."""
        from matplotlib.ticker import MaxNLocator

        positions = self.positions
        some = np.arange(0, self.length, math.ceil(self.length / most))
        if self.words:
            return [(float(index), self.words[index]) for index in some]
        if positions is not None and (dates := self.dates(positions[some])):
            without_calendar = (date.partition(" (")[0] for date in dates)
            return list(zip(positions[some].tolist(), without_calendar, strict=True))
        low, high = (0, self.length - 1) if positions is None else (positions.min(), positions.max())
        if low == high:
            return [(float(low), f"{low:.7g}")]
        steps = [1, 1.5, 3, 6, 10] if high - low > 90 and "degree" in self.units else [1, 2, 5, 10]
        found = MaxNLocator(most, steps=steps, integer=positions is None).tick_values(low, high)
        slack = 1e-6 * (high - low)
        values = np.where(np.abs(found) < slack, 0, found)
        return [(float(value), f"{value:.10g}") for value in values if low - slack <= value <= high + slack]

    def find(self, text: str) -> int:
        """The cell whose coordinate is `text`, or the nearest one."""
        if text in self.words:
            return self.words.index(text)
        if self.words:
            raise hpckit.InputError(f"{self.name} has no '{text}'", hpckit.suggest(text, self.words), "at")
        if self.values is None:
            remedy = f"Choose by `index`, as in {self.name}={self.length // 2}."
            raise hpckit.InputError(f"{self.name} has no coordinate", remedy, "at")
        known = np.sort(self.values[np.isfinite(self.values)])
        ends = self.dates(known[[0, -1]])
        remedy = "Give one from {} to {}.".format(
            *(ends or (f"{known[0]:.10g}", f"{known[-1]:.10g} {self.units}".strip()))
        )
        try:
            if ends:
                wanted = float(hpckit.convert_times([0], {**self.attrs, "units": f"days since {text}"}, self.attrs)[0])
            else:
                wanted = float(text)
        except (ValueError, hpckit.InputError):
            raise hpckit.InputError(f"'{text}' is no value of {self.name}", remedy, "at") from None
        # Each end reaches half a cell further.
        steps = np.diff(known) if len(known) > 1 else 1e-6 * np.abs(known)
        if not known[0] - steps[0] / 2 <= wanted <= known[-1] + steps[-1] / 2:
            raise hpckit.InputError(f"{self.name} does not reach {text}", remedy, "at")
        return int(np.nanargmin(np.abs(self.values - wanted)))


def read_axis(name: str, coordinate: Any, where: Any, units: str | None = None) -> Axis:
    """From the part `where` of the Zarr array `coordinate`. `units` are those that the user states."""
    stored, attrs = np.ravel(coordinate[where]), dict(coordinate.attrs)
    if units:
        attrs["units"] = units
    if stored.dtype.kind == "M":
        values = (stored - np.datetime64("1970-01-01T00:00:00")) / np.timedelta64(1, "s")
        attrs |= _EPOCH
    elif stored.dtype.kind == "m":
        values = stored / np.timedelta64(1, "s")
        attrs["units"] = "s"
    elif stored.dtype.kind in "iuf":
        values = hpckit.unpack(coordinate, stored, np.float64)
    else:
        words = (word.decode(errors="replace") if isinstance(word, bytes) else str(word) for word in stored.tolist())
        return Axis(name, len(stored), words=tuple(words))
    if not np.isfinite(values).any():
        return Axis(name, len(stored))
    return Axis(name, len(stored), values, attrs)


def _runs_one_way(values: NDArray[np.float64]) -> bool:
    steps = np.diff(values)
    return bool(steps.any() and ((steps >= 0).all() or (steps <= 0).all()))


def _number_format(values: NDArray[np.float64]) -> str:
    """Just enough decimals to tell any two apart, and the same for all, so that the label stands still."""
    if (values == np.round(values)).all():
        return ".0f"
    gap = float(np.abs(np.diff(values)).min(initial=np.inf))
    decimals = max(1 - math.floor(math.log10(gap)), 0) if 0 < gap < math.inf else 3
    return f".{decimals}f" if decimals < 7 else ".3e"


def _written(dates: Sequence[Any]) -> list[str]:
    """All to the same precision: the coarsest that leaves nothing out. A date that is missing is None."""
    known = [date for date in dates if date is not None]
    half = datetime.timedelta(milliseconds=500)
    rounded = [(date + half).replace(microsecond=0) for date in known]
    if len(set(rounded)) < len(set(known)):
        precision = "microseconds" if any(date.microsecond % 1000 for date in known) else "milliseconds"
    else:
        known = rounded
        precision = "seconds" if any(date.second for date in known) else "minutes"
    texts = [date.isoformat(" ", precision) for date in known]
    if all(text.endswith(" 00:00") for text in texts):
        texts = [text.removesuffix(" 00:00") for text in texts]
    if known and known[0].calendar not in ("standard", "proleptic_gregorian"):
        texts = [f"{text} ({known[0].calendar})" for text in texts]
    remaining = iter(texts)
    return ["no date" if date is None else next(remaining) for date in dates]
