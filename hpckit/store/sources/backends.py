"""Any format that one of xarray's back ends opens."""

from __future__ import annotations

import json
import threading
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from importlib.util import find_spec
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hpckit.model.errors import InputError, require, suggest
from hpckit.model.units import MIB, human_size
from hpckit.store.layout import Region
from hpckit.store.sources.base import Dataset, Variable, held_variable
from hpckit.store.sources.files import File

_DECODERS = {"mask_and_scale", "decode_times", "decode_timedelta", "concat_characters"}
#: Not every back end can serve two threads.
_LIBRARY = threading.RLock()


def engine_for(file: File) -> str | None:
    """The installed back end that claims the file. Most go by its name."""
    if find_spec("xarray") is None:
        return None
    for engine, backend in require("xarray", "xarray").backends.list_engines().items():
        # xarray's own back ends claim by name the formats that have been ruled out by content.
        if type(backend).__module__.startswith("xarray.") or engine in ("rasterio", "cfgrib"):
            continue
        if backend.guess_can_open(file.path if file.filesystem is None else file.name):
            return str(engine)
    return None


def read_with_xarray(engine: str | None, file: File, /, **options: Any) -> Dataset:
    """`options` are the back end's own. Values stay encoded, where it allows that."""
    xarray = require("xarray", "xarray")
    known = xarray.backends.list_engines()
    if engine and engine not in known:
        remedy = f"Install the package that provides it. {suggest(engine, known)}"
        raise InputError(f"xarray has no back end '{engine}'", remedy)
    opening = _Opening(file, engine, json.dumps(options, sort_keys=True))
    variables, groups, notes = [], {}, []
    with _LIBRARY:
        for path, dataset in _open(opening).items():
            group = path.strip("/")
            members, groups[group] = xarray.conventions.encode_dataset_coordinates(dataset)
            for name, member in members.items():
                variables.append(_variable(f"{group}/{name}".lstrip("/"), member, _Part(opening, path, name)))
                if member._in_memory and member.nbytes > 64 * MIB:
                    notes.append(f"{name} cannot be streamed: this back end loads all {human_size(member.nbytes)}")
    return Dataset(variables, groups, notes=tuple(notes))


def _variable(name: str, member: Any, part: _Part) -> Variable:
    dims = tuple(map(str, member.dims))
    if member.dtype.kind in "MmO":  # times that the back end decoded after all, or text
        encoded = require("xarray", "xarray").conventions.encode_cf_variable(member, name=name)
        return held_variable(name, encoded.values, dims, encoded.attrs)
    attrs = {key: member.encoding[key] for key in ("grid_mapping", "bounds") if key in member.encoding} | member.attrs
    preferred = member.encoding.get("preferred_chunks")
    grain = None
    if preferred:
        grain = tuple(int(np.max(preferred.get(dim, n))) for dim, n in zip(member.dims, member.shape, strict=True))
    return Variable(name, member.shape, member.dtype, dims, attrs, grain, read=part, seek=MIB, copies=3)


@dataclass(frozen=True)
class _Opening:
    file: File
    engine: str | None
    #: As JSON.
    options: str


@lru_cache(8)
def _open(opening: _Opening) -> Mapping[str, Any]:
    """Each group by its path. Opening can take a pass over the file, so a few stay open."""
    xarray = require("xarray", "xarray")
    engine = opening.engine or xarray.backends.plugins.guess_engine(opening.file.path)
    backend = xarray.backends.list_engines()[engine]
    decoders = set(backend.open_dataset_parameters) & _DECODERS
    options = {"engine": engine, "cache": False, **dict.fromkeys(decoders, False), **json.loads(opening.options)}
    if type(backend).open_groups_as_dict is xarray.backends.BackendEntrypoint.open_groups_as_dict:  # it has no groups
        return {"": xarray.open_dataset(opening.file.path, **options)}
    return dict(xarray.open_groups(opening.file.path, **options))


@dataclass(frozen=True)
class _Part:
    opening: _Opening
    group: str
    name: Any

    def __call__(self, region: Region) -> NDArray[Any]:
        with _LIBRARY:
            return np.asarray(_open(self.opening)[self.group].variables[self.name][region].values)
