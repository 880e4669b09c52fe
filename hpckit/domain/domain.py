"""`Domain`: a grid that lives on a step's workers, one block on each."""

from __future__ import annotations

import math
import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from hpckit.domain.cutting import cut
from hpckit.domain.grid import Grid, view
from hpckit.domain.halo import TIMEOUT
from hpckit.domain.output import SHARD_BYTES, Output
from hpckit.domain.resident import Resident
from hpckit.domain.run import Run
from hpckit.domain.solver import Solver, Subdomain
from hpckit.domain.team import Team, Worker, find_workers
from hpckit.model.errors import InputError
from hpckit.model.units import human_size, plural
from hpckit.shim.context import Context


class Domain:
    """`build(subdomain)` makes the solver of each block: on the workers of `ctx.client`, or else in this process.

    With `bytes_per_cell`, a grid that the workers cannot hold is refused before anything is built. A neighbour that
    lives but is silent for `timeout` seconds is an error.
    """

    def __init__(
        self,
        grid: Grid,
        build: Callable[[Subdomain], Solver],
        ctx: Context | None = None,
        *,
        bytes_per_cell: float = 0,
        timeout: float = TIMEOUT,
    ) -> None:
        self.grid, self.ctx, self.step = grid, ctx or Context(), 0
        self._workers = find_workers(self.ctx)
        self.cut = cut(grid, [worker.place for worker in self._workers])
        used = [self._workers[block.rank] for block in self.cut.blocks]
        if bytes_per_cell:
            self._check_memory(bytes_per_cell, used)
        pairs = zip(used, self.cut.blocks, strict=True)
        makers = {worker.address: partial(Resident, grid, block, worker.host, timeout) for worker, block in pairs}
        self._team = Team(self.ctx.client, makers)
        try:
            addresses = zip((block.rank for block in self.cut.blocks), self._team.each(Resident.addresses), strict=True)
            self._team.each(Resident.join, dict(addresses), os.urandom(32), build)
        except BaseException:
            self.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __str__(self) -> str:
        shape, counts = (" x ".join(map(str, numbers)) for numbers in (self.grid.shape, self.cut.counts))
        if len(self.cut.blocks) == len(self._workers) == 1:
            return f"{shape} cells in one block"
        *switches, nodes, total = self.cut.traffic
        text = f"{shape} cells in {counts} blocks; an exchange moves {total:,} cells, {nodes:,} between nodes"
        text += f" and {switches[-1]:,} between switches" if switches else ""
        idle = len(self._workers) - len(self.cut.blocks)
        return f"{text}; the grid is too small to share with {plural(idle, 'more worker')}" if idle else text

    def run(self, steps: int, output: Output | str | os.PathLike[str], *, checkpoint_every: float = 1800) -> Path:
        """Take `steps` steps from the start, and write a store.

        It saves a checkpoint every `checkpoint_every` seconds, and saves and pauses when the step is told to stop
        soon. Called again after either, with any number of workers, it goes on from there.
        """
        output = output if isinstance(output, Output) else Output(output)
        for name, value, least in (("steps", steps, 1), ("every", output.every or 0, 0)):
            if not isinstance(value, int) or value < least:
                raise InputError(f"{name} is {value!r}", f"Give a whole number, {least} or more.")
        if self.step:
            raise InputError(f"this domain is at step {self.step}, and a run starts from 0", "Make a new Domain.")
        self.step = steps
        return Run(self.ctx, self._team, self.grid, self.cut, steps, output).carry_out(checkpoint_every)

    def advance(self, steps: int) -> list[NDArray[Any] | None]:
        """Take more steps and write nothing, for a loop of your own. Gives each block's measurements."""
        first, self.step = self.step, self.step + steps
        return self.each(lambda solver: solver.advance(first, first + steps))

    def each(self, function: Callable[..., Any], *args: Any) -> list[Any]:
        """Call `function(solver, *args)` on every block at once. The results are in the order of `cut.blocks`."""
        return self._team.each(Resident.apply, function, *args)

    def gather(self, name: str) -> NDArray[Any]:
        """One field of the present snapshot, whole and in this process's memory."""
        parts = self.each(lambda solver: solver.snapshot()[name])
        whole = np.empty((*parts[0].shape[: -len(self.grid.shape)], *self.grid.shape), parts[0].dtype)
        for block, part in zip(self.cut.blocks, parts, strict=True):
            view(whole, block.region)[...] = part
        return whole

    def close(self) -> None:
        self._team.close()

    def _check_memory(self, bytes_per_cell: float, workers: list[Worker]) -> None:
        cells = math.prod(length + 2 * width for length, width in zip(self.cut.block, self.grid.halo, strict=True))
        needed, tightest = int(cells * bytes_per_cell) + 2 * SHARD_BYTES, min(workers, key=lambda w: w.memory)
        if needed > tightest.memory:
            cause = (
                f"{' x '.join(map(str, self.grid.shape))} cells on {plural(len(workers), 'worker')} need"
                f" {human_size(needed)} each, and one on {tightest.place[-1]} has {human_size(max(tightest.memory, 0))}"
            )
            raise InputError(cause, "Ask for more `memory` or more workers, or use a coarser grid.")
