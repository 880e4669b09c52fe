"""What every source format gives: arrays that can be read by region."""

from __future__ import annotations

import itertools
import math
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from hpckit.model.errors import InputError
from hpckit.model.units import human_size
from hpckit.store.layout import Region


@dataclass(frozen=True)
class Variable:
    name: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    #: Safe to call from several threads.
    read: Callable[[Region], NDArray[Any]]
    dims: tuple[str, ...] = ()
    attrs: Mapping[str, Any] = field(default_factory=dict)
    #: True if the first axis varies fastest in the file.
    fortran: bool = False


@dataclass(frozen=True)
class Dataset:
    variables: Sequence[Variable]
    #: The attributes of each group; the root is "".
    groups: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)


class Bytes:
    """Ranges of an open file, for several threads."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._lock = threading.Lock()
        self.size = file.seek(0, 2)

    def read(self, offset: int, size: int) -> bytes:
        self.require(offset + size)
        with self._lock:
            self._file.seek(offset)
            data = self._file.read(size)
        if len(data) != size:
            raise InputError("the file became shorter while it was read", "Stage it once it is complete.")
        return data

    def require(self, size: int) -> None:
        if size > self.size:
            cause = f"the file is cut short: it has {human_size(self.size)}, and its header describes {size:,} bytes"
            raise InputError(cause, "Copy or download it again.")


def strided_reader(
    source: Bytes, offset: int, shape: Sequence[int], dtype: np.dtype[Any], first_stride: int | None = None
) -> Callable[[Region], NDArray[Any]]:
    """Reads an uncompressed C-ordered array. `first_stride` is for one whose first axis is interleaved with others."""
    packed = [math.prod(shape[axis + 1 :]) * dtype.itemsize for axis in range(len(shape))]
    strides = [first_stride or packed[0], *packed[1:]] if shape else []
    if math.prod(shape):
        source.require(
            offset + sum((n - 1) * stride for n, stride in zip(shape, strides, strict=True)) + dtype.itemsize
        )

    def read(region: Region) -> NDArray[Any]:
        extent = tuple(part.stop - part.start for part in region)
        # Trailing axes that are taken whole join the last partial one in a single run of bytes.
        axis = max((axis for axis in range(len(shape)) if extent[axis] != shape[axis]), default=0)
        axis = max(axis, int(strides != packed))
        run = math.prod(extent[axis:]) * dtype.itemsize
        first = offset + sum(part.start * stride for part, stride in zip(region, strides, strict=True))
        steps = (range(0, n * stride, stride) for n, stride in zip(extent[:axis], strides, strict=False))
        data = b"".join([source.read(first + sum(parts), run) for parts in itertools.product(*steps)])
        return np.frombuffer(data, dtype).reshape(extent)

    return read
