"""Works out what a store lacks of some files, and refuses them if they contradict it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from hpckit.model.errors import InputError
from hpckit.store.append.fitting import START_AGAIN, Fitted, fit
from hpckit.store.append.placing import Placed, Placer, difference
from hpckit.store.append.stored import Stored
from hpckit.store.layout import ArraySpec, Region, find_hole
from hpckit.store.manifest import Growth, SourceFile
from hpckit.store.sources.base import Variable
from hpckit.store.sources.mosaic import Tile, mosaic
from hpckit.store.sources.ordering import describe_value
from hpckit.store.sources.parts import Part, coordinate_names, unit_attributes


@dataclass(frozen=True)
class Addition:
    #: The arrays that grow, each as a whole: what the store has, and then the rest.
    variables: Sequence[Variable]
    #: The store's length afterwards.
    length: int
    #: The files that it gains from, without credentials.
    files: Sequence[str]
    #: The record of its appends afterwards, but for what depends on the writing.
    growth: Growth
    notes: Sequence[str]


def find_addition(stored: Stored, parts: Sequence[Part], stamps: Mapping[str, str], source: str) -> Addition:
    """`parts` are the files that the store does not know as they are now, in the order of their names.

    `stamps` has those of all the source's files, and `source` is its location; both are without credentials.
    """
    dim, placer = stored.dim, Placer(stored, stamps, source)
    fitted = [fit(part, stored.specs) for part in parts]
    placed = placer.place([one.part for one in fitted]) if parts else []
    unpacked = _allowed_unpacked(stored, fitted, placed)
    first = stored.growth.first
    early = [one for one in placed if first and one.stop(dim) <= first.steps]
    is_known = placer.is_first_part([one.part for one in early])
    unchanged = {one.part for one in early if is_known}
    for one in placed:
        if one.part not in unchanged:
            _check_held(placer, one)
    new = sorted((one for one in placed if one.stop(dim) > stored.length), key=lambda one: one.corner[dim])
    length = max((one.stop(dim) for one in new), default=stored.length)
    variables = [_grown(stored, spec, new, length) for spec in stored.growing]
    files = {(file.location, file.corner.get(dim, 0)): file for file in stored.growth.files}
    for one in placed:
        corner = {own: start for own, start in one.corner.items() if start}
        file = SourceFile(one.part.file, stamps[one.part.file], corner, one.part.lengths.get(dim, 0))
        files[file.location, one.corner[dim]] = file
    if first and _covers(stored, placed, first.steps):
        first = None
    growth = replace(stored.growth, files=list(files.values()), first=first, unpacked=unpacked)
    notes = [*(note for one in new for note in one.part.dataset.notes), *placer.notes]
    return Addition(variables, length, [one.part.file for one in new], growth, notes)


def _allowed_unpacked(stored: Stored, fitted: Sequence[Fitted], placed: Sequence[Placed]) -> list[str]:
    """An array takes any packing if the store unpacked it before. Its record says so, or the files that it holds."""
    names = set(stored.growth.unpacked)
    for one, place in zip(fitted, placed, strict=True):
        if stored.growth.first and place.stop(stored.dim) <= stored.growth.first.steps:
            names.update(one.unpacked)
    for one in fitted:
        for name in sorted(one.unpacked.keys() - names):
            raise one.unpacked[name]
    return sorted(names)


def _check_held(placer: Placer, placed: Placed) -> None:
    """Where the store has values already, the file's must be the same."""
    stored, file = placer.stored, placed.part.file
    for name in placed.part.variables:
        spot = placer.difference(placed, name)
        if spot is None:
            continue
        spec = stored.specs[name]
        if any(file == taken.location for taken in stored.growth.files) and placed.stop(stored.dim) <= stored.length:
            cause = f"it has changed since the store took it: its {name} differs"
        elif stored.dim in spec.dims:
            cause = f"it has changed since the store took it, or overlaps another file: its {name} differs"
        elif name in placed.part.grid:
            cause = f"it has another grid: its {name} differs from the store's"
            raise InputError(cause, "Put it on the store's grid, or give it a store of its own.", file)
        else:
            cause = f"its {name} has no dimension {stored.dim}, and differs from the store's"
            remedy = f"Give the file a store of its own, leave {name} out with `variables`, or {START_AGAIN}."
            raise InputError(cause, remedy, file)
        if stored.dim in spec.dims:
            cause += f" from the store's at {_step(stored, [], spot[spec.dims.index(stored.dim)].start)}"
        raise InputError(cause, f"Put the earlier file back, leave it out, or {START_AGAIN}.", file)


def _grown(stored: Stored, spec: ArraySpec, new: Sequence[Placed], length: int) -> Variable:
    axis = spec.dims.index(stored.dim)
    shape = (*spec.shape[:axis], length, *spec.shape[axis + 1 :])
    added = _between(spec, axis, stored.length, length)
    tiles = _agreeing(stored, spec, new)
    hole = find_hole(added, [tile.region for tile in tiles])
    if hole is not None:
        raise _gap(stored, spec, new, hole)
    # The files' own blocks decide how they are best read, so the store's count for nothing.
    held = stored.tile(spec.name)
    held = replace(held, variable=replace(held.variable, grain=None))
    return replace(mosaic([*tiles, held], shape), dims=spec.dims)


def _agreeing(stored: Stored, spec: ArraySpec, new: Sequence[Placed]) -> list[Tile]:
    """The files' tiles of one array. Where two overlap, as their coordinates do, they must be the same."""
    axis, units = spec.dims.index(stored.dim), unit_attributes(stored.specs, spec.name)
    tiles: list[Tile] = []
    open_tiles: list[Tile] = []
    for tile in (one.tile(spec.name) for one in new if spec.name in one.part.variables):
        open_tiles = [other for other in open_tiles if other.region[axis].stop > tile.corner[axis]]
        for other in open_tiles:
            if (spot := difference(tile, other, units)) is not None:
                cause = (
                    f"it overlaps {other.file}, and its {spec.name} differs at {_step(stored, new, spot[axis].start)}"
                )
                raise InputError(cause, "Leave one of them out.", tile.file)
        if not any(other.region == tile.region for other in open_tiles):
            tiles.append(tile)
            open_tiles.append(tile)
    return tiles


def _gap(stored: Stored, spec: ArraySpec, new: Sequence[Placed], hole: Region) -> InputError:
    position = hole[spec.dims.index(stored.dim)].start
    places = [_step(stored, new, position)]
    for dim, part, length in zip(spec.dims, hole, spec.shape, strict=True):
        if dim != stored.dim and part.stop - part.start < length:
            places.append(f"{dim} {part.start}:{part.stop}")
    beside = next(one for one in new if one.stop(stored.dim) > position).part.file
    cause = f"there is a gap: neither this file nor another has {spec.name} at {' and '.join(places)}"
    return InputError(cause, "Append again once all the files of that step are there.", beside)


def _step(stored: Stored, new: Sequence[Placed], position: int) -> str:
    """In words."""
    name = coordinate_names(stored.specs).get(stored.dim)
    if name:
        for tile in (stored.tile(name), *(one.tile(name) for one in new if name in one.part.variables)):
            if tile.region[0].start <= position < tile.region[0].stop:
                value = tile.read((slice(position, position + 1),))[0]
                return f"{stored.dim} {describe_value(value, stored.specs[name].attrs)}"
    return f"{stored.dim} {position}"


def _covers(stored: Stored, placed: Sequence[Placed], steps: int) -> bool:
    """Whether these files have all of the store's first steps."""
    for spec in stored.growing:
        region = _between(spec, spec.dims.index(stored.dim), 0, steps)
        tiles = [one.tile(spec.name) for one in placed if spec.name in one.part.variables]
        if find_hole(region, [tile.region for tile in tiles]) is not None:
            return False
    return True


def _between(spec: ArraySpec, axis: int, start: int, stop: int) -> Region:
    return tuple(slice(start, stop) if own == axis else slice(0, length) for own, length in enumerate(spec.shape))
