"""What a stage will do, as a value: layout, passes, files, bytes and memory. A dry run shows it."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from hpckit.model.errors import InputError
from hpckit.model.params import is_url
from hpckit.model.secrets import redact
from hpckit.model.units import MIB, human_size, plural, slurm_size
from hpckit.store.append.first import ready_to_grow
from hpckit.store.append.stored import check_can_grow
from hpckit.store.codec import encode_chunk
from hpckit.store.draft import Draft
from hpckit.store.filesystem import Filesystem, Striping, find_filesystem, rooms
from hpckit.store.hierarchy import ROOT, encode_nodes
from hpckit.store.layout import ArraySpec, extent, grid_of, item_bytes, region_of
from hpckit.store.locations import is_remote, nested, reading
from hpckit.store.manifest import FileRecord, Growth, SourceFile, digest
from hpckit.store.metadata import documents, nodes_of
from hpckit.store.options import READER_OPTIONS, SOURCE_OPTIONS, Options, source_options
from hpckit.store.parallel import default_threads
from hpckit.store.routes import Route, find_route
from hpckit.store.shapes import count_files, lay_out
from hpckit.store.sources import Source
from hpckit.store.verify import problem_of
from hpckit.store.writer import PrivateWriter, StoreWriter, draft_of

#: What Python and the libraries take, and what a client of remote storage adds.
BASE_MEMORY = 80 * MIB
_REMOTE_MEMORY = 96 * MIB
THREAD_MEMORY = 128 * MIB
#: A recipe without a version is of hpckit 0.1.0, which joined files in the order of their names.
RECIPE_VERSION = 2
#: The chunks that are compressed to estimate an array's size.
_SAMPLES = 12


@dataclass(frozen=True)
class StagePlan:
    source: Source
    options: Options
    writer: StoreWriter
    routes: Sequence[Route]
    filesystem: Filesystem
    threads: int
    #: For an append, the arrays that grow as they are now.
    before: Sequence[ArraySpec] = ()

    @property
    def peak_memory(self) -> int:
        return _base_memory(self.source) + self.threads * max(route.memory for route in self.routes)

    @property
    def striping(self) -> Striping | None:
        return self.filesystem.striping(Striping(self.options.stripe_count, self.options.stripe_size))

    @property
    def notes(self) -> list[str]:
        notes = list(self.source.notes)
        if (self.options.stripe_count or self.options.stripe_size) and not self.striping:
            notes.append(f"striping is left alone, because the filesystem is {self.filesystem.kind} and not Lustre")
        if cramped := next((route.variable.name for route in self.routes if route.is_cramped), None):
            notes.append(f"{cramped} is cut into very small pieces between its passes; more memory would be faster")
        if self.writer.journal.resumable():
            kept = f"{plural(len(self.written), 'shard')} of " if self.written else ""
            notes.append(f"going on from {kept}an earlier attempt")
        elif self.writer.draft.exists():
            notes.append("starting afresh, because the source or the layout changed since the earlier attempt")
        return notes

    @cached_property
    def written(self) -> Mapping[str, FileRecord]:
        """The shards of an earlier attempt that seem to be there. Their checksums are checked before they are kept."""
        return present(self.writer.journal)

    @property
    def recipe(self) -> dict[str, Any] | None:
        """None for a store that is to grow."""
        if self.options.append:
            return None
        return {
            "version": RECIPE_VERSION,
            "options": source_options(self.options),
            "layout": {spec.name: [spec.chunks, spec.shards] for spec in self.writer.arrays},
            "stamp": self.source.listing.stamp,
            "credentials": redact(self.source.location) != self.source.location,
            "unpacked": self.source.joined.unpacked if self.source.joined else [],
        }

    @cached_property
    def growth(self) -> Growth | None:
        """The record with which a store that is to grow begins."""
        dim, joined = self.options.append, self.source.joined
        if not dim or not joined:
            return None
        files = [
            SourceFile(
                part.file,
                self.source.listing.stamps[part.location],
                {own: start for own, start in joined.corners[part.location].items() if start},
                part.lengths.get(dim, int(dim in joined.corners[part.location])),
            )
            for part in joined.parts
        ]
        root = documents(self.writer.arrays, self.writer.groups)[ROOT].decode()
        return Growth(dim, source_options(self.options), root, files, unpacked=joined.unpacked)

    @cached_property
    def ratios(self) -> Mapping[str, float]:
        """Each array's stored size over its size in memory, from a few samples."""
        with reading(self.source.location):
            return {route.last.spec.name: _ratio(route) for route in self.routes}

    def stored(self, sampled: bool = True) -> tuple[int, int]:
        """The bytes of the store, and the most that pieces add to them. Unless `sampled`, as if nothing compressed."""
        sizes = [(r, r.last.nbytes * (self.ratios[r.last.spec.name] if sampled else 1.01)) for r in self.routes]
        return round(sum(size for _, size in sizes)), round(max((size for r, size in sizes if r.first), default=0))

    @property
    def files(self) -> tuple[int, int]:
        """The files and folders of the store, and the most that its writing adds to them."""
        pieces = max((r.first.files + 4 for r in self.routes if r.first), default=0)
        if self.before:
            added = count_files(self.writer.arrays) - count_files(self.before)
            return added, sum(route.last.files for route in self.routes) - added + 6 + 2 * self.threads + pieces
        return count_files(self.writer.arrays), 3 + 2 * self.threads + pieces

    def check_room(self) -> None:
        """What an earlier attempt left is either kept or cleared, so it counts as room."""
        left = [path.lstat() for path in self.writer.draft.rglob("*")]
        held, place = sum(status.st_size for status in left), str(self.writer.path)
        for room in rooms(self.filesystem):
            if room.files is not None and (files := sum(self.files) - len(left)) > room.files:
                cause = f"this needs {files:,} files and folders, and {room.limit} has room for {room.files:,}"
                raise InputError(cause, "Free some, or give a lower --max-files for larger shards.", place)
            if room.bytes is None or sum(self.stored(sampled=False)) - held <= room.bytes:
                continue
            if (size := sum(self.stored()) - held) > room.bytes:
                cause = f"this needs about {human_size(size)}, and {room.limit} has room for {human_size(room.bytes)}"
                raise InputError(cause, "Free some space, stage fewer variables, or choose another destination.", place)

    def as_json(self) -> dict[str, Any]:
        arrays = {
            spec.name: {
                "shape": spec.shape,
                "dtype": "string" if spec.dtype.kind == "O" else spec.dtype.name,
                "dims": spec.dims,
                "chunks": spec.chunks,
                "shards": spec.shards,
                "shard_count": math.prod(spec.grid),
                "passes": 2 if route.first else 1,
            }
            for route, spec in zip(self.routes, self.writer.arrays, strict=True)
        }
        return {
            "source": self.writer.source,
            "store": str(self.writer.path),
            "filesystem": self.filesystem.kind,
            "striping": self.striping and vars(self.striping),
            "arrays": arrays,
            **dict(zip(("files", "temporary_files"), self.files, strict=True)),
            **dict(zip(("bytes", "temporary_bytes"), self.stored(), strict=True)),
            "uncompressed_bytes": sum(route.last.nbytes for route in self.routes),
            "threads": self.threads,
            "peak_memory": self.peak_memory,
            "notes": self.notes,
        }


def make_plan(
    source: Source,
    path: Path,
    options: Options,
    overwrite: bool,
    most_memory: int | None = None,
    folder: Path | None = None,
) -> StagePlan:
    """Raises if the stage could not finish. `most_memory` caps the default, where `options` gives no memory.

    With a `folder`, the store is written there and not in the one draft that all its writers would share.
    """
    check_apart(source.listing.members, path)
    steps = None
    if options.append:
        source, steps = ready_to_grow(source, options.append)
    filesystem = find_filesystem(path)
    specs = lay_out_source(source, options, filesystem.shard_bytes, steps)
    if options.append:
        check_can_grow([spec for spec in specs if options.append in spec.dims], options.append, redact(source.location))
    writer = StoreWriter(path, specs, source.dataset.groups, redact(source.location), overwrite)
    if folder:
        writer = PrivateWriter(path, specs, writer.groups, writer.source, folder=folder)
    writer.check()
    # hpckit 0.1.0 named its drafts so, and they must still go on. What is newer counts only where it is so.
    texts = encode_nodes(nodes_of(specs, writer.groups), reorder=False)
    content = [source.listing.stamp, [getattr(options, key) for key in SOURCE_OPTIONS], texts]
    content += [value for key in READER_OPTIONS if (value := getattr(options, key))]
    if source.joined and source.joined.rearranged:
        content.append("rearranged")
    # A URL that is signed anew is the same source, and `redact` gives the same text for it.
    writer = replace(writer, identity=digest([writer.source, *content]))
    threads, routes = _routes(source, specs, options, most_memory)
    plan = StagePlan(source, options, writer, routes, filesystem, threads)
    plan.check_room()
    return plan


def plan_addition(
    source: Source, writer: StoreWriter, before: Sequence[ArraySpec], options: Options, most_memory: int | None
) -> StagePlan:
    """`source` and `writer` have the arrays that grow as they will be, and `before` has them as they are."""
    threads, whole = _routes(source, writer.arrays, options, most_memory)
    routes = []
    for route, old in zip(whole, before, strict=True):
        corner = tuple(n if dim == options.append else 0 for dim, n in zip(old.dims, old.shape, strict=True))
        if route.last.spec.shape == old.shape:
            routes.append(Route(route.variable, replace(route.last, start=old.shape)))
        else:
            routes.append(route.beginning_at(corner))
    plan = StagePlan(source, options, writer, routes, find_filesystem(writer.path), threads, before)
    if any(route.last.nbytes for route in routes):
        plan.check_room()
    return plan


def check_apart(members: Sequence[str], path: Path) -> None:
    for member in (Path(member) for member in members if not is_url(member)):
        if nested(member, path) or nested(member, draft_of(path)):
            cause = "the destination would replace the source, or lie inside it"
            raise InputError(cause, "Choose another destination.", str(path))


def lay_out_source(source: Source, options: Options, shard_bytes: int, steps: int | None = None) -> list[ArraySpec]:
    for variable in source.dataset.variables:
        try:
            ArraySpec(variable.name, variable.shape, variable.dtype)
        except InputError as error:
            others = "Choose the others with --variable." if len(source.dataset.variables) > 1 else error.remedy
            raise InputError(error.cause, others, redact(source.location)) from None
    return lay_out(source.dataset.variables, options, shard_bytes, steps)


def present(draft: Draft) -> dict[str, FileRecord]:
    return {
        key: record for key, record in draft.recorded().items() if not problem_of(draft.folder / key, record, False)
    }


def _base_memory(source: Source) -> int:
    return BASE_MEMORY + _REMOTE_MEMORY * is_remote(source.location)


def _routes(source: Source, specs: Sequence[ArraySpec], options: Options, most: int | None) -> tuple[int, list[Route]]:
    """As many threads as the memory can feed. The default memory grows where the source needs more."""

    def within(room: int) -> list[Route]:
        found = [find_route(v, spec, room) for v, spec in zip(source.dataset.variables, specs, strict=True)]
        return [route for route in found if route] if all(found) else []

    base, wanted = _base_memory(source), options.threads or default_threads()
    budget = options.memory or min(base + wanted * THREAD_MEMORY, most or 2**62)
    for threads in range(wanted, 0, -1):
        if routes := within((budget - base) // threads):
            return threads, routes
    room = max(budget - base, MIB)
    while not (routes := within(room)):
        room += room // 8
    needed, limit = base + max(route.memory for route in routes), options.memory or most or _available_memory()
    if needed > limit:
        variable = max(routes, key=lambda route: route.memory).variable
        cause = f"staging {variable.name} needs {human_size(needed)} of memory, and there is {human_size(limit)}"
        if variable.unstreamable:
            raise InputError(f"{cause}, because {variable.unstreamable}", f"Or give it {slurm_size(base + room)}.")
        raise InputError(cause, f"Give it {slurm_size(base + room)} or more, or choose smaller chunks.")
    return 1, routes


def _available_memory() -> int:
    import psutil

    return int(psutil.virtual_memory().available)


def _ratio(route: Route) -> float:
    """Samples follow the source's own layout, since one chunk of another could mean reading all of it."""
    variable, spec = route.variable, route.last.spec
    if spec.nbytes < MIB:
        return 1.0
    own = lay_out([variable], Options(), MIB)[0].chunks
    block = ArraySpec("sample", tuple(map(min, variable.grain or own, spec.shape)), spec.dtype).chunks
    grid = grid_of(spec.shape, block)
    count, raw, stored = min(_SAMPLES, math.prod(grid)), 0, 0
    for sample in range(count):
        # Each axis is walked at its own pace, so that the samples do not lie on one diagonal.
        spots = ((sample + 0.5) / count + axis * sample * 0.618 for axis in range(len(grid)))
        region = region_of(tuple(int(spot % 1 * n) for spot, n in zip(spots, grid, strict=True)), block, spec.shape)
        shape = extent(region)
        raw += math.prod(shape) * item_bytes(spec.dtype)
        stored += len(encode_chunk(ArraySpec("sample", shape, spec.dtype, chunks=shape), variable.read(region))) + 20
    return stored / raw
