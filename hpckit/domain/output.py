"""What a run of a domain writes, and the store that holds it."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hpckit.domain.grid import Grid
from hpckit.model.errors import InputError
from hpckit.model.units import MIB
from hpckit.store.layout import ArraySpec
from hpckit.store.writer import StoreWriter

#: Small snapshots share a shard up to this size. Each worker holds two shards of each field.
SHARD_BYTES = 16 * MIB

#: For each field: the axes that come before the grid's, and its type.
Forms = Mapping[str, tuple[tuple[int, ...], np.dtype[Any]]]


def add_up(parts: Sequence[NDArray[Any]]) -> NDArray[Any]:
    return np.asarray(np.sum(parts, axis=0))


@dataclass(frozen=True)
class Series:
    """A measurement after every step. `combine` makes its rows from those of each block, in the order of `blocks`."""

    name: str
    #: The axes of one row, and their lengths.
    dims: Mapping[str, int] = field(default_factory=dict)
    combine: Callable[[Sequence[NDArray[Any]]], NDArray[Any]] = add_up
    dtype: str = "f8"


@dataclass(frozen=True)
class Output:
    """A store with each field of the snapshots as NAME(time, z, y, x), and the series as NAME(sample, ...)."""

    path: str | os.PathLike[str]
    #: Steps between snapshots; the last step always has one. None gives only that one, and 0 gives none.
    every: int | None = None
    #: The length of a step, in `units["time"]`.
    dt: float = 1.0
    #: By the name of each array.
    units: Mapping[str, str] = field(default_factory=dict)
    attrs: Mapping[str, Any] = field(default_factory=dict)
    series: Series | None = None
    #: Small arrays to add, each with the names of its axes.
    arrays: Mapping[str, tuple[tuple[str, ...], NDArray[Any]]] = field(default_factory=dict)

    def stops(self, steps: int) -> list[int]:
        """The steps that have a snapshot."""
        return [] if self.every == 0 else [*range(self.every or steps, steps, self.every or steps), steps]

    def small_arrays(self, grid: Grid, steps: int) -> dict[str, tuple[tuple[str, ...], NDArray[Any]]]:
        axes = {dim: grid.coordinates(axis) for axis, dim in enumerate(grid.dims)}
        if stops := self.stops(steps):
            axes["time"] = np.array(stops, np.float64) * self.dt
        if self.series:
            axes["sample"] = np.arange(1.0, steps + 1) * self.dt
        return {**{name: ((name,), values) for name, values in axes.items()}, **self.arrays}


def block_spec(
    name: str, form: tuple[tuple[int, ...], np.dtype[Any]], grid: Grid, block: Sequence[int], *time: int
) -> ArraySpec:
    """An array whose shards are blocks, so that each has one writer. `time` is its snapshots, in all and a shard."""
    before, dtype = form
    chunks = ArraySpec(name, (*before, *block), dtype, shards=(*before, *block)).chunks
    dims = (*(f"{name}_{axis}" for axis in range(len(before))), *grid.dims)
    ones = (1,) * bool(time)
    shape, shards = (*time[:1], *before, *grid.shape), (*time[1:], *before, *block)
    return ArraySpec(name, shape, dtype, ("time",) * bool(time) + dims, {}, (*ones, *chunks), shards)


def snapshots_per_shard(forms: Forms, block: Sequence[int], snapshots: int) -> int:
    largest = max((math.prod(before) * dtype.itemsize for before, dtype in forms.values()), default=1)
    return max(min(SHARD_BYTES // (largest * math.prod(block)), snapshots), 1)


def output_writer(output: Output, grid: Grid, steps: int, blocked: Sequence[ArraySpec]) -> StoreWriter:
    """`blocked` are the arrays that the workers write."""
    small = output.small_arrays(grid, steps)
    arrays = [*blocked, *(ArraySpec(name, data.shape, data.dtype, dims) for name, (dims, data) in small.items())]
    if series := output.series:
        shape = (steps, *series.dims.values())
        arrays.append(ArraySpec(series.name, shape, np.dtype(series.dtype), ("sample", *series.dims)))
    names = [spec.name for spec in arrays]
    if twice := {name for name in names if names.count(name) > 1}:
        raise InputError(f"the output would have two arrays named {min(twice)}", "Rename the field.", str(output.path))
    units = dict.fromkeys(grid.dims, grid.units) | {"sample": output.units.get("time", "")} | dict(output.units)
    labelled = [
        ArraySpec(a.name, a.shape, a.dtype, a.dims, {"units": units[a.name]}, a.chunks, a.shards)
        if units.get(a.name)
        else a
        for a in arrays
    ]
    return StoreWriter(Path(os.path.abspath(output.path)), labelled, {"": dict(output.attrs)}, overwrite=True)
