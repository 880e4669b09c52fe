"""`warm: true`: a slot's tasks run one after another in one Python, which keeps what it has loaded.

That process is the worker itself, so a task costs a function call and two lines of a journal. The slot's own process
only watches the journal. If the Python dies or hangs, it records that task's end and starts another Python.
"""

from __future__ import annotations

import json
import os
import signal
import sys
import time
from dataclasses import replace
from functools import partial

from hpckit.backends.local import KILL_WAIT
from hpckit.node import health
from hpckit.node.children import Children
from hpckit.node.signals import Deaf, flush_all, fork, run_program, send
from hpckit.records.journal import Journal
from hpckit.records.layout import Mark
from hpckit.runtime import call, roles, software
from hpckit.runtime.books import GivenUpWatch
from hpckit.runtime.secrets import load_secrets, open_log
from hpckit.runtime.slot import Slot
from hpckit.runtime.supervisor import Exit, time_suspended, warning_time
from hpckit.runtime.task import MADE_FOLDER, Task
from hpckit.shim import context
from hpckit.shim.secrets import held_secrets

#: Carries the job's start and deadline to a step's own Python.
_JOB = "HPCKIT_WARM_JOB"
#: The exit code of a worker that has come to its end, and whose tasks did not all succeed.
_NOT_ALL = 76
#: Seconds between two looks at the journal.
_WATCH_INTERVAL = 0.5


def supervise(slot: Slot) -> bool:
    """As `Slot.work`."""
    all_succeeded, counter = True, health.oom_counter()
    while True:
        kills = slot.count_kills(counter)
        ended = _run_worker(slot)
        book = slot.open_journal()
        try:
            task = book.interrupted
            if task is None and ended.code not in (0, _NOT_ALL):
                # It may never get as far as a task. One takes the blame, so that the fault is seen and the loop ends.
                task = next(book.begin_each(slot.may_begin), None)
                if task:
                    book.start_log_at(ended.log)
            if task is None:
                book.give_back()
                return all_succeeded and ended.code == 0
            all_succeeded = False
            slot.finish_interrupted(book, task, ended, counter, kills)
            if not slot.may_begin():
                book.give_back()
                return False
        finally:
            book.close()


def _become_worker(slot: Slot) -> int:
    log = os.open(slot.template.mark(Mark.LOG), os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
    os.dup2(log, 1)
    os.dup2(log, 2)
    os.close(log)
    os.environ[_JOB] = json.dumps([slot.start.job, slot.start.nodes, slot.deadline, slot.has_run])
    # The step's software uses no swept name, so any of its tasks can stand for them all.
    template = slot.template.at(slot.template.batch.positions(slot.start.job)[0], slot.start)
    return run_program(partial(roles.perform, _enter_software, template))


def _enter_software(template: Task) -> int:
    load_secrets(template.plan, template.step)
    os.environ.update(template.environment())
    os.chdir(template.home)
    software.set_environment(template)
    if software.has_own_python(template):
        software.exec_python(template, "worker")
    return serve(template)


def serve(template: Task) -> int:
    """The worker, inside the step's software."""
    job, nodes, deadline, has_run = json.loads(os.environ.pop(_JOB))
    assert template.start is not None
    start = replace(template.start, job=job, nodes=tuple(nodes))
    call.open_imports(template)
    slot = Slot(
        replace(template, reports={}), start, deadline, signals=Deaf(), runner=_Caller(template), has_run=has_run
    )
    return 0 if slot.work() else _NOT_ALL


class _Caller:
    """Runs a task in this process."""

    def __init__(self, template: Task) -> None:
        self._has_secrets = bool(held_secrets())

    def __call__(self, task: Task) -> Exit:
        os.environ.update(task.own_environment())
        if task.step.in_task_folder:
            os.chdir(task.working_directory)
            os.environ["PWD"] = task.working_directory
        if not self._has_secrets:
            return self._call(task)
        with open_log(task.mark(Mark.LOG), task.plan) as log:
            plain = os.dup(1)
            try:
                os.dup2(log, 1)
                os.dup2(log, 2)
                return self._call(task)
            finally:
                os.dup2(plain, 1)
                os.dup2(plain, 2)
                os.close(plain)

    def _call(self, task: Task) -> Exit:
        code = roles.perform(_call_function, task)
        flush_all()
        _reopen_streams()
        if context.asked_for and task.reports is not None:
            context.asked_for.clear()
            task.reports[MADE_FOLDER] = True
        return Exit(code)


def _call_function(task: Task) -> int:
    call.call(task)
    return 0


def _reopen_streams() -> None:
    """A task may have closed them, as `with open(path) if path else sys.stdout` does. Their descriptors stay open."""
    for name, descriptor in (("stdout", 1), ("stderr", 2)):
        if getattr(getattr(sys, name), "closed", False):
            stream = os.fdopen(descriptor, "w", buffering=1, errors="backslashreplace", closefd=False)
            setattr(sys, name, stream)


def _run_worker(slot: Slot) -> Exit:
    """Start a worker and wait. Stop it if its task overruns or is given up, and warn the task near the job's end."""
    template, signals = slot.template, slot.signals
    # The log is measured before the fork, since a worker that cannot start says why at once.
    ended, kill_at = Exit(log=_size(template)), None
    pid = fork(partial(_become_worker, slot), own_group=True)
    child, journal = Children([pid], signals, spared=[pid]), Journal(folded=True)
    warn_at = warning_time(template, slot.deadline)
    task_time = template.batch.shape.task_time if slot.deadline else None
    given_up = GivenUpWatch(template.dir)
    next_look = None
    #: When the job went on after each suspension, and how long that was.
    suspensions: dict[float, float] = {}
    while child.running:
        now, running = time.time(), _read_journal(template, journal).running
        if warn_at and (paused := time_suspended(next_look, now)):
            suspensions[now], warn_at = paused, warn_at + paused
        next_look = now + _WATCH_INTERVAL
        paused = sum(length for end, length in suspensions.items() if running and end > running[2])
        if not ended.warned and (signals.stopped or slot.preemption.has_begun or (warn_at and now >= warn_at)):
            ended.warned = True
            template.ask_to_stop()
        is_overdue = bool(running and task_time and now > running[2] + task_time + paused)
        is_slow = bool(running and now > running[2] + _WATCH_INTERVAL)
        if kill_at is None and (signals.stopped or is_overdue or (is_slow and given_up.has(running[1]))):
            ended.overdue, kill_at = not signals.stopped, now + KILL_WAIT - 3
            send(-pid, signal.SIGTERM)
        if kill_at and now >= kill_at:
            send(-pid, signal.SIGKILL)
        ended.code = child.wait(_WATCH_INTERVAL).get(pid, 0)
    send(-pid, signal.SIGKILL)  # whatever its tasks left in the background
    return ended


def _read_journal(template: Task, journal: Journal) -> Journal:
    assert template.worker is not None
    journal.read(template.dir.journal(template.worker))
    return journal


def _size(template: Task) -> int:
    log = template.mark(Mark.LOG)
    return log.stat().st_size if log.exists() else 0
