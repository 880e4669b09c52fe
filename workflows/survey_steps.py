"""The functions that survey.yaml calls, before and after its shots."""

from pathlib import Path
from typing import Any

import numpy as np

import hpckit
from hpckit.apps.wave.velocity import open_model


def read_section(section: str | None, samples: int, cell: float, out: str) -> float:
    """Write the section as a store with coordinates, and give its length in metres."""
    if section is None:
        velocity = _folded_layers(*np.ix_(np.arange(samples) * cell, np.arange(0, 12001, cell)))
    elif (size := Path(section).stat().st_size) % (4 * samples):
        cause = f"its {size:,} bytes are not whole traces of {samples} float32 samples"
        raise hpckit.InputError(cause, "Set the param `samples`.", section)
    else:
        velocity = np.fromfile(section, "<f4").reshape(-1, samples).T
    data = {"velocity": velocity, "z": np.arange(samples) * cell, "x": np.arange(velocity.shape[1]) * cell}
    arrays = [hpckit.ArraySpec(axis, data[axis].shape, data[axis].dtype, (axis,), {"units": "m"}) for axis in "zx"]
    arrays.append(hpckit.ArraySpec("velocity", velocity.shape, velocity.dtype, ("z", "x")))
    writer = hpckit.StoreWriter(Path(out), arrays, overwrite=True)
    writer.begin()
    writer.publish([record for name, values in data.items() for record in writer.write_array(name, values)])
    return open_model(out).size[2]  # this also refuses a bad velocity, before any shot waits in the queue


def plot(model: str, gathers: list[str], out: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(12, 7.5), layout="constrained")
    above, below = figure.subfigures(2, height_ratios=(2, 3), squeeze=False).flat
    medium, section = open_model(model), above.subplots()
    depth, _, length = (metres / 1000 for metres in medium.size)
    velocity = hpckit.open_store(model)["velocity"][:] * medium.scale
    above.colorbar(section.imshow(velocity, cmap="cividis", extent=(0, length, depth, 0)), label="velocity (m/s)")
    section.set(xlabel="distance (km)", ylabel="depth (km)")
    columns = min(len(gathers), 6)
    panels = below.subplots(-(-len(gathers) // columns), columns, sharey=True, squeeze=False)
    for panel, path in zip(panels.flat, gathers, strict=False):
        store = hpckit.open_store(path)
        z, _, x = np.array(store.attrs["sources"][0]) / 1000
        section.plot(x, z, "r*", markersize=12, clip_on=False)
        times, places = store["sample"][:], store["receiver_x"][:] / 1000
        traces = store["seismogram"][:] * times[:, None]  # later arrivals have spread further
        limit, box = np.quantile(np.abs(traces), 0.98), (places[0], places[-1], times[-1], 0)
        panel.imshow(traces, cmap="gray", vmin=-limit, vmax=limit, aspect="auto", extent=box)
        panel.set(title=f"shot at {x:g} km", xlabel="receiver (km)")
    for panel in panels.flat[len(gathers) :]:
        panel.remove()
    panels[0, 0].set(ylabel="time (s)")
    figure.savefig(out, dpi=100)


def _folded_layers(z: Any, x: Any) -> Any:
    """200 m of water over sediments with an anticline and a normal fault."""
    burial = z + z / 3000 * 700 * np.exp(-(((x - 4000) / 1800) ** 2)) - 220 * (x > 7000 + 0.7 * z) - 0.02 * x
    layers = np.array([1750, 2100, 1950, 2600, 3000, 2750, 3600, 4400], np.float32)
    return np.where(z < 200, np.float32(1500), layers[np.digitize(burial, [350, 650, 850, 1250, 1650, 1950, 2500])])
