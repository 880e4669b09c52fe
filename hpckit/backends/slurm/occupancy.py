"""Asks Slurm which nodes the running jobs of all users hold, and for how much longer."""

from __future__ import annotations

import math
import re

from hpckit.backends.base import DeniedError
from hpckit.backends.slurm import commands
from hpckit.model.errors import UnreachableError
from hpckit.placement import hostlist
from hpckit.placement.supply import RunningJob

_TIME_LEFT = re.compile(r"(?:(\d+)-)?(?:(\d+):)?(\d+):(\d+)")


def running_jobs(timeout: float) -> list[RunningJob]:
    """Those that this user may see. Placement can do without them, so a refusal gives none."""
    flags = ["--noheader", "--all", "--states=RUNNING,CONFIGURING", "--format=%L|%N"]
    try:
        return parse_running_jobs(commands.ask(["squeue", *flags], timeout))
    except (DeniedError, UnreachableError):
        return []


def parse_running_jobs(text: str) -> list[RunningJob]:
    """From lines such as `1-02:03:04|gpu[01-04]`. Anything else is what a site's wrapper prints."""
    jobs = []
    for line in text.splitlines():
        left, _, listed = line.strip().partition("|")
        try:
            nodes = tuple(hostlist.expand(listed))
        except ValueError:
            continue
        if nodes:
            jobs.append(RunningJob(nodes, _seconds(left)))
    return jobs


def _seconds(left: str) -> float:
    match = _TIME_LEFT.fullmatch(left)
    if match is None:
        return 0 if left == "INVALID" else math.inf  # it is past its limit, or has none
    days, hours, minutes, seconds = (int(part or 0) for part in match.groups())
    return ((days * 24 + hours) * 60 + minutes) * 60 + seconds
