"""Carries out a pass: reads tiles, and writes the shards that are not there yet."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from hpckit.store.codec import Read, encode_chunks, encode_shard
from hpckit.store.draft import Draft
from hpckit.store.durable import Unsynced, write_unsynced
from hpckit.store.layout import Index, Region, blocks_under, extent, item_bytes, overlap, region_of, split, within
from hpckit.store.locations import reading
from hpckit.store.manifest import FileRecord
from hpckit.store.parallel import Crew
from hpckit.store.routes import Pass
from hpckit.store.tail import next_version
from hpckit.store.verify import problem_of

#: Syncs are left for later only up to this many, because each keeps a file open.
_OPEN_FILES = 16


@dataclass(frozen=True)
class Copy:
    """A pass, with its input. `origin` names that in an error."""

    plan: Pass
    read: Read
    origin: str
    #: A store's shards that the pass adds chunks to, by key.
    tails: Mapping[str, Path] = field(default_factory=dict)

    def tile(self, region: Region) -> NDArray[Any]:
        with reading(self.origin):
            return self.read(region)

    def write(self, folder: Path, index: Index, read: Read | None = None, pad_with_zeros: bool = False) -> Unsynced:
        spec, key = self.plan.spec, self.plan.spec.key(index)
        tiles = split(overlap(spec.region(index), self.plan.region), self.plan.tile)
        if key in self.tails:
            pieces = next_version(spec, self.tails[key], encode_chunks(spec, index, tiles, read or self.tile))
        else:
            pieces = encode_shard(spec, index, tiles, read or self.tile, pad_with_zeros)
        return write_unsynced(folder, key, pieces)


@dataclass(frozen=True)
class _Job:
    draft: Draft
    copies: Sequence[Copy]


def copy_all(
    draft: Draft, copies: Sequence[Copy], kept: dict[str, FileRecord], crew: Crew, advance: Callable[[int], None]
) -> None:
    """Write every shard that is not in `kept`, and add it there. `advance` is told of bytes, before compression."""
    blocks = ((number, *block) for number, copy in enumerate(copies) for block in _blocks(copy.plan, kept))
    with contextlib.closing(crew.run(_write_block, _commit_block, _Job(draft, copies), blocks)) as results:
        for records, size in results:
            kept.update((record.key, record) for record in records)
            advance(size)


def missing_bytes(plan: Pass, kept: dict[str, FileRecord]) -> int:
    return sum(_size(plan, shards) for _, shards in _blocks(plan, kept))


def intact(draft: Draft, records: Sequence[FileRecord], crew: Crew) -> dict[str, FileRecord]:
    """Those of an earlier attempt's files that still have their checksums."""
    checked = crew.run(_check, _as_is, draft.folder, records) if records else ()
    return {record.key: record for record in checked if record}


def _check(folder: Path, record: FileRecord) -> FileRecord | None:
    return None if problem_of(folder / record.key, record) else record


def _as_is(_: Path, record: FileRecord | None) -> FileRecord | None:
    return record


def _blocks(plan: Pass, kept: dict[str, FileRecord]) -> Iterator[tuple[Region, list[Index]]]:
    spec = plan.spec
    for index in blocks_under(plan.region, plan.block):
        region = overlap(region_of(index, plan.block, spec.shape), plan.region)
        if shards := [shard for shard in blocks_under(region, spec.shards) if spec.key(shard) not in kept]:
            yield region, shards


def _size(plan: Pass, shards: Sequence[Index]) -> int:
    regions = (overlap(plan.spec.region(shard), plan.region) for shard in shards)
    return sum(math.prod(extent(region)) for region in regions) * item_bytes(plan.spec.dtype)


def _write_block(job: _Job, block: tuple[int, Region, list[Index]]) -> tuple[list[FileRecord], list[Unsynced], int]:
    number, region, shards = block
    copy = job.copies[number]
    data = copy.tile(region) if copy.plan.block != copy.plan.spec.shards else None
    read = None if data is None else lambda part: data[within(part, region)]
    records: list[FileRecord] = []
    unsynced: list[Unsynced] = []
    try:
        for shard in shards:
            unsynced.append(copy.write(job.draft.folder, shard, read))
            if len(unsynced) > _OPEN_FILES:
                records.append(job.draft.commit(unsynced.pop(0)))
    except BaseException:
        _discard(unsynced)
        raise
    return records, unsynced, _size(copy.plan, shards)


def _commit_block(job: _Job, result: tuple[list[FileRecord], list[Unsynced], int]) -> tuple[list[FileRecord], int]:
    records, unsynced, size = result
    try:
        return [*records, *map(job.draft.commit, unsynced)], size
    finally:
        _discard(unsynced)


def _discard(unsynced: Sequence[Unsynced]) -> None:
    """Each of them, even if one cannot be."""
    with contextlib.ExitStack() as stack:
        for written in unsynced:
            stack.callback(written.discard)
