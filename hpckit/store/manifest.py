"""The manifest, which says that a store is complete and what each of its files must be.

Zarr reads a missing shard as fill values, so a store alone cannot tell whether it is whole.
"""

from __future__ import annotations

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from hpckit.model.errors import StoreError

MANIFEST = "hpckit-manifest.json"
#: The folder of a store that holds its writers' own records.
WORK = ".hpckit"
#: While a store is being copied to a URL, it holds a file of this name.
UNFINISHED = "hpckit-incomplete.json"
#: A folder with one of these is a store, of format 3 or 2.
ROOT_DOCUMENTS = ("zarr.json", ".zgroup", ".zarray")
FORMAT = 1


@dataclass(frozen=True)
class FileRecord:
    """One file of a store, as its manifest lists it.

    Args:
        key: the file's path in the store.
        size: its bytes.
        checksum: its XXH3-128.

    Example:
        record = writer.write_shard("pressure", (0, 0, 0), data)
        print(record.key, record.size)
    """

    key: str
    size: int
    checksum: str


@dataclass(frozen=True)
class SourceFile:
    """A file that a growing store has taken."""

    #: With no credentials.
    location: str
    stamp: str
    #: Where it begins in the store, along each dimension on which that is not 0.
    corner: Mapping[str, int]
    #: Its length along the dimension of growth.
    steps: int


@dataclass(frozen=True)
class FirstPart:
    """What a store held before its first append, where the files that it came from are not known one by one."""

    steps: int
    #: When its manifest was written.
    time: float
    source: str | None
    recipe: Mapping[str, Any] | None


@dataclass(frozen=True)
class Growth:
    """What a store keeps of its appends."""

    dim: str
    #: The options that say what its sources hold.
    options: Mapping[str, Any]
    #: The root's document, from which a repair writes any document again.
    root: str
    files: Sequence[SourceFile] = ()
    first: FirstPart | None = None
    #: The arrays that are stored unpacked, because their files pack them in different ways.
    unpacked: Sequence[str] = ()
    #: The shards that hold replaced chunks, which later appends take out.
    wasteful: Sequence[str] = ()
    #: Whether another program has written to the store, so that its files may no longer give its values.
    is_edited: bool = False


@dataclass(frozen=True)
class Manifest:
    files: Mapping[str, FileRecord]
    #: Where the data came from, with no credentials.
    source: str | None = None
    #: How it was staged, for a repair. A store that grows has none, so that hpckit 0.1.0 does not cut it back.
    recipe: Mapping[str, Any] | None = None
    growth: Growth | None = None
    #: Names the change that gave this manifest, if it is not the store's first.
    revision: str | None = None

    @property
    def is_repairable(self) -> bool:
        return bool(self.growth or (self.recipe and self.source))

    def dumps(self) -> bytes:
        files = {key: [self.files[key].size, self.files[key].checksum] for key in sorted(self.files)}
        head = {"format": FORMAT, "checksum": "xxh3-128", "source": self.source, "recipe": self.recipe}
        later = {key: value for key, value in (("growth", self.growth), ("revision", self.revision)) if value}
        return json.dumps(head | later | {"files": files}, default=vars).encode()


def parse_manifest(text: bytes, place: str) -> Manifest:
    try:
        data = json.loads(text)
        if data["format"] > FORMAT:
            raise StoreError("a newer hpckit wrote this store", "Upgrade hpckit to check it.", place)
        files = {key: FileRecord(key, int(size), checksum) for key, (size, checksum) in data["files"].items()}
        growth = _parse_growth(data["growth"]) if "growth" in data else None
        return Manifest(files, data["source"], data.get("recipe"), growth, data.get("revision"))
    except (ValueError, KeyError, TypeError, AttributeError):
        raise StoreError("the manifest is damaged", "Write the store again.", place) from None


def _parse_growth(data: Mapping[str, Any]) -> Growth:
    files = [SourceFile(file["location"], file["stamp"], file["corner"], file["steps"]) for file in data["files"]]
    first = data["first"] and FirstPart(*(data["first"][key] for key in ("steps", "time", "source", "recipe")))
    rest = (data[key] for key in ("unpacked", "wasteful", "is_edited"))
    return Growth(data["dim"], data["options"], data["root"], files, first, *rest)


def digest(value: object) -> str:
    """Names what a draft or a source holds."""
    return hashlib.sha256(json.dumps(value, default=repr).encode()).hexdigest()[:32]
