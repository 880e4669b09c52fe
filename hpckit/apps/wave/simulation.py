"""Checks a simulation's arguments, and runs it on a domain."""

from __future__ import annotations

import math
import time
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

import hpckit
from hpckit.apps.arrays import Units
from hpckit.apps.device import choose_device, own_context
from hpckit.apps.wave.points import Doubles, Source, footprint, is_number, read_receivers, read_sources
from hpckit.apps.wave.scheme import MIN_GRID, Scheme, cube, distortion, peak_frequency, time_step, to_scale
from hpckit.apps.wave.solver import Shot, WaveSolver
from hpckit.apps.wave.velocity import open_model

#: `hpckit plan` reads this, and warns of AMD GPUs.
HPCKIT_NVIDIA_ONLY = ["simulate"]

#: On the host. A CPU has two time levels, the medium and a snapshot there. Either reads two levels from a checkpoint.
CPU_BYTES_PER_CELL = 24
GPU_BYTES_PER_CELL = 8
#: The driver holds the wavelets and the seismograms.
MAX_SAMPLES = 2**30
_UNITS = {"pressure": "Pa", "seismogram": "Pa", "velocity": "m/s", "time": "s"}


def simulate(
    model: str,
    out: str,
    grid: int = 128,
    timesteps: int = 400,
    snapshots: int = 50,
    depth: float | None = None,
    variable: str | None = None,
    ctx: hpckit.Context | None = None,
    *,
    spacing: float | None = None,
    size: Sequence[float] | None = None,
    duration: float | None = None,
    dt: float | None = None,
    frequency: float | None = None,
    sources: Any = None,
    receivers: Any = None,
    free_surface: bool = False,
    absorbing: int | None = None,
    device: str = "auto",
    units: Units = None,
    exchange_every: int | None = None,
) -> dict[str, Any]:
    """Fire one shot in the store `model`, and write `pressure(time, z, y, x)` and `velocity` to the store `out`.

    With `spacing`, the model keeps its true `size`; without, it is stretched over a cube of `grid` cells a side. With
    `receivers` the store has `seismogram(sample, receiver)` too. Units are metres, seconds and hertz, but for `depth`:
    unless there are `sources`, one lies under the model's middle, `depth` km down. `units` states those that the model
    lacks or misspells, as in `{"depth": "km"}`. `exchange_every` overrules the choice of steps between two exchanges
    of halos.
    """
    ctx = ctx or own_context()
    _check_counts(
        grid=(grid, MIN_GRID), timesteps=(timesteps, 1), snapshots=(snapshots, 0), absorbing=(absorbing or 0, 0)
    )
    if exchange_every is not None:
        _check_counts(exchange_every=(exchange_every, 1))
    _check_positive(spacing=spacing, duration=duration, dt=dt, frequency=frequency)
    if not isinstance(free_surface, bool):
        raise hpckit.InputError(f"free_surface is {free_surface!r}", "Give true or false.")
    if size is not None and spacing is None:
        raise hpckit.InputError("`size` has no effect on a cube of `grid` cells", "Give `spacing` too.")
    medium = open_model(model, variable, units)
    shape = to_scale(medium, spacing, size, absorbing, free_surface) if spacing else cube(medium, grid, absorbing)
    cells = shape[0]
    scheme = Scheme(
        medium, *shape, free_surface, time_step(medium, cells, dt), peak_frequency(medium, cells.spacing[0], frequency)
    )
    steps = max(math.ceil(duration / scheme.dt - 1e-9), 1) if duration else timesteps
    fired, heard = _sources(scheme, sources, depth), read_receivers(receivers, scheme.size)
    if steps * (len(fired) + len(heard)) > MAX_SAMPLES:
        cause = f"{steps:,} steps of {len(fired) + len(heard):,} sources and receivers are over {MAX_SAMPLES:,} samples"
        raise hpckit.InputError(cause, "Check that lengths are in metres and times in seconds, or use fewer receivers.")
    if not snapshots and not len(heard):
        raise hpckit.InputError("with no snapshots and no receivers, nothing would be kept", "Give some of either.")
    positions = np.array([source.at for source in fired])
    for name, points in (("source", positions), ("receiver", heard)):
        if free_surface and (points[:, 0] < 1e-6 * scheme.spacing).any():
            raise hpckit.InputError(f"a {name} lies on the free surface, where the pressure is 0", "Put it deeper.")
    choice = choose_device(device, ctx, "hpckit.apps.wave.launches")
    say = partial(_say, ctx)
    say(choice.why)
    for note in filter(None, (*medium.notes, None if spacing else distortion(medium))):
        say(f"note: {note}")
    times = np.arange(steps, dtype=np.float64) * scheme.dt
    wavelets = np.stack([source.wavelet(scheme.frequency, times) for source in fired], axis=1)
    place = partial(footprint, grid=cells, surface=free_surface)
    shot = Shot(scheme, place(positions), wavelets, place(heard), choice.cuda, exchange_every)
    bytes_per_cell = GPU_BYTES_PER_CELL if choice.cuda else CPU_BYTES_PER_CELL

    with hpckit.Domain(cells, partial(WaveSolver, shot), ctx, bytes_per_cell=bytes_per_cell) as domain:
        say(str(domain))
        if (interval := shot.interval(domain.cut.blocks)) > 1:
            say(f"halos are exchanged every {interval} steps, and are that much deeper")
        say(
            f"cells of {scheme.spacing:,.1f} m; {steps:,} steps of {scheme.dt * 1000:.3g} ms; {scheme.frequency:.3g} Hz"
        )
        began = time.perf_counter()
        domain.run(steps, _output(out, shot, domain, -(-steps // snapshots) if snapshots else 0, fired, heard))
        say(f"the time steps took {time.perf_counter() - began:.1f} s")
    facts = {"spacing": scheme.spacing, "dt": scheme.dt, "frequency": scheme.frequency, "timesteps": steps}
    return {"workers": len(domain.cut.blocks), "device": "cuda" if choice.cuda else "cpu", **facts}


def _say(ctx: hpckit.Context, text: str) -> None:
    """Under `launch: ranks` every rank has the same to tell."""
    if ctx.client or not ctx.rank:
        print(text)


def _check_counts(**counts: tuple[Any, int]) -> None:
    for name, (value, least) in counts.items():
        if not isinstance(value, int) or isinstance(value, bool) or value < least:
            raise hpckit.InputError(f"{name} is {value!r}", f"Give a whole number, {least} or more.")


def _check_positive(**numbers: Any) -> None:
    for name, value in numbers.items():
        if value is not None and not (is_number(value) and value > 0):
            raise hpckit.InputError(f"{name} is {value!r}", "Give a positive number, in metres, seconds or hertz.")


def _sources(scheme: Scheme, given: Any, depth: float | None) -> list[Source]:
    if fired := read_sources(given, scheme.size):
        if depth is not None:
            raise hpckit.InputError("both `sources` and `depth` place the source", "Leave one out.")
        return fired
    if depth is not None and not (is_number(depth) and 0 <= depth * 1000 <= scheme.size[0]):
        remedy = f"Give 0 to {scheme.size[0] / 1000:g} km."
        raise hpckit.InputError(f"a source {depth} km down is outside the model", remedy)
    z = 0.3 * scheme.size[0] if depth is None else depth * 1000
    on_cells = (math.floor(at / scheme.spacing + 0.5 + 1e-9) for at in (z, scheme.size[1] / 2, scheme.size[2] / 2))
    return [Source(tuple(cell * scheme.spacing for cell in on_cells))]


def _output(
    out: str, shot: Shot, domain: hpckit.Domain, every: int, fired: Sequence[Source], heard: Doubles
) -> hpckit.Output:
    scheme = shot.scheme
    attrs = {
        "dt": scheme.dt,
        "frequency": scheme.frequency,
        "source": np.rint(np.subtract(fired[0].at, scheme.grid.origin) / scheme.spacing).astype(int).tolist(),
        "sources": [list(source.at) for source in fired],
        "amplitudes": [source.amplitude for source in fired],
        "delays": [source.delay for source in fired],
        "absorbing_cells": scheme.layer,
        "free_surface": scheme.surface,
    }
    series, arrays = None, {}
    if len(heard):
        series = hpckit.Series(
            "seismogram", {"receiver": len(heard)}, partial(shot.seismograms, domain.cut.blocks), "f4"
        )
        arrays = {f"receiver_{axis}": (("receiver",), heard[:, number]) for number, axis in enumerate("zyx")}
    return hpckit.Output(out, every, scheme.dt, _UNITS | dict.fromkeys(arrays, "m"), attrs, series, arrays)
