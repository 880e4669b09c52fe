"""Prepares the first files of a store that is to grow."""

from __future__ import annotations

import statistics
from dataclasses import replace

import numpy as np

from hpckit.model.errors import InputError
from hpckit.model.secrets import redact
from hpckit.store.cf import is_scaled, is_time
from hpckit.store.sources import Source
from hpckit.store.sources.base import Variable
from hpckit.store.sources.mosaic import dims_of, repeated
from hpckit.store.sources.parts import Part, unit_attributes


def ready_to_grow(source: Source, dim: str) -> tuple[Source, int]:
    """Gives the source as the store will hold it, and how many steps along `dim` a file usually has."""
    assert source.joined
    parts, whole, notes = source.joined.parts, Part(source.location, source.dataset), source.notes
    if not any(dim in part.lengths or part.has_scalar(dim) for part in parts):
        if dim not in whole.lengths:
            raise InputError(f"it has no dimension '{dim}'", "Give one that it has.", redact(source.location))
        if any(variable.dims for variable in parts[0].dataset.variables):
            notes = (*notes, f"the files have no dimension {dim}, so each is one step along a new first axis")
    variables = []
    for variable in source.dataset.variables:
        # A single time, such as the start of a file or of a forecast, will be another in the next file.
        if not variable.shape and is_time(variable.attrs) and variable.dtype.kind in "iuf":
            variable = repeated(variable, {dim: whole.lengths[dim]})
        if dim in dims_of(variable) and is_time(unit_attributes(whole.variables, variable.name)):
            variable = _widened(variable)
        variables.append(replace(variable, dims=dims_of(variable)))
    steps = [part.lengths.get(dim, 1) for part in parts if dim in source.joined.corners[part.location]]
    dataset = replace(source.dataset, variables=variables)
    return replace(source, dataset=dataset, notes=notes), max(statistics.mode(steps or [1]), 1)


def _widened(times: Variable) -> Variable:
    """A narrow type may do for the hours of one file, and not for those of many years from one origin."""
    if times.dtype.kind not in "if" or is_scaled(times.attrs) or "_Unsigned" in times.attrs:
        return times
    return replace(times, dtype=np.dtype(f"{times.dtype.kind}8"))
