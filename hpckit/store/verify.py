"""Checks a store against its manifest."""

from __future__ import annotations

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hpckit.model.errors import StoreError
from hpckit.model.textfile import missing_file
from hpckit.store.manifest import FileRecord, read_manifest


@dataclass(frozen=True)
class Damage:
    """`problem` is missing, short or altered. `region` is the part of the array that the file holds."""

    file: str
    problem: str
    region: str = ""

    def __str__(self) -> str:
        return f"{self.file} is {self.problem}{f' ({self.region})' if self.region else ''}"


def verify(store: str | os.PathLike[str], *, checksums: bool = True) -> list[Damage]:
    """Everything that is wrong with a store. Without `checksums`, only each file's presence and size are checked."""
    path = _existing(store)
    if (manifest := read_manifest(path)) is None:
        cause = "it has no manifest, so hpckit did not write it or did not finish"
        raise StoreError(cause, "Copy it with `hpckit stage` to get a store that can be checked.", str(path))
    problems = ((record.key, _problem(path / record.key, record, checksums)) for record in manifest.files.values())
    return [Damage(key, problem, _region(path, key)) for key, problem in problems if problem]


def open_store(store: str | os.PathLike[str], *, check: bool = True) -> Any:
    """A store as a read-only `zarr` group. One that lacks a shard of its manifest is refused."""
    import zarr

    path = _existing(store)
    if check and read_manifest(path) and (damage := verify(path, checksums=False)):
        more = f", and {len(damage) - 1} more" if len(damage) > 1 else ""
        raise StoreError(f"the store is damaged: {damage[0]}{more}", "Write it again.", str(path))
    return zarr.open(path, mode="r")


def _existing(store: str | os.PathLike[str]) -> Path:
    path = Path(os.path.abspath(store))
    if path.suffix == ".partial" or (not path.exists() and path.with_name(f"{path.name}.partial").exists()):
        raise StoreError("the store is incomplete: its writer has not finished", "Write it again.", str(path))
    if not path.exists():
        raise missing_file(path)
    return path


def _problem(file: Path, record: FileRecord, checksums: bool) -> str | None:
    import xxhash

    try:
        size = file.stat().st_size
    except (FileNotFoundError, NotADirectoryError):
        return "missing"
    if size != record.size:
        return "short" if size < record.size else "altered"
    if checksums:
        digest = xxhash.xxh3_128()
        with file.open("rb") as stream:
            while block := stream.read(1 << 22):
                digest.update(block)
        if digest.hexdigest() != record.checksum:
            return "altered"
    return None


def _region(store: Path, key: str) -> str:
    name, found, index = key.rpartition("/c/")
    try:
        document = json.loads((store / name / "zarr.json").read_bytes())
        shards = document["chunk_grid"]["configuration"]["chunk_shape"]
        axes = zip(map(int, index.split("/")), shards, document["shape"], strict=True)
        return f"{name}[{', '.join(f'{i * n}:{min((i + 1) * n, length)}' for i, n, length in axes)}]" if found else ""
    except (OSError, ValueError, KeyError):
        return ""  # not a shard, or its array's own document is damaged too
