"""A domain's side on one worker: the solver, its links, and the snapshots that it writes in the background."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hpckit.domain.grid import Region, view
from hpckit.domain.output import SHARD_BYTES, Forms
from hpckit.domain.solver import Fields, Solver, Subdomain
from hpckit.domain.team import Member
from hpckit.model.errors import InputError
from hpckit.store.manifest import FileRecord
from hpckit.store.verify import open_store
from hpckit.store.writer import StoreWriter

#: In a checkpoint, these begin the names of the solver's arrays, and of the snapshots that no shard holds yet.
STATE, PENDING = "state_", "pending_"


class Resident(Member):
    solver: Solver

    def __init__(self, subdomain: Subdomain) -> None:
        self.subdomain, self.block = subdomain, subdomain.block
        self._scribe = ThreadPoolExecutor(1, "snapshots")
        self._writing: Future[None] | None = None

    def build(self, make_solver: Callable[[Subdomain], Solver]) -> None:
        self.solver = make_solver(self.subdomain)

    def apply(self, function: Callable[..., Any], *args: Any) -> Any:
        return function(self.solver, *args)

    def forms(self, method: str) -> Forms:
        """What one of the solver's methods gives."""
        forms, shape = {}, self.block.shape
        for name, array in getattr(self.solver, method)().items():
            if np.shape(array)[-len(shape) :] != shape:
                cause = f"the {method} has {name} of shape {np.shape(array)}, and the block is {shape}"
                raise InputError(cause, "Give the block's own cells, without their halo.")
            forms[name] = array.shape[: -len(shape)], array.dtype
        return forms

    def record(self, writer: StoreWriter, names: Sequence[str], stops: Sequence[int]) -> None:
        self._writer, self._stops = writer, {step: number for number, step in enumerate(stops)}
        self._records: list[FileRecord] = []
        self._specs = [writer.array(name) for name in names]
        #: The snapshots of one shard.
        self._together = max((spec.shards[0] for spec in self._specs), default=1)
        #: Buffers for a shard of each field, made when they are first needed. One set fills while the other is written.
        self._filling: Fields = {}
        self._spare: Fields = {}

    def run(self, first: int, last: int) -> NDArray[Any] | None:
        """Take steps, and the snapshots among them. Gives the solver's measurements."""
        rows = []
        for stop in sorted({last, *(step for step in self._stops if first < step < last)}):
            rows.append(self.solver.advance(first, stop))
            if (first := stop) in self._stops:
                self._take_snapshot(self._stops[stop])
        measured = [part for part in rows if part is not None]
        return np.concatenate(measured) if measured else None

    def written(self) -> list[FileRecord]:
        """The shards since the last call, once they are all on disk."""
        self._wait()
        records, self._records = self._records, []
        return records

    def write_constants(self) -> list[FileRecord]:
        return self._write(self._writer, self.solver.constants())

    def save(self, checkpoint: StoreWriter, pending: int) -> list[FileRecord]:
        arrays = {STATE + name: array for name, array in self.solver.state().items()}
        arrays |= {PENDING + name: array[:pending] for name, array in self._filling.items() if pending}
        return self._write(checkpoint, arrays)

    def restore(self, checkpoint: Path, step: int, names: Sequence[str]) -> None:
        group = open_store(checkpoint, check=False)
        self.solver.restore(step, {name: _read(group[STATE + name], self.block.region) for name in names})

    def replay(self, store: Path, prefix: str, first: int, count: int) -> None:
        """Take over snapshots from a store that may be cut otherwise."""
        group = open_store(store, check=False)
        arrays = {spec.name: group[prefix + spec.name] for spec in self._specs if count}
        for number in range(count):
            self._add(first + number, {name: _read(array, self.block.region, number) for name, array in arrays.items()})

    def hang_up(self) -> None:
        self.subdomain.halo.hang_up()

    def close(self) -> None:
        self.subdomain.halo.close()
        self._scribe.shutdown()
        if hasattr(self, "solver"):
            self.solver.close()

    def _take_snapshot(self, number: int) -> None:
        if self._together == 1:
            self._wait()
            held = self.solver.hold_snapshot()
            if held is not None:
                self._write_later({spec.name: _OneSnapshot(held[spec.name]) for spec in self._specs}, number)
                return
        self._add(number, self.solver.snapshot())

    def _add(self, number: int, snapshot: Fields) -> None:
        if self._together == 1:
            self._wait()  # a snapshot that fills a shard is too large to hold twice
        shard, slot = divmod(number, self._together)
        for spec in self._specs:
            if spec.name not in self._filling:
                before = spec.shards[: -len(self.block.shape)]
                self._filling[spec.name] = np.empty((*before, *self.block.shape), spec.dtype)
            self._filling[spec.name][slot] = snapshot[spec.name]
        if number + 1 == len(self._stops) or slot + 1 == self._together:
            self._write_later({name: buffer[: slot + 1] for name, buffer in self._filling.items()}, shard)
            if self._together > 1:
                self._filling, self._spare = self._spare, self._filling

    def _write_later(self, arrays: dict[str, Any], shard: int) -> None:
        self._wait()
        self._writing = self._scribe.submit(lambda: self._records.extend(self._write(self._writer, arrays, shard)))

    def _wait(self) -> None:
        if self._writing:
            self._writing.result()

    def _write(self, writer: StoreWriter, arrays: Fields, *shard: int) -> list[FileRecord]:
        index = self.block.index
        return [
            writer.write_shard(name, (*shard, *[0] * (array.ndim - len(index) - len(shard)), *index), array)
            for name, array in arrays.items()
        ]


@dataclass(frozen=True)
class _OneSnapshot:
    """A field that is read in boxes, with the axis of time before its own."""

    field: Any

    @property
    def shape(self) -> tuple[int, ...]:
        return (1, *self.field.shape)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def dtype(self) -> Any:
        return self.field.dtype

    def __getitem__(self, box: Region) -> NDArray[Any]:
        return np.asarray(self.field[box[1:]])[np.newaxis]


def _read(array: Any, region: Region, *before: int) -> NDArray[Any]:
    """A block of a stored array, a slab at a time: zarr holds several times what it is asked for."""
    lengths = [part.stop - part.start for part in region]
    values = np.empty((*array.shape[len(before) : -len(region)], *lengths), array.dtype)
    chunk = array.chunks[-len(region)]
    thickness = chunk * max(SHARD_BYTES * lengths[0] // (values.nbytes * chunk), 1)
    first, last = region[0].start, region[0].stop
    for start in range(first - first % thickness, last, thickness):
        top, bottom = max(start, first), min(start + thickness, last)
        own = [slice(top - first, bottom - first), *[slice(None)] * (len(region) - 1)]
        view(values, own)[...] = array[(*before, ..., slice(top, bottom), *region[1:])]
    return values
