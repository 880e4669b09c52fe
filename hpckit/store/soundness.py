"""Whether a file of a store is sound in itself. That tells another program's edit from damage. It loads no NumPy."""

from __future__ import annotations

import json
import math
import os
import struct
from collections.abc import Mapping
from pathlib import Path
from typing import Any

_ABSENT = 2**64 - 1


def is_sound_document(text: bytes) -> bool:
    try:
        document = json.loads(text)
        if document["node_type"] == "array":
            return all(key in document for key in ("shape", "data_type", "chunk_grid", "codecs", "fill_value"))
        return bool(document["node_type"] == "group")
    except (ValueError, KeyError, TypeError):
        return False


def has_checksums(node: Mapping[str, Any]) -> bool:
    """Whether the files of the array with this document carry checksums where hpckit's do."""
    codec = node["codecs"][-1]
    if codec["name"] != "sharding_indexed":
        return bool(codec["name"] == "crc32c")
    settings = codec["configuration"]
    chains = (settings["codecs"], settings["index_codecs"])
    return settings.get("index_location", "end") == "end" and all(chain[-1]["name"] == "crc32c" for chain in chains)


def is_sound_shard(file: Path, node: Mapping[str, Any]) -> bool:
    """Whether its index and each of its chunks have their checksums. `node` is its array's document."""
    try:
        if not has_checksums(node):
            return False
        if node["codecs"][-1]["name"] == "crc32c":
            return _is_checked(file.read_bytes())
        shards, chunks = (part["configuration"]["chunk_shape"] for part in (node["chunk_grid"], node["codecs"][-1]))
        length = 16 * math.prod(shard // chunk for shard, chunk in zip(shards, chunks, strict=True)) + 4
        with file.open("rb") as stream:
            descriptor = stream.fileno()
            index = os.pread(descriptor, length, os.fstat(descriptor).st_size - length)
            if not _is_checked(index):
                return False
            spans = (span for span in struct.iter_unpack("<QQ", index[:-4]) if span[0] != _ABSENT)
            return all(_is_checked(os.pread(descriptor, size, offset)) for offset, size in spans)
    except (OSError, KeyError, TypeError, ValueError):
        return False


def _is_checked(data: bytes) -> bool:
    import google_crc32c

    return len(data) > 4 and google_crc32c.value(data[:-4]).to_bytes(4, "little") == data[-4:]
