"""Stored numbers become the values that they stand for."""

import cftime
import numpy as np
import pytest
import xarray as xr
import zarr
from hypothesis import given
from hypothesis import strategies as st

import hpckit

NAN = np.nan


@pytest.mark.parametrize(
    ("numbers", "dtype", "attrs", "wanted"),
    [
        ([1, -2], "i2", {}, [1, -2]),
        ([1, -2, 9], "i2", {"scale_factor": 0.5, "add_offset": 10, "_FillValue": 9}, [10.5, 9, NAN]),
        ([1, 2, 3], "u1", {"missing_value": [1, 3]}, [NAN, 2, NAN]),
        ([1, 1e20], "f4", {"missing_value": 1e20}, [1, NAN]),
        ([1, 2], "f4", {"missing_value": "none"}, [1, 2]),
        ([1, -2, -1], "i1", {"_Unsigned": "true", "_FillValue": -1}, [1, 254, NAN]),
        ([1, -2, -1], "i1", {"_Unsigned": "true", "_FillValue": 255}, [1, 254, NAN]),
        ([1, -2], ">i2", {"_Unsigned": "true", "scale_factor": 2}, [2, 131068]),
        ([1, 254], "u1", {"_Unsigned": "false"}, [1, -2]),
        ([2**30 + 1], "i4", {"add_offset": -(2**30)}, [1]),
    ],
)
def test_unpack_applies_the_attributes_and_leaves_its_input_alone(numbers, dtype, attrs, wanted):
    stored = np.array(numbers, dtype)
    values = hpckit.unpack(zarr.create_array({}, data=stored, attributes=attrs), stored)
    np.testing.assert_array_equal(values, np.array(wanted, "f4"), strict=True)
    np.testing.assert_array_equal(stored, np.array(numbers, dtype))


@pytest.mark.parametrize(
    ("units", "metres"),
    [("m", 1), ("KM", 1e3), ("Kilometers", 1e3), (" metres ", 1), ("mm", 1e-3), ("Mm", 1e6), ("µm", 1e-6), ("[km]", 1e3),
     ("feet", 0.3048), ("US_survey_foot", 1200 / 3937), ("Angstrom", 1e-10), ("1000 m", 1e3)],
)  # fmt: skip
def test_lengths(units, metres):
    assert hpckit.in_metres(units) == metres


@pytest.mark.parametrize(
    ("units", "speed"),
    [("m/s", 1), ("km.s-1", 1e3), ("km s**-1", 1e3), ("m s^-1", 1), ("Km/Sec", 1e3), ("kilometers per second", 1e3),
     ("ft/s", 0.3048), ("m/ms", 1e3), ("km/h", 1 / 3.6), ("km s^{-1}", 1e3)],
)  # fmt: skip
def test_speeds(units, speed):
    assert hpckit.in_metres_per_second(units) == pytest.approx(speed)


@pytest.mark.parametrize(
    "units", ["", "ms", "degrees_north", "km downward", "hPa", "%", "m2", "m s-2", "s/km", "m/s/s"]
)
def test_an_unknown_unit_is_never_guessed(units):
    for read in (hpckit.in_metres, hpckit.in_metres_per_second):
        with pytest.raises(hpckit.InputError, match="is not a known unit"):
            read(units)


@pytest.mark.parametrize(
    ("value", "units", "calendar", "date"),
    [
        (60, "seconds since 2024-01-02 00:00:00 0:00", "standard", "2024-01-02 00:01:00"),
        (1, "hours since 2024-01-02 0:00", "standard", "2024-01-02 01:00:00"),
        (0.5, "seconds since 1992-10-8 15:15:42.5 -6:00", "gregorian", "1992-10-08 21:15:43"),
        (0, "hrs since 2000-01-01T05:30+0530", "standard", "2000-01-01 00:00:00"),
        (1, "Days Since 2000-01-01T00:00:00Z", "standard", "2000-01-02 00:00:00"),
        (17067072, "hours since 1-1-1 00:00:0.0", "standard", "1948-01-01 00:00:00"),
        (59, "days since 2000-01-01", "360_day", "2000-02-30 00:00:00"),
        (59, "d since 2000", "365_day", "2000-03-01 00:00:00"),
        (13, "months since 0000-01-01", "360_day", "0001-02-01 00:00:00"),
        (1, "days since 1582-10-04", "standard", "1582-10-15 00:00:00"),
        (1_700_000_000_000_001_000, "nanoseconds since 1970-01-01", "standard", "2023-11-14 22:13:20.000001"),
    ],
)
def test_dates(value, units, calendar, date):
    assert [str(one) for one in hpckit.decode_dates([value], {"units": units, "calendar": calendar})] == [date]


@pytest.mark.parametrize(
    ("attrs", "words"),
    [
        ({"units": "months since 2000-01-01"}, "no one length"),
        ({"units": "days since 2000-01-01 00:00 EST"}, "cannot be read"),
        ({"units": "days since the start"}, "cannot be read"),
        ({"units": "days since 2001-02-29"}, "lacks"),
        ({"units": "fortnights since 2001-02-01"}, "not a known unit of time"),
        ({"units": "days since 2001-02-01", "calendar": "lunar"}, "calendar 'lunar'"),
    ],
)
def test_a_time_of_doubtful_meaning_is_refused(attrs, words):
    with pytest.raises(hpckit.InputError, match=words):
        hpckit.decode_dates([1], attrs)


UNITS = st.builds(
    "{} since {}-{}-{} {}:00:00".format,
    st.sampled_from(["days", "hours", "minutes"]),
    st.sampled_from([1, 1500, 1850, 2024]),
    st.integers(1, 12),
    st.integers(1, 28),
    st.integers(0, 23),
)


@given(st.integers(0, 10**6), UNITS, UNITS, st.sampled_from(["standard", "noleap", "360_day", "julian", "all_leap"]))
def test_converted_times_are_cftimes(value, units, other, calendar):
    date = cftime.num2date(value, units, calendar)
    source, target = {"units": units, "calendar": calendar}, {"units": other, "calendar": calendar}
    assert hpckit.decode_dates([value], source) == [date]
    assert hpckit.convert_times([value], source, target) == pytest.approx([cftime.date2num(date, other)], abs=1e-6)


def test_a_conversion_is_exact_or_refused():
    hours, days = {"units": "hours since 2024-01-02"}, {"units": "days since 2024-01-01"}
    assert hpckit.convert_times([24, 48], hours, days, "i2").tolist() == [2, 3]
    assert hpckit.convert_times(np.float32([1 / 24]), days, hours, "i4").tolist() == [-23]
    np.testing.assert_array_equal(hpckit.convert_times([NAN, 12], hours, days), [NAN, 1.5])
    nanoseconds = {"units": "nanoseconds since 1970-01-01"}
    assert hpckit.convert_times([1], hours, nanoseconds, "i8").tolist() == [1_704_157_200 * 10**9]
    early = {"units": "days since 0001-01-01"}
    assert hpckit.convert_times([2], early, {**early, "calendar": "proleptic_gregorian"}).tolist() == [0]
    for values, target, dtype in [([1], days, "i4"), ([NAN], days, "i4"), ([1], nanoseconds, "i4"), ([1], early, "f4")]:
        with pytest.raises(hpckit.InputError, match="does not fit"):
            hpckit.convert_times(values, hours, target, dtype)
    with pytest.raises(hpckit.InputError, match="no equivalent"):
        hpckit.convert_times([1], hours, {**days, "calendar": "noleap"})


@pytest.mark.parametrize(
    ("stored", "attrs", "wanted"),
    [
        (np.array([-999, 0.1, 100, 101], "f4"), {"valid_range": [0.1, 100]}, [np.nan, 0.1, 100, np.nan]),
        (np.array([-1, 5], "i2"), {"valid_min": 0}, [np.nan, 5]),
        (np.array([10, 11], "i2"), {"scale_factor": 2.0, "valid_max": 10}, [20, np.nan]),
        (np.array([5, 6], "i2"), {"scale_factor": 2.0, "valid_range": [0.0, 10.0]}, [10, np.nan]),
        (np.array([-6, -5], "i1"), {"_Unsigned": "true", "valid_range": [0, -6]}, [250, np.nan]),
        (np.array([1, 2], "i1"), {"valid_range": "0 to 1"}, [1, 2]),
    ],
)
def test_values_outside_the_valid_range_are_masked_on_request(stored, attrs, wanted):
    array = zarr.create_array({}, data=stored, attributes=attrs)
    np.testing.assert_array_equal(hpckit.unpack(array, stored, only_valid=True), np.array(wanted, "f4"))
    assert not np.isnan(hpckit.unpack(array, stored)).any()


def test_files_that_are_unpacked_to_be_joined_keep_their_invalid_cells_apart():
    for day, scale in ((1, 0.5), (2, 2.0)):
        attrs = {"scale_factor": scale, "valid_range": np.array([0, 10], "i2")}
        data = xr.Dataset({"v": (("time", "x"), np.array([[10, 11]], "i2"), attrs)}, {"time": [day]})
        data.to_netcdf(f"{day}.nc", engine="scipy")
    np.testing.assert_array_equal(zarr.open(hpckit.stage("*.nc", "a.zarr"))["v"][...], [[5, np.nan], [20, np.nan]])
