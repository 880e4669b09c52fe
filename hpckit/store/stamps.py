"""Answers "has it changed?" for a store that is staged, and for a folder that is exported.

Manifests, drafts and unfinished exports hold these stamps, so neither formula may change.
"""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping

import xxhash

from hpckit.model.params import is_url
from hpckit.store.locations import filesystem_of, is_web, request, version_of
from hpckit.store.manifest import MANIFEST, ROOT_DOCUMENTS, digest
from hpckit.store.verify import read_member


def stamp_store(location: str) -> str:
    """The manifest covers every file. Without one they are listed, which a web server cannot be trusted to do."""
    if manifest := read_member(location, MANIFEST) if is_url(location) else None:
        return xxhash.xxh3_128_hexdigest(manifest)
    if is_web(location):
        return digest([read_member(location, name) for name in (*ROOT_DOCUMENTS, ".zmetadata")])
    # A sum needs neither an order nor all the names in memory.
    return f"{sum(xxhash.xxh3_64_intdigest(os.fsencode(line)) for line in _listing(location)):x}"


def _listing(location: str) -> Iterator[str]:
    if is_url(location):
        filesystem, path = filesystem_of(location)
        for name, info in request(filesystem, lambda: filesystem.find(path, detail=True)).items():
            yield f"{name} {info['size']} {version_of(info)}"
        return
    for folder, _, names in os.walk(location):
        for name in names:
            status = os.stat(os.path.join(folder, name))
            yield f"{folder[len(location) :]}/{name} {status.st_size} {status.st_mtime_ns}"


def stamp_export(files: Mapping[str, os.stat_result]) -> str:
    """Of the files that are to be copied, each by its path below their folder."""
    return digest(sorted((key, status.st_size, status.st_mtime_ns) for key, status in files.items()))
