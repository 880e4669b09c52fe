"""Arrays that lie uncompressed in a file: raw binary, .npy, and the plain arrays of other formats."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from hpckit.model.errors import InputError
from hpckit.model.units import MIB
from hpckit.store.layout import Region, Shape, extent
from hpckit.store.options import Options
from hpckit.store.sources.base import Dataset, Variable
from hpckit.store.sources.files import File

#: The most that is read at once only to pick parts out of it.
_SPAN = 8 * MIB


def read_npy(file: File) -> Dataset:
    with file.stream() as stream:
        read_header = npy.read_array_header_1_0 if npy.read_magic(stream) == (1, 0) else npy.read_array_header_2_0
        shape, fortran, dtype = read_header(stream)
        offset = stream.tell()
    if dtype.hasobject:
        raise InputError("it holds pickled Python objects, which are not loaded", "Save an array of numbers or text.")
    return Dataset([strided_variable("data", file, offset, shape, dtype, fortran=fortran)])


def read_raw(file: File, options: Options) -> Dataset:
    dtype, shape, size = np.dtype(options.dtype), options.shape, file.size - options.offset
    known = abs(math.prod(shape)) * dtype.itemsize
    if size <= 0 or (size % known if -1 in shape else size != known):
        needs = f"{'a multiple of ' if -1 in shape else ''}{known:,} bytes"
        has = f"{max(size, 0):,}{f' after its first {options.offset:,}' if options.offset else ''}"
        remedy = "Check the shape, the type, and whether the file is whole."
        if size > 0 and -1 not in shape and not size % (row := known // shape[0]):
            remedy += f" The shape {','.join(map(str, (size // row, *shape[1:])))} would fit."
        elif size > known:
            remedy += " An offset skips a header."
        raise InputError(f"the shape {shape} of {options.dtype} needs {needs}, and the file has {has}", remedy)
    shape = tuple(size // known if length == -1 else length for length in shape)
    return Dataset([strided_variable("data", file, options.offset, shape, dtype, fortran=options.order == "F")])


def strided_variable(
    name: str,
    file: File,
    offset: int,
    shape: Shape,
    dtype: np.dtype[Any],
    dims: tuple[str, ...] = (),
    attrs: Mapping[str, Any] | None = None,
    *,
    fortran: bool = False,
    first_stride: int | None = None,
) -> Variable:
    """`first_stride` is for an array whose first axis is interleaved with other data."""
    stored = shape[::-1] if fortran else shape
    strides = [math.prod(stored[axis + 1 :]) * dtype.itemsize for axis in range(len(stored))]
    if first_stride:
        strides[0] = first_stride
    if math.prod(shape):
        file.require(offset + _span(stored, strides, dtype.itemsize))
    read = _Strided(file, offset, tuple(strides), dtype, fortran)
    return Variable(name, shape, dtype, dims, attrs or {}, fortran=fortran, read=read, seek=file.seek)


def _span(shape: Shape, strides: Shape | list[int], itemsize: int) -> int:
    return sum((n - 1) * stride for n, stride in zip(shape, strides, strict=True)) + itemsize


@dataclass(frozen=True)
class _Strided:
    file: File
    offset: int
    strides: Shape
    dtype: np.dtype[Any]
    fortran: bool

    def __call__(self, region: Region) -> NDArray[Any]:
        return self._read(region[::-1]).T if self.fortran else self._read(region)

    def _read(self, region: Region) -> NDArray[Any]:
        out = np.empty(extent(region), self.dtype)
        if out.nbytes:
            first = self.offset + sum(part.start * stride for part, stride in zip(region, self.strides, strict=True))
            self._fill(out.reshape(1, *out.shape), first, (0, *self.strides))
        return out

    def _fill(self, out: NDArray[Any], first: int, strides: Shape) -> None:
        """Each read takes all axes after `axis`, and `count` steps along it: a gap is read where that beats a seek."""
        axis, span, itemsize = out.ndim - 1, out.itemsize, out.itemsize
        while True:
            length, gap = out.shape[axis], strides[axis] - span
            dense = gap == 0 and span == math.prod(out.shape[axis + 1 :]) * itemsize
            count = length if dense or length == 1 else max(_SPAN // strides[axis], 1) if gap <= self.file.seek else 1
            if count < length or not axis:
                break
            axis, span = axis - 1, span + (length - 1) * strides[axis]
        with self.file.opened() as fill:
            for index in itertools.product(*map(range, out.shape[:axis])):
                row, start = out[index], first + sum(i * stride for i, stride in zip(index, strides, strict=False))
                for step in range(0, length, count):
                    part = row[step : step + count]
                    size = span + (len(part) - 1) * strides[axis]
                    buffer = part.reshape(-1).view(np.uint8) if size == part.nbytes else np.empty(size, np.uint8)
                    fill(start + step * strides[axis], buffer.data)
                    if size != part.nbytes:
                        part[...] = np.ndarray(part.shape, self.dtype, buffer, strides=strides[axis:])
