"""Opens again, for a repair, the files that a part of a store came from."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from hpckit.model.errors import InputError, StoreError
from hpckit.model.secrets import redact
from hpckit.model.where import Where
from hpckit.store.append.fitting import fit
from hpckit.store.append.placing import Placed
from hpckit.store.cf import PACKING
from hpckit.store.layout import ArraySpec, Region, find_hole
from hpckit.store.manifest import MANIFEST, Manifest, SourceFile
from hpckit.store.options import Options, parse_options
from hpckit.store.sources import Listing, Source, list_files, list_source, open_listed, open_parts
from hpckit.store.sources.joined import Order
from hpckit.store.sources.mosaic import Tile
from hpckit.store.sources.parts import Part, base_name
from hpckit.store.verify import Damage


def changed(location: str = "") -> InputError:
    return InputError("it has changed since", place=redact(location))


@dataclass
class Origins:
    store: Path
    manifest: Manifest
    #: What the errors name.
    damage: Damage
    #: In place of the sources that the manifest names.
    given: str | None
    spool: Path
    #: Keeps what is opened until the repair ends.
    stack: contextlib.ExitStack
    _opened: dict[str, tuple[Listing, Part]] = field(default_factory=dict)
    _first: Source | None = None

    @property
    def name(self) -> str:
        return redact(self.given or self.manifest.source or "")

    def no_source(self) -> StoreError:
        cause = f"{self.damage}, and the store was not staged from a source"
        return StoreError(cause, "Run the program that wrote it again.", str(self.store))

    def check_unchanged(self) -> None:
        for listing, _ in self._opened.values():
            listing.check_unchanged()
        if self._first:
            self._first.listing.check_unchanged()

    def first(self) -> tuple[Source, bool]:
        """What the store was first staged from, and whether that is known to be unchanged."""
        growth = self.manifest.growth
        first = growth.first if growth else self.manifest
        if first is None or not first.recipe or not first.source:
            raise self.no_source()
        if self.given is None and first.recipe["credentials"]:
            cause = "its source needs credentials, which are never stored"
            raise InputError(cause, "Give it with --source.", str(self.store))
        if self._first is None:
            listing = list_source(self.given or first.source)
            if growth and growth.first:
                steps = growth.first.steps
                later = {base_name(file.location) for file in growth.files if file.corner.get(growth.dim, 0) >= steps}
                listing = listing.only(lambda member: base_name(redact(member)) not in later)
            if not listing.members:
                raise changed(listing.location)
            order = None if "version" in first.recipe else Order.NAMES
            opened = open_listed(listing, self._options(first.recipe["options"]), self._own_spool(), order)
            self._first = self.stack.enter_context(opened)
        return self._first, self._is_known(self._first.listing.stamp, first.recipe["stamp"])

    def tiles(self, specs: Mapping[str, ArraySpec], spec: ArraySpec, region: Region) -> tuple[list[Tile], str | None]:
        """What covers a region of an array, and one of those files if it is not known to be unchanged."""
        known: list[Tile] = []
        doubtful: list[Tile] = []
        failure = None
        for file in self._files_at(spec, region):
            try:
                listing, part = self._open(file)
            except InputError as error:
                failure = failure or error
                continue
            if spec.name in part.variables:
                tile = Placed(_fitted(part, specs), file.corner).tile(spec.name)
                (known if self._is_known(listing.stamps[part.location], file.stamp) else doubtful).append(tile)
            if _covers(known, region):
                return known, None
        growth = self.manifest.growth
        if not _covers(known + doubtful, region) and (growth is None or growth.first):
            source, is_known = self.first()
            whole = _fitted(_packed_as_stored(source, specs), specs)
            if spec.name in whole.variables:
                (known if is_known else doubtful).append(Placed(whole, {}).tile(spec.name))
        if _covers(known, region):
            return known, None
        if _covers(doubtful + known, region):
            return doubtful + known, doubtful[0].location
        raise failure or changed(doubtful[0].location if doubtful else "")

    def _is_known(self, stamp: str, recorded: str | None) -> bool:
        """Whether a source is sure to give the store's values."""
        return stamp == recorded and not (self.manifest.growth and self.manifest.growth.is_edited)

    def _files_at(self, spec: ArraySpec, region: Region) -> list[SourceFile]:
        """The latest first, since those are the likeliest to be there still."""
        growth = self.manifest.growth
        if growth is None:
            return []
        files = list(reversed(growth.files))
        if growth.dim not in spec.dims:
            return files
        steps = region[spec.dims.index(growth.dim)]
        return [file for file in files if steps.start - file.steps < file.corner.get(growth.dim, 0) < steps.stop]

    def _open(self, file: SourceFile) -> tuple[Listing, Part]:
        assert self.manifest.growth
        location = self._moved.get(base_name(file.location), file.location)
        if location not in self._opened:
            listing, options = list_files([location]), self._options(self.manifest.growth.options)
            (part,) = self.stack.enter_context(open_parts(listing, options, self._own_spool()))
            self._opened[location] = listing, part
        return self._opened[location]

    @cached_property
    def _moved(self) -> Mapping[str, str]:
        """The given files, by their names without the folders. Those that share a name are not told apart."""
        members = list_source(self.given).members if self.given else ()
        names = [base_name(redact(member)) for member in members]
        return {name: member for name, member in zip(names, members, strict=True) if names.count(name) == 1}

    def _options(self, recorded: Mapping[str, Any]) -> Options:
        return parse_options(recorded, Where(str(self.store / MANIFEST)))

    def _own_spool(self) -> Path:
        return self.spool / os.urandom(8).hex()


def _fitted(part: Part, specs: Mapping[str, ArraySpec]) -> Part:
    """A reader may give more arrays than it did when the store was staged."""
    variables = [variable for variable in part.dataset.variables if variable.name in specs]
    return fit(Part(part.location, replace(part.dataset, variables=variables)), specs).part


def _packed_as_stored(source: Source, specs: Mapping[str, ArraySpec]) -> Part:
    """A reader may find a packing that it once missed, such as a GeoTIFF's nodata. The store has the bare values."""
    variables = []
    for variable in source.dataset.variables:
        spec = specs.get(variable.name)
        if spec and spec.dtype == variable.dtype and not spec.attrs.keys() & PACKING:
            variable = replace(variable, attrs={key: own for key, own in variable.attrs.items() if key not in PACKING})
        variables.append(variable)
    return Part(source.location, replace(source.dataset, variables=variables))


def _covers(tiles: list[Tile], region: Region) -> bool:
    return bool(tiles) and find_hole(region, [tile.region for tile in tiles]) is None
