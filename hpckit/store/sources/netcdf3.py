"""Classic netCDF: CDF-1, CDF-2 and CDF-5.

The header is read here because the libraries need either a local file or all of it in memory.
"""

from __future__ import annotations

import math
from typing import IO, Any

import numpy as np

from hpckit.store.sources.base import Bytes, Dataset, Variable, strided_reader

_TYPES = (None, "i1", "S1", ">i2", ">i4", ">f4", ">f8", "u1", ">u2", ">u4", ">i8", ">u8")


def read_netcdf3(file: IO[bytes]) -> Dataset:
    source = Bytes(file)
    header = _Header(source)
    records = header.count()
    dims = [(header.name(), header.count()) for _ in range(header.listed())]
    attrs = header.attributes()
    entries = []
    for _ in range(header.listed()):
        name, axes = header.name(), [dims[header.count()] for _ in range(header.count())]
        own, dtype = header.attributes(), header.dtype()
        header.count()  # its size, which overflows for large variables
        entries.append((name, axes, own, dtype, header.number(4 if header.version == 1 else 8)))

    # The dimension of length 0 is the unlimited one. Its variables are interleaved, one record of each at a time.
    slabs = {
        begin: math.prod(n for _, n in axes[1:]) * dtype.itemsize
        for _, axes, _, dtype, begin in entries
        if axes and not axes[0][1]
    }
    record = sum(slabs.values()) if len(slabs) == 1 else sum(_padded(size) for size in slabs.values())
    if slabs and records == 256**header.width - 1:  # still being written, or streamed
        records = (source.size - min(slabs)) // record
    variables = []
    for name, axes, own, dtype, begin in entries:
        shape = tuple(length or records for _, length in axes)
        read = strided_reader(source, begin, shape, dtype, record if axes and not axes[0][1] else None)
        variables.append(Variable(name, shape, dtype, read, tuple(dim for dim, _ in axes), own))
    return Dataset(variables, {"": attrs})


def _padded(size: int) -> int:
    return -(-size // 4) * 4


class _Header:
    def __init__(self, source: Bytes) -> None:
        self.source = source
        self.offset = 4
        self.version = source.read(3, 1)[0]
        self.width = 8 if self.version == 5 else 4

    def take(self, size: int) -> bytes:
        data = self.source.read(self.offset, size)
        self.offset += _padded(size)
        return data

    def number(self, width: int) -> int:
        return int.from_bytes(self.take(width))

    def count(self) -> int:
        return self.number(self.width)

    def listed(self) -> int:
        self.number(4)  # says what kind of list follows
        return self.count()

    def name(self) -> str:
        return self.take(self.count()).decode()

    def dtype(self) -> np.dtype[Any]:
        if (name := _TYPES[self.number(4)]) is None:
            raise ValueError("a variable has no type")
        return np.dtype(name)

    def attributes(self) -> dict[str, Any]:
        attrs: dict[str, Any] = {}
        for _ in range(self.listed()):
            name, dtype = self.name(), self.dtype()
            data = self.take(self.count() * dtype.itemsize)
            attrs[name] = data.rstrip(b"\0") if dtype.kind == "S" else np.frombuffer(data, dtype)
        return attrs
