"""Chooses chunks and shards from how a store will be read, its filesystem, and a budget of files."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from hpckit.model.errors import InputError
from hpckit.model.units import MIB
from hpckit.store.layout import CHUNK_BYTES, ArraySpec, Shape, gather_blocks, grid_of, item_bytes, part_of, rows
from hpckit.store.options import Options

#: Shards grow until a store has no more files and folders than this, unless it is given another budget.
MAX_FILES = 10_000
#: The most chunks of one array in a store, and in one file of a source.
MAX_CHUNKS, MAX_SOURCE_CHUNKS = 10**9, 10**8

#: In a store that grows, a chunk spans several appends only if one gives fewer bytes than this: as a rule, and for
#: reading series.
_LEAST_CHUNK_BYTES, _SERIES_BYTES = 8 * 1024, 64 * MIB
#: There it spans no more steps than this unless one append does, and a shard has room for this many chunks.
_DEEPEST_CHUNK, _DEEPEST_SHARD = 1024, 256
#: Each append copies the last shard. So a shard holds only this many, or else a quarter of the usual bytes.
_APPENDS_IN_A_SHARD = 16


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


def lay_out(arrays: Sequence[Outline], options: Options, shard_bytes: int, steps: int | None = None) -> list[ArraySpec]:
    """Explicit chunks and shards apply to the arrays with that many axes. Neither threads nor memory play a part.

    With `steps`, the store is to grow along the dimension `options.append`, by about so many at a time.
    """
    for given in filter(None, (options.chunks, options.shards)):
        if not any(len(array.shape) == len(given) for array in arrays):
            raise InputError(f"no array has the {len(given)} axes of {given}", "Give one length for each axis.")

    def spec_of(array: Outline) -> ArraySpec:
        if steps and options.append in array.dims:
            return _growing_spec(array, options, shard_bytes, array.dims.index(options.append), steps)
        return _spec(array, options, shard_bytes)

    specs = [spec_of(array) for array in arrays]
    for spec in specs:
        check_chunk_count(spec.name, spec.shape, spec.chunks, MAX_CHUNKS)
    while (
        count_files(specs) > (options.max_files or MAX_FILES) and shard_bytes < max(spec.nbytes for spec in specs) * 8
    ):
        shard_bytes *= 2
        grown = [spec_of(array) for array in arrays]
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


def check_chunk_count(name: str, shape: Shape, chunks: Shape, most: int) -> None:
    """A small file can describe a vast array that is nearly all absent, and a store would hold all of it."""
    count = math.prod(grid_of(shape, chunks))
    if count > most:
        cause = f"{name} has the shape {shape}, which is {count:,} chunks of {chunks}; the limit is {most:,}"
        raise InputError(cause, "A store holds every chunk, empty ones too. Leave this array out, or stage a part.")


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


def _growing_spec(array: Outline, options: Options, shard_bytes: int, axis: int, steps: int) -> ArraySpec:
    """Appends should end where chunks do, since a chunk that is not full is written again by each of them."""

    def with_length(length: int) -> Outline:
        return replace(array, shape=(*array.shape[:axis], length, *array.shape[axis + 1 :]), grain=None)

    step_bytes = max(math.prod(with_length(1).shape) * item_bytes(array.dtype), 1)
    chunks = options.chunks
    if len(chunks) != len(array.shape):
        wanted = _SERIES_BYTES if options.access == "series" else _LEAST_CHUNK_BYTES
        depth = steps * max(min(wanted // step_bytes, _DEEPEST_CHUNK) // steps, 1)
        chunks = _spec(with_length(depth), options, shard_bytes).chunks
        if len(options.shards) != len(array.shape):
            chunks = (*chunks[:axis], part_of(depth, chunks[axis], divide=True), *chunks[axis + 1 :])
    horizon = max(array.shape[axis], chunks[axis] * _DEEPEST_SHARD)
    # Shards are filled across the other axes first, so that few are unfinished at any time.
    order = [*(other for other in reversed(range(len(chunks))) if other != axis), axis]
    shards = options.shards
    if len(shards) != len(array.shape):
        room = min(max(_APPENDS_IN_A_SHARD * steps * step_bytes, shard_bytes // 4), shard_bytes)
        shards = gather_blocks(with_length(horizon).shape, chunks, room // item_bytes(array.dtype), order)
    return ArraySpec(array.name, array.shape, array.dtype, array.dims, array.attrs, chunks, shards)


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
