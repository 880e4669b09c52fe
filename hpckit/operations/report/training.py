"""The metrics that a step's tasks reported, and the time that they lost to queueing, restarts and redone work."""

from __future__ import annotations

import itertools
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from hpckit.engine.state import RunState
from hpckit.engine.task import TaskState
from hpckit.records import files, ledger
from hpckit.records.attempt import Outcome
from hpckit.records.entry import Attempt
from hpckit.records.training import STEP, TIME, Metrics, is_finite, read_metrics, read_restarts

#: So many of a step's tasks are read, and so many points of each curve are kept.
MAX_TASKS = 8
MAX_POINTS = 400


@dataclass(frozen=True)
class Stretch:
    """One start of a task's ranks, up to their end."""

    queued: float
    began: float
    ended: float
    #: Why it ended, if the task was not done.
    cause: str
    lines: Sequence[Metrics]

    @property
    def timed(self) -> list[Metrics]:
        return [line for line in self.lines if is_finite(line, TIME)]


def training_json(state: RunState, step: str, parents_ended: Sequence[float]) -> list[dict[str, Any]]:
    """For its first tasks that have metrics or restarts."""
    entries = state.records.ledger(step).entries.values()
    names = ((entry.batch.number, name) for entry in entries for name in files.list_folder(entry.dir.training))
    known = {(number, name.partition(".")[0]) for number, name in names}
    if not known:
        return []
    tasks = (task for task in state.tasks[step] if any((own.number, str(own.position)) in known for own in task.own))
    return [_task_json(task, _stretches(state, task, parents_ended)) for task in itertools.islice(tasks, MAX_TASKS)]


def lost_time(stretches: Sequence[Stretch]) -> dict[str, float | None]:
    """In seconds. The restarts take lines with a `time` to measure, and redone work also takes their `step`."""
    queued, ran = sum(own.queued for own in stretches), sum(own.ended - own.began for own in stretches)
    if len(stretches) > 1 and not any(own.timed for own in stretches):
        return {"queued": queued, "restarting": None, "redone": None, "useful": None}
    restarting = sum(_downtime(own, own is stretches[0], own is stretches[-1]) for own in stretches)
    redone: float | None = 0.0
    working = [own for own in stretches if own.timed]
    if len(working) > 1 and not all(is_finite(line, STEP) for own in working for line in own.timed):
        redone = None
    elif len(working) > 1:
        redone = sum(
            _redone(own, min(later.timed[0][STEP] for later in working[place + 1 :]))
            for place, own in enumerate(working[:-1])
        )
    return {"queued": queued, "restarting": restarting, "redone": redone, "useful": ran - restarting - (redone or 0)}


def _downtime(stretch: Stretch, is_first: bool, is_last: bool) -> float:
    """From its start to its first line, and from its last line to its end. Any run has the first and the last."""
    timed = stretch.timed
    if not timed:
        return 0.0 if is_last else stretch.ended - stretch.began
    starting = 0.0 if is_first else timed[0][TIME] - stretch.began
    ending = 0.0 if is_last else stretch.ended - timed[-1][TIME]
    return max(starting, 0) + max(ending, 0)


def _redone(stretch: Stretch, resumed_at: float) -> float:
    """The time that went into the steps from `resumed_at` on."""
    timed = stretch.timed
    kept = [line for line in timed if line[STEP] < resumed_at]
    return timed[-1][TIME] - (kept or timed[:1])[-1][TIME]


def _stretches(state: RunState, task: TaskState, parents_ended: Sequence[float]) -> list[Stretch]:
    stretches = []
    for attempt in task.own:
        start = ledger.read_start(state.run, attempt) if attempt.started else None
        if start is None or attempt.outcome is Outcome.RELEASED:
            continue
        ready = max([attempt.entry.batch.created, *(moment for moment in parents_ended if moment <= start.time)])
        restarts, lines = read_restarts(attempt), list(read_metrics(attempt))
        bounds = [start.time, *(own.time for own in restarts), _end_time(attempt, start.time)]
        causes = [*(own.message for own in restarts), attempt.end.message if attempt.end else ""]
        shares: list[list[Metrics]] = [[] for _ in causes]
        for line in lines:
            shares[sum(line.get(TIME, 0) > own.time for own in restarts)].append(line)
        for place, (began, ended) in enumerate(itertools.pairwise(bounds)):
            queued = 0.0 if place else max(began - ready, 0)
            stretches.append(Stretch(queued, began, max(ended, began), causes[place], shares[place]))
    return stretches


def _end_time(attempt: Attempt, began: float) -> float:
    """The end of a job that was killed is noted when someone looks, which may be days later."""
    shape, end = attempt.entry.batch.shape, attempt.end
    if end is None:
        return time.time()
    return min(end.time, began + shape.time + 60) if end.given_up and shape.partition != "local" else end.time


def _task_json(task: TaskState, stretches: Sequence[Stretch]) -> dict[str, Any]:
    names = dict.fromkeys(name for own in stretches for line in own.lines for name in line if name not in (TIME, STEP))
    has_steps = any(STEP in line for own in stretches for line in own.lines)
    numbers = itertools.count()
    placed = [[(line.get(STEP) if has_steps else next(numbers), line) for line in own.lines] for own in stretches]
    curves = {
        name: [
            _thinned([[x, line[name]] for x, line in own if x is not None and is_finite(line, name)]) for own in placed
        ]
        for name in names
    }
    return {
        "index": task.index,
        "params": dict(task.task.params),
        "seconds": lost_time(stretches),
        "interruptions": [own.cause for own in stretches[:-1]],
        "axis": STEP if has_steps else "line",
        "metrics": curves,
    }


def _thinned(points: list[list[float]]) -> list[list[float]]:
    """The last point stays."""
    stride = -(-len(points) // MAX_POINTS) or 1
    return points[::-stride][::-1]
