"""A schedule and its history, as they are stored. Each step in a due time's life is a claim, so ticks may race."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

from hpckit.model.errors import InputError, suggest
from hpckit.model.profile import state_folder
from hpckit.records import files


class _Record:
    FORMAT: ClassVar[int] = 1


@dataclass(frozen=True, kw_only=True)
class Policy:
    """docs/reference/schedules.md describes each."""

    overlap: str = "skip"
    missed: str = "latest"
    if_changed: bool = False
    watch: tuple[str, ...] = ()
    keep: int | None = None
    max_gpu_hours: float | None = None
    #: The seconds that the cap covers.
    per: int = 30 * 86400
    pause_after: int = 3
    notify_on: tuple[str, ...] = ("failure", "recovery")
    notify_command: str | None = None
    notify_mail: str | None = None
    #: A URL, or the file that holds one.
    notify_webhook: str | None = None
    metrics: str | None = None


@dataclass(frozen=True)
class Schedule(_Record):
    name: str
    file: str
    #: Where its runs are submitted from.
    directory: str
    params: Mapping[str, Any]
    cron: str
    timezone: str
    via: str
    host: str
    policy: Policy
    #: No time before this is due.
    since: float
    #: What cron's bare environment lacks.
    env: Mapping[str, str] = field(default_factory=dict)
    site: str | None = None
    local: bool = False
    #: By the user.
    paused: bool = False
    #: No failure before this counts towards a pause.
    resumed: float = 0.0


@dataclass(frozen=True)
class Decision(_Record):
    time: float
    #: Why this due time gets no run; "" if it gets one.
    skipped: str = ""


@dataclass(frozen=True)
class Launch(_Record):
    run: str
    #: The most GPU-hours that its plan could use, and a digest of the inputs that it saw.
    gpu_hours: float
    inputs: str
    #: The same for its declared inputs alone, and the stamp of each other `path` param.
    declared: str = ""
    undeclared: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Result(_Record):
    """`state` is succeeded, failed, cancelled or skipped."""

    state: str
    time: float
    message: str = ""
    gpu_hours: float = 0.0
    #: After a success, the stamps of its launch's `undeclared` paths as the run left them.
    undeclared: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Beat(_Record):
    time: float
    host: str


@dataclass
class Due:
    """One due time, in seconds since the epoch, and what has come of it."""

    time: int
    decision: Decision
    launch: Launch | None = None
    result: Result | None = None


@dataclass(frozen=True)
class ScheduleDir:
    path: Path

    @property
    def record(self) -> Path:
        return self.path / "schedule.json"

    @property
    def beat(self) -> Path:
        return self.path / "tick.json"

    @property
    def log(self) -> Path:
        return self.path / "ticks.log"

    def mark(self, due: int, kind: str) -> Path:
        return self.path / "history" / f"{due}.{kind}.json"

    def read(self) -> Schedule:
        return files.read_existing(self.record, Schedule)

    def history(self) -> list[Due]:
        """Oldest first."""
        names = set(files.list_folder(self.path / "history"))
        found = []
        for due in sorted(int(name.partition(".")[0]) for name in names if name.endswith(".decision.json")):
            if decision := files.read(self.mark(due, "decision"), Decision):
                launch = files.read(self.mark(due, "launch"), Launch) if f"{due}.launch.json" in names else None
                result = Result("skipped", decision.time, decision.skipped) if decision.skipped else None
                found.append(Due(due, decision, launch, result or files.read(self.mark(due, "result"), Result)))
        return found

    def forget(self, due: int) -> None:
        marks = sorted((self.path / "history").glob(f"{due}.*"), key=lambda mark: ".decision." not in mark.name)
        for mark in marks:  # the decision goes first, or a tick would find one that has no result
            mark.unlink(missing_ok=True)


def schedule_dir(name: str) -> ScheduleDir:
    return ScheduleDir(state_folder() / "schedules" / name)


def all_schedules() -> list[ScheduleDir]:
    folders = map(schedule_dir, sorted(files.list_folder(state_folder() / "schedules")))
    return [folder for folder in folders if os.path.exists(folder.record)]


def find_schedule(name: str) -> ScheduleDir:
    if name not in (known := [folder.path.name for folder in all_schedules()]):
        raise InputError(f"there is no schedule '{name}'", suggest(name, known))
    return schedule_dir(name)


def failures_in_a_row(schedule: Schedule, history: list[Due]) -> int:
    count = 0
    for result in (due.result for due in history if due.result and due.result.time >= schedule.resumed):
        count = 0 if result.state == "succeeded" else count + (result.state == "failed")
    return count


def why_paused(schedule: Schedule, history: list[Due]) -> str:
    """Empty if it is not."""
    if 0 < schedule.policy.pause_after <= (count := failures_in_a_row(schedule, history)):
        return f"paused after {count} failure{'s' * (count > 1)} in a row"
    return "paused" * schedule.paused
