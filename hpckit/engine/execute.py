"""Carries out what `decide` asks for."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Mapping, Sequence

from hpckit.engine import actions, sharing
from hpckit.engine.expanding import record_expansion
from hpckit.engine.pools import place_waiting_jobs
from hpckit.engine.reuse import Finder
from hpckit.engine.state import Publication
from hpckit.engine.submitter import Submitter
from hpckit.records import feed, files, journaled, ledger, published, results, revisions, spans
from hpckit.records.attempt import End, Outcome, Restored
from hpckit.records.batch import Summary
from hpckit.records.entry import Attempt, Entry
from hpckit.records.giving_up import GivenUp, Part
from hpckit.records.layout import BUCKET, Mark, RunDir


def execute(action: actions.Action, run: RunDir, submitter: Submitter, now: float) -> bool:
    """Gives False if the run needs another look: someone else was quicker, or this has changed what is wanted."""
    match action:
        case actions.RecordReceipt(entry, receipt):
            return ledger.claim_receipt(entry.dir, receipt) == receipt
        case actions.GiveUp(entry, ends, released):
            # A journaled batch takes one give-up at a time, and the next must know of this one.
            return give_up(run, entry, ends, released) and not entry.batch.journaled
        case actions.Decide(entry):
            journaled.decide(entry, entry.undecided or GivenUp(()))
            return False
        case actions.CloseTail(entry):
            feed.close_tail(run, entry.dir)
            return False
        case actions.Release(entry, positions):
            journaled.give_up(entry, GivenUp((Part(positions, End(Outcome.RELEASED, now, given_up=True)),)))
            return False
        case actions.CancelJobs(jobs):
            submitter.backend.cancel(jobs)
        case actions.Link(step, key, folder):
            with contextlib.suppress(FileNotFoundError, IsADirectoryError):  # a rival is moving the same folder
                results.set_link(run, step, key, folder)
        case actions.Restore(attempt, revision):
            files.publish(attempt.entry.dir.mark(attempt.position, Mark.RESTORED), Restored(revision))
        case actions.Remove(attempt):
            results.remove(run, attempt)
        case actions.Seal(entry) if entry.batch.journaled:
            journaled.seal(entry)
        case actions.Seal(entry):
            all_ends = tuple(attempt.end for attempt in entry.attempts() if attempt.end)
            files.publish(entry.dir.summary, Summary(all_ends, tuple(sorted(entry.started))))
        case actions.Submit(state) if submitter.within:
            return submitter.submit_due(state)
        case actions.Place() | actions.Submit() | actions.Guard() if not submitter.may_submit:
            pass
        case actions.Place(state, entries):
            place_waiting_jobs(submitter, state, entries, now)
        case actions.Submit(state):
            return submitter.submit_due(state)
        case actions.Guard(state, entries):
            submitter.guard(state, entries)
        case actions.Expand(state, step):
            record_expansion(state, step)
            return False
        case actions.Reuse(state, step):
            hits = Finder(state).hits(state.plan.steps[step])
            return not sharing.take(state, state.plan.steps[step], hits)
        case actions.Fill(batches):
            all(files.claim(entry.dir.filling, batch) for entry, batch in batches.items())
            return False
        case actions.Drop(attempts):
            for attempt in attempts:
                files.mark(attempt.entry.dir.mark(attempt.position, Mark.LOST))
            return False
        case actions.Free(attempt, output, path, revision):
            return _free(run, attempt, output, path, revision)
        case actions.Publish(publications):
            for first in range(0, len(publications), BUCKET):
                _publish(run, publications[first : first + BUCKET])
            return False
    return True


def _free(run: RunDir, attempt: Attempt, output: str, path: str, revision: int) -> bool:
    """The mark comes before the look at the revisions. So a new reader either knows of it, or finds the file."""
    files.mark(attempt.entry.dir.mark(attempt.position, Mark.FREED + output))
    if revisions.last_revision(run) > revision:
        return False
    results.delete(path)
    files.mark(attempt.entry.dir.mark(attempt.position, Mark.GONE + output))
    return True


def _publish(run: RunDir, publications: Sequence[Publication]) -> None:
    """The notes of other results go before the copies, in case of a kill, and after them, in case of a rival."""
    names = {publication.name for publication in publications}
    published.forget_others(run, names)
    stamps = {}
    for publication in publications:
        try:
            stamps[publication] = published.publish(run, publication.source, publication.target)
        except OSError as error:
            published.note_refusal(run, publication.name, error.strerror or str(error))
    published.forget_others(run, {publication.name for publication in stamps})
    for publication, stamp in stamps.items():
        published.note(run, publication.name, publication.target, stamp)


def give_up(run: RunDir, entry: Entry, ends: Mapping[int, End], released: spans.Spans = ()) -> bool:
    """Claim each end. If no attempt that has yet to start is spared, one closing serves for most of those."""
    if entry.batch.journaled:
        return not ends or journaled.give_up(entry, _intent(entry, ends, released))
    waiting = [attempt.position for attempt in entry.attempts() if not attempt.started and attempt.end is None]
    shared: list[int] = []
    if len(waiting) > 1 and all(position in ends for position in waiting):
        kinds = {position: (ends[position].outcome, ends[position].message) for position in waiting}
        commonest = Counter(kinds.values()).most_common(1)[0][0]
        shared = [position for position in waiting if kinds[position] == commonest]
    for position in ends.keys() - set(shared):
        if not files.claim(entry.dir.mark(position, Mark.END), ends[position]):
            return False
    if not shared:
        return True
    if not files.claim(entry.dir.closing, ends[shared[0]]):
        return False
    # A job claims a start and then looks for the closing. So either it sees the closing, or this sees its start.
    return ledger.refresh(run, Entry(entry.dir, entry.batch, entry.format)).started.isdisjoint(shared)


def _intent(entry: Entry, ends: Mapping[int, End], released: spans.Spans) -> GivenUp:
    alike: dict[tuple[bool, bytes], list[Attempt]] = {}
    kinds = {id(end): files.dumps(end) for end in ends.values()}
    for position, end in ends.items():
        alike.setdefault((position in entry.started, kinds[id(end)]), []).append(Attempt(entry, position))
    parts = []
    for (has_started, _), attempts in alike.items():
        positions = spans.merge((attempt.position, attempt.position + attempt.size) for attempt in attempts)
        parts.append(Part(positions, ends[attempts[0].position], has_started))
    if released:
        parts.append(Part(released, End(Outcome.RELEASED, parts[0].end.time, given_up=True)))
    return GivenUp(tuple(parts))
