"""What runs on each block: a `Solver` of the user's own, or the one that `Stencil` makes from a kernel."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hpckit.domain.grid import Block, Grid, Region, is_filled, rim, view
from hpckit.domain.halo import Halo
from hpckit.model.errors import InputError

#: Arrays by name. Each ends in the axes of the grid, and may have others before them.
Fields = dict[str, NDArray[Any]]


@dataclass(frozen=True)
class Subdomain:
    """One worker's block, with its links to the blocks around it. A `Domain` gives one to each solver.

    Args:
        grid: the whole grid.
        block: this worker's part of it.
        halo: `with halo.exchanging(field):` fills a padded field's halo from the neighbours.
        blocks: all the blocks of the grid.

    Example:
        def start(subdomain):
            y, x = subdomain.coordinates
            return {"heat": np.exp(-(y**2) - x**2)}
    """

    grid: Grid
    block: Block
    halo: Halo
    blocks: tuple[Block, ...] = ()

    @property
    def coordinates(self) -> tuple[NDArray[np.float64], ...]:
        """Where the block's cells lie, as one array for each axis. They broadcast to the block's shape."""
        axes = (self.grid.coordinates(axis)[part] for axis, part in enumerate(self.block.region))
        return tuple(np.meshgrid(*axes, indexing="ij", sparse=True))

    def padded(self, values: NDArray[Any]) -> NDArray[Any]:
        """The block's `values` in a halo of zeros.

        Args:
            values: an array that ends in the block's axes, or broadcasts to them.

        Example:
            heat = subdomain.padded(np.ones(subdomain.block.shape))
        """
        values, shape = np.asarray(values), self.block.shape
        before = values.shape[: max(values.ndim - len(shape), 0)]
        field = np.zeros(
            (*before, *(n + 2 * width for n, width in zip(shape, self.grid.halo, strict=True))), values.dtype
        )
        try:
            self.inside(field)[...] = values
        except ValueError:
            cause = f"an array of shape {values.shape} does not fit the block {shape}"
            raise InputError(cause, "Compute it from `subdomain.coordinates` or `subdomain.block.region`.") from None
        return field

    def inside(self, field: NDArray[Any]) -> NDArray[Any]:
        """A view of `field` without its halo.

        Args:
            field: as `padded` gives it.

        Example:
            total = subdomain.inside(heat).sum()
        """
        return view(field, (slice(width, width + n) for n, width in zip(self.block.shape, self.grid.halo, strict=True)))

    def core(self, depth: int = 1) -> Region:
        """The block's cells that `depth` steps can reach with no word from a neighbour.

        Args:
            depth: a number of steps. 0 gives the whole block.

        Example:
            edges = hpckit.rim(subdomain.core(0), subdomain.core())
        """
        faces = self.block.neighbours
        return tuple(
            slice(depth * width * ((axis, -1) in faces), length - depth * width * ((axis, 1) in faces))
            for axis, (length, width) in enumerate(zip(self.block.shape, self.grid.halo, strict=True))
        )


class Solver(ABC):
    """Holds one block's fields for as long as its `Domain` lives. Arrays go in and out without their halos.

    Example:
        class Decay(hpckit.Solver):
            def __init__(self, subdomain):
                self.u = np.ones(subdomain.block.shape)

            def advance(self, first, last):
                self.u *= 0.99 ** (last - first)

            def state(self):
                return {"u": self.u}

            def restore(self, step, state):
                self.u = state["u"]
    """

    @abstractmethod
    def advance(self, first: int, last: int) -> NDArray[Any] | None:
        """Take the steps from `first` up to `last`. For a `Series`, give one row of measurements a step.

        Args:
            first: the steps that were taken so far.
            last: the steps that will have been taken.

        Example:
            return np.array([self.step() for _ in range(first, last)])
        """

    @abstractmethod
    def state(self) -> Fields:
        """All that a checkpoint must hold.

        Example:
            return {"u": self.subdomain.inside(self.u)}
        """

    @abstractmethod
    def restore(self, step: int, state: Fields) -> None:
        """Go on from a checkpoint, which may come from other blocks.

        Args:
            step: the steps that had been taken.
            state: this block's part of what `state` gave.

        Example:
            self.u = self.subdomain.padded(state["u"])
        """

    def snapshot(self) -> Fields:
        """What the output shows of this moment. It is copied at once, so views will do.

        Example:
            return {"speed": np.hypot(self.u, self.v)}
        """
        return self.state()

    def hold_snapshot(self) -> Mapping[str, Any] | None:
        """For fields on a GPU: keep a copy of the snapshot there, so that it is fetched while the steps go on.

        Each field needs a `shape`, a `dtype`, and `field[box]` must give NumPy's array of a tuple of slices. Another
        thread reads them chunk by chunk, and is through before the next call. None has `snapshot` copied instead.

        Example:
            return {"u": ChunksOf(self.u.copy())}
        """
        return None

    def constants(self) -> Fields:
        """What the output holds once.

        Example:
            return {"density": self.density}
        """
        return {}

    def close(self) -> None:  # noqa: B027
        """Free what memory management does not, such as threads.

        Example:
            self.pool.shutdown()
        """


@dataclass(frozen=True)
class Stencil:
    """A solver from plain functions.

    Args:
        start: `start(subdomain)` gives the fields at step 0. Each keeps its type, so give floats as floats.
        kernel: `kernel(old, new)` fills `new` from `old`, for some box of cells. `new` holds views of just that box,
            and `old` of the box with a halo. Beyond an edge that is not periodic, `old` is 0. A field that the kernel
            leaves alone stays as it is.
        show: `show(fields)` turns a block's fields into a snapshot.

    Example:
        def smooth(old, new):
            new["u"][...] = (old["u"][:-2] + old["u"][2:]) / 2

        stencil = hpckit.Stencil(lambda subdomain: {"u": np.sin(subdomain.coordinates[0])}, smooth)
    """

    start: Callable[[Subdomain], Fields]
    kernel: Callable[[Fields, Fields], object]
    show: Callable[[Fields], Fields] | None = None

    def __call__(self, subdomain: Subdomain) -> Solver:
        return _StencilSolver(self, subdomain)


class _StencilSolver(Solver):
    old: Fields
    new: Fields

    def __init__(self, stencil: Stencil, subdomain: Subdomain) -> None:
        self.stencil, self.subdomain = stencil, subdomain
        if not isinstance(fields := stencil.start(subdomain), Mapping) or not fields:
            raise InputError(f"`start` gave a {type(fields).__name__}", "Give arrays by name, as in {'u': array}.")
        self.restore(0, fields)

    def advance(self, first: int, last: int) -> None:
        core = self.subdomain.core()
        edges = rim(self.subdomain.core(0), core)
        for _ in range(first, last):
            with self.subdomain.halo.exchanging(*self.old.values()):
                if is_filled(core):
                    self._update(core)
            for box in edges:
                self._update(box)
            self.old, self.new = self.new, self.old

    def state(self) -> Fields:
        return {name: self.subdomain.inside(field) for name, field in self.old.items()}

    def restore(self, step: int, state: Fields) -> None:
        self.old = {name: self.subdomain.padded(values) for name, values in state.items()}
        self.new = {name: field.copy() for name, field in self.old.items()}

    def snapshot(self) -> Fields:
        return self.stencil.show(self.state()) if self.stencil.show else self.state()

    def _update(self, box: Region) -> None:
        around = [slice(part.start, part.stop + 2 * n) for part, n in zip(box, self.subdomain.grid.halo, strict=True)]
        old = {name: view(field, around) for name, field in self.old.items()}
        for part in old.values():
            part.flags.writeable = False
        new = {name: view(self.subdomain.inside(field), box) for name, field in self.new.items()}
        returned = self.stencil.kernel(old, given := dict(new))
        for name, part in new.items():
            if given[name] is not part:  # the kernel wrote new[name] = ..., not new[name][...] = ...
                part[...] = given[name]
            if isinstance(returned, Mapping) and _is_other_field(returned.get(name), part):
                cause = f"the kernel returns new values of {name}, and what it returns is not used"
                raise InputError(cause, f"Write them: new[{name!r}][...] = values.")


def _is_other_field(values: object, field: NDArray[Any]) -> bool:
    if not isinstance(values, np.ndarray) or values.shape != field.shape:
        return False
    return not np.array_equal(values.astype(field.dtype), field, equal_nan=True)
