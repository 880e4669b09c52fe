"""The manifest, which says that a store is complete and what each of its files must be.

Zarr reads a missing shard as fill values, so a store alone cannot tell whether it is whole.
"""

from __future__ import annotations

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from hpckit.model.errors import StoreError

MANIFEST = "hpckit-manifest.json"
#: The folder of a store in the making that holds its writer's own records.
WORK = ".hpckit"
#: While a store is being copied to a URL, it holds a file of this name.
UNFINISHED = "hpckit-incomplete.json"
#: A folder with one of these is a store, of format 3 or 2.
ROOT_DOCUMENTS = ("zarr.json", ".zgroup", ".zarray")
FORMAT = 1


@dataclass(frozen=True)
class FileRecord:
    """`key` is the file's path in the store, and `checksum` its XXH3-128."""

    key: str
    size: int
    checksum: str


@dataclass(frozen=True)
class Manifest:
    files: Mapping[str, FileRecord]
    #: Where the data came from, with no credentials.
    source: str | None = None
    #: How it was staged, for a repair.
    recipe: Mapping[str, Any] | None = None

    def dumps(self) -> bytes:
        files = {key: [self.files[key].size, self.files[key].checksum] for key in sorted(self.files)}
        head = {"format": FORMAT, "checksum": "xxh3-128", "source": self.source, "recipe": self.recipe}
        return json.dumps(head | {"files": files}).encode()


def parse_manifest(text: bytes, place: str) -> Manifest:
    try:
        data = json.loads(text)
        if data["format"] > FORMAT:
            raise StoreError("a newer hpckit wrote this store", "Upgrade hpckit to check it.", place)
        files = {key: FileRecord(key, int(size), checksum) for key, (size, checksum) in data["files"].items()}
        return Manifest(files, data["source"], data.get("recipe"))
    except (ValueError, KeyError, TypeError, AttributeError):
        raise StoreError("the manifest is damaged", "Write the store again.", place) from None


def digest(value: object) -> str:
    """Names what a draft or a source holds."""
    return hashlib.sha256(json.dumps(value, default=repr).encode()).hexdigest()[:32]
