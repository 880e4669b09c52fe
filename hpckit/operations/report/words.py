"""A report's figures in words, for the terminal and the page alike."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Mapping
from typing import Any

from hpckit.model.units import human_size, human_time, plural

MISSING = "not measured"
UNLIMITED = "no limit"
Figures = Mapping[str, Any]


def shown(value: Any, spell: Callable[[Any], str]) -> str:
    return MISSING if value is None else spell(value)


def amount(number: float) -> str:
    return (
        f"{number:,.0f}"
        if number >= 100
        else f"{number:.3g}"
        if number >= 0.001
        else f"{number:.4f}"
        if number
        else "0"
    )


def totals(report: Figures) -> list[tuple[str, str]]:
    lost = f" ({amount(report['lost_gpu_hours'])} in failed or cancelled attempts)" * bool(report["lost_gpu_hours"])
    return [
        ("wall time", shown(report["seconds"], human_time)),
        ("GPU-hours", amount(report["gpu_hours"]) + lost),
        ("CPU-hours", amount(report["cpu_hours"])),
        ("GPU energy", shown(report["energy_kwh"], lambda kwh: f"{amount(kwh)} kWh")),
        ("cost", f"{amount(report['cost'])} {report['currency']}".strip() if report["cost"] is not None else "unknown"),
    ]


def use_against_request(step: Figures) -> list[tuple[str, str, str, float | None]]:
    """Each resource: its name, what was used, what was asked for, and the share."""
    asked, used = step["requested"], step["used"]

    def row(name: str, key: str, spell: Callable[[Any], str]) -> tuple[str, str, str, float | None]:
        share = used[key] / asked[key] if used[key] is not None and asked[key] else None
        return name, shown(used[key], spell), spell(asked[key]) if asked[key] else UNLIMITED, share

    gpus = [("GPUs", shown(used["gpu_use"], "{:.0%} busy".format), str(asked["gpus"]), used["gpu_use"])]
    return [
        *gpus * bool(asked["gpus"]),
        row("CPUs", "cpus", lambda cpus: f"{round(cpus, 1):g}"),
        row("memory", "memory", human_size),
        row("time", "time", human_time),
    ]


def use_and_request(used: str, asked: str) -> str:
    """Two cells of `use_against_request` as one phrase."""
    if asked == UNLIMITED:
        return f"{used} ({UNLIMITED})"
    return f"{used} ({asked} requested)" if used == MISSING else f"{used} of {asked}"


def storage(step: Figures) -> str:
    def way(verb: str, key: str) -> str:
        total, rate = step["storage"][key], step["storage"][f"peak_{key}_rate"]
        return f"{verb} {shown(total, human_size)}" + (f" at up to {human_size(rate)}/s" if rate else "")

    return f"{way('read', 'read')}, {way('wrote', 'written')}"


def lost_time(task: Figures) -> str:
    spent = ", ".join(f"{key} {shown(seconds, human_time)}" for key, seconds in task["seconds"].items())
    return f"{plural(len(task['interruptions']), 'interruption')}; {spent}"


def resources_block(step: Figures) -> str:
    def spelt(value: Any) -> str:
        return value if isinstance(value, str) and re.fullmatch(r"[\w.-]+", value) else json.dumps(value)

    return f"resources: {{{', '.join(f'{key}: {spelt(value)}' for key, value in step['suggested'].items())}}}"


def queued(step: Figures) -> float:
    """The longest that one of its jobs waited after it was ready."""
    return float(max(job["began"] - job["ready"] for job in step["jobs"]))
