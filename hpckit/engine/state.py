"""The state of a run, as `assess` derives it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from hpckit.engine.snapshot import Queue
from hpckit.engine.task import DEAD_ENDS, Group, State, TaskState, summarise
from hpckit.model.errors import InputError, suggest
from hpckit.records.attempt import End
from hpckit.records.batch import Receipt
from hpckit.records.entry import Entry
from hpckit.records.layout import RunDir
from hpckit.records.plan import Head, RunPlan
from hpckit.records.queue import Job
from hpckit.records.reading import Records


@dataclass(frozen=True)
class Unexpanded:
    """A step that has no list of tasks, and why."""

    state: State
    message: str
    #: Once all that its sweep reads is there: the digest of that, and the name that its expansion is to have.
    identity: str = ""
    name: str = ""
    is_held: bool = False


@dataclass(frozen=True)
class Publication:
    """An output, the path under `publish` that it is copied to, and the name of the note which says that it was."""

    step: str
    source: str
    target: str
    name: str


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
    #: The plan of `records`, with the tasks that its late steps have now.
    plan: RunPlan = field(init=False)
    #: Each by step. `sources` has what a late sweep reads.
    tasks: dict[str, list[TaskState]] = field(default_factory=dict)
    unexpanded: dict[str, Unexpanded] = field(default_factory=dict)
    sources: dict[str, list[Group]] = field(default_factory=dict)
    unpublished: list[Publication] = field(default_factory=list)
    refused: list[Publication] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.plan = self.records.plan

    @property
    def run(self) -> RunDir:
        return self.records.run

    @property
    def head(self) -> Head:
        return self.records.head

    @property
    def state(self) -> State:
        if not self.records.has_plan:
            return State.CANCELLED if self.records.cancelled else State.UNKNOWN
        states = {task.state for task in self.all_tasks() if not task.is_tolerated}
        states |= {step.state for step in self.unexpanded.values()}
        if self.unpublished and not self.records.cancelled:
            states.add(State.PENDING)
        if self.refused:
            states.add(State.FAILED)
        state = summarise(states - {State.SKIPPED})
        if state is State.RUNNING and not any(task.live for task in self.all_tasks()):
            return State.PENDING  # nothing of it is in the queue
        return state

    @property
    def finished(self) -> bool:
        return self.state in (State.SUCCEEDED, *DEAD_ENDS)

    @property
    def has_submission_in_doubt(self) -> bool:
        return any(entry.receipt is None and not entry.finished for entry in self.records.entries())

    def state_of(self, step: str) -> State:
        if step in self.unexpanded:
            return self.unexpanded[step].state
        return summarise(task.state for task in self.tasks[step])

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
