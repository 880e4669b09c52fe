"""Classic netCDF: CDF-1, CDF-2 and CDF-5.

The header is read here because the libraries need either a local file or all of it in memory.
"""

from __future__ import annotations

import math
from typing import IO, Any

import numpy as np

from hpckit.store.sources.base import Dataset
from hpckit.store.sources.files import File
from hpckit.store.sources.strided import strided_variable

_TYPES = (None, "i1", "S1", ">i2", ">i4", ">f4", ">f8", "u1", ">u2", ">u4", ">i8", ">u8")


def read_netcdf3(file: File) -> Dataset:
    with file.stream() as stream:
        return _read(file, _Header(file, stream))


def _read(file: File, header: _Header) -> Dataset:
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
        records = (file.size - min(slabs)) // record
    variables = []
    for name, axes, own, dtype, begin in entries:
        shape = tuple(length or records for _, length in axes)
        names, stride = tuple(dim for dim, _ in axes), record if axes and not axes[0][1] else None
        variables.append(strided_variable(name, file, begin, shape, dtype, names, own, first_stride=stride))
    return Dataset(variables, {"": attrs}, tuple(dim for dim, length in dims if not length))


def _padded(size: int) -> int:
    return -(-size // 4) * 4


class _Header:
    def __init__(self, file: File, stream: IO[bytes]) -> None:
        self.file, self.stream = file, stream
        self.version = self.take(4)[3]
        self.width = 8 if self.version == 5 else 4

    def take(self, size: int) -> bytes:
        self.file.require(self.stream.tell() + size)
        return self.stream.read(_padded(size))[:size]

    def number(self, width: int) -> int:
        return int.from_bytes(self.take(width))

    def count(self) -> int:
        return self.number(self.width)

    def listed(self) -> int:
        self.number(4)  # says what kind of list follows
        return self.count()

    def name(self) -> str:
        """Some writers count the NUL that ends a string in C."""
        return self.take(self.count()).partition(b"\0")[0].decode()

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
