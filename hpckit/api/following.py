"""Advances a run until it ends."""

from __future__ import annotations

import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NoReturn

from hpckit.engine.decide import needs_advance
from hpckit.engine.secrets import MissingSecretError
from hpckit.engine.state import RunState
from hpckit.model.errors import UnreachableError
from hpckit.system.durable import is_disk_full
from hpckit.views.watching import Watcher

#: Seconds for which `wait` bears with a silent Slurm.
UNREACHABLE_PATIENCE = 600


def follow(
    look: Callable[[RunState | None], RunState],
    advance: Callable[[], RunState],
    watcher: Watcher,
    timeout: float | None,
) -> RunState:
    """`look` is given the state that it gave before."""
    began = answered = time.monotonic()
    next_advance: float | None = None
    state = None
    while True:
        now, cpu = time.monotonic(), time.process_time()
        state = look(state)
        unreachable = state.queue.unreachable
        is_local, interval = state.plan.backend == "local", state.plan.profile.poll_interval
        is_due = next_advance is None or state.finished or (now >= next_advance and needs_advance(state, time.time()))
        if is_due and not unreachable:
            next_advance = now if is_local else now + interval
            try:
                state = _advance_if_possible(advance, state)
            except UnreachableError as error:
                unreachable = error
                state.queue = state.queue.unanswered(error)
        watcher(state)
        if state.finished:
            return state
        if not state.records.has_plan:
            raise state.records.damage[-1]
        if not unreachable:
            answered = now
        elif is_local or now - answered > UNREACHABLE_PATIENCE:
            raise unreachable
        if timeout is not None and time.monotonic() - began >= timeout:
            raise TimeoutError(f"the run {state.run.name} is still {state.state} after {timeout:g} s")
        if unreachable:
            pause = max(interval, (now - answered) / 4)
        else:
            pause = _pause(is_local, now - began, time.process_time() - cpu)
        time.sleep(pause if timeout is None else max(min(pause, began + timeout - time.monotonic()), 0))


def _advance_if_possible(advance: Callable[[], RunState], state: RunState) -> RunState:
    """A full disk or a missing secret ends the wait only if the run has stopped for it."""
    try:
        return advance()
    except (OSError, MissingSecretError) as error:
        if isinstance(error, OSError) and not is_disk_full(error):
            raise
        if not state.finished and not state.live_jobs():
            raise
        return state


def _pause(is_local: bool, age: float, cost: float) -> float:
    """The records show a task's end before the queue does, and are cheap to read while a run is young.

    `cost` is the CPU time of the last look, which a login node shares with strangers.
    """
    shortest, longest = (0.05, 0.5) if is_local else (0.2, 10)
    return min(max(shortest, age / 50, 10 * cost), longest)


@contextmanager
def exiting_on_signals() -> Iterator[None]:
    """Turn TERM and HUP into an exit that runs `finally` clauses. A program's own handlers, and nohup, are kept."""

    def leave(number: int, _: object) -> NoReturn:
        raise SystemExit(128 + number)

    numbers = []
    if threading.current_thread() is threading.main_thread():
        numbers = [number for number in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(number) == signal.SIG_DFL]
    for number in numbers:
        signal.signal(number, leave)
    try:
        yield
    finally:
        for number in numbers:
            signal.signal(number, signal.SIG_DFL)
