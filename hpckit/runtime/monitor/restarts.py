"""The first process of a monitored task: it runs the ranks, again after a failure, between its services."""

from __future__ import annotations

import os
import signal
import sys
from dataclasses import replace

from hpckit.model.secrets import redact
from hpckit.model.units import plural
from hpckit.node.signals import Signals
from hpckit.records import files
from hpckit.records.attempt import End, Outcome, Reason
from hpckit.records.layout import Mark
from hpckit.records.training import Restarts
from hpckit.runtime import checkpoints, launch
from hpckit.runtime.monitor.ranks import Monitor
from hpckit.runtime.monitor.services import Services
from hpckit.runtime.task import RANKS_HAVE_ENDED, RESTART, Task

#: It gives up once so many starts in a row have failed without a new checkpoint.
MAX_STARTS_IN_VAIN = 3


def run_monitored(task: Task, play: launch.Play) -> int:
    signals = Signals()
    services = Services(task, signals)
    monitor = Monitor(task, signals, services, is_warned=task.mark(Mark.STOP).exists())
    signal.signal(signal.SIGUSR1, lambda *_: setattr(monitor, "is_warned", True))
    try:
        services.start()
        end = services.fault
        if end is None and not signals.stopped:
            end = _run_with_restarts(monitor, play)
    finally:
        services.stop()
    if end is None:
        return int(signals.stopped is not None and not task.step.checkpoint)
    if end.outcome is Outcome.FAILED:
        _say(end.message)
    task.report_end(end)
    return RANKS_HAVE_ENDED if monitor.has_seen_all_end else 1


def _run_with_restarts(monitor: Monitor, play: launch.Play) -> End | None:
    task, in_vain = monitor.task, 0
    failures: list[End] = []
    while True:
        saved_before = checkpoints.stamp(task) if task.step.restarts or task.step.checkpoint else None
        end = monitor.run(play, saved_before)
        if end is None or not task.step.restarts or not _may_pass(end) or not monitor.has_seen_all_end:
            return end
        if monitor.is_ending:
            return end
        has_got_nowhere = checkpoints.can_be_seen(task) and checkpoints.stamp(task) == saved_before
        in_vain = in_vain + 1 if has_got_nowhere else 0
        if in_vain >= MAX_STARTS_IN_VAIN:
            return replace(end, message=f"{end.message}; gave up after {in_vain} starts with no new checkpoint")
        if len(failures) >= task.step.restarts:
            return replace(end, message=f"{end.message}; gave up after {plural(len(failures), 'restart')}")
        failures.append(replace(end, message=redact(end.message)))
        files.publish(task.dir.restarts(task.position), Restarts(tuple(failures)), sync=False)
        _say(f"{end.message}; restart {len(failures)} of {task.step.restarts}")
        os.environ[RESTART] = str(len(failures))


def _may_pass(end: End) -> bool:
    """Whether the same job can do better. A node's fault needs other nodes, and a lack of memory more of it."""
    return end.outcome is Outcome.FAILED and end.reason in (Reason.ERROR, Reason.STALL)


def _say(message: str) -> None:
    print(f"hpckit: {message}", file=sys.stderr, flush=True)
