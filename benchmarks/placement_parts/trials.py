"""Runs the two measurements, each time in a fresh container."""

from __future__ import annotations

import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from benchmarks.placement_parts import container
from benchmarks.placement_parts.comparison import Outcome, outcome
from benchmarks.placement_parts.controller import LIBRARY
from benchmarks.placement_parts.machine import Machine, occupancies, own_topology, sinfo_text


def with_no_queue(image: str, machine: Machine) -> list[dict[str, Any]]:
    results = []
    for name, free in occupancies(machine).items():
        with container.started(image, machine.topology, sinfo_text(machine, free)) as replay:
            replay.run("/opt/hpckit/slurm/boot", "replay")
            for result in replay.results("quiet", user="researcher"):
                results.append(result | {"machine": machine.name, "occupancy": name})
                print(*(f"{key}={value}" for key, value in results[-1].items()), file=sys.stderr)
    return results


def when_busy(image: str, machine: Machine, way: str, seed: int, jobs: int) -> Outcome:
    with container.started(image, own_topology(machine), sinfo_text(machine, machine.nodes)) as replay:
        replay.write(LIBRARY, _compiled_clock())
        return outcome(replay.results("busy", way, str(seed), str(jobs)))


def _compiled_clock() -> bytes:
    """The image has no compiler, so the host's is used."""
    with tempfile.TemporaryDirectory() as folder:
        source, library = Path(__file__).with_name("clock.c"), Path(folder, "clock.so")
        subprocess.run(["cc", "-O2", "-shared", "-fPIC", "-o", library, source, "-ldl"], check=True)
        return library.read_bytes()
