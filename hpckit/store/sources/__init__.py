"""Opens a source at any fsspec URL, and tells its format by its content."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from hpckit.model.errors import InputError
from hpckit.model.secrets import redact
from hpckit.store import durable
from hpckit.store.locations import expand, is_web, reading
from hpckit.store.manifest import ROOT_DOCUMENTS, digest
from hpckit.store.options import Options
from hpckit.store.parallel import in_order
from hpckit.store.sources.base import Dataset, select
from hpckit.store.sources.files import File, download, find_file, has_ranges, stamp
from hpckit.store.sources.joined import join
from hpckit.store.sources.netcdf3 import read_netcdf3
from hpckit.store.sources.netcdf4 import read_netcdf4
from hpckit.store.sources.stores import read_zarr, stamp_store
from hpckit.store.sources.strided import read_npy, read_raw
from hpckit.store.sources.tiff import read_tiff
from hpckit.store.verify import read_member, require_whole

_HDF5 = b"\x89HDF\r\n\x1a\n"
_READERS: dict[tuple[bytes, ...], Callable[[File], Dataset]] = {
    (b"\x93NUMPY",): read_npy,
    (b"CDF\1", b"CDF\2", b"CDF\5"): read_netcdf3,
    (_HDF5,): read_netcdf4,
    (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+"): read_tiff,
}
_OTHERS = {
    (b"\x1f\x8b", b"BZh", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd"): ("it is compressed as a whole", "Unpack it first."),
    (b"PK\3\4",): ("it is a zip or .npz archive", "Unpack it, or name a member as in zip://a.npy::file:///data/a.npz."),
    (b"GRIB",): ("it is GRIB, which hpckit does not read", "Open it with xarray, and pass that to hpckit.write_store."),
    (b"<!DOCTYPE", b"<!doctype", b"<html", b"<?xml"): (
        "it is a web page",
        "Check the URL, and whether it needs a login.",
    ),
    (b"version https://git-lfs",): ("it is a Git LFS pointer", "Fetch the data with `git lfs pull`."),
}
_FORMATS = "Give .npy, netCDF, HDF5, TIFF or Zarr, or describe a raw file with --shape and --dtype."
#: Opening the files of a pattern is mostly waiting.
_OPENERS = 8


@dataclass(frozen=True)
class Source:
    location: str
    dataset: Dataset
    #: The files or stores that it is made of.
    members: tuple[str, ...]
    #: Changes when any of them does.
    stamp: str

    def check_unchanged(self) -> None:
        if _stamp(self.members) != self.stamp:
            cause = "the source changed while it was read"
            raise InputError(cause, "Stage it again once its writer has finished.", redact(self.location))


@contextlib.contextmanager
def open_source(location: str, options: Options, spool: Path) -> Iterator[Source]:
    """A file whose server gives no ranges is first copied into the folder `spool`."""

    def open_member(member: str) -> Dataset:
        with reading(member):
            dataset = _open(member, options, spool)
            return replace(dataset, variables=select(dataset.variables, options.variables))

    try:
        with reading(location):
            members = (matches := expand(location)) or [location]
            if options.join and not matches:
                raise InputError("`join` is for a pattern, and this is none", "Quote the pattern, as in 'run/*.nc'.")
            before = _stamp(members)
            datasets = in_order(open_member, members, _OPENERS)
            dataset = join(datasets, members, options.join) if matches else datasets[0]
            if not dataset.variables:
                raise InputError("it holds no array", "Check that it is the right file.")
        yield Source(location, dataset, tuple(members), before)
    finally:
        if spool.exists():
            durable.remove(spool)


def _stamp(members: Sequence[str]) -> str:
    def of(member: str) -> str:
        with reading(member):
            return stamp(file) if (file := _find(member)) else stamp_store(member)

    return digest(in_order(of, members, _OPENERS))


def _find(location: str) -> File | None:
    """None for a store. A web server cannot say that something is a folder."""
    if is_web(location) and not re.search(r"\.(npy|nc4?|h5|hdf5?|tiff?)$|\?", location):
        with contextlib.suppress(InputError):  # some servers refuse, where others would find nothing
            if any((read_member(location, name) or b"").lstrip().startswith(b"{") for name in ROOT_DOCUMENTS):
                return None
    try:
        return find_file(location)
    except FileNotFoundError:
        require_whole(location)  # it may be a store that is not finished
        raise


def _open(location: str, options: Options, spool: Path) -> Dataset:
    if (file := _find(location)) is None:
        if options.shape:
            raise InputError("shape and dtype describe a raw file, and this is a folder", "Leave them out.")
        return read_zarr(location)
    if not has_ranges(file):
        with durable.writing(spool):
            spool.mkdir(parents=True, exist_ok=True)
        file = download(file, spool / os.urandom(8).hex())
    if not file.size:
        raise InputError("the file is empty", "Copy or download it again.")
    head = file.read(0, min(file.size, 32))
    if options.shape:
        return read_raw(file, options)
    for magic, read in _READERS.items():
        if head.startswith(magic):
            return read(file)
    # HDF5 may follow a block of the user's own, as in MATLAB's files.
    if any(file.read(offset, 8) == _HDF5 for offset in (512, 1024, 2048, 4096) if offset + 8 <= file.size):
        return read_netcdf4(file)
    unknown = ("its format is not one that hpckit reads", _FORMATS)
    raise InputError(*next((words for magic, words in _OTHERS.items() if head.lstrip().startswith(magic)), unknown))
