"""Runs one attempt in a process group of its own, warns it before the time limit, and stops it."""

from __future__ import annotations

import os
import signal
import time
from collections.abc import Callable
from dataclasses import dataclass

from hpckit.backends.local import KILL_WAIT
from hpckit.model.checkpointing import Checkpointing
from hpckit.node.children import Children
from hpckit.node.signals import Signals, fork, send
from hpckit.records.layout import Mark
from hpckit.runtime import preemption
from hpckit.runtime.launchers import launcher_of
from hpckit.runtime.preemption import Preemption
from hpckit.runtime.roles import play_attempt
from hpckit.runtime.secrets import open_log
from hpckit.runtime.task import Task

#: Seconds between looks at whether a task was cancelled, in a job that must go on for its other tasks.
GIVEN_UP_POLL = 2
#: A look that comes so many seconds late means that Slurm had suspended the job.
SUSPENSION = 2


@dataclass
class Exit:
    #: Minus the signal, if one killed it.
    code: int = 0
    #: Whether it overran a limit of its own, and whether it was warned to stop.
    overdue: bool = False
    warned: bool = False
    #: The outputs that were not there yet when it was warned.
    lacking: tuple[str, ...] = ()
    #: For a warm worker, how long its log was when it started.
    log: int = 0


@dataclass(frozen=True)
class Limits:
    """What may end a task early."""

    signals: Signals
    #: The job's.
    deadline: float | None
    preemption: Preemption
    is_given_up: Callable[[Task], bool]


def run_attempt(task: Task, limits: Limits) -> Exit:
    with open_log(task.mark(Mark.LOG), task.plan) as log:

        def main() -> int:
            os.dup2(log, 1)
            os.dup2(log, 2)
            if task.is_monitored:
                signal.signal(signal.SIGUSR1, lambda *_: None)  # it may come before the monitor runs
            return play_attempt(task)

        return watch(task, fork(main, own_group=True), limits)


def warning_time(task: Task, deadline: float | None) -> float | None:
    """A short job would be warned before it began, so the lead is at most a third of its time."""
    if deadline is None:
        return None
    return deadline - min((task.step.checkpoint or Checkpointing()).lead, (deadline - time.time()) / 3)


def time_suspended(due: float | None, now: float) -> float:
    """For a look that was `due` at that time."""
    return now - due if due and now - due > SUSPENSION else 0.0


def watch(task: Task, pid: int, limits: Limits) -> Exit:
    """Wait for the process that leads the task's group."""
    signals, deadline = limits.signals, limits.deadline
    task_time, saving = task.batch.shape.task_time, task.step.checkpoint
    warn_at, kill_at = warning_time(task, deadline), None
    stop_at = time.time() + task_time if task_time and deadline else None
    ended, is_stopping = Exit(), False
    # This process tells the task's whole group itself, and warns it first.
    child = Children([pid], signals, spared=[pid])
    next_look = None
    while child.running:
        now = time.time()
        # Slurm does not count the time for which a job was suspended, so neither does a task's own limit.
        if stop_at and warn_at and (paused := time_suspended(next_look, now)):
            stop_at, warn_at = stop_at + paused, warn_at + paused
        if not ended.warned and (signals.stopped or limits.preemption.has_begun or (warn_at and now >= warn_at)):
            ended.warned = True
            ended.lacking = tuple(path for path in task.scope.outputs().values() if not os.path.exists(path))
            _warn(task, pid)
        if not is_stopping and (signals.stopped or limits.is_given_up(task) or (stop_at and now >= stop_at)):
            is_stopping, ended.overdue = True, not signals.stopped
            send(-pid, signal.SIGTERM)
            # Slurm gives a task that saves as long as the site allows.
            if not (saving and task.plan.backend == "slurm"):
                kill_at = now + KILL_WAIT - 3
        if kill_at and now >= kill_at:
            send(-pid, signal.SIGKILL)
        coming = [moment for moment in (warn_at, stop_at, kill_at) if moment and moment > now]
        if task.batch.packed and not is_stopping:
            coming.append(now + GIVEN_UP_POLL)
        if limits.preemption.is_possible and not ended.warned:
            coming.append(now + preemption.POLL)
        next_look = min(coming, default=None)
        ended.code = child.wait(next_look - now if next_look else None).get(pid, 0)
    send(-pid, signal.SIGKILL)  # whatever the task left in the background
    return ended


def _warn(task: Task, pid: int) -> None:
    task.ask_to_stop()
    if task.is_monitored:
        send(-pid, signal.SIGUSR1)  # the agents lead groups of their own
    elif task.step.checkpoint and task.step.kind == "run":
        launcher_of(task).warn(task, pid, task.step.checkpoint.number)
