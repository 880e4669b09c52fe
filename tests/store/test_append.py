"""What an append takes, and what it refuses."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import xarray as xr
import zarr

import hpckit
from hpckit.store import plan, sources, tail
from tests.store.nights import append, field, files_of, hours_in, night
from tests.store.tools import StoppedError, flip_a_bit, loaded, noise, saved, shard_files, stop_at, values


def test_each_night_adds_its_file_and_opens_no_other(local, monkeypatch):
    os.chdir(local.dir)
    night(0)
    assert local.json("stage", "in/*.nc", "a.zarr", "--append", "time", "--shards", "4,3,4")["append"]["added"] == 2
    night(2), night(4, steps=3)
    assert hpckit.plan_stage("in/*.nc", "a.zarr", append="time")["append"] == {
        "dim": "time", "added": 5, "length": 7, "files": 2,
    }  # fmt: skip
    assert hours_in() == [0, 1]
    assert "added 5 steps from 2 files, for 7" in local.hpckit("stage", "in/*.nc", "a.zarr", "--append", "time").stderr
    full, opened, real = shard_files("a.zarr", "t")["t/c/0/0/0"], [], sources._open
    monkeypatch.setattr(sources, "_open", lambda file, *a, **k: opened.append(Path(file).name) or real(file, *a, **k))
    night(7)
    assert hours_in(append()) == list(range(9)) and hpckit.verify("a.zarr") == []
    assert opened == ["0007.nc"] and shard_files("a.zarr", "t")["t/c/0/0/0"] == full
    assert sorted(os.listdir()) == ["a.zarr", "in"] and not os.listdir("a.zarr/.hpckit")


def test_a_repeat_changes_nothing_even_from_files_that_were_touched_moved_or_named_alone():
    night(0), night(2)
    before = files_of(append())
    os.utime("in/0000.nc", (1, 1))
    shutil.copytree("in", "elsewhere")
    for source in ("in/*.nc", "in/0002.nc", "elsewhere/*.nc"):
        assert files_of(append(source)) == before


def test_a_file_may_grow_and_a_name_may_be_used_again_and_old_files_may_go():
    append(night(0, file="latest.nc"))
    assert hours_in(append(night(0, steps=5, file="latest.nc"))) == list(range(5))
    assert hours_in(append(night(5, file="latest.nc"))) == list(range(7))
    assert hours_in(append(night(6, steps=3))) == list(range(9))


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: night(4) and night(2, shift=1), r"0002\.nc: it has changed since .* 02:00:00"),
        (lambda: night(3, shift=1), r"0003\.nc: it has changed since .*, or overlaps another file: its t differs"),
        (lambda: night(4, scale_factor=2.0), r"0004\.nc: its t has another packing .* scale_factor is 2\.0"),
        (lambda: night(4, _FillValue=np.float32(-9)), r"0004\.nc: its t has another packing .* _FillValue is -9"),
        (lambda: night(4, y=[0, 1, 5]), r"0004\.nc: it has another grid: its y differs"),
        (lambda: night(4, y=[0, 1, 2, 3]), r"0004\.nc: it has another grid: its y has the length 4"),
        (lambda: night(4, y=[0, 1]), r"0004\.nc: there is a gap: .* has t at time 2024-01-01 04:00:00 and y 2:3"),
        (lambda: night(4, names=("t", "u")), r"0004\.nc: it has the variable 'u', which the store lacks"),
        (lambda: night(4, names=()), r"0004\.nc: there is a gap: .* has t at time"),
        (lambda: night(-2), r"-002\.nc: it comes too late: .* 2023-12-31 22:00:00, and grows only past"),
        (lambda: night(4, units="hours since 2024-01-01 04:30"), r"0004\.nc: its time cannot be counted as the store"),
        (lambda: night(4, units="hours"), r"0004\.nc: its \w+ has the units 'hours'"),
        (lambda: night(4, steps=3) and night(6, shift=1), r"0006\.nc: it overlaps .*0004\.nc, and its t differs"),
        (lambda: Path("in/0004.nc").write_bytes(Path("in/0002.nc").read_bytes()[:-9]), r"0004\.nc: .* cut short"),
    ],
)
def test_a_file_that_contradicts_the_store_is_named_and_nothing_changes(make, words):
    night(0), night(2)
    before = files_of(append())
    make()
    with pytest.raises(hpckit.InputError, match=words):
        append()
    assert files_of("a.zarr") == before


def dataset(hour, dtype="f4", units="K", calendar="standard", crs="a", **encoding):
    data = xr.Dataset(
        {"t": (("time", "y"), field([hour])[:, 0].astype(dtype), {"units": units}), "crs": ((), 0, {"crs_wkt": crs})},
        {"time": ("time", [hour], {"units": "hours since 2024-01-01", "calendar": calendar})},
    )
    data.to_netcdf(f"{hour}.nc", engine="h5netcdf", encoding={"t": encoding})
    return f"{hour}.nc"


@pytest.mark.parametrize(
    ("other", "words"),
    [
        ({"units": "degC"}, "its t has the units 'degC', and the store's 'K'"),
        ({"calendar": "noleap"}, "its time has the calendar 'noleap'"),
        ({"dtype": "f8"}, "its t holds float64, which the store's float32 cannot"),
        ({"crs": "b"}, "it has another projection than the store: the crs_wkt of its crs differs"),
    ],
)
def test_another_meaning_is_refused(other, words):
    append(dataset(0))
    with pytest.raises(hpckit.InputError, match=rf"1\.nc: {words}"):
        append(dataset(1, **other))


@pytest.mark.parametrize("made_to_grow", [True, False])
def test_a_store_that_unpacked_its_first_files_takes_any_packing(made_to_grow):
    def packed(hour):
        data = xr.Dataset({"t": ("time", [hour + 0.5, np.nan])}, {"time": [2 * hour, 2 * hour + 1]})
        data.to_netcdf(f"{hour}.nc", encoding={"t": {"dtype": "i2", "scale_factor": 2.0**-hour / 2, "_FillValue": -1}})
        return f"{hour}.nc"

    packed(0), packed(1)
    append("?.nc") if made_to_grow else hpckit.stage("?.nc", "a.zarr")
    np.testing.assert_array_equal(loaded(append(packed(2)))["t"], [0.5, np.nan, 1.5, np.nan, 2.5, np.nan])


def test_times_of_any_origin_unit_and_type_come_out_right():
    stamps = np.datetime64("2024-02-28", "ns") + np.arange(8) * np.timedelta64(8, "h")
    clocks = [("days since 1900-01-01", "f8"), ("seconds since 2024-03-01T06:00", "i4"), ("hours since 1970-1-1", "i8")]
    for number, (units, dtype) in enumerate([*clocks, ("days since 2024-01-01", "f8")]):
        own = stamps[2 * number : 2 * number + 2]
        data = xr.Dataset({"v": ("time", [1, 2]), "base_time": own[0]}, {"time": own})
        data.to_netcdf(
            f"{number}.nc", encoding={key: {"units": units, "dtype": dtype} for key in ("time", "base_time")}
        )
        append("?.nc")
    stored, moment = loaded("a.zarr"), np.timedelta64(2, "us")
    assert (abs(stored["time"].values - stamps) < moment).all()
    assert (abs(stored["base_time"].values - stamps[::2].repeat(2)) < moment).all()
    before = files_of("a.zarr")
    for number in range(4):
        os.utime(f"{number}.nc", (1, 1))
    assert files_of(append("?.nc")) == before


@pytest.mark.parametrize("time_type", ["i2", "f4"])
def test_times_of_a_narrow_type_grow_past_what_it_holds(time_type):
    append(night(0, time_type=time_type))
    night(2, time_type=time_type, units="hours since 4000-01-01")
    assert values(append(), "time").tolist() == [0, 1, 17321256, 17321257]


def test_files_of_one_time_each_store_their_grid_once_and_must_share_it():
    def write(hour, north=60.0):
        time = ((), hour, {"units": "hours since 2024-01-01", "bounds": "edges"})
        grid = {"lat": (("y", "x"), np.full((3, 4), north), {"bounds": "corners"}), "time": time}
        data = {
            "t": (("y", "x"), field([hour])[0]),
            "edges": ("two", [hour, hour + 1]),
            "crs": ((), 0, {"crs_wkt": "a"}),
        }
        xr.Dataset({**data, "corners": (("y", "x", "two"), np.ones((3, 4, 2)))}, grid).to_netcdf(f"{hour}.nc")
        return f"{hour}.nc"

    append(write(0)), append(write(1))
    stored = loaded("a.zarr")
    assert hours_in() == [0, 1] and [name for name in ("lat", "corners", "crs") if "time" in stored[name].dims] == []
    with pytest.raises(hpckit.InputError, match=r"2\.nc: it has another grid: its lat differs"):
        append(write(2, north=61.0))
    assert loaded(hpckit.stage("?.nc", "b.zarr"))["lat"].values[:, 0, 0].tolist() == [60, 60, 61]


def test_tiles_and_a_file_for_each_variable_are_taken_once_all_have_come():
    def write(first, *skipped):
        for name in ("t", "wind"):
            for y in ([0], [1, 2]):
                if (name, y[0]) not in skipped:
                    night(first, file=f"in/{name}-{y[0]}-{first}.nc", names=(name,), y=y)

    write(0)
    append()
    write(2, ("wind", 1))
    with pytest.raises(hpckit.InputError, match=r"there is a gap: .* has wind at time .*02:00:00 and y 1:3"):
        append()
    write(2)
    assert hours_in(append(), ("t", "wind")) == [0, 1, 2, 3]


def test_a_gap_in_time_is_named_and_the_first_options_hold_later(caplog):
    append(night(0, names=("t", "u")), variables="t")
    assert hours_in(append(night(6, names=("t", "u")))) == [0, 1, 6, 7] and "u" not in loaded("a.zarr")
    assert "time has a gap from 2024-01-01 01:00:00 in the store to 2024-01-01 06:00:00 in" in caplog.text


def test_a_store_grows_along_any_axis_and_either_way_with_any_type():
    def levels(numbers):
        own = np.array(numbers)
        data = xr.Dataset(
            {"v": (("y", "level"), np.outer([1, 2], own)), "word": ("level", [f"é{n}" for n in own]), "k": 7},
            {"level": own, "y": ["a", "b"]},
        )
        data.to_netcdf(f"{numbers[0]}.nc", engine="h5netcdf")
        hpckit.stage("*.nc", "a.zarr", append="level", chunks=(1, 2), shards=(2, 4))
        return data

    parts = [levels(numbers) for numbers in ([1000, 925, 850], [700], [500, 300])]
    assert loaded("a.zarr").to_dict()["data_vars"]["word"]["data"][-1] == "é300"
    np.testing.assert_array_equal(values("a.zarr", "v"), np.hstack([part["v"] for part in parts]))


def test_files_with_no_coordinate_are_known_by_their_names():
    Path("in").mkdir()
    frames = [np.zeros((2, 3)), np.zeros((2, 3)), noise(2, 3, dtype="f8"), np.ones((2, 3))]
    for number, frame in enumerate(frames[:3]):
        append(saved(frame, f"in/{number}.npy"))
    os.rename("in", "moved")
    saved(frames[3], "moved/3.npy")
    np.testing.assert_array_equal(values(append("moved/*.npy")), frames)
    saved(frames[3], "moved/1.npy")
    with pytest.raises(hpckit.InputError, match=r"1\.npy: it has changed since the store took it.* at time 1"):
        append("moved/*.npy")


def test_a_store_that_does_not_list_its_files_never_takes_one_twice():
    frames = noise(4, 2, 3)
    for number in range(2):
        os.utime(saved(frames[number], f"n{number}.npy"), (1, 1))
    hpckit.stage("n*.npy", "a.zarr")
    with pytest.raises(hpckit.InputError, match=r"n1\.npy: .* has no file to tell whether it holds this file"):
        hpckit.stage("n1.npy", "a.zarr", append="file")
    os.utime(saved(frames[2], "n2.npy"), (2e9, 2e9))
    hpckit.stage("n2.npy", "a.zarr", append="file")
    saved(frames[3], "n3.npy")
    np.testing.assert_array_equal(values(hpckit.stage("n*.npy", "a.zarr", append="file")), frames)


def test_what_cannot_grow_is_refused():
    with pytest.raises(hpckit.InputError, match=r"(?s)no dimension 'tiem'.*Did you mean 'time'"):
        hpckit.stage(night(0), "a.zarr", append="tiem")
    with pytest.raises(hpckit.InputError, match="joined along it, not along y"):
        append(join="y")
    with pytest.raises(hpckit.InputError, match="grows along time, not y"):
        hpckit.stage("in/*.nc", append(), append="y")
    with pytest.raises(hpckit.InputError, match=r"(?s)has no dimension 'time'.*dim_0"):
        append(store=hpckit.write_store(noise(2), "b.zarr"))
    loaded("a.zarr").drop_encoding().to_zarr("c.zarr", consolidated=False)
    with pytest.raises(hpckit.InputError, match=r"(?s)hpckit did not write this store.*Copy it"):
        append(store="c.zarr")
    with pytest.raises(hpckit.InputError, match="is not a Zarr store"):
        append(store=Path(night(2, file="other/a.nc")).parent)


def test_overwrite_starts_a_growing_store_again():
    night(2)
    append()
    night(0)
    append(overwrite=True)
    night(4)
    assert hours_in(append()) == list(range(6))


def test_damage_is_never_copied_into_a_new_shard():
    flip_a_bit(append(night(0)) / "t/c/0/0/0")
    with pytest.raises(hpckit.StoreError, match=r"(?s)t/c/0/0/0 is altered.*--repair"):
        append(night(2))
    hpckit.repair("a.zarr")
    assert hours_in(append()) == [0, 1, 2, 3]


@pytest.mark.parametrize("made_to_grow", [True, False])
def test_verify_and_repair_cover_what_was_appended(made_to_grow):
    night(0), night(2)
    hpckit.stage("in/*.nc", "a.zarr", chunks=(2, 3, 4), shards=(4, 3, 4), append="time" if made_to_grow else None)
    for first, steps in ((4, 1), (5, 4)):
        store = append(night(first, steps))
    shutil.rmtree(store / "t")
    for key in ("zarr.json", "time/c/0", "y/c/0"):
        (store / key).unlink()
    assert "t[8:9, 0:3, 0:4]" not in [item.region for item in hpckit.verify(store)]  # no document tells it
    os.rename("in", "moved")
    with pytest.raises(hpckit.StoreError, match=r"cannot be mended from .*/in/"):
        hpckit.repair(store)
    assert len(hpckit.repair(store, "moved/*.nc")) == 7
    assert hpckit.verify(store) == [] and hours_in() == list(range(9))
    flip_a_bit(store / "t/c/2/0/0")
    assert [item.region for item in hpckit.verify(store)] == ["t[8:9, 0:3, 0:4]"]
    night(5, steps=4, shift=1)
    with pytest.raises(hpckit.StoreError, match=r"0005\.nc: it has changed since"):
        hpckit.repair(store)


@pytest.mark.slow
def test_an_append_that_was_stopped_goes_on():
    append(night(0, steps=1), shards=(1, 3, 4))
    night(1, steps=40)
    with pytest.raises(StoppedError):
        append(progress=stop_at(0.5))
    before = shard_files(next(Path("a.zarr/.hpckit").iterdir()), "t")
    assert hours_in() == [0] and len(before) > 10
    assert before.items() <= shard_files(append(), "t").items() and hours_in() == list(range(41))


@pytest.mark.slow
def test_an_append_in_two_passes(monkeypatch):
    array = noise(100, 64, 64, dtype="f8")
    monkeypatch.setattr(plan, "THREAD_MEMORY", 2**19)
    for name, part in (("a", array[:36]), ("b", array[36:])):
        zarr.create_array(f"in/{name}.zarr", data=part, chunks=(1, 64, 64))
        options = {"append": "dim_0", "chunks": (64, 4, 8), "shards": (64, 4, 64), "threads": 1}
        assert hpckit.plan_stage("in/*.zarr", "a.zarr", **options)["arrays"]["data"]["passes"] == 2
        hpckit.stage("in/*.zarr", "a.zarr", **options)
    np.testing.assert_array_equal(values("a.zarr"), array)


@pytest.mark.parametrize(
    ("shape", "options", "chunks", "shards"),
    [
        ((24, 181, 360), {}, (4, 181, 360), (256, 181, 360)),
        ((1, 181, 360), {}, (1, 181, 360), (64, 181, 360)),
        ((31, 721, 1440), {}, (1, 181, 1440), (16, 724, 1440)),
        ((24, 2, 2), {}, (504, 2, 2), (129024, 2, 2)),
    ],
)
def test_the_layout_leaves_no_chunk_unfinished_unless_it_is_tiny(shape, options, chunks, shards):
    np.lib.format.open_memmap("a.npy", "w+", "f4", shape)
    found = hpckit.plan_stage("a.npy", "a.zarr", append="dim_0", **options)["arrays"]["data"]
    assert (found["chunks"], found["shards"]) == (chunks, shards)


def chunks_of(shard, count):
    data = Path(shard).read_bytes()
    index = np.frombuffer(data[-16 * count - 4 : -4], "<u8").reshape(-1, 2).tolist()
    return {(start, size): data[start : start + size] for start, size in index if start != 2**64 - 1}


@pytest.mark.parametrize("patience", [pytest.param(0, marks=pytest.mark.slow), 60])
def test_a_shard_keeps_its_chunks_where_a_reader_expects_them_and_its_waste_is_taken_back(patience, monkeypatch):
    monkeypatch.setattr(tail, "READER_PATIENCE", patience)
    monkeypatch.setattr(os, "fsync", lambda _: None)
    array, shard, earlier = noise(24, 64, 64), Path("a.zarr/data/c/0/0/0"), [{}, {}]
    for number, frame in enumerate(array):
        if number == 20:
            monkeypatch.setattr(tail, "READER_PATIENCE", 0)
        append(saved(frame, f"{number}.npy"), chunks=(16, 16, 64), shards=(16, 64, 64))
        data = shard.read_bytes()
        for version in earlier[-2:] if patience and number < 8 else earlier[-1:]:
            assert all(data[start : start + size] == chunk for (start, size), chunk in version.items())
        earlier.append(chunks_of(shard, 4))
        assert len(data) < 7 * sum(size for _, size in earlier[-1])
    assert len(data) == sum(size for _, size in earlier[-1]) + 68
    assert "data/c/0/0/0" not in json.loads(Path("a.zarr/hpckit-manifest.json").read_text())["growth"]["wasteful"]
    np.testing.assert_array_equal(values("a.zarr"), array)
    assert hpckit.verify("a.zarr") == []


@pytest.mark.slow
def test_an_append_from_a_server_and_the_export_of_its_store(web):
    night(0)
    append(f"{web.url}/in/*.nc")
    night(2)
    assert hours_in(hpckit.export(append(f"{web.url}/in/*.nc"), "copy.zarr")) == [0, 1, 2, 3]
    assert hpckit.verify(f"{web.url}/copy.zarr") == []
    with pytest.raises(hpckit.StoreError, match="an append has been changing the store"):
        hpckit.export("a.zarr", "late.zarr", progress=lambda done, _: done or append(night(4)))


def test_a_day_with_the_name_and_values_of_an_earlier_one_is_never_dropped():
    def day(number, value, root="days"):
        os.makedirs(f"{root}/{number}")
        os.utime(saved(np.full((2, 2), value), f"{root}/{number}/rain.npy"), (number, number))
        return f"{root}/{number}/rain.npy"

    append(day(1, 0))
    with pytest.raises(hpckit.InputError, match=r"has the name and the values of .*days/1/rain\.npy"):
        append(day(2, 0, "copy"))
    for number, value in ((2, 7), (3, 0), (4, 3)):
        append(day(number, value))
    os.rename("days", "moved")
    assert values(append("moved/*/rain.npy"))[:, 0, 0].tolist() == [0, 7, 0, 3]


def test_a_late_file_with_no_coordinate_is_named(caplog):
    append(saved(noise(2), "day10.npy"))
    append(saved(noise(2), "day9.npy"))
    assert "day10.npy in the store, though its name sorts before" in caplog.text


def test_overwrite_keeps_a_store_whose_files_are_gone_and_the_store_can_stand_in_for_them():
    night(0), night(2)
    before = files_of(append())
    os.remove("in/0000.nc"), os.remove("in/0002.nc")
    night(4, scale_factor=np.float32(1), _FillValue=np.float32(-9))
    with pytest.raises(hpckit.InputError, match=r"would lose what it has from 2 files .*0000\.nc"):
        append(overwrite=True)
    assert files_of("a.zarr") == before
    os.rename("a.zarr", "in/earlier.zarr")
    assert hours_in(append("in/*")) == list(range(6))


def test_first_files_may_share_steps_as_later_ones_may():
    night(0, steps=3), night(2, steps=3), night(4, steps=1), night(5)
    assert hours_in(append(shards=(2, 3, 4))) == list(range(7))
    shutil.rmtree("a.zarr/t/c")
    assert hpckit.repair("a.zarr") and hours_in() == list(range(7))
    night(2, steps=3, shift=1)
    with pytest.raises(hpckit.InputError, match=r"0002\.nc: it overlaps .*0000\.nc, and its t differs"):
        append(overwrite=True)
    with pytest.raises(hpckit.InputError, match="Did you mean 'time'"):
        hpckit.stage("in/*.nc", "b.zarr", append="Time")


def test_other_flags_are_refused_and_other_attributes_are_named(caplog):
    append(night(0, flag_meanings="good bad", sensor="a"))
    night(2, flag_meanings="good bad", sensor="b")
    for store in ("a.zarr", "b.zarr"):
        caplog.clear()
        append(store=store)
        assert "sensor" in caplog.text
    night(4, flag_meanings="bad good")
    for store in ("a.zarr", "c.zarr"):
        with pytest.raises(hpckit.InputError, match=r"0004\.nc: its t has other flag_meanings"):
            append(store=store)
