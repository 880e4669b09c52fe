import functools
import http.server
import json
import threading
import warnings

import fsspec
import numpy as np
import pytest
import xarray as xr
import zarr
from hypothesis import given, settings
from hypothesis import strategies as st

import hpckit

RANDOM = np.random.default_rng(0)


def staged(tmp_path, array, **options):
    np.save(tmp_path / "a.npy", array)
    return hpckit.stage(tmp_path / "a.npy", tmp_path / "a.zarr", **options)


def dataset():
    return xr.Dataset(
        {
            "packed": (("time", "y"), RANDOM.normal(size=(4, 3)), {"units": "K"}),
            "holes": (("time", "y"), np.where(np.eye(4, 3), np.nan, 1).astype("f4")),
            "flags": ("time", np.array([1, 2, 3, 4], "i1")),
            "name": ("y", np.array(["a", "é", "ccc"], object)),
            "scalar": 2.5,
        },
        {"time": np.arange("2020-01", "2020-05", dtype="M8[M]").astype("M8[ns]"), "y": [10.0, 20.0, 30.0]},
        {"title": "ünï", "levels": [1, 2]},
    )


ENCODING = {
    "packed": {"dtype": "i2", "scale_factor": 0.001, "_FillValue": -9999},
    "holes": {"_FillValue": np.float32(1e20)},
}


@pytest.mark.parametrize(
    "array",
    [
        RANDOM.normal(size=(5, 7, 3)).astype(">f4"), np.asfortranarray(RANDOM.integers(9, size=(4, 5, 6))), np.float64(3),
        np.zeros((0, 3)), np.zeros((9, 9), "u1"), np.array([True, False]), np.array([1j, 2]), np.array(["a", "é"]),
        np.arange(3).astype("f2"), np.array(["2020-01-01", "NaT"], "M8[s]"),
    ],
    ids=lambda array: f"{array.dtype}{array.shape}",
)  # fmt: skip
def test_an_npy_file_becomes_the_variable_data(tmp_path, array):
    store = staged(tmp_path, array)
    np.testing.assert_array_equal(xr.open_zarr(store, chunks=None)["data"].values, array)
    assert hpckit.verify(store) == []


@settings(max_examples=30)
@given(
    axes=st.lists(st.tuples(st.integers(1, 9), st.integers(1, 3), st.integers(1, 3)), min_size=1, max_size=3),
    order=st.sampled_from("CF"),
)
def test_any_chunks_and_shards_hold_the_same_values(tmp_path_factory, axes, order):
    shape, chunks, shards = zip(*((length, chunk, chunk * count) for length, chunk, count in axes), strict=True)
    array = np.arange(np.prod(shape), dtype="i4").reshape(shape).copy(order)
    stored = zarr.open(staged(tmp_path_factory.mktemp("s"), array, chunks=chunks, shards=shards), mode="r")["data"]
    assert (stored.chunks, stored.shards) == (chunks, shards)
    np.testing.assert_array_equal(stored[...], array)


def test_the_default_layout_is_few_large_files():
    spec = hpckit.ArraySpec("a", (1000, 1001, 1002), np.dtype("f4"))
    assert 2**19 < np.prod(spec.chunks) * 4 <= 2**20 and 2**25 < np.prod(spec.shards) * 4 <= 2**26


@pytest.mark.parametrize(
    "options",
    [
        {"engine": "scipy", "format": "NETCDF3_CLASSIC", "unlimited_dims": ["time"]},
        {"engine": "scipy"},
        {"engine": "h5netcdf"},
    ],
)
def test_xarray_reads_the_same_from_netcdf_and_from_its_store(tmp_path, options):
    dataset().to_netcdf(tmp_path / "a.nc", encoding=ENCODING, **options)
    store = hpckit.stage(tmp_path / "a.nc", tmp_path / "a.zarr")
    again = hpckit.stage(store, tmp_path / "b.zarr")
    with warnings.catch_warnings(), xr.open_dataset(tmp_path / "a.nc", engine=options["engine"]) as source:
        warnings.filterwarnings("ignore", ".*does not have a Zarr V3 specification")  # netCDF 3's characters
        for copy in (store, again):
            xr.testing.assert_identical(xr.open_zarr(copy, chunks=None).load(), source.load())


def test_variables_come_with_their_coordinates(tmp_path):
    dataset().to_netcdf(tmp_path / "a.nc", engine="h5netcdf")
    assert set(xr.open_zarr(hpckit.stage(tmp_path / "a.nc", tmp_path / "a.zarr", variables="flags")).variables) == {
        "flags",
        "time",
    }
    with pytest.raises(hpckit.InputError, match="Did you mean 'flags'"):
        hpckit.stage(tmp_path / "a.nc", tmp_path / "b.zarr", variables=["flag"])


@pytest.mark.filterwarnings("ignore:variable .* has non-conforming")
@pytest.mark.parametrize("name", ["SAW642AN_vp.nc", "basin_mask.nc", "eraint_uvz.nc", "tiny.nc"])
def test_published_data_sets_read_the_same(tmp_path, shared, name):
    store = hpckit.stage(shared / "data" / name, tmp_path / "a.zarr")
    with xr.open_dataset(shared / "data" / name, engine="h5netcdf" if "basin" in name else "scipy") as source:
        xr.testing.assert_equal(xr.open_zarr(store, chunks=None).load(), source.load())
    for document in store.rglob("zarr.json"):
        json.loads(document.read_text(), parse_constant=pytest.fail)


@pytest.mark.filterwarnings("ignore::ResourceWarning")
def test_a_web_server_without_ranges_and_other_urls(tmp_path):
    array = RANDOM.normal(size=(900, 1000))
    np.save(tmp_path / "a.npy", array)
    fsspec.filesystem("memory").pipe("/a.npy", (tmp_path / "a.npy").read_bytes())
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever).start()
        try:
            web = f"http://127.0.0.1:{server.server_port}"
            for url in (f"{web}/a.npy?token=hunter2", "memory://a.npy", f"file://{tmp_path}/a.npy"):
                store = hpckit.stage(url, tmp_path / "a.zarr", overwrite=True)
                np.testing.assert_array_equal(hpckit.open_store(store)["data"][...], array)
                assert "hunter2" not in (store / "hpckit-manifest.json").read_text()
            with pytest.raises(hpckit.InputError, match="nothing at this URL") as caught:
                hpckit.stage(f"{web}/gone.npy?token=hunter2", tmp_path / "b.zarr")
            assert "hunter2" not in str(caught.value)
        finally:
            server.shutdown()


def test_verify_names_each_damaged_shard_and_readers_refuse_the_store(tmp_path):
    store = staged(tmp_path, np.zeros((10, 4)), shards=(3, 4))
    (store / "data/c/0/0").unlink()
    (store / "data/c/1/0").write_bytes(b"")
    (store / "data/c/3/0").write_bytes((store / "data/c/3/0").read_bytes()[::-1])
    assert [(damage.problem, damage.region) for damage in hpckit.verify(store)] == [
        ("missing", "data[0:3, 0:4]"), ("short", "data[3:6, 0:4]"), ("altered", "data[9:10, 0:4]"),
    ]  # fmt: skip
    with pytest.raises(hpckit.StoreError, match="data/c/0/0 is missing"):
        hpckit.open_store(store)


def test_a_part_of_a_shard_or_of_a_store_is_never_published(tmp_path):
    writer = hpckit.StoreWriter(tmp_path / "a.zarr", [hpckit.ArraySpec("a", (8,), np.dtype("f4"), shards=(4,))])
    writer.begin()
    with pytest.raises(hpckit.InputError, match="not the whole"):
        writer.write_shard("a", (0,), np.ones(3))
    first = writer.write_shard("a", (0,), np.ones(4))
    with pytest.raises(hpckit.StoreError, match="a/c/1 was never written"):
        writer.publish([first])
    with pytest.raises(hpckit.StoreError, match="two writers"):
        writer.publish([first, *writer.write_array("a", np.zeros(8))])
    with pytest.raises(hpckit.StoreError, match="incomplete"):
        hpckit.open_store(writer.path)


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [(lambda data: data[:-1], "cut short"), (lambda data: data[:20], "cannot read"), (lambda data: b"", "empty"),
     (lambda data: b"x,y\n1,2\n", "format"), (lambda data: b"CDF\1" + b"\xff" * 40, "cut short"),
     (lambda data: b"\x89HDF\r\n\x1a\n" + data, "cannot read")],
)  # fmt: skip
def test_a_bad_source_is_refused_and_the_old_store_kept(tmp_path, spoil, cause):
    store = staged(tmp_path, np.arange(5))
    (tmp_path / "a.npy").write_bytes(spoil((tmp_path / "a.npy").read_bytes()))
    with pytest.raises(hpckit.InputError, match=cause):
        hpckit.stage(tmp_path / "a.npy", store, overwrite=True)
    assert hpckit.verify(store) == []


def test_nothing_is_replaced_unasked_and_only_a_store_when_asked(tmp_path):
    staged(tmp_path, np.arange(5))
    with pytest.raises(hpckit.InputError, match="--overwrite"):
        staged(tmp_path, np.arange(6))
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/thesis.tex").touch()
    with pytest.raises(hpckit.InputError, match="not a Zarr store"):
        hpckit.stage(tmp_path / "a.npy", tmp_path / "mine", overwrite=True)
    with pytest.raises(hpckit.InputError, match="pickled"):
        staged(tmp_path, np.array([{}], object), overwrite=True)


def test_the_commands_and_their_exit_codes(local):
    np.save(f"{local.dir}/a.npy", np.ones((4, 4)))
    assert local.json("stage", "a.npy", "a.zarr", "--shards", "2,4")["store"] == f"{local.dir}/a.zarr"
    assert local.json("verify", "a.zarr")["ok"]
    local.sh("rm a.zarr/data/c/1/0")
    assert local.hpckit("verify", "a.zarr", check=1).stdout == "data/c/1/0 is missing (data[2:4, 0:4])\n"
    local.hpckit("stage", "a.npy", "b.zarr", "--chunks", "2,x", check=2)
