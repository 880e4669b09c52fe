"""The zarr.json documents of a store, in the dialect that xarray reads."""

from __future__ import annotations

import base64
import json
import math
import struct
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from hpckit.model.errors import InputError
from hpckit.store.hierarchy import Nodes, encode_nodes
from hpckit.store.layout import ArraySpec

BLOSC_LEVEL = 5
_LITTLE = {"name": "bytes", "configuration": {"endian": "little"}}
_CRC = {"name": "crc32c"}


def documents(arrays: Sequence[ArraySpec], groups: Mapping[str, Mapping[str, Any]]) -> dict[str, bytes]:
    """Each node's document by its path in the store."""
    return encode_nodes(nodes_of(arrays, groups))


def nodes_of(arrays: Sequence[ArraySpec], groups: Mapping[str, Mapping[str, Any]]) -> Nodes:
    names = {"", *groups, *(a.name.rsplit("/", depth)[0] for a in arrays for depth in range(1, a.name.count("/") + 1))}
    nodes: Nodes = {
        name: {"zarr_format": 3, "node_type": "group", "attributes": _attributes(groups.get(name, {}))}
        for name in sorted(names)
    }
    for array in arrays:
        if array.name in nodes:
            raise InputError(f"'{array.name}' names two things in the store", "Give each array a name of its own.")
        nodes[array.name] = _array(array)
    return nodes


def read_spec(name: str, node: Mapping[str, Any]) -> ArraySpec | None:
    """The array that a document describes. None if hpckit would not have laid it out or compressed it so."""
    try:
        shape, dtype = tuple(node["shape"]), _read_data_type(node["data_type"])
        attrs = _read_attributes(dtype, node["attributes"])
        chunks = node["codecs"][0]["configuration"]["chunk_shape"] if shape else ()
        shards = node["chunk_grid"]["configuration"]["chunk_shape"]
        spec = ArraySpec(name, shape, dtype, tuple(node.get("dimension_names") or ()), attrs, chunks, shards)
    except (KeyError, TypeError, InputError):
        return None
    own = json.loads(json.dumps(_array(spec)))
    return spec if all(own[key] == node[key] for key in ("codecs", "chunk_key_encoding", "fill_value")) else None


def fill_value(dtype: np.dtype[Any]) -> Any:
    """What the documents give as an array's fill value."""
    if dtype.kind in "Mm":
        return np.array("NaT", dtype)[()]
    return {"O": "", "S": b"", "f": np.nan, "c": complex(np.nan, np.nan)}.get(dtype.kind, 0)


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
    return {
        "zarr_format": 3,
        "node_type": "array",
        "shape": spec.shape,
        "data_type": data_type,
        "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": spec.shards}},
        "chunk_key_encoding": {"name": "default", "configuration": {"separator": "/"}},
        "fill_value": fill,
        "codecs": codecs,
        "attributes": _array_attributes(spec.dtype, spec.attrs),
        "dimension_names": spec.dims,
    }


def _array_attributes(dtype: np.dtype[Any], attrs: Mapping[str, Any]) -> dict[str, Any]:
    attributes = _attributes({key: value for key, value in attrs.items() if key != "_FillValue"})
    if (marker := _fill_attribute(dtype, plain(attrs.get("_FillValue")))) is not None:
        attributes["_FillValue"] = marker
    return attributes


def stored_attributes(dtype: np.dtype[Any], attrs: Mapping[str, Any]) -> dict[str, Any]:
    """An array's attributes as they would be read back from a store."""
    return _read_attributes(dtype, _array_attributes(dtype, attrs))


def _read_attributes(dtype: np.dtype[Any], attributes: Mapping[str, Any]) -> dict[str, Any]:
    if "_FillValue" not in attributes:
        return dict(attributes)
    return {**attributes, "_FillValue": read_fill_attribute(attributes["_FillValue"], dtype)}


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


def _read_data_type(data_type: Any) -> np.dtype[Any]:
    if isinstance(data_type, str):
        return np.dtype(object if data_type == "string" else data_type)
    name, settings = data_type["name"], data_type["configuration"]
    if name == "null_terminated_bytes":
        return np.dtype(f"S{settings['length_bytes']}")
    return np.dtype(f"{name.removeprefix('numpy.')}[{settings['scale_factor']}{settings['unit']}]")


def _fill_attribute(dtype: np.dtype[Any], value: Any) -> Any:
    """xarray keeps a float's _FillValue as base 64. One that the type cannot hold masks nothing, and is left out."""
    if isinstance(value, str) and dtype.kind == "S":
        return base64.standard_b64encode(value.encode()).decode()
    if not isinstance(value, int | float):
        return None
    if dtype.kind == "f":
        return base64.standard_b64encode(struct.pack("<d", value)).decode()
    return int(value) if dtype.kind in "iu" and math.isfinite(value) and value == int(value) else None


def read_fill_attribute(value: Any, dtype: np.dtype[Any] | None = None) -> Any:
    if isinstance(value, str) and dtype is not None and dtype.kind == "S":
        return base64.standard_b64decode(value)
    if isinstance(value, str) and len(value) == 12 and value.endswith("="):
        return struct.unpack("<d", base64.standard_b64decode(value))[0]
    return value


def _attributes(attrs: Mapping[str, Any]) -> dict[str, Any]:
    values = plain(attrs)
    # NaN is missing in any case, and as text it would confuse a reader.
    if isinstance(missing := values.get("missing_value"), float) and math.isnan(missing):
        del values["missing_value"]
    return {key: _finite(value) for key, value in values.items()}


def plain(value: Any) -> Any:
    """An attribute in JSON's types. What has none, such as a date or a reference, becomes text."""
    if isinstance(value, np.ndarray | np.generic):
        if value.dtype.kind in "Mm" or value.dtype == np.longdouble:
            value = value.astype(float if value.dtype.kind == "f" else str)
        value = value.item() if value.size == 1 else value.tolist()
    if isinstance(value, Mapping):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, str):  # h5netcdf takes netCDF's text for ASCII, and escapes the bytes of any other letter
        value = value.encode(errors="surrogateescape")
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    return value if isinstance(value, int | float | None) else str(value)


def _finite(value: Any) -> Any:
    """Strict JSON has no NaN and no infinity, so they take Zarr's own spelling."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_finite(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return "NaN" if math.isnan(value) else "Infinity" if value > 0 else "-Infinity"
    return value
