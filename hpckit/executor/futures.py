"""The futures of the calls that have no outcome yet, and the replies that settle them."""

from __future__ import annotations

import contextlib
import threading
import time
from bisect import bisect_right
from collections import Counter, deque
from collections.abc import Collection
from concurrent.futures import BrokenExecutor, Future, InvalidStateError
from typing import Any

from hpckit.engine.state import RunState
from hpckit.engine.task import State, TaskState
from hpckit.executor import outcomes
from hpckit.executor.runs import STEP
from hpckit.records.calls import Calls, CancelReader, Kind, Reply, ReplyReader


class CallFuture(Future[Any]):
    def __init__(self, call: int, pending: Pending) -> None:
        super().__init__()
        self.call = call
        self._pending = pending

    def cancel(self) -> bool:
        if not (self.done() or self.running()):
            self._pending.cancel([self.call])
        return self.cancelled()


class Pending:
    """Any thread may use it. A future is settled outside the lock, since that runs the user's callbacks."""

    def __init__(self, calls: Calls, retries: float) -> None:
        """After more than `retries` exceptions a call is settled at once. Otherwise the run's state settles it."""
        self._calls, self._retries = calls, retries
        self._lock = threading.RLock()
        self._futures: dict[int, CallFuture] = {}
        self._reader = ReplyReader(calls)
        self._arrived: deque[Reply] = deque()
        #: For the calls that may be tried again: how often each has raised, and what it raised last.
        self._failures: Counter[int] = Counter()
        self._raised: dict[int, Reply] = {}
        #: When each call was first seen to have ended with no reply.
        self._overdue: dict[int, float] = {}
        self._cancelled: list[int] = []

    def __len__(self) -> int:
        return len(self._futures)

    def add(self, call: int) -> CallFuture:
        future = CallFuture(call, self)
        with self._lock:
            self._futures[call] = future
        return future

    def cancel(self, calls: Collection[int] | None = None) -> None:
        """Those of these calls, or of all, that have not begun."""
        with self._lock:
            self._read()
            waiting = [call for call in (self._futures if calls is None else calls) if self._is_waiting(call)]
            if waiting:
                self._calls.cancel(waiting)
                self._read()
            futures = [self._futures.pop(call) for call in waiting if self._is_waiting(call)]
            self._cancelled += [future.call for future in futures]
        for future in futures:
            _cancel(future)

    def take_cancelled(self) -> list[int]:
        """Those that were cancelled since the last time."""
        with self._lock:
            cancelled, self._cancelled = self._cancelled, []
        return cancelled

    def note_earlier_cancels(self) -> None:
        """Those of another process."""
        with self._lock:
            self._read()
            calls = CancelReader(self._calls).read()
            futures = [self._futures.pop(call) for call in calls if self._is_waiting(call)]
        for future in futures:
            _cancel(future)

    def take_replies(self) -> bool:
        """Gives whether there were any. Raises BrokenExecutor if the initializer has failed."""
        with self._lock:
            self._read()
        has_news = bool(self._arrived)
        while self._arrived:
            reply = self._arrived.popleft()
            if reply.call not in self._futures:
                continue
            if reply.kind is Kind.RAISED and self._failures[reply.call] < self._retries:
                self._failures[reply.call] += 1
                self._raised[reply.call] = reply
                continue
            value, error = outcomes.load(reply)
            if reply.kind is Kind.BROKEN and isinstance(error, BrokenExecutor):
                raise error
            self._settle(reply.call, value, error, reply.kind is Kind.SKIPPED)
        return has_news

    def take_state(self, state: RunState) -> None:
        """Settle the calls that will get no reply."""
        self.take_replies()  # a worker replies before it records an end
        tasks = state.tasks[STEP]
        firsts = [task.index for task in tasks]
        with self._lock:
            calls = [call for call in self._futures if call < len(state.plan.steps[STEP].tasks)]
        for call in calls:
            task = tasks[bisect_right(firsts, call) - 1]
            if task.state in (State.SUCCEEDED, State.FAILED, State.CANCELLED):
                self._settle_ended(state, task, call)

    def fail(self, error: BaseException) -> None:
        with self._lock:
            calls = list(self._futures)
        for call in calls:
            self._settle(call, None, error)

    def _settle_ended(self, state: RunState, task: TaskState, call: int) -> None:
        end = task.latest.end if task.latest else None
        reply = self._raised.get(call)
        if reply and end and outcomes.is_about(reply, end):
            self._settle(call, *outcomes.load(reply))
            return
        if task.state is State.SUCCEEDED:
            since = self._overdue.setdefault(call, time.monotonic())
            if time.monotonic() - since < state.plan.profile.file_latency:
                return
        self._settle(call, None, outcomes.lack_of_reply(state, task, call))

    def _is_waiting(self, call: int) -> bool:
        return call in self._futures and not self._futures[call].running()

    def _read(self) -> None:
        replies = list(self._reader.read())
        skipped = {reply.call for reply in replies if reply.kind is Kind.SKIPPED}
        for reply in replies:
            if self._is_waiting(reply.call) and reply.call not in skipped:
                self._futures[reply.call].set_running_or_notify_cancel()
            if reply.kind is not Kind.BEGAN:
                self._arrived.append(reply)

    def _settle(self, call: int, value: Any, error: BaseException | None, is_skipped: bool = False) -> None:
        with self._lock:
            future = self._futures.pop(call, None)
        for notes in (self._failures, self._raised, self._overdue):
            notes.pop(call, None)
        if future is None:
            return
        if is_skipped and not future.running():
            _cancel(future)
            return
        with contextlib.suppress(InvalidStateError):  # its holder may have settled it
            if error is None:
                future.set_result(value)
            else:
                future.set_exception(error)


def _cancel(future: CallFuture) -> None:
    Future.cancel(future)
    future.set_running_or_notify_cancel()  # only this wakes `wait` and `as_completed`
