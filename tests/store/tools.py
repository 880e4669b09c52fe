import warnings
from pathlib import Path

import numpy as np
import xarray as xr
import zarr


def noise(*shape, dtype="f4", seed=0):
    return (np.random.default_rng(seed).random(shape) * 100).astype(dtype)


def saved(array, name="a.npy"):
    np.save(name, array)
    return name


def values(store, name="data"):
    return zarr.open(store, mode="r")[name][...]


def loaded(store, **options):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*does not have a Zarr V3 specification")  # characters have no standard type
        return xr.open_zarr(store, chunks=None, **options).load()


def shard_files(store, name="data"):
    """Each shard's key, with what tells whether it was written again."""
    files = (file for file in Path(store, name, "c").rglob("[0-9]*") if file.is_file())
    return {str(file.relative_to(store)): (file.stat().st_ino, file.stat().st_mtime_ns) for file in files}


def flip_a_bit(file):
    data = bytearray(Path(file).read_bytes())
    data[len(data) // 2] ^= 1
    Path(file).write_bytes(data)


class StoppedError(Exception):
    pass


def stop_at(fraction):
    """A `progress` that ends the work part of the way through."""

    def progress(done, total):
        if done >= fraction * total:
            raise StoppedError

    return progress
