"""Reads what the records say of a step's batches and attempts."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from hpckit.records import files
from hpckit.records.batch import OUTCOMES, Batch, End, Receipt, Start
from hpckit.records.layout import BUCKET, BatchDir, RunDir


@dataclass(eq=False)
class Entry:
    """A batch, with what has been recorded about it as of the last `refresh`."""

    dir: BatchDir
    batch: Batch
    receipt: Receipt | None = None
    closing: End | None = None
    started: set[int] = field(default_factory=set)
    outcomes: dict[int, str] = field(default_factory=dict)

    def refresh(self) -> Entry:
        self.receipt = self.receipt or files.read(self.dir.receipt, Receipt)
        self.closing = self.closing or files.read(self.dir.closing, End)
        for first in range(0, len(self.batch.keys), BUCKET):
            for name in files.list_folder(self.dir.bucket(first)):
                position, _, kind = name.removesuffix(".json").partition(".")
                if kind == "started":
                    self.started.add(int(position))
                elif kind in OUTCOMES:
                    self.note(int(position), kind)
        return self

    def note(self, position: int, outcome: str) -> None:
        self.outcomes[position] = min(outcome, self.outcomes.get(position, outcome), key=OUTCOMES.index)

    def record_end(self, position: int, end: End) -> None:
        files.publish(self.dir.mark(position, end.outcome), end)
        self.note(position, end.outcome)

    @property
    def void(self) -> bool:
        return self.receipt is not None and self.receipt.job is None

    @property
    def job(self) -> str | None:
        return self.receipt.job if self.receipt else None

    def outcome(self, position: int) -> str | None:
        return self.outcomes.get(position) or (
            self.closing.outcome if self.closing else "released" if self.void else None
        )

    @property
    def finished(self) -> bool:
        return self.void or self.closing is not None or len(self.outcomes) == len(self.batch.keys)

    @property
    def troubled(self) -> bool:
        """Whether any attempt has ended without success."""
        return any(self.outcome(position) not in (None, "succeeded") for position in range(len(self.batch.keys)))

    @property
    def left_behind(self) -> bool:
        """Whether a job that pulls tasks has left while some were still to be taken."""
        untaken = self.batch.share is None and len(self.started) < len(self.batch.keys)
        return untaken and any(self.dir.farewell(job).exists() for job in range(self.batch.jobs))

    @property
    def abandoned_by_its_jobs(self) -> bool:
        return self.batch.packed and all(self.dir.farewell(job).exists() for job in range(self.batch.jobs))


class Attempt(NamedTuple):
    entry: Entry
    position: int

    @property
    def fingerprint(self) -> str:
        return self.entry.batch.fingerprints[self.position]

    @property
    def outcome(self) -> str | None:
        return self.entry.outcome(self.position)

    @property
    def started(self) -> bool:
        return self.position in self.entry.started

    def read_start(self) -> Start | None:
        return files.read(self.entry.dir.mark(self.position, "started"), Start) if self.started else None

    def read_end(self) -> End | None:
        if outcome := self.entry.outcomes.get(self.position):
            return files.read(self.entry.dir.mark(self.position, outcome), End)
        return self.entry.closing


def read_entries(run: RunDir, step: str) -> list[Entry]:
    """A step's batches in order, with their receipts, and without their attempts until each is refreshed."""
    entries: list[Entry] = []
    # Listing the folder first makes a network filesystem drop what it has cached of it.
    for number in range(1, sum(map(str.isdecimal, files.list_folder(run.batches(step)))) + 1):
        folder = run.batch(step, number)
        if (batch := files.read(folder.record, Batch)) is None:
            break
        entries.append(Entry(folder, batch, files.read(folder.receipt, Receipt)))
    return entries


def attempts_by_key(entries: list[Entry]) -> dict[str, list[Attempt]]:
    """Each task's attempts, oldest first."""
    attempts: dict[str, list[Attempt]] = {}
    for entry in entries:
        for position, key in enumerate(entry.batch.keys):
            attempts.setdefault(key, []).append(Attempt(entry, position))
    return attempts
