"""Merges files that hold different variables, as where each variable has files of its own."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from hpckit.model.errors import InputError
from hpckit.store.sources.base import Dataset, Variable
from hpckit.store.sources.mosaic import Tile, pieces_of, same_values
from hpckit.store.sources.ordering import describe_value, read_axis
from hpckit.store.sources.parts import Part, other_projection, unit_attributes
from hpckit.store.sources.units import harmonise

_REMEDY = "Add the file that is missing, narrow the pattern, or choose what the files share with `variables`."
_APART = "A store has one array of each name. Give these files stores of their own, or rename it in one of them."


@dataclass(frozen=True)
class Family:
    """Files with the same variables, and what they give when they are joined."""

    parts: Sequence[Part]
    dataset: Dataset
    #: By a file's location, where it begins along each dimension.
    corners: Mapping[str, Mapping[str, int]]

    @cached_property
    def whole(self) -> Part:
        return Part(self.parts[0].location, self.dataset)

    def file_at(self, dim: str, position: int) -> str:
        def start(part: Part) -> int:
            return self.corners[part.location].get(dim, 0)

        return max((part for part in self.parts if start(part) <= position), key=start).file


def merge(families: Sequence[Family]) -> Dataset:
    """What several families have must be alike in them all. Attributes come from the first that has them."""
    variables = dict(families[0].whole.variables)
    groups = dict(families[0].dataset.groups)
    for number, family in enumerate(families[1:], 1):
        for earlier in families[:number]:
            _check_dimensions(earlier, family)
        for name, variable in family.whole.variables.items():
            if name in variables:
                owner = next(earlier for earlier in families if name in earlier.whole.variables)
                _check_same(name, owner, family)
            else:
                variables[name] = variable
        groups = {**family.dataset.groups, **groups}
    _state_units_of_bounds(families, variables)
    return replace(families[0].dataset, variables=list(variables.values()), groups=groups)


def _check_dimensions(one: Family, other: Family) -> None:
    for dim in one.whole.lengths.keys() & other.whole.lengths.keys():
        name = one.whole.coordinates.get(dim)
        if name and name == other.whole.coordinates.get(dim):
            _check_coordinate(one, other, dim, name)
        elif one.whole.lengths[dim] != other.whole.lengths[dim]:
            cause = f"its {dim} has the length {other.whole.lengths[dim]}, and that of {one.whole.file} "
            raise InputError(f"{cause}{one.whole.lengths[dim]}", _REMEDY, other.whole.file)


def _check_coordinate(one: Family, other: Family, dim: str, name: str) -> None:
    axis = read_axis([one.whole, other.whole], dim, name)
    if not axis.differs:
        return
    sides = [(other, axis.values[1], one, axis.values[0]), (one, axis.values[0], other, axis.values[1])]
    for has, values, lacks, others in sides:
        extra = np.flatnonzero(~np.isin(values, others))
        names = sorted(lacks.whole.variables.keys() - has.whole.variables.keys())
        if len(extra) and names:
            cause = f"it has no variable '{names[0]}', unlike {lacks.whole.file}, so there is a gap: "
            cause += f"no file has {names[0]} at {dim} {describe_value(values[extra[0]], axis.attrs)}"
            raise InputError(cause, _REMEDY, has.file_at(dim, int(extra[0])))
    raise InputError(f"its {dim} differs from that of {one.whole.file}", _REMEDY, other.whole.file)


def _check_same(name: str, one: Family, other: Family) -> None:
    wholes = (one.whole, other.whole)
    pair = [whole.variables[name] for whole in wholes]
    differs = InputError(f"its {name} differs from that of {one.whole.file}", _APART, other.whole.file)
    if pair[0].shape != pair[1].shape or other_projection(pair[0].attrs, pair[1].attrs):
        raise differs
    pair = harmonise(pair, [unit_attributes(w.variables, name) for w in wholes], [whole.file for whole in wholes])
    first, second = (Tile(v, (0,) * len(v.shape), whole.location) for v, whole in zip(pair, wholes, strict=True))
    for piece in pieces_of(first.region, first.variable):
        if not same_values(first.read(piece), second.read(piece)):
            raise differs


def _state_units_of_bounds(families: Sequence[Family], variables: dict[str, Variable]) -> None:
    """Bounds that came from another family than their coordinate must state the units that they had there."""
    for family in families[1:]:
        for name, variable in family.whole.variables.items():
            own = unit_attributes(family.whole.variables, name)
            if variables[name] is variable and own is not variable.attrs:
                stated = {key: own[key] for key in ("units", "calendar") if key in own}
                variables[name] = replace(variable, attrs={**variable.attrs, **stated})
