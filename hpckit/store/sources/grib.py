"""GRIB 1 and 2, through cfgrib and ecCodes.

cfgrib makes an array of messages that differ only in time, level and member. A file's other messages are sorted here,
since it would skip those that do not fit.
"""

from __future__ import annotations

import copy
import itertools
import math
import re
import threading
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hpckit.model.errors import InputError, require
from hpckit.model.units import plural
from hpckit.store.layout import Index, Region, Shape
from hpckit.store.sources.base import Dataset, Variable, gather, held_variable
from hpckit.store.sources.files import File

#: They tell apart the parameters that ecCodes' tables lack, which all have the paramId 0.
_PARAMETER_KEYS = ("discipline", "parameterCategory", "parameterNumber", "table2Version", "indicatorOfParameter")
#: ecCodes has one switch for the whole process, which cfgrib turns while it reads.
_LIBRARY = threading.RLock()


@dataclass(frozen=True)
class _Cube:
    """One parameter, with its coordinates."""

    values: Variable
    coordinates: Mapping[str, Any]
    attrs: Mapping[str, Any]


def is_grib(_: File, head: bytes) -> bool:
    """A bulletin's heading may come first. The eighth byte of a message is its edition."""
    return re.search(rb"GRIB...[\x01\x02]", head[:256], re.DOTALL) is not None


def read_grib(file: File, /, **keys: Any) -> Dataset:
    """Only the messages whose `keys` have the given values, as with cfgrib's `filter_by_keys`."""
    require("cfgrib", "grib")
    # ecCodes notices a message that is cut short only once it has that message's length.
    _, end, rest = file.read(max(file.size - 32, 0), min(file.size, 32)).rpartition(b"7777")
    if end and rest.lstrip(b"\0").startswith(b"G"):
        raise InputError("the file is cut short in its last message", "Copy or download it again.")
    notes: list[str] = []
    with _LIBRARY:
        index = _index(file, keys)
        cubes = [_cube(part, notes) for part in _split(index, notes)]
    groups = _grouped(cubes)
    if len(groups) > 1:
        notes.append(f"its messages do not share their coordinates, and form the groups {', '.join(groups)}")
    notes.append(
        "of each parameter's GRIB keys, those that cfgrib gives are kept as attributes; the others are dropped"
    )
    variables = []
    for group, members in groups.items():
        prefix = f"{group}/".lstrip("/")
        coordinates = {name: one for cube in members for name, one in cube.coordinates.items()}
        for name, one in coordinates.items():
            variables.append(held_variable(prefix + name, one.data, one.dimensions, one.attributes))
        variables += [replace(cube.values, name=prefix + cube.values.name) for cube in members]
    attributes = {group: members[0].attrs for group, members in groups.items()}
    return Dataset(variables, attributes, notes=tuple(dict.fromkeys(notes)))


def _index(file: File, keys: Mapping[str, Any]) -> Any:
    """It is kept in memory: cfgrib would write it beside the source."""
    from cfgrib import cfmessage, dataset, messages

    names = sorted({*dataset.compute_index_keys(filter_by_keys=keys), *_PARAMETER_KEYS, "md5GridSection"})
    stream = messages.FileStream(file.path, errors="raise")
    index = messages.FileIndex.from_fieldset(stream, names, cfmessage.COMPUTED_KEYS)
    chosen = index.subindex(keys)
    if not chosen.field_ids_index:
        found = "; ".join(f"{key} is {', '.join(map(str, index[key][:12]))}" for key in keys)
        raise InputError("no message has the keys that were asked for", f"In this file {found}.")
    return chosen


def _split(index: Any, notes: list[str]) -> Iterator[Any]:
    """An index for each array. A message that has the same keys as an earlier one goes into a further array."""
    from cfgrib import dataset

    distinctive = {*dataset.GLOBAL_ATTRIBUTES_KEYS, *dataset.DATA_ATTRIBUTES_KEYS, *_PARAMETER_KEYS, "md5GridSection"}
    columns = [number for number, key in enumerate(index.index_keys) if key in distinctive]
    parts = defaultdict(list)
    for header, places in index.field_ids_index:
        for repeat, place in enumerate(places):
            parts[repeat, *(header[column] for column in columns)].append((header, [place]))
    for (repeat, *_), entries in sorted(parts.items(), key=lambda part: part[0][0]):
        if repeat:
            notes.append("some messages have the same parameter, time and level as others, and are kept apart")
        yield type(index)(index.fieldset, index.index_keys, field_ids_index=entries)


def _cube(index: Any, notes: list[str]) -> _Cube:
    from cfgrib import dataset

    unknown = not index.getone("paramId")
    opened = dataset.open_from_index(index, read_keys=_PARAMETER_KEYS if unknown else (), errors="raise")
    ((name, variable),) = (item for item in opened.variables.items() if isinstance(item[1].data, dataset.OnDiskArray))
    stored = variable.data
    lead = len(stored.shape) - stored.geo_ndim
    if absent := math.prod(stored.shape[:lead]) - len(stored.field_id_index):
        notes.append(f"{name} has no message for {plural(absent, 'field')} of its array, which are NaN")
    if unknown:
        notes.append(f"ecCodes has no name or unit for the parameter `{name}`; its numbers are among its attributes")
    grain = (1,) * lead + stored.shape[lead:]
    values = Variable(
        name, stored.shape, stored.dtype, variable.dimensions, variable.attributes, grain,
        read=_Messages(stored, grain, lead), copies=2,
    )  # fmt: skip
    coordinates = {key: one for key, one in opened.variables.items() if key != name}
    # The history holds the present time, and would make every attempt another store.
    return _Cube(values, coordinates, {key: value for key, value in opened.attributes.items() if key != "history"})


def _grouped(cubes: Sequence[_Cube]) -> dict[str, list[_Cube]]:
    """The root alone if all fit together. Otherwise a group for each kind of level, and more where they clash."""
    if all(_fit(one, other) for one, other in itertools.combinations(cubes, 2)):
        return {"": list(cubes)}
    groups: dict[str, list[_Cube]] = defaultdict(list)
    for cube in cubes:
        level = cube.values.attrs.get("GRIB_typeOfLevel", "unknown")
        names = itertools.chain([level], (f"{level}_{number}" for number in itertools.count(2)))
        groups[next(name for name in names if all(_fit(cube, other) for other in groups[name]))].append(cube)
    return dict(groups)


def _fit(one: _Cube, other: _Cube) -> bool:
    if one.values.name == other.values.name:
        return False
    lengths = dict(zip(one.values.dims, one.values.shape, strict=True))
    if any(lengths.get(dim, n) != n for dim, n in zip(other.values.dims, other.values.shape, strict=True)):
        return False
    shared = ((one.coordinates[name], other.coordinates[name]) for name in one.coordinates.keys() & other.coordinates)
    return all(first is second or first == second for first, second in shared)


@dataclass(frozen=True)
class _Messages:
    #: cfgrib's array, which holds the file's path and each message's offset.
    stored: Any
    grain: Shape
    #: The number of axes before those of a message.
    lead: int

    def __call__(self, region: Region) -> NDArray[Any]:
        return gather(region, self.grain, self.stored.dtype, self._message)

    def _message(self, index: Index) -> Any:
        place = index[: self.lead]
        if place not in self.stored.field_id_index:
            return np.nan
        single = copy.copy(self.stored)  # cfgrib would look through all the messages for each
        single.field_id_index = {place: self.stored.field_id_index[place]}
        with _LIBRARY:
            return single[(*place, *[slice(None)] * self.stored.geo_ndim)].reshape(self.grain)
