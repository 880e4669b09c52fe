"""Retires a slot whose tasks keep failing while the others' succeed. A bad GPU fails fastest, and takes them all."""

from __future__ import annotations

import time
from dataclasses import dataclass

from hpckit.node.signals import Sleeper
from hpckit.records import files, journaled
from hpckit.records.entry import Entry
from hpckit.records.journal import Journal
from hpckit.runtime.task import Task

#: Failures in a row after which a slot doubts itself: one that never had a success, and one that had.
FIRST_STREAK = 3
LATER_STREAK = 10
#: Seconds for which it waits for another worker to begin, and the longest between two looks at them.
PATIENCE = 2.0


@dataclass
class Streak:
    failures: int = 0
    has_succeeded: bool = False
    #: Doubles whenever the others turn out to fail too.
    leeway: int = 1
    since: float = 0.0

    def note(self, task: Task, succeeded: bool) -> None:
        if succeeded:
            self.failures, self.has_succeeded = 0, True
        else:
            self.since = self.since if self.failures else task.began
            self.failures += 1

    def must_retire(self, template: Task, sleeper: Sleeper) -> bool:
        """If in doubt, it takes no task until another worker has ended one."""
        if template.step.is_fed:
            return False  # an executor's calls are not alike, and to raise is an ordinary way for one to end
        if self.failures < self.leeway * (LATER_STREAK if self.has_succeeded else FIRST_STREAK):
            return False
        began, pause = time.monotonic(), 0.05
        entry = Entry(template.dir, template.batch, is_folded=True)
        while not sleeper.stopped:
            journaled.refresh(entry, set(files.list_folder(template.dir.path)))
            others = [journal for worker, journal in entry.journals.items() if worker != template.worker]
            recent = [journal for journal in others if journal.time >= self.since]
            is_awaited = any(own.running and own.running[1] not in entry.ends for own in others)
            if any(own.running and _last_succeeded(own) for own in recent):
                return True
            may_begin = template.batch.shape.slots > len(others) + 1 and time.monotonic() - began < PATIENCE
            if recent or not (is_awaited or may_begin):
                break
            sleeper.await_stop(pause)
            pause = min(pause * 2, PATIENCE)
        self.leeway *= 2
        return False


def _last_succeeded(journal: Journal) -> bool:
    last = journal.ends[-1] if journal.ends else None
    return last is None or last[1] != journal.last_ended or last[-1]["outcome"] == "succeeded"
