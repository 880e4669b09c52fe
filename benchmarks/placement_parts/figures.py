"""Draws the results. Matplotlib is installed apart from the product."""

from __future__ import annotations

import itertools
import statistics
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from benchmarks.placement_parts.comparison import WAYS, Outcome

LIBRARY = Path(__file__).resolve().parents[1] / ".peers/plot"
#: `any` asks for what plain sbatch does, so its mark is one that can lie on the other.
STYLES = {
    "sbatch": ("#d1603d", "o"),
    "switches": ("#c99a06", "s"),
    "any": ("#222222", "+"),
    "compact": ("#2274a5", "o"),
    "strict": ("#5b8c5a", "D"),
}


def plot_quiet(results: Sequence[Mapping[str, Any]], file: Path) -> None:
    machines = list(dict.fromkeys(result["machine"] for result in results))
    figure = _figure(4.6 * len(machines), 6)
    grid = figure.subplots(2, len(machines), squeeze=False, sharex=True)
    for (row, level, label), (column, machine) in itertools.product(
        ((0, 0, "switches under the top one"), (1, -1, "leaves")), enumerate(machines)
    ):
        axes, own = grid[row][column], [result for result in results if result["machine"] == machine]
        sizes = sorted({result["size"] for result in own})
        for who, colour in (("sbatch", "#d1603d"), ("hpckit", "#2274a5")):
            spans = [[result[who][level] for result in own if result["size"] == size] for size in sizes]
            axes.fill_between(sizes, [*map(min, spans)], [*map(max, spans)], color=colour, alpha=0.15, linewidth=0)
            axes.plot(sizes, [*map(statistics.mean, spans)], "o-", color=colour, label=who)
        axes.set(xscale="log", xticks=sizes, xticklabels=sizes, ylabel=label, ylim=(0, None))
        axes.set(**{"xlabel": "nodes in the job"} if row else {"title": machine})
        axes.minorticks_off()
    grid[0][0].legend(title="mean and range over occupancies")
    figure.savefig(file, dpi=110)


def plot_busy(outcomes: Mapping[str, Outcome], file: Path) -> None:
    """Groups spanned against time waited: for all the jobs, and for each size."""
    figure = _figure(9.2, 4.2)
    overall, by_size = figure.subplots(1, 2)
    for way, outcome in outcomes.items():
        colour, marker = STYLES[way]
        sizes = sorted({job.size for job in outcome.jobs})
        overall.plot(*_means(outcome, sizes), marker, color=colour, markersize=10, label=WAYS[way])
        points = [_means(outcome, [size]) for size in sizes]
        by_size.plot(*zip(*points, strict=True), f"{marker}-", color=colour, linewidth=0 if way == "any" else 1)
        for size, point in zip(sizes, points, strict=True):
            if way != "any":
                by_size.annotate(size, point, xytext=(5, 3), textcoords="offset points", color=colour, fontsize=8)
    for axes, title in ((overall, "all jobs"), (by_size, "by nodes in the job")):
        axes.set(title=title, xlabel="minutes waited (geometric mean)")
        axes.set(ylabel="switches under the top one (geometric mean)")
        axes.set_xscale("log")
        axes.margins(x=0.1)
        axes.set(ylim=(0, 1.05 * axes.get_ylim()[1]))
        axes.xaxis.set_major_formatter("{x:g}")
        axes.tick_params(which="minor", labelbottom=False)
        axes.grid(alpha=0.2)
    overall.legend(loc="upper right")
    figure.savefig(file, dpi=110)


def _means(outcome: Outcome, sizes: Sequence[int]) -> tuple[float, float]:
    jobs = [job for job in outcome.jobs if job.size in sizes]
    minutes = statistics.geometric_mean(job.wait / 60 for job in jobs)
    return minutes, statistics.geometric_mean(job.groups for job in jobs)


def _figure(width: float, height: float) -> Any:
    if not LIBRARY.exists():
        subprocess.run([sys.executable, "-m", "pip", "install", "-q", "--target", LIBRARY, "matplotlib"], check=True)
    sys.path.append(str(LIBRARY))
    from matplotlib.figure import Figure

    return Figure(figsize=(width, height), layout="constrained")
