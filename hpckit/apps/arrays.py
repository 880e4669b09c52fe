"""What the conventions of netCDF say about an array in a store."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from hpckit.store.metadata import read_fill_attribute

_UPWARD_NAMES = ("height", "altitude", "elevation", "radius")


def unpack(array: Any, stored: NDArray[Any]) -> NDArray[np.float32]:
    """Some of the array's values, scaled if they are packed, and with NaN for those that are missing."""
    attrs = dict(array.attrs)
    if array.metadata.zarr_format == 2 and "_ARRAY_DIMENSIONS" in attrs:  # there xarray keeps it in another place
        attrs.setdefault("_FillValue", array.fill_value)
    values = stored
    if "scale_factor" in attrs or "add_offset" in attrs:
        values = stored * float(attrs.get("scale_factor", 1)) + float(attrs.get("add_offset", 0))
    with np.errstate(over="ignore"):
        values = np.asarray(values, np.float32)
    for key in ("_FillValue", "missing_value"):
        markers = np.ravel(read_fill_attribute(attrs.get(key, [])))
        if markers.size and markers.dtype.kind in "iuf":
            typed = markers.astype(stored.dtype) if stored.dtype.kind == "f" else markers
            values = np.where(np.isin(stored, typed), np.float32("nan"), values)
    return values


def dimension_names(array: Any) -> list[str]:
    names = getattr(array.metadata, "dimension_names", None) or array.attrs.get("_ARRAY_DIMENSIONS")
    return [name or "" for name in names or [""] * array.ndim]


def points_up(name: str, attrs: Any) -> bool:
    """Whether a vertical coordinate grows upwards."""
    return str(attrs.get("positive", "up" if name.lower() in _UPWARD_NAMES else "down")).lower() == "up"
