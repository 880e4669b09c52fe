"""One file of a pattern: its variables, dimensions and coordinates."""

from __future__ import annotations

import difflib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from hpckit.model.errors import InputError
from hpckit.model.secrets import redact
from hpckit.store.cf import PACKING
from hpckit.store.layout import ArraySpec
from hpckit.store.metadata import plain
from hpckit.store.shapes import Outline
from hpckit.store.sources.base import Dataset, Variable
from hpckit.store.sources.mosaic import dims_of, repeated

#: A variable with one of these attributes describes a map's projection.
_PROJECTION_KEYS = ("grid_mapping_name", "crs_wkt", "spatial_ref")
#: These place a grid. One that is turned has no coordinates, and nothing else says where it lies.
_TRANSFORM_KEYS = ("GeoTransform", "affine", "wcs")
_FLAG_KEYS = ("flag_values", "flag_masks", "flag_meanings")


@dataclass(frozen=True, eq=False)
class Part:
    location: str
    dataset: Dataset
    #: A first axis that the file itself lacks.
    stacked_along: str = ""

    @property
    def file(self) -> str:
        return redact(self.location)

    @cached_property
    def variables(self) -> Mapping[str, Variable]:
        return {variable.name: variable for variable in self.dataset.variables}

    @cached_property
    def lengths(self) -> Mapping[str, int]:
        """Of each dimension. Where groups disagree, the first counts."""
        lengths: dict[str, int] = {}
        for variable in self.dataset.variables:
            for dim, length in zip(dims_of(variable), variable.shape, strict=True):
                lengths.setdefault(dim, length)
        return lengths

    @cached_property
    def coordinates(self) -> Mapping[str, str]:
        return coordinate_names(self.variables)

    def has_scalar(self, name: str) -> bool:
        return any(base_name(variable.name) == name and not variable.shape for variable in self.dataset.variables)

    @cached_property
    def grid(self) -> frozenset[str]:
        """The variables that say where its values lie: coordinates of one axis or more, their bounds, a projection."""
        variables = self.dataset.variables
        coordinates = [v for v in variables if is_coordinate(v)]
        coordinates += [v for v in self._named_by(variables, "coordinates") if v.shape]
        projections = [v for v in variables if v.attrs.keys() & _PROJECTION_KEYS]
        projections += self._named_by(variables, "grid_mapping")
        found = (*coordinates, *self._named_by(coordinates, "bounds"), *(v for v in projections if not v.shape))
        return frozenset(variable.name for variable in found)

    def _named_by(self, owners: Sequence[Variable], key: str) -> list[Variable]:
        words = {word.rstrip(":") for owner in owners for word in str(plain(owner.attrs.get(key, ""))).split()}
        return [variable for variable in self.dataset.variables if base_name(variable.name) in words]

    def stacked(self, dim: str, with_grid: bool = False) -> Part:
        """With a new first axis of length 1 on all but its grid. `with_grid` spares only the axes' coordinates."""
        variables = []
        for variable in self.dataset.variables:
            stays = is_coordinate(variable) or (variable.name in self.grid and not with_grid)
            variables.append(variable if stays else repeated(variable, {dim: 1}))
        return Part(self.location, replace(self.dataset, variables=variables), dim)


def base_name(name: str) -> str:
    return name.rpartition("/")[2]


def is_coordinate(array: Outline | ArraySpec) -> bool:
    return array.dims == (base_name(array.name),)


def coordinate_names(arrays: Mapping[str, Outline | ArraySpec]) -> dict[str, str]:
    """By dimension, the array that labels it. Of several, that is the one nearest to the root."""
    names: dict[str, str] = {}
    for name in sorted(arrays, key=lambda name: name.count("/")):
        if is_coordinate(arrays[name]):
            names.setdefault(base_name(name), name)
    return names


def unit_attributes(arrays: Mapping[str, Outline | ArraySpec], name: str) -> Mapping[str, Any]:
    """The attributes that give an array's units: its own, or, for bounds that have none, its coordinate's."""
    if "units" not in arrays[name].attrs:
        folder, _, own = name.rpartition("/")
        for other in arrays.values():
            bounds = [plain(other.attrs.get(key)) for key in ("bounds", "climatology")]
            if own in bounds and other.name.rpartition("/")[0] == folder:
                return other.attrs
    return arrays[name].attrs


def other_projection(one: Mapping[str, Any], other: Mapping[str, Any]) -> str | None:
    """The attribute in which two descriptions of a projection differ. Tiles of one map differ in their transform."""
    if not any(key in one for key in _PROJECTION_KEYS):
        return None
    shared = sorted(one.keys() & other.keys() - {"GeoTransform", "_FillValue", "history", "comment"})
    return next((key for key in shared if plain(one[key]) != plain(other[key])), None)


def other_transform(part: Part, name: str, other: Mapping[str, Any]) -> str | None:
    """The attribute by which a file's variable lies elsewhere than one with the attributes `other`."""
    own = part.variables[name].attrs
    if any(dim in part.coordinates for dim in ("x", "y")):
        return None
    return next(
        (key for key in _TRANSFORM_KEYS if key in own and key in other and plain(own[key]) != plain(other[key])), None
    )


def other_flags(one: Mapping[str, Any], other: Mapping[str, Any]) -> str | None:
    """The attribute by which the same number stands for something else in the two."""
    return next((key for key in _FLAG_KEYS if plain(one.get(key)) != plain(other.get(key))), None)


def lost_attributes(own: Mapping[str, Any], kept: Mapping[str, Any]) -> list[str]:
    """Those of a file's variable that the store does not have so, but for those which are converted or compared."""
    keys = own.keys() - {*PACKING, "units", "calendar", "actual_range", *_TRANSFORM_KEYS}
    return sorted(key for key in keys if _as_text(own[key]) != _as_text(kept.get(key)))


def _as_text(attribute: Any) -> str:
    """NaN is then equal to itself, also as a store spells it."""
    return json.dumps(plain(attribute)).replace('"', "")


def check_spelling(dim: str, part: Part) -> None:
    """A name that is nearly one of the file's dimensions is a slip, and not meant for a new axis."""
    if dim in part.lengths or part.has_scalar(dim):
        return
    for own in (own for variable in part.dataset.variables for own in variable.dims):
        if difflib.get_close_matches(dim.lower(), [own.lower()], cutoff=0.7):
            raise InputError(f"it has no dimension '{dim}'", f"Did you mean '{own}'?")
