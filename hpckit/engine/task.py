"""The state of one task, derived from its attempts. It is pure."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from enum import IntEnum, StrEnum
from typing import Any

from hpckit.model.errors import InputError
from hpckit.model.fields import pick
from hpckit.model.flow import Repetition, is_true
from hpckit.model.units import plural
from hpckit.model.where import Where
from hpckit.records.attempt import NODE_FAULTS, End, Outcome, Reason
from hpckit.records.batch import Continuation
from hpckit.records.entry import Attempt
from hpckit.records.joins import Edge
from hpckit.records.plan import Restart, StepPlan
from hpckit.records.recipe import next_round
from hpckit.records.tasks import TaskPlan

#: A task that is given a job in vain this often has met a fault that repeats.
MAX_RELEASES = 20


class State(StrEnum):
    PENDING = "pending"
    RUNNING = "running"
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    CANCELLED = "cancelled"
    BLOCKED = "blocked"
    SKIPPED = "skipped"
    #: A submission or an end that does not show yet, or a run whose plan cannot be read.
    UNKNOWN = "unknown"


DEAD_ENDS = (State.FAILED, State.CANCELLED, State.BLOCKED)


class Standing(IntEnum):
    """What the tasks before it mean for a task. Of several, the highest holds."""

    DONE = 0
    #: It is known which results it will consume, so it can be queued behind them.
    COMING = 1
    #: That depends on a value or an outcome that is still to come.
    UNDECIDED = 2
    DEAD = 3
    SKIPPED = 4
    #: What it names does not exist.
    UNMATCHED = 5


@dataclass(eq=False, slots=True)
class Group:
    """The tasks of one parent step that a task waits for. Tasks that wait for the same ones share it."""

    edge: Edge
    is_single: bool
    standing: Standing
    #: Without those that were skipped, or failed and were `tolerated`.
    tasks: Sequence[TaskState] = ()
    tolerated: Sequence[TaskState] = ()
    #: The combined ids of their results. None while one has neither a result nor an attempt that may give one.
    ids: str | None = None

    def results(self) -> list[Attempt]:
        """Of those of its tasks that have one."""
        return [task.result for task in self.tasks if task.result]


@dataclass(slots=True, eq=False)
class TaskState:
    index: int
    task: TaskPlan
    #: Every attempt under this task's key, oldest first.
    history: Sequence[Attempt]
    #: What a current result must have been made from. None while a parent has neither a result nor an attempt.
    provenance: str | None
    restart: Restart | None
    #: What attempts in batches up to this number did no longer counts.
    floor: int = 0
    #: For how many tasks it stands, from its index on. That is more than one only in a folded step.
    size: int = 1
    #: What it finds along each of its step's edges, and along those of its `when`.
    needs: Sequence[Group] = ()
    conditions: Sequence[Group] = ()
    state: State = State.PENDING
    #: Why it is in that state, where no attempt says so.
    note: str = ""
    #: Whether it needs a new attempt.
    due: bool = False
    #: The attempt whose result is current.
    result: Attempt | None = None
    #: The latest unsuccessful attempts at this provenance, which count against its retries.
    counted: Sequence[Attempt] = ()
    #: In a loop, the results of the rounds before the one that `provenance` is for.
    rounds: Sequence[Attempt] = ()
    #: Whether it waits for a decision, is in a loop that goes on, is left out by `--until`, or is done without.
    is_undecided: bool = False
    is_looping: bool = False
    is_held: bool = False
    is_tolerated: bool = False

    @property
    def is_open(self) -> bool:
        """Whether it is not yet known which attempt its result will come from, or whether it will have one."""
        return self.is_undecided or self.is_looping or self.is_held

    def stop(self, why: str) -> None:
        """It gets no further attempt, and the one that it has is no longer wanted."""
        if self.state in (State.PENDING, State.RUNNING, State.UNKNOWN):
            self.state, self.note, self.counted = State.CANCELLED, why, ()
            self.due = self.is_undecided = self.is_looping = False

    def hold(self) -> None:
        self.state, self.note, self.is_held = State.SKIPPED, "--until leaves it for later", True
        self.due = self.is_undecided = self.is_looping = False

    @property
    def own(self) -> list[Attempt]:
        """All its attempts at its present provenance, and at those of its earlier rounds."""
        provenances = {self.provenance, *(attempt.provenance for attempt in self.rounds)}
        return [
            attempt for attempt in self.history if attempt.provenance in provenances and attempt.number > self.floor
        ]

    @property
    def live(self) -> Attempt | None:
        """The attempt that is queued or running."""
        if self.counted and self.counted[-1].end is None:
            return self.counted[-1]
        return None

    @property
    def source(self) -> Attempt | None:
        """The attempt whose result its children consume, now or once it has succeeded."""
        return self.result or (None if self.is_looping else self.live)

    @property
    def latest(self) -> Attempt | None:
        """The attempt that explains its state."""
        if self.result or self.counted:
            return self.result or self.counted[-1]
        return self.rounds[-1] if self.rounds and self.state is State.FAILED else None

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
            if attempt.number <= self.floor:
                continue
            if attempt.provenance == wanted and attempt.succeeded:
                started.clear()  # that line of attempts is complete, and its result was lost
            elif attempt.provenance == wanted and attempt.started:
                started.append(attempt)
        # One that has no checkpoint may yet save as it is stopped, or have left the draft of a store.
        candidates = [attempt for attempt in started if attempt.has_checkpoint] or started
        return Continuation(candidates[-1].name, candidates[-1].resumed) if candidates else None


def judge(
    task: TaskState, step: StepPlan, standing: Standing, cancelled: bool, value_of: Callable[[Attempt], Any]
) -> None:
    """Give a task its state. `cancelled` is the run's, and `value_of` gives a result's value."""
    if standing >= Standing.SKIPPED:
        task.state = State.SKIPPED if standing is Standing.SKIPPED else State.FAILED
        return
    if standing is Standing.DONE and step.repeat:
        try:
            _follow_rounds(task, step, step.repeat, value_of)
        except InputError as error:
            task.state, task.note = State.FAILED, f"{error.cause}. {error.remedy}"
            return
    elif standing is Standing.DONE:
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
    elif standing is Standing.DEAD:
        task.state = State.BLOCKED
    elif standing is Standing.UNDECIDED:
        task.is_undecided = True
    else:
        task.due = True
    task.is_looping = step.repeat is not None and (task.due or live is not None)


def _follow_rounds(task: TaskState, step: StepPlan, loop: Repetition, value_of: Callable[[Attempt], Any]) -> None:
    """Find the round that ends the loop, or else the one that is to come. Raises InputError if none will end it."""
    while True:
        result = _current_result(task, step)
        if result is None:
            return
        earlier, task.rounds = task.rounds, [*task.rounds, result]
        is_last = len(task.rounds) == loop.rounds
        if _has_converged(value_of(result), loop.until) if loop.until else is_last:
            task.result, task.rounds = result, earlier
            return
        if is_last:
            cause = f"{loop.until} is still false after {plural(loop.rounds, 'round')}"
            raise InputError(cause, "Raise `max` and submit again, to go on from there.")
        task.provenance = next_round(result.provenance, result.result_id)


def _has_converged(value: Any, field: str) -> bool:
    return Where().parse(is_true, pick(value, field.split("."), f"value.{field}"))


def _current_result(task: TaskState, step: StepPlan) -> Attempt | None:
    for attempt in task.history:
        if attempt.provenance == task.provenance and attempt.has_result and attempt.number > task.floor:
            if attempt == task.history[-1] or step.repeat or not acts_elsewhere(attempt, step):
                return attempt
            if not any(later.number > attempt.number and _was_tried(later) for later in task.history):
                return attempt
    return None


def acts_elsewhere(result: Attempt, step: StepPlan) -> bool:
    """Whether what it did lies outside the run. Any later attempt may have undone that, and no run can share it."""
    end = result.end
    return step.is_export or step.appends or end is None or (not end.outputs and end.value is None)


def _counted(task: TaskState) -> list[Attempt]:
    """The last attempts in a row that are at the task's provenance, since any success or `retry`."""
    counted: list[Attempt] = []
    for attempt in reversed(task.history):
        end = attempt.end
        if attempt.number <= max(task.floor, task.restart.after if task.restart else 0):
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
    # A restart cannot mend a node, so a step that asks for restarts gets as many new jobs for that.
    node_faults = sum(end.outcome is Outcome.FAILED and end.reason in NODE_FAULTS for end in ends)
    return (
        outcomes.count(Outcome.FAILED) - min(node_faults, step.restarts) > step.variants[task.task.variant].retries
        or outcomes.count(Outcome.PAUSED) >= step.slices
        or wasted >= MAX_RELEASES
        or any(end.reason is Reason.OVER_LIMIT for end in ends)  # the same job would be so again
        or task.lost_its_record  # it may have succeeded long ago, and cron must not pay for it again
    )


def _was_tried(attempt: Attempt) -> bool:
    if attempt.outcome in (Outcome.FAILED, Outcome.PAUSED):
        return True
    return attempt.started and attempt.outcome is not Outcome.RELEASED


def summarise(states: Iterable[State]) -> State:
    """The state of a step or a run, from those of its tasks."""
    found = set(states)
    if found == {State.SKIPPED}:
        return State.SKIPPED
    is_partly_done = found & {State.PENDING, State.UNKNOWN} and found & {State.SUCCEEDED, State.FAILED}
    if State.RUNNING in found or is_partly_done:
        return State.RUNNING
    return next((state for state in (State.PENDING, State.UNKNOWN, *DEAD_ENDS) if state in found), State.SUCCEEDED)
