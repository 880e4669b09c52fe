import contextlib
import json
import os
import pickle
import shutil
from pathlib import Path

import fsspec
import numpy as np
import pytest
import tifffile
import xarray as xr
import zarr

import hpckit
from hpckit.store.options import Options
from hpckit.store.sources import open_source
from tests.store.tools import StoppedError, flip_a_bit, noise, saved, shard_files, stop_at, values

pytestmark = pytest.mark.filterwarnings("ignore::ResourceWarning")  # fsspec keeps its sessions until Python exits

ARRAY = noise(8, 200, 200)
DATA = xr.Dataset({"data": (("time", "y", "x"), ARRAY)})
WRITERS = {
    "a.npy": lambda name: saved(ARRAY, name),
    "classic.nc": lambda name: DATA.to_netcdf(name, engine="scipy", unlimited_dims=["time"]),
    "gzip.nc": lambda name: DATA.to_netcdf(
        name, engine="h5netcdf", encoding={"data": {"zlib": True, "chunksizes": (2, 200, 200)}}
    ),
    "lzf.nc": lambda name: DATA.to_netcdf(name, engine="h5netcdf", encoding={"data": {"compression": "lzf"}}),
    "a.tif": lambda name: tifffile.imwrite(name, ARRAY, compression="zlib"),
    "ours.zarr": lambda name: hpckit.write_store(DATA, name, shards=(2, 200, 200)),
    "theirs": lambda name: zarr.create_array(name, data=ARRAY, chunks=(2, 200, 200), zarr_format=2),
}


@pytest.mark.parametrize("name", WRITERS)
def test_every_format_from_a_web_server_whose_connections_drop(link, name):
    WRITERS[name](name)
    link.drops = 3
    np.testing.assert_array_equal(values(hpckit.stage(f"{link.url}/{name}", "out.zarr")), ARRAY)
    assert link.dropped == 3
    with open_source(f"{link.url}/{name}", Options(), Path("spool")) as source:
        as_a_worker_gets_it = pickle.loads(pickle.dumps(source.dataset.variables[0].read))
        np.testing.assert_array_equal(as_a_worker_gets_it(np.s_[1:3, 0:9, 5:200]), ARRAY[1:3, :9, 5:])


def test_a_link_that_never_carries_a_whole_request_and_a_server_that_is_busy(web, link):
    link.drops, web.answers = 10**9, [503, 503, 429, 500]
    np.testing.assert_array_equal(values(hpckit.stage(f"{link.url}/{saved(ARRAY)}", "out.zarr")), ARRAY)


def test_a_download_without_ranges_is_tried_again_and_leaves_nothing(web, link):
    web.ranges, link.drops = False, 4
    link.after = os.path.getsize(saved(ARRAY)) // 2
    np.testing.assert_array_equal(values(hpckit.stage(f"{link.url}/a.npy", "out.zarr")), ARRAY)
    assert sorted(os.listdir()) == ["a.npy", "out.zarr"]


def test_after_an_outage_only_what_is_missing_is_fetched(web, link):
    array = noise(6, 1024, 1024)
    url, options = f"{link.url}/{saved(array)}?signature=hunter2", {"shards": (1, 1024, 1024), "threads": 1}

    def cut_off(done, total):
        if done >= total / 3:
            link.drops, link.after = 10**9, 0

    with pytest.raises(hpckit.HpckitError, match=r"(?s)the transfer failed 7 times.*finished work is kept") as caught:
        hpckit.stage(url, "out.zarr", **options, progress=cut_off)
    assert "hunter2" not in str(caught.value) and caught.value.exit_code == 1
    kept, link.drops, web.sent = len(shard_files("out.zarr.partial")), 0, 0
    store = hpckit.stage(url.replace("hunter2", "renewed"), "out.zarr", **options)
    assert kept >= 2 and web.sent < array.nbytes * (6.5 - kept) / 6
    np.testing.assert_array_equal(values(store), array)
    flip_a_bit(store / "data/c/0/0/0")
    with pytest.raises(hpckit.InputError, match="needs credentials"):
        hpckit.repair(store)
    assert len(hpckit.repair(store, url)) == 1


def test_a_web_server_that_refuses_and_a_protocol_that_is_unknown(web):
    web.answers = [403] * 9
    with pytest.raises(hpckit.InputError, match=r"(?s)access is refused: the server answered 403.*credentials"):
        hpckit.stage(f"{web.url}/{saved(ARRAY)}", "out.zarr")
    with pytest.raises(hpckit.InputError, match=r"(?s)'htps' is not a protocol.*Did you mean 'https'"):
        hpckit.stage("htps://127.0.0.1/a.npy", "out.zarr")


def test_a_pattern_and_a_damaged_store_on_a_web_server(web):
    for number, plane in enumerate(ARRAY):
        saved(plane, f"p{number}.npy")
    store = hpckit.stage(f"{web.url}/p*.npy", "a.zarr", shards=(2, 200, 200))
    np.testing.assert_array_equal(values(store), ARRAY)
    (store / "data/c/1/0/0").unlink()
    flip_a_bit(store / "data/c/2/0/0")
    assert hpckit.verify(f"{web.url}/a.zarr") == hpckit.verify(store) != []
    with pytest.raises(hpckit.StoreError, match="data/c/1/0/0 is missing"):
        hpckit.stage(f"{web.url}/a.zarr", "b.zarr")


def test_to_s3_and_back_while_connections_drop(s3, local):
    os.chdir(local.dir)
    os.mkdir("days")
    for number in range(4):
        DATA.isel(time=slice(2 * number, 2 * number + 2)).to_netcdf(f"days/{number * 5}.nc", engine="h5netcdf")
    for command in (
        "export days s3://bucket/", "stage s3://bucket/days/*.nc a.zarr --shards 2,200,200",
        "export a.zarr s3://bucket/out/a.zarr", "stage s3://bucket/out/a.zarr b.zarr --access series",
    ):  # fmt: skip
        s3.drops += 2
        local.hpckit(*command.split())
        assert s3.dropped == s3.drops
    np.testing.assert_array_equal(values("b.zarr"), ARRAY)


#: Each step gives what a user would see next.
S3_LIFE = """
import json, os, numpy as np, hpckit
def attempt(call, *args, **options):
    try:
        return str(call(*args, **options))
    except (hpckit.HpckitError, KeyboardInterrupt) as error:
        return f"refused: {error}"
def stop(done, total):
    if done:
        raise KeyboardInterrupt
url = "s3://bucket/life.zarr"
old, new = hpckit.write_store(np.arange(8), "old.zarr", shards=[2]), hpckit.write_store({"v": np.arange(3)}, "new.zarr")
attempt(hpckit.export, old, url, progress=stop)
seen = [attempt(hpckit.open_store, url), attempt(hpckit.export, old, url), attempt(hpckit.export, new, url)]
attempt(hpckit.export, new, url, overwrite=True, progress=stop)
seen += [attempt(hpckit.verify, url), attempt(lambda: hpckit.open_store(url)["data"][...])]
hpckit.export(new, url, overwrite=True)
import fsspec
seen += [fsspec.filesystem("s3").find("bucket", prefix="life"), attempt(hpckit.export, new, "s3://no-bucket/a.zarr")]
print(json.dumps(seen + [attempt(hpckit.stage, "s3://bucket/gone.nc", "a.zarr")]))
"""


def test_a_store_on_s3_is_whole_or_says_that_it_is_not(s3, local, monkeypatch):
    incomplete, resumed, exists, damage, kept, replaced, no_bucket, gone = local.python(S3_LIFE)
    assert "incomplete" in incomplete and resumed == "s3://bucket/life.zarr" and "--overwrite" in exists
    assert (damage, kept) == ("[]", "[0 1 2 3 4 5 6 7]")
    assert replaced == [
        f"bucket/life.zarr/{key}" for key in ("hpckit-manifest.json", "v/c/0", "v/zarr.json", "zarr.json")
    ]
    assert "bucket does not exist" in no_bucket and "nothing at this URL" in gone
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    assert "access is refused" in local.hpckit("verify", "s3://bucket/life.zarr", check=2).stderr


@pytest.fixture(params=["memory", "file"])
def far(request, tmp_path):
    yield f"{request.param}://{tmp_path}/far"
    with contextlib.suppress(FileNotFoundError):
        fsspec.filesystem("memory").rm(str(tmp_path), recursive=True)


def test_an_export_goes_on_and_is_opened_by_no_reader_before_it_is_whole(far, monkeypatch):
    store = hpckit.write_store(ARRAY, "a.zarr", shards=(1, 200, 200))
    with pytest.raises(StoppedError):
        hpckit.export(store, far, threads=1, progress=stop_at(0.5))
    assert not any(name.endswith("zarr.json") for name in fsspec.get_mapper(far))
    status = (store / "data/c/0/0/0").stat()
    flip_a_bit(store / "data/c/0/0/0")  # which would be refused, if it were sent again
    os.utime(store / "data/c/0/0/0", ns=(status.st_atime_ns, status.st_mtime_ns))
    hpckit.export(store, far)
    assert hpckit.verify(far) == []
    with pytest.raises(hpckit.StoreError, match="data/c/0/0/0 is altered"):
        hpckit.export(store, far, overwrite=True)
    assert hpckit.verify(far) == []
    hpckit.export(hpckit.write_store(np.ones(2), "b.zarr"), far, overwrite=True)
    assert sorted(fsspec.get_mapper(far)) == ["data/c/0", "data/zarr.json", "hpckit-manifest.json", "zarr.json"]


def test_an_export_replaces_nothing_unasked_and_keeps_the_files_of_others(far):
    Path("frames").mkdir()
    for name in ("frames/1.png", "notes.json"):
        Path(name).write_text(json.dumps(name))
    hpckit.export("notes.json", f"{far}/")
    for source, target, words in (
        ("notes.json", f"{far}/", "--overwrite"),
        ("frames", far, "--overwrite"),
        ("notes.json", far, "is a folder"),
    ):
        with pytest.raises(hpckit.InputError, match=words):
            hpckit.export(source, target)
    with pytest.raises(hpckit.InputError, match="not a Zarr store"):
        hpckit.export(hpckit.write_store(ARRAY, "a.zarr"), far, overwrite=True)
    hpckit.export("frames", far, overwrite=True)
    assert dict(fsspec.get_mapper(far)) == {"1.png": b'"frames/1.png"', "notes.json": b'"notes.json"'}
    shutil.rmtree("a.zarr/data/c")
    with pytest.raises(hpckit.StoreError, match="damaged"):
        hpckit.export("a.zarr", f"{far}/")
