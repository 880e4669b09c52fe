"""Opens a source at any fsspec URL, and tells its format by its content."""

from __future__ import annotations

import contextlib
import itertools
import os
import re
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from hpckit.model.errors import InputError
from hpckit.model.secrets import redact
from hpckit.store import durable
from hpckit.store.locations import expand, is_web, reading
from hpckit.store.manifest import ROOT_DOCUMENTS, digest
from hpckit.store.options import Options
from hpckit.store.parallel import in_order
from hpckit.store.shapes import MAX_SOURCE_CHUNKS, check_chunk_count
from hpckit.store.sources.base import Dataset, select
from hpckit.store.sources.files import File, download, find_file, has_ranges, stamp
from hpckit.store.sources.joined import Joined, Order, join
from hpckit.store.sources.netcdf3 import read_netcdf3
from hpckit.store.sources.netcdf4 import read_netcdf4
from hpckit.store.sources.parts import Part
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
class Listing:
    """The files or stores that a source is made of, before any is opened."""

    location: str
    #: By member, in the order of their names, a text that changes when it does.
    stamps: Mapping[str, str]
    is_pattern: bool

    @property
    def members(self) -> list[str]:
        return list(self.stamps)

    @property
    def stamp(self) -> str:
        return digest(list(self.stamps.values()))

    def only(self, keep: Callable[[str], bool]) -> Listing:
        return replace(self, stamps={member: stamp for member, stamp in self.stamps.items() if keep(member)})

    def check_unchanged(self) -> None:
        for member, now in _stamps(self.members).items():
            if now != self.stamps[member]:
                cause = "the source changed while it was read"
                raise InputError(cause, "Stage it again once its writer has finished.", redact(member))


@dataclass(frozen=True)
class Source:
    listing: Listing
    dataset: Dataset
    #: What its readers and its join have to tell the user.
    notes: tuple[str, ...] = ()
    #: None unless its files were joined.
    joined: Joined | None = None

    @property
    def location(self) -> str:
        return self.listing.location


def list_source(location: str) -> Listing:
    with reading(location):
        matches = expand(location)
    return Listing(location, _stamps(matches or [location]), bool(matches))


def list_files(members: Sequence[str]) -> Listing:
    """As if a pattern had matched these."""
    return Listing(members[0], _stamps(members), True)


@contextlib.contextmanager
def open_listed(listing: Listing, options: Options, spool: Path, order: Order | None = None) -> Iterator[Source]:
    """The members as one dataset. `order` overrules the one that follows from `options`."""
    if options.join and not listing.is_pattern and not options.append and order is None:
        remedy = "Quote the pattern, as in 'run/*.nc'."
        raise InputError("`join` is for a pattern, and this is none", remedy, redact(listing.location))
    with open_parts(listing, options, spool) as parts:
        dataset, joined = parts[0].dataset, None
        notes = [note for part in parts for note in part.dataset.notes]
        with reading(listing.location):
            if not any(part.variables for part in parts):
                raise InputError("; ".join(["it holds no array", *notes]), "Check that it is the right file.")
            if listing.is_pattern or options.append:
                usual = Order.COORDINATES_OR_NAMES if options.join and not options.append else Order.COORDINATES
                joined = join(parts, options.append or options.join, order or usual)
                dataset, notes = joined.dataset, [*notes, *joined.notes]
        yield Source(listing, dataset, tuple(dict.fromkeys(notes)), joined)


@contextlib.contextmanager
def open_parts(listing: Listing, options: Options, spool: Path) -> Iterator[list[Part]]:
    """Each member by itself. A file whose server gives no ranges is first copied into the folder `spool`."""

    def open_member(member: str) -> Part:
        with reading(member):
            dataset = _open(member, options, spool)
            dataset = replace(dataset, variables=select(dataset.variables, options.variables))
            for variable in dataset.variables:
                if variable.grain:
                    check_chunk_count(variable.name, variable.shape, variable.grain, MAX_SOURCE_CHUNKS)
            return Part(member, dataset)

    try:
        yield in_order(open_member, listing.members, _OPENERS)
    finally:
        shutil.rmtree(spool, ignore_errors=True)


def _stamps(members: Sequence[str]) -> dict[str, str]:
    def of(member: str) -> str:
        with reading(member):
            return stamp(file) if (file := _find(member)) else stamp_store(member)

    # A thread for each file would cost more than a local file's stamp does.
    shares = [members[first::_OPENERS] for first in range(min(_OPENERS, len(members)))]
    found = dict(itertools.chain(*in_order(lambda share: [(one, of(one)) for one in share], shares, _OPENERS)))
    return {member: found[member] for member in members}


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
