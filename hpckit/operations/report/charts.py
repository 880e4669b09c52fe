"""The timeline, and the pieces of any chart, as SVG."""

from __future__ import annotations

from hpckit.model.units import human_time
from hpckit.operations.report.words import Figures
from hpckit.views import markup
from hpckit.views.markup import COLOURS, GREY, Html, tag

WIDTH = 940
#: The timeline shows this many jobs of a step: its retries and failures first.
MAX_JOBS = 24


def timeline(report: Figures) -> Html:
    left, began, seconds = 150, report["began"], max(report["seconds"], 1)
    parts, y = [], 4

    def span(first: float, last: float, height: int, colour: str, title: str) -> Html:
        x, width = (round(part / seconds * (WIDTH - left - 30), 1) for part in (first - began, last - first))
        box = {"x": left + x, "y": y + (12 - height) / 2, "width": max(width, 1.5), "height": height}
        return tag("rect", tag("title", title), **box, rx=2, fill=colour)

    for name, step in report["steps"].items():
        telling = sorted(step["jobs"], key=lambda job: job["state"] == "succeeded" and not job["retry"])[:MAX_JOBS]
        parts.append(label(cut(name, 18), 0, y + 10, font_weight=600))
        for job in sorted(telling, key=lambda job: job["began"]):
            how = " ".join(filter(None, (job["state"], job["reason"].replace("_", " "), "retry" * job["retry"])))
            ran = f"job {job['id']}: {how}, {human_time(job['ended'] - job['began'])}"
            parts += [
                span(job["submitted"], job["ready"], 2, "#8885", "waits for the steps before it"),
                span(job["ready"], job["began"], 8, "#8889", f"queued for {human_time(job['began'] - job['ready'])}"),
                span(job["began"], job["ended"], 12, COLOURS.get(job["state"], GREY), ran),
                *([label("retry", left - 6, y + 10, font_size=10, text_anchor="end", opacity=0.7)] * job["retry"]),
            ]
            y += 15
        if (rest := len(step["jobs"]) - len(telling)) or not telling:
            parts.append(
                label(f"and {rest:,} more" if rest else "has not run", left, y + 10, font_size=11, opacity=0.6)
            )
            y += 15
        y += 8
    units = (1, 2, 5, 10, 30, 60, 120, 300, 600, 1800, 3600, 7200, 21600, 43200, 86400, 604800)
    unit = next((unit for unit in units if seconds / unit <= 9), round(seconds / 8))
    for moment in range(0, int(seconds) + 1, unit):
        x = left + moment / seconds * (WIDTH - left - 30)
        parts.insert(0, tag("line", x1=x, x2=x, y1=0, y2=y, stroke="#8883"))
        parts.append(label(human_time(moment), x, y + 13, font_size=11, text_anchor="middle", opacity=0.7))
    keys = {"waiting for a step": "#8885", "queued": "#8889"}
    keys |= {state: COLOURS[state] for state in ("running", "succeeded", "paused", "failed")}
    legend = (markup.join(markup.bar([(1, colour)], 14), f" {word}") for word, colour in keys.items())
    return markup.join(
        svg(WIDTH, y + 18, "Each job's time", *parts), markup.note(markup.join(*legend, separator=" &emsp;"))
    )


def svg(width: float, height: float, title: str, *parts: Html) -> Html:
    style = f"width:{width}px;max-width:100%;font-size:13px"
    return tag("svg", *parts, viewBox=f"0 0 {width} {height}", role="img", aria_label=title, style=style)


def label(text: str, x: float, y: float, **attributes: object) -> Html:
    return tag("text", text, x=x, y=y, fill="currentColor", **attributes)


def cut(text: str, length: int) -> str:
    return text if len(text) <= length else text[: length - 1] + "…"
