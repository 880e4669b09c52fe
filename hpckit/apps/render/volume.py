"""The array that is rendered, read a region at a time."""

from __future__ import annotations

import math
import os
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

import hpckit
from hpckit.apps.arrays import dimension_names, points_up
from hpckit.apps.render.bricks import Floats, Region

#: Where coordinates do not give its proportions, no edge of a volume is drawn shorter than this part of the longest.
_THINNEST = 0.25


@dataclass(frozen=True)
class Volume:
    """As it is shown: z runs down, and an axis of one cell has that cell twice."""

    store: str
    #: The array's path in the store; "" if the store is the array.
    name: str
    #: Changes when the array does: the number of its files, their bytes, and the latest change to any.
    stamp: tuple[int, ...]
    #: None for an array of three dimensions.
    snapshots: int | None
    stored: tuple[int, ...]
    chunks: tuple[int, ...]
    flipped: tuple[bool, ...]
    spacing: tuple[float, ...]
    #: For the colour bar, and for each snapshot.
    title: str
    captions: tuple[str, ...]

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(max(length, 2) for length in self.stored)

    def read(self, snapshot: int, region: Region) -> Floats:
        wanted = [
            slice(0, 1) if n == 1 else slice(n - part.stop, n - part.start) if flipped else part
            for part, n, flipped in zip(region, self.stored, self.flipped, strict=True)
        ]
        try:
            stored = self._array[(*([] if self.snapshots is None else [snapshot]), *wanted)]
        except (ValueError, RuntimeError) as error:
            cause = f"{self.name or 'the array'} cannot be decoded: {error}"
            raise hpckit.StoreError(cause, "`hpckit verify` tells which part is damaged.", self.store) from None
        values = np.flip(hpckit.unpack(self._array, stored), tuple(np.flatnonzero(self.flipped)))
        shape = tuple(part.stop - part.start for part in region)
        return np.ascontiguousarray(values) if values.shape == shape else np.broadcast_to(values, shape).copy()

    @cached_property
    def _array(self) -> Any:
        root = hpckit.open_store(self.store, check=False)
        return root[self.name] if self.name else root


def open_volume(store: str, variable: str | None) -> Volume:
    """With no `variable`, the store's one array with the most dimensions."""
    root = _open(store)
    arrays = _arrays(root)
    usable = {name: a for name, a in arrays.items() if a.ndim in (3, 4) and a.size and a.dtype.kind in "biuf"}
    if not usable:
        found = ", ".join(f"{name or 'one of shape'} {array.shape}" for name, array in arrays.items()) or "nothing"
        raise hpckit.InputError(
            f"there is no 3-D or 4-D array of real numbers; it holds {found}", "Give another.", store
        )
    if variable is None or "" in usable:
        widest = [name for name, array in usable.items() if array.ndim == max(a.ndim for a in usable.values())]
        if len(widest) > 1 and "pressure" not in widest:
            remedy = f"Set variable to one of: {', '.join(sorted(usable))}."
            raise hpckit.InputError("it is not clear which array to render", remedy, store)
        variable = "pressure" if "pressure" in widest else widest[0]
    if variable not in usable:
        remedy = hpckit.suggest(str(variable), usable)
        raise hpckit.InputError(f"there is no 3-D or 4-D array '{variable}'", remedy, store)
    return _describe(os.path.abspath(store), variable, arrays)


def open_backdrop(volume: Volume, name: str | None) -> Volume | None:
    """The default, velocity, is taken only where it suits."""
    arrays = _arrays(_open(volume.store))
    suitable = [key for key, array in arrays.items() if array.shape == volume.stored and key != volume.name]
    if name in suitable:
        return _describe(volume.store, str(name), arrays)
    if name and name != "velocity":
        remedy = hpckit.suggest(name, suitable)
        raise hpckit.InputError(f"there is no backdrop '{name}' of shape {volume.stored}", remedy)
    return None


def _stamp(folder: Path) -> tuple[int, ...]:
    files = [file.stat() for file in folder.rglob("*") if file.is_file()]
    return len(files), sum(file.st_size for file in files), max((file.st_mtime_ns for file in files), default=0)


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


def _describe(store: str, name: str, arrays: dict[str, Any]) -> Volume:
    array, folder = arrays[name], name[: name.rfind("/") + 1]
    dims = dimension_names(array)
    found = (arrays.get(folder + dim) if dim else None for dim in dims)
    axes = [
        axis if axis is not None and axis.shape == (length,) and axis.dtype.kind in "iufM" else None
        for axis, length in zip(found, array.shape, strict=True)
    ]
    stored, space = array.shape[-3:], axes[-3:]
    spans = [float(axis[-1]) - float(axis[0]) if axis is not None and axis.dtype.kind != "M" else 0.0 for axis in space]
    up = space[0] is not None and points_up(dims[-3], space[0].attrs)
    north = space[1] is not None and (dims[-2].lower().startswith("lat") or "north" in str(space[1].attrs.get("units")))
    flipped = (spans[0] > 0 if up else spans[0] < 0, spans[1] > 0 and north, False)
    units = array.attrs.get("units")
    title = f"{name.rpartition('/')[2]}{f' ({units})' if units else ''}".strip()
    captions = _captions(dims[0], axes[0], array.shape[0]) if array.ndim == 4 else ("",)
    snapshots = array.shape[0] if array.ndim == 4 else None
    stamp = _stamp(Path(store, name))
    if "_Unsigned" in array.attrs:
        stamp += (1,)  # hpckit 0.1.0 ignored the attribute, so its frames of this array must not be kept
    return Volume(
        store,
        name,
        stamp,
        snapshots,
        stored,
        array.chunks[-3:],
        flipped,
        _spacing(stored, space, spans),
        title,
        captions,
    )


def _spacing(stored: tuple[int, ...], axes: list[Any], spans: list[float]) -> tuple[float, ...]:
    """True proportions if the coordinates share their units; else cells are cubes, as far as that shows anything."""
    varying = [axis for axis, length in enumerate(stored) if length > 1]
    measured = all(spans[axis] and math.isfinite(spans[axis]) for axis in varying)
    if varying and measured and len({axes[axis].attrs.get("units") for axis in varying}) == 1:
        cells = {axis: abs(spans[axis]) / (stored[axis] - 1) for axis in varying}
        return tuple(cells.get(axis, min(cells.values())) / min(cells.values()) for axis in range(3))
    return tuple(max(_THINNEST * (max(stored) - 1) / (length - 1), 1.0) if length > 1 else 1.0 for length in stored)


def _captions(dim: str, axis: Any, count: int) -> tuple[str, ...]:
    if axis is None:
        return tuple(f"{dim if dim and not dim.startswith('dim_') else 'frame'} {index}" for index in range(count))
    values, units = axis[:], str(axis.attrs.get("units", ""))
    if values.dtype.kind == "M":
        return tuple(np.datetime_as_string(values, unit="auto").tolist())
    # Just enough decimals to tell any two snapshots apart, and the same for all, so that the label stands still.
    gap = float(np.abs(np.diff(values.astype(float))).min(initial=np.inf))
    decimals = max(1 - math.floor(math.log10(gap)), 0) if 0 < gap < math.inf else 3
    form = ".0f" if (values == np.round(values)).all() else f".{decimals}f" if decimals < 7 else ".3e"
    return tuple(f"{'t' if dim == 'time' else dim} = {value:{form}} {units}".strip() for value in values)
