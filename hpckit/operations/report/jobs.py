"""The jobs that a run has had: when each waited and ran, what it held, and what it used."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from hpckit.engine.state import RunState
from hpckit.records import files, groups, ledger
from hpckit.records.batch import Shape
from hpckit.records.entry import Attempt, Entry
from hpckit.records.groups import Host, Tenure, is_inner, slurm_id
from hpckit.records.layout import RunDir, job_of_worker
from hpckit.records.spans import merge, size, subtract
from hpckit.records.usage import Usage

#: The outcome that names a job whose tasks ended in several ways.
_WORST_FIRST = (None, "failed", "cancelled", "paused", "succeeded", "released")


@dataclass(frozen=True)
class JobUse:
    step: str
    id: str
    shape: Shape
    #: running, or how its tasks ended.
    state: str
    reason: str
    tasks: int
    #: Whether any of its tasks had been tried before.
    is_retry: bool
    submitted: float
    began: float
    ended: float
    nodes: tuple[str, ...]
    longest_task: float
    #: The part of its tasks' time that went into attempts that failed or were cancelled.
    lost: float
    usage: tuple[Usage, ...]
    #: The job of a group that it ran in, if it did.
    host: str | None = None

    @property
    def hours(self) -> float:
        return (self.ended - self.began) / 3600

    @property
    def gpus(self) -> int:
        return self._own.gpus_held

    @property
    def cpus(self) -> int:
        return self._own.cpus_held

    @property
    def _own(self) -> Shape:
        """In a group it is the host that holds whole nodes."""
        return replace(self.shape, held=None) if self.host else self.shape


@dataclass(frozen=True)
class Holding:
    """What one of Slurm's jobs held, and for how long."""

    gpus: int
    cpus: int
    nodes: int
    hours: float


def holding_of(job: JobUse) -> Holding:
    return Holding(job.gpus, job.cpus, job.shape.nodes, job.hours)


def holdings(run: RunDir, jobs: Sequence[JobUse]) -> list[Holding]:
    """Those of a whole run. A group's job counts once and in full, in place of the jobs inside it."""
    found, counted = [], set()
    for folder in groups.all_hosts(run):
        host, tenure = files.read_intact(folder.record, Host), files.read_intact(folder.tenure, Tenure)
        job = folder.job()
        if host and tenure and job:
            ended = max([tenure.seen, *(inner.ended for inner in jobs if inner.host == job)])
            nodes, hours = host.shape.nodes, (ended - tenure.began) / 3600
            found.append(Holding(host.shape.gpus_held, host.shape.cpus_held, nodes, hours))
            counted.add(job)
    return [*found, *(holding_of(job) for job in jobs if job.host not in counted)]


def jobs_of(state: RunState) -> list[JobUse]:
    """Those that took a task, in the order of their steps."""
    jobs: list[JobUse] = []
    for step in state.records.steps.values():
        tried: set[tuple[str, int]] = set()
        for entry in step.entries.values():
            jobs += _jobs(state.run, entry, tried)
            tried.update(_work(Attempt(entry, p)) for p in entry.started if Attempt(entry, p).outcome != "released")
    return jobs


def gpu_hours(state: RunState) -> float:
    return sum(held.gpus * held.hours for held in holdings(state.run, jobs_of(state)))


def _work(attempt: Attempt) -> tuple[str, int]:
    """Its task's key and its round, since a loop's next round is no retry."""
    own = attempt.entry.batch.rounds.get(attempt.key)
    return attempt.key, own.number if own else 0


def _jobs(run: RunDir, entry: Entry, tried: set[tuple[str, int]]) -> Iterator[JobUse]:
    batch, now = entry.batch, time.time()
    taken: dict[int, list[tuple[Attempt, float, float]]] = {}
    nodes = {}
    host = slurm_id(entry.job) if entry.job and is_inner(entry.job) else None
    for attempt in (Attempt(entry, position) for position in sorted(entry.started)):
        if start := ledger.read_start(run, attempt):
            taken.setdefault(start.job, []).append((attempt, start.time, attempt.end.time if attempt.end else now))
            nodes[start.job] = start.nodes
    # Of a folded batch's plain successes there is only each worker's count and span.
    counts: Counter[int] = Counter()
    walls: dict[int, float] = {}
    plain = next(
        (attempt for attempt in entry.attempts() if attempt.succeeded and attempt.position not in entry.lines), None
    )
    for worker, journal in entry.journals.items() if entry.is_folded and plain else ():
        given_up = merge(span for own in entry.given_up for part in own.parts for span in part.positions)
        recorded = subtract(journal.passed, merge([*given_up, *journal.unrecorded]))
        count, job = size(recorded) - len(journal.ends), job_of_worker(worker)
        if plain and count > 0:
            counts[job] += count - 1
            walls[job] = max(walls.get(job, 0.0), (journal.time - journal.began) / count)
            taken.setdefault(job, []).append((plain, journal.began, journal.time))
            nodes[job] = journal.nodes
    for index, attempts in sorted(taken.items()):
        usage = tuple(filter(None, (files.read_intact(entry.dir.usage(index, node), Usage) for node in nodes[index])))
        worst = min((attempt for attempt, _, _ in attempts), key=lambda attempt: _WORST_FIRST.index(attempt.outcome))
        began, ended = min(first for _, first, _ in attempts), max(last for _, _, last in attempts)
        # The end of a job that was killed is noted when someone looks, which may be days later.
        if usage and worst.outcome:
            began, last = min(own.began for own in usage), max(own.time for own in usage)
            ended = max(last, ended) if ended - last < min(max((last - began) / 5, 5), 90) else last
        elif worst.outcome and batch.shape.partition != "local":
            ended = min(ended, began + batch.shape.time + 60)
        spans = [(attempt.outcome, max(min(last, ended) - first, 0.001)) for attempt, first, last in attempts]
        yield JobUse(
            step=batch.step,
            id=host or f"{entry.job}{f'_{index}' * (batch.jobs > 1)}",
            shape=batch.shape,
            state=worst.outcome.value if worst.outcome else "running",
            reason=worst.end.reason.value if worst.end else "",
            tasks=len(attempts) + counts[index],
            is_retry=any(_work(attempt) in tried for attempt, _, _ in attempts),
            submitted=batch.created,
            began=began,
            ended=max(ended, began),
            nodes=nodes[index],
            longest_task=walls.get(index) or max(span for _, span in spans),
            lost=sum(span for how, span in spans if how in ("failed", "cancelled")) / sum(span for _, span in spans),
            usage=usage,
            host=host,
        )
