"""Runs and schedules in Prometheus's text format, for the node exporter's textfile collector."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable
from datetime import datetime
from pathlib import Path

from prometheus_client import CollectorRegistry, Gauge, generate_latest

from hpckit.api.run import Run
from hpckit.model.errors import HpckitError
from hpckit.operations.report.figures import report_json
from hpckit.operations.schedules.manage import describe_schedule
from hpckit.operations.schedules.records import ScheduleDir
from hpckit.records.layout import RunDir
from hpckit.system import durable
from hpckit.views.status import count_tasks, idle_gpu_alerts

_RUN_STATES = ("pending", "running", "succeeded", "failed", "cancelled", "blocked", "unknown")
_TASK_STATES = (*_RUN_STATES, "skipped")
_SCHEDULE_STATES = ("active", "paused", "overdue", "disabled")
_HELP = {
    "run_state": "1 for the state that the run is in.",
    "run_tasks": "Tasks of a step in each state.",
    "run_attempts": "Attempts at a step's tasks so far.",
    "run_gpu_seconds": "GPU time that a step's jobs have held.",
    "run_gpu_use_ratio": "The mean use of a step's GPUs.",
    "run_gpu_energy_joules": "Energy that a step's GPUs have drawn.",
    "run_memory_peak_bytes": "The most memory that one of a step's jobs has used.",
    "run_idle_gpu_nodes": "Nodes on which a step has a GPU sitting idle now.",
    "schedule_state": "1 for the state that the schedule is in.",
    "schedule_failures_in_a_row": "Runs that have failed since the last success.",
    "schedule_last_tick_timestamp_seconds": "When a tick last looked at the schedule.",
    "schedule_last_success_timestamp_seconds": "When one of its runs was last seen to succeed.",
    "schedule_next_timestamp_seconds": "Its next due time.",
    "schedule_gpu_seconds": "GPU time that its ended runs held, in the time that its cap covers.",
    "schedule_gpu_limit_seconds": "Its cap.",
}


class _Metrics:
    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        self.gauges: dict[str, Gauge] = {}

    def set(self, name: str, value: float | None, scale: float = 1, /, **labels: str) -> None:
        """What was not measured gets no sample."""
        if value is not None:
            if name not in self.gauges:
                self.gauges[name] = Gauge(f"hpckit_{name}", _HELP[name], list(labels), registry=self.registry)
            self.gauges[name].labels(**labels).set(value * scale)

    def add_run(self, run: Run) -> None:
        state = run.glance(shared=True)
        own = {"workflow": state.plan.name, "run": run.name}
        for word in _RUN_STATES:
            self.set("run_state", state.state == word, **own, state=word)
        for name, step in report_json(state)["steps"].items():
            counts, used = count_tasks(state.tasks[name]), step.get("used", {})
            for word in _TASK_STATES:
                self.set("run_tasks", counts[word], **own, step=name, state=word)
            self.set("run_attempts", step["attempts"], **own, step=name)
            self.set("run_gpu_seconds", step["gpu_hours"], 3600, **own, step=name)
            self.set("run_gpu_use_ratio", used.get("gpu_use"), **own, step=name)
            self.set("run_gpu_energy_joules", step["energy_kwh"], 3.6e6, **own, step=name)
            self.set("run_memory_peak_bytes", used.get("memory"), **own, step=name)
            self.set("run_idle_gpu_nodes", len(idle_gpu_alerts(state, name)), **own, step=name)

    def add_schedule(self, folder: ScheduleDir) -> list[Run]:
        """Gives its latest run, if it has one."""
        facts = describe_schedule(folder)
        own, tick = {"schedule": facts["name"]}, facts["last_tick"]
        for word in _SCHEDULE_STATES:
            self.set("schedule_state", facts["state"] == word, **own, state=word)
        self.set("schedule_failures_in_a_row", facts["failures_in_a_row"], **own)
        self.set("schedule_last_tick_timestamp_seconds", tick and tick["time"], **own)
        self.set("schedule_last_success_timestamp_seconds", facts["last_success"], **own)
        self.set("schedule_next_timestamp_seconds", datetime.fromisoformat(facts["next"][0]).timestamp(), **own)
        self.set("schedule_gpu_seconds", facts["gpu_hours"], 3600, **own)
        self.set("schedule_gpu_limit_seconds", facts["max_gpu_hours"], 3600, **own)
        latest = facts["last_run"] and facts["last_run"]["run"]
        return [Run(RunDir(Path(latest)))] if latest and os.path.exists(latest) else []


def metrics_text(runs: Iterable[Run], schedules: Iterable[ScheduleDir]) -> str:
    metrics = _Metrics()
    scheduled = [run for folder in schedules for run in metrics.add_schedule(folder)]
    for run in {run.dir: run for run in (*runs, *scheduled)}.values():
        with contextlib.suppress(HpckitError):  # one damaged run must not hide the others
            metrics.add_run(run)
    return generate_latest(metrics.registry).decode()


def write_metrics(file: str, runs: Iterable[Run], schedules: Iterable[ScheduleDir]) -> None:
    """By rename, so that the collector never reads half a file."""
    text = metrics_text(runs, schedules)
    try:
        durable.write(Path(file), text.encode())
    except OSError as error:
        raise HpckitError(f"cannot write the metrics: {error.strerror}", "Check its folder.", file) from None
