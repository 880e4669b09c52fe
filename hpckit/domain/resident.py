"""A domain's side on one worker: the solver, its links, and the snapshots that it writes in the background."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hpckit.domain.grid import Block, Grid
from hpckit.domain.halo import Halo
from hpckit.domain.link import Address
from hpckit.domain.output import Forms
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

    def __init__(self, grid: Grid, block: Block, host: str, timeout: float) -> None:
        self.block = block
        self.subdomain = Subdomain(grid, block, Halo(grid, block, host, timeout))
        self._scribe = ThreadPoolExecutor(1, "snapshots")
        self._writing: Future[None] | None = None

    def addresses(self) -> dict[int, Address]:
        return self.subdomain.halo.addresses

    def join(
        self, addresses: Mapping[int, Mapping[int, Address]], secret: bytes, build: Callable[[Subdomain], Solver]
    ) -> None:
        self.subdomain.halo.connect(addresses, secret)
        self.solver = build(self.subdomain)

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
        """Snapshots fill one set of buffers while the other is written."""
        self._writer, self._stops = writer, {step: number for number, step in enumerate(stops)}
        self._records: list[FileRecord] = []
        specs, axes = [writer.array(name) for name in names], len(self.block.shape)
        self._filling, self._spare = (
            {spec.name: np.zeros((*spec.shards[:-axes], *self.block.shape), spec.dtype) for spec in specs}
            for _ in range(2)
        )

    def run(self, first: int, last: int) -> NDArray[Any] | None:
        """Take steps, and the snapshots among them. Gives the solver's measurements."""
        rows = []
        for stop in sorted({last, *(step for step in self._stops if first < step < last)}):
            rows.append(self.solver.advance(first, stop))
            if (first := stop) in self._stops:
                self._add(self._stops[stop], self.solver.snapshot())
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
        self.solver.restore(step, {name: group[STATE + name][(..., *self.block.region)] for name in names})

    def replay(self, store: Path, prefix: str, first: int, count: int) -> None:
        """Take over snapshots from a store that may be cut otherwise."""
        group = open_store(store, check=False)
        arrays = {name: group[prefix + name] for name in self._filling if count}
        for number in range(count):
            self._add(
                first + number, {name: array[(number, ..., *self.block.region)] for name, array in arrays.items()}
            )

    def hang_up(self) -> None:
        self.subdomain.halo.hang_up()

    def close(self) -> None:
        self.subdomain.halo.close()
        self._scribe.shutdown()
        if hasattr(self, "solver"):
            self.solver.close()

    def _add(self, number: int, snapshot: Fields) -> None:
        for name, buffer in self._filling.items():
            buffer[number % len(buffer)] = snapshot[name]
        shard, slot = divmod(number, max(map(len, self._filling.values()), default=1))
        if number + 1 == len(self._stops) or all(slot + 1 == len(buffer) for buffer in self._filling.values()):
            self._wait()
            full = {name: buffer[: slot + 1] for name, buffer in self._filling.items()}
            self._writing = self._scribe.submit(lambda: self._records.extend(self._write(self._writer, full, shard)))
            self._filling, self._spare = self._spare, self._filling

    def _wait(self) -> None:
        if self._writing:
            self._writing.result()

    def _write(self, writer: StoreWriter, arrays: Fields, *shard: int) -> list[FileRecord]:
        index = self.block.index
        return [
            writer.write_shard(name, (*shard, *[0] * (array.ndim - len(index) - len(shard)), *index), array)
            for name, array in arrays.items()
        ]
