"""Zarr stores, of format 2 or 3."""

from __future__ import annotations

import re
import warnings
from collections.abc import Container, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hpckit.model.errors import InputError
from hpckit.model.params import is_url
from hpckit.store.cf import array_attributes
from hpckit.store.layout import Region
from hpckit.store.locations import filesystem_of, is_web, request, zarr_store
from hpckit.store.manifest import ROOT_DOCUMENTS
from hpckit.store.sources.base import Dataset, Variable, own_dims
from hpckit.store.sources.chunks import direct_reader
from hpckit.store.verify import member, read_member, require_whole


def read_zarr(location: str) -> Dataset:
    require_whole(location)
    if not any(read_member(location, name) is not None for name in ROOT_DOCUMENTS):
        if is_url(location):
            raise InputError("there is no Zarr store at this URL", "Check it.")
        raise InputError(
            "this folder is not a Zarr store", "For the files in it, give a pattern such as 'FOLDER/*.nc'."
        )
    if not is_url(location):
        return _read(location, location, None)
    filesystem, _ = filesystem_of(location)
    if is_web(location) and "?" in location:
        raise InputError("a store's URL cannot have a query", "Use the storage's own protocol, such as s3://.")
    return request(filesystem, lambda: _read(location, zarr_store(location), filesystem))


def _read(location: str, store: Any, filesystem: Any) -> Dataset:
    try:
        return _describe(location, store, filesystem)
    except (ValueError, KeyError) as error:
        # zarr and numcodecs each have an error of their own, whose class differs between their releases.
        if codec := re.search(r"(?:Unknown codec|codec not available): \W*([\w.-]+)", str(error)):
            remedy = "Install the package that provides it, such as imagecodecs or numcodecs[zfpy]."
            raise InputError(f"it is compressed with the codec '{codec[1]}', which is not installed", remedy) from None
        raise


def _describe(location: str, store: Any, filesystem: Any) -> Dataset:
    import zarr

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about files that are not Zarr's, and types that are not in its standard yet
        root = zarr.open(store, mode="r")
        if isinstance(root, zarr.Array):
            return Dataset([_variable("data", root, location, filesystem)])
        members = dict(sorted(root.members(max_depth=None), key=lambda member: member[0]))
        if not members and is_web(location):
            raise InputError("the server lists none of the store's arrays", "Consolidate the store's metadata.")
        groups = {name: dict(node.attrs) for name, node in members.items() if isinstance(node, zarr.Group)}
        if filesystem is None:
            _check_none_skipped(Path(location), groups, members)
        arrays = [
            _variable(name, node, member(location, name), filesystem)
            for name, node in members.items()
            if name not in groups
        ]
    return Dataset(arrays, {"": dict(root.attrs), **groups})


def _check_none_skipped(store: Path, groups: Iterable[str], members: Container[str]) -> None:
    """zarr takes an array whose metadata lacks a key for a stray file, and goes on without it."""
    import zarr

    for group in ("", *groups):
        for document in (*(store / group).glob("*/zarr.json"), *(store / group).glob("*/.zarray")):
            name = document.parent.relative_to(store).as_posix()
            if name not in members:
                try:
                    zarr.open_array(document.parent, mode="r")
                except KeyError as error:
                    raise InputError(f"the metadata of {name} lacks {error}", "Write that array again.") from None


def _variable(name: str, array: Any, folder: str, filesystem: Any) -> Variable:
    attrs = array_attributes(array)
    dims = attrs.pop("_ARRAY_DIMENSIONS", None)
    dims = dims or getattr(array.metadata, "dimension_names", None) or ()
    dims = tuple(dims) if dims and all(dims) else own_dims(name, array.ndim)
    if filesystem is None and (direct := direct_reader(folder, array)):
        return Variable(name, array.shape, array.dtype, dims, attrs, array.chunks, read=direct)
    return Variable(
        name, array.shape, array.dtype, dims, attrs, array.chunks, read=_Library(array, filesystem), copies=4
    )


@dataclass(frozen=True)
class _Library:
    array: Any
    filesystem: Any

    def __call__(self, region: Region) -> NDArray[Any]:
        if self.filesystem is None:
            return np.asarray(self.array[region])
        return np.asarray(request(self.filesystem, lambda: self.array[region]))
