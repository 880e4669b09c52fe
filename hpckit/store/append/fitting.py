"""Gives a file's arrays the encoding of the store that they go into, or says what keeps them out."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hpckit.model.errors import InputError
from hpckit.store.cf import PACKING, clock_of, convert_times, decode, is_scaled, is_time, same_calendar
from hpckit.store.codec import Read
from hpckit.store.layout import ArraySpec, Region
from hpckit.store.metadata import plain, stored_attributes
from hpckit.store.sources.base import Variable
from hpckit.store.sources.mosaic import dims_of, repeated
from hpckit.store.sources.parts import (
    Part,
    lost_attributes,
    other_flags,
    other_projection,
    other_transform,
    unit_attributes,
)

START_AGAIN = "make the store again from all its files, old and new, with --overwrite and --append"


@dataclass(frozen=True)
class Fitted:
    part: Part
    #: The arrays that are unpacked on the way, each with the error for a store that was not meant to take that.
    unpacked: Mapping[str, InputError]


def fit(part: Part, specs: Mapping[str, ArraySpec]) -> Fitted:
    """Each array gets the type, the axes and the time origin that it has in the store."""
    variables, unpacked, notes = [], {}, list(part.dataset.notes)
    for name, variable in part.variables.items():
        if name not in specs:
            remedy = f"Leave it out with `variables`, or {START_AGAIN}."
            raise InputError(f"it has the variable '{name}', which the store lacks", remedy, part.file)
        spec = specs[name]
        own, wanted = unit_attributes(part.variables, name), unit_attributes(specs, name)
        _check_meaning(variable, own, spec, wanted, part.file)
        if key := other_transform(part, name, spec.attrs):
            cause = f"it has another grid: the {key} of its {name} differs from the store's"
            raise InputError(cause, "Put it on the store's grid, or give it a store of its own.", part.file)
        if lost := lost_attributes(variable.attrs, spec.attrs):
            notes.append(f"{name} keeps the attributes that it has in the store, and not the files' {', '.join(lost)}")
        read = variable.read
        if _packing(variable.dtype, variable.attrs) != _packing(spec.dtype, spec.attrs):
            unpacked[name] = _other_packing(variable, spec, part.file)
            if spec.dtype.kind != "f" or _packing(spec.dtype, spec.attrs) or not _fits(variable.dtype, spec.dtype):
                raise unpacked[name]
            read = _Unpacked(read, variable.attrs, np.dtype("f8") if is_time(wanted) else spec.dtype)
        if _needs_converting(variable, own, spec, wanted):
            read = _Converted(read, own, wanted, spec)
        elif not _fits(variable.dtype, spec.dtype):
            cause = f"its {name} holds {variable.dtype.name}, which the store's {spec.dtype.name} cannot"
            raise InputError(cause, f"Convert it, or {START_AGAIN}.", part.file)
        copies = variable.copies + 2 * (read is not variable.read)
        variable = replace(variable, dtype=spec.dtype, attrs=spec.attrs, read=read, copies=copies)
        variables.append(_with_axes(variable, spec, part))
    return Fitted(Part(part.location, replace(part.dataset, variables=variables, notes=tuple(notes))), unpacked)


def _check_meaning(
    variable: Variable, own: Mapping[str, Any], spec: ArraySpec, wanted: Mapping[str, Any], file: str
) -> None:
    """`own` and `wanted` give the units of the file's array and of the store's."""
    name, remedy = variable.name, "Convert it, or give it a store of its own."
    units, stored_units = (str(plain(attrs.get("units", ""))).strip() for attrs in (own, wanted))
    if is_time(own) and is_time(wanted):
        if not same_calendar(own, wanted):
            one, other = (plain(attrs.get("calendar", "standard")) for attrs in (own, wanted))
            raise InputError(f"its {name} has the calendar '{one}', and the store's '{other}'", remedy, file)
        if units != stored_units and is_scaled(spec.attrs):
            cause = f"its {name} is in '{units}', and the store's is packed in '{stored_units}'"
            raise InputError(cause, f"Convert it, or {START_AGAIN}.", file)
    elif units != stored_units:
        raise InputError(f"its {name} has the units '{units}', and the store's '{stored_units}'", remedy, file)
    if key := other_flags(variable.attrs, spec.attrs):
        raise InputError(f"its {name} has other {key} than the store's", remedy, file)
    if key := other_projection(spec.attrs, stored_attributes(variable.dtype, variable.attrs)):
        raise InputError(f"it has another projection than the store: the {key} of its {name} differs", remedy, file)


def _packing(dtype: np.dtype[Any], attrs: Mapping[str, Any]) -> dict[str, Any]:
    """Without what changes no value. It is as a store keeps it, since only that can be compared with a store's."""
    stored = stored_attributes(dtype, attrs)
    packing = {key: stored[key] for key in PACKING if key in stored}
    for key, neutral in (("scale_factor", 1), ("add_offset", 0)):
        if packing.get(key) == neutral:
            del packing[key]
    if "_Unsigned" in packing:
        packing["type"] = dtype.name  # which decides what the bits stand for
    return {key: value for key, value in packing.items() if value == value}


def _other_packing(variable: Variable, spec: ArraySpec, file: str) -> InputError:
    own, wanted = _packing(variable.dtype, variable.attrs), _packing(spec.dtype, spec.attrs)
    key = next(key for key in (*PACKING, "type") if own.get(key) != wanted.get(key))
    cause = f"its {variable.name} has another packing than the store's: "
    cause += f"its {key} is {own.get(key, 'not given')}, and the store's {wanted.get(key, 'not given')}"
    return InputError(cause, f"Pack it alike, or {START_AGAIN}: files that differ are then stored unpacked.", file)


def _fits(dtype: np.dtype[Any], stored: np.dtype[Any]) -> bool:
    """Whether no value is lost."""
    if stored.kind == "O":
        return dtype.kind in "OUT"
    alike = dtype.kind == stored.kind or {dtype.kind, stored.kind} <= {*"iuf"}
    return alike and bool(np.can_cast(dtype, stored, "safe"))


def _needs_converting(variable: Variable, own: Mapping[str, Any], spec: ArraySpec, wanted: Mapping[str, Any]) -> bool:
    if not is_time(wanted) or not {variable.dtype.kind, spec.dtype.kind} <= {*"iuf"}:
        return False
    try:
        return clock_of(own) != clock_of(wanted) or not _fits(variable.dtype, spec.dtype)
    except InputError:
        # Units that are spelt alike need not be understood. Others are refused when the times are read.
        return bool(plain(own["units"]) != plain(wanted["units"]))


def _with_axes(variable: Variable, spec: ArraySpec, part: Part) -> Variable:
    """The store's array may have further first axes: that of a stack, or one along which the files differed."""
    own = dims_of(variable)
    added = spec.dims[: len(spec.dims) - len(own)]
    if (*added, *own) != spec.dims:
        cause = f"its {spec.name} has the dimensions ({', '.join(own)}), and the store's ({', '.join(spec.dims)})"
        raise InputError(cause, "Give it a store of its own.", part.file)
    return repeated(variable, {dim: part.lengths.get(dim, 1) for dim in added})


@dataclass(frozen=True)
class _Unpacked:
    read: Read
    attrs: Mapping[str, Any]
    dtype: np.dtype[Any]

    def __call__(self, region: Region) -> NDArray[Any]:
        return decode(np.asarray(self.read(region)), self.attrs, self.dtype)


@dataclass(frozen=True)
class _Converted:
    """Times, counted as the store counts them. A number that marks a missing one stays."""

    read: Read
    own: Mapping[str, Any]
    wanted: Mapping[str, Any]
    spec: ArraySpec

    def __call__(self, region: Region) -> NDArray[Any]:
        values = np.asarray(self.read(region))
        markers = [self.spec.attrs[key] for key in ("_FillValue", "missing_value") if key in self.spec.attrs]
        if values.dtype == np.int64:
            markers.append(np.iinfo(np.int64).min)  # xarray's NaT
        missing = np.zeros(values.shape, bool)
        for marker in markers:
            missing |= np.isin(values, marker)
        out = np.empty(values.shape, self.spec.dtype)
        out[missing] = values[missing]
        try:
            out[~missing] = convert_times(values[~missing], self.own, self.wanted, self.spec.dtype)
        except InputError as error:
            cause = f"its {self.spec.name} cannot be counted as the store's is: {error.cause}"
            raise InputError(cause, f"To count in the finest unit of any file, {START_AGAIN}.") from None
        return out
