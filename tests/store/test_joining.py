import itertools
import os
import tempfile
from pathlib import Path

import numpy as np
import pytest
import tifffile
import xarray as xr
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import hpckit
from tests.store.tools import loaded, noise, saved, values


def day(number, steps=2, y=(0.0, 1, 2)):
    time = np.datetime64("2020-01-01", "ns") + np.timedelta64(number, "D") + np.arange(steps) * np.timedelta64(6, "h")
    return xr.Dataset(
        {
            "t": (("time", "y"), noise(steps, 3, seed=number) * number, {"units": "K"}),
            "height": ("y", [5, 6, 7]),
            "edges": (("time", "two"), np.stack([time, time + np.timedelta64(6, "h")], 1)),
        },
        {"time": ("time", time, {"bounds": "edges"}), "y": list(y)},
    )


def write(data, name, engine="h5netcdf", units="hours since 2020-01-01", calendar="proleptic_gregorian", **encoding):
    data = data.copy()
    data["time"].encoding.update(units=units, calendar=calendar, dtype="f8" if "days" in units else "i4")
    data["edges"].encoding.update(dtype=data["time"].encoding["dtype"])
    data.to_netcdf(name, engine=engine, encoding=encoding)
    with xr.open_dataset(name, engine=engine) as again:
        return again.load()


def joined(parts):
    return xr.concat(parts, "time", data_vars="minimal", coords="minimal", compat="equals")


def test_files_are_joined_along_time_in_natural_order():
    parts = [write(day(n, steps=n % 3 + 1), f"day{n}.nc", "scipy" if n == 2 else "h5netcdf") for n in (1, 2, 10, 11)]
    xr.testing.assert_identical(loaded(hpckit.stage("day*.nc", "a.zarr", shards=(3, 2))), joined(parts))


def test_each_file_may_pack_its_values_and_count_time_in_its_own_way():
    parts = []
    for n, units in (
        (1, "days since 2020-01-02"),
        (2, "hours since 2020-01-03 00:00:00"),
        (3, "minutes since 1999-12-31T12:00"),
    ):
        data = day(n)
        data["t"][0, n - 1] = np.nan
        parts.append(
            write(
                data,
                f"{n}.nc",
                units=units,
                t={"dtype": "i2", "scale_factor": n / 99, "add_offset": float(n), "_FillValue": -30000 - n},
            )
        )
    xr.testing.assert_identical(loaded(hpckit.stage("?.nc", "a.zarr")), joined(parts))


def test_time_in_a_calendar_of_a_model():
    for n, units in enumerate(("days since 2000-02-28", "days since 2000-03-01", "days since 2001-02-28")):
        xr.Dataset(coords={"time": ("time", [0], {"units": units, "calendar": "noleap"})}).to_netcdf(
            f"{n}.nc", engine="scipy"
        )
    assert list(values(hpckit.stage("*.nc", "a.zarr"), "time")) == [0, 1, 365]


def test_a_new_dimension_stacks_the_files():
    parts = [
        write(day(1) + xr.Dataset({"t": n, "height": n, "edges": np.timedelta64(0, "ns")}), f"m{n}.nc")
        for n in range(3)
    ]
    stored = loaded(hpckit.stage("m*.nc", "a.zarr", join="member", variables=["t"]))
    xr.testing.assert_equal(stored["t"], xr.concat([part["t"] for part in parts], "member"))


def test_bare_arrays_are_stacked_or_joined_along_an_axis():
    stack = noise(12, 5, 6, dtype="u2")
    for number, image in enumerate(stack):
        tifffile.imwrite(f"z{number}.tif", image, compression="zlib" if number % 2 else None)
        saved(image, f"z{number}.npy")
    np.testing.assert_array_equal(values(hpckit.stage("z*.tif", "a.zarr", chunks=(5, 2, 6))), stack)
    np.testing.assert_array_equal(values(hpckit.stage("z*.npy", "b.zarr", join="dim_1")), np.hstack(stack))
    saved(stack[0, :4], "z12.npy")
    with pytest.raises(
        hpckit.InputError, match=r"(?s)z12\.npy: its data has the shape \{'dim_0': 4, 'dim_1': 6\}.*`join`"
    ):
        hpckit.stage("z*.npy", "c.zarr")


@pytest.mark.parametrize(
    ("second", "words"),
    [
        (lambda: write(day(2, y=(0.0, 1, 3)), "2.nc"), "its y has no dimension time, and differs"),
        (lambda: write(day(2).drop_vars("height"), "2.nc"), "it has no variable 'height'"),
        (lambda: write(day(2).assign(t=day(2)["t"].assign_attrs(units="degC")), "2.nc"), "its t is in 'degC'"),
        (lambda: write(day(2).assign(t=day(2)["t"].T), "2.nc"), "its t has the shape"),
        (lambda: open("2.nc", "w").close(), "the file is empty"),
    ],
)
def test_a_file_that_does_not_fit_the_others_is_named(second, words):
    write(day(1), "1.nc")
    second()
    with pytest.raises(hpckit.InputError, match=rf"2\.nc: {words}"):
        hpckit.stage("*.nc", "a.zarr")


def test_a_pattern_that_matches_nothing_or_has_no_clear_dimension():
    with pytest.raises(hpckit.InputError, match="nothing matches"):
        hpckit.stage("*.nc", "a.zarr")
    xr.Dataset({"v": (("a", "b"), noise(2, 2))}).to_netcdf("1.nc", engine="scipy")
    with pytest.raises(hpckit.InputError, match="Give `join` one of a, b"):
        hpckit.stage("*.nc", "a.zarr")


def opened_by_xarray(pattern, data_vars="minimal"):
    with xr.open_mfdataset(pattern, data_vars=data_vars, coords="minimal", compat="equals", join="exact") as data:
        return data.load()


@st.composite
def archives(draw):
    """A dataset that is cut along some of its dimensions, perhaps with files for each variable, in any order."""
    cuts = {
        dim: draw(st.lists(st.integers(1, 2), min_size=1, max_size=most))
        for dim, most in (("time", 3), ("y", 2), ("x", 2))
    }
    steps, rows, columns = (sum(lengths) for lengths in cuts.values())
    whole = xr.Dataset(
        {
            "t": (("time", "y", "x"), noise(steps, rows, columns), {"units": "K"}),
            "wind": (("x", "time", "y"), noise(columns, steps, rows, dtype="i2", seed=1)),
            "height": (("y", "x"), noise(rows, columns, seed=2)),
        },
        {
            "time": np.datetime64("2020-02-27", "ns") + np.arange(steps) * np.timedelta64(12, "h"),
            "y": np.arange(rows) * draw(st.sampled_from([0.5, -0.5])),
            "x": np.arange(columns, dtype="i4") * 10,
        },
    )
    spans = [list(itertools.starmap(slice, itertools.pairwise(np.cumsum([0, *own])))) for own in cuts.values()]
    families = draw(st.sampled_from([[["t", "wind", "height"]], [["t", "height"], ["wind"]]]))
    parts = [
        whole[names].isel(dict(zip(cuts, cell, strict=True)))
        for names in families
        for cell in itertools.product(*spans)
    ]
    return draw(st.permutations(parts))


def write_all(parts):
    """Each counts time from its own start. Gives their pattern."""
    folder = tempfile.mkdtemp(dir=".")
    for number, part in enumerate(parts):
        part.to_netcdf(f"{folder}/{number}.nc", engine="scipy")
    return f"{folder}/*.nc"


def check_against_xarray(parts):
    pattern = write_all(parts)
    if len(parts) > 1:
        store = hpckit.stage(pattern, "a.zarr", overwrite=True, shards=(2, 3, 3))
        xr.testing.assert_identical(loaded(store), opened_by_xarray(pattern))


@settings(max_examples=6, suppress_health_check=list(HealthCheck))
@given(archives())
def test_files_are_joined_as_xarray_joins_them(parts):
    check_against_xarray(parts)


@pytest.mark.slow
@settings(max_examples=100, suppress_health_check=list(HealthCheck))
@given(archives())
def test_many_more_archives(parts):
    check_against_xarray(parts)


@pytest.mark.parametrize("case", ["arm", "months", "pervar", "tiles"])
def test_archives_as_they_are_published(shared, case):
    pattern = f"{shared}/cases/joins/{case}/*.nc"
    xr.testing.assert_identical(loaded(hpckit.stage(pattern, "a.zarr")), opened_by_xarray(pattern, "all"))


def test_a_single_time_in_each_file_gets_the_dimension_as_in_xarray():
    for name, date in (("b", "2024-01-01"), ("a", "2024-01-02")):
        start = np.datetime64(date, "s").astype(int)
        xr.Dataset(
            {
                "base_time": ((), np.int32(start), {"units": "seconds since 1970-1-1 0:00:00 0:00"}),
                "v": ("time", [1.0, 2]),
            },
            {"time": ("time", [0.0, 43200], {"units": f"seconds since {date} 00:00:00 0:00"})},
        ).to_netcdf(f"{name}.nc", engine="scipy")
    xr.testing.assert_identical(loaded(hpckit.stage("*.nc", "a.zarr")), opened_by_xarray("*.nc", "all"))


def test_an_overlap_is_refused_and_a_gap_is_named(caplog):
    write(day(1, steps=4), "b.nc"), write(day(2, steps=6), "a.nc"), write(day(3, steps=4), "c.nc")
    with pytest.raises(
        hpckit.InputError, match=r"c\.nc: its time, 2020-01-04 to .* overlaps that of .*a\.nc, 2020-01-03"
    ):
        hpckit.stage("*.nc", "a.zarr")
    assert loaded(hpckit.stage("*.nc", "by-name.zarr", join="time")).sizes["time"] == 14
    os.remove("a.nc")
    assert loaded(hpckit.stage("*.nc", "a.zarr")).sizes["time"] == 8
    assert f"gap from 2020-01-02 18:00:00 in {Path.cwd()}/b.nc to 2020-01-04 in {Path.cwd()}/c.nc" in caplog.text


def test_a_missing_tile_or_file_of_a_variable_is_refused():
    def tile(number, row):
        return day(number)[["t"]].isel(y=[row])

    with pytest.raises(hpckit.InputError, match=r"there is a gap: no file has time 2020-01-03 to .* and y 1\.0"):
        hpckit.stage(write_all([tile(1, 0), tile(1, 1), tile(2, 0)]), "a.zarr")
    with pytest.raises(hpckit.InputError, match=r"there is a gap: no file has u at time 2020-01-03"):
        hpckit.stage(write_all([tile(1, 0), tile(2, 0), tile(1, 0).rename(t="u")]), "a.zarr")


def test_geotiffs_are_stacked_if_they_share_a_grid_and_else_are_tiles():
    def write_map(name, values, west):
        tifffile.imwrite(name, values, extratags=[(33550, "d", 3, (1, 1, 0)), (33922, "d", 6, (0, 0, 0, west, 5, 0))])

    maps = noise(2, 2, 3)
    write_map("a.tif", maps[0], west=3), write_map("b.tif", maps[1], west=3)
    np.testing.assert_array_equal(loaded(hpckit.stage("*.tif", "a.zarr"))["data"], maps)
    write_map("b.tif", maps[1], west=0)
    np.testing.assert_array_equal(loaded(hpckit.stage("*.tif", "b.zarr"))["data"], np.hstack(maps[::-1]))


def test_a_turned_grid_has_no_coordinates_and_must_have_the_same_transform():
    def write_map(name, west):
        matrix = (30, 5, 0, west, 5, -30, 0, 0, 0, 0, 0, 0, 0, 0, 0, 1)
        tifffile.imwrite(name, noise(2, 3), extratags=[(34264, "d", 16, matrix)])

    write_map("a.tif", 0), write_map("b.tif", 0)
    assert values(hpckit.stage("*.tif", "a.zarr", append="time")).shape == (2, 2, 3)
    write_map("c.tif", 90)
    for store in ("a.zarr", "new.zarr"):
        with pytest.raises(hpckit.InputError, match=r"c\.tif: it has another grid.*GeoTransform"):
            hpckit.stage("*.tif", store, append="time")


def test_files_of_one_time_are_told_what_tells_them_apart():
    for member in range(2):
        write(day(1).assign_coords(member=member), f"{member}.nc")
    with pytest.raises(hpckit.InputError, match="The files differ in member: give `join` that"):
        hpckit.stage("*.nc", "a.zarr")


def test_what_unpacking_drops_and_a_repeated_time_are_named(caplog):
    for number in (1, 2):
        data = day(number).isel(time=[0, number - 1])
        data["t"].attrs["valid_range"] = np.int16([0, 900])
        write(data, f"{number}.nc", t={"dtype": "i2", "scale_factor": number / 4, "_FillValue": -1})
    hpckit.stage("*.nc", "a.zarr")
    for words in ("t is stored unpacked", "valid_range of t", "1.nc has the time 2020-01-02 twice"):
        assert words in caplog.text


def test_images_of_different_parts_of_the_sky_are_not_stacked():
    fits = pytest.importorskip("astropy.io.fits")
    for name, right_ascension in (("a", 10), ("b", 10), ("c", 20)):
        header = fits.Header({"CTYPE1": "RA---TAN", "CTYPE2": "DEC--TAN", "CRVAL1": right_ascension, "CRVAL2": 40})
        fits.writeto(f"{name}.fits", noise(2, 3), header)
    assert values(hpckit.stage("[ab].fits", "a.zarr")).shape == (2, 2, 3)
    with pytest.raises(hpckit.InputError, match=r"c\.fits: it has another grid .* the wcs of its data"):
        hpckit.stage("*.fits", "b.zarr")
