"""Checks a store against its manifest. Steps do that with their inputs, so this loads no NumPy."""

from __future__ import annotations

import glob
import json
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

import xxhash

from hpckit.model.errors import StoreError
from hpckit.model.params import is_sftp, is_url
from hpckit.model.secrets import redact
from hpckit.model.textfile import missing_file
from hpckit.store.locations import filesystem_of, reading, request, resolve, zarr_store
from hpckit.store.manifest import MANIFEST, UNFINISHED, WORK, FileRecord, Manifest, parse_manifest
from hpckit.store.parallel import default_threads, each
from hpckit.store.progress import Progress

_BLOCK = 1 << 20


@dataclass(frozen=True)
class Damage:
    """`problem` is missing, short or altered. `region` is the part of the array that the file holds."""

    file: str
    problem: str
    region: str = ""

    def __str__(self) -> str:
        return f"{self.file} is {self.problem}{f' ({self.region})' if self.region else ''}"


def verify(
    store: str | os.PathLike[str],
    *,
    checksums: bool = True,
    threads: int | None = None,
    progress: Progress | None = None,
) -> list[Damage]:
    """Everything that is wrong with a store at a path or a URL. Without `checksums`, no file is read."""
    location = _existing(store)
    if (manifest := read_manifest(location)) is None:
        cause = "it has no manifest, so hpckit did not write it or did not finish"
        raise StoreError(cause, "Copy it with `hpckit stage` to get a store that can be checked.", redact(location))
    return _damage(location, manifest, checksums, threads or default_threads(), progress)


def require_whole(store: str | os.PathLike[str]) -> None:
    """Refuse a store whose writer has not finished, or that lacks a file of its manifest. Anything else passes.

    A pattern stands for all that it matches.
    """
    location = resolve(store)
    if not is_url(location) and glob.has_magic(location) and not os.path.lexists(location):
        for match in filter(os.path.isdir, (*glob.glob(location, recursive=True), *glob.glob(f"{location}.partial"))):
            require_whole(match)
    _refuse_unfinished(location)
    if (manifest := read_manifest(location)) and (damage := _damage(location, manifest, False, 8 * is_url(location))):
        more = f", and {len(damage) - 1} more" if len(damage) > 1 else ""
        remedy = "Mend it with `hpckit verify --repair`." if manifest.recipe else "Write it again."
        raise StoreError(f"the store is damaged: {damage[0]}{more}", remedy, redact(location))


def open_store(store: str | os.PathLike[str], *, check: bool = True) -> Any:
    """A store as a read-only `zarr` group. One that lacks a shard of its manifest is refused."""
    import zarr

    location = _existing(store)
    if check:
        require_whole(location)
    if is_sftp(location):
        return zarr.open(zarr_store(location), mode="r")
    return zarr.open(location if is_url(location) else Path(location), mode="r")


def read_manifest(store: str | os.PathLike[str]) -> Manifest | None:
    location = os.fspath(store)
    text = read_member(location, MANIFEST)
    return None if text is None else parse_manifest(text, redact(member(location, MANIFEST)))


def member(store: str, key: str) -> str:
    """Where a store's file is. A URL's query, or the archive that holds the store, stays at the end."""
    if not is_url(store):
        return f"{store}/{key}"
    head, mark, tail = store.partition("?" if "?" in store else "::" if "::" in store.partition("://")[2] else "\0")
    return f"{head if head.endswith('://') else head.rstrip('/') + '/'}{key}{mark}{tail}"


def read_member(store: str, key: str) -> bytes | None:
    """A small file of a store, or None if there is none."""
    with reading(location := member(store, key)):
        try:
            if not is_url(store):
                return Path(location).read_bytes()
            filesystem, path = filesystem_of(location)
            return bytes(request(filesystem, lambda: filesystem.cat_file(path)))
        except (FileNotFoundError, NotADirectoryError, KeyError):
            return None


def problem_of(file: Path, record: FileRecord, checksums: bool = True) -> str | None:
    def blocks() -> Iterator[bytes]:
        with file.open("rb") as stream:
            yield from iter(partial(stream.read, _BLOCK), b"")

    try:
        return _compare(record, file.stat().st_size, blocks() if checksums else None)
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
        return "missing"


def _remote_problem(url: str, record: FileRecord, checksums: bool) -> str | None:
    filesystem, path = filesystem_of(url)

    def blocks() -> Iterator[bytes]:
        with filesystem.open(path, "rb", block_size=0, cache_type="none") as stream:
            yield from iter(partial(stream.read, 16 * _BLOCK), b"")

    def check() -> str | None:
        size = filesystem.size(path)
        return _compare(record, record.size if size is None else size, blocks() if checksums else None)

    with reading(url):
        try:
            return request(filesystem, check)
        except FileNotFoundError:
            return "missing"


def _compare(record: FileRecord, size: int, blocks: Iterator[bytes] | None) -> str | None:
    if size != record.size:
        return "short" if size < record.size else "altered"
    digest = xxhash.xxh3_128()
    for block in blocks or ():
        digest.update(block)
    return "altered" if blocks and digest.hexdigest() != record.checksum else None


def _damage(
    store: str, manifest: Manifest, checksums: bool, threads: int, progress: Progress | None = None
) -> list[Damage]:
    def check(record: FileRecord) -> tuple[FileRecord, str | None]:
        if is_url(store):
            return record, _remote_problem(member(store, record.key), record, checksums)
        return record, problem_of(Path(store, record.key), record, checksums)

    records, problems, done = manifest.files.values(), {}, 0
    total = sum(record.size for record in records)
    for record, problem in each(check, records, threads) if threads > 1 else map(check, records):
        problems[record.key], done = problem, done + record.size
        if progress:
            progress(done, total)
    document = cache(partial(_document, store))
    return [Damage(key, problem, _region(key, document)) for key in manifest.files if (problem := problems[key])]


def _existing(store: str | os.PathLike[str]) -> str:
    location = resolve(store)
    _refuse_unfinished(location)
    if not is_url(location) and not os.path.exists(location):
        raise missing_file(Path(location))
    return location


def _refuse_unfinished(location: str) -> None:
    draft = location if location.endswith(".partial") or os.path.exists(location) else f"{location}.partial"
    is_draft = not is_url(location) and draft.endswith(".partial") and os.path.isdir(f"{draft}/{WORK}")
    if is_draft or read_member(location, UNFINISHED) is not None:
        remedy = "Run its writer again; `hpckit stage` and `hpckit export` go on where they stopped."
        raise StoreError("the store is incomplete: its writer has not finished", remedy, redact(location))


def _document(store: str, name: str) -> Any:
    """An array's document, or the root's copy of it."""
    for key, path in ((f"{name}/zarr.json", ()), ("zarr.json", ("consolidated_metadata", "metadata", name))):
        try:
            document = json.loads(read_member(store, key) or b"")
            for step in path:
                document = document[step]
            return document["chunk_grid"]["configuration"]["chunk_shape"], document["shape"]
        except (ValueError, KeyError, TypeError):
            continue
    return None


def _region(key: str, document: Callable[[str], Any]) -> str:
    name, found, index = f"{key}/".rpartition("/c/")
    if not found or key.endswith("zarr.json") or not document(name):
        return ""
    axes = zip(map(int, index.split("/")[:-1]), *document(name), strict=False)
    return f"{name}[{', '.join(f'{i * n}:{min((i + 1) * n, length)}' for i, n, length in axes)}]"
