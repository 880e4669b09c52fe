"""netCDF 4, and plain HDF5.

The HDF5 library serves one thread at a time and inflates slowly, so the common layouts are read here, past it.
"""

from __future__ import annotations

import contextlib
import gc
import math
import os
import threading
from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hpckit.model.errors import InputError, require
from hpckit.store.layout import Index, Region, Shape, blocks_under, extent, grid_of, overlap, within
from hpckit.store.sources.base import Dataset, Variable, gather, own_dims
from hpckit.store.sources.files import File, Fill
from hpckit.store.sources.strided import strided_variable

_MAGIC = b"\x89HDF\r\n\x1a\n"
_DEFLATE, _SHUFFLE = 1, 2
_FEW_CHUNKS = 32
_OWN_ATTRIBUTES = ("CLASS", "NAME", "DIMENSION_LIST", "REFERENCE_LIST", "_Netcdf4Dimid", "_Netcdf4Coordinates")
#: A group that several links lead to is staged under each of its paths, whose number can double at each level.
_MOST_REPEATS = 2000
#: The library calls back into Python to read a remote file, and two threads in it at once can deadlock.
_LIBRARY = threading.RLock()


def is_hdf5(file: File, head: bytes) -> bool:
    """It may follow a block of the user's own, as in MATLAB's files, whose length is a power of two from 512."""
    later = (2**power for power in range(9, (file.size - len(_MAGIC)).bit_length()))
    return head.startswith(_MAGIC) or any(file.read(offset, len(_MAGIC)) == _MAGIC for offset in later)


def read_netcdf4(file: File) -> Dataset:
    h5netcdf = require("h5netcdf", "netcdf")
    require("deflate", "netcdf")
    with _opened(file) as plain:
        tree = _walk(plain)
        if tree.dropped:  # h5netcdf would fail, or follow a circle of links for ever
            dataset = _as_hdf5(file, plain, tree)
        else:
            try:
                with file.stream() as stream, h5netcdf.File(stream, "r", phony_dims="access") as root:
                    dataset = _as_netcdf(file, root, plain)
            except (ValueError, KeyError, OSError, AttributeError):
                if "_NCProperties" in plain.attrs:
                    raise
                dataset = _as_hdf5(file, plain, tree)  # which netCDF's model cannot describe
        return replace(dataset, notes=tuple(tree.dropped), unreadable=tree.unreadable)


@dataclass
class _Tree:
    """A file's groups and arrays by their paths, and what cannot be staged."""

    groups: dict[str, Any] = field(default_factory=dict)
    arrays: list[str] = field(default_factory=list)
    dropped: list[str] = field(default_factory=list)
    unreadable: dict[str, InputError] = field(default_factory=dict)


def _walk(root: Any) -> _Tree:
    h5py = require("h5py", "netcdf")
    tree, distinct, pending = _Tree(), set(), deque([("", root, [root.id])])
    while pending:
        path, group, above = pending.popleft()
        tree.groups[path] = group
        distinct.add(group.id)
        if len(tree.groups) - len(distinct) > _MOST_REPEATS:
            cause = f"its links would repeat its groups more than {_MOST_REPEATS:,} times"
            raise InputError(cause, "Copy the arrays that you need into a file of their own, as with h5copy.")
        for name in group:
            key, member = f"{path}/{name}".lstrip("/"), _member(group, name)
            if member is None:
                tree.dropped.append(f"'{key}' is dropped: it is a link to something that is not there")
            elif isinstance(member, h5py.Group) and member.id in above:
                tree.dropped.append(f"'{key}' is dropped: it is a link to a group that holds it")
            elif isinstance(member, h5py.Group):
                pending.append((key, member, [*above, member.id]))
            elif isinstance(member, h5py.Dataset) and member.shape is None:
                tree.dropped.append(f"'{key}' is dropped with its attributes: it has no shape")
            elif isinstance(member, h5py.Dataset):
                tree.arrays.append(key)
                if member.is_virtual and (absent := _absent_source(member)):
                    cause = f"'{key}' takes data from {absent}, which is not there"
                    tree.unreadable[key] = InputError(cause, "Put it beside this file, or choose other variables.")
    return tree


def _member(group: Any, name: str) -> Any:
    """None for a link that leads nowhere."""
    try:
        return group[name]
    except (KeyError, RuntimeError):  # the second for links that lead to each other
        if isinstance(group.get(name, getlink=True), require("h5py", "netcdf").HardLink):
            raise  # the file is damaged
        return None


@contextlib.contextmanager
def _opened(file: File) -> Iterator[Any]:
    h5py = require("h5py", "netcdf")
    with _LIBRARY, contextlib.ExitStack() as stack:
        if file.filesystem is not None:
            # h5py holds its lock while it waits for fsspec's thread. A collection in that thread would want the lock
            # too, to free some object of h5py's, and both would wait for ever.
            if gc.isenabled():
                gc.disable()
                stack.callback(gc.enable)
            yield stack.enter_context(h5py.File(stack.enter_context(file.stream()), "r"))
            return
        try:
            root = h5py.File(file.path, "r", locking=False)  # Lustre is often mounted without locks
        except OSError as error:
            if "locking" not in str(error):
                raise
            root = h5py.File(file.path, "r")  # this process has it open already, with locks
        yield stack.enter_context(root)


def _as_netcdf(file: File, root: Any, plain: Any) -> Dataset:
    variables, groups, unlimited, pending = [], {}, [], [root]
    while pending:
        group = pending.pop(0)
        path = group.name.strip("/")
        groups[path] = dict(group.attrs)
        pending += group.groups.values()
        unlimited += [name for name, dimension in group.dimensions.items() if dimension.isunlimited()]
        for name, variable in group.variables.items():
            # netCDF renames a variable that has a dimension's name and is not its coordinate.
            key = next(key for key in (f"{path}/_nc4_non_coord_{name}", f"{path}/{name}") if key in plain)
            described = (variable.shape, variable.dimensions, dict(variable.attrs))
            variables.append(_variable(f"{path}/{name}".lstrip("/"), file, plain, key, *described))
    return Dataset(variables, groups, tuple(unlimited))


def _as_hdf5(file: File, root: Any, tree: _Tree) -> Dataset:
    variables = []
    for key in tree.arrays:
        array = root[key]
        dims, attrs = own_dims(key, array.ndim), _attributes(array)
        if "_NCProperties" in root.attrs:  # netCDF, to which something has added a link
            if bytes(array.attrs.get("NAME", b"")).startswith(b"This is a netCDF dimension but not"):
                continue
            scales = [axis[0] if len(axis) else array for axis in array.dims]
            if array not in scales or (array.ndim == 1 and array.is_scale):
                dims = tuple(scale.name.rpartition("/")[2] for scale in scales)
        variables.append(_variable(key, file, root, key, array.shape, dims, attrs))
    groups = {
        path: {key: group.attrs[key] for key in group.attrs if key != "_NCProperties"}
        for path, group in tree.groups.items()
    }
    return Dataset(variables, groups)


def _attributes(array: Any) -> dict[str, Any]:
    return {key: array.attrs[key] for key in array.attrs if key not in _OWN_ATTRIBUTES}


def _variable(
    name: str, file: File, root: Any, key: str, shape: Shape, dims: tuple[str, ...], attrs: Mapping[str, Any]
) -> Variable:
    h5py, array = require("h5py", "netcdf"), root[key]
    dtype = np.dtype(array.dtype.str) if array.dtype.kind != "V" else array.dtype
    if dtype.kind == "O" and not h5py.check_string_dtype(array.dtype):
        dtype = np.dtype([("ragged", object)])  # which no store takes
    # The bytes in the file must be just those of the type: HDF5 also has 12-bit integers, and text padded with spaces.
    direct = dtype.kind in "iufc" and array.id.get_type() == h5py.h5t.py_create(dtype) and array.shape == shape
    direct = direct and array.file == root and not root.userblock_size
    if direct and not array.chunks and (offset := array.id.get_offset()) is not None:
        return strided_variable(name, file, offset, shape, dtype, dims, attrs)
    filters = tuple(code for code, _ in _filters(array))
    if direct and array.chunks and {*filters} <= {_DEFLATE, _SHUFFLE} and hasattr(array.id, "chunk_iter"):
        places = _places(array) if math.prod(grid_of(shape, array.chunks)) <= _FEW_CHUNKS else None
        read = _Chunks(file, key, dtype, array.chunks, filters, array.fillvalue, places)
        return Variable(name, shape, dtype, dims, attrs, array.chunks, read=read, copies=2 if file.filesystem else 1)
    return Variable(name, shape, dtype, dims, attrs, array.chunks, read=_Library(file, key), seek=file.seek, copies=2)


def _filters(array: Any) -> list[tuple[int, str]]:
    settings = array.id.get_create_plist()
    found = map(settings.get_filter, range(settings.get_nfilters()))
    return [(code, name.decode(errors="replace").partition(";")[0]) for code, _, _, name in found]


def _check_filters(array: Any) -> None:
    available = require("h5py", "netcdf").h5z.filter_avail
    for code, name in _filters(array):
        if not available(code):
            with contextlib.suppress(ImportError):
                import hdf5plugin  # noqa: F401 (importing it adds filters such as Zstandard and Blosc)
        if not available(code):
            cause = f"{array.name.lstrip('/')} is compressed with {name or f'the filter {code}'}, which h5py lacks"
            raise InputError(cause, "Install the usual filters: pip install hdf5plugin")


def _absent_source(array: Any) -> str | None:
    """The library reads a virtual array's missing file as fill values."""
    for source in sorted({source.file_name for source in array.virtual_sources()} - {"."}):
        if "%" not in source and not os.path.exists(os.path.join(os.path.dirname(array.file.filename), source)):
            return str(source)
    return None


@dataclass(frozen=True)
class _Library:
    file: File
    key: str

    def __call__(self, region: Region) -> NDArray[Any]:
        with _opened(self.file) as root:
            _check_filters(array := root[self.key])
            is_text = array.dtype.kind == "O"
            held = overlap(region, tuple(slice(0, n) for n in array.shape))
            source = array.asstr(errors="replace") if is_text else array
            if held == region:
                return np.asarray(source[region], array.dtype)
            # A variable may be shorter than its unlimited dimension.
            out = np.full(extent(region), "" if is_text else array.fillvalue, array.dtype)
            if min(extent(held)) > 0:
                out[within(held, region)] = source[held]
            return out


@dataclass(frozen=True)
class _Chunks:
    file: File
    key: str
    dtype: np.dtype[Any]
    chunks: Shape
    filters: tuple[int, ...]
    fill: Any
    #: None where there are too many to read before they are needed, or to send to workers.
    places: NDArray[Any] | None

    def __call__(self, region: Region) -> NDArray[Any]:
        if (places := self.places) is None:
            with _LIBRARY:
                places = _read_places(self.file, self.key)
        with self.file.opened() as direct:
            fill = self._prefetched(direct, places, region) if self.file.filesystem else direct
            return gather(region, self.chunks, self.dtype, lambda index: self._chunk(fill, places, index))

    def _prefetched(self, fill: Fill, places: NDArray[Any], region: Region) -> Fill:
        """Chunks that lie close together are fetched as one range, since each request takes a round trip."""
        spans = [
            (offset, size)
            for offset, size, _ in (places[i].tolist() for i in blocks_under(region, self.chunks))
            if size
        ]
        first = min((offset for offset, _ in spans), default=0)
        length = max((offset + size for offset, size in spans), default=0) - first
        if len(spans) < 2 or length > max(math.prod(extent(region)) * self.dtype.itemsize, self.file.seek):
            return fill
        fill(first, held := memoryview(bytearray(length)))

        def from_held(offset: int, into: memoryview) -> None:
            into[:] = held[offset - first : offset - first + len(into)]

        return from_held

    def _chunk(self, fill: Fill, places: NDArray[Any], index: Index) -> Any:
        import deflate

        offset, size, skipped = places[index].tolist()
        if not size:
            return self.fill
        data = np.empty(size, np.uint8)
        fill(offset, data.data)
        for position, code in reversed(list(enumerate(self.filters))):
            if skipped >> position & 1:
                continue
            if code == _SHUFFLE:
                data = _unshuffle(data, self.dtype.itemsize)
                continue
            try:
                data = np.frombuffer(deflate.zlib_decompress(data, math.prod(self.chunks) * self.dtype.itemsize), "u1")
            except deflate.DeflateError:
                raise ValueError(f"chunk {index} of {self.key.lstrip('/')} is damaged") from None
        return data.view(self.dtype).reshape(self.chunks)


@lru_cache(16)
def _read_places(file: File, key: str) -> NDArray[Any]:
    with _opened(file) as root:
        return _places(root[key])


def _places(array: Any) -> NDArray[Any]:
    """Each chunk's offset, size and skipped filters. A chunk that was never written has the size 0."""
    chunks = array.chunks
    places = np.zeros((*grid_of(array.shape, chunks), 3), np.int64)

    def note(chunk: Any) -> None:
        index = tuple(start // n for start, n in zip(chunk.chunk_offset, chunks, strict=True))
        places[index] = chunk.byte_offset, chunk.size, chunk.filter_mask

    array.id.chunk_iter(note)
    return places


def _unshuffle(data: NDArray[Any], itemsize: int) -> NDArray[Any]:
    out = np.empty((len(data) // itemsize, itemsize), np.uint8)
    for byte, plane in enumerate(data.reshape(itemsize, -1)):
        out[:, byte] = plane
    return out.reshape(-1)
