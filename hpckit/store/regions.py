"""A writer for simulations: any process writes any region, and arrays grow along time.

What a process writes is kept as *parts*: files of its own, one for each shard that the region touches. So no file ever
has two writers. At the end a part that fills its shard becomes that shard as it is, and other parts are merged.
"""

from __future__ import annotations

import json
import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from types import TracebackType
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from hpckit.model.errors import InputError, StoreError
from hpckit.store import durable
from hpckit.store.codec import encode_shard
from hpckit.store.layout import (
    ArraySpec,
    Index,
    Region,
    blocks_under,
    cut,
    describe,
    extent,
    find_hole,
    overlap,
    region_at,
    within,
)
from hpckit.store.manifest import FileRecord, digest
from hpckit.store.parallel import default_threads, each
from hpckit.store.sources.chunks import read_shard_file
from hpckit.store.verify import problem_of
from hpckit.store.writer import StoreWriter, check_type

#: A growing array is laid out as if it had this many steps, which bounds what an appender holds back.
_STEPS = 1024
_ENDLESS = 2**62


@dataclass(frozen=True)
class _Part:
    """Its file's name says all this, so that one rename publishes both."""

    file: Path
    array: int
    region: Region
    #: How often the writer had been resumed. A later part replaces an earlier one.
    round: int
    size: int
    checksum: str

    @classmethod
    def named(cls, file: Path) -> _Part:
        array, spans, number, size, checksum = file.name.split("_")
        region = tuple(slice(*map(int, span.split("-"))) for span in spans.split(",") if span)
        return cls(file, int(array), region, int(number), int(size), checksum)


class RegionWriter:
    """Writes a store from many processes, which exchange nothing.

    Every process builds the same one, or is sent it. One calls `begin`, then all write, then one calls `publish`.

    Args:
        path: the store's path.
        arrays: its arrays. One whose first length is 0 grows along that axis, to the last step that is written.
        groups: the attributes of each group; the root is "".
        overwrite: replace a store that exists, once the new one is whole.

    Example:
        writer = hpckit.RegionWriter("run.zarr", [hpckit.ArraySpec("u", (8, 64), np.dtype("f4"))])
        writer.begin()
        writer.write("u", np.ones((8, 64), "f4"))
        writer.publish()
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        arrays: Sequence[ArraySpec],
        groups: Mapping[str, Mapping[str, Any]] | None = None,
        *,
        overwrite: bool = False,
    ) -> None:
        self._growing = {spec.name for spec in arrays if spec.shape[:1] == (0,)}
        specs = [_endless(spec) if spec.name in self._growing else spec for spec in arrays]
        identity = digest([(spec.name, spec.shape, spec.dtype.str, spec.chunks, spec.shards) for spec in specs])
        self._writer = StoreWriter(Path(path), specs, groups or {}, None, overwrite, identity)
        self._work = self._writer.journal.work

    @property
    def path(self) -> Path:
        """Where the store will lie."""
        return self._writer.path

    def array(self, name: str) -> ArraySpec:
        """One of its arrays, with the chunks and shards that were chosen.

        Args:
            name: the array's.

        Example:
            print(writer.array("u").shards)
        """
        return self._writer.array(name)

    def begin(self, resume: bool = False) -> None:
        """Start the store. One process calls this, before any writes.

        Args:
            resume: keep what was written before, and let it be written over, as after a checkpoint.

        Example:
            writer.begin(resume=first_step > 0)
        """
        with durable.writing(self.path):
            self._writer.check()
            if resume and not self._writer.journal.resumable():
                cause = "there is no unfinished store with these arrays to go on with"
                raise StoreError(cause, "Begin afresh, or give the arrays that it was begun with.", str(self.path))
            if not resume:
                self._writer.journal.clear()
            number = self._round() + 1 if resume else 0
            self._writer.begin()
            durable.write_file(self._work, "round.json", [json.dumps(number).encode()])

    def write(self, name: str, data: ArrayLike, start: Sequence[int] | None = None) -> None:
        """Put values into an array. They are on disk when this returns.

        Args:
            name: the array's.
            data: the values, with as many axes as the array.
            start: where their corner lies; by default at the array's own.

        Example:
            writer.write("u", own_rows, (4 * rank, 0))
        """
        spec, values = self.array(name), np.asanyarray(data)
        region = self._place(spec, values, start)
        with durable.writing(self.path):
            number, position = self._round(), [array.name for array in self._writer.arrays].index(name)
            for index in blocks_under(region, spec.shards):
                own = overlap(spec.region(index), region)
                pieces = encode_shard(spec, index, [own], lambda part: cut(values, within(part, region)))
                written = durable.write_unsynced(
                    self._work, f"parts/{position}.{index[0] if index else 0}/part", pieces
                )
                spans = ",".join(f"{part.start}-{part.stop}" for part in own)
                label = f"{position}_{spans}_{number}_{written.record.size}_{written.record.checksum}"
                try:
                    written.sync()
                    written.rename(written.target.with_name(label))
                finally:
                    written.discard()
                durable.sync_folder(written.target.parent)

    def appender(self, name: str, start: Sequence[int] | None = None) -> Appender:
        """Something to `append` steps to, along the first axis. It holds them back until they fill a shard's length.

        Its `flush`, or the end of its `with`, writes the rest.

        Args:
            name: the array's.
            start: the first step, and then this process's corner in space.

        Example:
            with writer.appender("pressure", (0, 16 * rank, 0)) as out:
                for field in fields:
                    out.append(field)
        """
        spec = self.array(name)
        if not spec.shape:
            raise InputError(f"{name} has no axis to append along", "Use `write`.")
        return Appender(self, spec, tuple(start or (0,) * len(spec.shape)))

    def publish(self) -> Path:
        """Give the store its name, once all processes have written, and return its path.

        It refuses a store with a hole, or one in which two processes wrote different values to one place.

        Example:
            group = hpckit.open_store(writer.publish())
        """
        with durable.writing(self.path):
            self._round()
            parts = [_Part.named(file) for file in self._work.glob("parts/*/[0-9]*")]
            writer = replace(self._writer, arrays=self._grown(parts))
            shards: dict[tuple[int, Index], list[_Part]] = defaultdict(list)
            for part in sorted(parts, key=lambda part: part.round):
                shards[part.array, next(blocks_under(part.region, writer.arrays[part.array].shards))].append(part)
            jobs = [(s, i, shards[n, i]) for n, s in enumerate(writer.arrays) for i in s.shard_indices()]
            for spec, index, own in jobs:
                if (hole := find_hole(spec.region(index), [part.region for part in own])) is not None:
                    remedy = "Let every process close its appender before publishing."
                    raise StoreError(f"{describe(spec.name, hole)} was never written", remedy, str(self.path))
            return writer.publish(list(each(lambda job: _settle(writer, *job), jobs, default_threads())))

    def _grown(self, parts: Sequence[_Part]) -> list[ArraySpec]:
        """Arrays that share their first dimension end together."""
        specs, steps = self._writer.arrays, defaultdict[str, int](int)

        def clock(spec: ArraySpec) -> str:
            return spec.name if spec.dims[0] == "dim_0" else f"/{spec.dims[0]}"

        for part in parts:
            if (spec := specs[part.array]).name in self._growing:
                steps[clock(spec)] = max(steps[clock(spec)], part.region[0].stop)
        return [replace(s, shape=(steps[clock(s)], *s.shape[1:])) if s.name in self._growing else s for s in specs]

    def _place(self, spec: ArraySpec, values: NDArray[Any], start: Sequence[int] | None) -> Region:
        corner = tuple(map(int, (0,) * values.ndim if start is None else start))
        fits = len(corner) == values.ndim == len(spec.shape)
        if not fits or not all(0 <= a <= n - m for a, m, n in zip(corner, values.shape, spec.shape, strict=True)):
            shape = ("any", *spec.shape[1:]) if spec.name in self._growing else spec.shape
            cause = f"data of shape {values.shape} at {corner} does not lie within {spec.name}"
            raise InputError(cause, f"Its shape is ({', '.join(map(str, shape))}).")
        check_type(spec, values)
        return region_at(corner, values.shape)

    def _round(self) -> int:
        if not self._writer.journal.resumable():
            remedy = "Call `begin` in one process before any writes, and give all of them the same arrays."
            raise StoreError("no store with these arrays has been begun", remedy, str(self.path))
        file = self._work / "round.json"
        return int(json.loads(file.read_bytes())) if file.exists() else 0


class Appender:
    """Holds steps back until they reach the end of a shard. Use it in a `with`, and `flush` it at a checkpoint."""

    def __init__(self, writer: RegionWriter, spec: ArraySpec, start: tuple[int, ...]) -> None:
        self._writer, self._spec, self._start = writer, spec, start
        self._held: NDArray[Any] | None = None
        self._count = 0

    def append(self, step: ArrayLike) -> None:
        values, depth = np.asanyarray(step), self._spec.shards[0]
        self._writer._place(self._spec, values[None], (self._start[0] + self._count, *self._start[1:]))
        if self._held is None:
            self._held = np.empty((depth, *values.shape), self._spec.dtype)
        if values.shape != self._held.shape[1:]:
            cause = f"this step of {self._spec.name} has the shape {values.shape}, and the first {self._held.shape[1:]}"
            raise InputError(cause, "Use an appender for each region.")
        self._held[self._count, ...] = values
        self._count += 1
        if (self._start[0] + self._count) % depth == 0:
            self.flush()

    def flush(self) -> None:
        if self._held is not None and self._count:
            self._writer.write(self._spec.name, self._held[: self._count], self._start)
            self._start, self._count = (self._start[0] + self._count, *self._start[1:]), 0

    def __enter__(self) -> Appender:
        return self

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None) -> None:
        # A pause is no Exception, and the steps before it must be kept.
        if not isinstance(error, Exception):
            self.flush()


def _endless(spec: ArraySpec) -> ArraySpec:
    """A layout that was chosen for no steps at all is one step deep, so it is chosen again. A given one stays."""
    bare = ArraySpec(spec.name, spec.shape, spec.dtype)
    if (spec.chunks, spec.shards) == (bare.chunks, bare.shards):
        spec = replace(spec, shape=(_STEPS, *spec.shape[1:]), chunks=(), shards=())
    return replace(spec, shape=(_ENDLESS, *spec.shape[1:]))


def _settle(writer: StoreWriter, spec: ArraySpec, index: Index, parts: Sequence[_Part]) -> FileRecord:
    """The parts stay until the store is published, so that publishing can be cut short and done again."""
    region, key, last = spec.region(index), spec.key(index), parts[-1]
    for part in parts:
        if problem := problem_of(part.file, FileRecord(key, part.size, part.checksum), checksums=False):
            cause = f"what was written to {describe(spec.name, part.region)} is {problem} now"
            raise StoreError(cause, f"Remove {part.file}, and write that region again.", str(writer.path))
    if last.region != region or sum(part.round == last.round for part in parts) > 1:
        return writer.write_shard(spec.name, index, _merge(writer, spec, region, parts))
    durable.link_or_copy(last.file, writer.draft / key)
    return FileRecord(key, last.size, last.checksum)


def _merge(writer: StoreWriter, spec: ArraySpec, region: Region, parts: Sequence[_Part]) -> NDArray[Any]:
    """The latest round goes first, and an element keeps the first value that it gets."""
    out = np.zeros(extent(region), spec.dtype)
    rounds = np.full(extent(region), -1, np.int16)
    for part in reversed(parts):
        try:
            values = read_shard_file(spec, part.file, part.region)
        except ValueError as error:
            remedy = f"Remove it, and write {describe(spec.name, part.region)} again."
            raise StoreError(str(error), remedy, str(writer.path)) from None
        place, when = cut(out, within(part.region, region)), cut(rounds, within(part.region, region))
        # NaN equals nothing, not even the NaN that was written before it.
        if (twice := when == part.round).any() and (
            clash := twice & (place != values) & ((place == place) | (values == values))
        ).any():
            spots = zip(part.region, np.argwhere(clash).T, strict=True)
            box = tuple(slice(axis.start + found.min(), axis.start + found.max() + 1) for axis, found in spots)
            cause = f"{describe(spec.name, box)} was written twice, with different values"
            raise StoreError(cause, "Give each region to one process.", str(writer.path))
        np.copyto(place, values, where=when < 0)
        np.copyto(when, part.round, where=when < 0)
    return out
