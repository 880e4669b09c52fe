"""Checks a store against its manifest. Steps do that with their inputs, so this loads no NumPy."""

from __future__ import annotations

import glob
import json
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import xxhash

from hpckit.model.errors import StoreError
from hpckit.model.params import is_sftp, is_url
from hpckit.model.secrets import redact
from hpckit.model.textfile import missing_file
from hpckit.store.changes import Claim, current_version, read_claim, version_of
from hpckit.store.hierarchy import ROOT, decode_nodes, is_document, is_scattered
from hpckit.store.locations import filesystem_of, reading, request, resolve, zarr_store
from hpckit.store.manifest import MANIFEST, UNFINISHED, WORK, FileRecord, Manifest, parse_manifest
from hpckit.store.parallel import default_threads, each
from hpckit.store.progress import Progress
from hpckit.store.soundness import is_sound_document, is_sound_shard

MISORDERED = "misordered"
KEEP_EDITS = "Keep what it wrote with `hpckit verify --accept`, or undo it: delete its files, and give --repair."
_BLOCK = 1 << 20


@dataclass(frozen=True)
class Damage:
    """`problem` is missing, short, altered or misordered. `region` is the part of the array that the file holds."""

    file: str
    problem: str
    region: str = ""
    #: Whether the file is sound in itself, so that another program must have written it on purpose.
    edited: bool = False

    def __str__(self) -> str:
        words = f"is {self.problem}"
        if self.edited:
            words = "was rewritten by another program"
        elif self.problem == MISORDERED:
            words = "lists the nested groups in an order that zarr 3.1 cannot open"
        return f"{self.file} {words}{f' ({self.region})' if self.region else ''}"


def verify(
    store: str | os.PathLike[str],
    *,
    checksums: bool = True,
    threads: int | None = None,
    progress: Progress | None = None,
) -> list[Damage]:
    """Everything that is wrong with a store. Each item has the `file`, its `problem` and the `region` that it holds.

    Args:
        store: its path or URL.
        checksums: without them only sizes are compared, and no shard is read.
        threads: how many files are read at once.
        progress: is called with the bytes that are checked, and the total.

    Example:
        assert hpckit.verify("era5.zarr") == []
    """
    location = _existing(store)
    damage = _find_damage(location, checksums, threads or default_threads(), progress)
    if damage is None:
        cause = "it has no manifest, so hpckit did not write it or did not finish"
        raise StoreError(cause, "Copy it with `hpckit stage` to get a store that can be checked.", redact(location))
    if all(item.file != ROOT for item in damage) and is_misordered(location):
        damage.append(Damage(ROOT, MISORDERED))
    return [_explained(location, item) for item in damage]


def require_whole(store: str | os.PathLike[str]) -> None:
    """Refuse a store whose writer has not finished, or that lacks a file of its manifest. Anything else passes.

    A pattern stands for all that it matches.
    """
    location = resolve(store)
    if not is_url(location) and glob.has_magic(location) and not os.path.lexists(location):
        for match in filter(os.path.isdir, (*glob.glob(location, recursive=True), *glob.glob(f"{location}.partial"))):
            require_whole(match)
    _refuse_unfinished(location)
    if damage := _find_damage(location, False, 8 * is_url(location)):
        raise _refusal(location, damage)


def require_intact(store: Path, manifest: Manifest, keys: Iterable[str]) -> None:
    """Refuse a store that lacks a file, or in which one of `keys` does not have its checksum."""
    read = set(keys)
    problems = {key: problem_of(f"{store}/{key}", record, key in read) for key, record in manifest.files.items()}
    if any(problems.values()):
        raise _refusal(str(store), _listed(str(store), problems))


def _refusal(store: str, damage: Sequence[Damage]) -> StoreError:
    suspects = (_explained(store, item) for item in (*(d for d in damage if is_document(d.file)), damage[0]))
    if edited := next((item for item in suspects if item.edited), None):
        return StoreError(f"the store is not as hpckit left it: {edited}", KEEP_EDITS, redact(store))
    manifest = read_manifest(store)
    more = f", and {len(damage) - 1} more" if len(damage) > 1 else ""
    remedy = "Mend it with `hpckit verify --repair`." if manifest and manifest.is_repairable else "Write it again."
    return StoreError(f"the store is damaged: {damage[0]}{more}", remedy, redact(store))


def is_misordered(store: str) -> bool:
    """As hpckit 0.1.0 wrote some stores with nested groups."""
    try:
        return is_scattered(name for name in decode_nodes(read_member(store, ROOT) or b"{}") if name)
    except (ValueError, AttributeError, TypeError):
        return False


def open_store(store: str | os.PathLike[str], *, check: bool = True) -> Any:
    """A store as a read-only `zarr` group.

    Args:
        store: its path or URL.
        check: refuse a store that is unfinished, or lacks a shard of its manifest.

    Example:
        first_day = hpckit.open_store("era5.zarr")["t2m"][:24]
    """
    import zarr

    location = _existing(store)
    if check:
        require_whole(location)
    found: Any = location if is_url(location) else Path(location)
    if is_sftp(location):
        found = zarr_store(location)
    if is_misordered(location):
        return zarr.open_group(found, mode="r", use_consolidated=False)
    return zarr.open(found, mode="r")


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


def problem_of(file: str | Path, record: FileRecord, checksums: bool = True) -> str | None:
    def blocks() -> Iterator[bytes]:
        with open(file, "rb") as stream:
            yield from iter(partial(stream.read, _BLOCK), b"")

    try:
        return _compare(record, os.stat(file).st_size, blocks() if checksums else None)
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


def _find_damage(store: str, checksums: bool, threads: int, progress: Progress | None = None) -> list[Damage] | None:
    """None without a manifest. A change that is claimed counts as made, and one that comes in between is followed."""
    sound: set[FileRecord] = set()
    while (text := read_member(store, MANIFEST)) is not None:
        manifest, version = parse_manifest(text, redact(member(store, MANIFEST))), version_of(text)
        claim = None if is_url(store) else read_claim(Path(store), version)
        files = {**manifest.files, **(claim.files if claim else {})}
        records = [record for record in files.values() if record not in sound]
        check = partial(_check, store, claim, checksums)
        problems: dict[str, str | None] = dict.fromkeys(files)
        done, total = 0, sum(record.size for record in records)
        for record, problem in each(check, records, threads) if threads > 1 else map(check, records):
            problems[record.key], done = problem, done + record.size
            if not problem:
                sound.add(record)
            if progress:
                progress(done, total)
        if not any(problems.values()) or is_url(store):
            return _listed(store, problems)
        if read_claim(Path(store), version) == claim and current_version(Path(store)) == version:
            return _listed(store, problems)
    return None


def _check(store: str, claim: Claim | None, checksums: bool, record: FileRecord) -> tuple[FileRecord, str | None]:
    if is_url(store):
        return record, _remote_problem(member(store, record.key), record, checksums)
    if claim and record.key in claim.files:
        problem = problem_of(claim.folder / record.key, record, checksums)
        if problem != "missing":
            return record, problem
    return record, problem_of(f"{store}/{record.key}", record, checksums)


def _listed(store: str, problems: Mapping[str, str | None]) -> list[Damage]:
    document = cache(partial(_document, store))
    return [Damage(key, problem, _region(key, document)) for key, problem in problems.items() if problem]


def _explained(store: str, damage: Damage) -> Damage:
    """With whether it is an edit. Of a store at a URL only the documents are fetched for that."""
    if damage.problem not in ("short", "altered"):
        return damage
    if is_document(damage.file):
        return replace(damage, edited=is_sound_document(read_member(store, damage.file) or b""))
    name = f"{damage.file}/".rpartition("/c/")[0]
    node = _document(store, name)
    return replace(damage, edited=bool(node and not is_url(store) and is_sound_shard(Path(store, damage.file), node)))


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
            if document["chunk_grid"]["configuration"]["chunk_shape"] is not None and "shape" in document:
                return document
        except (ValueError, KeyError, TypeError):
            continue
    return None


def _region(key: str, document: Callable[[str], Any]) -> str:
    name, found, index = f"{key}/".rpartition("/c/")
    if not found or key.endswith("zarr.json") or not document(name):
        return ""
    shards, shape = document(name)["chunk_grid"]["configuration"]["chunk_shape"], document(name)["shape"]
    axes = zip(map(int, index.split("/")[:-1]), shards, shape, strict=False)
    return f"{name}[{', '.join(f'{i * n}:{min((i + 1) * n, length)}' for i, n, length in axes)}]"
