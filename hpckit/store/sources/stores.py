"""Zarr stores, of format 2 or 3."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hpckit.store.layout import Region
from hpckit.store.metadata import read_fill_attribute
from hpckit.store.sources.base import Dataset, Variable


def read_zarr(root: Any) -> Dataset:
    """From an open `zarr` group or array."""
    import zarr

    if isinstance(root, zarr.Array):
        return Dataset([_variable("data", root)])
    members = dict(sorted(root.members(max_depth=None), key=lambda member: member[0]))
    groups = {name: dict(member.attrs) for name, member in members.items() if isinstance(member, zarr.Group)}
    arrays = [_variable(name, member) for name, member in members.items() if name not in groups]
    return Dataset(arrays, {"": dict(root.attrs), **groups})


def _variable(name: str, array: Any) -> Variable:
    attrs = dict(array.attrs)
    dims = attrs.pop("_ARRAY_DIMENSIONS", None)
    if dims is not None and array.metadata.zarr_format == 2 and array.fill_value is not None:
        attrs["_FillValue"] = array.fill_value  # where xarray keeps it in format 2
    elif "_FillValue" in attrs:
        attrs["_FillValue"] = read_fill_attribute(attrs["_FillValue"])
    dims = dims or getattr(array.metadata, "dimension_names", None) or ()
    # Arrays that name no axes must not share names, because their lengths may differ.
    unnamed = tuple(f"{name.rpartition('/')[2]}_dim_{axis}" for axis in range(array.ndim)) if name != "data" else ()
    return Variable(
        name, array.shape, array.dtype, partial(_read, array), tuple(dims) if dims and all(dims) else unnamed, attrs
    )


def _read(array: Any, region: Region) -> NDArray[Any]:
    return np.asarray(array[region])
