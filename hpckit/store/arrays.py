"""Writes a Dask, NumPy or xarray object as a store, whatever its blocks.

Dask's own `to_zarr` loses data when two blocks share a shard. Here blocks are regrouped so that each is one shard.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Unpack

import numpy as np

from hpckit.model.errors import InputError
from hpckit.model.where import Where
from hpckit.store.filesystem import Striping, find_filesystem
from hpckit.store.layout import Index
from hpckit.store.manifest import FileRecord
from hpckit.store.options import LayoutOptions
from hpckit.store.shapes import Outline, lay_out
from hpckit.store.sources.base import own_dims
from hpckit.store.writer import StoreWriter, api_options, destination_path

Groups = dict[str, Mapping[str, Any]]


def write_store(
    data: Any,
    destination: str | os.PathLike[str],
    *,
    overwrite: bool = False,
    client: Any = None,
    **options: Unpack[LayoutOptions],
) -> Path:
    """Write arrays as a store, and give its absolute path. It does not resume.

    Args:
        data: an xarray Dataset, DataArray or DataTree, a Dask or NumPy array, or a dict of arrays.
        destination: the store's path.
        overwrite: replace a store that exists, once the new one is whole.
        client: a Dask client that does the work; by default Dask's current scheduler does.
        options: the layout options of `stage`: `access`, `chunks`, `shards`, `max_files`, `stripe_count` and
            `stripe_size`.

    Example:
        hpckit.write_store(dataset, "means.zarr", access="series")
    """
    import dask.array
    from dask.base import compute
    from dask.delayed import delayed

    settings = api_options(Where().mapping(options, LayoutOptions.__annotations__), destination)
    path, groups = destination_path(destination), Groups()
    arrays = list(_arrays(data, groups))
    filesystem = find_filesystem(path)
    writer = StoreWriter(
        path, lay_out([o for o, _ in arrays], settings, filesystem.shard_bytes), groups, None, overwrite
    )
    writer.begin(filesystem.striping(Striping(settings.stripe_count, settings.stripe_size)))
    records, tasks, shared = [], [], delayed(writer, traverse=False)
    for spec, (_, values) in zip(writer.arrays, arrays, strict=True):
        if not isinstance(values, dask.array.Array):
            records += writer.write_array(spec.name, values)
        elif values.size:
            # Optimising each array alone would rename the tasks that they share, and compute those twice.
            blocks = values.rechunk(spec.shards).to_delayed(optimize_graph=False)
            tasks += [delayed(_write)(shared, spec.name, index, blocks[index]) for index in spec.shard_indices()]
    return writer.publish([*records, *compute(*tasks, scheduler=client)])


def _write(writer: StoreWriter, name: str, index: Index, block: Any) -> FileRecord:
    # CuPy's arrays refuse to become NumPy's unasked.
    return writer.write_shard(
        name, index, np.asanyarray(block.get() if hasattr(block, "__cuda_array_interface__") else block)
    )


def _arrays(data: Any, groups: Groups) -> Iterator[tuple[Outline, Any]]:
    xarray = sys.modules.get("xarray")
    if xarray and isinstance(data, xarray.DataArray):
        data = data.to_dataset(name="data" if data.name is None else data.name)
    if xarray and isinstance(data, xarray.Dataset):
        yield from _encoded("", data, groups)
    elif xarray and hasattr(data, "subtree"):
        for node in data.subtree:
            yield from _encoded(node.relative_to(data).strip("."), node.to_dataset(inherit=False), groups)
    else:
        for name, values in data.items() if isinstance(data, Mapping) else [("data", data)]:
            if not hasattr(values, "shape") or not hasattr(values, "dtype"):
                raise InputError(f"{name} is a {type(values).__name__}, not an array", "Give a NumPy or Dask array.")
            yield _outline(name, values, own_dims(name, len(values.shape)), {}), values


def _encoded(path: str, dataset: Any, groups: Groups) -> Iterator[tuple[Outline, Any]]:
    """Times, packing and missing values are encoded as xarray would for a file of its own."""
    from xarray import conventions

    variables, attrs = conventions.encode_dataset_coordinates(dataset)
    for name, variable in variables.items():
        # One that is still in its file would be loaded whole to be encoded.
        if variable.chunks is None and variable.dtype.kind in "iufc" and variable.nbytes > 2**26:
            variables[name] = variable.chunk("auto")
    variables, groups[path] = conventions.cf_encoder(variables, attrs)
    for name, variable in variables.items():
        yield _outline(f"{path}/{name}".lstrip("/"), variable.data, variable.dims, variable.attrs), variable.data


def _outline(name: str, values: Any, dims: tuple[Any, ...], attrs: Mapping[str, Any]) -> Outline:
    if any(length != length for length in values.shape):
        raise InputError(f"the shape of {name} is not known", "Call its compute_chunk_sizes() first.")
    return Outline(
        name, tuple(values.shape), values.dtype, tuple(map(str, dims)), attrs, getattr(values, "chunksize", None)
    )
