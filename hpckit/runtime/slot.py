"""A slot of a job: it takes tasks one at a time, runs each in a process of its own, and records how each ended."""

from __future__ import annotations

import contextlib
import mmap
import os
import shutil
import signal
import subprocess
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from hpckit.engine.verdict import out_of_memory, out_of_time
from hpckit.model.errors import HpckitError
from hpckit.node import health
from hpckit.node.children import describe_exit
from hpckit.node.signals import Signals
from hpckit.records.attempt import End, Outcome, Reason, Start
from hpckit.records.entry import Attempt
from hpckit.records.files import DamagedRecordError
from hpckit.records.layout import RETIRED, Mark
from hpckit.records.logs import tail
from hpckit.records.reading import read_records
from hpckit.records.tasks import FOLD_ABOVE
from hpckit.runtime import attempt, checkpoints
from hpckit.runtime.books import Book, FileBook, JournalBook
from hpckit.runtime.fed import FedBook
from hpckit.runtime.inputs import has_changed_input
from hpckit.runtime.preemption import Preemption
from hpckit.runtime.retiring import Streak
from hpckit.runtime.spawning import Spawner, can_spawn
from hpckit.runtime.supervisor import Exit, Limits, run_attempt, watch
from hpckit.runtime.task import PAUSED, RANKS_HAVE_ENDED, Task
from hpckit.runtime.transfers import check_stores

#: A packed job takes no task that would leave less than this many seconds to hand the rest on.
HANDOVER = 15
#: A worker looks whether its batch has lost a job once in so many of the profile's poll intervals.
PEER_POLLS = 10


@dataclass
class Slot:
    #: Any attempt of the batch; the others differ in their position alone.
    template: Task
    start: Start
    deadline: float | None
    #: A byte for each slot of the job, counting the out-of-memory kills that its tasks have answered for.
    kills: mmap.mmap = field(default_factory=lambda: mmap.mmap(-1, 1))
    index: int = 0
    preemption: Preemption = field(default_factory=Preemption)
    signals: Any = field(default_factory=Signals)
    #: Runs a task in this very process. With none, each gets a process of its own.
    runner: Callable[[Task], Exit] | None = None
    has_run: bool = False
    _longest: float = 0.0
    _is_first: bool = True
    _waited_in_vain: bool = False
    _input_changed: bool = False
    _whole_stores: set[str] = field(default_factory=set)
    _streak: Streak = field(default_factory=Streak)
    _looked_at_peers: float = field(default_factory=lambda: time.monotonic())

    @property
    def cut_short(self) -> bool:
        """Whether the job is being stopped before its time limit, for a reason that only the back end knows."""
        stopped = self.signals.stopped
        return stopped is not None and not (self.deadline and stopped > self.deadline - 2)

    def open_book(self) -> Book:
        return self.open_journal() if self.template.worker else FileBook(self.template, self.start)

    def open_journal(self) -> JournalBook:
        kind = FedBook if self.template.step.is_fed else JournalBook
        return kind(self.template, self.start)

    def work(self) -> bool:
        """Gives True if every task that it took succeeded, and it left none behind."""
        all_succeeded, book = True, self.open_book()
        counter = None if self.runner else health.oom_counter()
        with contextlib.closing(book):
            run = self.runner or self._choose_runner(book)
            for task in book.begin_each(self.may_begin):
                succeeded = self._carry_out(book, task, run, counter)
                all_succeeded &= succeeded
                self._streak.note(task, succeeded or task.step.max_failures is not None)
                if not succeeded and task.step.max_failures:
                    self._withdraw_the_rest()
                    book.look_again()
                self._look_at_peers()
            book.give_back()
        return all_succeeded and book.is_complete

    def may_begin(self) -> bool:
        if self.signals.stopped or self.preemption.has_begun or self._out_of_time():
            return False
        if self._streak.failures and self.template.worker and self._streak.must_retire(self.template, self.signals):
            place = self.start.nodes[0]
            if "HPCKIT_GPU" in os.environ:
                place = f"GPU {os.environ['HPCKIT_GPU']} of {place}"
            note = f"worker {self.template.worker} on {place} was retired: {self._streak.failures} tasks in a row"
            note += " failed there, because of its hardware or of those tasks' inputs"
            self.template.dir.worker_file(self.template.worker, RETIRED).write_text(note)
            return False
        return not self.signals.stopped

    def count_kills(self, counter: Path | None) -> tuple[int, int]:
        """How many processes of the job were killed for memory so far, and for how many a task has answered."""
        return health.oom_kills(counter), sum(self.kills[:])

    def finish_interrupted(
        self, book: JournalBook, task: Task, ended: Exit, counter: Path | None, kills: tuple[int, int]
    ) -> None:
        """Record the end of a task whose warm Python has died. `kills` is from before that was started."""
        self._is_first, self.has_run = not book.follows_an_end, True
        if ended.code == 0:
            end = End(Outcome.FAILED, time.time(), Reason.ERROR, "it ended its Python, and did not return")
            book.finish(task, end, is_quiet=True)
        else:
            self._conclude(book, task, ended, counter, kills)
        self._streak.note(task, False)

    def _choose_runner(self, book: Book) -> Callable[[Task], Exit]:
        limits = Limits(self.signals, self.deadline, self.preemption, book.is_given_up)
        if not can_spawn(self.template):
            return lambda task: run_attempt(task, limits)
        spawner = Spawner(self.template)
        log = os.open(self.template.mark(Mark.LOG), os.O_WRONLY | os.O_APPEND)

        def spawn(task: Task) -> Exit:
            try:
                return watch(task, spawner.start(task, log), limits)
            finally:
                spawner.ended()

        return spawn

    def _look_at_peers(self) -> None:
        """A helper starts only once the whole array has ended, so it is the others that replace a job which died."""
        batch, profile = self.template.batch, self.template.plan.profile
        if (
            self.index
            or batch.jobs == 1
            or time.monotonic() - self._looked_at_peers < PEER_POLLS * profile.poll_interval
        ):
            return
        self._looked_at_peers = time.monotonic()
        if batch.share is None and profile.submit_from_nodes and not self.template.step.group:
            command = [self.template.plan.python, "-P", "-m", "hpckit.runtime", "mend", str(self.template.run.path)]
            subprocess.run(command, check=False)

    def _withdraw_the_rest(self) -> None:
        """If that was one failure too many. The records alone show it, and stop any job from starting a task."""
        from hpckit.engine.assess import assess
        from hpckit.engine.decide import wanted_attempts, withdraw
        from hpckit.engine.execute import give_up
        from hpckit.engine.snapshot import Queue

        run, step = self.template.run, self.template.batch.step
        state = assess(read_records(run, fold_above=FOLD_ABOVE), Queue(), time.time())
        for action in withdraw(state, wanted_attempts(state), time.time()) if step not in state.unexpanded else ():
            if action.entry.batch.step == step:
                give_up(run, action.entry, action.ends)

    def _out_of_time(self) -> bool:
        """A slot's first task always runs, so that every job gets something done."""
        expected = self.template.batch.shape.task_time or 1.2 * self._longest
        return bool(self.has_run and self.deadline and time.time() + expected + HANDOVER > self.deadline)

    def _carry_out(self, book: Book, task: Task, run: Callable[[Task], Exit], counter: Path | None) -> bool:
        if not self._parents_succeeded(task):
            end = End(Outcome.RELEASED, time.time(), Reason.PARENT, "a task before it has not succeeded")
            book.finish(task, end, is_quiet=True)
            self._streak.failures -= 1  # it is no fault of this slot's
            return False
        began, kills = time.time(), self.count_kills(counter)
        try:
            check_stores(task, self._whole_stores)
            attempt.make_folders(task)
            self._input_changed = has_changed_input(task)
            ended = run(task)
        except (HpckitError, OSError) as error:
            return book.finish(task, _failure(task, error), is_quiet=True)
        finally:
            if task.has_private_folder:
                shutil.rmtree(task.private, ignore_errors=True)
        self._is_first, self.has_run = not self.has_run, True
        self._longest = max(self._longest, time.time() - began)
        return self._conclude(book, task, ended, counter, kills)

    def _conclude(self, book: Book, task: Task, ended: Exit, counter: Path | None, before: tuple[int, int]) -> bool:
        # After a failure on several nodes, one of them may be cut off and still writing.
        is_quiet = task.batch.shape.nodes == 1 or ended.code in (0, PAUSED, RANKS_HAVE_ENDED)
        if self._ran_out_of_memory(task, ended.code, health.oom_kills(counter) - before[0], before[1]):
            end, fault = out_of_memory(task.batch.shape, time.time()), task.reported_fault()
            if fault and fault.origin:
                end = replace(end, message=f"{fault.origin}: {end.message}", origin=fault.origin)
            return book.finish(task, end, is_quiet)
        return book.finish(task, self._judge(task, ended), is_quiet)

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
        from hpckit.engine.observe import backend_of, observe

        records = read_records(self.template.run, fold_above=FOLD_ABOVE)
        queue = observe(records, backend_of(records), records.plan.profile.poll_interval)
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
        fault = task.reported_fault() if code or ended.warned else None
        has_crashed = task.is_monitored and fault is not None and fault.outcome is Outcome.FAILED
        saved = saves and task.step.kind == "run" and not has_crashed and task.mark(Mark.STOP).exists()
        if saved and not code and checkpoints.has_finished(task, ended.lacking):
            saved = False
            _note(task, "hpckit: it exited with 0 after the warning, and has finished")
        if (code or saved) and not self.runner:
            self._await_slurm(task, ended, saved)
        is_interrupted = ended.overdue or (self.signals.stopped and not task.mark(Mark.DONE).exists())
        ended_well = not (code or fault or saved)
        missing = self._missing_output(task, patient=not ended.warned) if ended_well else None
        if ended_well and not (missing or is_interrupted):
            try:
                end = attempt.success(task)
                return replace(end, input_changed=True) if self._input_changed or has_changed_input(task) else end
            except (HpckitError, OSError) as error:
                return _failure(task, error)

        now = time.time()
        if self.cut_short:
            return None
        if fault and fault.reason is Reason.CHECKPOINT:
            return fault
        if self.preemption.has_begun and (saved or not (saves and fault and fault.outcome is Outcome.FAILED)):
            return checkpoints.preempted()
        if fault and (has_crashed or (fault.reason is Reason.PREEMPTED and not is_interrupted)):
            return fault
        if self.signals.stopped and task.batch.packed and not self._is_first:
            return End(Outcome.RELEASED, now, Reason.TIMEOUT, "its job reached its time limit")
        if is_interrupted or saved or (fault and fault.reason is Reason.TIMEOUT):
            return out_of_time(shape, saves, now)
        if missing:
            message = f"it ended well, but did not write its output {missing}"
            return End(Outcome.FAILED, now, Reason.MISSING_OUTPUT, message)
        return fault or End(Outcome.FAILED, now, Reason.ERROR, describe_exit(code))

    def _await_slurm(self, task: Task, ended: Exit, saved: bool) -> None:
        """Slurm signals every process at once, and the task's death may be seen before this process's own signal."""
        code = ended.code
        by_signal = code < 0 or code > 128 or task.batch.shape.launch != "single" or ended.warned or saved
        self.signals.await_stop(1 if by_signal and not ended.overdue else 0.05)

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
    _note(task, f"error: {error}")
    return End(Outcome.FAILED, time.time(), Reason.ERROR, str(error).partition("\n")[0])


def _note(task: Task, line: str) -> None:
    with contextlib.suppress(OSError), task.mark(Mark.LOG).open("a") as log:
        print(line, file=log)
