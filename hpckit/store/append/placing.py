"""Finds where each file lies in a store that grows: by its coordinates, or by its name where there are none."""

from __future__ import annotations

import fnmatch
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hpckit.model.errors import InputError
from hpckit.model.params import is_url
from hpckit.store.append.fitting import START_AGAIN
from hpckit.store.append.stored import Stored
from hpckit.store.cf import is_time
from hpckit.store.layout import Region, overlap
from hpckit.store.locations import natural_order
from hpckit.store.manifest import SourceFile, digest
from hpckit.store.sources.mosaic import Tile, dims_of, pieces_of, same_values
from hpckit.store.sources.ordering import Axis, describe_value, gap_notes, is_sorted
from hpckit.store.sources.parts import Part, base_name, coordinate_names, unit_attributes

#: Doubles that were converted from another origin may differ by this many of their smallest steps.
_ROUNDING = 4


@dataclass(frozen=True)
class Placed:
    """A file that has the store's encoding, and where it begins along each dimension."""

    part: Part
    corner: Mapping[str, int]

    def tile(self, name: str) -> Tile:
        variable = self.part.variables[name]
        return Tile(variable, tuple(self.corner.get(dim, 0) for dim in dims_of(variable)), self.part.location)

    def stop(self, dim: str) -> int:
        return self.corner.get(dim, 0) + self.part.lengths.get(dim, 0)


@dataclass
class Placer:
    stored: Stored
    #: Each file of the source, without credentials, and its stamp.
    stamps: Mapping[str, str]
    #: The source as it was given, without credentials.
    source: str
    notes: list[str] = field(default_factory=list)

    def place(self, parts: Sequence[Part]) -> list[Placed]:
        """`parts` are in the order of their names, and so is the result."""
        dim = self.stored.dim
        moving = [part for part in parts if part.lengths.get(dim)]
        name = coordinate_names(self.stored.specs).get(dim)
        held = self.stored.tile(name).whole() if name else None
        if name and held is not None and (is_sorted(held) or is_sorted(held, descending=True)):
            starts = self._by_coordinate(moving, name, held)
        else:
            if name:
                self.notes.append(f"the store's {dim} is not in order, so files are known by their names")
            starts = self._by_name(moving)
        return [Placed(part, {**self._across(part), dim: starts.get(part, 0)}) for part in parts]

    def is_first_part(self, parts: Sequence[Part]) -> bool:
        """Whether these are the very files that the store was staged from, and none has changed."""
        first = self.stored.growth.first
        stamp = digest([self.stamps[part.file] for part in parts])
        return bool(first and first.recipe and first.recipe["stamp"] == stamp)

    def difference(self, placed: Placed, name: str) -> Region | None:
        """A region in which a file's array is not what the store holds there."""
        return difference(placed.tile(name), self.stored.tile(name), unit_attributes(self.stored.specs, name))

    def _across(self, part: Part) -> dict[str, int]:
        """Where it lies along the other dimensions, if it is one tile of several."""
        corner, names = {}, coordinate_names(self.stored.specs)
        for dim, length in part.lengths.items():
            if dim == self.stored.dim or length == self.stored.lengths[dim]:
                continue
            found: Sequence[int] = ()
            if 0 < length < self.stored.lengths[dim] and names.get(dim) in part.variables:
                own = Placed(part, {}).tile(names[dim]).whole()
                found = np.flatnonzero(self.stored.tile(names[dim]).whole() == own[0]).tolist()
            if not found or found[0] + length > self.stored.lengths[dim]:
                cause = f"it has another grid: its {dim} has the length {length}, and the store's "
                raise InputError(f"{cause}{self.stored.lengths[dim]}", "Give it a store of its own.", part.file)
            corner[dim] = found[0]
        return corner

    def _by_coordinate(self, parts: Sequence[Part], name: str, held: NDArray[Any]) -> dict[Part, int]:
        dim, attrs = self.stored.dim, self.stored.specs[name].attrs
        values = {}
        for part in parts:
            if name not in part.variables:
                raise InputError(f"it has no variable '{name}', unlike the store", "Narrow the pattern.", part.file)
            values[part] = Placed(part, {}).tile(name).whole()
        runs = [run for run in (held, *values.values()) if len(run) and run[0] != run[-1]]
        line = _Line(held, sum(map(len, values.values())), bool(runs and runs[0][0] > runs[0][-1]), attrs)
        for part, own in values.items():
            if not is_sorted(own, line.descending):
                cause = f"its {dim} does not {'fall' if line.descending else 'rise'} throughout, as the store's does"
                raise InputError(cause, "Sort it first.", part.file)
        starts, added, files = {}, [held], ["the store"]
        for part in sorted(parts, key=lambda part: values[part][0], reverse=line.descending):
            own, end = values[part], line.length
            starts[part], stray = line.add(own)
            if stray is not None:
                shown = describe_value(own[stray], attrs)
                if starts[part] + stray >= len(held):
                    cause = f"its {dim} overlaps that of {files[-1]}, and has other steps, such as {shown}"
                    raise InputError(cause, "Leave one of them out.", part.file)
                cause = f"it comes too late: the store lacks its {dim} {shown}, and "
                cause += f"grows only past its end, {describe_value(held[-1], attrs)}"
                raise InputError(cause, f"Leave the file out, or {START_AGAIN}.", part.file)
            if line.length > end:
                added.append(own[end - starts[part] :])
                files.append(part.file)
        if len(held):
            self.notes += gap_notes(Axis(dim, attrs, added, files))
        return starts

    def _by_name(self, parts: Sequence[Part]) -> dict[Part, int]:
        dim, taken = self.stored.dim, self.stored.growth.files
        known = {file.location: file.corner.get(dim, 0) for file in taken}
        starts = {part: known[part.file] for part in parts if part.file in known}
        starts |= self._first_part([part for part in parts if part not in starts])
        namesakes: dict[str, list[SourceFile]] = {}
        for file in taken:
            namesakes.setdefault(base_name(file.location), []).append(file)
        for part in [part for part in parts if part not in starts]:
            moved = self._moved_from(part, namesakes.get(base_name(part.file), []))
            if moved:
                starts[part] = moved.corner.get(dim, 0)
        self._note_late([part for part in parts if part not in starts])
        ends: dict[object, int] = {}
        for part in sorted(parts, key=lambda part: part not in starts):
            row = (frozenset(part.variables), *sorted(self._across(part).items()))
            end = ends.get(row, self.stored.length)
            ends[row] = max(end, starts.setdefault(part, end) + part.lengths[dim])
        return starts

    def _moved_from(self, part: Part, namesakes: Sequence[SourceFile]) -> SourceFile | None:
        """The file from another folder that `part` is. Equal values are no proof: two dry days have them."""
        absent = [file for file in namesakes if file.location not in self.stamps]
        alike = [file for file in absent if self._holds(part, file.corner.get(self.stored.dim, 0))]
        for file in alike:
            # A server's stamp may be a hash of the content.
            if file.stamp == self.stamps[part.file] and not is_url(part.location):
                return file
        if alike and len(namesakes) == 1:
            cause = (
                f"it has the name and the values of {alike[0].location}, and no {self.stored.dim} to tell them apart"
            )
            remedy = "If it is new, give it a name of its own. If it is a copy, leave it out, or copy it with `cp -p`."
            raise InputError(cause, remedy, part.file)
        return None

    def _note_late(self, new: Sequence[Part]) -> None:
        dim, taken = self.stored.dim, self.stored.growth.files
        last = max(taken, key=lambda file: file.corner.get(dim, 0), default=None)
        for part in new:
            if last and natural_order(part.file) < natural_order(last.location):
                self.notes.append(f"{part.file} comes after {last.location} in the store, though its name sorts before")

    def _first_part(self, parts: Sequence[Part]) -> dict[Part, int]:
        """The store does not list the files that it was staged from. If they are here, they come first."""
        first, dim = self.stored.growth.first, self.stored.dim
        if first is None or not first.source or not first.steps:
            return {}
        starts, end = {}, 0
        for part in parts:
            if end < first.steps:
                starts[part], end = end, end + part.lengths[dim]
        if end >= first.steps and (self.is_first_part(list(starts)) or any(map(self._holds, starts, starts.values()))):
            return starts
        for part in parts:
            if part.file == first.source:
                return {part: 0}
            is_old = (
                self.source == first.source or is_url(part.location) or os.path.getmtime(part.location) < first.time
            )
            if is_old and fnmatch.fnmatchcase(part.file, first.source):
                cause = f"the store was staged from {first.source}, and has no {dim} to tell whether it holds this file"
                remedy = "Give a pattern that matches all those files too, or give the new files other names."
                raise InputError(cause, remedy, part.file)
        return {}

    def _holds(self, part: Part, start: int) -> bool:
        placed = Placed(part, {**self._across(part), self.stored.dim: start})
        return not any(self.difference(placed, name) is not None for name in part.variables)


class _Line:
    """The sorted coordinate of a store, as files extend it."""

    def __init__(self, held: NDArray[Any], room: int, descending: bool, attrs: Mapping[str, Any]) -> None:
        self._values = np.concatenate([held, np.empty(room, held.dtype)])
        self.length, self.descending, self._attrs = len(held), descending, attrs

    def add(self, own: NDArray[Any]) -> tuple[int, int | None]:
        """Gives where `own` begins, and the first of its values that is not the line's where they overlap."""
        known = self._values[: self.length]
        if self.descending:
            start = self.length - int(np.searchsorted(known[::-1], own[0], "right"))
        else:
            start = int(np.searchsorted(known, own[0]))
        if start and _alike(known[start - 1 : start], own[:1], self._attrs).all():
            start -= 1
        shared = min(len(own), self.length - start)
        strays = np.flatnonzero(~_alike(known[start : start + shared], own[:shared], self._attrs))
        if len(strays):
            return start, int(strays[0])
        self._values[self.length : self.length + len(own) - shared] = own[shared:]
        self.length += len(own) - shared
        return start, None


def difference(one: Tile, other: Tile, units: Mapping[str, Any]) -> Region | None:
    """A small region in which two tiles overlap and differ. `units` are the attributes that give theirs."""
    for piece in pieces_of(overlap(one.region, other.region), one.variable):
        own, theirs = one.read(piece).astype(one.variable.dtype, copy=False), other.read(piece)
        if not same_values(own, theirs) and not (alike := _alike(own, theirs, units)).all():
            spot = np.unravel_index(np.argmin(alike), alike.shape)
            return tuple(slice(part.start + n, part.start + n + 1) for part, n in zip(piece, spot, strict=True))
    return None


def _alike(one: NDArray[Any], other: NDArray[Any], units: Mapping[str, Any]) -> NDArray[Any]:
    alike = (one == other) | ((one != one) & (other != other))
    if is_time(units) and one.dtype == np.float64:
        alike |= np.abs(one - other) <= _ROUNDING * np.spacing(np.abs(one))
    return np.asarray(alike)
