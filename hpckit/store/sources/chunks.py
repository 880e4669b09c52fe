"""Reads a local Zarr array with the usual codecs straight from its files, several times faster than `zarr` does."""

from __future__ import annotations

import math
import os
import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numcodecs
import numpy as np
from numpy.typing import NDArray

from hpckit.store.codec import ABSENT, unchecked
from hpckit.store.layout import ArraySpec, Index, Region, Shape, grid_of
from hpckit.store.sources.base import gather

_COMPRESSORS = {"blosc": numcodecs.Blosc, "zstd": numcodecs.Zstd, "gzip": numcodecs.GZip, "zlib": numcodecs.Zlib}
_ENTRY = 16


@dataclass(frozen=True)
class Chunks:
    #: A file's path is this, and then its indices with the separator between them.
    prefix: str
    separator: str
    dtype: np.dtype[Any]
    chunks: Shape
    #: None where each chunk is a file.
    shards: Shape | None
    codecs: tuple[str, ...]
    #: What an absent chunk holds. None where none may be absent.
    fill: Any = None
    #: Whether `prefix` is the whole path of the one shard that is read.
    single: bool = False

    def __call__(self, region: Region) -> NDArray[Any]:
        # The pieces between two passes give one chunk for each visit, and their index may be larger than that.
        tables: dict[str, bytes] | None = None if self.fill is None and not self.single else {}
        return gather(region, self.chunks, self.dtype, lambda index: self._chunk(index, tables))

    def _chunk(self, index: Index, tables: dict[str, bytes] | None) -> Any:
        counts = grid_of(self.shards or self.chunks, self.chunks)
        numbers = () if self.single else (str(i // n) for i, n in zip(index, counts, strict=True))
        path = self.prefix + self.separator.join(numbers)
        try:
            data = self._stored(path, index, counts, tables)
            if data is None and self.fill is None:
                raise ValueError("it is missing")
            return self.fill if data is None else self.decode(data)
        except (ValueError, RuntimeError, EOFError) as error:
            raise ValueError(f"{path} is damaged: {error}") from None

    def _stored(self, path: str, index: Index, counts: Shape, tables: dict[str, bytes] | None) -> bytes | None:
        try:
            with open(path, "rb", buffering=0) as file:
                return (
                    file.readall() if self.shards is None else _from_shard(file.fileno(), index, counts, tables, path)
                )
        except FileNotFoundError:
            return None

    def decode(self, data: Any) -> NDArray[Any]:
        for codec in reversed(self.codecs):
            if not len(data):
                raise ValueError("it is empty")
            if codec == "blosc" and int.from_bytes(data[12:16], "little") != len(data):
                raise ValueError("it is cut short")  # Blosc would believe its header, and read past the end
            data = unchecked(bytes(data)) if codec == "crc32c" else _COMPRESSORS[codec]().decode(data)
        flat = numcodecs.VLenUTF8().decode(data) if self.dtype.kind == "O" else np.frombuffer(data, self.dtype)
        return np.asarray(flat).reshape(self.chunks)


def _from_shard(
    descriptor: int, index: Index, counts: Shape, tables: dict[str, bytes] | None, path: str
) -> bytes | None:
    """`tables` keeps the last few shards' indices. Without it only the chunk's own entry is read, and not checked."""
    position = 0
    for i, count in zip(index, counts, strict=True):
        position = position * count + i % count
    if tables is None or path not in tables:
        length = math.prod(counts) * _ENTRY + 4
        if (start := os.fstat(descriptor).st_size - length) < 0:
            raise ValueError("it is cut short")
        if tables is None:
            tables, position = {path: os.pread(descriptor, _ENTRY, start + position * _ENTRY)}, 0
        else:
            if len(tables) >= 16:
                tables.clear()
            tables[path] = unchecked(os.pread(descriptor, length, start))
    offset, size = struct.unpack_from("<QQ", tables[path], position * _ENTRY)
    return None if offset == ABSENT else os.pread(descriptor, size, offset)


def written_by_us(spec: ArraySpec, prefix: str) -> Chunks:
    return Chunks(prefix, "/", spec.dtype, spec.chunks, spec.shards or None, ("blosc", "crc32c"))


def read_shard_file(spec: ArraySpec, file: os.PathLike[str], region: Region) -> NDArray[Any]:
    return replace(written_by_us(spec, os.fspath(file)), single=True)(region)


def direct_reader(folder: str, array: Any) -> Chunks | None:
    """For an open `zarr` array whose files are in `folder`. None if it uses anything that is not read here."""
    document = array.metadata.to_dict()
    if array.dtype.kind not in "biufcMm" or not array.shape:
        return None
    fill = array.dtype.type(0) if array.fill_value is None else array.fill_value
    reader = Chunks(f"{folder}/", ".", array.dtype, array.chunks, array.shards, (), fill)
    if document["zarr_format"] == 2:
        codecs = tuple(codec.codec_id for codec in array.compressors)
        plain = not array.filters and document["order"] == "C" and {*codecs} <= _COMPRESSORS.keys()
        return replace(reader, separator=document["dimension_separator"], codecs=codecs) if plain else None
    chain, keys = document["codecs"], document["chunk_key_encoding"]
    if array.shards:
        sharding = chain[0]["configuration"]
        usual = (
            _names(sharding["index_codecs"]) == ("bytes", "crc32c") and _endian(sharding["index_codecs"]) == "little"
        )
        if len(chain) > 1 or not usual or sharding["index_location"] != "end":
            return None
        chain = sharding["codecs"]
    first, *rest = _names(chain)
    if first != "bytes" or not {*rest} <= {*_COMPRESSORS, "crc32c"} or keys["name"] not in ("default", "v2"):
        return None
    separator = keys["configuration"]["separator"]
    prefix = f"{folder}/c{separator}" if keys["name"] == "default" else f"{folder}/"
    dtype = array.dtype.newbyteorder(">" if _endian(chain) == "big" else "<")
    return replace(reader, prefix=prefix, separator=separator, dtype=dtype, codecs=tuple(rest))


def _names(codecs: Sequence[Mapping[str, Any]]) -> tuple[str, ...]:
    return tuple(codec["name"] for codec in codecs)


def _endian(codecs: Sequence[Mapping[str, Any]]) -> str:
    return str(codecs[0].get("configuration", {}).get("endian", "little"))
