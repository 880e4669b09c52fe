"""Goes through a step's tasks one at a time, even if it is folded, in memory that does not grow with their number."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from functools import cache
from typing import Any

from hpckit.engine.state import RunState
from hpckit.engine.task import State, TaskState
from hpckit.records import results
from hpckit.records.entry import Attempt
from hpckit.records.journaled import Successes
from hpckit.records.logs import Log, log_of


def each_value(state: RunState, tasks: Iterable[TaskState]) -> Iterator[tuple[int, State, Any]]:
    """The index, state and value of each task that these stand for. They must be of one step, and in order."""
    successes_of = cache(Successes)
    for task in tasks:
        result = task.result
        if result is None or not _is_only_counted(result):
            value = results.read_value(state.run, task.success) if task.success else None
            yield from ((task.index + offset, task.state, value) for offset in range(task.size))
            continue
        successes = successes_of(result.entry)
        for offset in range(task.size):
            success = successes.find(result.position + offset)
            if success:
                yield task.index + offset, task.state, success.value
            else:
                yield task.index + offset, State.UNKNOWN, None  # its line is damaged


def each_log(tasks: Iterable[TaskState], rank: int | None = None) -> Iterator[tuple[int, State, list[Log]]]:
    """As `each_value`, with the log of each attempt, or of one of its ranks, oldest first."""
    successes_of = cache(Successes)
    for task in tasks:
        attempts = [(attempt, log_of(attempt, rank), _is_only_counted(attempt)) for attempt in task.own]
        for offset in range(task.size):
            logs = []
            for attempt, log, is_only_counted in attempts:
                success = successes_of(attempt.entry).find(attempt.position + offset) if is_only_counted else None
                if success and success.log and rank is None:
                    logs.append(Log(success.log, success.log_start, success.log_end))
                elif log:
                    logs.append(log)
            yield task.index + offset, task.state, logs


def _is_only_counted(attempt: Attempt) -> bool:
    """Whether it stands for successes whose lines were passed over as the journals were read."""
    return attempt.entry.is_folded and attempt.succeeded and attempt.position not in attempt.entry.lines
