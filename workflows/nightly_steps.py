"""The function that nightly.yaml calls."""

import numpy as np
import zarr

import hpckit


def take_newest(archive: str, due: str, out: str) -> int:
    """Copy the archive's last step along time, and give the number of its steps."""
    newest, steps = zarr.create_group(out), 0
    for name, array in hpckit.open_store(archive).arrays():
        dims = array.metadata.dimension_names or ()
        last = [slice(None)] * array.ndim
        if "time" in dims:
            steps = array.shape[dims.index("time")]
            last[dims.index("time")] = slice(steps - 1, steps)
        values = np.asarray(array[tuple(last)])
        newest.create_array(name, data=values, dimension_names=dims, attributes=array.attrs.asdict())
    print(f"the run of {due} takes model {steps} of the archive")
    return steps
