"""Compares each way of submitting with plain sbatch, job by job, on the busy machine."""

from __future__ import annotations

import random
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

#: Ways of submitting, and what to call them.
WAYS = {
    "sbatch": "plain sbatch",
    "switches": "sbatch --switches",
    "any": "hpckit any",
    "compact": "hpckit compact",
    "strict": "hpckit strict",
}
#: Jobs that arrive together meet the same queue, so the intervals draw runs of so many jobs.
RUN_OF_JOBS = 5
DRAWS = 2000


@dataclass(frozen=True)
class Job:
    size: int
    groups: int
    #: Seconds. A job that starts at the scheduler's first pass has waited one step, so none is 0.
    wait: int


@dataclass(frozen=True)
class Outcome:
    """The measured jobs in the order of their arrival, and means over the steps after the warm-up."""

    jobs: tuple[Job, ...]
    busy: float
    waiting: float
    has_queue: float
    helpers: int


@dataclass(frozen=True)
class Ratio:
    """A geometric mean of sbatch's figure over another way's, with its 90 % bootstrap interval."""

    mean: float
    low: float
    high: float

    def __str__(self) -> str:
        return f"{self.mean:.2f} ({self.low:.2f} to {self.high:.2f})"


def outcome(lines: Sequence[Mapping[str, Any]]) -> Outcome:
    """From what busy.py prints."""
    *started, machine = lines
    in_order = sorted(started, key=lambda line: line["arrival"])
    return Outcome(tuple(Job(line["size"], line["spans"][0], line["wait"]) for line in in_order), **machine)


def pooled(outcomes: Sequence[Outcome]) -> Outcome:
    """Those of several seeds as one."""
    return Outcome(
        jobs=tuple(job for own in outcomes for job in own.jobs),
        busy=statistics.mean(own.busy for own in outcomes),
        waiting=statistics.mean(own.waiting for own in outcomes),
        has_queue=statistics.mean(own.has_queue for own in outcomes),
        helpers=sum(own.helpers for own in outcomes),
    )


def compare(plain: Outcome, other: Outcome) -> tuple[Ratio, Ratio]:
    """In groups spanned, and in time waited."""
    pairs = list(zip(plain.jobs, other.jobs, strict=True))
    assert all(theirs.size == ours.size for theirs, ours in pairs)
    spans = [theirs.groups / ours.groups for theirs, ours in pairs]
    waits = [theirs.wait / ours.wait for theirs, ours in pairs]
    return _ratio(spans), _ratio(waits)


def describe(outcomes: Mapping[str, Outcome]) -> str:
    lines = []
    for way, own in outcomes.items():
        span, wait = compare(outcomes["sbatch"], own)
        groups, minutes = [job.groups for job in own.jobs], [job.wait / 60 for job in own.jobs]
        lines += [
            f"{WAYS[way]}: span {span}, wait {wait}",
            f"    groups: geometric mean {statistics.geometric_mean(groups):.2f}; minutes waited: geometric mean "
            f"{statistics.geometric_mean(minutes):.0f}, mean {statistics.mean(minutes):.0f}, most {max(minutes):.0f}",
            f"    {own.busy:.1%} busy; a queue {own.has_queue:.0%} of the time, of {own.waiting:.0f} jobs on average; "
            f"{own.helpers / len(own.jobs):.1f} helpers for each of {len(own.jobs)} jobs",
        ]
    return "\n".join(lines)


def _ratio(ratios: Sequence[float]) -> Ratio:
    runs = [ratios[first : first + RUN_OF_JOBS] for first in range(0, len(ratios), RUN_OF_JOBS)]
    draw = random.Random(0)
    means = [
        statistics.geometric_mean(ratio for run in draw.choices(runs, k=len(runs)) for ratio in run)
        for _ in range(DRAWS)
    ]
    twentieths = statistics.quantiles(means, n=20)
    return Ratio(statistics.geometric_mean(ratios), twentieths[0], twentieths[-1])
