"""What another program wrote to a store is never undone."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import xarray as xr
import zarr

import hpckit
from tests.store.nights import append, files_of, hours_in, night
from tests.store.tools import flip_a_bit, loaded, values

pytestmark = pytest.mark.filterwarnings("ignore:Consolidated metadata", "ignore:Object at .* is not recognized")


def append_with_xarray(first):
    with xr.open_dataset(night(first, file="other/a.nc"), engine="scipy") as data:
        data.load().to_zarr("a.zarr", append_dim="time")


def write_a_value():
    zarr.open_array("a.zarr/t", mode="r+")[0, 0, 0] = -1


def add_an_array():
    zarr.open_group("a.zarr", mode="r+").create_array("more", data=np.arange(3), dimension_names=["y"])
    zarr.consolidate_metadata("a.zarr")


EDITS = {
    "an append": lambda: append_with_xarray(2),
    "a value": write_a_value,
    "an attribute": lambda: zarr.open_array("a.zarr/t", mode="r+").attrs.update(title="mine"),
    "an array": add_an_array,
}


@pytest.mark.parametrize("grows", [None, pytest.param("time", marks=pytest.mark.slow)])
@pytest.mark.parametrize("edit", EDITS)
def test_a_repair_refuses_to_undo_an_edit_and_the_edit_can_be_accepted(edit, grows):
    store = hpckit.stage(night(0), "a.zarr", append=grows)
    EDITS[edit]()
    before, edited = files_of(store), loaded(store, consolidated=False)
    assert all(item.edited for item in hpckit.verify(store)) and hpckit.verify(store)
    for checksums in (True, False):
        if hpckit.verify(store, checksums=checksums):
            with pytest.raises(hpckit.StoreError, match=r"(?s)a repair would undo that.*--accept"):
                hpckit.repair(store, checksums=checksums)
    assert files_of(store) == before
    assert hpckit.accept_edits(store) and hpckit.verify(store) == []
    xr.testing.assert_identical(loaded(store), edited)


@pytest.mark.parametrize("grows", [None, pytest.param("time", marks=pytest.mark.slow)])
def test_hpckit_appends_after_xarray_once_that_is_accepted(grows):
    hpckit.stage(night(0), "a.zarr", append=grows)
    append_with_xarray(2)
    night(2), night(4)
    for use in (append, lambda: hpckit.open_store("a.zarr")):
        with pytest.raises(hpckit.StoreError, match=r"(?s)rewritten by another program.*--accept"):
            use()
    hpckit.accept_edits("a.zarr")
    assert hours_in(append()) == list(range(6)) and hpckit.verify("a.zarr") == []


@pytest.mark.parametrize("grows", [None, pytest.param("time", marks=pytest.mark.slow)])
def test_an_accepted_edit_is_not_replaced_from_the_source(grows):
    store = hpckit.stage(night(0), "a.zarr", append=grows)
    write_a_value()
    hpckit.accept_edits(store)
    sound = Path(store, "t/c/0/0/0").read_bytes()
    flip_a_bit(store / "t/c/0/0/0"), flip_a_bit(store / "y/c/0")
    with pytest.raises(hpckit.StoreError, match="cannot be mended"):
        hpckit.repair(store)
    Path(store, "t/c/0/0/0").write_bytes(sound)
    assert [item.file for item in hpckit.repair(store)] == ["y/c/0"] and values(store, "t")[0, 0, 0] == -1


@pytest.mark.slow
def test_damage_is_not_accepted(local):
    store = shutil.move(hpckit.stage(night(0), "a.zarr"), local.dir)
    zarr.open_array(f"{store}/t", mode="r+").attrs["title"] = "mine"
    assert "verify --accept" in local.hpckit("verify", "a.zarr", check=1).stderr
    sound = Path(store, "y/c/0").read_bytes()
    flip_a_bit(f"{store}/y/c/0")
    with pytest.raises(hpckit.StoreError, match=r"y/c/0 is altered.*damage and no edit"):
        hpckit.accept_edits(store)
    Path(store, "y/c/0").write_bytes(sound)
    assert local.json("verify", "a.zarr", "--accept")["accepted"] == ["t/zarr.json"]
