"""The manifest, which says that a store is complete and what each of its files must be.

Zarr reads a missing shard as fill values, so a store alone cannot tell whether it is whole.
"""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from hpckit.model.errors import StoreError

MANIFEST = "hpckit-manifest.json"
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

    def dumps(self) -> bytes:
        files = {key: [self.files[key].size, self.files[key].checksum] for key in sorted(self.files)}
        return json.dumps({"format": FORMAT, "checksum": "xxh3-128", "source": self.source, "files": files}).encode()


def read_manifest(store: Path) -> Manifest | None:
    path = store / MANIFEST
    try:
        data = json.loads(path.read_bytes())
        if data["format"] > FORMAT:
            raise StoreError("a newer hpckit wrote this store", "Upgrade hpckit to check it.", str(store))
        return Manifest({key: FileRecord(key, *record) for key, record in data["files"].items()}, data["source"])
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (ValueError, KeyError, TypeError, AttributeError):
        raise StoreError("the manifest is damaged", "Write the store again.", str(path)) from None
