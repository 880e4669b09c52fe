"""Opens a source at any fsspec URL: a file, a store, or a pattern of them."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from hpckit.model.errors import InputError
from hpckit.model.params import is_url
from hpckit.model.secrets import redact
from hpckit.store import durable
from hpckit.store.locations import expand, is_web, reading
from hpckit.store.manifest import ROOT_DOCUMENTS, digest
from hpckit.store.options import Options
from hpckit.store.parallel import in_order
from hpckit.store.sources.base import Dataset, select
from hpckit.store.sources.files import File, find_file, stamp
from hpckit.store.sources.formats import find_reader, open_file, read_with
from hpckit.store.sources.joined import join
from hpckit.store.sources.stores import read_zarr, stamp_store
from hpckit.store.verify import read_member, require_whole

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
    #: What its readers have to tell the user.
    notes: tuple[str, ...] = ()

    def check_unchanged(self) -> None:
        if _stamp(self.members) != self.stamp:
            cause = "the source changed while it was read"
            raise InputError(cause, "Stage it again once its writer has finished.", redact(self.location))


@contextlib.contextmanager
def open_source(location: str, options: Options, spool: Path) -> Iterator[Source]:
    """A file that is compressed, or cannot be read in parts where it lies, is first copied into the folder `spool`."""

    def open_member(member: str) -> Dataset:
        with reading(member):
            return _open(member, options, spool, in_pattern=member != location)

    try:
        with reading(location):
            members = (matches := expand(location)) or [location]
            if options.join and not matches:
                raise InputError("`join` is for a pattern, and this is none", "Quote the pattern, as in 'run/*.nc'.")
            before = _stamp(members)
            datasets = in_order(open_member, members, _OPENERS)
            dataset = join(datasets, members, options.join) if matches else datasets[0]
            notes = tuple(dict.fromkeys(note for one in datasets for note in one.notes))
            if not dataset.variables:
                raise InputError("; ".join(["it holds no array", *notes]), "Check that it is the right file.")
            if not matches and dataset.companions:
                members = [location, *dataset.companions]
                before = _stamp(members)
        yield Source(location, dataset, tuple(members), before, notes)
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
    if is_web(location) and not re.search(
        r"\.(npy|nc4?|h5|hdf5?|tiff?|gz|gri?b2?|fits|nii|mrc|se?gy|vti)$|\?", location
    ):
        with contextlib.suppress(InputError):  # some servers refuse, where others would find nothing
            if any((read_member(location, name) or b"").lstrip().startswith(b"{") for name in ROOT_DOCUMENTS):
                return None
    try:
        return find_file(location)
    except FileNotFoundError:
        require_whole(location)  # it may be a store that is not finished
        raise


def _open(location: str, options: Options, spool: Path, in_pattern: bool) -> Dataset:
    if file := _find(location):
        return open_file(replace(file, in_pattern=in_pattern), options, spool)
    if options.shape:
        raise InputError("shape and dtype describe a raw file, and this is a folder", "Leave them out.")
    if not options.reader:
        dataset = read_zarr(location)
        return replace(dataset, variables=select(dataset.variables, options.variables))
    reader = find_reader(options.reader)
    if is_url(location) or not options.reader.startswith("xarray"):
        raise InputError("this is a folder", "Leave `reader` out for Zarr. Only xarray's back ends open other folders.")
    return read_with(reader, File(location, 0, stamp_store(location)), options)
