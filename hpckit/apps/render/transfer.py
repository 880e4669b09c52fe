"""From values to colours and opacities, and the range of values that is worth showing."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

import hpckit
from hpckit.apps import need
from hpckit.apps.render.bricks import Floats
from hpckit.apps.render.camera import Doubles
from hpckit.apps.render.ray import ENTRIES

#: For values around zero, on a dark ground: cold below, warm above, and brighter further out.
_SIGNED_COLOURS = {
    0: (0.55, 0.9, 1),
    0.275: (0.1, 0.5, 1),
    0.44: (0.1, 0.17, 0.62),
    0.5: (0.13, 0.13, 0.17),
    0.56: (0.62, 0.1, 0.1),
    0.725: (1, 0.4, 0.08),
    1: (1, 0.93, 0.55),
}
OPACITIES = ("auto", "ramp", "signed", "shells", "solid", "none")
#: An opacity of 1 dims light by the factor e this many times along the volume's longest edge.
DENSITY = 110
#: A snapshot's range is judged from about this many of its cells.
SAMPLE = 2**19
#: Frames whose amplitudes differ by more than this each get their own range.
_STEADY = 4


@dataclass(frozen=True)
class Summary:
    """One snapshot's values, without their outliers."""

    low: float
    high: float
    #: A magnitude that few of the cells exceed that are not about zero.
    amplitude: float


def summarise(values: Floats) -> Summary | None:
    """None if no value is finite."""
    if not (values := values[np.isfinite(values)]).size:
        return None
    magnitudes = np.abs(values)
    active = magnitudes[magnitudes > 0.02 * magnitudes.max()]
    # Where most cells hold one background value, percentiles of them all would miss what stands out from it.
    background = np.median(values)
    distance = np.abs(values - background)
    standing_out = values[distance > 0.02 * np.quantile(distance, 0.9999)]
    low, high = np.quantile(standing_out, [0.005, 0.995]) if standing_out.size else (background, background)
    amplitude = np.quantile(active, 0.97) if active.size else 0
    return Summary(float(min(low, background)), float(max(high, background)), float(amplitude))


def choose_ranges(summaries: Sequence[Summary | None], wanted: str) -> list[tuple[float, float]]:
    """Each snapshot's range. `wanted` is auto, fixed or follow. Values of both signs get one that is symmetric."""
    known = [summary for summary in summaries if summary]
    both = sum(min(-summary.low, summary.high) > 0.1 * max(-summary.low, summary.high) for summary in known)
    if 2 * both >= max(sum(summary.amplitude > 0 for summary in known), 1):
        amplitudes = [summary.amplitude if summary else 0 for summary in summaries]
        steady = max(amplitudes) <= _STEADY * np.median(amplitudes)
        if wanted == "follow" or (wanted == "auto" and not steady):
            return [_widened(-scale, scale) for scale in following(amplitudes)]
        return [_widened(-max(amplitudes), max(amplitudes))] * len(summaries)
    overall = _widened(min(summary.low for summary in known), max(summary.high for summary in known))
    return [_widened(own.low, own.high) if own and wanted == "follow" else overall for own in summaries]


def following(amplitudes: Sequence[float]) -> list[float]:
    """Scales that follow a wave as it spreads and fades.

    Spreading alone dims a wave as 1/t. A frame far dimmer than that holds only what is left over, and stays dim.
    """
    ages = np.arange(1, len(amplitudes) + 1)
    return [float(scale) for scale in np.maximum(amplitudes, 0.45 * np.quantile(ages * amplitudes, 0.65) / ages)]


def colour_map(given: Any, signed: bool) -> Doubles:
    """Red, green and blue for each entry. `given` is auto, signed, a map of Matplotlib's, or a list of colours."""
    places = np.linspace(0, 1, ENTRIES)
    if (name := ("signed" if signed else "viridis") if given == "auto" else given) == "signed":
        return _blend(places, list(_SIGNED_COLOURS), list(_SIGNED_COLOURS.values()))
    need("matplotlib")
    import matplotlib.colors

    if isinstance(name, str) and name in matplotlib.colormaps:
        return np.asarray(matplotlib.colormaps[name](places)[:, :3])
    if isinstance(name, list | tuple) and len(name) > 1 and all(map(matplotlib.colors.is_color_like, name)):
        return _blend(places, np.linspace(0, 1, len(name)), [matplotlib.colors.to_rgb(colour) for colour in name])
    remedy = hpckit.suggest(name, ["auto", "signed", *matplotlib.colormaps]) if isinstance(name, str) else ""
    raise hpckit.InputError(f"colors is {given!r}", remedy or "Give two or more colours, such as [navy, '#ffcc00'].")


def opacity_curve(given: Any, low: float, high: float) -> Doubles:
    """From 0 to 1 for each entry. `given` is one of OPACITIES, or pairs of a value and its opacity."""
    places = np.linspace(0, 1, ENTRIES)
    if not isinstance(given, str):
        values, opacities = np.transpose(given)
        return np.asarray(np.interp(low + places * (high - low), values, opacities))
    curves = {
        "ramp": 0.45 * np.clip((places - 0.08) / 0.92, 0, 1) ** 2.2,
        "signed": np.clip((np.abs(2 * places - 1) - 0.14) / 0.86, 0, 1) ** 1.2,
        "shells": np.clip(1 - np.abs((4 * places) % 1 - 0.5) / 0.14, 0, 1) * (0.08 + 0.7 * places**2),
        "solid": np.full(ENTRIES, 10.0),
        "none": np.zeros(ENTRIES),
    }
    return np.asarray(curves[("signed" if low == -high else "ramp") if given == "auto" else given])


def make_table(colours: Doubles, opacities: Doubles, thickness: float) -> Floats:
    """Red, green, blue and one sample's opacity for each entry, and then for NaN, which is clear.

    `thickness` is a sample's share of the volume's longest edge, so that a finer grid does not look denser.
    """
    table = np.zeros((ENTRIES + 1, 4), np.float32)
    table[:ENTRIES, :3], table[:ENTRIES, 3] = colours, -np.expm1(-DENSITY * thickness * opacities)
    return table


def _blend(places: Doubles, stops: Any, colours: Any) -> Doubles:
    return np.stack([np.interp(places, stops, channel) for channel in np.transpose(colours)], axis=1)


def _widened(low: float, high: float) -> tuple[float, float]:
    """A constant still needs a range. It is shown at the top of it, unless it is zero."""
    if high - low > max(1e-6 * abs(high), 1e-30):
        return low, high
    return (high - abs(high), high) if abs(high) > 1e-30 else (-1.0, 1.0)
