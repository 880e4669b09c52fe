"""How a slot claims its tasks and records their ends: in files of each task's own, or in a journal."""

from __future__ import annotations

import contextlib
import os
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Protocol

from hpckit.records import files, results, spans
from hpckit.records.attempt import End, Outcome, Start
from hpckit.records.giving_up import GivenUp, read_decisions
from hpckit.records.journal import Journal, JournalWriter, RangeClaim
from hpckit.records.layout import BatchDir, Mark
from hpckit.records.logs import Log
from hpckit.runtime import attempt
from hpckit.runtime.task import Task

#: A worker claims as many tasks as it gets through in so many seconds, up to a limit.
RANGE_SECONDS = 1.0
MAX_RANGE = 10_000
#: Seconds between a worker's looks at what has been given up.
LOOK_INTERVAL = 0.5


class Book(Protocol):
    #: False once a task has been left to others who may not come.
    is_complete: bool

    def begin_each(self, may_begin: Callable[[], bool]) -> Iterator[Task]:
        """Record the start of one attempt after another. Each must be finished before the next is asked for."""

    def finish(self, task: Task, end: End | None, is_quiet: bool) -> bool:
        """As `attempt.finish`."""

    def is_given_up(self, task: Task) -> bool: ...

    def look_again(self) -> None:
        """Take note at once of what has been given up."""

    def give_back(self) -> None:
        """Release what it has claimed and not begun."""

    def close(self) -> None: ...


class FileBook:
    """For a job that has one task, and for the packed jobs that run format 1 has queued."""

    def __init__(self, template: Task, start: Start) -> None:
        self._template, self._start = template, start
        self.is_complete = True

    def begin_each(self, may_begin: Callable[[], bool]) -> Iterator[Task]:
        batch = self._template.batch
        for position in batch.positions(self._start.job):
            task = replace(self._template, position=position)
            is_free = not task.mark(Mark.START).exists()
            if is_free and not may_begin():
                self.is_complete = False
                return
            begun = attempt.begin(task, self._start) if is_free else None
            if begun:
                yield begun
            elif is_free and task.dir.closing.exists():
                self.is_complete = False
                return
            elif batch.share is not None:
                self.is_complete = False

    def finish(self, task: Task, end: End | None, is_quiet: bool) -> bool:
        return attempt.finish(task, end, is_quiet)

    def is_given_up(self, task: Task) -> bool:
        return task.batch.packed and task.mark(Mark.END).exists()

    def look_again(self) -> None:
        """It looks before each task."""

    def give_back(self) -> None:
        """It claims a task only as it begins it."""

    def close(self) -> None:
        """Each record was synced as it was written."""


class GivenUpWatch:
    """What has been given up of a batch, as it was a moment ago."""

    def __init__(self, folder: BatchDir) -> None:
        self._folder = folder
        self._decisions: list[GivenUp] = []
        self._positions: spans.Spans = ()
        self._looked = 0.0
        self.is_in_doubt = False

    def look(self) -> None:
        known = len(self._decisions)
        self.is_in_doubt = read_decisions(self._folder, self._decisions, []) is not None
        if len(self._decisions) > known:
            self._positions = spans.merge(s for own in self._decisions for part in own.parts for s in part.positions)
        self._looked = time.monotonic()

    def find(self, position: int) -> tuple[int, ...] | None:
        """The span of such positions that holds this one."""
        if time.monotonic() - self._looked > LOOK_INTERVAL:
            self.look()
        return spans.find(self._positions, position) if self._positions else None

    def has(self, position: int) -> bool:
        return self.find(position) is not None


class JournalBook:
    """It goes on where the worker's journal ends, so that one process can take over from another."""

    def __init__(self, template: Task, start: Start) -> None:
        assert template.worker is not None
        self._template, self._start, self._worker = template, start, template.worker
        self._positions = template.batch.positions(start.job)
        self.is_complete = True
        past, path = Journal(folded=True), template.dir.journal(self._worker)
        past.read(path)
        self._journal = JournalWriter(path, past.length)
        self._log = os.open(template.mark(Mark.LOG), os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
        if not past.length:
            self._journal.header(start.nodes)
        #: What is left of its range, and where the next claim may be found.
        first, self._stop = past.ranges[-1] if past.ranges else (self._positions.start, self._positions.start)
        self._next = max(first, past.reached)
        #: The task that a process before this one has left without an end.
        self.interrupted = self._task(*past.running[1:3]) if past.running else None
        self.follows_an_end = past.last_ended >= 0
        self._log_start = past.running[3] if past.running else 0
        self._given_up = GivenUpWatch(template.dir)
        #: How many tasks its last claim had, without those that failed, and when it was made.
        self._claimed, self._claimed_at = 0, 0.0

    def begin_each(self, may_begin: Callable[[], bool]) -> Iterator[Task]:
        while self._next < self._positions.stop:
            skipped = self._given_up.find(self._next)
            if skipped and skipped[1] >= self._positions.stop:
                return
            if skipped and self._next < self._stop:
                self._next = min(skipped[1], self._stop)
            elif not may_begin():
                self.is_complete = False
                return
            elif self._next == self._stop:
                self._claim()
            else:
                task = self._task(self._next, time.time())
                self._log_start = os.lseek(self._log, 0, os.SEEK_END)
                self._journal.started(task.position, task.began, self._log_start)
                yield task

    def finish(self, task: Task, end: End | None, is_quiet: bool) -> bool:
        self._next = task.position + 1
        if end is None:
            self._stop = self._next  # nothing may follow a start that has no end
            return False
        log = (self._log_start, os.lseek(self._log, 0, os.SEEK_END))
        if end.outcome is Outcome.FAILED:
            self._copy_log(task, log)
            self._claimed -= 1  # a bad slot is quick, and must not be given more for that
        if end.outcome is not Outcome.SUCCEEDED:
            task.forget_reports()
        if end.workspace is None or end.workspace.has_files:
            end = replace(end, seconds=round(end.time - task.began, 3))
        self._journal.ended(task.position, task.began, log, end)
        if end.workspace and end.workspace.has_files:
            self._link(task, end.workspace.folder)
        return end.outcome is Outcome.SUCCEEDED

    def is_given_up(self, task: Task) -> bool:
        return self._given_up.has(task.position)

    def look_again(self) -> None:
        self._given_up.look()

    def start_log_at(self, offset: int) -> None:
        """Count what was printed before the task began as its own."""
        self._log_start = offset

    def give_back(self) -> None:
        if self._next < self._stop:
            self._journal.returned(self._next, self._stop)
            self._next = self._stop

    def close(self) -> None:
        self._journal.close()
        os.close(self._log)

    def _task(self, position: int, began: float) -> Task:
        template, start = self._template, self._start
        return template.at(position, Start(began, start.job, template.batch.workspace(position), start.nodes))

    def _claim(self) -> None:
        """The next range that is free. Claims form a chain, in which each begins where the one before it stops."""
        folder, first = self._template.dir, self._stop
        stop = first + self._range_size(first)
        path = folder.ranges / str(first)
        rival = files.read_intact(path, RangeClaim)
        is_won = rival is None and files.claim(path, RangeClaim(stop, self._worker))
        if folder.summary.exists():
            self._next = self._stop = self._positions.stop  # the batch has ended, and its claims were removed
        elif is_won:
            self._journal.claimed(first, stop)
            self._next, self._stop, self._claimed, self._claimed_at = first, stop, stop - first, time.monotonic()
            self._given_up.look()
        else:
            rival = rival or files.read_intact(path, RangeClaim)
            # Beyond a damaged claim the chain cannot be followed. The rest gets a new batch.
            self._next = self._stop = rival.stop if rival else self._positions.stop

    def _range_size(self, first: int) -> int:
        """It grows while tasks are quick, and shrinks towards the end, so that all workers finish together."""
        skipped = self._given_up.find(first)
        if skipped:
            return min(skipped[1], self._positions.stop) - first
        batch = self._template.batch
        workers = batch.shape.slots * (batch.jobs if batch.share is None else 1)
        seconds = max(time.monotonic() - self._claimed_at, 1e-6)
        by_speed = self._claimed * RANGE_SECONDS / seconds
        fair = max((self._positions.stop - first) / (2 * workers), by_speed / 50)
        return max(int(min(by_speed, 4 * self._claimed, fair, MAX_RANGE, self._positions.stop - first)), 1)

    def _link(self, task: Task, folder: str) -> None:
        """Only for a success that is sure to stand. Any advance mends a link that this leaves out."""
        self._journal.sync()
        self._given_up.look()
        if self.is_given_up(task):
            print(
                f"hpckit: task {task.scope.index} was given up before it ended, so it does not count", file=sys.stderr
            )
        elif not self._given_up.is_in_doubt:
            results.set_link(task.run, task.batch.step, task.key, folder)

    def _copy_log(self, task: Task, log: tuple[int, int]) -> None:
        """Someone will want to open it."""
        own = task.dir.mark(task.position, Mark.LOG)
        with contextlib.suppress(OSError):
            own.parent.mkdir(exist_ok=True)
            with own.open("wb") as file:
                file.writelines(Log(task.mark(Mark.LOG), *log).blocks())
