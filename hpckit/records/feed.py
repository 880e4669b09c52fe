"""A fed step gets its tasks while it runs: an executor's calls. The run's feed says how many there are so far.

The step's latest batch has an open tail: each new task is its own, so its workers go on with those. A tail is closed in
two steps. First the mark is made, and then the feed is read and that count is claimed. A worker that reads the feed and
finds no mark afterwards has therefore seen only tasks that stay in its batch.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

from hpckit.records import files, spans
from hpckit.records.batch import Batch
from hpckit.records.layout import BatchDir, RunDir
from hpckit.records.plan import RunPlan
from hpckit.records.tasks import TaskSet

#: A job reads its plan and its batch as if they had this many tasks, so that it need not read them again.
ENDLESS = 10**12


@dataclass(frozen=True)
class Feed:
    count: int


def read_count(run: RunDir) -> int:
    """Raises DamagedRecordError."""
    feed = files.read(run.feed, Feed)
    return feed.count if feed else 0


def close_tail(run: RunDir, folder: BatchDir) -> int:
    """Gives the index at which the batch's tail stops."""
    files.mark(folder.tail_mark)
    files.claim(folder.tail, Feed(read_count(run)))
    return files.read_existing(folder.tail, Feed).count


def as_closed(batch: Batch, folder: BatchDir) -> Batch:
    """The batch with its whole tail if that is closed, and else as it is."""
    tail = files.read(folder.tail, Feed)
    if tail is None:
        return batch
    return replace(grow_batch(batch, tail.count), tail=None)


def grow_batch(batch: Batch, count: int) -> Batch:
    if batch.tail is None or batch.tasks is None:
        return batch
    return replace(batch, tasks=_resized(batch.tasks, count), spans=spans.merge([*batch.spans, (batch.tail, count)]))


def grow_plan(plan: RunPlan, count: int) -> RunPlan:
    for step in plan.steps.values():
        if step.is_fed:
            plan = plan.with_step(replace(step, tasks=_resized(step.tasks, count)))
    return plan


def _resized(tasks: TaskSet, count: int) -> TaskSet:
    return replace(tasks, axes=(replace(tasks.axes[0], span=(0, count, 1)),))
