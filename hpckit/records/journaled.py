"""Reads what the workers of a packed batch have done, from their journals."""

from __future__ import annotations

import heapq
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Set
from dataclasses import dataclass
from itertools import pairwise
from operator import attrgetter
from pathlib import Path
from typing import Any, NamedTuple

from hpckit.records import files, spans
from hpckit.records.attempt import End, Outcome, Reason, Start, Workspace
from hpckit.records.entry import Entry, Line
from hpckit.records.files import DamagedRecordError
from hpckit.records.giving_up import GivenUp, read_decisions
from hpckit.records.journal import Journal, RangeClaim, success_lines
from hpckit.records.layout import RETIRED, Mark, job_of_worker


@dataclass(frozen=True)
class Seal:
    """A finished batch's journals, folded, so that one small read serves for them all. By worker."""

    journals: dict[str, Journal]


class Success(NamedTuple):
    """One that made no file. `log` is its worker's, unless that is gone."""

    position: int
    value: Any
    log: Path | None
    log_start: int
    log_end: int


class Successes:
    """Reads the successes that a folded entry has only counted, once and in order."""

    def __init__(self, entry: Entry) -> None:
        self._entry = entry
        self._coming = heapq.merge(*map(self._of_worker, entry.journals), key=attrgetter("position"))
        self._next = next(self._coming, None)

    def find(self, position: int) -> Success | None:
        """No lower position can be found afterwards."""
        while self._next and self._next.position < position:
            self._next = next(self._coming, None)
        return self._next if self._next and self._next.position == position else None

    def _of_worker(self, worker: str) -> Iterator[Success]:
        folder = self._entry.dir
        path = folder.worker_file(worker, Mark.LOG)
        log = path if path.exists() else None
        for line in success_lines(folder.journal(worker), self._entry.journals[worker].length):
            _, position, _, _, log_start, log_end, value, _ = line
            yield Success(position, value, log, log_start, log_end)


def refresh(entry: Entry, names: Set[str]) -> None:
    """`names` are those in the batch's folder. The order is claims, journals, give-ups, so that none lags the last."""
    folder = entry.dir
    claims = files.list_folder(folder.ranges) if folder.ranges.name in names else []
    entry.claims = len(claims)
    if folder.summary.name in names and not entry.sealed:
        seal = files.read_intact(folder.summary, Seal, entry.damage)
        entry.sealed = seal is not None
        if seal and entry.is_folded and not entry.focus:
            entry.journals = seal.journals
    if entry.focus or not (entry.sealed and entry.is_folded):
        _read_journals(entry, names)
    owned = [(span, worker) for worker, journal in entry.journals.items() for span in journal.ranges[-1:]]
    noted = {str(span[0]) for journal in entry.journals.values() for span in journal.ranges}
    for first in (name for name in claims if name.isdecimal() and name not in noted):
        claim = files.read_intact(folder.ranges / first, RangeClaim, entry.damage)
        if claim:
            owned.append(((int(first), claim.stop), claim.worker))
    entry.owners = [(span[0], span[1], job_of_worker(worker)) for span, worker in owned]
    entry.retirements = [(folder.path / name).read_text() for name in sorted(names) if name.endswith(f".{RETIRED}")]
    entry.undecided = read_decisions(folder, entry.given_up, entry.damage)
    apply(entry)


def _read_journals(entry: Entry, names: Set[str]) -> None:
    for name in sorted(name for name in names if name.endswith(".journal")):
        worker = name.removeprefix("job-").removesuffix(".journal")
        entry.journals.setdefault(worker, Journal(entry.is_folded, entry.focus)).read(entry.dir.path / name)


def _fold_anew(entry: Entry) -> dict[str, Journal]:
    """The batch's journals as they are now, by worker. The entry stays as it is."""
    fresh = Entry(entry.dir, entry.batch, is_folded=True)
    _read_journals(fresh, set(files.list_folder(entry.dir.path)))
    return fresh.journals


def apply(entry: Entry, cuts: Iterable[int] = ()) -> None:
    """Give the entry its starts and ends. If it is folded, a run of alike positions has one, and `cuts` part runs."""
    seen = entry.starts
    entry.ends, entry.started, entry.starts, entry.lines = {}, set(), {}, {}
    size = len(entry.batch.keys)  # a worker may have gone further along an open tail since the batch was read
    for worker, journal in entry.journals.items():
        for line in journal.ends:
            if line[1] < size:
                _take_end(entry, worker, line)
        if journal.running and journal.running[1] < size:
            _, position, began, log = journal.running
            entry.lines[position] = Line(worker, began, log, None)
    entry.started = set(entry.lines)
    # Each has its positions, their end, and whether they started. The later ones hold.
    alike: list[tuple[spans.Spans, End, bool]] = []
    passed = spans.merge(span for journal in entry.journals.values() for span in journal.passed)
    without_line = spans.subtract(passed, spans.of(entry.lines))
    latest = max((journal.time for journal in entry.journals.values()), default=0.0)
    if entry.is_folded:
        alike.append((without_line, End(Outcome.SUCCEEDED, latest, workspace=Workspace("", "")), True))
        unrecorded = spans.merge(span for journal in entry.journals.values() for span in journal.unrecorded)
        without_line = spans.subtract(unrecorded, spans.of(entry.lines))
    # Nobody can give up what a worker has passed, so this is the only end that it will have.
    message = f"its line is missing from a journal: {entry.dir.path}"
    alike.append((without_line, End(Outcome.FAILED, latest, Reason.DAMAGED, message), False))
    for first, stop, when in (line for journal in entry.journals.values() for line in journal.returned):
        alike.append((((int(first), int(stop)),), End(Outcome.RELEASED, when), False))
    alike += [(part.positions, part.end, part.has_started) for own in reversed(entry.given_up) for part in own.parts]
    firsts = _cut(entry, cuts, (positions for positions, _, _ in alike))
    for positions, end, has_started in alike:
        for first, stop in positions:
            for position in firsts[bisect_left(firsts, first) : bisect_left(firsts, stop)]:
                entry.ends[position] = end
                (entry.started.add if has_started else entry.started.discard)(position)
    for position in entry.started & entry.lines.keys():
        if position not in entry.ends or entry.ends[position].outcome is not Outcome.SUCCEEDED:
            entry.starts[position] = seen.get(position) or start_of(entry, position)


def _cut(entry: Entry, cuts: Iterable[int], alike: Iterable[spans.Spans]) -> range | list[int]:
    """The first position of each run."""
    size = len(entry.batch.keys)
    if not entry.is_folded:
        return range(size)
    bounds = {0, size, *cuts, *entry.lines, *(position + 1 for position in entry.lines)}
    bounds.update(bound for positions in alike for span in positions for bound in span)
    if not entry.sealed:
        bounds.update(bound for first, stop, _ in entry.owners for bound in (first, stop))
    ordered = sorted(bound for bound in bounds if bound <= size)
    entry.runs = dict(pairwise(ordered))
    return ordered[:-1]


def _take_end(entry: Entry, worker: str, line: Any) -> None:
    position, began = line[1], line[2]
    if line[0] == "o":
        ended, log, log_end, value, python = line[3:]
        workspace = entry.batch.workspace(position)
        end = End(Outcome.SUCCEEDED, ended, seconds=ended - began, workspace=workspace, value=value, python=python)
    else:
        log, log_end, data = line[3:]
        try:
            end = files.decode(data, End, entry.dir.journal(worker))
        except DamagedRecordError as error:
            entry.damage.append(error)
            end = End(Outcome.FAILED, began, Reason.DAMAGED, f"its record is damaged: {error.place}")
    entry.ends[position], entry.lines[position] = end, Line(worker, began, log, log_end)


def start_of(entry: Entry, position: int) -> Start:
    line = entry.lines[position]
    nodes = entry.journals[line.worker].nodes
    return Start(line.began, job_of_worker(line.worker), entry.batch.workspace(position), nodes)


def give_up(entry: Entry, intent: GivenUp) -> bool:
    """Gives False if not all of it came about, or if someone else has given something up since `entry` was read."""
    if not files.claim(entry.dir.intent(len(entry.given_up)), intent):
        return False
    return decide(entry, intent) == intent


def decide(entry: Entry, intent: GivenUp) -> GivenUp | None:
    """Claim the decision on the entry's next intent. None if someone else did."""
    journals = _fold_anew(entry).values()
    ended = spans.merge(span for journal in journals for span in journal.passed)
    decision = intent.sparing(ended, spans.of(journal.running[1] for journal in journals if journal.running))
    return decision if files.claim(entry.dir.decision(len(entry.given_up)), decision) else None


def seal(entry: Entry) -> None:
    """A worker looks for the seal after each claim, so the claims can go."""
    files.publish(entry.dir.summary, Seal(_fold_anew(entry)))
    for name in files.list_folder(entry.dir.ranges):
        (entry.dir.ranges / name).unlink(missing_ok=True)
