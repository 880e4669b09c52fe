"""Drives a domain's steps from the driver: snapshots, progress, checkpoints, and going on from one."""

from __future__ import annotations

import hashlib
import time
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hpckit.domain import checkpoint as saving
from hpckit.domain.checkpoint import Checkpoint
from hpckit.domain.cutting import Cut
from hpckit.domain.grid import Grid
from hpckit.domain.output import Output, block_spec, output_writer, snapshots_per_shard
from hpckit.domain.resident import PENDING, STATE, Resident
from hpckit.domain.team import Team
from hpckit.model.errors import InputError
from hpckit.shim.context import Context
from hpckit.store.layout import ArraySpec
from hpckit.store.manifest import FileRecord
from hpckit.store.verify import open_store

#: The workers go on alone for about this many seconds, so that hearing from them costs next to nothing.
STRETCH = 0.6
_FIRST_STRETCH = 8


class Run:
    def __init__(self, ctx: Context, team: Team[Resident], grid: Grid, cut: Cut, steps: int, output: Output) -> None:
        self.ctx, self.team, self.grid, self.cut, self.steps, self.output = ctx, team, grid, cut, steps, output
        self.stops = output.stops(steps)
        self.shown = team.each(Resident.forms, "snapshot")[0] if self.stops else {}
        constants = team.each(Resident.forms, "constants")[0]
        self.together = snapshots_per_shard(self.shown, cut.block, len(self.stops))
        blocked = self._snapshot_specs("", len(self.stops), self.together, cut.block)
        blocked += [block_spec(name, form, grid, cut.block) for name, form in constants.items()]
        self.writer = output_writer(output, grid, steps, blocked)
        self.identity = self._identity(_movable(self.writer.path, ctx.directory))
        self.step = 0
        #: The number of the last checkpoint, or 0.
        self.saved = 0
        self.records: list[FileRecord] = []
        self.rows: list[NDArray[Any]] = []

    def carry_out(self, checkpoint_every: float) -> Path:
        self._begin()
        stretch, saved_at = _FIRST_STRETCH, time.monotonic()
        while self.step < self.steps:
            began = time.monotonic()
            self._advance(min(self.step + stretch, self.steps))
            now = time.monotonic()
            stretch = _next_stretch(stretch, now - began)
            self.ctx.progress(self.step, self.steps, "time steps")
            if self.step < self.steps and ((stopping := self.ctx.stop_soon) or now - saved_at >= checkpoint_every):
                self._save()
                print(f"saved at step {self.step}")
                saved_at = time.monotonic()
                if stopping:
                    self.ctx.pause()
        return self._publish()

    def _identity(self, path: Path) -> str:
        """Stands for the run's settings. `path` tells apart outputs of one name that share a folder of checkpoints."""
        output = self.output
        settings = (path, self.grid, self.steps, self.stops, output.dt, output.attrs, self.shown)
        added = b"".join(data.tobytes() for _, data in output.arrays.values())
        return hashlib.sha256(repr(settings).encode() + added).hexdigest()

    def _advance(self, last: int) -> None:
        parts = self.team.each(Resident.run, self.step, last)
        if series := self.output.series:
            measured = [part for part in parts if part is not None]
            rows = np.asarray(series.combine(measured) if len(measured) == len(parts) else None)
            if rows.shape != (wanted := (last - self.step, *series.dims.values())):
                cause = f"{wanted[0]} steps gave the series {series.name} the shape {rows.shape}, not {wanted}"
                raise InputError(cause, "Let the solver's `advance` return one row for each step.")
            self.rows.append(rows.astype(series.dtype))
        self.step = last

    def _begin(self) -> None:
        self.team.each(Resident.record, self.writer, list(self.shown), self.stops)
        # Asking for the folder of checkpoints makes it, which a first call by hand has no need of.
        if saving.was_begun(self.writer):
            # hpckit 0.1.0 always put the absolute path into the identity.
            identities = (self.identity, self._identity(self.writer.path))
            if found := saving.latest(self.ctx.checkpoint_dir, self.writer, identities):
                self._resume(found)
                return
            saving.tidy(self.ctx.checkpoint_dir, self.writer.path)
        self.writer.begin()

    def _resume(self, found: Checkpoint) -> None:
        print(f"going on from step {found.step}")
        self.step, self.saved = found.step, found.number
        group = open_store(found.path)
        self.team.each(Resident.restore, found.path, found.step, list(self.team.each(Resident.forms, "state")[0]))
        if self.output.series:
            self.rows = [group["series"][...]]
        recut = (found.together, found.block) != (self.together, self.cut.block) or saving.is_set_aside(
            self.writer, found
        )
        if not recut and found.written:
            self.records = list(found.records)
        elif found.written:
            specs = self._snapshot_specs("", found.written, found.together, found.block)
            earlier = saving.set_aside(self.writer, found, specs)
            self.writer.begin()
            self.team.each(Resident.replay, earlier, "", 0, found.written)
        else:
            self.writer.begin()
        self.team.each(Resident.replay, found.path, PENDING, found.written, found.pending)
        if recut:
            self._save()

    def _save(self) -> None:
        """The last checkpoint goes only once this one is published, so a kill at any moment leaves a whole one."""
        self.records += chain(*self.team.each(Resident.written))
        taken = sum(stop <= self.step for stop in self.stops)
        pending, block = taken % self.together, self.cut.block
        self.saved += 1
        path = saving.path_of(self.ctx.checkpoint_dir, self.writer.path, self.saved)
        state = self.team.each(Resident.forms, "state")[0]
        specs = [block_spec(STATE + name, form, self.grid, block) for name, form in state.items()]
        specs += self._snapshot_specs(PENDING, pending, pending, block) if pending else []
        series = [np.concatenate(self.rows)] if self.rows else []
        specs += [ArraySpec("series", rows.shape, rows.dtype) for rows in series]
        writer = Checkpoint(
            path, self.identity, self.step, self.together, block, taken - pending, pending, tuple(self.records)
        ).writer(specs)
        writer.begin()
        own = [writer.write_array("series", rows) for rows in series]
        writer.publish(chain(*self.team.each(Resident.save, writer, pending), *own))
        saving.tidy(path.parent, self.writer.path, keep=path)

    def _publish(self) -> Path:
        self.records += chain(*self.team.each(Resident.write_constants), *self.team.each(Resident.written))
        for name, (_, data) in self.output.small_arrays(self.grid, self.steps).items():
            self.records += self.writer.write_array(name, data)
        if self.output.series:
            self.records += self.writer.write_array(self.output.series.name, np.concatenate(self.rows))
        path = self.writer.publish(self.records)
        if self.saved:
            saving.tidy(self.ctx.checkpoint_dir, path)
        return path

    def _snapshot_specs(self, prefix: str, count: int, together: int, block: tuple[int, ...]) -> list[ArraySpec]:
        return [block_spec(prefix + name, form, self.grid, block, count, together) for name, form in self.shown.items()]


def _movable(path: Path, directory: Path) -> Path:
    """`path` from the task's `directory` if it lies there, so that a copy of the directory can go on."""
    real, base = path.resolve(), directory.resolve()
    return real.relative_to(base) if real.is_relative_to(base) else path


def _next_stretch(steps: int, seconds: float) -> int:
    """Whole multiples of eight where steps are quick, since a solver may block them in time."""
    wanted = min(int(steps * STRETCH / max(seconds, 1e-6)), 8 * steps)
    return max(wanted // 8 * 8, 8) if 8 * seconds < 10 * STRETCH * steps else max(wanted, 1)
