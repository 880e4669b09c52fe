"""Times that are counted from a date, such as "hours since 1900-01-01". The calendars are cftime's."""

from __future__ import annotations

import datetime
import re
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from fractions import Fraction
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from hpckit.model.errors import InputError, suggest
from hpckit.store.metadata import plain

_DAY = 86400
_SECONDS = {
    "week": Fraction(7 * _DAY),
    "day": Fraction(_DAY),
    "hour": Fraction(3600),
    "minute": Fraction(60),
    "second": Fraction(1),
    "millisecond": Fraction(1, 10**3),
    "microsecond": Fraction(1, 10**6),
    "nanosecond": Fraction(1, 10**9),
}
_SHORT = {
    "d": "day", "h": "hour", "hr": "hour", "min": "minute", "s": "second", "sec": "second", "ms": "millisecond",
    "msec": "millisecond", "us": "microsecond", "usec": "microsecond", "ns": "nanosecond",
}  # fmt: skip
#: Months and years are units only in the calendars where all have one length. These are their days.
_FIXED_DAYS = {
    ("month", "360_day"): 30,
    ("year", "360_day"): 360,
    ("year", "noleap"): 365,
    ("common_year", "noleap"): 365,
    ("year", "all_leap"): 366,
}
_SYNONYMS = {"gregorian": "standard", "365_day": "noleap", "366_day": "all_leap"}
_CALENDARS = ("standard", "proleptic_gregorian", "julian", "noleap", "all_leap", "360_day")
#: These name the same days, and differ only in what they call those before October 1582.
_GREGORIAN = {"standard", "proleptic_gregorian"}
# cftime's own parser skips what it does not understand, such as the zone in "15:15:42.5 -6:00".
_UNITS = re.compile(
    r"""(?P<unit>[a-z_]+)\s+since\s+
    (?P<year>-?\d{1,5})(?:-(?P<month>\d\d?)(?:-(?P<day>\d\d?))?)?
    (?:(?:T|\s+)(?P<hour>\d\d?)(?::(?P<minute>\d\d?)(?::(?P<second>\d\d?(?:\.\d*)?))?)?)?
    (?:\s*(?:Z|UTC|GMT))?
    (?:(?:\s*(?P<sign>[+-])|\s+)(?P<zone_hours>\d\d?)(?::?(?P<zone_minutes>\d\d))?)?""",
    re.IGNORECASE | re.VERBOSE,
)


@dataclass(frozen=True)
class Clock:
    """How a variable counts time."""

    #: Such as "hour".
    unit: str
    #: The unit's length, in seconds.
    step: Fraction
    #: The time of the value 0 in UTC, in seconds from the start of cftime's ordinal day 0.
    origin: Fraction
    calendar: str

    def change_to(self, target: Clock) -> tuple[Fraction, Fraction]:
        """The exact factor and shift for which `value * factor + shift` is the same time on `target`."""
        if not _name_the_same_days(self.calendar, target.calendar):
            cause = f"times in the calendar '{self.calendar}' have no equivalent in '{target.calendar}'"
            raise InputError(cause, "Keep them apart, or convert them with xarray's convert_calendar.")
        return self.step / target.step, (self.origin - target.origin) / target.step


def is_time(attrs: Mapping[str, Any]) -> bool:
    """Whether a variable's `units` count from a date. `clock_of` may still refuse them."""
    return "since" in str(plain(attrs.get("units"))).lower().split()


def same_calendar(one: Mapping[str, Any], other: Mapping[str, Any]) -> bool:
    """Whether times can be converted between the variables that have these attributes."""
    return _name_the_same_days(_calendar(one), _calendar(other))


def clock_of(attrs: Mapping[str, Any]) -> Clock:
    """From a variable's `units` and `calendar`. Raises `InputError` unless they give every value one meaning."""
    return _parse(str(plain(attrs.get("units"))).strip(), _calendar(attrs))


def convert_times(
    values: ArrayLike, source: Mapping[str, Any], target: Mapping[str, Any], dtype: DTypeLike = np.float64
) -> NDArray[Any]:
    """The same times, counted in another unit or from another date. NaN stays NaN.

    Args:
        values: Unpacked numbers.
        source: The attributes, `units` and `calendar`, by which `values` count.
        target: Those by which the result counts.
        dtype: The result's type. If it cannot hold one of the times, `InputError` is raised: none is rounded by more
            than a microsecond, or than the precision that it had, whichever is coarser.

    Example:
        hpckit.convert_times([1.5], {"units": "days since 2026-01-01"}, {"units": "hours since 2026-01-02"})  # [12.0]
    """
    numbers, dtype, clock = np.asarray(values), np.dtype(dtype), clock_of(target)
    factor, shift = clock_of(source).change_to(clock)
    if factor == 1 and not shift and numbers.dtype == dtype:
        return numbers.copy()
    converted = np.empty(numbers.shape, dtype)
    for index, number in np.ndenumerate(numbers):
        if dtype.kind == "f" and not np.isfinite(number):
            converted[index] = number
            continue
        held = None
        if np.isfinite(number):
            tolerance = max(_precision(number) * factor, Fraction(1, 10**6) / clock.step)
            held = _nearest(Fraction(number.item()) * factor + shift, dtype, tolerance)
        if held is None:
            cause = f"the time {number} {plain(source['units'])} does not fit {dtype} in '{plain(target['units'])}'"
            raise InputError(cause, "Count the times in a finer unit, or keep them as float64.")
        converted[index] = held
    return converted


def decode_dates(values: ArrayLike, attrs: Mapping[str, Any]) -> list[Any]:
    """Each time as a `cftime.datetime` in UTC, to the microsecond, or None where it is NaN.

    Args:
        values: Unpacked numbers, of one dimension.
        attrs: Their variable's attributes, of which `units` and `calendar` are read. If those are not understood, as
            with months in a calendar where they differ in length, `InputError` is raised.

    Example:
        dates = hpckit.decode_dates([0, 6], {"units": "hours since 2026-01-01", "calendar": "noleap"})
    """
    import cftime

    clock = clock_of(attrs)
    dates: list[Any] = []
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", cftime.CFWarning)  # about years before 1
        start = cftime.datetime(2000, 1, 1, calendar=clock.calendar)
        shift = clock.origin - start.toordinal() * _DAY
        for number in np.asarray(values).tolist():
            if not np.isfinite(number):
                dates.append(None)
                continue
            microseconds = round((Fraction(number) * clock.step + shift) * 10**6)
            try:
                dates.append(start + datetime.timedelta(microseconds=microseconds))
            except (OverflowError, ValueError):
                cause = f"{number:g} {plain(attrs['units'])} is no date"
                raise InputError(cause, "Check the variable's units and its fill value.") from None
    return dates


def _calendar(attrs: Mapping[str, Any]) -> str:
    name = str(plain(attrs.get("calendar", "standard"))).strip().lower()
    return _SYNONYMS.get(name, name)


def _name_the_same_days(one: str, other: str) -> bool:
    return one == other or {one, other} == _GREGORIAN


@lru_cache(256)
def _parse(units: str, calendar: str) -> Clock:
    import cftime

    if calendar not in _CALENDARS:
        raise InputError(f"the calendar '{calendar}' is not known", suggest(calendar, _CALENDARS))
    remedy = "Write the units as in 'hours since 2001-02-03 04:05:06'."
    match = _UNITS.fullmatch(units)
    if not match:
        raise InputError(f"the time units '{units}' cannot be read", remedy)
    hour, minute, second, zone_hours, zone_minutes = (
        Fraction(match[part] or 0) for part in ("hour", "minute", "second", "zone_hours", "zone_minutes")
    )
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", cftime.CFWarning)
            year, month, day = (int(match[part] or 1) for part in ("year", "month", "day"))
            date = cftime.datetime(year, month, day, int(hour), int(minute), int(second), calendar=calendar)
    except ValueError:
        raise InputError(f"'{units}' names a time that the calendar '{calendar}' lacks", remedy) from None
    zone = zone_hours * 3600 + zone_minutes * 60
    if match["sign"] == "-":
        zone = -zone
    origin = date.toordinal() * _DAY + hour * 3600 + minute * 60 + second - zone
    return Clock(*_unit(match["unit"].lower(), calendar), origin, calendar)


def _unit(word: str, calendar: str) -> tuple[str, Fraction]:
    singular = word.removesuffix("s")
    name = _SHORT.get(word) or _SHORT.get(singular, singular)
    if name in _SECONDS:
        return name, _SECONDS[name]
    if (name, calendar) in _FIXED_DAYS:
        return name, Fraction(_FIXED_DAYS[name, calendar] * _DAY)
    if name in ("month", "year"):
        raise InputError(f"{name}s have no one length in the calendar '{calendar}'", "Count the times in days.")
    raise InputError(f"'{word}' is not a known unit of time", suggest(word, (f"{name}s" for name in _SECONDS)))


def _precision(number: Any) -> Fraction:
    """How far a stored number may be from the time that was meant."""
    if number.dtype.kind == "f" and not float(number).is_integer():
        return Fraction(float(np.spacing(abs(number))))
    return Fraction(0)


def _nearest(exact: Fraction, dtype: np.dtype[Any], tolerance: Fraction) -> int | float | None:
    """None if no number of the type is near enough. A double's own rounding is always allowed."""
    held: int | float
    if dtype.kind == "f":
        if abs(exact) > float(np.finfo(dtype).max):
            return None
        held = float(dtype.type(float(exact)))
    else:
        held = round(exact)
        if not np.iinfo(dtype).min <= held <= np.iinfo(dtype).max:
            return None
    if dtype == np.float64 or abs(Fraction(held) - exact) <= tolerance:
        return held
    return None
