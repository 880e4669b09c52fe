"""The state of every task, derived from the records and the queue. It is pure."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum

from hpckit.engine.snapshot import Queue
from hpckit.engine.verdict import FailedDependencies, failed_dependencies, missing_receipt, orphans, verdict
from hpckit.model.errors import InputError, suggest
from hpckit.records.attempt import End, Outcome, Reason
from hpckit.records.batch import Continuation, Receipt
from hpckit.records.entry import Attempt, Entry, attempts_by_key
from hpckit.records.layout import RunDir
from hpckit.records.plan import Head, Restart, RunPlan, StepPlan, TaskPlan
from hpckit.records.queue import Job, JobState
from hpckit.records.reading import Records
from hpckit.records.recipe import combine, provenance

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


_DEAD_ENDS = (State.FAILED, State.CANCELLED, State.BLOCKED)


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


@dataclass(frozen=True)
class Settlement:
    """What a batch's records lack, as the queue shows it."""

    entry: Entry
    receipt: Receipt | None
    ends: Mapping[int, End]


@dataclass
class RunState:
    #: As they will be once the settlements are recorded.
    records: Records
    queue: Queue
    settlements: list[Settlement] = field(default_factory=list)
    #: The records without the settlements.
    as_recorded: Records | None = None
    #: The attempts, by their results' ids, whose jobs have completed and whose ends may yet show.
    unseen_ends: set[str] = field(default_factory=set)
    tasks: dict[str, list[TaskState]] = field(default_factory=dict)

    @property
    def run(self) -> RunDir:
        return self.records.run

    @property
    def head(self) -> Head:
        return self.records.head

    @property
    def plan(self) -> RunPlan:
        return self.records.plan

    @property
    def state(self) -> State:
        if not self.records.has_plan:
            return State.CANCELLED if self.records.cancelled else State.UNKNOWN
        state = summarise(task.state for task in self.all_tasks())
        if state is State.RUNNING and not any(task.live for task in self.all_tasks()):
            return State.PENDING  # nothing of it is in the queue
        return state

    @property
    def finished(self) -> bool:
        return self.state in (State.SUCCEEDED, *_DEAD_ENDS)

    def all_tasks(self) -> Iterator[TaskState]:
        return (task for tasks in self.tasks.values() for task in tasks)

    def tasks_of(self, step: str) -> list[TaskState]:
        if step not in self.tasks:
            raise InputError(f"the run {self.run.name} has no step '{step}'", suggest(step, self.tasks))
        return self.tasks[step]

    def live_jobs(self) -> list[Job]:
        """The run's jobs that are in the queue, those that no readable record names included."""
        tokens = {entry.batch.token for entry in self.records.entries()}
        named = {job for step in self.records.steps.values() for job in step.unreadable.values()}
        return [
            job
            for token, jobs in self.queue.jobs.items()
            for job in jobs
            if job.alive and (token in tokens or token.startswith(self.run.tag) or job.id in named)
        ]


def assess(records: Records, queue: Queue, now: float, patient: bool = False) -> RunState:
    """The state of a run. `records` is not changed.

    A job that completed has written its records, so if they are not seen a network filesystem may be slow to show
    them. A caller that will not try to claim them can be `patient`: while the queue still lists the job, such a task's
    state is then unknown.
    """
    steps = {name: replace(step, entries=dict(step.entries)) for name, step in records.steps.items()}
    state = RunState(replace(records, steps=steps), queue, as_recorded=records)
    for entry in records.entries():  # parents first, since a child's verdict depends on theirs
        _settle(state, entry, now, patient and records.plan.backend != "local")
    for step in records.plan.steps.values():
        state.tasks[step.name] = derive_step(state, step)
    return state


def _settle(state: RunState, entry: Entry, now: float, patient: bool) -> None:
    queue, batch = state.queue, entry.batch
    listed = {job.index for job in queue.jobs_of(entry) if job.state is JobState.COMPLETED}
    ends, orphaned = {}, orphans(queue, entry)
    failed = failed_dependencies(state.records, queue, entry) if orphaned else FailedDependencies()
    for position, index in orphaned.items():
        end = verdict(state.records, Attempt(entry, position), queue.ended[batch.token, index], failed, now)
        if patient and end.reason is Reason.DAMAGED and index in listed:
            state.unseen_ends.add(batch.result_id(position))
        else:
            ends[position] = replace(end, given_up=True)
    receipt = missing_receipt(state.records, queue, entry)
    if receipt or ends:
        state.settlements.append(Settlement(entry, receipt, ends))
        settled = replace(entry, receipt=entry.receipt or receipt, ends={**entry.ends, **ends})
        state.records.steps[batch.step].entries[batch.number] = settled


def derive_step(state: RunState, step: StepPlan) -> list[TaskState]:
    """The states of a step's tasks. `state` must have those of its parents."""
    histories = attempts_by_key(state.records.ledger(step.name).entries.values())
    restarts = state.head.restarts.get(step.name, {})
    whole = {name: state.tasks[name] for name in step.parents if name not in step.paired}
    common = {name: _result_ids(tasks) for name, tasks in whole.items()}
    common_states = {task.state for tasks in whole.values() for task in tasks}
    tasks = []
    for index, planned in enumerate(step.tasks):
        consumed, parent_states = dict(common), set(common_states)
        for name in step.paired:
            parent = state.tasks[name][index]
            consumed[name] = _result_ids([parent])
            parent_states.add(parent.state)
        wanted = provenance(planned.recipe, consumed) if all(consumed.values()) else None
        task = TaskState(index, planned, histories.get(planned.key, ()), wanted, restarts.get(planned.key))
        if parent_states <= {State.SUCCEEDED}:
            task.result = _current_result(task, step)
        if task.result:
            task.state = State.SUCCEEDED
        else:
            task.counted = _counted(task)
            _judge(task, step, state, blocked=not parent_states.isdisjoint(_DEAD_ENDS))
        tasks.append(task)
    return tasks


def _result_ids(parents: Sequence[TaskState]) -> str:
    """Empty if one of them has neither a result nor an attempt that may give one."""
    sources = [parent.source for parent in parents]
    if None in sources:
        return ""
    return combine(source.result_id for source in sources if source)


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


def _judge(task: TaskState, step: StepPlan, state: RunState, blocked: bool) -> None:
    live = task.live
    if live and state.unseen_ends and live.result_id in state.unseen_ends:
        task.state = State.UNKNOWN
    elif live and live.started:
        task.state = State.RUNNING
    elif live:
        task.state = State.PENDING if live.entry.receipt else State.UNKNOWN
    elif task.counted and task.counted[-1].outcome is Outcome.CANCELLED:
        task.state = State.CANCELLED
    elif task.counted and _is_spent(task, step):
        task.state = State.FAILED
    elif state.records.cancelled:
        task.state = State.CANCELLED
    elif blocked:
        task.state = State.BLOCKED
    else:
        task.due = True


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
    return next((state for state in (State.PENDING, State.UNKNOWN, *_DEAD_ENDS) if state in found), State.SUCCEEDED)
