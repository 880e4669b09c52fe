"""Three axes of an array, as the ray marcher reads them: a region at a time."""

from __future__ import annotations

import dataclasses
import itertools
import math
from dataclasses import dataclass, replace

import numpy as np

import hpckit
from hpckit.apps.render.axis import Axis
from hpckit.apps.render.bricks import Floats, Region, split
from hpckit.apps.render.field import Field, describe
from hpckit.apps.render.proportions import volume_spacing
from hpckit.apps.render.selection import Selection, captions
from hpckit.apps.render.transfer import SAMPLE, Summary, summarise


@dataclass(frozen=True)
class Volume:
    """As it is shown: z runs down, and an axis of one cell has that cell twice.

    Its `repr` is part of the identity of a folder of frames, so a change to that has all frames drawn again.
    """

    store: str
    #: The array's path in the store; "" if the store is the array.
    name: str
    #: Changes when the array does.
    stamp: tuple[int, ...]
    #: None if the movie runs along no axis.
    snapshots: int | None
    stored: tuple[int, ...]
    chunks: tuple[int, ...]
    flipped: tuple[bool, ...]
    spacing: tuple[float, ...]
    #: For the colour bar, and for each snapshot.
    title: str
    captions: tuple[str, ...]
    selection: Selection = dataclasses.field(repr=False, compare=False)
    axes: tuple[Axis, ...] = dataclasses.field(repr=False, compare=False)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(max(length, 2) for length in self.stored)

    def read(self, snapshot: int, region: Region) -> Floats:
        wanted = tuple(
            slice(0, 1) if n == 1 else slice(n - part.stop, n - part.start) if flipped else part
            for part, n, flipped in zip(region, self.stored, self.flipped, strict=True)
        )
        values = self.selection.read(slice(snapshot, snapshot + 1), wanted)[0]
        values = np.flip(values, tuple(np.flatnonzero(self.flipped)))
        shape = tuple(part.stop - part.start for part in region)
        return np.ascontiguousarray(values) if values.shape == shape else np.broadcast_to(values, shape).copy()

    def summary(self, snapshot: int, room: int) -> Summary | None:
        """From every so-many-th cell: the same ones, however few of them there is `room` for at once."""
        stride = 1
        while math.prod(-(-length // stride) for length in self.shape) > SAMPLE:
            stride += 1
        parts = [
            self.read(snapshot, own)[tuple(slice(-part.start % stride, None, stride) for part in own)].flatten()
            for own in itertools.product(*split(self.shape, room, self.chunks))
        ]
        return summarise(np.concatenate(parts))


def make_volume(field: Field, selection: Selection) -> Volume:
    z, y, x = axes = tuple(field.axes[number] for number in selection.shown)
    north = y.is_latitude or y.attrs.get("standard_name") == "projection_y_coordinate"
    return Volume(
        field.store,
        field.name,
        field.stamp(),
        None if selection.over is None else field.axes[selection.over].length,
        (z.length, y.length, x.length),
        tuple(field.array.chunks[number] for number in selection.shown),
        (_rise(z) > 0 if z.points_up else _rise(z) < 0, _rise(y) > 0 and north, False),
        volume_spacing(axes),
        field.title,
        captions(field, selection),
        selection,
        axes,
    )


def open_backdrop(field: Field, volume: Volume, name: str | None) -> Volume | None:
    """The default, velocity, is taken only where it suits."""
    stored_order = sorted(volume.selection.shown)
    shape = tuple(field.axes[number].length for number in stored_order)
    suitable = [key for key, array in field.arrays.items() if array.shape == shape and key != volume.name]
    if name in suitable:
        shown = tuple(stored_order.index(number) for number in volume.selection.shown)
        selection = replace(volume.selection, name=str(name), over=None, held={}, shown=shown)
        return make_volume(describe(field.store, str(name), field.arrays), selection)
    if name and name != "velocity":
        raise hpckit.InputError(f"there is no backdrop '{name}' of shape {shape}", hpckit.suggest(name, suitable))
    return None


def _rise(axis: Axis) -> float:
    if axis.values is None:
        return 0.0
    return float(axis.values[-1] - axis.values[0])
