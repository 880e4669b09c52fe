"""The state of a run, derived from its records and the queue. It is pure."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from hpckit.engine.snapshot import Queue
from hpckit.engine.task import DEAD_ENDS, State, TaskState, judge, summarise
from hpckit.engine.verdict import FailedDependencies, failed_dependencies, missing_receipt, orphans, verdict
from hpckit.model.errors import InputError, suggest
from hpckit.records.attempt import End, Reason
from hpckit.records.batch import Receipt
from hpckit.records.entry import Attempt, Entry, attempts_by_key
from hpckit.records.layout import RunDir
from hpckit.records.plan import Head, RunPlan, StepPlan
from hpckit.records.queue import Job, JobState
from hpckit.records.reading import Records
from hpckit.records.recipe import combine, provenance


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
        return self.state in (State.SUCCEEDED, *DEAD_ENDS)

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
        judge(task, step, parent_states, state.records.cancelled)
        if task.live and state.unseen_ends and task.live.result_id in state.unseen_ends:
            task.state = State.UNKNOWN
        tasks.append(task)
    return tasks


def _result_ids(parents: Sequence[TaskState]) -> str:
    """Empty if one of them has neither a result nor an attempt that may give one."""
    sources = [parent.source for parent in parents]
    if None in sources:
        return ""
    return combine(source.result_id for source in sources if source)
