"""Reads a run's records and one snapshot of the queue, and records the fate of jobs that could not do so themselves.

The order matters. Receipts are read before the queue is asked and attempts after it, so a job that is absent from
the answer has really gone, and whatever it wrote has been seen.
"""

from __future__ import annotations

import os
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

from hpckit.backends import process
from hpckit.backends.base import Backend, token_of
from hpckit.backends.slurm.parse import parse_last_words
from hpckit.engine.state import RunState
from hpckit.engine.verdict import verdict
from hpckit.model.errors import InputError, UnreachableError
from hpckit.records import files
from hpckit.records.batch import BY_SLURM, End, Job, Queue, Receipt
from hpckit.records.layout import RunDir
from hpckit.records.ledger import Attempt, Entry, read_entries
from hpckit.records.logs import tail
from hpckit.records.plan import Head, RunPlan

#: Seconds that a submission may still turn up after its sbatch is known to have ended.
SHORT_GRACE = 5


def observe(
    run: RunDir, backend: Backend, max_age: float | None = 0, draft: tuple[Head, RunPlan] | None = None
) -> RunState:
    """The queue's answer may be `max_age` seconds old; with None it is asked even if the records are complete.

    `draft` stands in for the run's own head and plan. Another user's run is read from its records alone.
    """
    head, plan = draft or ((stored := run.read_head()), run.read_plan(stored.plan))
    steps = dict.fromkeys((*plan.steps, *files.list_folder(run.path / "batches")))
    state = RunState(run, head, plan, {step: read_entries(run, step) for step in steps})
    open_entries = [entry for entry in state.all_entries() if not entry.refresh().finished]
    if (not open_entries and max_age is not None) or head.user != os.getuid():
        return state.derive()
    receipts = {entry.batch.token: entry.job for entry in state.all_entries() if entry.job}
    asked = time.time()
    shared = files.read(run.queue, Queue) if max_age else None
    if shared and max_age and shared.serves(asked, max_age):
        state.jobs, covered, asked = shared.jobs, set(shared.jobs), 0
    else:
        try:
            state.jobs, covered = _by_token(backend.jobs(receipts.values())), set(receipts)
        except UnreachableError as error:
            state.unreachable = error
            return state.derive()
    if max_age and asked:
        answer = Queue(asked, {token: tuple(state.jobs.get(token, ())) for token in covered})
        files.publish(run.queue, shared.followed_by(answer) if shared else answer)
    _settle(state, backend, [entry.refresh() for entry in open_entries], covered, asked)
    return state.derive()


def check_owner(run: RunDir, head: Head) -> None:
    if head.user != os.getuid():
        raise InputError(f"the run {run.name} belongs to another user", "Look with status, or give your own a --label.")


def _by_token(jobs: Sequence[Job]) -> dict[str, list[Job]]:
    found: dict[str, list[Job]] = {}
    for job in sorted(jobs, key=lambda job: job.index):
        found.setdefault(token_of(job), []).append(job)
    return found


def _settle(state: RunState, backend: Backend, entries: Sequence[Entry], covered: set[str], asked: float) -> None:
    for entry in entries:
        if entry.receipt is None and asked:
            _resolve_doubt(state, entry, asked)
    ended = {entry: gone for entry in entries if entry.batch.token in covered and (gone := _orphans(state, entry))}
    forgotten = [e for e, gone in ended.items() if not set(gone.values()) <= {job.index for job in state.jobs_of(e)}]
    past: Mapping[str, list[Job]] = {}
    if doubtful := {*forgotten, *(e for e in ended if any(_never_launched(e, job) for job in state.jobs_of(e)))}:
        since = min(entry.batch.created for entry in doubtful)
        past = _by_token(backend.past([entry.job for entry in doubtful if entry.job], since))
    # A cancel is written down before the jobs are told, so this sees any that ended them.
    cancelled = bool(ended) and (head := files.read(state.run.head, Head)) is not None and head.cancelled
    memory = backend.memory() if forgotten else 0
    for entry, orphans in ended.items():
        recorded = past.get(entry.batch.token, ())
        known = {job.index: job for job in (*recorded, *state.jobs_of(entry)) if not job.alive}
        failed_launches = (job for job in recorded if job.reason == BY_SLURM and _never_launched(entry, job))
        known |= {job.index: replace(job, state="node_failure") for job in failed_launches}
        if not state.jobs_of(entry):
            # A controller that dies before it has saved loses jobs. It was one of those if accounting never saw it
            # end, or if it is gone sooner than any job that ends.
            known |= {job.index: replace(job, state="lost") for job in recorded if job.alive}
            if time.time() < entry.batch.created + memory:
                known = {index: Job(entry.job or "", index, "", "lost") for index in orphans.values()} | known
        _close(state, entry, orphans, known, cancelled)


def _never_launched(entry: Entry, job: Job) -> bool:
    return job.state == "cancelled" and bool(job.nodes) and not entry.dir.job_log(job.index).exists()


def _resolve_doubt(state: RunState, entry: Entry, asked: float) -> None:
    """Adopt the job of a submission whose id was lost, or declare it void once it has had time to turn up."""
    batch = entry.batch
    grace = SHORT_GRACE if process.lives(batch.owner) is False else state.plan.profile.submit_grace
    if jobs := state.jobs_of(entry):
        files.claim(entry.dir.receipt, Receipt(jobs[0].id))
    elif asked - batch.created > grace:
        files.claim(entry.dir.receipt, Receipt(None, "the submission never reached the queue"))
    entry.refresh()


def _orphans(state: RunState, entry: Entry) -> dict[int, int]:
    """The attempts that have no end and no job left to give them one, each with the index of the job that had it."""
    batch = entry.batch
    if entry.finished:
        return {}
    alive = {job.index for job in state.jobs_of(entry) if job.alive and job.id.partition(";")[0] in (entry.job or "")}
    if batch.packed:
        alive = {index for index in alive if not entry.dir.farewell(index).exists()}
        entry.refresh()
    orphans = {}
    for position in range(len(batch.keys)):
        if position in entry.outcomes:
            continue
        start = Attempt(entry, position).read_start() if batch.share is None and len(alive) < batch.jobs else None
        if batch.share is not None:
            index = position // batch.share
        elif start and start.job is not None:
            index = start.job
        elif alive:
            continue
        else:
            index = 0
        if index not in alive:
            orphans[position] = index
    return orphans


def _close(
    state: RunState, entry: Entry, orphans: Mapping[int, int], known: Mapping[int, Job], cancelled: bool
) -> None:
    now, verdicts = time.time(), {}
    jobs = {index: known.get(index) or _from_log(entry, index) for index in set(orphans.values())}
    if any(job.state == "completed" for job in jobs.values()) and not entry.abandoned_by_its_jobs:
        # The job says that it wrote its records, so a network filesystem may just be slow to show them.
        files.claim(entry.dir.overdue, End("overdue", now))
        if now - files.read_existing(entry.dir.overdue, End).time < state.plan.profile.file_latency:
            orphans = {position: index for position, index in orphans.items() if jobs[index].state != "completed"}
    for position, index in orphans.items():
        verdicts[position] = verdict(state, Attempt(entry, position), jobs[index], cancelled, now)
    whole = verdicts and len(verdicts) + len(entry.outcomes) == len(entry.batch.keys)
    closing = Counter(verdicts.values()).most_common(1)[0][0] if whole else None
    for position, end in verdicts.items():
        if end != closing:
            entry.record_end(position, end)
    if closing:
        files.claim(entry.dir.closing, closing)
        entry.refresh()


def _from_log(entry: Entry, index: int) -> Job:
    """A job that the back end has forgotten."""
    return Job(entry.job or "", index, "", parse_last_words(tail(entry.dir.job_log(index), 50)) or "forgotten")
