"""Brings the parts of a joined variable to one encoding. Each file may pack values and count time its own way."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hpckit.model.errors import InputError
from hpckit.store.cf import PACKING, SCALING, VALIDITY, Clock, clock_of, decode, is_time, same_calendar
from hpckit.store.codec import Read
from hpckit.store.layout import Region
from hpckit.store.metadata import plain
from hpckit.store.sources.base import Variable

_IN_OLD_TERMS = (*PACKING, *VALIDITY, "actual_range")


def harmonise(parts: Sequence[Variable], clocks: Sequence[Mapping[str, Any]], files: Sequence[str]) -> list[Variable]:
    """`clocks` are the attributes that give each part's units: its own, or, for bounds, its coordinate's."""
    name, kinds = parts[0].name, {part.dtype.kind for part in parts}
    if odd := _odd_one([same_calendar(clock, clocks[0]) for clock in clocks]):
        raise InputError(f"its {name} has another calendar than that of {files[0]}", "Stage them apart.", files[odd])
    if not kinds <= {*"iuf"} and (odd := _odd_one([part.dtype.kind for part in parts])):
        cause = f"its {name} holds {parts[odd].dtype}, and that of {files[0]} {parts[0].dtype}"
        raise InputError(cause, "Convert one, or leave it out with `variables`.", files[odd])
    units = [plain(clock.get("units")) for clock in clocks]
    other_units = _odd_one(units) or _other_origin(clocks)
    if not other_units and not (kinds <= {*"iuf"} and _odd_one([_packing(part) for part in parts])):
        dtype = np.result_type(*{part.dtype for part in parts})
        return [replace(part, dtype=dtype) for part in parts]
    shifts, attrs = [(Fraction(1), Fraction(0))] * len(parts), parts[0].attrs
    if other_units:
        if not all(map(is_time, clocks)) or not kinds <= {*"iuf"}:
            cause = f"its {name} is in '{units[other_units]}', and that of {files[0]} in '{units[0]}'"
            raise InputError(cause, "Convert one, or leave it out with `variables`.", files[other_units])
        known = [_clock(clock, name, file) for clock, file in zip(clocks, files, strict=True)]
        finest = min(known, key=lambda clock: clock.step)
        shifts = [clock.change_to(replace(known[0], step=finest.step)) for clock in known]
        if "units" in attrs:
            attrs = {**attrs, "units": f"{finest.unit}s {units[0][units[0].lower().index('since') :]}"}
    packed = any(key in part.attrs for part in parts for key in PACKING)
    whole = not packed and "f" not in kinds and all(n.denominator == 1 for change in shifts for n in change)
    single = not other_units and all(_decodes_as_single(part) for part in parts)
    dtype = np.dtype("i8" if whole else "f4" if single else "f8")
    attrs = {key: value for key, value in attrs.items() if key not in _IN_OLD_TERMS}
    applied = (*PACKING, *VALIDITY) if packed else ()
    return [
        replace(
            part,
            dtype=dtype,
            attrs=attrs,
            copies=part.copies + 2,
            read=_Decoded(part.read, {key: part.attrs[key] for key in applied if key in part.attrs}, dtype, *shift),
        )
        for part, shift in zip(parts, shifts, strict=True)
    ]


def _odd_one(values: Sequence[Any]) -> int:
    """The first that differs from the first, or 0."""
    return next((index for index, value in enumerate(values) if value != values[0]), 0)


def _clock(attrs: Mapping[str, Any], name: str, file: str) -> Clock:
    try:
        return clock_of(attrs)
    except InputError as error:
        raise InputError(f"its {name} cannot be converted: {error.cause}", error.remedy, file) from None


def _other_origin(clocks: Sequence[Mapping[str, Any]]) -> int:
    """A date before October 1582 is another day in the standard calendar than in the proleptic one."""
    try:
        return _odd_one([clock_of(clock).origin for clock in clocks if is_time(clock)])
    except InputError:
        return 0  # the units are spelt alike, and need not be understood


def _packing(part: Variable) -> str:
    return repr([plain(part.attrs.get(key)) for key in PACKING])


def _decodes_as_single(part: Variable) -> bool:
    """As xarray decodes it."""
    factors = [np.asarray(part.attrs[key]).dtype for key in SCALING if key in part.attrs]
    return np.result_type(np.float32, part.dtype, *factors) == np.float32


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
