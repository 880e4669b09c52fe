"""The files of a pattern, joined as xarray's `open_mfdataset` joins them.

Files with the same variables are a *family*. Each family is put together by its coordinates, or by its names where it
has none, and then the families are merged.
"""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import Any

from hpckit.model.errors import InputError
from hpckit.store.cf import PACKING, SCALING
from hpckit.store.layout import Index, overlap
from hpckit.store.sources.base import Dataset, Variable
from hpckit.store.sources.merging import Family, merge
from hpckit.store.sources.mosaic import Tile, dims_of, is_large, mosaic, pieces_of, repeated, same_values
from hpckit.store.sources.ordering import (
    Axis,
    OrderError,
    UnsortedError,
    find_repeats,
    gap_notes,
    place_files,
    read_axis,
)
from hpckit.store.sources.parts import (
    Part,
    is_coordinate,
    lost_attributes,
    other_flags,
    other_projection,
    other_transform,
    unit_attributes,
)
from hpckit.store.sources.units import harmonise


class Order(Enum):
    """What decides the order of the files along the dimension that is asked for."""

    COORDINATES = auto()
    #: As a store that grows takes them: a file may begin with the last steps of the one before.
    COORDINATES_WITH_REPEATS = auto()
    #: Their names, where their coordinates overlap.
    COORDINATES_OR_NAMES = auto()
    #: As hpckit 0.1.0 joined them, which the repair of its stores needs.
    NAMES = auto()


@dataclass(frozen=True)
class Joined:
    dataset: Dataset
    parts: Sequence[Part]
    #: By a file's location, where it begins along each dimension that the files were joined along.
    corners: Mapping[str, Mapping[str, int]]
    notes: Sequence[str]
    #: Whether the files lie in another order than that of their names.
    rearranged: bool

    @property
    def unpacked(self) -> list[str]:
        """The variables that have lost their packing, because the files pack them in different ways."""
        packed = {name for part in self.parts for name, own in part.variables.items() if own.attrs.keys() & PACKING}
        return [v.name for v in self.dataset.variables if v.name in packed and not v.attrs.keys() & PACKING]


@dataclass(frozen=True)
class _Grid:
    """A family's files, in the order of their cells."""

    dims: tuple[str, ...]
    parts: Sequence[Part]
    cells: Sequence[Index]
    notes: list[str] = field(default_factory=list)
    #: The variables that are known to be alike wherever they repeat.
    checked: frozenset[str] = frozenset()
    by_names: bool = False
    #: If it has one dimension: how many steps each file has in common with the one before.
    repeats: Sequence[int] = ()


def join(parts: Sequence[Part], dim: str | None, order: Order) -> Joined:
    """`parts` are in the order of their names. A `dim` that they lack becomes a new first axis."""
    families: dict[frozenset[str], list[Part]] = defaultdict(list)
    for part in parts:
        if part.variables:
            families[frozenset(part.variables)].append(part)
    is_new = dim is not None and not any(dim in part.lengths or part.has_scalar(dim) for part in parts)
    grids = []
    for members in families.values():
        # A file of constants, such as the height of the ground, lacks the dimension that the others have.
        own_dim = dim if dim and (is_new or dim in members[0].lengths or members[0].has_scalar(dim)) else None
        grid = _arrange(members, own_dim, order, alone=len(families) == 1)
        if grid.by_names and len(families) > 1:
            raise _other_variables(parts)
        grids.append(grid)
    corners: dict[str, dict[str, int]] = {part.location: {} for part in parts}
    joined = [Family(grid.parts, _assemble(grid, corners), corners) for grid in grids]
    notes = list(dict.fromkeys(note for grid in grids for note in grid.notes))
    in_place = [part.location for grid in grids for part in grid.parts]
    by_name = sorted(in_place, key={part.location: number for number, part in enumerate(parts)}.__getitem__)
    return Joined(merge(joined), parts, corners, notes, in_place != by_name)


def _other_variables(parts: Sequence[Part]) -> InputError:
    first, *others = (part for part in parts if part.variables)
    odd = next(part for part in others if part.variables.keys() != first.variables.keys())
    name = min(odd.variables.keys() ^ first.variables.keys())
    cause = f"it has {'the' if name in odd.variables else 'no'} variable '{name}', unlike {first.file}"
    return InputError(cause, "Narrow the pattern, or choose what they share with `variables`.", odd.file)


def _arrange(parts: Sequence[Part], asked: str | None, order: Order, alone: bool) -> _Grid:
    """`alone` says that there is no other family."""
    dim = asked or _usual_dim(parts[0])
    if order is Order.NAMES:
        if dim and dim not in parts[0].lengths:
            parts = [part.stacked(dim, with_grid=True) for part in parts]
        return _by_names(parts, dim, checked=frozenset(parts[0].variables))
    if dim and dim in parts[0].lengths:
        parts = [part for part in parts if part.lengths.get(dim) != 0] or parts[:1]
    axes = {own: read_axis(parts, own, name) for own, name in parts[0].coordinates.items()}
    differing = [own for own, axis in axes.items() if axis.differs]
    if dim and dim not in parts[0].lengths:
        stacked = [part.stacked(dim) for part in parts]
        name = stacked[0].coordinates.get(dim)
        axis = read_axis(stacked, dim, name) if name else None
        if asked or (axis and axis.differs) or (alone and not differing):
            parts = stacked
            if axis:
                axes[dim] = axis
    if dim in parts[0].lengths and dim not in axes and (asked or (not differing and (alone or len(parts) > 1))):
        return _by_names(parts, dim)
    along = [axes[own] for own in dict.fromkeys((dim, *differing)) if own in axes]
    checked = frozenset(parts[0].coordinates.values())
    if along:
        return _by_coordinates(parts, along, dim, order, checked)
    if len(parts) > 1 or (alone and not axes):
        raise _no_dim(parts[0])
    return _Grid((), parts, [()], checked=checked)


def _usual_dim(part: Part) -> str | None:
    dataset = part.dataset
    if list(part.variables) == ["data"] and not dataset.unlimited and not dataset.groups:
        return "file"
    growing = {dim for dim in dataset.unlimited if dim in part.lengths}
    names = {*part.lengths, *(variable.name for variable in dataset.variables if not variable.shape)}
    found = growing if len(growing) == 1 else {name for name in names if name.lower() == "time"}
    if len(found) == 1:
        return found.pop()
    # Images that have coordinates, such as GeoTIFFs, are stacked as those without are.
    return "file" if part.variables.keys() - part.grid == {"data"} else None


def _no_dim(part: Part) -> InputError:
    remedy = f"Give `join` one of {', '.join(sorted(part.lengths))}, or a new name to stack the files."
    return InputError("it is not clear along which dimension the files are joined", remedy)


def _by_names(parts: Sequence[Part], dim: str | None, checked: frozenset[str] = frozenset()) -> _Grid:
    if dim is None:
        raise _no_dim(parts[0])
    if dim not in parts[0].lengths:
        parts = [part.stacked(dim) for part in parts]
    return _Grid((dim,), parts, [(number,) for number in range(len(parts))], checked=checked, by_names=True)


def _by_coordinates(
    parts: Sequence[Part], axes: Sequence[Axis], dim: str | None, order: Order, checked: frozenset[str]
) -> _Grid:
    try:
        cells = place_files(axes)
    except OrderError as error:
        if error.dim == dim and (isinstance(error, UnsortedError) or order is Order.COORDINATES_OR_NAMES):
            grid = _by_names(parts, dim)
            grid.notes.append(f"the files are joined in the order of their names; {error.place}: {error.cause}")
            return grid
        if error.dim != dim and axes[0].dim == dim and axes[0].differs:
            cause = f"its {error.dim} has no dimension {dim}, and differs between the files: {error.cause}"
            raise InputError(
                cause, "Narrow the pattern to files on one grid, or to tiles of it.", error.place
            ) from None
        remedy = error.remedy
        if order is Order.COORDINATES_WITH_REPEATS:
            remedy = "Leave one of them out."
        if not axes[0].differs and (scalar := _differing_scalar(parts)):
            verb = "append" if order is Order.COORDINATES_WITH_REPEATS else "join"
            remedy = f"The files differ in {scalar}: give `{verb}` that. Or leave one of them out."
        elif order is Order.COORDINATES_WITH_REPEATS and len(axes) == 1 and (chain := find_repeats(axes[0])):
            chained, cells = [parts[number] for number in chain], [(rank,) for rank in range(len(parts))]
            return _Grid(
                (axes[0].dim,), chained, cells, _gaps_of_chain(axes[0], chain), checked, False, [*chain.values()]
            )
        raise InputError(error.cause, remedy, error.place) from None
    numbers = sorted(range(len(parts)), key=cells.__getitem__)
    grid = _Grid(tuple(axis.dim for axis in axes), [parts[n] for n in numbers], sorted(cells), checked=checked)
    for position, axis in enumerate(axes):
        line = [n for n in numbers if sum(cells[n]) == cells[n][position]]
        grid.notes.extend(
            gap_notes(replace(axis, values=[axis.values[n] for n in line], files=[axis.files[n] for n in line]))
        )
    return grid


def _gaps_of_chain(axis: Axis, repeats: Mapping[int, int]) -> list[str]:
    adding = [number for number, count in repeats.items() if count < len(axis.values[number])]
    values = [axis.values[number][repeats[number] :] for number in adding]
    return gap_notes(replace(axis, values=values, files=[axis.files[number] for number in adding]))


def _differing_scalar(parts: Sequence[Part]) -> str | None:
    """A single value that tells files with the same coordinates apart, such as a forecast's step or its member."""
    for name, variable in parts[0].variables.items():
        if math.prod(variable.shape) == 1 and variable.dims in ((), (parts[0].stacked_along,)):
            tiles = [Tile(part.variables[name], (0,) * len(variable.shape), part.location) for part in parts]
            if len({tile.whole().item() for tile in tiles}) == len(parts):
                return name
    return None


def _check_repeats(tiles: Sequence[Tile]) -> None:
    for before, tile in itertools.pairwise(tiles):
        for piece in pieces_of(overlap(before.region, tile.region), tile.variable):
            if not same_values(before.read(piece), tile.read(piece)):
                cause = f"it overlaps {before.file}, and its {tile.variable.name} differs there"
                raise InputError(cause, "Leave one of them out.", tile.file)


def _assemble(grid: _Grid, corners: dict[str, dict[str, int]]) -> Dataset:
    """Each file's corner is added to `corners`."""
    variables = []
    for name, first in grid.parts[0].variables.items():
        own = [part.variables[name] for part in grid.parts]
        lacked = [dim for dim in grid.dims if dim not in dims_of(first)]
        if name in grid.checked and len(lacked) == len(grid.dims):
            variables.append(first)
            continue
        _check_alike(grid, own)
        units = [unit_attributes(part.variables, name) for part in grid.parts]
        given, own = own, harmonise(own, units, [part.file for part in grid.parts])
        if any(key in variable.attrs and key not in own[0].attrs for variable in given for key in SCALING):
            grid.notes.append(f"{name} is stored unpacked, because the files pack it in different ways")
        if lost := sorted({key for variable in given for key in lost_attributes(variable.attrs, own[0].attrs)}):
            grid.notes.append(
                f"not every file's {', '.join(lost)} of {name} is kept: the store has the first's, or none"
            )
        varying = [dim for dim in lacked if name not in grid.checked and _varies(grid, own, dim)]
        if len(lacked) == len(grid.dims) and not varying:
            variables.append(first)
            continue
        own = [
            repeated(variable, {dim: part.lengths[dim] for dim in varying})
            for variable, part in zip(own, grid.parts, strict=True)
        ]
        variables.append(_concatenate(grid, own, corners))
    return replace(grid.parts[0].dataset, variables=variables)


def _check_alike(grid: _Grid, variables: Sequence[Variable]) -> None:
    """Their shapes may differ only along the dimensions of the grid."""

    def fixed(variable: Variable) -> list[tuple[str, int]]:
        return [(dim, 0 if dim in grid.dims else n) for dim, n in zip(dims_of(variable), variable.shape, strict=True)]

    first = variables[0]
    for variable, part in zip(variables, grid.parts, strict=True):
        if fixed(variable) != fixed(first):
            raise _other_shape(variable, part, first, grid.parts[0])
        if key := other_projection(first.attrs, variable.attrs):
            cause = f"it has another projection than {grid.parts[0].file}: the {key} of its {first.name} differs"
            raise InputError(cause, "Reproject it, or narrow the pattern.", part.file)
        if key := other_flags(first.attrs, variable.attrs):
            cause = f"its {first.name} has other {key} than that of {grid.parts[0].file}"
            raise InputError(cause, "Convert one, or leave it out with `variables`.", part.file)
        if key := other_transform(part, first.name, first.attrs):
            cause = f"it has another grid than {grid.parts[0].file}: the {key} of its {first.name} differs"
            raise InputError(cause, "Resample it, or narrow the pattern.", part.file)


def _other_shape(variable: Variable, part: Part, expected: Variable, other: Part) -> InputError:
    own, theirs = (dict(zip(dims_of(one), one.shape, strict=True)) for one in (variable, expected))
    for dim in (part.stacked_along, other.stacked_along):
        own.pop(dim, None)
        theirs.pop(dim, None)
    cause = f"its {variable.name} has the shape {own}, and that of {other.file} {theirs}"
    return InputError(cause, "Narrow the pattern, or give `join` the dimension that differs.", part.file)


def _varies(grid: _Grid, variables: Sequence[Variable], dim: str) -> bool:
    """Whether a variable that lacks `dim` differs between files that follow each other along it."""
    position, name = grid.dims.index(dim), variables[0].name
    lines: dict[Index, list[Tile]] = defaultdict(list)
    for variable, part, cell in zip(variables, grid.parts, grid.cells, strict=True):
        lines[_without(cell, position)].append(Tile(variable, (0,) * len(variable.shape), part.location))
    for first, *others in lines.values():
        if not others:
            continue
        expected = _sample(first)
        for other in others:
            if other.variable.shape == first.variable.shape and same_values(_sample(other), expected):
                continue
            if is_coordinate(first.variable):
                cause = f"its {name} has no dimension {dim}, and differs from that of {first.file}"
                remedy = "Narrow the pattern, join along another dimension, or leave it out with `variables`."
                raise InputError(cause, remedy, other.file)
            grid.notes.append(f"{name} differs between {first.file} and {other.file}, so it gets the dimension {dim}")
            return True
    return False


def _sample(tile: Tile) -> Any:
    """All of it, or a piece from the middle of a large one."""
    if not is_large(tile.variable):
        return tile.whole()
    pieces = list(pieces_of(tile.region, tile.variable))
    return tile.read(pieces[len(pieces) // 2])


def _concatenate(grid: _Grid, variables: Sequence[Variable], corners: dict[str, dict[str, int]]) -> Variable:
    dims, shape = dims_of(variables[0]), list(variables[0].shape)
    unused = [position for position, dim in enumerate(grid.dims) if dim not in dims]
    numbers = [n for n, cell in enumerate(grid.cells) if not any(cell[position] for position in unused)]
    starts: dict[int, dict[str, int]] = {number: {} for number in numbers}
    for position, dim in enumerate(grid.dims):
        if dim not in dims:
            continue
        axis = dims.index(dim)
        leaders: dict[int, int] = {}
        for number in numbers:
            leader = leaders.setdefault(grid.cells[number][position], number)
            if variables[number].shape[axis] != variables[leader].shape[axis]:
                raise _other_shape(variables[number], grid.parts[number], variables[leader], grid.parts[leader])
        lengths = (variables[leaders[rank]].shape[axis] for rank in range(len(leaders)))
        edges = list(itertools.accumulate(lengths, initial=0))
        shape[axis] = edges[-1] - sum(grid.repeats)
        for rank, repeats in enumerate(itertools.accumulate(grid.repeats)):
            edges[rank] -= repeats
        for number in numbers:
            starts[number][dim] = edges[grid.cells[number][position]]
    tiles = []
    for number in numbers:
        location = grid.parts[number].location
        corners[location].update(starts[number])
        tiles.append(Tile(variables[number], tuple(starts[number].get(dim, 0) for dim in dims), location))
    if grid.repeats:
        _check_repeats(tiles)
    joined = mosaic(tiles, tuple(shape))
    if len(tiles) == 1:
        return joined
    # That range held for the first file alone.
    return replace(joined, attrs={key: value for key, value in joined.attrs.items() if key != "actual_range"})


def _without(cell: Index, position: int) -> Index:
    return (*cell[:position], *cell[position + 1 :])
