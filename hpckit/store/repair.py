"""Rewrites a staged store's damaged files from its source, and no others."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from hpckit.model.errors import InputError, StoreError
from hpckit.model.params import is_url
from hpckit.model.secrets import redact
from hpckit.model.where import Where
from hpckit.store import durable
from hpckit.store.copying import Copy
from hpckit.store.layout import ArraySpec, Index
from hpckit.store.locations import resolve
from hpckit.store.manifest import MANIFEST, FileRecord
from hpckit.store.metadata import documents
from hpckit.store.options import parse_options
from hpckit.store.parallel import default_threads, each
from hpckit.store.plan import THREAD_MEMORY
from hpckit.store.progress import Progress
from hpckit.store.routes import one_pass
from hpckit.store.sources import Source, open_source
from hpckit.store.staging import spool_of
from hpckit.store.verify import Damage, read_manifest, verify


def repair(
    store: str | os.PathLike[str],
    source: str | os.PathLike[str] | None = None,
    *,
    checksums: bool = True,
    threads: int | None = None,
    progress: Progress | None = None,
) -> list[Damage]:
    """Mend what `verify` finds, and give that. `source` is for one that has moved, or that needs credentials."""
    if is_url(location := resolve(store)):
        raise InputError("only a store on a filesystem can be repaired", "Export it again.", redact(location))
    if not (damage := verify(location, checksums=checksums, threads=threads, progress=progress)):
        return []
    path, manifest = Path(location), read_manifest(location)
    if manifest is None or not manifest.recipe or not manifest.source:
        cause = f"{damage[0]}, and the store was not staged from a source"
        raise StoreError(cause, "Run the program that wrote it again.", location)
    if source is None and manifest.recipe["credentials"]:
        raise InputError("its source needs credentials, which are never stored", "Give it with --source.", location)
    origin = resolve(source or manifest.source)
    try:
        options = parse_options(manifest.recipe["options"], Where(str(path / MANIFEST)))
        with open_source(origin, options, spool_of(path)) as opened, durable.writing(path):
            wanted = {item.file: manifest.files[item.file] for item in damage}
            if records := _rewrite(path, opened, manifest.recipe, wanted, threads or default_threads()):
                durable.write_file(path, MANIFEST, [replace(manifest, files={**manifest.files, **records}).dumps()])
            for folder in durable.folders_of(path, wanted):
                durable.sync_folder(folder)
    except InputError as error:
        cause = f"{damage[0]}, and cannot be mended from {redact(origin)}: {error.cause}"
        raise StoreError(
            cause, "Give --source the data that it was staged from, or stage it again.", location
        ) from None
    return damage


def _rewrite(
    store: Path, source: Source, recipe: Mapping[str, Any], wanted: Mapping[str, FileRecord], threads: int
) -> dict[str, FileRecord]:
    """Gives the records that changed, as they do when a newer compressor finds other bytes for the same data."""
    changed = InputError("it has changed since")
    if {variable.name for variable in source.dataset.variables} != recipe["layout"].keys():
        raise changed
    specs = [
        ArraySpec(v.name, v.shape, v.dtype, v.dims, v.attrs, *map(tuple, recipe["layout"][v.name]))
        for v in source.dataset.variables
    ]
    texts, shards = documents(specs, source.dataset.groups), _shards(source, specs, wanted)
    if wanted.keys() - texts.keys() - shards.keys():
        raise changed

    def rewrite(key: str) -> FileRecord:
        if key in texts:
            written = durable.write_unsynced(store, key, [texts[key]])
        else:
            written = shards[key][0].write(store, shards[key][1])
        try:
            if written.record != wanted[key]:
                if source.stamp != recipe["stamp"]:
                    raise changed
                source.check_unchanged()
            written.sync()
            written.rename()
        finally:
            written.discard()
        return written.record

    return {record.key: record for record in each(rewrite, wanted, threads) if record != wanted[record.key]}


def _shards(source: Source, specs: Sequence[ArraySpec], keys: Mapping[str, Any]) -> dict[str, tuple[Copy, Index]]:
    found: dict[str, tuple[Copy, Index]] = {}
    for variable, spec in zip(source.dataset.variables, specs, strict=True):
        if indices := [index for index in spec.shard_indices() if spec.key(index) in keys]:
            room = THREAD_MEMORY
            while (plan := one_pass(variable, spec, room, spanning=False)) is None:
                room *= 2
            found |= {spec.key(index): (Copy(plan, variable.read, source.location), index) for index in indices}
    return found
