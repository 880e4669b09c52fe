"""NumPy's .npy files."""

from __future__ import annotations

from typing import IO

from numpy.lib import format as npy

from hpckit.model.errors import InputError
from hpckit.store.sources.base import Bytes, Dataset, Variable, strided_reader


def read_npy(file: IO[bytes]) -> Dataset:
    read_header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
    shape, fortran, dtype = read_header(file)
    if dtype.hasobject:
        raise InputError("it holds pickled Python objects, which are not loaded", "Save an array of numbers or text.")
    offset = file.tell()
    read = strided_reader(Bytes(file), offset, shape[::-1] if fortran else shape, dtype)
    return Dataset(
        [Variable("data", shape, dtype, (lambda region: read(region[::-1]).T) if fortran else read, fortran=fortran)]
    )
