"""Writes a store in whole shards, each with one writer, and publishes it only when it is complete."""

from __future__ import annotations

import itertools
import json
import os
import shutil
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import google_crc32c
import numpy as np
import xxhash
from numcodecs import VLenUTF8, blosc
from numpy.typing import NDArray

from hpckit.model.errors import InputError, StoreError
from hpckit.store.layout import ArraySpec, Index, region_of
from hpckit.store.manifest import MANIFEST, FileRecord, Manifest
from hpckit.store.metadata import BLOSC_LEVEL, documents, type_size

#: The index entry of a chunk that lies beyond the array's edge.
_ABSENT = 2**64 - 1

blosc.use_threads = False  # its own pool is one for the process, and would serialise the writers' threads


@dataclass(frozen=True)
class StoreWriter:
    """A store in the making. It holds no open file, so it can be sent to other processes and nodes.

    One process calls `begin`; any call `write_shard`, each for shards of its own; one passes all their records to
    `publish`. Until then nothing exists at `path`.
    """

    path: Path
    arrays: Sequence[ArraySpec]
    #: The attributes of each group; the root is "".
    groups: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    source: str | None = None
    overwrite: bool = False

    @property
    def draft(self) -> Path:
        return self.path.with_name(f"{self.path.name}.partial")

    def array(self, name: str) -> ArraySpec:
        return next(spec for spec in self.arrays if spec.name == name)

    def begin(self) -> None:
        self._check_destination()
        shutil.rmtree(self.draft, ignore_errors=True)
        self.draft.mkdir(parents=True)

    def write_shard(self, name: str, index: Index, data: NDArray[Any]) -> FileRecord:
        """`data` must be the whole shard, since two writers of one shard would lose data."""
        spec = self.array(name)
        inside = len(index) == len(spec.grid) and all(0 <= i < n for i, n in zip(index, spec.grid, strict=True))
        if not inside or data.shape != tuple(part.stop - part.start for part in spec.region(index)):
            cause = f"data of shape {data.shape} is not the whole of shard {index} of {name}"
            raise InputError(cause, f"Its shards are {spec.shards}, cut off at the array's shape {spec.shape}.")
        return self._write(spec.key(index), _encode_shard(spec, data))

    def write_array(self, name: str, data: NDArray[Any]) -> list[FileRecord]:
        spec = self.array(name)
        return [self.write_shard(name, index, np.asarray(data[spec.region(index)])) for index in spec.shard_indices()]

    def publish(self, records: Iterable[FileRecord]) -> Path:
        files: dict[str, FileRecord] = {}
        for record in records:
            if files.setdefault(record.key, record) != record:
                raise StoreError(f"{record.key} had two writers", "Give each shard to one.", str(self.path))
        for spec in self.arrays:
            for key in map(spec.key, spec.shard_indices()):
                if key not in files:
                    raise StoreError(f"{key} was never written", "Write every shard before publishing.", str(self.path))
        for name, document in documents(self.arrays, self.groups).items():
            key = f"{name}/zarr.json".lstrip("/")
            files[key] = self._write(key, [json.dumps(document, indent=1, allow_nan=False).encode()])
        self._write(MANIFEST, [Manifest(files, self.source).dumps()])
        for folder in {(self.draft / key).parents[up] for key in files for up in range(key.count("/") + 1)}:
            _sync_folder(folder)
        self._check_destination()
        old = self.path.with_name(f"{self.path.name}.replaced-{os.urandom(4).hex()}")
        if os.path.lexists(self.path):
            self.path.rename(old)
        self.draft.rename(self.path)
        _sync_folder(self.path.parent)
        if old.is_symlink():
            old.unlink()
        shutil.rmtree(old, ignore_errors=True)
        return self.path

    def _check_destination(self) -> None:
        if not os.path.lexists(self.path) or (self.path.is_dir() and not any(self.path.iterdir())):
            return
        if not any((self.path / name).exists() for name in ("zarr.json", ".zgroup", ".zarray")):
            raise InputError("this exists, and is not a Zarr store", "Choose another destination.", str(self.path))
        if not self.overwrite:
            raise InputError("this store exists", "Choose another destination, or use --overwrite.", str(self.path))

    def _write(self, key: str, pieces: Iterable[bytes]) -> FileRecord:
        target = self.draft / key
        target.parent.mkdir(parents=True, exist_ok=True)
        temporary = target.with_name(f".{target.name}.{os.urandom(4).hex()}.tmp")
        checksum, size = xxhash.xxh3_128(), 0
        try:
            with temporary.open("wb") as file:
                for piece in pieces:
                    checksum.update(piece)
                    size += file.write(piece)
                file.flush()
                os.fsync(file.fileno())
            temporary.replace(target)
        finally:
            temporary.unlink(missing_ok=True)
        return FileRecord(key, size, checksum.hexdigest())


def _encode_shard(spec: ArraySpec, data: NDArray[Any]) -> Iterator[bytes]:
    """The chunks, then their index. A chunk of fill values is written too, so that absence always means damage."""
    if not spec.shape:
        yield from _checked(_encode_chunk(spec, data))
        return
    entries: list[tuple[int, int]] = []
    offset = 0
    for index in itertools.product(
        *(range(shard // chunk) for shard, chunk in zip(spec.shards, spec.chunks, strict=True))
    ):
        part = data[region_of(index, spec.chunks, spec.shards)]
        if not part.size:
            entries.append((_ABSENT, _ABSENT))
            continue
        encoded = _encode_chunk(spec, part)
        yield from _checked(encoded)
        entries.append((offset, len(encoded) + 4))
        offset += len(encoded) + 4
    yield from _checked(np.array(entries, "<u8").tobytes())


def _encode_chunk(spec: ArraySpec, part: NDArray[Any]) -> bytes:
    if part.shape != spec.chunks:
        whole = np.full(spec.chunks, "", object) if spec.dtype.kind == "O" else np.zeros(spec.chunks, spec.dtype)
        whole[tuple(map(slice, part.shape))] = part
        part = whole
    flat = np.ascontiguousarray(part, spec.dtype).reshape(-1)
    raw = VLenUTF8().encode(flat) if spec.dtype.kind == "O" else flat.view(np.uint8)
    return bytes(blosc.compress(raw, b"lz4", BLOSC_LEVEL, blosc.SHUFFLE, 0, type_size(spec)))


def _checked(data: bytes) -> tuple[bytes, bytes]:
    return data, google_crc32c.value(data).to_bytes(4, "little")


def _sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
