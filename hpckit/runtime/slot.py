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
from hpckit.backends.local import KILL_WAIT
from hpckit.engine.observe import observe
from hpckit.engine.verdict import out_of_memory, out_of_time
from hpckit.model.errors import HpckitError
from hpckit.model.workflow import Checkpointing
from hpckit.node import health
from hpckit.node.signals import Signals, fork, reap, send
from hpckit.records import files
from hpckit.records.batch import End, Start
from hpckit.records.logs import tail
from hpckit.records.stamps import count_files
from hpckit.runtime.roles import play_attempt
from hpckit.runtime.task import Task
from hpckit.runtime.transfers import check_stores, clear_but_drafts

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
    _cleared: set[tuple[str, range]] = field(default_factory=set)
    _whole: set[str] = field(default_factory=set)

    def work(self, positions: Iterable[int]) -> bool:
        """Gives True if every task that it took succeeded, and it left none behind."""
        fine = True
        for position in positions:
            task = replace(self.template, position=position)
            if task.mark("started").exists():
                fine &= task.batch.share is None
                continue
            if self.signals.stopped or self._out_of_time():
                return False
            if self.claim(task):
                end = self._attempt(task)
                fine &= end is not None and end.outcome == "succeeded"
                if end:
                    files.publish(task.mark(end.outcome), end)
        return fine

    def claim(self, task: Task) -> bool:
        return files.claim(task.mark("started"), replace(self.start, time=time.time()))

    def _out_of_time(self) -> bool:
        """A slot's first task always runs, so that every job gets something done."""
        expected = self.template.batch.shape.task_time or 1.2 * self._longest
        return bool(self._ran and self.deadline and time.time() + expected + HANDOVER > self.deadline)

    def _attempt(self, task: Task) -> End | None:
        """None if the job is being stopped for a reason that only the back end knows."""
        if not self._parents_succeeded(task):
            return End("released", time.time(), message="a task before it has not succeeded")
        try:
            check_stores(task, self._whole)
        except HpckitError as error:
            task.dir.log(task.position).write_text(f"error: {error}\n")
            return End("failed", time.time(), "error", str(error).partition("\n")[0])
        began, counter = time.time(), health.oom_counter()
        kills_before, answered_before = health.oom_kills(counter), sum(self.kills[:])
        _prepare(task)
        try:
            code, overdue, warned = self._run(task)
        finally:
            if task.batch.shape.launch != "single":
                shutil.rmtree(task.private, ignore_errors=True)
        self._ran, self._longest = self._ran + 1, max(self._longest, time.time() - began)
        kills = health.oom_kills(counter) - kills_before
        if self._ran_out_of_memory(task, code, kills, answered_before):
            return out_of_memory(task.batch.shape, time.time())
        return self._judge(task, code, overdue, warned)

    def _parents_succeeded(self, task: Task) -> bool:
        """Slurm's dependencies cannot be trusted alone, and some jobs are started whatever their parents did."""
        deadline = time.monotonic() + task.plan.profile.file_latency
        awaited = {(wait.step, wait.number) for wait in task.batch.waits}
        for step, indices in task.plan.parents_of(task.step, task.scope.index):
            if (step.name, indices) in self._cleared:
                continue
            for index in indices:
                while (attempt := task.parents.latest(step, index)) is None or attempt.outcome != "succeeded":
                    late = attempt and attempt.outcome is None and (step.name, attempt.entry.batch.number) in awaited
                    if not late or time.monotonic() > deadline or self.signals.await_stop(1):
                        return False
                    # Its job has ended: either its record is slow to show, or it was killed and left none.
                    observe(task.run, self.backend, task.plan.profile.poll_interval)
                    task.parents.forget()
            self._cleared.add((step.name, indices))
        return True

    def _run(self, task: Task) -> tuple[int, bool, bool]:
        """The exit code, whether the task overran a limit of its own, and whether it was warned to stop."""

        def main() -> int:
            log = os.open(task.dir.log(task.position), os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
            os.dup2(log, 1)
            os.dup2(log, 2)
            return play_attempt(task)

        now, shape, saving = time.time(), task.batch.shape, task.step.checkpoint
        limit = now + shape.task_time if shape.task_time and self.deadline else None
        # A short job would be warned before it began, so the lead is at most a third of its time.
        warning = self.deadline and self.deadline - min((saving or Checkpointing()).lead, (self.deadline - now) / 3)
        kill: float | None = None
        overdue = warned = stopping = False
        pid = fork(main, own_group=True)
        while not (ended := reap([pid])):
            now = time.time()
            if not warned and (self.signals.stopped or (warning and now >= warning)):
                warned = True
                task.ask_to_stop()
                if saving and task.step.kind == "run":
                    self._warn_command(task, pid, saving.number)
            if not stopping and (self.signals.stopped or (limit and now >= limit)):
                stopping, overdue = True, not self.signals.stopped
                send(-pid, signal.SIGTERM)
                # Slurm gives a task that saves as long as the site allows.
                kill = None if saving and task.plan.backend == "slurm" else now + KILL_WAIT - 3
            if kill and now >= kill:
                send(-pid, signal.SIGKILL)
            coming = [moment for moment in (warning, limit, kill) if moment and moment > now]
            self.signals.sleep(min(coming) - now if coming else None)
        send(-pid, signal.SIGKILL)  # whatever the task left in the background
        return ended[pid], overdue, warned

    def _warn_command(self, task: Task, pid: int, number: int) -> None:
        """A single command's whole group is told, since bash runs no trap while it waits for a program."""
        if task.batch.shape.launch == "single":
            send(-pid, number)
        elif task.batch.shape.launch == "ranks":
            send(pid, signal.SIGUSR1)

    def _ran_out_of_memory(self, task: Task, code: int, kills: int, answered_before: int) -> bool:
        """An exit code does not show it: a shell can swallow the death of its child."""
        if task.batch.shape.launch != "single" and code:
            ending = tail(task.dir.log(task.position), 40)
            return kills > 0 or "oom_kill event" in ending or "oom-kill event" in ending
        if not kills:
            return False
        if task.batch.shape.slots > 1 and code not in (-signal.SIGKILL, 128 + signal.SIGKILL):
            self.signals.await_stop(1)  # the kill may have hit another slot's task, which will answer for it
            if sum(self.kills[:]) - answered_before >= kills:
                return False
        self.kills[self.index] = min(self.kills[self.index] + kills, 255)
        return True

    def _judge(self, task: Task, code: int, overdue: bool, warned: bool) -> End | None:
        shape, saves = task.batch.shape, task.step.checkpoint is not None
        # A command that was told to save cannot say whether it has finished, so it always gets another slice.
        saved = saves and task.step.kind == "run" and task.mark("stop").exists()
        fault = files.read(task.mark("fault"), End) if code or warned or shape.launch == "ranks" else None
        if code or saved:
            # Slurm signals every process at once, and the task's death may be seen before this process's own signal.
            by_signal = code < 0 or code > 128 or shape.launch != "single" or warned or saved
            self.signals.await_stop(1 if by_signal and not overdue else 0.05)
        now = time.time()
        missing = None if code or fault or saved else self._missing_output(task, patient=not warned)
        if not (code or fault or missing or overdue or saved or self.signals.stopped):
            if task.scope.checkpoints.exists():
                shutil.rmtree(task.scope.checkpoints, ignore_errors=True)
            result = files.read(task.mark("result"), End)
            counts = {name: count_files(path) for name, path in task.scope.outputs().items() if os.path.isdir(path)}
            return End("succeeded", now, value=result.value if result else None, files=counts or None)
        if self.signals.stopped and not (self.deadline and self.signals.stopped > self.deadline - 2):
            return None
        if fault and fault.outcome == "paused":
            return fault
        if self.signals.stopped and task.batch.packed and self._ran > 1:
            return End("released", now, message="its job reached its time limit")
        if overdue or self.signals.stopped or saved:
            return out_of_time(shape, saves, now)
        if missing:
            return End("failed", now, "missing_output", f"it ended well, but did not write its output {missing}")
        killer = signal.Signals(-code).name if -code in signal.Signals.__members__.values() else None
        return fault or End("failed", now, "error", f"killed by {killer}" if killer else f"exit code {code}")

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


def _prepare(task: Task) -> None:
    """What an earlier attempt wrote must not pass for this one's, unless this one goes on from its checkpoint."""
    scope = task.scope
    if not files.list_folder(scope.checkpoints):
        # The checkpoints of other versions of the task go too, since they count on the files that are removed here.
        if scope.checkpoints.parent.is_dir():
            shutil.rmtree(scope.checkpoints.parent)
        clear_but_drafts(scope.directory, scope.outputs().values())
    for path in scope.outputs().values():
        os.makedirs(path if path == scope.directory else os.path.dirname(path), exist_ok=True)
    # Folders are made only where they may be used, because a large sweep can exhaust a quota of files.
    if task.step.kind == "run" and "HPCKIT_TASK_DIR" in task.step.action:
        os.makedirs(scope.directory, exist_ok=True)
    if task.step.checkpoint:
        scope.checkpoints.mkdir(parents=True, exist_ok=True)
    if task.batch.shape.launch != "single":
        task.private.mkdir(mode=0o700)
