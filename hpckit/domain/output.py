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

#: Small snapshots share a shard up to this size. A worker holds two such shards of each field, or one larger snapshot.
SHARD_BYTES = 16 * MIB

#: For each field: the axes that come before the grid's, and its type.
Forms = Mapping[str, tuple[tuple[int, ...], np.dtype[Any]]]


def add_up(parts: Sequence[NDArray[Any]]) -> NDArray[Any]:
    return np.asarray(np.sum(parts, axis=0))


@dataclass(frozen=True)
class Series:
    """A measurement after every step.

    Args:
        name: of its array in the store.
        dims: the axes of one row, and their lengths.
        combine: makes the rows from those of each block, in the order of `domain.cut.blocks`. By default their sum.
        dtype: of its array.

    Example:
        hpckit.Output(out, series=hpckit.Series("energy"))
    """

    name: str
    dims: Mapping[str, int] = field(default_factory=dict)
    combine: Callable[[Sequence[NDArray[Any]]], NDArray[Any]] = add_up
    dtype: str = "f8"


@dataclass(frozen=True)
class Output:
    """A store with each field of the snapshots as NAME(time, z, y, x), and the series as NAME(sample, ...).

    Args:
        path: of the store.
        every: steps between snapshots; the last step always has one. None gives only that one, and 0 gives none.
        dt: the length of a step, in `units["time"]`.
        units: by the name of each array.
        attrs: the store's attributes.
        series: a measurement after every step.
        arrays: small arrays to add, each as the names of its axes and its values.

    Example:
        hpckit.Output("heat.zarr", every=10, dt=0.5, units={"time": "s", "heat": "K"})
    """

    path: str | os.PathLike[str]
    every: int | None = None
    dt: float = 1.0
    units: Mapping[str, str] = field(default_factory=dict)
    attrs: Mapping[str, Any] = field(default_factory=dict)
    series: Series | None = None
    arrays: Mapping[str, tuple[tuple[str, ...], NDArray[Any]]] = field(default_factory=dict)

    def stops(self, steps: int) -> list[int]:
        """The steps that have a snapshot.

        Args:
            steps: those of the whole run.

        Example:
            hpckit.Output(out, every=4).stops(10)  # [4, 8, 10]
        """
        return [] if self.every == 0 else [*range(self.every or steps, steps, self.every or steps), steps]

    def small_arrays(self, grid: Grid, steps: int) -> dict[str, tuple[tuple[str, ...], NDArray[Any]]]:
        """The coordinates and `arrays`, each with the names of its axes.

        Args:
            grid: the domain's.
            steps: those of the whole run.

        Example:
            _, times = output.small_arrays(grid, 100)["time"]
        """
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
