"""netCDF 4, and plain HDF5."""

from __future__ import annotations

from contextlib import ExitStack
from functools import partial
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from hpckit.model.errors import require
from hpckit.store.layout import Region
from hpckit.store.sources.base import Dataset, Variable


def read_netcdf4(file: IO[bytes], stack: ExitStack) -> Dataset:
    require("h5py", "netcdf")
    root = stack.enter_context(
        require("h5netcdf", "netcdf").File(file, "r", phony_dims="access", decode_vlen_strings=True)
    )
    variables, groups, pending = [], {}, [root]
    while pending:
        group = pending.pop(0)
        path = group.name.strip("/")
        groups[path] = dict(group.attrs)
        pending += group.groups.values()
        for name, variable in group.variables.items():
            dtype = np.dtype(object if variable.dtype is str else variable.dtype)
            read = partial(_read, variable, dtype)
            variables.append(
                Variable(
                    f"{path}/{name}".lstrip("/"), variable.shape, dtype, read, variable.dimensions, dict(variable.attrs)
                )
            )
    return Dataset(variables, groups)


def _read(variable: Any, dtype: np.dtype[Any], region: Region) -> NDArray[Any]:
    return np.asarray(variable[region or ...], dtype)
