import numpy as np
import pytest
import tifffile
import xarray as xr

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
