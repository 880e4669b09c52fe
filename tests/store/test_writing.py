"""What users' own code writes with."""

import itertools
import os
import pickle
import subprocess
import sys
from pathlib import Path

import dask.array as da
import h5py
import numpy as np
import pytest
import xarray as xr
import zarr
from hypothesis import given, settings
from hypothesis import strategies as st

import hpckit
from tests.store.tools import loaded, noise, saved, values
from tests.unit.test_store import ENCODING, dataset

FIELD = noise(11, 16, 6)
F4 = np.dtype("f4")


@pytest.mark.parametrize("blocks", [(1, 3, 6), (11, 16, 6), ((4, 7), (1, 15), 5)])
def test_dask_blocks_of_any_shape_lose_nothing(blocks):
    store = hpckit.write_store(da.from_array(FIELD, blocks) + 1, "a.zarr", shards=(4, 8, 6))
    np.testing.assert_array_equal(values(store), FIELD + 1)
    assert hpckit.verify(store) == []


@pytest.mark.parametrize("chunked", [False, True])
def test_xarray_reads_back_what_it_would_from_its_own_store(chunked):
    data = (
        dataset()
        .assign(mask=("y", [True, False, True]), empty=(("none", "y"), np.ones((0, 3))))
        .assign_coords(lat=("y", [1, 2, 3]))
    )
    for name, encoding in ENCODING.items():
        data[name].encoding = dict(encoding)
    data.to_zarr("own.zarr", consolidated=False)
    store = hpckit.write_store(data.chunk(time=3, y=2) if chunked else data, "a.zarr")
    xr.testing.assert_identical(loaded(store), loaded("own.zarr", consolidated=False))


def test_trees_single_arrays_and_dicts():
    tree = xr.DataTree.from_dict(
        {"/": dataset(), "/a/b": xr.Dataset({"v": ("time", da.arange(4, chunks=3))}, attrs={"n": 1})}
    )
    xr.testing.assert_identical(
        xr.open_datatree(hpckit.write_store(tree, "a.zarr"), engine="zarr").load(), tree.compute()
    )
    assert loaded(hpckit.write_store(xr.DataArray(FIELD), "b.zarr"))["data"].shape == FIELD.shape
    assert loaded(hpckit.write_store({"u": FIELD, "v": da.ones(3).sum()}, "c.zarr"))["v"] == 3


def test_what_arrays_share_is_computed_once():
    calls = []
    base = da.ones(8, chunks=4).map_blocks(lambda block: calls.append(1) or block, meta=np.ones(0))
    hpckit.write_store({"a": base + 1, "b": base * 2}, "a.zarr")
    assert len(calls) == 2


@pytest.mark.parametrize(
    ("data", "words"),
    [([1, 2], "a list, not an array"), (da.arange(4)[da.arange(4) > 1], "compute_chunk_sizes"),
     (da.ma.masked_equal(da.arange(3), 1), "masked values"), (np.array([{}]), "holds text")],
)  # fmt: skip
def test_what_cannot_be_stored_is_refused(data, words):
    with pytest.raises(hpckit.InputError, match=words):
        hpckit.write_store(data, "a.zarr")
    assert not os.path.exists("a.zarr")


def test_a_failed_computation_leaves_the_old_store():
    hpckit.write_store(FIELD, "a.zarr")
    with pytest.raises(ZeroDivisionError):
        hpckit.write_store(da.ones(4).map_blocks(lambda _: 1 / 0, meta=np.ones(0)), "a.zarr", overwrite=True)
    np.testing.assert_array_equal(values("a.zarr"), FIELD)


def simulation(shards=(4, 8, 6), path="a.zarr"):
    arrays = [
        hpckit.ArraySpec("p", (0, 16, 6), F4, ("time", "y", "x"), shards=shards),
        hpckit.ArraySpec("time", (0,), F4, ("time",)),
    ]
    return hpckit.RegionWriter(path, arrays, {"": {"title": "run"}})


#: Forks eight workers, each with rows that no shard ends at.
WORKERS = """
import os, pickle, sys
writer, field = pickle.load(sys.stdin.buffer)
edges = [0, 1, 3, 6, 7, 10, 11, 13, 16]
for first, last in zip(edges, edges[1:]):
    if not os.fork():
        with writer.appender("p", (0, first, 0)) as out:
            for step in field:
                out.append(step[first:last])
        os._exit(0)
assert not any(os.wait()[1] for _ in edges[1:])
"""


def test_eight_processes_append_misaligned_slabs():
    writer = simulation()
    writer.begin()
    subprocess.run([sys.executable, "-c", WORKERS], input=pickle.dumps((writer, FIELD)), check=True)
    writer.write("time", np.arange(11))
    stored = loaded(writer.publish())
    np.testing.assert_array_equal(stored["p"], FIELD)
    assert stored.attrs == {"title": "run"} and hpckit.verify(writer.path) == [] and os.listdir() == ["a.zarr"]


@settings(max_examples=20)
@given(cuts=st.tuples(*[st.sets(st.integers(1, n - 1), max_size=2) for n in FIELD.shape]), chunk=st.integers(2, 6))
def test_any_regions_that_cover_an_array_give_that_array(tmp_path_factory, cuts, chunk):
    spec = hpckit.ArraySpec("p", FIELD.shape, F4, chunks=(chunk,) * 3, shards=(2 * chunk,) * 3)
    writer = hpckit.RegionWriter(tmp_path_factory.mktemp("regions") / "a.zarr", [spec])
    writer.begin()
    spans = [
        itertools.starmap(slice, itertools.pairwise([0, *sorted(own), n]))
        for own, n in zip(cuts, FIELD.shape, strict=True)
    ]
    for region in itertools.product(*spans):
        writer.write("p", FIELD[region], [part.start for part in region])
    np.testing.assert_array_equal(values(writer.publish(), "p"), FIELD)


def test_parts_that_fill_their_shards_are_not_written_again():
    writer = simulation(shards=())
    writer.begin()
    with writer.appender("p") as field, writer.appender("time") as time:
        for number, step in enumerate(FIELD):
            field.append(step)
            time.append(number)
    parts = {file.stat().st_ino for file in Path("a.zarr.partial").rglob("parts/*/*")}
    store = writer.publish()
    assert {(store / key).stat().st_ino for key in ("p/c/0/0/0", "time/c/0")} == parts
    np.testing.assert_array_equal(values(store, "p"), FIELD)


def test_a_hole_or_a_clash_is_named_and_can_be_put_right():
    writer = simulation()
    writer.begin()
    writer.write("time", np.arange(11))
    writer.write("p", FIELD[:, :9])
    writer.write("p", FIELD[:10, 9:], (0, 9, 0))
    with pytest.raises(hpckit.StoreError, match=r"p\[10:11, 9:16, 0:6\] was never written"):
        writer.publish()
    writer.write("p", FIELD[9:, 9:], (9, 9, 0))  # the same values twice do no harm
    writer.write("p", FIELD[:1, :1] + 1)
    with pytest.raises(hpckit.StoreError, match=r"p\[0:1, 0:1, 0:6\] was written twice, with different values"):
        writer.publish()
    writer.begin(resume=True)
    writer.write("p", FIELD[:1, :1])
    np.testing.assert_array_equal(values(writer.publish(), "p"), FIELD)


def test_a_simulation_goes_on_from_its_checkpoint():
    writer = simulation()
    writer.begin()
    writer.write("p", np.concatenate([FIELD[:5], FIELD[5:7] + 1]))  # it saved after 5 steps, and was killed after 7
    writer = simulation()
    writer.begin(resume=True)
    with writer.appender("p", (5, 0, 0)) as out:
        for step in FIELD[5:]:
            out.append(step)
    writer.write("time", np.arange(11))
    np.testing.assert_array_equal(values(writer.publish(), "p"), FIELD)
    with pytest.raises(hpckit.StoreError, match="no unfinished store"):
        simulation(path="b.zarr").begin(resume=True)


def test_a_region_writer_refuses_what_does_not_fit():
    writer = hpckit.RegionWriter(
        "a.zarr", [hpckit.ArraySpec("n", (4,), np.dtype("u1")), hpckit.ArraySpec("one", (), F4)]
    )
    with pytest.raises(hpckit.StoreError, match="Call `begin`"):
        writer.write("n", [1])
    writer.begin()
    for name, data, start, words in [
        ("n", [1, 2], (3,), "does not lie within n"), ("n", [[1]], None, "does not lie within n"), ("m", [1], None, "no array 'm'"),
        ("n", [0.5], None, "cannot take this float64"), ("n", [256], None, "cannot take this int64"),
    ]:  # fmt: skip
        with pytest.raises(hpckit.InputError, match=words):
            writer.write(name, data, start)
    writer.write("n", [1, 2, 3, 255])
    writer.write("one", 2.5)
    assert loaded(writer.publish())["one"] == 2.5


@pytest.mark.parametrize("dtype", ["M8", "m8"])
def test_a_time_with_no_unit_is_refused_before_anything_is_written(dtype):
    times = np.zeros(3, dtype)
    for write in (lambda: hpckit.write_store(times, "a.zarr"), lambda: hpckit.stage(saved(times), "a.zarr")):
        with pytest.raises(hpckit.InputError, match="with no unit"):
            write()
    assert os.listdir() == ["a.npy"]


@pytest.mark.parametrize("dtype", ["f4", "c8", "M8[s]", "i2"])
def test_a_chunk_at_the_edge_is_padded_with_the_fill_value(dtype):
    """So an array that another program enlarges shows no values that nobody wrote."""
    ones = np.ones((3, 3)).astype(dtype)
    layout = {"chunks": (2, 2), "shards": (4, 4)}
    writer = hpckit.RegionWriter("c.zarr", [hpckit.ArraySpec("data", (3, 3), ones.dtype, **layout)])
    writer.begin()
    writer.write("data", ones[:1], (0, 0)), writer.write("data", ones[1:], (1, 0))
    stores = (
        hpckit.write_store(ones, "a.zarr", **layout),
        hpckit.stage(saved(ones), "b.zarr", **layout),
        writer.publish(),
    )
    for store in stores:
        array = zarr.open_array(store / "data", mode="r+")
        array.resize((4, 4))
        expected = np.full((4, 4), array.fill_value, dtype)
        expected[:3, :3] = ones
        np.testing.assert_array_equal(array[...], expected)


@pytest.mark.parametrize("source", ["vast.h5", "vast.zarr"])
def test_a_vast_array_that_is_nearly_all_absent_is_refused(source):
    with h5py.File("vast.h5", "w") as root:
        root.create_dataset("vast", (10**7, 10**7), "f4", chunks=(1, 10))
        root["small"] = [1, 2]
    group = zarr.open_group("vast.zarr", mode="w")
    group.create_array("vast", shape=(10**7, 10**7), dtype="f4", chunks=(1, 10))
    group.create_array("small", data=np.array([1, 2]))
    with pytest.raises(hpckit.InputError, match=r"vast has the shape .* 10,000,000,000,000 chunks"):
        hpckit.stage(source, "a.zarr")
    assert values(hpckit.stage(source, "a.zarr", variables="small"), "small").tolist() == [1, 2]


@settings(max_examples=8)
@given(st.sets(st.lists(st.sampled_from(["a", "a-b", "B"]), max_size=3).map(tuple), min_size=2, max_size=6))
def test_groups_nested_in_any_way_open_with_plain_zarr_and_xarray(tmp_path_factory, groups):
    arrays = {"/".join([*group, "v"]): np.array([number]) for number, group in enumerate(sorted(groups)[::-1])}
    store = hpckit.write_store(arrays, tmp_path_factory.mktemp("nested") / "a.zarr")
    with xr.open_datatree(store, engine="zarr") as tree:
        for name, array in arrays.items():
            assert values(store, name) == array and tree[name].values == array
