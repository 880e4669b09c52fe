"""Rewrites a store's damaged files from its sources, and no others."""

from __future__ import annotations

import contextlib
import json
import os
import shutil
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from hpckit.model.errors import HpckitError, InputError, StoreError
from hpckit.model.params import is_url
from hpckit.model.secrets import redact
from hpckit.store import changes, durable
from hpckit.store.copying import Copy
from hpckit.store.hierarchy import ROOT, Nodes, decode_nodes, document_key, encode_nodes, is_document
from hpckit.store.layout import ArraySpec, Index
from hpckit.store.locations import resolve
from hpckit.store.manifest import WORK, FileRecord, Manifest
from hpckit.store.metadata import nodes_of, read_spec
from hpckit.store.origins import Origins, changed
from hpckit.store.parallel import default_threads, in_order
from hpckit.store.plan import THREAD_MEMORY
from hpckit.store.progress import Progress
from hpckit.store.routes import one_pass
from hpckit.store.sources.mosaic import Tile, mosaic
from hpckit.store.verify import KEEP_EDITS, Damage, problem_of, read_manifest, verify


def repair(
    store: str | os.PathLike[str],
    source: str | os.PathLike[str] | None = None,
    *,
    checksums: bool = True,
    threads: int | None = None,
    progress: Progress | None = None,
) -> list[Damage]:
    """Mend what `verify` finds, and give that. A store that another program has edited is refused.

    Args:
        store: Its path.
        source: For one that has moved, or that needs credentials. For a store that has grown, a pattern of its files.
        checksums: Without them, only the files that are missing or have the wrong size are mended.
        threads: How many shards are read or written at once.
        progress: Is called with the bytes that are checked, and the total.

    Example:
        for damage in hpckit.repair("era5.zarr", source="moved/*.nc"):
            print("mended:", damage.file)
    """
    path, given = local_store(store, "repaired"), resolve(source) if source else None
    while True:
        with durable.writing(path):
            changes.finish(path)
        version = changes.current_version(path)
        damage = verify(path, checksums=checksums, threads=threads, progress=progress)
        if edited := next((item for item in damage if item.edited), None):
            raise StoreError(f"{edited}, and a repair would undo that", KEEP_EDITS, str(path))
        try:
            if not damage or _mend(path, version, damage, given, threads or default_threads()):
                return damage
        except HpckitError:
            if not changes.has_moved_on(path, version):
                raise


def local_store(store: str | os.PathLike[str], treated: str) -> Path:
    if is_url(location := resolve(store)):
        raise InputError(f"only a store on a filesystem can be {treated}", "Export it again.", redact(location))
    return Path(location)


@contextlib.contextmanager
def changing(store: Path, version: str, manifest: Manifest) -> Iterator[Path]:
    """A folder in which to prepare a change. It is cleared away unless a claim may name it."""
    folder = changes.own_folder(store / WORK, version, "sealed")
    try:
        with durable.writing(store):
            yield folder
    finally:
        if not changes.has_moved_on(store, version):
            shutil.rmtree(folder, ignore_errors=True)
        if not manifest.growth:
            with contextlib.suppress(OSError):
                folder.parent.rmdir()


def _mend(store: Path, version: str, damage: Sequence[Damage], source: str | None, threads: int) -> bool:
    """False if the store has changed meanwhile."""
    manifest, keys = read_manifest(store), [item.file for item in damage]
    assert manifest
    with changing(store, version, manifest) as folder, contextlib.ExitStack() as stack:
        origins = Origins(store, manifest, damage[0], source, folder / WORK, stack)
        try:
            nodes = _nodes(store, manifest, origins)
            texts = encode_nodes(nodes)
            records = [durable.write_file(folder, key, [texts[key]]) for key in keys if is_document(key)]
            jobs = _jobs(manifest, nodes, [key for key in keys if not is_document(key)], origins)
            records += in_order(lambda job: job.write(folder), jobs, threads)
            origins.check_unchanged()
        except InputError as error:
            if error.place == str(store):
                raise
            cause = f"{damage[0]}, and cannot be mended from {error.place or origins.name}: {error.cause}"
            remedy = "Give --source the data that it was staged from, or stage it again."
            raise StoreError(cause, remedy, str(store)) from None
        return changes.commit(store, version, folder, manifest, records)


def _nodes(store: Path, manifest: Manifest, origins: Origins) -> Nodes:
    """From a copy that the store has, as far as it has one."""
    if manifest.growth:
        return decode_nodes(manifest.growth.root.encode())
    if not problem_of(store / ROOT, manifest.files[ROOT]):
        return decode_nodes((store / ROOT).read_bytes())
    source, is_known = origins.first()
    layout = (manifest.recipe or {})["layout"]
    specs = [
        ArraySpec(v.name, v.shape, v.dtype, v.dims, v.attrs, *map(tuple, layout[v.name]))
        for v in source.dataset.variables
        if v.name in layout
    ]
    nodes = nodes_of(specs, source.dataset.groups)
    roots = (encode_nodes(nodes, reorder)[ROOT] for reorder in (True, False))
    if not is_known and all(durable.record_of(ROOT, [root]) != manifest.files[ROOT] for root in roots):
        raise changed()
    if {document_key(name) for name in nodes} != set(filter(is_document, manifest.files)):
        raise changed()
    for name in nodes:
        key = document_key(name)
        if not problem_of(store / key, manifest.files[key]):
            nodes[name] = json.loads((store / key).read_bytes())
    return nodes


@dataclass(frozen=True)
class _Job:
    copy: Copy
    index: Index
    wanted: FileRecord
    #: Whether the files that it reads are known to be those that the store took.
    is_known: bool

    def write(self, folder: Path) -> FileRecord:
        """Other bytes will do only from known files, as where a newer compressor finds others for the same data."""
        for pad_with_zeros in (False, True):
            written = self.copy.write(folder, self.index, pad_with_zeros=pad_with_zeros)
            try:
                if self.is_known or written.record == self.wanted:
                    written.sync()
                    written.rename()
                    return written.record
            finally:
                written.discard()
        raise changed(self.copy.origin)


def _jobs(manifest: Manifest, nodes: Nodes, keys: Collection[str], origins: Origins) -> list[_Job]:
    specs = _specs(nodes)
    jobs = []
    for key in keys:
        name, _, numbers = f"{key}/".rpartition("/c/")
        if name not in specs:
            raise origins.no_source()
        spec, index = specs[name], tuple(map(int, numbers.split("/")[:-1]))
        tiles, unknown = origins.tiles(specs, spec, spec.region(index))
        copy = _copy(spec, tiles, unknown or origins.name)
        jobs.append(_Job(copy, index, manifest.files[key], unknown is None))
    return jobs


def _specs(nodes: Mapping[str, Mapping[str, Any]]) -> dict[str, ArraySpec]:
    specs = {name: read_spec(name, node) for name, node in nodes.items() if node["node_type"] == "array"}
    return {name: spec for name, spec in specs.items() if spec}


def _copy(spec: ArraySpec, tiles: Sequence[Tile], origin: str) -> Copy:
    variable, room = replace(mosaic(tiles, spec.shape), dims=spec.dims), THREAD_MEMORY
    while (plan := one_pass(variable, spec, room, spanning=False)) is None:
        room *= 2
    return Copy(plan, variable.read, origin)
