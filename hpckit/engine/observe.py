"""Reads a run's records and asks the queue once. Looking needs no write.

The order matters. Receipts are read before the queue is asked and attempts after it, so a job that is absent from
the answer has really gone, and whatever it wrote has been seen.
"""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from hpckit.backends import open_run_backend, process
from hpckit.backends.base import Backend, token_of, with_tokens
from hpckit.engine.snapshot import EndedJob, Queue
from hpckit.engine.verdict import orphans
from hpckit.model.errors import InputError, UnreachableError
from hpckit.records import files, ledger, revisions
from hpckit.records.batch import Helper
from hpckit.records.entry import Entry
from hpckit.records.logs import tail
from hpckit.records.queue import BY_SLURM, Job, JobState, SharedAnswer
from hpckit.records.reading import Records, read_results


def backend_of(records: Records) -> Backend:
    return open_run_backend(records.plan.backend, records.plan.profile, records.run)


def check_owner(records: Records) -> None:
    if records.head.user != os.getuid():
        cause = f"the run {records.run.name} belongs to another user"
        raise InputError(cause, "Look with status, or give your own a --label.")


def observe(records: Records, backend: Backend, max_age: float = 0, always: bool = False) -> Queue:
    """Ask the queue, and bring `records` up to date with its answer.

    Another watcher's answer will do if it is `max_age` seconds old at most. If the records are complete the queue is
    asked only with `always`. Another user's run is read from its records alone.
    """
    unfinished = [entry for entry in records.entries() if not entry.finished]
    if records.head.user != os.getuid() or not (unfinished or always):
        return Queue()
    try:
        queue = _ask(records, backend, max_age)
    except UnreachableError as error:
        return Queue(unreachable=error)
    for entry in unfinished:
        ledger.refresh(records.run, entry)
    read_results(records)
    # A cancel is written down before the jobs are told, so this sees any that ended them.
    records.last_cancel = revisions.last_cancel(records.run)
    owners = {entry.batch.owner for entry in unfinished if entry.receipt is None}
    dead_owners = {owner for owner in owners if process.lives(owner) is False}
    return replace(queue, ended=_ended_jobs(queue, backend, unfinished), dead_owners=dead_owners)


def _ask(records: Records, backend: Backend, max_age: float) -> Queue:
    now = time.time()
    shared = files.read_intact(records.run.queue, SharedAnswer) if max_age else None
    if shared and shared.serves(now, max_age):
        return Queue(shared.jobs, covered=set(shared.jobs))
    receipted = [entry for entry in records.entries() if entry.receipt]
    expected = _tokens(entry for entry in receipted if not entry.finished) | _helper_tokens(records)
    jobs = _by_token(backend.jobs(_tokens(receipted).keys(), expected))
    covered = {entry.batch.token for entry in receipted}
    if max_age:
        answer = SharedAnswer(now, {token: tuple(jobs.get(token, ())) for token in covered})
        with contextlib.suppress(OSError):  # it only spares other watchers a query
            files.publish(records.run.queue, shared.followed_by(answer) if shared else answer, sync=False)
    return Queue(jobs, covered, asked=now)


def _tokens(entries: Iterable[Entry]) -> dict[str, str]:
    """By the id of each one's job."""
    return {entry.job: entry.batch.token for entry in entries if entry.job}


def _helper_tokens(records: Records) -> dict[str, str]:
    """Of the helpers that must be found even at a site that renames jobs, by their ids."""
    run, tokens = records.run, {}
    if records.backlog and records.backlog.helper:
        tokens[records.backlog.helper] = run.backlog_token
    for entry in records.entries() if records.cancelled else ():
        if not entry.finished:
            guard = files.read_intact(entry.dir.helper, Helper) if entry.has_helper else None
            jobs = (guard and guard.job, entry.pool and entry.pool.helper)
            tokens |= {job: run.helper_token for job in jobs if job}
    return tokens


def _by_token(jobs: Iterable[Job]) -> dict[str, list[Job]]:
    found: dict[str, list[Job]] = {}
    for job in sorted(jobs, key=lambda job: job.index):
        found.setdefault(token_of(job), []).append(job)
    return found


def _ended_jobs(queue: Queue, backend: Backend, entries: Sequence[Entry]) -> dict[tuple[str, int], EndedJob]:
    """The jobs that have left orphans. The queue says how each ended, or else accounting, or else its log."""
    from hpckit.backends.slurm.parse import OVER_MEMORY_KILL, parse_last_words

    indices = {entry: set(orphans(queue, entry).values()) for entry in entries}
    indices = {entry: own for entry, own in indices.items() if own}
    forgotten = [e for e, own in indices.items() if not own <= {job.index for job in queue.jobs_of(e)}]
    unlaunched = [e for e in indices if any(_never_launched(e, job) for job in queue.jobs_of(e))]
    past: Mapping[str, list[Job]] = {}
    if forgotten or unlaunched:
        doubtful = {*forgotten, *unlaunched}
        since = min(entry.batch.created for entry in doubtful)
        tokens = _tokens(doubtful)
        past = _by_token(with_tokens(backend.past(tokens.keys(), since), tokens))
    memory = backend.memory() if forgotten else 0
    ended = {}
    for entry, own in indices.items():
        known = _known_ends(entry, own, queue.jobs_of(entry), past.get(entry.batch.token, ()), memory)
        for index in own:
            log = entry.dir.job_log(index)
            if index in known and known[index].log:
                log = Path(known[index].log)
            ending = tail(log, 50)
            job = known.get(index) or Job(entry.job or "", index, "", parse_last_words(ending) or JobState.FORGOTTEN)
            if job.state in (JobState.CANCELLED, JobState.FAILED) and OVER_MEMORY_KILL in ending:
                job = replace(job, state=JobState.OUT_OF_MEMORY)
            node = None
            if job.state is JobState.NODE_FAILURE and entry.batch.shape.nodes > 1:
                node = backend.failed_node(job.id, index if entry.batch.jobs > 1 else None)
            ended[entry.batch.token, index] = EndedJob(job, ending.rpartition("\n")[2] if log.exists() else None, node)
    return ended


def _known_ends(
    entry: Entry, indices: Collection[int], queued: Sequence[Job], accounted: Sequence[Job], memory: float
) -> dict[int, Job]:
    """`memory` is the seconds for which the queue is sure to list a job that has ended."""
    known = {job.index: job for job in (*accounted, *queued) if not job.may_run}
    failed_launches = (job for job in accounted if job.reason == BY_SLURM and _never_launched(entry, job))
    known |= {job.index: replace(job, state=JobState.NODE_FAILURE) for job in failed_launches}
    if not queued:
        # A controller that dies before it has saved loses jobs. It was one of those if accounting never saw it end,
        # or if it is gone sooner than any job that ends.
        known |= {job.index: replace(job, state=JobState.LOST) for job in accounted if job.alive}
        if time.time() < entry.batch.created + memory:
            known = {index: Job(entry.job or "", index, "", JobState.LOST) for index in indices} | known
    return known


def _never_launched(entry: Entry, job: Job) -> bool:
    return job.state is JobState.CANCELLED and bool(job.nodes) and not entry.dir.job_log(job.index).exists()
