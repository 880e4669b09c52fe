"""Chooses chunks and shards from how a store will be read, its filesystem, and a budget of files."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from hpckit.model.errors import InputError
from hpckit.store.layout import CHUNK_BYTES, ArraySpec, Shape, gather_blocks, item_bytes, part_of, rows
from hpckit.store.options import Options

#: Shards grow until a store has no more files and folders than this, unless it is given another budget.
MAX_FILES = 10_000


@dataclass(frozen=True)
class Outline:
    """An array before it has a layout."""

    name: str
    shape: Shape
    dtype: np.dtype[Any]
    dims: tuple[str, ...] = ()
    attrs: Mapping[str, Any] = field(default_factory=dict)
    #: The blocks in which the source keeps it, which are read whole. None if any part can be read alone.
    grain: Shape | None = None
    #: True if the first axis varies fastest in the source.
    fortran: bool = False


def lay_out(arrays: Sequence[Outline], options: Options, shard_bytes: int) -> list[ArraySpec]:
    """Explicit chunks and shards apply to the arrays with that many axes. Neither threads nor memory play a part."""
    for given in filter(None, (options.chunks, options.shards)):
        if not any(len(array.shape) == len(given) for array in arrays):
            raise InputError(f"no array has the {len(given)} axes of {given}", "Give one length for each axis.")
    specs = [_spec(array, options, shard_bytes) for array in arrays]
    while (
        count_files(specs) > (options.max_files or MAX_FILES) and shard_bytes < max(spec.nbytes for spec in specs) * 8
    ):
        shard_bytes *= 2
        grown = [_spec(array, options, shard_bytes) for array in arrays]
        # Where the default budget is out of reach, as with thousands of arrays, huge shards would gain nothing.
        if not options.max_files and shard_bytes > 2**36:
            break
        specs = grown
    if options.max_files and (files := count_files(specs)) > options.max_files:
        remedy = "Give larger shards, or none." if options.shards else "Allow more, or stage fewer variables."
        raise InputError(
            f"the store needs {files:,} files and folders, and the budget is {options.max_files:,}", remedy
        )
    return specs


def count_files(specs: Sequence[ArraySpec]) -> int:
    """With the folder and the document of each group, and the manifest."""
    groups = {spec.name.rsplit("/", up)[0] for spec in specs for up in range(1, spec.name.count("/") + 1)}
    return 3 + 2 * len(groups) + sum(spec.files for spec in specs)


def _spec(array: Outline, options: Options, shard_bytes: int) -> ArraySpec:
    chunks, shards = (given if len(given) == len(array.shape) else () for given in (options.chunks, options.shards))
    spec = ArraySpec(array.name, array.shape, array.dtype, array.dims, array.attrs)
    if not spec.shape:
        return spec
    size, axes = item_bytes(spec.dtype), range(len(spec.shape))
    time = next((axis for axis, dim in enumerate(spec.dims) if dim.lower() in ("time", "t", "valid_time")), 0)
    # Shards follow the source's own order, or each would be gathered from countless small reads.
    stored = list(axes if array.fortran else reversed(axes))
    space = [axis for axis in stored if axis != time]
    order = {"slice": [*space, time], "series": [time, *space]}.get(options.access or "", stored)
    if not chunks:
        bounds, room = shards or spec.shape, CHUNK_BYTES // size
        if options.access in ("series", "block"):
            chunks = _compact(bounds, room, bool(shards), whole=time if options.access == "series" else None)
        else:
            chunks = rows(bounds, room, bool(shards), order)
    shards = shards or _aligned(array, chunks, gather_blocks(spec.shape, chunks, shard_bytes // size, order))
    return replace(spec, chunks=chunks, shards=shards)


def _compact(shape: Shape, room: int, divide: bool, whole: int | None) -> Shape:
    """As near a cube as the shape allows, but for the axis `whole`, which is as long as it can be."""
    block = [1] * len(shape)
    waiting = sorted(range(len(shape)), key=lambda axis: (axis != whole, shape[axis]))
    for done, axis in enumerate(waiting):
        side = room if axis == whole else int(max(room, 1) ** (1 / (len(shape) - done)) + 1e-6)
        # A length that divides the axis leaves no chunk part empty.
        even, exact = part_of(shape[axis], side, divide), part_of(shape[axis], side, divide=True)
        block[axis] = exact if even * 2 // 3 <= exact <= side else even
        room //= block[axis]
    return tuple(block)


def _aligned(array: Outline, chunks: Shape, shards: Shape) -> Shape:
    """A shard that ends where the source's blocks do spares decoding those twice."""
    fitted = []
    for length, grain, chunk, shard in zip(array.shape, array.grain or shards, chunks, shards, strict=True):
        step = math.lcm(grain, chunk)
        fitted.append(round(shard / step) * step if shard < length and step <= shard * 1.5 else shard)
    return tuple(fitted)
