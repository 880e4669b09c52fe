"""Files of a few steps each, as a pipeline gets them night after night, and ways to interrupt what appends them."""

import contextlib
import os
import threading
from pathlib import Path

import numpy as np
import xarray as xr
import zarr
from scipy.io import netcdf_file

import hpckit

EPOCH = np.datetime64("2024-01-01", "ns")
Y, X = 3, 4


def field(hours, name="t"):
    """What the variable holds at these hours."""
    return (np.asarray(hours)[:, None, None] * 100 + np.arange(Y * X).reshape(Y, X) + len(name) / 4).astype("f4")


def night(first, steps=2, file=None, names=("t",), y=None, units=None, time_type="i4", shift=0, **attrs):
    """Writes the hours from `first` on. The file counts them from its own start, unless it is given `units`."""
    file = file or f"in/{first:04}.nc"
    Path(file).parent.mkdir(exist_ok=True)
    hours, rows = np.arange(first, first + steps), list(range(Y)) if y is None else y
    with netcdf_file(file, "w") as root:
        for dim, length in (("time", None), ("y", len(rows)), ("x", X), ("two", 2)):
            root.createDimension(dim, length)
        time = root.createVariable("time", time_type, ("time",))
        time.units = units or f"hours since {(EPOCH + np.timedelta64(first, 'h')).astype('M8[s]')}"
        time.bounds = "edges"
        time[:] = hours - first
        root.createVariable("edges", time_type, ("time", "two"))[:] = np.stack([hours, hours + 1], 1) - first
        root.createVariable("y", "f8", ("y",))[:] = rows
        for name in names:
            variable = root.createVariable(name, "f4", ("time", "y", "x"))
            for key, value in {"units": "K", **attrs}.items():
                setattr(variable, key, value)
            variable[:] = field(hours, name)[:, np.asarray(rows, int) % Y] + shift
    return file


def append(source="in/*.nc", store="a.zarr", **options):
    return hpckit.stage(source, store, append="time", **options)


def hours_in(store="a.zarr", names=("t",)):
    """The hours that plain xarray finds, after checking that each has its own values."""
    with xr.open_zarr(store, chunks=None) as data:
        hours = ((data["time"].values - EPOCH) // np.timedelta64(1, "h")).tolist()
        assert ((data["edges"].values - EPOCH) // np.timedelta64(1, "h")).tolist() == [[n, n + 1] for n in hours]
        for name in names:
            np.testing.assert_array_equal(data[name].values, field(hours, name))
    alone = zarr.open_array(Path(store, names[0]), mode="r")[...]
    np.testing.assert_array_equal(alone[: len(hours)], field(hours, names[0]))
    assert not np.isnan(alone).any()
    return hours


def files_of(folder):
    """All that tells whether anything in a folder was touched."""
    root = Path(folder).resolve()
    return {path: (path.stat().st_ino, path.stat().st_mtime_ns) for path in (root, *root.rglob("*"))}


class Killed(BaseException):
    pass


@contextlib.contextmanager
def before_each_write(hook):
    """Calls `hook` with a count before each change of the filesystem, but for those that it makes itself."""
    names = ("replace", "rename", "link", "mkdir", "rmdir", "unlink", "fsync")
    real = {name: getattr(os, name) for name in names}
    state = {"count": 0, "busy": False}
    lock = threading.Lock()

    def watched(name):
        def call(*arguments, **options):
            with lock:
                is_own, state["busy"] = state["busy"], True
            if not is_own:
                try:
                    state["count"] += 1
                    hook(state["count"])
                finally:
                    state["busy"] = False
            return None if name == "fsync" else real[name](*arguments, **options)

        return call

    try:
        for name in names:
            setattr(os, name, watched(name))
        yield
    finally:
        for name in names:
            setattr(os, name, real[name])


@contextlib.contextmanager
def killed_at(moment):
    """From that change of the filesystem on, none takes place: nor does any tidying up."""

    def kill(count):
        if count >= moment:
            raise Killed

    with contextlib.suppress(Killed), before_each_write(kill):
        yield
