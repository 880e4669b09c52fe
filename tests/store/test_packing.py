"""Stored numbers become the values that they stand for."""

import numpy as np
import pytest
import zarr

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
