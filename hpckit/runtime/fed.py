"""The book of a worker whose batch has an open tail: it waits a little for further tasks."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator

from hpckit.records import feed, files, spans
from hpckit.records.attempt import Start
from hpckit.records.journal import Journal
from hpckit.runtime.books import JournalBook
from hpckit.runtime.task import Task

#: Seconds between two looks at the feed: at first, and at most.
_SHORTEST_PAUSE = 0.002
_LONGEST_PAUSE = 0.2
#: Seconds for which a worker waits for the decision on a give-up, whose author may have been killed.
_DOUBT_PATIENCE = 5


class FedBook(JournalBook):
    def __init__(self, template: Task, start: Start) -> None:
        super().__init__(template, start)
        self._idle = float(template.step.args["idle"])
        self._is_open = template.batch.tail is not None
        self._siblings: dict[str, Journal] = {}

    def begin_each(self, may_begin: Callable[[], bool]) -> Iterator[Task]:
        self._look_at_feed()
        yield from super().begin_each(may_begin)
        while self._is_open and self.is_complete:
            self._await_tasks(may_begin)
            yield from super().begin_each(may_begin)

    def _look_at_feed(self, is_leaving: bool = False) -> None:
        if not self._is_open:
            return
        run, folder = self._template.run, self._template.dir
        count = feed.read_count(run)
        if is_leaving or folder.tail_mark.name in files.list_folder(folder.path):
            count, self._is_open = feed.close_tail(run, folder), False
        self._positions = range(spans.size(spans.subtract(self._template.batch.spans, ((count, feed.ENDLESS),))))

    def _await_tasks(self, may_begin: Callable[[], bool]) -> None:
        """Until there are more, or the tail is closed."""
        known = self._positions
        self._look_at_feed()
        if self._positions == known:
            self._journal.sync()
            self._claimed = 0  # the speed of the last calls says nothing of the next
        began = busy = time.monotonic()
        while self._is_open and self._positions == known:
            time.sleep(min(max((time.monotonic() - began) / 20, _SHORTEST_PAUSE), _LONGEST_PAUSE))
            if time.monotonic() - busy > self._idle / 2 and self._job_is_busy():
                busy = time.monotonic()
            self._look_at_feed(is_leaving=time.monotonic() - busy > self._idle or not may_begin())

    def _job_is_busy(self) -> bool:
        """Then leaving would free nothing."""
        for slot in range(self._template.batch.shape.slots):
            worker = f"{self._start.job}.{slot}"
            self._siblings.setdefault(worker, Journal(folded=True)).read(self._template.dir.journal(worker))
        return any(journal.running for journal in self._siblings.values())

    def _claim(self) -> None:
        """A call that is being handed to new workers must not begin here too."""
        super()._claim()
        deadline = time.monotonic() + _DOUBT_PATIENCE
        while self._given_up.is_in_doubt and time.monotonic() < deadline:
            time.sleep(0.01)
            self._given_up.look()

    def _range_size(self, first: int) -> int:
        """Never more than a fair share, however quick the calls were so far: the next ones may take hours."""
        size = super()._range_size(first)
        if self._given_up.has(first):
            return size
        batch = self._template.batch
        fair = (self._positions.stop - first) // (2 * batch.jobs * batch.shape.slots)
        return max(min(size, fair), 1)
