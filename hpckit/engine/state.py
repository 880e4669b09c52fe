"""The state of every task, derived from a plan and the records of its attempts."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from hpckit.model.errors import InputError, UnreachableError, suggest
from hpckit.records.batch import End, Job
from hpckit.records.layout import RunDir
from hpckit.records.ledger import Attempt, Entry, attempts_by_key
from hpckit.records.plan import Head, RunPlan, StepPlan, TaskPlan

FINAL = ("succeeded", "failed", "cancelled", "blocked")
_DEAD_ENDS = ("failed", "cancelled", "blocked")
#: A task that is started and let go this often has met a fault that repeats.
MAX_RELEASES = 50


@dataclass(slots=True)
class TaskState:
    index: int
    task: TaskPlan
    #: Every attempt under this task's key, those at its present fingerprint, and those of these that still count.
    history: Sequence[Attempt]
    own: Sequence[Attempt]
    counted: Sequence[Attempt]
    state: str = "pending"
    #: Whether it needs a new attempt.
    due: bool = False

    @property
    def live(self) -> Attempt | None:
        """The attempt that is queued or running."""
        return self.counted[-1] if self.counted and self.counted[-1].outcome is None else None

    @property
    def success(self) -> End | None:
        return next((attempt.read_end() for attempt in self.counted if attempt.outcome == "succeeded"), None)

    @property
    def attempts(self) -> int:
        return sum(
            a.outcome in ("succeeded", "failed", "paused") or (a.started and a.outcome != "released") for a in self.own
        )


@dataclass
class RunState:
    run: RunDir
    head: Head
    plan: RunPlan
    entries: dict[str, list[Entry]]
    #: By token, as far as the back end was asked.
    jobs: Mapping[str, Sequence[Job]] = field(default_factory=dict)
    #: Why the back end could not be asked, if so.
    unreachable: UnreachableError | None = None
    tasks: dict[str, list[TaskState]] = field(default_factory=dict)

    def derive(self) -> RunState:
        self.tasks = {}
        for name, step in self.plan.steps.items():
            self.tasks[name] = self._derive_step(step)
        return self

    @property
    def state(self) -> str:
        return summarise(task.state for tasks in self.tasks.values() for task in tasks)

    @property
    def finished(self) -> bool:
        return self.state in FINAL

    def tasks_of(self, step: str) -> list[TaskState]:
        if step not in self.tasks:
            raise InputError(f"the run {self.run.name} has no step '{step}'", suggest(step, self.tasks))
        return self.tasks[step]

    def all_entries(self) -> list[Entry]:
        return [entry for entries in self.entries.values() for entry in entries]

    def jobs_of(self, entry: Entry) -> Sequence[Job]:
        return self.jobs.get(entry.batch.token, ())

    def job_of(self, attempt: Attempt) -> Job | None:
        """The job that has the attempt, or is next to take it."""
        batch = attempt.entry.batch
        jobs = self.jobs_of(attempt.entry)
        if batch.share is None:
            return min(jobs, key=lambda job: job.state != "running", default=None)
        index = attempt.position // batch.share
        if index < len(jobs) and jobs[index].index == index:
            return jobs[index]
        return next((job for job in jobs if job.index == index), None)

    def _derive_step(self, step: StepPlan) -> list[TaskState]:
        attempts = attempts_by_key(self.entries.get(step.name, []))
        redo = self.head.redo.get(step.name, {})
        whole = (name for name in step.parents if name not in step.paired)
        all_blocked = any(task.state in _DEAD_ENDS for name in whole for task in self.tasks[name])
        states = []
        for index, task in enumerate(step.tasks):
            history = attempts.get(task.key, ())
            first = len(history)
            while first and history[first - 1].fingerprint == task.fingerprint:
                first -= 1
            own = counted = history[first:]
            if task.key in redo:
                counted = [attempt for attempt in own if attempt.entry.batch.number > redo[task.key]]
            state = TaskState(index, task, history, own, counted)
            self._judge(state, step)
            if state.state in ("pending", "unknown"):
                if self.head.cancelled and state.due:
                    state.state, state.due = "cancelled", False
                elif all_blocked or any(self.tasks[name][index].state in _DEAD_ENDS for name in step.paired):
                    state.state, state.due = "cancelled" if self.head.cancelled else "blocked", False
            states.append(state)
        return states

    def _judge(self, task: TaskState, step: StepPlan) -> None:
        outcomes = [attempt.outcome for attempt in task.counted]
        if "succeeded" in outcomes:
            task.state = "succeeded"
        elif live := task.live:
            task.state = "running" if live.started else "pending" if live.entry.receipt else "unknown"
        elif outcomes[-1:] == ["cancelled"]:
            task.state = "cancelled"
        elif outcomes and (
            outcomes.count("failed") > step.variants[task.task.variant].retries
            or outcomes.count("paused") >= step.slices
            or (outcomes.count("released") >= MAX_RELEASES and sum(map(_was_let_go, task.counted)) >= MAX_RELEASES)
        ):
            task.state = "failed"
        else:
            task.due = True


def _was_let_go(attempt: Attempt) -> bool:
    """Whether a job was spent on it in vain. One that was withdrawn from the queue cost nothing, and says nothing."""
    return attempt.outcome == "released" and (end := attempt.read_end()) is not None and bool(end.message)


def summarise(states: Iterable[str]) -> str:
    """The state of a step or a run, from those of its tasks."""
    found = set(states)
    if "running" in found or (found & {"pending", "unknown"} and found & {"succeeded", "failed"}):
        return "running"
    return next((s for s in ("pending", "unknown", "failed", "cancelled", "blocked") if s in found), "succeeded")
