"""A slot of a job: it takes tasks one at a time, runs each in a process of its own, and records how each ended."""

from __future__ import annotations

import contextlib
import mmap
import os
import shutil
import signal
import time
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from hpckit.backends.base import Backend
from hpckit.engine.verdict import out_of_memory, out_of_time
from hpckit.model.errors import HpckitError
from hpckit.node import health
from hpckit.node.signals import Signals
from hpckit.records import files
from hpckit.records.attempt import End, Outcome, Reason, Start
from hpckit.records.entry import Attempt
from hpckit.records.files import DamagedRecordError
from hpckit.records.layout import Mark
from hpckit.records.logs import tail
from hpckit.records.reading import read_records
from hpckit.runtime import attempt
from hpckit.runtime.inputs import has_changed_input
from hpckit.runtime.roles import PAUSED
from hpckit.runtime.supervisor import Exit, run_attempt
from hpckit.runtime.task import Task
from hpckit.runtime.transfers import check_stores

#: A packed job takes no task that would leave less than this many seconds to hand the rest on.
HANDOVER = 15


@dataclass
class Slot:
    #: Any attempt of the batch; the others differ in their position alone.
    template: Task
    backend: Backend
    start: Start
    deadline: float | None
    #: A byte for each slot of the job, counting the out-of-memory kills that its tasks have answered for.
    kills: mmap.mmap
    index: int = 0
    signals: Signals = field(default_factory=Signals)
    _longest: float = 0.0
    _ran: int = 0
    _waited_in_vain: bool = False
    _input_changed: bool = False
    _whole_stores: set[str] = field(default_factory=set)

    @property
    def cut_short(self) -> bool:
        """Whether the job is being stopped before its time limit, for a reason that only the back end knows."""
        stopped = self.signals.stopped
        return stopped is not None and not (self.deadline and stopped > self.deadline - 2)

    def work(self, positions: Iterable[int]) -> bool:
        """Gives True if every task that it took succeeded, and it left none behind."""
        all_succeeded = True
        for position in positions:
            task = replace(self.template, position=position)
            if task.mark(Mark.START).exists():
                all_succeeded &= task.batch.share is None
                continue
            if self.signals.stopped or self._out_of_time():
                return False
            begun = attempt.begin(task, self.start)
            if begun:
                succeeded = self._carry_out(begun)
                all_succeeded &= succeeded
                if not succeeded and task.step.max_failures:
                    self._withdraw_the_rest()
            elif task.dir.closing.exists():
                return False
            else:
                all_succeeded &= task.batch.share is None
        return all_succeeded

    def _withdraw_the_rest(self) -> None:
        """If that was one failure too many. The records alone show it, and stop any job from starting a task."""
        from hpckit.engine.assess import assess
        from hpckit.engine.decide import wanted_attempts, withdraw
        from hpckit.engine.execute import give_up
        from hpckit.engine.snapshot import Queue

        run, step = self.template.run, self.template.batch.step
        state = assess(read_records(run), Queue(), time.time())
        for action in withdraw(state, wanted_attempts(state), time.time()) if step not in state.unexpanded else ():
            if action.entry.batch.step == step:
                give_up(run, action.entry, action.ends)

    def _out_of_time(self) -> bool:
        """A slot's first task always runs, so that every job gets something done."""
        expected = self.template.batch.shape.task_time or 1.2 * self._longest
        return bool(self._ran and self.deadline and time.time() + expected + HANDOVER > self.deadline)

    def _carry_out(self, task: Task) -> bool:
        if not self._parents_succeeded(task):
            end = End(Outcome.RELEASED, time.time(), Reason.PARENT, "a task before it has not succeeded")
            return attempt.finish(task, end, is_quiet=True)
        try:
            check_stores(task, self._whole_stores)
            attempt.make_folders(task)
        except (HpckitError, OSError) as error:
            return attempt.finish(task, _failure(task, error), is_quiet=True)

        self._input_changed = has_changed_input(task)
        began, counter = time.time(), health.oom_counter()
        kills_before, answered_before = health.oom_kills(counter), sum(self.kills[:])
        try:
            ended = run_attempt(task, self.signals, self.deadline)
        finally:
            if task.batch.shape.launch != "single":
                shutil.rmtree(task.private, ignore_errors=True)
        self._ran, self._longest = self._ran + 1, max(self._longest, time.time() - began)
        kills = health.oom_kills(counter) - kills_before
        # After a failure on several nodes, one of them may be cut off and still writing.
        is_quiet = task.batch.shape.nodes == 1 or ended.code in (0, PAUSED)
        if self._ran_out_of_memory(task, ended.code, kills, answered_before):
            return attempt.finish(task, out_of_memory(task.batch.shape, time.time()), is_quiet)
        return attempt.finish(task, self._judge(task, ended), is_quiet)

    def _parents_succeeded(self, task: Task) -> bool:
        """Slurm's dependencies cannot be trusted alone, and some jobs are started whatever their parents did."""
        deadline = time.monotonic() + task.plan.profile.file_latency
        while True:
            try:
                parent = task.parents.obstacle(task.position)
            except DamagedRecordError:
                return False
            if parent is None:
                return True
            # Its job has ended: either its record is slow to show, or it was killed and left none.
            if parent.end or time.monotonic() > deadline or self.signals.await_stop(1) or self._was_killed(parent):
                return False

    def _was_killed(self, parent: Attempt) -> bool:
        from hpckit.engine.assess import assess
        from hpckit.engine.observe import observe

        records = read_records(self.template.run)
        queue = observe(records, self.backend, records.plan.profile.poll_interval)
        entry = (
            assess(records, queue, time.time(), patient=True)
            .records.ledger(parent.entry.batch.step)
            .entries.get(parent.number)
        )
        return entry is None or Attempt(entry, parent.position).outcome not in (None, Outcome.SUCCEEDED)

    def _ran_out_of_memory(self, task: Task, code: int, kills: int, answered_before: int) -> bool:
        """An exit code does not show it: a shell can swallow the death of its child."""
        if task.batch.shape.launch != "single" and code:
            ending = tail(task.mark(Mark.LOG), 40)
            return kills > 0 or "oom_kill event" in ending or "oom-kill event" in ending
        if not kills:
            return False
        if task.batch.shape.slots > 1 and code not in (-signal.SIGKILL, 128 + signal.SIGKILL):
            self.signals.await_stop(1)  # the kill may have hit another slot's task, which will answer for it
            if sum(self.kills[:]) - answered_before >= kills:
                return False
        self.kills[self.index] = min(self.kills[self.index] + kills, 255)
        return True

    def _judge(self, task: Task, ended: Exit) -> End | None:
        """None if the job was cut short."""
        shape, saves, code = task.batch.shape, task.step.checkpoint is not None, ended.code
        # A command that was told to save cannot say whether it has finished, so it always gets another slice.
        saved = saves and task.step.kind == "run" and task.mark(Mark.STOP).exists()
        fault = None
        if code or ended.warned or shape.launch == "ranks":
            fault = files.read_intact(task.mark(Mark.FAULT), End)
        if code or saved:
            # Slurm signals every process at once, and the task's death may be seen before this process's own signal.
            by_signal = code < 0 or code > 128 or shape.launch != "single" or ended.warned or saved
            self.signals.await_stop(1 if by_signal and not ended.overdue else 0.05)
        ended_well = not (code or fault or saved)
        missing = self._missing_output(task, patient=not ended.warned) if ended_well else None
        if ended_well and not (missing or ended.overdue or self.signals.stopped):
            try:
                end = attempt.success(task)
                return replace(end, input_changed=True) if self._input_changed or has_changed_input(task) else end
            except (HpckitError, OSError) as error:
                return _failure(task, error)

        now = time.time()
        if self.cut_short:
            return None
        if fault and fault.outcome is Outcome.PAUSED:
            return fault
        if self.signals.stopped and task.batch.packed and self._ran > 1:
            return End(Outcome.RELEASED, now, Reason.TIMEOUT, "its job reached its time limit")
        if ended.overdue or self.signals.stopped or saved:
            return out_of_time(shape, saves, now)
        if missing:
            message = f"it ended well, but did not write its output {missing}"
            return End(Outcome.FAILED, now, Reason.MISSING_OUTPUT, message)
        return fault or End(Outcome.FAILED, now, Reason.ERROR, _describe_exit(code))

    def _missing_output(self, task: Task, patient: bool) -> str | None:
        """A network filesystem may be slow to show a file. One wait in vain is enough to learn that this one is not."""
        patient = patient and task.plan.backend != "local" and not self._waited_in_vain
        deadline = time.monotonic() + task.plan.profile.file_latency * patient
        for path in task.scope.outputs().values():
            while not os.path.exists(path):
                if time.monotonic() >= deadline or self.signals.await_stop(0.5):
                    self._waited_in_vain = True
                    return path
                with contextlib.suppress(OSError):
                    os.listdir(os.path.dirname(path))  # this refreshes NFS's cache of the folder
        return None


def _failure(task: Task, error: Exception) -> End:
    """For an error that the runner met itself, before or after the task's own work."""
    with contextlib.suppress(OSError), task.mark(Mark.LOG).open("a") as log:
        print(f"error: {error}", file=log)
    return End(Outcome.FAILED, time.time(), Reason.ERROR, str(error).partition("\n")[0])


def _describe_exit(code: int) -> str:
    if -code in signal.Signals.__members__.values():
        return f"killed by {signal.Signals(-code).name}"
    return f"exit code {code}"
