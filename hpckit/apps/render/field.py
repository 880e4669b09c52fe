"""The array that is rendered: which one of the store it is, and its coordinates."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import hpckit
from hpckit.apps.arrays import Units, dimension_names, stated_units
from hpckit.apps.render.axis import Axis, read_axis

#: The attributes by which an array names those that only describe it.
_LINKS = ("coordinates", "bounds", "climatology", "ancillary_variables")


@dataclass(frozen=True)
class Field:
    store: str
    #: The array's path in the store; "" if the store is the array.
    name: str
    #: All of the store's arrays, by their paths.
    arrays: Mapping[str, Any]
    axes: tuple[Axis, ...]
    units: str

    @property
    def array(self) -> Any:
        return self.arrays[self.name]

    @property
    def title(self) -> str:
        return self.with_units(self.name.rpartition("/")[2])

    def with_units(self, text: str) -> str:
        return f"{text} ({self.units})".strip() if self.units else text

    def auxiliary_coordinates(self) -> dict[str, Any]:
        """The arrays that its attribute `coordinates` names."""
        paths = {name: _beside(self.name, name, self.arrays) for name in _linked(self.array, "coordinates")}
        return {name: self.arrays[path] for name, path in paths.items() if path}

    def stamp(self) -> tuple[int, ...]:
        """Changes when the array does: the number of its files, their bytes, and the latest change to any."""
        files = [file.stat() for file in Path(self.store, self.name).rglob("*") if file.is_file()]
        stamp = len(files), sum(file.st_size for file in files), max((file.st_mtime_ns for file in files), default=0)
        if any(key in self.array.attrs for key in ("_Unsigned", "valid_range", "valid_min", "valid_max")):
            return (*stamp, 1)  # hpckit 0.1.0 ignored these, so its frames of this array must not be kept
        return stamp


def open_field(store: str, variable: str | None, units: Units = None) -> Field:
    """With no `variable`, the store's one array with the most dimensions."""
    arrays = _arrays(_open(store))
    usable = {name: a for name, a in arrays.items() if a.ndim > 1 and a.size and a.dtype.kind in "biuf"}
    if not usable:
        found = ", ".join(f"{name or 'one of shape'} {array.shape}" for name, array in arrays.items()) or "nothing"
        cause = f"there is no array of real numbers with two axes or more; it holds {found}"
        raise hpckit.InputError(cause, "Give another.", store)
    if variable is None or "" in usable:
        variable = _likeliest(usable, arrays, store)
    if variable not in usable:
        cause = f"there is no array '{variable}' of real numbers with two axes or more"
        raise hpckit.InputError(cause, hpckit.suggest(str(variable), usable), store)
    return describe(os.path.abspath(store), variable, arrays, units)


def describe(store: str, name: str, arrays: Mapping[str, Any], units: Units = None) -> Field:
    array, own = arrays[name], name.rpartition("/")[2]
    dims = [dim or f"dim_{number}" for number, dim in enumerate(dimension_names(array))]
    coordinates = {}
    for dim, length in zip(dims, array.shape, strict=True):
        path = _beside(name, dim, arrays)
        if path and arrays[path].shape == (length,):
            coordinates[dim] = arrays[path]
    stated = stated_units(units, [own, *coordinates])
    axes = []
    for dim, length in zip(dims, array.shape, strict=True):
        if dim in coordinates:
            axes.append(read_axis(dim, coordinates[dim], slice(None), stated.get(dim)))
        else:
            axes.append(Axis(dim, length))
    return Field(store, name, arrays, tuple(axes), stated.get(own) or str(array.attrs.get("units") or ""))


def _likeliest(usable: Mapping[str, Any], arrays: Mapping[str, Any], store: str) -> str:
    describing = {
        _beside(name, other, arrays)
        for name, array in arrays.items()
        for key in _LINKS
        for other in _linked(array, key)
    }
    data = [name for name in usable if name not in describing] or list(usable)
    # Those of three or four axes need no further choice.
    data = [name for name in data if usable[name].ndim in (3, 4)] or data
    most = max(usable[name].ndim for name in data)
    widest = [name for name in data if usable[name].ndim == most]
    if "pressure" in widest:
        return "pressure"
    if len(widest) > 1:
        remedy = f"Set variable to one of: {', '.join(sorted(set(usable) - describing or usable))}."
        raise hpckit.InputError("it is not clear which array to render", remedy, store)
    return widest[0]


def _linked(array: Any, attribute: str) -> list[str]:
    return str(array.attrs.get(attribute, "")).split()


def _beside(path: str, name: str, arrays: Mapping[str, Any]) -> str | None:
    """The path of the array `name` in the group of `path`, or else in the nearest group around that."""
    groups = path.split("/")[:-1]
    candidates = ("/".join([*groups[:depth], name]) for depth in range(len(groups), -1, -1))
    return next((candidate for candidate in candidates if candidate in arrays), None)


def _open(store: str) -> Any:
    if "://" in os.fspath(store):  # the error leaves the URL out, since it may hold a credential
        remedy = "Copy it here with `hpckit stage`: each snapshot is read more than once."
        raise hpckit.InputError("a store is rendered from a filesystem, not from a URL", remedy)
    if os.path.exists(store) and not any(Path(store, name).exists() for name in ("zarr.json", ".zgroup", ".zarray")):
        raise hpckit.InputError("this is not a Zarr store", "Make one from it with `hpckit stage`.", store)
    return hpckit.open_store(store)


def _arrays(root: Any) -> dict[str, Any]:
    if hasattr(root, "shape"):
        return {"": root}
    return {name: member for name, member in root.members(max_depth=None) if hasattr(member, "shape")}
