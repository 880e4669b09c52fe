"""Which of a task's old folders may be deleted. It is pure."""

from __future__ import annotations

from collections.abc import Iterable

from hpckit.engine.task import TaskState
from hpckit.records.entry import Attempt


def holders(task: TaskState) -> list[Attempt]:
    """The attempts that have ended and still take up space. A loop's earlier rounds belong to its result."""
    rounds = set(task.rounds)
    return [
        attempt for attempt in _owners(task) if attempt.holds_files and not attempt.removed and attempt not in rounds
    ]


def removed(task: TaskState) -> list[Attempt]:
    return [attempt for attempt in _owners(task) if attempt.removed]


def _owners(task: TaskState) -> list[Attempt]:
    """A workspace that attempts have shared is the last one's."""
    last = {attempt.workspace.folder: attempt for attempt in task.history if attempt.workspace}
    return [attempt for attempt in last.values() if attempt.end is not None]


def replaced_results(task: TaskState) -> list[Attempt]:
    """The results other than the current one, those most worth keeping first. A loop's is its last round."""
    others = [attempt for attempt in holders(task) if attempt.succeeded and attempt != task.result]
    continued = {attempt.previous_round for attempt in others}
    last = (attempt for attempt in others if attempt.name not in continued)
    return sorted(last, key=lambda attempt: (attempt.has_result, attempt.last_current), reverse=True)


def _with_earlier_rounds(task: TaskState, results: Iterable[Attempt]) -> set[Attempt]:
    """A loop's result can become current again only with all the rounds that led to it."""
    by_name: dict[str | None, Attempt] = {attempt.name: attempt for attempt in task.history}
    found = set()
    for result in results:
        attempt: Attempt | None = result
        while attempt and attempt not in found:
            found.add(attempt)
            attempt = by_name.get(attempt.previous_round)
    return found


def set_aside_checkpoints(task: TaskState) -> list[Attempt]:
    """The attempts at other provenances that have a checkpoint, oldest first."""
    others = (attempt for attempt in task.history if attempt.provenance != task.provenance)
    of_rounds = {attempt.provenance for attempt in task.rounds}
    return [attempt for attempt in others if attempt.has_checkpoint and attempt.provenance not in of_rounds]


def expendable(task: TaskState, keep: int) -> list[Attempt]:
    """What goes unasked. Nothing does until the task has a current result, and no checkpoint that was set aside."""
    if task.result is None:
        return []
    unsuccessful = (attempt for attempt in holders(task) if not attempt.succeeded)
    leftovers = [a for a in unsuccessful if a.provenance == task.provenance or not a.has_checkpoint]
    kept = _with_earlier_rounds(task, [task.result, *replaced_results(task)[:keep]])
    return [attempt for attempt in holders(task) if attempt.succeeded and attempt not in kept] + leftovers


def cleanable(task: TaskState) -> list[Attempt]:
    """What `clean --replaced` deletes. A result is not replaced until its successor has succeeded."""
    if task.result is not None:
        return [attempt for attempt in holders(task) if attempt != task.result]
    if task.provenance is None or task.awaits_resume:
        return []
    return [attempt for attempt in holders(task) if not attempt.succeeded and attempt.provenance != task.provenance]
