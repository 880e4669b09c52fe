"""Velocity models: the built-in one, a user's own, and their resampling onto the grid."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

import hpckit
from hpckit.apps.arrays import Units, dimension_names, points_up, stated_units, units_of
from hpckit.apps.wave.patch import Floats

#: The edge of the cube, in metres, for a model that has no coordinate for its depth.
DEFAULT_EXTENT = 3000.0
_VELOCITY_NAMES = ("velocity", "vp", "v", "vel", "data")
_DEPTH_NAMES = ("depth", "z", "level", "lev", "height", "altitude", "elevation", "radius")
#: No rock or fluid is slower than this in m/s, or faster in km/s.
_KILOMETRES_BELOW = 100
#: Cells that are read or made at once.
_PIECE = 2**22


@dataclass(frozen=True)
class Model:
    """A velocity array in a store. Each of z, y and x is one of its axes, or None where the model does not vary."""

    store: str
    variable: str
    axes: tuple[int | None, ...]
    #: For each of z, y and x: where each of the model's samples lies, rising with depth for z.
    positions: tuple[NDArray[np.float64], ...]
    #: Multiplies the stored values to give m/s.
    scale: float
    slowest: float
    fastest: float
    #: Metres along z, y and x; 0 where its coordinates do not say.
    size: tuple[float, ...]
    #: For each of z, y and x: why its coordinate gives no length. None if it does, or if there is no coordinate.
    doubts: tuple[hpckit.InputError | None, ...] = (None, None, None)
    #: What was assumed, for the log.
    notes: tuple[str, ...] = ()

    @property
    def extent(self) -> float:
        """The edge of a cube that the model is stretched over."""
        if self.doubts[0]:
            raise self.doubts[0]
        return self.size[0] or DEFAULT_EXTENT

    def sample(self, fractions: Sequence[NDArray[np.float64]]) -> Floats:
        """In m/s, at these fractions of the model along z, y and x. No value depends on which others are asked for."""
        array = hpckit.open_store(self.store, check=False)[self.variable]
        down, *across = (_weights(*axis) for axis in zip(self.positions, fractions, strict=True))
        values = np.empty([len(axis) for axis in fractions], np.float32)
        # A few planes at a time, whether the model or the grid is the finer.
        read = array.size * abs(int(down[1][-1]) - int(down[0][0])) // array.shape[self.axes[0]]
        step = max(_PIECE * len(values) // max(read, values.size), 1)
        for start in range(0, len(values), step):
            own = slice(start, start + step)
            lower, upper, fraction = down[0][own], down[1][own], down[2][own]
            first, last = int(min(lower.min(), upper.min())), int(max(lower.max(), upper.max()))
            block = hpckit.unpack(array, _select(array, self.axes, slice(first, last + 1))) * np.float32(self.scale)
            for axis, (below, above, part) in enumerate([(lower - first, upper - first, fraction), *across]):
                part = part.reshape([-1 if other == axis else 1 for other in range(3)])
                block = block.take(below, axis) * (1 - part) + block.take(above, axis) * part
            values[own] = block
        return values


def prepare_model(
    out: str, model: str | None = None, variable: str | None = None, units: Units = None
) -> dict[str, float | None]:
    """Write a velocity model as a store, and check it.

    Args:
        out: The store.
        model: The file to stage. By default the model is of layers and a salt dome.
        variable: The velocity's array, if the file holds several.
        units: Units that the file lacks or misspells, by variable: `{"depth": "km"}` or `"depth=km,vp=km/s"`.
    """
    if model:
        hpckit.stage(model, out, variables=variable, overwrite=True)
    else:
        _write_salt_dome(Path(out))
    checked = open_model(out, variable, units)
    for note in checked.notes:
        print(f"note: {note}")
    speeds = f"velocities from {checked.slowest:,.0f} to {checked.fastest:,.0f} m/s"
    if doubt := checked.doubts[0]:
        # A simulation that is given its `size` needs no unit of length. Any other refuses this model.
        print(f"{speeds}\nwarning: {doubt}")
        return {"slowest": checked.slowest, "fastest": checked.fastest, "extent": None}
    print(f"{speeds}, over {checked.extent / 1000:,.1f} km")
    return {"slowest": checked.slowest, "fastest": checked.fastest, "extent": checked.extent}


def open_model(store: str, variable: str | None = None, units: Units = None) -> Model:
    group = hpckit.open_store(store)
    name = _choose_variable(dict(group.arrays()), variable)
    array = group[name]
    dims = dimension_names(array)
    varying = [axis for axis, length in enumerate(array.shape) if length > 1]
    coordinates = {axis: group[dims[axis]] for axis in varying if dims[axis] in group and group[dims[axis]].ndim == 1}
    vertical = (
        a
        for a in varying
        if dims[a].lower() in _DEPTH_NAMES or (a in coordinates and "positive" in coordinates[a].attrs)
    )
    depth = next(vertical, varying[0])
    across = [axis for axis in varying if axis != depth]
    if dims[across[0]].lower().startswith(("x", "lon")):
        across.reverse()
    axes = (depth, *([None] * (2 - len(across))), *across)
    positions = [
        _positions(coordinates[axis], dims[axis])
        if axis in coordinates
        else np.arange(1.0 if axis is None else array.shape[axis])
        for axis in axes
    ]
    if points_up(dims[depth], coordinates[depth].attrs if depth in coordinates else {}):
        positions[0] = -positions[0]
    stated = stated_units(units, [name, *(dims[axis] for axis in coordinates)])
    size: list[float] = []
    doubts: list[hpckit.InputError | None] = []
    for axis, places in zip(axes, positions, strict=True):
        length, doubt = 0.0, None
        if axis in coordinates:
            try:
                length = _length(dims[axis], places, stated.get(dims[axis]) or units_of(coordinates[axis]))
            except hpckit.InputError as error:
                doubt = error
        size.append(length)
        doubts.append(doubt)
    slowest, fastest = _range(array, name, axes)
    scale, notes = _scale(name, stated.get(name) or units_of(array), fastest)
    speeds = (scale, slowest * scale, fastest * scale)
    return Model(store, name, axes, tuple(positions), *speeds, tuple(size), tuple(doubts), notes)


def _length(name: str, places: NDArray[np.float64], units: str) -> float:
    """The metres that a coordinate spans, or 0 if it only numbers the samples."""
    remedy = f"State it with `units`, as in {name}=km, or give `spacing` and `size`."
    if units:
        try:
            return float(np.ptp(places)) * hpckit.in_metres(units)
        except hpckit.InputError as error:
            raise hpckit.InputError(error.cause, remedy, f"the coordinate {name}") from None
    if abs(places[0]) in (0, 1) and (np.diff(np.abs(places)) == 1).all():
        return 0.0
    raise hpckit.InputError("it has no unit", remedy, f"the coordinate {name}")


def _scale(name: str, units: str, fastest: float) -> tuple[float, tuple[str, ...]]:
    """The m/s in one stored unit, and a note if the file does not say."""
    if not units:
        units = "km/s" if fastest < _KILOMETRES_BELOW else "m/s"
        note = f"{name} has no unit, and at up to {fastest:,.6g} is read as {units}; `units` states another"
        return hpckit.in_metres_per_second(units), (note,)
    try:
        return hpckit.in_metres_per_second(units), ()
    except hpckit.InputError as error:
        raise hpckit.InputError(error.cause, f"State it with `units`, as in {name}=km/s.", name) from None


def _choose_variable(arrays: dict[str, Any], wanted: str | None) -> str:
    usable = [
        n
        for n, a in arrays.items()
        if sum(length > 1 for length in a.shape) in (2, 3) and a.dtype.kind in "iuf" and a.size
    ]
    named = [name for name in usable if (name == wanted if wanted else name.lower() in _VELOCITY_NAMES)]
    if len(named) == 1 or (len(usable) == 1 and not wanted):
        return (named or usable)[0]
    if usable:
        raise hpckit.InputError(
            "it is not clear which array is the velocity", f"Set variable to one of: {', '.join(usable)}."
        )
    found = ", ".join(f"{name} {array.shape}" for name, array in arrays.items()) or "no array"
    raise hpckit.InputError(f"the model has no 2-D or 3-D array of numbers; it holds {found}", "Give a velocity model.")


def _positions(coordinate: Any, name: str) -> NDArray[np.float64]:
    if coordinate.dtype.kind not in "iuf":
        return np.arange(float(coordinate.size))
    values = hpckit.unpack(coordinate, coordinate[:], np.float64)
    if not np.isfinite(values).all() or not np.ptp(values):
        raise hpckit.InputError(
            f"the coordinate {name} has a gap or spans nothing", "Mend it, or remove it from the file."
        )
    return values


def _weights(
    positions: NDArray[np.float64], fractions: NDArray[np.float64]
) -> tuple[NDArray[np.intp], NDArray[np.intp], Floats]:
    """For each grid point, the samples on either side and the weight of the second. A repeated position is a jump."""
    order = np.arange(len(positions))[:: 1 if positions[-1] >= positions[0] else -1]
    order = order[np.argsort(positions[order], kind="stable")]
    rising = positions[order]
    points = np.interp(fractions, (0, 1), (rising[0], rising[-1]))
    lower = np.searchsorted(rising, points, side="right") - 1
    lower = np.minimum(lower, np.searchsorted(rising, rising[-1]))  # a jump at the very bottom lies outside the model
    upper = np.minimum(lower + 1, len(rising) - 1)
    gap = rising[upper] - rising[lower]
    fraction = np.divide(points - rising[lower], gap, out=np.zeros(len(points)), where=gap > 0)
    return order[lower], order[upper], fraction.astype(np.float32)


def _select(array: Any, axes: tuple[int | None, ...], depths: slice) -> NDArray[Any]:
    """Some depths of the array, as (z, y, x)."""
    block = np.asarray(array[tuple(depths if axis == axes[0] else slice(None) for axis in range(array.ndim))])
    order = [axis for axis in axes if axis is not None]
    block = block.transpose(*order, *(axis for axis in range(array.ndim) if axis not in order))
    return block.reshape(block.shape[0], -1 if len(order) == 3 else 1, block.shape[len(order) - 1])


def _range(array: Any, name: str, axes: tuple[int | None, ...]) -> tuple[float, float]:
    depths = array.shape[axes[0]]
    step = max(_PIECE * depths // array.size, 1)
    slowest, fastest = np.inf, 0.0
    for first in range(0, depths, step):
        block = hpckit.unpack(array, _select(array, axes, slice(first, first + step)))
        if (bad := np.argwhere(~(np.isfinite(block) & (block > 0)))).size:
            z, y, x = bad[0]
            cause = f"{name} is {block[z, y, x]} at z={first + z}, y={y}, x={x}, and a velocity must be positive"
            raise hpckit.InputError(cause, "Fill the gaps in the model, or choose another variable.")
        slowest, fastest = min(slowest, float(block.min())), max(fastest, float(block.max()))
    return slowest, fastest


def _write_salt_dome(path: Path, points: int = 128) -> None:
    z, y, x = np.meshgrid(*[np.linspace(0, 1, points, dtype=np.float32)] * 3, indexing="ij", sparse=True)
    radius = np.hypot(x - 0.42, y - 0.45)
    # The sediments dip, and the rising salt has dragged them up around itself.
    burial = z + 0.08 * (x - 0.5) + 0.25 * z * np.exp(-((radius / 0.3) ** 2))
    layers = np.array([1800, 2200, 2600, 3000, 3400], np.float32)[np.digitize(burial, [0.22, 0.42, 0.62, 0.82])]
    velocity = np.where(z > 0.52 + 0.5 * (radius / 0.27) ** 4, np.float32(4500), layers)
    axis = np.linspace(0, DEFAULT_EXTENT, points)
    arrays = [hpckit.ArraySpec(name, axis.shape, axis.dtype, (name,), {"units": "m"}) for name in "zyx"]
    arrays.append(hpckit.ArraySpec("velocity", velocity.shape, velocity.dtype, ("z", "y", "x"), {"units": "m/s"}))
    writer = hpckit.StoreWriter(path, arrays, {"": {"title": "Layered sediments with a salt dome"}}, overwrite=True)
    writer.begin()
    writer.publish(
        [*writer.write_array("velocity", velocity), *(r for n in "zyx" for r in writer.write_array(n, axis))]
    )
