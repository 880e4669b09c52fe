"""Runs hpckit's own code as actors that can be paused or killed between any two writes, on a simulated clock.

Each actor is a thread, but only one runs at a time, so a test is repeatable.
"""

import os
import pathlib
import threading
import time

from hpckit.model.errors import HpckitError
from hpckit.records import journal


class Killed(BaseException):
    pass


class Actor:
    def __init__(self, name, main):
        self.name, self.code, self.crash = name, None, None
        self._main, self._budget, self._killed = main, 0, False
        self._go, self._paused = threading.Semaphore(0), threading.Semaphore(0)
        self._thread = None
        #: The actors that it has forked, which die with it.
        self.children = []

    def poll(self):
        return -9 if self._killed else self.code

    def kill(self):
        """It makes no further write, not even in a `finally`."""
        self._killed = self.code is None
        for child in self.children:
            child.kill()

    def run(self, writes):
        """Let it go on until it is about to make one write more than this."""
        if self.code is not None:
            return
        self._budget = writes
        if self._thread is None:
            self._thread = threading.Thread(target=self._live, daemon=True)
            self._thread.actor = self
            self._thread.start()
        self._go.release()
        self._paused.acquire()
        if self.crash:
            raise self.crash

    def before_write(self):
        if self._budget <= 0 and not self._killed:
            self._paused.release()
            self._go.acquire()
        if self._killed:
            raise Killed
        self._budget -= 1

    def give_way(self):
        self._budget = 0
        self.before_write()

    def _live(self):
        self._go.acquire()
        try:
            self.before_write()
            self.code = self._main() or 0
        except Killed:
            self.code = -9
        except HpckitError as error:
            self.code = error.exit_code
        except BaseException as error:
            self.code, self.crash = 1, error
        self._paused.release()


def current():
    return getattr(threading.current_thread(), "actor", None)


def before_write():
    if actor := current():
        actor.before_write()


class Clock:
    now = 2_000_000_000.0
    #: So that a wait is over after a few turns.
    shortest_sleep = 4

    def sleep(self, seconds):
        self.now += max(seconds, self.shortest_sleep)
        current().give_way()


def install(monkeypatch, clock):
    """Actors stop before each change to a folder, and see the clock. Any other thread notices nothing."""

    def guarded(function):
        def write(path, *args, **keywords):
            if not (function is unlink and os.fspath(path).endswith(".tmp")):
                before_write()
            return function(path, *args, **keywords)

        return write

    def for_actors(simulated, real):
        return lambda *args: simulated(*args) if current() else real(*args)

    def append_in_halves(file, line):
        for half in (line[: len(line) // 2], line[len(line) // 2 :]):
            before_write()
            os.write(file, half)

    monkeypatch.setattr(journal, "append", append_in_halves)
    unlink = os.unlink
    for name in ("link", "replace", "rename", "unlink", "mkdir"):
        monkeypatch.setattr(os, name, guarded(getattr(os, name)))
    monkeypatch.setattr(pathlib.Path, "touch", guarded(pathlib.Path.touch))
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    monkeypatch.setattr(time, "time", for_actors(lambda: clock.now, time.time))
    monkeypatch.setattr(time, "monotonic", for_actors(lambda: clock.now, time.monotonic))
    monkeypatch.setattr(time, "sleep", for_actors(clock.sleep, time.sleep))
