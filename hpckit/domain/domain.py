"""`Domain`: a grid that lives on a step's workers or ranks, one block on each."""

from __future__ import annotations

import math
import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, Self, cast

import numpy as np
from numpy.typing import NDArray

from hpckit.domain.cutting import cut
from hpckit.domain.grid import Block, Grid, view
from hpckit.domain.halo import TIMEOUT
from hpckit.domain.link import Address
from hpckit.domain.mpi_team import MpiTeam, find_ranks, mpi_world
from hpckit.domain.output import SHARD_BYTES, Output
from hpckit.domain.resident import Resident
from hpckit.domain.run import Run
from hpckit.domain.sockets import SocketHalo
from hpckit.domain.solver import Solver, Subdomain
from hpckit.domain.team import DaskTeam, Team, Worker, find_workers
from hpckit.model.errors import InputError
from hpckit.model.units import human_size, plural
from hpckit.shim.context import Context


class Domain:
    """A grid in blocks: on the workers of `ctx.client`, on the ranks of a `launch: ranks` step, or in this process.

    Under `launch: ranks` every rank makes the same calls and gets the same results, and halos travel by MPI.

    Args:
        grid: the cells.
        build: makes the solver of one block from its `Subdomain`: a `Stencil`, or a subclass of `Solver`.
        ctx: the step's context. Without one, the whole grid is in this process.
        bytes_per_cell: the memory that a solver needs. A grid that does not fit is refused before anything is built.
        timeout: seconds after which a neighbour that lives but is silent is an error.

    Example:
        with hpckit.Domain(grid, hpckit.Stencil(start, diffuse), ctx) as domain:
            domain.run(100, hpckit.Output("heat.zarr", every=10))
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
        self._is_one_of_many = ctx is None and Context.current().world_size > 1
        world = mpi_world(self.ctx) if self.ctx.client is None and self.ctx.world_size > 1 else None
        self._workers = find_ranks(world) if world else find_workers(self.ctx)
        self.cut = cut(grid, [worker.place for worker in self._workers])
        used = [self._workers[block.rank] for block in self.cut.blocks]
        if bytes_per_cell:
            self._check_memory(bytes_per_cell, used)
        self._team: Team[Resident]
        if world:
            self._team = MpiTeam(world, partial(_on_rank, grid, self.cut.blocks, timeout), timeout)
        else:
            makers = {
                worker.address: partial(_on_worker, grid, self.cut.blocks, timeout, block, worker.host)
                for worker, block in zip(used, self.cut.blocks, strict=True)
            }
            self._team = DaskTeam(self.ctx.client, makers)
        try:
            if not world:
                addresses = dict(self._team.each(_addresses))
                self._team.each(_connect, addresses, os.urandom(32))
            self._team.each(Resident.build, build)
        except BaseException:
            self._team.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind:
            self._team.close()  # the other ranks may never come to close it
        else:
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
        """Take steps from the start, and write a store. Gives its path.

        It saves and pauses when the step is told to stop soon. Called again after that or after a crash, with any
        number of workers, it goes on from the last checkpoint.

        Args:
            steps: how many.
            output: what is written, or just the store's path.
            checkpoint_every: seconds between two checkpoints.

        Example:
            domain.run(1000, hpckit.Output(out, every=50), checkpoint_every=600)
        """
        output = output if isinstance(output, Output) else Output(output)
        for name, value, least in (("steps", steps, 1), ("every", output.every or 0, 0)):
            if not isinstance(value, int) or value < least:
                raise InputError(f"{name} is {value!r}", f"Give a whole number, {least} or more.")
        if self.step:
            raise InputError(f"this domain is at step {self.step}, and a run starts from 0", "Make a new Domain.")
        self._team.agree_on(f"run({steps})")
        if self._is_one_of_many:
            print("note: this Domain was given no `ctx`, so each of the step's processes runs the whole grid")
        self.step = steps
        run = partial(Run, self.ctx, self._team, self.grid, self.cut, steps, output)
        return self._team.lead(lambda: run().carry_out(checkpoint_every))

    def advance(self, steps: int) -> list[NDArray[Any] | None]:
        """Take more steps and write nothing, for a loop of your own. Gives each block's measurements.

        Args:
            steps: how many.

        Example:
            while max(domain.each(lambda solver: solver.residual)) > 1e-6:
                domain.advance(100)
        """
        first, self.step = self.step, self.step + steps
        self._team.agree_on(f"advance({steps})")
        return self._team.each(Resident.apply, lambda solver: solver.advance(first, first + steps))

    def each(self, function: Callable[..., Any], *args: Any) -> list[Any]:
        """Call `function(solver, *args)` on every block at once. The results are in the order of `cut.blocks`.

        Args:
            function: it runs where the block lives.
            args: further arguments for it.

        Example:
            hottest = max(domain.each(lambda solver: solver.state()["heat"].max()))
        """
        self._team.agree_on("each")
        return self._team.each(Resident.apply, function, *args)

    def gather(self, name: str) -> NDArray[Any]:
        """One field of the present snapshot, whole and in this process's memory.

        Args:
            name: the field.

        Example:
            plt.imshow(domain.gather("heat"))
        """
        self._team.agree_on("gather")
        parts = self._team.each(Resident.apply, lambda solver: np.asarray(solver.snapshot()[name]))
        whole = np.empty((*parts[0].shape[: -len(self.grid.shape)], *self.grid.shape), parts[0].dtype)
        for block, part in zip(self.cut.blocks, parts, strict=True):
            view(whole, block.region)[...] = part
        return whole

    def close(self) -> None:
        """Free the blocks. A `with` statement does this at its end.

        Example:
            domain.close()
        """
        try:
            self._team.agree_on("close")
        finally:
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


def _on_rank(grid: Grid, blocks: tuple[Block, ...], timeout: float, communicator: Any) -> Resident | None:
    from hpckit.domain.mpi_halo import MpiHalo

    for block in blocks:
        if block.rank == communicator.rank:
            return Resident(Subdomain(grid, block, MpiHalo(grid, block, communicator, timeout), blocks))
    return None


def _on_worker(grid: Grid, blocks: tuple[Block, ...], timeout: float, block: Block, host: str) -> Resident:
    return Resident(Subdomain(grid, block, SocketHalo(grid, block, host, timeout), blocks))


def _addresses(resident: Resident) -> tuple[int, dict[int, Address]]:
    return resident.block.rank, cast(SocketHalo, resident.subdomain.halo).addresses


def _connect(resident: Resident, addresses: dict[int, dict[int, Address]], secret: bytes) -> None:
    cast(SocketHalo, resident.subdomain.halo).connect(addresses, secret)
