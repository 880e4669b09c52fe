"""Copies a source into a sharded Zarr store."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

from hpckit.model.errors import InputError, suggest
from hpckit.model.params import is_url, locate
from hpckit.model.secrets import redact
from hpckit.store.layout import ArraySpec, Index
from hpckit.store.manifest import FileRecord
from hpckit.store.sources import open_source
from hpckit.store.sources.base import Variable
from hpckit.store.writer import StoreWriter

#: More threads than this would be rude on a login node.
DEFAULT_THREADS = 4


def stage(
    source: str | os.PathLike[str],
    destination: str | os.PathLike[str],
    *,
    variables: Sequence[str] | str | None = None,
    chunks: Sequence[int] | None = None,
    shards: Sequence[int] | None = None,
    overwrite: bool = False,
    threads: int | None = None,
    progress: Callable[[float, float], None] | None = None,
) -> Path:
    """Write `source`, a path or an fsspec URL, as a store that xarray opens. Gives the store's absolute path.

    `variables` selects arrays, with their coordinates. `chunks` and `shards` apply to the arrays with that many axes.
    `progress` is called with the bytes done and the total.
    """
    if is_url(os.fspath(destination)):
        raise InputError(
            "a store is written to a filesystem, not to a URL", "Give a path.", redact(os.fspath(destination))
        )
    location, path = locate(os.fspath(source), Path.cwd()), Path(os.path.abspath(destination))
    if not is_url(location) and Path(location).resolve().is_relative_to(path.resolve()):
        raise InputError("the destination would replace the source", "Choose another destination.", str(path))
    with open_source(location, spool=path.parent) as dataset:
        chosen = _select(dataset.variables, [variables] if isinstance(variables, str) else variables)
        specs = _lay_out(chosen, tuple(chunks or ()), tuple(shards or ()))
        writer = StoreWriter(path, specs, dataset.groups, redact(location), overwrite)
        writer.begin()

        def copy(job: tuple[Variable, ArraySpec, Index]) -> tuple[FileRecord, int]:
            variable, spec, index = job
            data = variable.read(spec.region(index))
            return writer.write_shard(spec.name, index, data), data.size * spec.dtype.itemsize

        jobs = [(v, spec, index) for v, spec in zip(chosen, specs, strict=True) for index in spec.shard_indices()]
        records, done, total = [], 0, sum(math.prod(spec.shape) * spec.dtype.itemsize for spec in specs)
        pool = ThreadPoolExecutor(threads or min(DEFAULT_THREADS, os.cpu_count() or 1))
        try:
            for record, size in pool.map(copy, jobs):
                records.append(record)
                done += size
                if progress:
                    progress(done, total)
        finally:
            pool.shutdown(cancel_futures=True)
    return writer.publish(records)


def _select(variables: Sequence[Variable], wanted: Sequence[str] | None) -> Sequence[Variable]:
    if not wanted:
        return variables
    known = {variable.name: variable for variable in variables}
    for name in wanted:
        if name not in known:
            raise InputError(f"the source has no variable '{name}'", suggest(name, known))
    related = {
        other
        for name in wanted
        for other in (*known[name].dims, *_text(known[name].attrs.get("coordinates", "")).split())
    }
    return [v for v in variables if v.name in wanted or v.name.rpartition("/")[2] in related]


def _text(value: object) -> str:
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value)


def _lay_out(variables: Sequence[Variable], chunks: tuple[int, ...], shards: tuple[int, ...]) -> list[ArraySpec]:
    for given in filter(None, (chunks, shards)):
        if not any(len(variable.shape) == len(given) for variable in variables):
            raise InputError(f"no array has the {len(given)} axes of {given}", "Give one length for each axis.")
    specs = []
    for variable in variables:
        if not set(variable.name.split("/")).isdisjoint(("", ".", "..", "zarr.json")):
            raise InputError(f"'{variable.name}' cannot name an array in a store", "Leave it out with `variables`.")
        own = [given if len(given) == len(variable.shape) else () for given in (chunks, shards)]
        spec = ArraySpec(variable.name, variable.shape, variable.dtype, variable.dims, variable.attrs, *own)
        if variable.fortran and not any(own):
            # Shards follow the file's own order, or each would be gathered from countless small reads.
            turned = ArraySpec(variable.name, variable.shape[::-1], variable.dtype)
            spec = replace(spec, chunks=turned.chunks[::-1], shards=turned.shards[::-1])
        specs.append(spec)
    return specs
