"""The files of a pattern, joined along a dimension."""

from __future__ import annotations

import bisect
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hpckit.model.errors import InputError
from hpckit.model.secrets import redact
from hpckit.model.units import MIB
from hpckit.store.codec import Read
from hpckit.store.layout import Region, extent, item_bytes
from hpckit.store.locations import reading
from hpckit.store.metadata import plain
from hpckit.store.sources.base import Dataset, Variable
from hpckit.store.sources.units import harmonise

#: A variable that lacks the dimension is compared between the files if it is no larger than this.
_COMPARED = 16 * MIB


def join(datasets: Sequence[Dataset], locations: Sequence[str], dim: str | None) -> Dataset:
    """Along `dim` if the files have it, and else along a new first axis of that name."""
    files = [redact(location) for location in locations]
    tables = [{variable.name: variable for variable in dataset.variables} for dataset in datasets]
    for file, table in zip(files, tables, strict=True):
        for name in sorted(table.keys() ^ tables[0].keys()):
            cause = f"it has {'the' if name in table else 'no'} variable '{name}', unlike {files[0]}"
            raise InputError(cause, "Narrow the pattern, or choose what they share with `variables`.", file)
    first = datasets[0]
    dims = {name for variable in first.variables for name in _dims(variable)}
    dim = dim or _default_dim(first, dims)
    bounded = {
        plain(v.attrs.get("bounds")): v.name for v in first.variables if isinstance(plain(v.attrs.get("bounds")), str)
    }
    variables = []
    for name, variable in tables[0].items():
        parts = [table[name] for table in tables]
        if dim not in dims and (name.rpartition("/")[2],) != variable.dims:
            parts = [_with_axis(part, dim) for part in parts]
        if dim not in _dims(parts[0]):
            _check_same(parts, locations, dim)
            variables.append(variable)
            continue
        clocks = [table[name if "units" in variable.attrs else bounded.get(name, name)].attrs for table in tables]
        variables.append(_concatenate(harmonise(parts, clocks, files), locations, dim, stacked=dim not in dims))
    return Dataset(variables, first.groups)


def _dims(variable: Variable) -> tuple[str, ...]:
    return variable.dims or tuple(f"dim_{axis}" for axis in range(len(variable.shape)))


def _default_dim(first: Dataset, dims: set[str]) -> str:
    if [variable.name for variable in first.variables] == ["data"] and not first.unlimited and not first.groups:
        return "file"
    names = {*dims, *(variable.name for variable in first.variables if not variable.shape)}
    growing = [dim for dim in dict.fromkeys(first.unlimited) if dim in dims]
    if len(found := growing if len(growing) == 1 else [name for name in names if name.lower() == "time"]) != 1:
        remedy = f"Give `join` one of {', '.join(sorted(dims))}, or a new name to stack the files."
        raise InputError("it is not clear along which dimension the files are joined", remedy)
    return found[0]


def _with_axis(part: Variable, dim: str) -> Variable:
    grain = None if part.grain is None else (1, *part.grain)
    return replace(part, shape=(1, *part.shape), dims=(dim, *_dims(part)), grain=grain, read=_Lifted(part.read))


def _check_same(parts: Sequence[Variable], locations: Sequence[str], dim: str) -> None:
    first = parts[0]
    small = math.prod(first.shape) * item_bytes(first.dtype) <= _COMPARED

    def content(part: Variable, location: str) -> Any:
        with reading(location):
            return part.read(tuple(slice(0, n) for n in part.shape)) if small and all(part.shape) else part.shape

    expected = content(first, locations[0])
    for part, location in zip(parts[1:], locations[1:], strict=True):
        if part.shape != first.shape or not np.array_equal(
            content(part, location), expected, first.dtype.kind in "fcMm"
        ):
            cause = f"its {first.name} has no dimension {dim}, and differs from that of {redact(locations[0])}"
            remedy = "Narrow the pattern, join along another dimension, or leave it out with `variables`."
            raise InputError(cause, remedy, redact(location))


def _concatenate(parts: Sequence[Variable], locations: Sequence[str], dim: str, stacked: bool) -> Variable:
    first, axis = parts[0], _dims(parts[0]).index(dim)
    for part, location in zip(parts, locations, strict=True):
        if _dims(part) != _dims(first) or _put(part.shape, axis, 0) != _put(first.shape, axis, 0):
            own, other = (dict(zip(_dims(one)[stacked:], one.shape[stacked:], strict=True)) for one in (part, first))
            cause = f"its {first.name} has the shape {own}, and that of {redact(locations[0])} {other}"
            raise InputError(cause, "Narrow the pattern, or give `join` the dimension that differs.", redact(location))
    starts = tuple(itertools.accumulate((part.shape[axis] for part in parts), initial=0))
    grains = [_put(part.grain, axis, min(part.grain[axis], part.shape[axis])) for part in parts if part.grain]
    return replace(
        first,
        shape=_put(first.shape, axis, starts[-1]),
        grain=tuple(max(*lengths, 1) for lengths in zip(*grains, strict=True)) if grains else None,
        fortran=first.fortran and not stacked,
        copies=1 + max(part.copies for part in parts),
        attrs=_shared([part.attrs for part in parts]),
        read=_Joined(tuple(part.read for part in parts), tuple(locations), starts, axis, first.dtype),
    )


def _shared(attributes: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """The first file's, but for a range of values that holds for that file alone."""
    return {key: value for key, value in attributes[0].items() if key != "actual_range" or len(attributes) == 1}


def _put(values: tuple[Any, ...], axis: int, value: Any) -> tuple[Any, ...]:
    return (*values[:axis], value, *values[axis + 1 :])


@dataclass(frozen=True)
class _Lifted:
    read: Read

    def __call__(self, region: Region) -> NDArray[Any]:
        return np.asarray(self.read(region[1:]))[None]


@dataclass(frozen=True)
class _Joined:
    parts: tuple[Read, ...]
    locations: tuple[str, ...]
    starts: tuple[int, ...]
    axis: int
    dtype: np.dtype[Any]

    def __call__(self, region: Region) -> NDArray[Any]:
        out, begin = np.empty(extent(region), self.dtype), region[self.axis].start
        for number, first, last in self._spans(begin, region[self.axis].stop):
            own = slice(first - self.starts[number], last - self.starts[number])
            with reading(self.locations[number]):
                data = self.parts[number](_put(region, self.axis, own))
            out[(slice(None),) * self.axis + (slice(first - begin, last - begin),)] = data
            del data
        return out

    def _spans(self, begin: int, end: int) -> Iterator[tuple[int, int, int]]:
        for number in range(bisect.bisect_right(self.starts, begin) - 1, bisect.bisect_left(self.starts, end)):
            if (first := max(begin, self.starts[number])) < (last := min(end, self.starts[number + 1])):
                yield number, first, last
