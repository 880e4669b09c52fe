import math
import os
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import zarr
from hypothesis import given, settings
from hypothesis import strategies as st

import hpckit
from hpckit.model.units import MIB
from hpckit.store import codec, plan
from hpckit.store.options import ACCESS, Options
from hpckit.store.routes import find_route
from hpckit.store.shapes import Outline, count_files, lay_out
from hpckit.store.sources.base import Variable
from tests.store.tools import StoppedError, noise, saved, shard_files, stop_at, values

F4 = np.dtype("f4")
#: 40 years of hourly global fields: 1.3 TiB.
ERA = Outline("t", (350_640, 721, 1440), F4, ("time", "lat", "lon"))


def spec_of(outline, **options):
    return lay_out([outline], Options(**options), 64 * MIB)[0]


def test_chunks_follow_the_way_of_reading():
    slices, series, block = (spec_of(ERA, access=access).chunks for access in ACCESS)
    assert slices[0] == 1 and slices[2] == 1440
    assert series[0] > 100_000 and series[1:] == (1, 1)
    assert max(block) <= 1.5 * min(block)
    assert spec_of(Outline("t", (300, 300, 1000), F4, ("y", "x", "time")), access="series").chunks[2] == 1000
    assert spec_of(Outline("t", (600, 600, 1000), F4, ("y", "x", "time")), access="slice").chunks[2] == 1


@given(
    shape=st.lists(st.integers(0, 5000), max_size=4).filter(lambda shape: math.prod(shape) < 2**40),
    access=st.sampled_from([None, *ACCESS]),
    budget=st.integers(12, 5000),
)
def test_shards_grow_to_meet_any_budget_of_files(shape, access, budget):
    spec = spec_of(Outline("a", tuple(shape), F4), access=access, max_files=budget)
    assert count_files([spec]) <= budget and math.prod(spec.chunks) * 4 <= MIB


def test_a_budget_holds_by_default_and_one_that_cannot_is_refused():
    assert count_files([spec_of(ERA)]) <= 10_000
    with pytest.raises(hpckit.InputError, match="needs 1,051,926 files and folders, and the budget is 1,000"):
        spec_of(ERA, shards=(1, 721, 1440), max_files=1000)


def test_shards_end_where_the_chunks_of_the_source_do():
    assert spec_of(Outline("a", (1000, 512, 512), F4, grain=(50, 128, 128))).shards == (50, 512, 512)


@pytest.mark.parametrize("grain", [(1, 721, 1440), (24, 100, 100), (8766, 5, 5), None])
@pytest.mark.parametrize("access", ACCESS)
def test_a_terabyte_is_read_only_a_few_times_in_little_memory(grain, access):
    variable = Variable(ERA.name, ERA.shape, F4, ERA.dims, grain=grain, read=None, seek=32768)
    route = find_route(variable, spec_of(variable, access=access), 128 * MIB)
    assert route.memory <= 128 * MIB
    assert route.last.readings + (route.first.readings if route.first else 0) <= 4


@settings(max_examples=25)
@given(
    axes=st.lists(st.tuples(*[st.integers(1, n) for n in (20, 20, 6, 3)]), min_size=2, max_size=3),
    room=st.integers(2000, 20000),
)
def test_any_chunks_become_any_others_in_any_memory(tmp_path_factory, axes, room):
    folder = tmp_path_factory.mktemp("rechunk")
    shape, grain, chunks, shards = zip(
        *((n, max(g, n // 4), max(c, n // 6), max(c, n // 6) * s) for n, g, c, s in axes), strict=True
    )
    array = noise(*shape)
    zarr.create_array(folder / "in.zarr", data=array, chunks=grain)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(plan, "THREAD_MEMORY", room)
        patch.setattr(os, "fsync", lambda _: None)
        store = hpckit.stage(folder / "in.zarr", folder / "a.zarr", chunks=chunks, shards=shards, threads=1)
    np.testing.assert_array_equal(values(store), array)


@pytest.fixture
def planes():
    """32 MiB in chunks of one plane, and the options that turn it into series with 6 MiB to spare."""
    array = noise(128, 256, 256)
    zarr.create_array("in.zarr", data=array, chunks=(1, 256, 256), compressors=None)
    return array, {
        "chunks": (128, 16, 16),
        "shards": (128, 32, 256),
        "memory": f"{plan.BASE_MEMORY // MIB + 6}M",
        "threads": 1,
    }


def test_two_passes_keep_within_the_memory_and_give_the_same_bytes_as_one(planes):
    array, options = planes
    planned = hpckit.plan_stage("in.zarr", "two.zarr", **options)
    assert planned["arrays"]["data"]["passes"] == 2 and planned["temporary_bytes"] > 16 * MIB
    assert os.listdir() == ["in.zarr"]
    held = []
    tracemalloc.start()
    with pytest.MonkeyPatch.context() as patch:
        # Only arrays are counted: Python's own tables grow at moments that depend on the tests before this one.
        arrays, encode = [tracemalloc.DomainFilter(True, np.lib.tracemalloc_domain)], codec.encode_chunk

        def measured(*arguments):
            held.append(len(held) % 31 or sum(t.size for t in tracemalloc.take_snapshot().filter_traces(arrays).traces))
            return encode(*arguments)

        patch.setattr(codec, "encode_chunk", measured)
        store = hpckit.stage("in.zarr", "two.zarr", **options)
    tracemalloc.stop()
    assert MIB < max(held) <= planned["peak_memory"] - plan.BASE_MEMORY <= 6 * MIB
    np.testing.assert_array_equal(values(store), array)
    assert planned["files"] == len([store, *store.rglob("*")])
    assert planned["bytes"] == pytest.approx(sum(file.stat().st_size for file in store.rglob("*")), rel=0.05)
    roomy = options | {"memory": "1G"}
    assert hpckit.plan_stage("in.zarr", "one.zarr", **roomy)["arrays"]["data"]["passes"] == 1
    assert (hpckit.stage("in.zarr", "one.zarr", **roomy) / "hpckit-manifest.json").read_text() == (
        store / "hpckit-manifest.json"
    ).read_text()


@pytest.mark.parametrize("fraction", [0.2, 0.7])
def test_either_pass_goes_on_where_it_stopped(planes, fraction):
    array, options = planes
    with pytest.raises(StoppedError):
        hpckit.stage("in.zarr", "a.zarr", **options, progress=stop_at(fraction))
    before, told = shard_files("a.zarr.partial"), []
    store = hpckit.stage("in.zarr", "a.zarr", **options, progress=lambda done, total: told.append(done / total))
    assert told[1] >= fraction and told[-1] == 1 and before.items() <= shard_files(store).items()
    np.testing.assert_array_equal(values(store), array)
    assert sorted(os.listdir(store)) == ["data", "hpckit-manifest.json", "zarr.json"]


def test_too_little_memory_is_refused_with_both_numbers_and_fewer_threads_come_first(planes):
    assert hpckit.plan_stage("in.zarr", "a.zarr", memory="100M", threads=16)["threads"] < 16
    assert (
        "more memory would be faster"
        in hpckit.plan_stage("in.zarr", "a.zarr", **planes[1] | {"memory": "82M"})["notes"][0]
    )
    with pytest.raises(hpckit.InputError, match=r"needs 8\d(\.\d)? MiB of memory, and there is 50 MiB") as caught:
        hpckit.stage("in.zarr", "a.zarr", memory="50M")
    assert hpckit.stage("in.zarr", "a.zarr", memory=caught.value.remedy.split()[2]).exists()


def test_a_dry_run_and_bad_flags_from_the_command_line(local):
    saved(noise(40, 64, 64), f"{local.dir}/a.npy")
    shown = local.hpckit("stage", "a.npy", "a.zarr", "--dry-run", "--access", "series", "--shards", "40,32,64").stdout
    assert "data   float32  40,64,64  40,32,64  40,32,64  2      1" in shown and "peak memory" in shown
    assert [file.name for file in Path(local.dir).iterdir()] == ["a.npy"]
    assert (
        "--access: 'serie' is not one of"
        in local.hpckit("stage", "a.npy", "a.zarr", "--access", "serie", check=2).stderr
    )
    assert "Quote the pattern" in local.hpckit("stage", "a.npy", "b.npy", "a.zarr", check=2).stderr
