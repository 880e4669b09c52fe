"""Runs the simulation on a team of workers, one slab each."""

from __future__ import annotations

import json
import math
import shutil
import time
from dataclasses import astuple
from functools import partial
from pathlib import Path

import numpy as np

import hpckit
from hpckit.apps import explain_device
from hpckit.apps.wave.kernel import REACH, WEIGHTS
from hpckit.apps.wave.slab import Setup, Slab
from hpckit.apps.wave.velocity import Model, open_model

#: The largest v dt / h at which the scheme is stable, and the part of it that is used.
STABLE_COURANT = 2 / math.sqrt(3 * (abs(WEIGHTS[0]) + 2 * sum(map(abs, WEIGHTS[1:]))))
SAFETY = 0.9
#: Cells to the source's peak wavelength in the slowest rock. Its spectrum ends at about 3 cells, as the stencil does.
CELLS_PER_WAVELENGTH = 8
MIN_GRID = 16
_SHARD_BYTES = 64 * 2**20
_CHECKPOINT_FORMAT = 1


def simulate(
    model: str,
    out: str,
    grid: int = 128,
    timesteps: int = 400,
    snapshots: int = 50,
    depth: float | None = None,
    variable: str | None = None,
    ctx: hpckit.Context | None = None,
) -> dict[str, float]:
    """Fire one shot in the store `model`, and write `pressure(time, z, y, x)` and `velocity` to the store `out`.

    The model is stretched over a cube of `grid` cells a side. The source lies under its middle, `depth` km down.
    """
    ctx = ctx or hpckit.Context()
    for name, value, least in (("grid", grid, MIN_GRID), ("timesteps", timesteps, 1), ("snapshots", snapshots, 1)):
        if not isinstance(value, int) or value < least:
            raise hpckit.InputError(f"{name} is {value!r}", f"Give a whole number, {least} or more.")
    workers = len(ctx.client.nthreads()) if ctx.client else 1
    setup = _set_up(open_model(model, variable), grid, -(-timesteps // snapshots), depth, workers)
    stops = [*range(setup.every, timesteps, setup.every), timesteps]
    size, writer = -(-grid // setup.thickness), _writer(Path(out), setup, len(stops))
    print(explain_device(ctx))
    print(f"{grid}^3 cells of {setup.spacing:,.1f} m in {size} slabs; {timesteps} steps of {setup.dt * 1000:.3g} ms")

    done, records = _read_checkpoint(ctx, setup, writer)
    if not done:
        writer.begin()
    with hpckit.Team(ctx.client, size, partial(Slab, setup, writer)) as team:
        if done:
            print(f"going on from step {stops[done - 1]}")
            team.each(Slab.restore, ctx.checkpoint_dir / str(done))
        else:
            records = team.each(Slab.write_velocity)
        began = time.perf_counter()
        for snapshot in range(done, len(stops)):
            records += filter(None, team.each(Slab.run, snapshot, snapshot * setup.every, stops[snapshot]))
            ctx.progress(stops[snapshot], timesteps, "time steps")
            if ctx.stop_soon and snapshot + 1 < len(stops):
                _write_checkpoint(ctx, team, setup, snapshot + 1, records)
                print(f"saved at step {stops[snapshot]}")
                ctx.pause()
        print(f"the time steps took {time.perf_counter() - began:.1f} s")
    records += writer.write_array("time", np.array(stops) * setup.dt)
    for axis in "zyx":
        records += writer.write_array(axis, np.arange(grid) * setup.spacing)
    writer.publish(records)
    return {"workers": size, "spacing": setup.spacing, "dt": setup.dt, "frequency": setup.frequency}


def _set_up(model: Model, grid: int, every: int, depth: float | None, workers: int) -> Setup:
    spacing = model.extent / (grid - 1)
    if depth is not None and not 0 <= depth * 1000 <= model.extent:
        raise hpckit.InputError(
            f"a source {depth} km down is outside the model", f"Give 0 to {model.extent / 1000:g} km."
        )
    plane = round(0.3 * grid if depth is None else depth * 1000 / spacing)
    return Setup(
        model=model,
        grid=grid,
        thickness=max(-(-grid // workers), REACH),  # a halo comes from one neighbour
        spacing=spacing,
        dt=SAFETY * STABLE_COURANT * spacing / model.fastest,
        frequency=model.slowest / (CELLS_PER_WAVELENGTH * spacing),
        source=(plane, grid // 2, grid // 2),
        layer=min(max(grid // 7, REACH), 40),
        every=every,
    )


def _writer(path: Path, setup: Setup, snapshots: int) -> hpckit.StoreWriter:
    """A shard is one slab over a few snapshots, so each has one writer."""
    cube, slab = (setup.grid,) * 3, (setup.thickness, setup.grid, setup.grid)
    together = max(min(_SHARD_BYTES // (4 * math.prod(slab)), snapshots), 1)
    single, double, space = np.dtype("f4"), np.dtype("f8"), ("z", "y", "x")
    chunk = hpckit.ArraySpec("velocity", cube, single, shards=slab).chunks
    arrays = [
        hpckit.ArraySpec("pressure", (snapshots, *cube), single, ("time", *space), {}, (1, *chunk), (together, *slab)),
        hpckit.ArraySpec("velocity", cube, single, space, {"units": "m/s"}, chunk, slab),
        hpckit.ArraySpec("time", (snapshots,), double, ("time",), {"units": "s"}),
        *(hpckit.ArraySpec(axis, (setup.grid,), double, (axis,), {"units": "m"}) for axis in space),
    ]
    attrs = {"dt": setup.dt, "frequency": setup.frequency, "source": setup.source, "absorbing_cells": setup.layer}
    return hpckit.StoreWriter(path, arrays, {"": attrs}, overwrite=True)


def _read_checkpoint(
    ctx: hpckit.Context, setup: Setup, writer: hpckit.StoreWriter
) -> tuple[int, list[hpckit.FileRecord]]:
    """The snapshots that are done, and their shards. A checkpoint of another split is of no use."""
    if writer.draft.exists() and (file := ctx.checkpoint_dir / "state.json").exists():
        state = json.loads(file.read_text())
        if (state["format"], state["thickness"]) == (_CHECKPOINT_FORMAT, setup.thickness):
            return state["done"], [hpckit.FileRecord(*record) for record in state["records"]]
    return 0, []


def _write_checkpoint(
    ctx: hpckit.Context, team: hpckit.Team[Slab], setup: Setup, done: int, records: list[hpckit.FileRecord]
) -> None:
    """The state file is replaced last, so a kill at any moment leaves one whole checkpoint."""
    folder = ctx.checkpoint_dir / str(done)
    folder.mkdir(exist_ok=True)
    team.each(Slab.save, folder)
    state = {
        "format": _CHECKPOINT_FORMAT,
        "thickness": setup.thickness,
        "done": done,
        "records": [*map(astuple, records)],
    }
    (folder / "state.json").write_text(json.dumps(state))
    (folder / "state.json").replace(ctx.checkpoint_dir / "state.json")
    for older in ctx.checkpoint_dir.iterdir():
        if older.is_dir() and older != folder:
            shutil.rmtree(older)
