"""The state of one task, derived from its attempts. It is pure."""

from __future__ import annotations

from collections.abc import Iterable, Sequence, Set
from dataclasses import dataclass
from enum import StrEnum

from hpckit.records.attempt import End, Outcome, Reason
from hpckit.records.batch import Continuation
from hpckit.records.entry import Attempt
from hpckit.records.plan import Restart, StepPlan, TaskPlan

#: A task that is given a job in vain this often has met a fault that repeats.
MAX_RELEASES = 50


class State(StrEnum):
    PENDING = "pending"
    RUNNING = "running"
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    CANCELLED = "cancelled"
    BLOCKED = "blocked"
    #: A submission or an end that does not show yet, or a run whose plan cannot be read.
    UNKNOWN = "unknown"


DEAD_ENDS = (State.FAILED, State.CANCELLED, State.BLOCKED)


@dataclass(slots=True)
class TaskState:
    index: int
    task: TaskPlan
    #: Every attempt under this task's key, oldest first.
    history: Sequence[Attempt]
    #: What a current result must have been made from. None while a parent has neither a result nor an attempt.
    provenance: str | None
    restart: Restart | None
    state: State = State.PENDING
    #: Whether it needs a new attempt.
    due: bool = False
    #: The attempt whose result is current.
    result: Attempt | None = None
    #: The latest unsuccessful attempts at this provenance, which count against its retries.
    counted: Sequence[Attempt] = ()

    @property
    def own(self) -> list[Attempt]:
        """All its attempts at its present provenance."""
        return [attempt for attempt in self.history if attempt.provenance == self.provenance]

    @property
    def live(self) -> Attempt | None:
        """The attempt that is queued or running."""
        if self.counted and self.counted[-1].end is None:
            return self.counted[-1]
        return None

    @property
    def source(self) -> Attempt | None:
        """The attempt whose result its children consume, now or once it has succeeded."""
        return self.result or self.live

    @property
    def latest(self) -> Attempt | None:
        """The attempt that explains its state."""
        return self.result or (self.counted[-1] if self.counted else None)

    @property
    def success(self) -> End | None:
        return self.result.end if self.result else None

    @property
    def attempts(self) -> int:
        return sum(map(_was_tried, self.own))

    @property
    def lost_its_record(self) -> bool:
        end = self.counted[-1].end if self.counted else None
        return end is not None and end.reason is Reason.DAMAGED

    @property
    def awaits_resume(self) -> bool:
        """Whether `--resume` was asked for, and no attempt has taken the checkpoint over yet."""
        if self.restart is None or self.restart.resume is None or self.restart.recipe != self.task.recipe:
            return False
        heirs = (attempt for attempt in self.history if attempt.resumed == self.restart.resume)
        return not any(heir.recipe == self.task.recipe and (heir.has_checkpoint or heir.succeeded) for heir in heirs)

    def continuation(self, wanted: str) -> Continuation | None:
        """What a new attempt at the provenance `wanted` goes on from."""
        if self.awaits_resume and self.restart and self.restart.resume:
            return Continuation(self.restart.resume, resumed=self.restart.resume)
        started: list[Attempt] = []
        for attempt in self.history:
            if attempt.provenance == wanted and attempt.succeeded:
                started.clear()  # that line of attempts is complete, and its result was lost
            elif attempt.provenance == wanted and attempt.started:
                started.append(attempt)
        # One that has no checkpoint may yet save as it is stopped, or have left the draft of a store.
        candidates = [attempt for attempt in started if attempt.has_checkpoint] or started
        return Continuation(candidates[-1].name, candidates[-1].resumed) if candidates else None


def judge(task: TaskState, step: StepPlan, parents: Set[State], cancelled: bool) -> None:
    """Give a task its state. `parents` has those of the tasks that it waits for, and `cancelled` is the run's."""
    if parents <= {State.SUCCEEDED}:
        task.result = _current_result(task, step)
    if task.result:
        task.state = State.SUCCEEDED
        return
    task.counted = _counted(task)
    live = task.live
    if live and live.started:
        task.state = State.RUNNING
    elif live:
        task.state = State.PENDING if live.entry.receipt else State.UNKNOWN
    elif task.counted and task.counted[-1].outcome is Outcome.CANCELLED:
        task.state = State.CANCELLED
    elif task.counted and _is_spent(task, step):
        task.state = State.FAILED
    elif cancelled:
        task.state = State.CANCELLED
    elif not parents.isdisjoint(DEAD_ENDS):
        task.state = State.BLOCKED
    else:
        task.due = True


def _current_result(task: TaskState, step: StepPlan) -> Attempt | None:
    for attempt in task.history:
        if attempt.provenance == task.provenance and attempt.has_result:
            if attempt == task.history[-1] or not acts_elsewhere(attempt, step):
                return attempt
            if not any(later.number > attempt.number and _was_tried(later) for later in task.history):
                return attempt
    return None


def acts_elsewhere(result: Attempt, step: StepPlan) -> bool:
    """Whether what it did lies outside the run. Any later attempt may have undone that, and no run can share it."""
    end = result.end
    return step.is_export or end is None or (not end.outputs and end.value is None)


def _counted(task: TaskState) -> list[Attempt]:
    """The last attempts in a row that are at the task's provenance, since any success or `retry`."""
    counted: list[Attempt] = []
    for attempt in reversed(task.history):
        end = attempt.end
        if task.restart and attempt.number <= task.restart.after:
            break
        if end and (end.outcome is Outcome.SUCCEEDED or end.reason is Reason.OUTDATED):
            break
        if attempt.provenance != task.provenance:
            # A cancel holds even if a parent has had another attempt since.
            if not counted and attempt.outcome is Outcome.CANCELLED and attempt.recipe == task.task.recipe:
                counted.append(attempt)
            break
        counted.append(attempt)
    return counted[::-1]


def _is_spent(task: TaskState, step: StepPlan) -> bool:
    """Whether the task gets no further attempt unless the user asks."""
    ends = [attempt.end for attempt in task.counted if attempt.end]
    outcomes = [end.outcome for end in ends]
    # An attempt that was withdrawn from the queue has no reason, and cost nothing.
    wasted = sum(end.outcome is Outcome.RELEASED and end.reason is not Reason.NONE for end in ends)
    return (
        outcomes.count(Outcome.FAILED) > step.variants[task.task.variant].retries
        or outcomes.count(Outcome.PAUSED) >= step.slices
        or wasted >= MAX_RELEASES
        or task.lost_its_record  # it may have succeeded long ago, and cron must not pay for it again
    )


def _was_tried(attempt: Attempt) -> bool:
    if attempt.outcome in (Outcome.FAILED, Outcome.PAUSED):
        return True
    return attempt.started and attempt.outcome is not Outcome.RELEASED


def summarise(states: Iterable[State]) -> State:
    """The state of a step or a run, from those of its tasks."""
    found = set(states)
    is_partly_done = found & {State.PENDING, State.UNKNOWN} and found & {State.SUCCEEDED, State.FAILED}
    if State.RUNNING in found or is_partly_done:
        return State.RUNNING
    return next((state for state in (State.PENDING, State.UNKNOWN, *DEAD_ENDS) if state in found), State.SUCCEEDED)
