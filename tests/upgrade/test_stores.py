"""Stores that hpckit 0.1.0 wrote open, are repaired, and grow."""

import io
import os
import shutil
import sys
import tarfile
from pathlib import Path

import h5py
import numpy as np
import pytest
import tifffile
import xarray as xr
import zarr

import hpckit
from tests.harness import run
from tests.store.nights import append, field, files_of, hours_in, night
from tests.store.tools import flip_a_bit, loaded, noise, saved, shard_files, values
from tests.upgrade.make_runs import archive_of_the_release

PROGRAM = """
import hpckit
from tests.store.tools import StoppedError, stop_at

assert not hasattr(hpckit, "accept_edits")
hpckit.stage("in/*.nc", "a.zarr", chunks=(2, 2, 4), shards=(4, 4, 4))
hpckit.stage("in/*.nc", "series.zarr", access="series")
hpckit.stage("unsorted/*.nc", "unsorted.zarr")
hpckit.stage("frames/*.npy", "frames.zarr")
hpckit.stage("map.tif", "map.zarr")
hpckit.stage("run.h5", "nested.zarr")
try:
    hpckit.stage("in/*.nc", "half.zarr", shards=(1, 3, 4), threads=1, progress=stop_at(0.8))
except StoppedError:
    pass
"""
FRAMES = noise(3, 2, 3)


@pytest.fixture(scope="module")
def _written(tmp_path_factory):
    archive = archive_of_the_release()
    if archive is None:
        pytest.skip("this checkout lacks the history")
    folder = tmp_path_factory.mktemp("released")
    with tarfile.open(fileobj=io.BytesIO(archive)) as packed:
        packed.extractall(folder, filter="data")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        night(0), night(2, steps=3), night(2, file="unsorted/a.nc"), night(0, file="unsorted/b.nc")
        os.mkdir("frames")
        saved(FRAMES[0], "frames/0.npy"), saved(FRAMES[1], "frames/1.npy")
        scale, corner, nodata = (33550, "d", 3, (1, 1, 0)), (33922, "d", 6, (0, 0, 0, 5, 5, 0)), (42113, "s", 0, "-9")
        tifffile.imwrite("map.tif", np.float32([[1, -9], [3, 4]]), extratags=[scale, corner, nodata])
        with h5py.File("run.h5", "w") as root:
            for camera in ("left", "right"):
                root[f"run/{camera}/frames"] = FRAMES
                root[f"run/{camera}/calibration/dark"] = np.zeros(3)
        path = os.pathsep.join([str(folder), str(Path(__file__).parents[2])])
        run([sys.executable, "-c", PROGRAM], env={**os.environ, "PYTHONPATH": path})
    return folder


@pytest.fixture(autouse=True)
def _among_the_stores(_written, monkeypatch):
    """Each test has stores of its own there, since a store knows its source by its path."""
    monkeypatch.chdir(_written)


@pytest.mark.parametrize("store", ["a.zarr", "series.zarr"])
def test_a_store_grows_and_is_repaired_from_old_files_and_new(store, tmp_path):
    before = files_of(store)
    assert files_of(append(store=store)) == before
    reader = xr.open_dataset(store, engine="zarr", cache=False)
    assert hours_in(append(night(5, steps=4, file=tmp_path / "5.nc"), store)) == list(range(9))
    np.testing.assert_array_equal(reader["t"].values, field(range(5)))
    shutil.rmtree(f"{store}/t")
    assert hpckit.repair(store) and hpckit.verify(store) == [] and hours_in(store) == list(range(9))
    with pytest.raises(hpckit.InputError, match=r"2\.nc: it has changed since"):
        append(night(2, steps=3, shift=1, file=tmp_path / "2.nc"), store)


def test_a_stack_with_no_coordinate_takes_only_its_new_file():
    saved(FRAMES[2], "frames/2.npy")
    np.testing.assert_array_equal(values(hpckit.stage("frames/*.npy", "frames.zarr", append="file")), FRAMES)


def test_a_repair_keeps_the_order_of_names():
    flip_a_bit("unsorted.zarr/t/c/0/0/0")
    assert hpckit.repair("unsorted.zarr") and hours_in("unsorted.zarr") == [2, 3, 0, 1]


def test_a_repair_keeps_the_values_of_a_geotiff_whose_nodata_was_not_read():
    assert np.isnan(loaded(hpckit.stage("map.tif", "new-map.zarr"))["data"][0, 1])
    shutil.rmtree("map.zarr/data/c")
    assert hpckit.repair("map.zarr") and values("map.zarr").tolist() == [[1, -9], [3, 4]]


def test_nested_groups_open_and_a_repair_lets_plain_zarr_open_them():
    np.testing.assert_array_equal(hpckit.open_store("nested.zarr")["run/right/frames"], FRAMES)
    assert [item.problem for item in hpckit.repair("nested.zarr")] == ["misordered"]
    assert hpckit.verify("nested.zarr") == []
    np.testing.assert_array_equal(zarr.open_group("nested.zarr", mode="r")["run/right/frames"], FRAMES)


def test_an_unfinished_stage_goes_on():
    before = shard_files("half.zarr.partial", "t")
    store = hpckit.stage("in/*.nc", "half.zarr", shards=(1, 3, 4))
    assert before and before.items() <= shard_files(store, "t").items() and hours_in(store) == list(range(5))
