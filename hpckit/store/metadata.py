"""The zarr.json documents of a store, in the dialect that xarray reads."""

from __future__ import annotations

import base64
import math
import struct
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from hpckit.store.layout import ArraySpec

BLOSC_LEVEL = 5
_LITTLE = {"name": "bytes", "configuration": {"endian": "little"}}
_CRC = {"name": "crc32c"}


def documents(arrays: Sequence[ArraySpec], groups: Mapping[str, Mapping[str, Any]]) -> dict[str, dict[str, Any]]:
    """Each node's document by its path; the root's path is "". The root repeats the others, to save a reader opens."""
    names = {"", *groups, *(a.name.rsplit("/", depth)[0] for a in arrays for depth in range(1, a.name.count("/") + 1))}
    nodes: dict[str, dict[str, Any]] = {
        name: {"zarr_format": 3, "node_type": "group", "attributes": _attributes(groups.get(name, {}))}
        for name in sorted(names)
    }
    nodes |= {array.name: _array(array) for array in arrays}
    members = {name: node for name, node in nodes.items() if name}
    nodes[""]["consolidated_metadata"] = {"kind": "inline", "must_understand": False, "metadata": members}
    return nodes


def _array(spec: ArraySpec) -> dict[str, Any]:
    data_type, fill = _data_type(spec.dtype)
    is_text = spec.dtype.kind == "O"
    blosc = {"cname": "lz4", "clevel": BLOSC_LEVEL, "shuffle": "shuffle", "typesize": type_size(spec), "blocksize": 0}
    codecs = [
        {"name": "vlen-utf8", "configuration": {}} if is_text else _LITTLE,
        {"name": "blosc", "configuration": blosc},
        _CRC,
    ]
    if spec.shape:
        sharding = {
            "chunk_shape": spec.chunks,
            "codecs": codecs,
            "index_codecs": [_LITTLE, _CRC],
            "index_location": "end",
        }
        codecs = [{"name": "sharding_indexed", "configuration": sharding}]
    attributes = _attributes({key: value for key, value in spec.attrs.items() if key != "_FillValue"})
    if (marker := _fill_attribute(spec)) is not None:
        attributes["_FillValue"] = marker
    return {
        "zarr_format": 3,
        "node_type": "array",
        "shape": spec.shape,
        "data_type": data_type,
        "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": spec.shards}},
        "chunk_key_encoding": {"name": "default", "configuration": {"separator": "/"}},
        "fill_value": fill,
        "codecs": codecs,
        "attributes": attributes,
        "dimension_names": spec.dims,
    }


def type_size(spec: ArraySpec) -> int:
    return 1 if spec.dtype.kind in "OS" else spec.dtype.itemsize


def _data_type(dtype: np.dtype[Any]) -> tuple[Any, Any]:
    """The type, and what a missing shard reads as: NaN where the type has it, so that a hole shows."""
    if dtype.kind == "O":
        return "string", ""
    if dtype.kind == "S":
        return {"name": "null_terminated_bytes", "configuration": {"length_bytes": dtype.itemsize}}, ""
    if dtype.kind in "Mm":
        unit, count = np.datetime_data(dtype)
        name = f"numpy.{dtype.name.partition('[')[0]}"
        return {"name": name, "configuration": {"unit": unit, "scale_factor": count}}, -(2**63)
    return dtype.name, {"b": False, "f": "NaN", "c": ["NaN", "NaN"]}.get(dtype.kind, 0)


def _fill_attribute(spec: ArraySpec) -> Any:
    """xarray keeps a float's _FillValue as base 64. One that the type cannot hold masks nothing, and is left out."""
    value = _plain(spec.attrs.get("_FillValue"))
    if not isinstance(value, int | float):
        return None
    if spec.dtype.kind == "f":
        return base64.standard_b64encode(struct.pack("<d", value)).decode()
    return int(value) if spec.dtype.kind in "iu" and math.isfinite(value) and value == int(value) else None


def read_fill_attribute(value: Any) -> Any:
    if isinstance(value, str) and len(value) == 12 and value.endswith("="):
        return struct.unpack("<d", base64.standard_b64decode(value))[0]
    return value


def _attributes(attrs: Mapping[str, Any]) -> dict[str, Any]:
    plain = {key: _plain(value) for key, value in attrs.items()}
    # NaN is missing in any case, and as text it would confuse a reader.
    if isinstance(missing := plain.get("missing_value"), float) and math.isnan(missing):
        del plain["missing_value"]
    return {key: _finite(value) for key, value in plain.items()}


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        value = value.item() if value.size == 1 else value.tolist()
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return value.decode(errors="replace") if isinstance(value, bytes) else value


def _finite(value: Any) -> Any:
    """Strict JSON has no NaN and no infinity, so they take Zarr's own spelling."""
    if isinstance(value, list):
        return [_finite(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return "NaN" if math.isnan(value) else "Infinity" if value > 0 else "-Infinity"
    return value
