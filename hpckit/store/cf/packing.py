"""From stored numbers to the values that they stand for: scales, offsets, signs and missing values."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from hpckit.store.metadata import plain, read_fill_attribute

SCALING = ("scale_factor", "add_offset")
#: The attributes that `decode` reads.
PACKING = (*SCALING, "_FillValue", "missing_value", "_Unsigned")
#: It reads these too, where they are given. xarray does not, so they count only where they would otherwise be lost.
VALIDITY = ("valid_range", "valid_min", "valid_max")


def unpack(array: Any, stored: NDArray[Any], dtype: DTypeLike = np.float32, only_valid: bool = False) -> NDArray[Any]:
    """The values that a part of a Zarr array stands for.

    It applies `_Unsigned`, `scale_factor` and `add_offset`, and puts NaN for `_FillValue` and `missing_value`.

    Args:
        array: the Zarr array, for its attributes.
        stored: the part, as it was read. Where there is nothing to do, it is the result itself.
        dtype: the result's type of float.
        only_valid: put NaN for what lies outside `valid_range`, `valid_min` and `valid_max` too.

    Example:
        temperature = hpckit.open_store("era5.zarr")["t2m"]
        first_day = hpckit.unpack(temperature, temperature[:24])
    """
    attrs = {key: value for key, value in array_attributes(array).items() if only_valid or key not in VALIDITY}
    # A scale is applied at the precision of the stored floats, or in double precision to integers.
    working = np.result_type(stored.dtype, 1.0) if is_scaled(attrs) else np.dtype(dtype)
    with np.errstate(over="ignore"):
        if any(key in attrs for key in PACKING + VALIDITY):
            return decode(stored, attrs, working).astype(dtype, copy=False)
        return np.asarray(stored, dtype)


def decode(stored: NDArray[Any], attrs: Mapping[str, Any], dtype: np.dtype[Any]) -> NDArray[Any]:
    """A new array of `dtype`, which must be a type of float if `attrs` has any of PACKING or VALIDITY."""
    numbers = _with_true_sign(stored, attrs)
    values = np.array(numbers, dtype)
    if is_scaled(attrs):
        values *= dtype.type(plain(attrs.get("scale_factor", 1)))
        values += dtype.type(plain(attrs.get("add_offset", 0)))
    for marker in _missing_markers(attrs, stored.dtype):
        values[stored == marker] = np.nan
        if numbers is not stored:  # files give a byte's marker as -1 or as 255
            values[numbers == marker] = np.nan
    for limit, is_beyond in _limits(attrs):
        if limit.dtype.kind == "f" and stored.dtype.kind in "iu" and is_scaled(attrs):
            values[is_beyond(values, limit)] = np.nan  # against CF, some files give them unpacked
        elif stored.dtype.kind == "f":
            values[is_beyond(stored, limit.astype(stored.dtype))] = np.nan
        elif numbers is not stored and limit < 0:  # it has the wrong sign, as the values had
            values[is_beyond(numbers, limit.astype(numbers.dtype))] = np.nan
        else:
            values[is_beyond(numbers, limit)] = np.nan
    return values


def _limits(attrs: Mapping[str, Any]) -> list[tuple[Any, np.ufunc]]:
    """The least and the greatest valid value, where they are given, each with the test for a value beyond it."""
    ends = np.ravel(plain(attrs.get("valid_range", ()))).tolist()
    if len(ends) != 2:
        ends = [plain(attrs.get("valid_min")), plain(attrs.get("valid_max"))]
    limits = zip(map(np.ravel, ends), (np.less, np.greater), strict=True)
    return [(end[0], test) for end, test in limits if end.size == 1 and end.dtype.kind in "iuf"]


def array_attributes(array: Any) -> dict[str, Any]:
    """The attributes of a Zarr array, with `_FillValue` as a netCDF file would have it."""
    attrs = dict(array.attrs)
    if array.metadata.zarr_format == 2 and "_ARRAY_DIMENSIONS" in attrs and array.fill_value is not None:
        attrs["_FillValue"] = array.fill_value  # where xarray keeps it in format 2
    elif "_FillValue" in attrs:
        attrs["_FillValue"] = read_fill_attribute(attrs["_FillValue"], array.dtype)
    return attrs


def is_scaled(attrs: Mapping[str, Any]) -> bool:
    return any(key in attrs for key in SCALING)


def _with_true_sign(stored: NDArray[Any], attrs: Mapping[str, Any]) -> NDArray[Any]:
    """netCDF 3 has no unsigned types and OPeNDAP no signed byte, so `_Unsigned` says how to read the bits."""
    unsigned = str(plain(attrs.get("_Unsigned"))).lower()
    if unsigned == "true" and stored.dtype.kind == "i":
        return stored.view(stored.dtype.str.replace("i", "u"))
    if unsigned == "false" and stored.dtype.kind == "u":
        return stored.view(stored.dtype.str.replace("u", "i"))
    return stored


def _missing_markers(attrs: Mapping[str, Any], stored: np.dtype[Any]) -> list[Any]:
    markers: list[Any] = []
    for key in ("_FillValue", "missing_value"):
        given = np.ravel(read_fill_attribute(attrs.get(key, ())))
        if given.dtype.kind not in "iuf":
            continue
        if stored.kind == "f":
            # 1e20 as a double, which is how JSON holds it, does not equal 1e20 as a single.
            with np.errstate(over="ignore"):
                given = given.astype(stored)
        markers.extend(given)
    return markers
