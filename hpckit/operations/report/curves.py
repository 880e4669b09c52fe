"""A step's metrics as plots, beside the time that it lost."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from hpckit.model.template import as_text
from hpckit.model.units import human_time
from hpckit.operations.report import words
from hpckit.operations.report.charts import cut, label, svg
from hpckit.operations.report.words import Figures
from hpckit.views import markup
from hpckit.views.markup import COLOURS, Html, tag

MAX_PLOTS = 9
MAX_INTERRUPTIONS = 10
_WIDTH, _HEIGHT, _LEFT, _TOP, _BOTTOM = 296, 190, 46, 24, 34
#: One for each task. They can be told apart with any colour vision.
_LINES = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#999933", "#888888")
_LOSSES = {
    "useful": COLOURS["succeeded"],
    "queued": "#8889",
    "restarting": COLOURS["failed"],
    "redone": COLOURS["paused"],
}


def training_section(name: str, tasks: Sequence[Figures]) -> Html:
    metrics = list(dict.fromkeys(metric for task in tasks for metric, curve in task["metrics"].items() if any(curve)))
    plots = tag("div", *(_plot(metric, tasks) for metric in metrics[:MAX_PLOTS]))
    parts = [part for place, task in enumerate(tasks) for part in _time(task, place, is_alone=len(tasks) == 1)]
    return tag("section", tag("h3", name), plots, *parts)


def _time(task: Figures, place: int, is_alone: bool) -> Iterator[Html]:
    seconds = task["seconds"]
    total = sum(value or 0 for value in seconds.values()) or 1
    if not is_alone:
        params = ", ".join(f"{name}={as_text(value)}" for name, value in task["params"].items())
        yield tag("div", markup.bar([(1, _LINES[place])], 14), f" {cut(params, 100)}", style="margin-top:8px")
    yield tag("div", markup.bar([((seconds[key] or 0) / total, colour) for key, colour in _LOSSES.items()], 890))
    keys = (
        markup.join(markup.bar([(1, colour)], 14), f" {key} {words.shown(seconds[key], human_time)}")
        for key, colour in _LOSSES.items()
    )
    yield markup.note(markup.join(*keys, separator=" &emsp;"))
    if is_alone and task["interruptions"]:
        items = (tag("li", cause) for cause in task["interruptions"][:MAX_INTERRUPTIONS])
        yield tag("ol", *items, style="margin:6px 0 0;font-size:13px")


def _plot(metric: str, tasks: Sequence[Figures]) -> Html:
    """A curve is broken, and marked, where its task was started again."""
    curves = [(place, task["metrics"].get(metric, [])) for place, task in enumerate(tasks)]
    points = [point for _, curve in curves for stretch in curve for point in stretch]
    xs, ys = _ticks([x for x, _ in points]), _ticks([y for _, y in points])

    def across(x: float) -> float:
        return round(_LEFT + (x - xs[0]) / (xs[-1] - xs[0]) * (_WIDTH - _LEFT - 18), 1)

    def up(y: float) -> float:
        return round(_HEIGHT - _BOTTOM - (y - ys[0]) / (ys[-1] - ys[0]) * (_HEIGHT - _BOTTOM - _TOP), 1)

    small = {"font_size": 10, "opacity": 0.7}
    parts = [label(cut(metric, 34), _LEFT, 14, font_weight=600)]
    parts.append(label(tasks[0]["axis"], (_WIDTH + _LEFT - 18) / 2, _HEIGHT - 6, text_anchor="middle", **small))
    for y in ys:
        parts.append(tag("line", x1=_LEFT, x2=across(xs[-1]), y1=up(y), y2=up(y), stroke="#8883"))
        parts.append(label(f"{y:.4g}", _LEFT - 5, up(y) + 3, text_anchor="end", **small))
    parts += (label(f"{x:.6g}", across(x), _HEIGHT - _BOTTOM + 13, text_anchor="middle", **small) for x in xs)
    for place, curve in curves:
        for number, stretch in enumerate(filter(None, curve)):
            line = " ".join(f"{across(x)},{up(y)}" for x, y in stretch)
            parts.append(tag("polyline", points=line, fill="none", stroke=_LINES[place], stroke_width=1.3))
            if number or len(stretch) == 1:
                colour = COLOURS["failed"] if number else _LINES[place]
                parts.append(tag("circle", cx=across(stretch[0][0]), cy=up(stretch[0][1]), r=3, fill=colour))
    return svg(_WIDTH, _HEIGHT, metric, *parts)


def _ticks(values: Sequence[float]) -> list[float]:
    """Round numbers that enclose the values."""
    low, high = max(min(values), -1e300), min(max(values), 1e300)
    if high - low <= max(abs(high) * 1e-9, 1e-300):
        low, high = low - (abs(low) / 2 or 1), high + (abs(high) / 2 or 1)
    power = 10.0 ** math.floor(math.log10((high - low) / 4))
    unit = next(power * factor for factor in (1, 2, 5, 10) if (high - low) / (power * factor) <= 5)
    return [number * unit for number in range(math.floor(low / unit), math.ceil(high / unit) + 1)]
