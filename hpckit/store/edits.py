"""Takes what another program wrote to a store, such as xarray's append, into the store's manifest."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

from hpckit.model.errors import StoreError
from hpckit.model.units import MIB
from hpckit.store import changes, durable
from hpckit.store.hierarchy import ROOT, Nodes, decode_nodes, document_key, encode_nodes, is_document
from hpckit.store.manifest import MANIFEST, FileRecord, Growth, Manifest
from hpckit.store.parallel import default_threads, in_order
from hpckit.store.progress import Progress
from hpckit.store.repair import changing, local_store
from hpckit.store.soundness import has_checksums, is_sound_document, is_sound_shard
from hpckit.store.verify import MISORDERED, read_manifest, verify

_UNDO = "Have that program write it again, or undo all its edits: delete its files, and give --repair."


def accept_edits(
    store: str | os.PathLike[str], *, threads: int | None = None, progress: Progress | None = None
) -> list[str]:
    """Make a store's manifest cover what another program wrote to it. Gives the files that were new, other or gone.

    A store that is damaged too is refused. What the other program wrote has no source, so it cannot be repaired.

    Args:
        store: Its path.
        threads: How many files are read at once.
        progress: Is called with the bytes that are checked, and the total.

    Example:
        dataset.to_zarr("era5.zarr", append_dim="time")
        hpckit.accept_edits("era5.zarr")
    """
    path, threads = local_store(store, "changed"), threads or default_threads()
    while True:
        with durable.writing(path):
            changes.finish(path)
        version = changes.current_version(path)
        damage = [item for item in verify(path, threads=threads, progress=progress) if item.problem != MISORDERED]
        manifest, nodes = read_manifest(path), _read_nodes(path)
        assert manifest
        owners = dict(_files(path, nodes))
        for item in damage:
            array = f"{item.file}/".rpartition("/c/")[0] or item.file.rpartition("/")[0]
            is_gone = item.problem == "missing" and not (path / array).exists()
            is_cut_off = item.problem == "missing" and _lies_outside(item.file, array, nodes)
            is_unchecked = item.file in owners and not is_document(item.file) and not has_checksums(nodes[array])
            if not (item.edited or is_gone or is_cut_off or is_unchecked):
                raise StoreError(f"{item}, which is damage and no edit", _UNDO, str(path))
        other = sorted({item.file for item in damage} | (owners.keys() - manifest.files.keys()))
        if not other or _record(path, version, manifest, nodes, owners, other, threads):
            return other


def _record(
    store: Path, version: str, manifest: Manifest, nodes: Nodes, owners: dict[str, str], other: list[str], threads: int
) -> bool:
    def record_of(key: str) -> FileRecord:
        node = nodes[owners[key]]
        if not is_document(key) and has_checksums(node) and not is_sound_shard(store / key, node):
            raise StoreError(f"{key} does not match its own checksums", _UNDO, str(store))
        with (store / key).open("rb") as stream:
            return durable.record_of(key, iter(partial(stream.read, MIB), b""))

    with changing(store, version, manifest) as folder:
        files = {key: record for key, record in manifest.files.items() if key in owners}
        files |= {record.key: record for record in in_order(record_of, owners.keys() & set(other), threads)}
        # Plain zarr does not bring the root's copies up to date.
        root = encode_nodes(nodes)[ROOT]
        growth = manifest.growth and _edited(manifest.growth, nodes, root)
        edited = Manifest(files, manifest.source, manifest.recipe and {**manifest.recipe, "stamp": None}, growth)
        return changes.commit(store, version, folder, edited, [durable.write_file(folder, ROOT, [root])])


def _edited(growth: Growth, nodes: Nodes, root: bytes) -> Growth:
    """A file whose steps were cut off is forgotten, so that an append takes it again."""
    axes = (zip(node.get("dimension_names") or (), node.get("shape", ()), strict=False) for node in nodes.values())
    length = min((n for pairs in axes for dim, n in pairs if dim == growth.dim), default=0)
    files = [file for file in growth.files if file.corner.get(growth.dim, 0) + file.steps <= length]
    return replace(growth, root=root.decode(), files=files, wasteful=(), is_edited=True)


def _read_nodes(store: Path) -> Nodes:
    """From each node's own document."""
    nodes: Nodes = {}
    pending = [""]
    while pending:
        name = pending.pop(0)
        file = store / document_key(name)
        if not file.is_file() or not is_sound_document(file.read_bytes()):
            raise StoreError(f"{document_key(name)} is damaged, which is no edit", _UNDO, str(store))
        nodes[name] = json.loads(file.read_bytes())
        if nodes[name]["node_type"] == "group":
            nodes[name] = decode_nodes(file.read_bytes())[""]
            members = sorted(member.name for member in (store / name).iterdir() if (member / ROOT).is_file())
            pending += [f"{name}/{member}".lstrip("/") for member in members]
    return nodes


def _files(store: Path, nodes: Nodes) -> Iterator[tuple[str, str]]:
    """Each file's key, and the node that it belongs to."""
    for name, node in nodes.items():
        yield document_key(name), name
        if node["node_type"] == "array":
            for file in (store / name).rglob("*"):
                if file.is_file() and file.name != MANIFEST and not file.name.startswith("."):
                    yield file.relative_to(store).as_posix(), name


def _lies_outside(key: str, array: str, nodes: Nodes) -> bool:
    """Whether a shard lies past its array's shape, as after the array was cut short."""
    if is_document(key) or array not in nodes:
        return False
    index = map(int, key.rpartition("/c/")[2].split("/")) if nodes[array]["shape"] else ()
    axes = zip(index, nodes[array]["chunk_grid"]["configuration"]["chunk_shape"], nodes[array]["shape"], strict=False)
    return any(number * shard >= length for number, shard, length in axes)
