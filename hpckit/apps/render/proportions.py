"""How long a picture's edges are, and what must be said where those are not the true lengths."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from hpckit.apps.render.axis import Axis, Direction

#: Where coordinates do not give its proportions, no edge of a volume is drawn shorter than this part of the longest.
_THINNEST = 0.25
_NOT_TO_SCALE = "not to scale"


@dataclass(frozen=True)
class Scale:
    #: For each frame; "" if the picture is true, as far as is known.
    remark: str = ""
    #: For the log.
    notes: tuple[str, ...] = ()


def cell_lengths(axes: Sequence[Axis]) -> list[float] | None:
    """The mean length of each axis' cells, all in one unit. None if the coordinates do not tell.

    An axis of one cell gets the shortest.
    """
    varying = [axis for axis in axes if axis.length > 1]
    if not varying or any(axis.positions is None or axis.is_dated for axis in varying):
        return None
    same_units = len({axis.units for axis in varying}) == 1
    if not same_units and not all(axis.metres for axis in varying):
        return None
    # Numbers without a unit are comparable as x, y and z, but not as a survey's lines and samples.
    if not varying[0].units and any(axis.direction in (Direction.UNKNOWN, Direction.TIME) for axis in varying):
        return None
    lengths = []
    for axis in axes:
        positions = axis.positions
        if positions is None or axis.length == 1:
            lengths.append(math.inf)
            continue
        length = float(np.ptp(positions)) / (axis.length - 1)
        lengths.append(length if same_units else length * (axis.metres or 1))
    return [min(lengths) if length == math.inf else length for length in lengths]


def volume_spacing(axes: Sequence[Axis]) -> tuple[float, ...]:
    """True proportions if the coordinates tell them; else cells are cubes, as far as that shows anything."""
    if lengths := cell_lengths(axes):
        return tuple(length / min(lengths) for length in lengths)
    longest = max(axis.length for axis in axes) - 1
    return tuple(max(_THINNEST * longest / (axis.length - 1), 1.0) if axis.length > 1 else 1.0 for axis in axes)


def volume_scale(axes: Sequence[Axis], spacing: Sequence[float]) -> Scale:
    """What is untrue of a volume whose cells are drawn with the lengths `spacing`."""
    varying = [number for number, axis in enumerate(axes) if axis.length > 1]
    if all(axes[number].values is None for number in varying):
        note = "there are no coordinates to give the volume's proportions"
        if stretched := stretch([axes[number] for number in varying], [spacing[number] for number in varying]):
            return Scale(_NOT_TO_SCALE, (f"{note}; it is drawn with {stretched}, against cells that are cubes",))
        return Scale("", (f"{note}, so its cells are drawn as cubes",))
    if axes[1].is_latitude and axes[2].is_longitude and not (axes[1].metres and axes[2].metres):
        return Scale(_NOT_TO_SCALE, ("the volume is not to scale: latitude and longitude are drawn as a box's edges",))
    lengths = cell_lengths(axes)
    if lengths is None:
        return Scale(_NOT_TO_SCALE, (f"the volume is not to scale: {_why_unknown([axes[n] for n in varying])}",))
    remarks = [stretch([axes[n] for n in varying], [spacing[n] / lengths[n] for n in varying])]
    remarks += [f"uneven {axis.name} drawn evenly" for axis in axes if _is_uneven(axis)]
    remark = not_to_scale(", ".join(filter(None, remarks)))
    notes = [f"the volume is {remark}"] if remark else []
    if not any(axes[number].units for number in varying):
        notes.append("the coordinates have no units, and are drawn as if they shared one; `units` states them")
    return Scale(remark, tuple(notes))


def not_to_scale(why: str) -> str:
    return f"{_NOT_TO_SCALE}: {why}" if why else ""


def stretch(axes: Sequence[Axis], factors: Sequence[float]) -> str:
    """In words, which axes are drawn at a larger scale than the others; "" if none is, by more than 2 %."""
    relative = [factor / min(factors) for factor in factors]
    return ", ".join(
        f"{axis.name} stretched {float(f'{factor:.3g}'):g} times"
        for axis, factor in zip(axes, relative, strict=True)
        if factor > 1.02
    )


def _why_unknown(axes: Sequence[Axis]) -> str:
    reasons = []
    for axis in axes:
        if axis.positions is None:
            reasons.append(f"{axis.name} has no coordinate that runs one way")
        elif not axis.units:
            reasons.append(f"{axis.name} has no unit")
        elif not axis.metres:
            reasons.append(f"{axis.name} is in '{axis.units}', which is no known length")
    return f"{'; '.join(reasons)}. `units` states a coordinate's unit, and `aspect` sets the box's edges"


def _is_uneven(axis: Axis) -> bool:
    """Whether even spacing moves a cell by more than 1 % of the axis."""
    positions = axis.positions
    if positions is None:
        return False
    even = np.linspace(positions[0], positions[-1], axis.length)
    return bool(np.abs(positions - even).max() > 0.01 * np.ptp(positions))
