"""Opens a source at any fsspec URL: a file, a store, or a pattern of them."""

from __future__ import annotations

import contextlib
import itertools
import re
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from hpckit.model.errors import InputError
from hpckit.model.params import is_url
from hpckit.model.secrets import redact
from hpckit.store.locations import expand, is_web, reading
from hpckit.store.manifest import ROOT_DOCUMENTS, digest
from hpckit.store.options import Options
from hpckit.store.parallel import in_order
from hpckit.store.shapes import MAX_SOURCE_CHUNKS, check_chunk_count
from hpckit.store.sources.base import Dataset, select
from hpckit.store.sources.files import File, find_file, stamp
from hpckit.store.sources.formats import find_reader, open_file, read_with
from hpckit.store.sources.joined import Joined, Order, join
from hpckit.store.sources.parts import Part, check_spelling
from hpckit.store.sources.stores import read_zarr
from hpckit.store.stamps import stamp_store
from hpckit.store.verify import read_member, require_whole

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


def open_source(location: str, options: Options, spool: Path) -> contextlib.AbstractContextManager[Source]:
    return open_listed(list_source(location), options, spool)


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
                usual = Order.COORDINATES_OR_NAMES if options.join else Order.COORDINATES
                if options.append:
                    usual = Order.COORDINATES_WITH_REPEATS
                    check_spelling(options.append, parts[0])
                joined = join(parts, options.append or options.join, order or usual)
                dataset, notes = joined.dataset, [*notes, *joined.notes]
        if dataset.companions and not listing.is_pattern:
            listing = replace(listing, stamps={**listing.stamps, **_stamps(dataset.companions)})
        yield Source(listing, dataset, tuple(dict.fromkeys(notes)), joined)


@contextlib.contextmanager
def open_parts(listing: Listing, options: Options, spool: Path) -> Iterator[list[Part]]:
    """Each member by itself. One that cannot be read in parts where it lies is first copied into `spool`."""

    def open_member(member: str) -> Part:
        with reading(member):
            dataset = _open(member, options, spool, in_pattern=listing.is_pattern)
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
