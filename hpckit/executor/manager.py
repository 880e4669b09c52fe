"""The thread behind an executor. It publishes calls, reads replies and advances the run. The work does not need it."""

from __future__ import annotations

import atexit
import contextlib
import logging
import math
import os
import threading
import time
from concurrent.futures import BrokenExecutor

from hpckit.api.following import UNREACHABLE_PATIENCE
from hpckit.api.run import Run
from hpckit.backends.base import RefusedError
from hpckit.engine import feeding
from hpckit.engine.decide import needs_advance
from hpckit.engine.state import RunState
from hpckit.engine.task import State
from hpckit.executor.futures import CallFuture, Pending
from hpckit.executor.runs import STEP
from hpckit.model.errors import HpckitError, UnreachableError
from hpckit.records import feed, journaled, spans
from hpckit.records.attempt import End, Outcome
from hpckit.records.calls import Calls, CallWriter
from hpckit.records.giving_up import GivenUp, Part
from hpckit.records.layout import RunDir
from hpckit.records.reading import read_request
from hpckit.records.tasks import FOLD_ABOVE
from hpckit.views.watching import Watcher

#: Calls are published once none has come for the first number of seconds, or the oldest has waited for the second.
GATHER_GAP = 0.002
GATHER_LONGEST = 0.1
#: Seconds before workers that were refused are asked for again.
REFUSAL_PAUSE = 60
#: The standard executors tell of their failures there too.
_LOG = logging.getLogger("concurrent.futures")


class Manager:
    """With no `writer`, it follows the calls of another process."""

    def __init__(self, run: Run, writer: CallWriter | None) -> None:
        self.run, self._writer = run, writer
        self._dir = RunDir(run.dir)
        plan = read_request(self._dir).plan
        self._is_local = plan.backend == "local"
        self._poll_interval = 0.0 if self._is_local else plan.profile.poll_interval
        # By the time that another process attaches, `hpckit retry` may have given a call more tries.
        retries = plan.steps[STEP].variants[0].retries if writer else math.inf
        self.pending = Pending(Calls(self._dir), retries)
        self.watchers: list[Watcher] = []
        self._lock = threading.RLock()
        self._wake = threading.Event()
        self._thread = threading.Thread(target=self._manage, name=f"hpckit {run.name}", daemon=True)
        self._process = os.getpid()
        self._is_closed = writer is None
        self._is_detaching = False
        self._broken: BaseException | None = None
        self._state: RunState | None = None
        self._cancelled: list[int] = []
        self._gathered = 0
        #: The times of the last call, of the last news of any kind, of Slurm's last answer, and of what is to come.
        self._last_call = self._last_news = self._answered = time.monotonic()
        self._next_look = self._next_advance = 0.0

    def start(self) -> None:
        atexit.register(self.detach)
        self._thread.start()

    def check_open(self) -> None:
        if self._broken:
            raise BrokenExecutor(f"the executor {self.run.name} has failed: {self._broken}") from self._broken
        if self._is_closed:
            raise RuntimeError("cannot schedule new futures after shutdown")

    def submit(self, name: str, function: bytes, arguments: bytes) -> CallFuture:
        with self._lock:
            self.check_open()
            assert self._writer is not None
            future = self.pending.add(self._writer.add_call(name, function, arguments))
            self._last_call = time.monotonic()
        self._wake.set()
        return future

    def note_refusal(self, error: bytes) -> None:
        with self._lock:
            self.check_open()
            assert self._writer is not None
            self._writer.add_refusal(error)

    def publish(self) -> None:
        with self._lock:
            if self._writer and not self._broken:
                self._writer.publish()

    @property
    def has_ended(self) -> bool:
        return not self._thread.is_alive()

    def close(self) -> None:
        """Take no further call. The thread ends once all have their outcomes."""
        self._is_closed = True
        self._wake.set()

    def join(self) -> None:
        if threading.current_thread() is not self._thread and os.getpid() == self._process:
            self._thread.join()

    def detach(self) -> None:
        """See that every call has its jobs, and follow them no further."""
        self._is_detaching = True
        self.close()
        self.join()

    def _manage(self) -> None:
        try:
            while not self._turn():
                self._wake.wait(self._pause())
        except BaseException as error:  # whatever it is, no future may be left waiting
            self._break(error)
        finally:
            atexit.unregister(self.detach)
            if self._writer:
                self._writer.close()

    def _turn(self) -> bool:
        """Gives True when the thread may end."""
        self._wake.clear()
        with self._lock:
            is_closed, is_detaching = self._is_closed, self._is_detaching
        has_new_calls = self._gather()
        if self.pending.take_replies() or has_new_calls:
            self._last_news = time.monotonic()
        if has_new_calls and not self._has_open_tail():
            self._next_look = self._next_advance = 0.0
        is_ending = is_detaching or (is_closed and not self.pending)
        if time.monotonic() < self._next_look and not is_ending:
            return False
        state = self._look(is_closed, is_ending)
        if state is None:
            return is_detaching
        self.pending.take_state(state)
        for watcher in self.watchers:
            watcher(state)
        if is_detaching or not is_ending:
            return is_detaching
        # A local job is a child of this process. A worker records an end just after it has replied.
        awaits_jobs = self._is_local and self._writer is not None and state.live_jobs()
        return not awaits_jobs and (state.finished or time.monotonic() - self._last_news > self._poll_interval + 2)

    def _pause(self) -> float:
        quiet = time.monotonic() - self._last_news
        if self._is_closed and not self.pending:
            return 0.02 if self._is_local else 0.5
        return min(max(quiet / 20, 0.002), 0.2 if self._is_local else 2)

    def _gather(self) -> bool:
        """Publish the new calls, and give whether there were any."""
        if self._writer is None or self._gathered == self._writer.count:
            return False
        deadline = time.monotonic() + GATHER_LONGEST
        while time.monotonic() < min(self._last_call + GATHER_GAP, deadline):
            time.sleep(GATHER_GAP)
        self.publish()
        self._gathered = self._writer.published
        return True

    def _has_open_tail(self) -> bool:
        """Whether workers will take new calls by themselves."""
        entries = self._state.records.entries() if self._state else ()
        return any(entry.batch.tail is not None and not entry.dir.tail_mark.exists() for entry in entries)

    def _look(self, is_closed: bool, is_ending: bool) -> RunState | None:
        """None while Slurm does not answer, or if there is nothing to look for."""
        self._cancelled += self.pending.take_cancelled()
        is_at_rest = self._state and self._state.finished and not self._state.live_jobs()
        if is_at_rest and not (self.pending or self._cancelled or is_ending):
            self._answered = time.monotonic()
            return None
        cpu = time.thread_time()
        try:
            state = self._state = self._advanced(is_closed)
        except UnreachableError:
            if self._is_local or time.monotonic() - self._answered > UNREACHABLE_PATIENCE:
                raise
            time.sleep(0 if self._is_detaching else self._poll_interval)
            return None
        self._answered = now = time.monotonic()
        shortest, longest = (0.1, 0.5) if self._is_local else (1, 10)
        cost = time.thread_time() - cpu
        self._next_look = now + min(max(shortest, (now - self._last_news) / 20, 10 * cost), longest)
        return state

    def _advanced(self, is_closed: bool) -> RunState:
        state = self.run.observe(True, self._state, FOLD_ABOVE)
        if state.queue.unreachable:
            raise state.queue.unreachable
        if not state.records.has_plan:
            raise state.records.damage[-1]
        has_withdrawn = self._withdraw_cancelled(state)
        is_due = time.monotonic() >= self._next_advance and needs_advance(state, time.time())
        # A dead job's tail is closed before its futures fail, so that a call made in answer gets new workers.
        is_urgent = has_withdrawn or bool(state.settlements) or self._is_detaching
        if is_due or is_urgent or (self._is_local and state.finished):
            state = self._advance(state)
        if is_closed and self._writer and self._close_tails(state):
            state = self._advance(state)  # it cancels the jobs that are still queued for nothing
        return state

    def _advance(self, state: RunState) -> RunState:
        """A refusal of further workers does not stop the calls that are running."""
        self._next_advance = time.monotonic() + self._poll_interval
        try:
            return self.run.advance()
        except RefusedError:
            if not any(task.state is State.RUNNING for task in state.all_tasks()):
                raise
            self._next_advance += REFUSAL_PAUSE
            return state

    def _close_tails(self, state: RunState) -> bool:
        """So that no worker waits for calls that cannot come."""
        entries = [entry for entry in state.records.entries() if entry.batch.tail is not None]
        for entry in entries:
            feed.close_tail(self._dir, entry.dir)
        return bool(entries)

    def _withdraw_cancelled(self, state: RunState) -> bool:
        """So that no job waits in the queue for them. A worker skips those that this misses."""
        count = len(state.plan.steps[STEP].tasks)
        calls = spans.of(call for call in self._cancelled if call < count)
        self._cancelled = [call for call in self._cancelled if call >= count]
        end = End(Outcome.CANCELLED, time.time(), message="its future was cancelled", given_up=True)
        for entry in state.records.entries():
            positions = feeding.positions_of(entry.batch, calls)
            if positions and not entry.finished:
                journaled.give_up(entry, GivenUp((Part(positions, end),)))
        return bool(calls)

    def _break(self, error: BaseException) -> None:
        """The run is cancelled only if it cannot go on. After any other error, `attach` finds its results."""
        with self._lock:
            self._broken = error
        _LOG.critical("the executor %s has failed", self.run.name, exc_info=error)
        self.pending.fail(error)
        if self._writer and isinstance(error, BrokenExecutor | RefusedError):
            with contextlib.suppress(HpckitError, OSError):
                self.run.cancel()
