"""Brings the parts of a joined variable to one encoding. Each file may pack values and count time its own way."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hpckit.model.errors import InputError
from hpckit.store.codec import Read
from hpckit.store.layout import Region
from hpckit.store.metadata import plain
from hpckit.store.packing import PACKING, decode
from hpckit.store.sources.base import Variable

_IN_OLD_TERMS = (*PACKING, "valid_min", "valid_max", "valid_range", "actual_range")
_NANOSECONDS = {
    "day": 86400 * 10**9, "hour": 3600 * 10**9, "minute": 60 * 10**9, "second": 10**9,
    "millisecond": 10**6, "microsecond": 1000, "nanosecond": 1,
}  # fmt: skip
_SINCE = re.compile(
    r"\s*([a-z]+?)s? +since +(\d+)-(\d+)-(\d+)"
    r"(?:[ T]+(\d+)(?::(\d+)(?::(\d+(?:\.\d*)?))?)?)? *(?:z|utc|[+-]0?0:?(?:00)?)?\s*",
    re.IGNORECASE,
)
_MONTHS = (31, 28, 31, 30, 31, 30, 31, 31, 30, 31, 30, 31)
_FIXED_CALENDARS = {
    **dict.fromkeys(("noleap", "365_day"), _MONTHS),
    **dict.fromkeys(("all_leap", "366_day"), (31, 29, *_MONTHS[2:])),
    "360_day": (30,) * 12,
}


def harmonise(parts: Sequence[Variable], clocks: Sequence[Mapping[str, Any]], files: Sequence[str]) -> list[Variable]:
    """`clocks` are the attributes that give each part's units: its own, or, for bounds, its coordinate's."""
    name, kinds = parts[0].name, {part.dtype.kind for part in parts}
    if odd := _odd_one(
        [str(plain(clock.get("calendar", "standard"))).replace("gregorian", "standard") for clock in clocks]
    ):
        raise InputError(f"its {name} has another calendar than that of {files[0]}", "Stage them apart.", files[odd])
    if not kinds <= {*"iuf"} and (odd := _odd_one([part.dtype.kind for part in parts])):
        cause = f"its {name} holds {parts[odd].dtype}, and that of {files[0]} {parts[0].dtype}"
        raise InputError(cause, "Convert one, or leave it out with `variables`.", files[odd])
    units = [plain(clock.get("units")) for clock in clocks]
    other_units = _odd_one(units)
    if not other_units and not (kinds <= {*"iuf"} and _odd_one([_packing(part) for part in parts])):
        dtype = np.result_type(*{part.dtype for part in parts})
        return [replace(part, dtype=dtype) for part in parts]
    shifts, attrs = [(Fraction(1), Fraction(0))] * len(parts), parts[0].attrs
    if other_units:
        origins = [_origin(unit, str(plain(clocks[0].get("calendar", "standard"))).lower()) for unit in units]
        if None in origins or not kinds <= {*"iuf"}:
            cause = f"its {name} is in '{units[other_units]}', and that of {files[0]} in '{units[0]}'"
            raise InputError(cause, "Convert one, or leave it out with `variables`.", files[other_units])
        known = [origin for origin in origins if origin]
        step, word = min((step, word) for step, word, _ in known)
        shifts = [(Fraction(own, step), Fraction(start - known[0][2]) / step) for own, _, start in known]
        if "units" in attrs:
            attrs = {**attrs, "units": f"{word}s {units[0][units[0].lower().index('since') :]}"}
    packed = any(key in part.attrs for part in parts for key in PACKING)
    whole = not packed and "f" not in kinds and all(shift.denominator == 1 for _, shift in shifts)
    single = not other_units and all(_decodes_as_single(part) for part in parts)
    dtype = np.dtype("i8" if whole else "f4" if single else "f8")
    attrs = {key: value for key, value in attrs.items() if key not in _IN_OLD_TERMS}
    return [
        replace(
            part,
            dtype=dtype,
            attrs=attrs,
            copies=part.copies + 2,
            read=_Decoded(part.read, {key: part.attrs[key] for key in PACKING if key in part.attrs}, dtype, *shift),
        )
        for part, shift in zip(parts, shifts, strict=True)
    ]


def _odd_one(values: Sequence[Any]) -> int:
    """The first that differs from the first, or 0."""
    return next((index for index, value in enumerate(values) if value != values[0]), 0)


def _packing(part: Variable) -> str:
    return repr([plain(part.attrs.get(key)) for key in PACKING])


def _decodes_as_single(part: Variable) -> bool:
    """As xarray decodes it."""
    factors = [np.asarray(part.attrs[key]).dtype for key in ("scale_factor", "add_offset") if key in part.attrs]
    return np.result_type(np.float32, part.dtype, *factors) == np.float32


def _origin(units: Any, calendar: str) -> tuple[int, str, Fraction] | None:
    """The length and name of a unit such as 'days since 2001-02-03', and its zero, in nanoseconds."""
    if not (match := _SINCE.fullmatch(str(units))) or (word := match[1].lower()) not in _NANOSECONDS:
        return None
    year, month, day = map(int, match.group(2, 3, 4))
    if months := _FIXED_CALENDARS.get(calendar):
        days = year * sum(months) + sum(months[: month - 1]) + day
    elif calendar == "proleptic_gregorian" or (calendar in ("standard", "gregorian") and year > 1582):
        days = int(np.datetime64(f"{year:04}-{month:02}-{day:02}").astype(int))
    else:
        return None
    hour, minute, second = (Fraction(text or 0) for text in match.group(5, 6, 7))
    return _NANOSECONDS[word], word, (((days * 24 + hour) * 60 + minute) * 60 + second) * 10**9


@dataclass(frozen=True)
class _Decoded:
    read: Read
    packing: Mapping[str, Any]
    dtype: np.dtype[Any]
    factor: Fraction
    shift: Fraction

    def __call__(self, region: Region) -> NDArray[Any]:
        values = decode(self.read(region), self.packing, self.dtype)
        if self.factor != 1 or self.shift:
            number = int if self.dtype.kind == "i" else float
            values *= number(self.factor)
            values += number(self.shift)
        return values
