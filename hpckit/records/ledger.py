"""Reads the records of a step's batches and attempts. A damaged one is noted, and spoils no other."""

from __future__ import annotations

import os
from collections.abc import Collection
from dataclasses import dataclass, field, replace

from hpckit.records import feed, files, format1, journaled
from hpckit.records.attempt import End, Outcome, Reason, Restored, Start
from hpckit.records.batch import Batch, Pool, Receipt, Summary
from hpckit.records.entry import Attempt, Entry
from hpckit.records.files import DamagedRecordError
from hpckit.records.layout import BUCKET, BatchDir, Mark, RunDir


@dataclass
class StepLedger:
    """A step's batches, by number and in order."""

    entries: dict[int, Entry] = field(default_factory=dict)
    #: The batches whose own record cannot be read, each with its job if the receipt still names one.
    unreadable: dict[int, str | None] = field(default_factory=dict)
    damage: list[DamagedRecordError] = field(default_factory=list)

    @property
    def last_number(self) -> int:
        return max((*self.entries, *self.unreadable), default=0)


def read_step(run: RunDir, step: str) -> StepLedger:
    """The batches, without their attempts until each is refreshed."""
    ledger = StepLedger()
    # Listing the folder first makes a network filesystem drop what it has cached of it.
    for number in sorted(int(name) for name in files.list_folder(run.batches(step)) if name.isdecimal()):
        folder = run.batch(step, number)
        if all(name.startswith(".") for name in files.list_folder(folder.path)):
            continue  # someone is about to claim this number, or was killed before that
        try:
            ledger.entries[number] = read_entry(run, step, number)
        except DamagedRecordError as error:
            receipt = files.read_intact(folder.receipt, Receipt)
            ledger.unreadable[number] = receipt.job if receipt else None
            ledger.damage.append(error)
    return ledger


def read_entry(run: RunDir, step: str, number: int) -> Entry:
    """One batch, without its attempts. Raises DamagedRecordError."""
    folder = run.batch(step, number)
    data = files.load(folder.record)
    if data is None:
        raise DamagedRecordError(folder.record, "missing")
    if data["format"] == 1:
        return Entry(folder, format1.decode_batch(data, folder), format=1)
    batch = files.decode(data, Batch, folder.record)
    if batch.standby:
        batch = files.read(folder.filling, Batch) or batch
    if batch.tail is not None:
        batch = feed.as_closed(batch, folder)
    return Entry(folder, batch)


def refresh(run: RunDir, entry: Entry, only: Collection[int] | None = None) -> Entry:
    """Read what has been recorded since, of all its attempts or of `only` these.

    The order matters. The batch's own files are listed before its attempts', so whatever a job did before it left,
    or before the batch was closed, is seen too.
    """
    folder, batch = entry.dir, entry.batch
    names = set(files.list_folder(folder.path))
    if entry.receipt is None and folder.receipt.name in names:
        entry.receipt = files.read_intact(folder.receipt, Receipt, entry.damage)
    if entry.closing is None and folder.closing.name in names:
        entry.closing = _read_closing(entry)
    if folder.pool.name in names:
        entry.pool = files.read_intact(folder.pool, Pool, entry.damage) or Pool("", 0.0)
    entry.has_helper = folder.helper.name in names
    entry.left = {job for job in range(batch.jobs) if batch.packed and folder.left(job).name in names}
    if batch.reused:
        entry.ends = {position: reused.end for position, reused in enumerate(batch.reused)}
    elif batch.journaled:
        journaled.refresh(entry, names)
    elif not entry.sealed and folder.summary.name in names:
        _read_summary(entry)

    marks = _list_marks(entry, names, only)
    entry.started |= marks.get(Mark.START, set())
    entry.lost |= marks.get(Mark.LOST, set())
    entry.removed |= marks.get(Mark.REMOVED, set())
    _note_outputs(marks, Mark.FREED, entry.freed)
    _note_outputs(marks, Mark.GONE, entry.gone)
    for position in marks.get(Mark.END, set()) - entry.ends.keys():
        entry.ends[position] = _read_end(entry, position)
    for position in marks.get(Mark.RESTORED, ()):
        restored = files.read_intact(folder.mark(position, Mark.RESTORED), Restored, entry.damage)
        if restored:
            entry.restored[position] = restored.revision
    if entry.format == 1:
        format1.read_ends(run, entry, marks)
    for position in entry.ends.keys() if only is None else entry.ends.keys() & only:
        end = entry.ends[position]
        if end.workspace and format1.may_move(end.workspace):
            entry.ends[position] = replace(end, workspace=format1.locate(run, Attempt(entry, position), end.workspace))
    for position in list(entry.starts) if batch.journaled else marks.get(Mark.START, ()):
        if not Attempt(entry, position).succeeded:
            _read_workspace(run, entry, position)
    return entry


def refresh_end(run: RunDir, entry: Entry, position: int) -> None:
    """As `refresh` for one attempt, but with a single read where it has an end record of its own."""
    end = None if entry.batch.journaled else files.read_intact(entry.dir.mark(position, Mark.END), End)
    if end and not (end.workspace and format1.may_move(end.workspace)):
        entry.ends[position] = end
    else:
        refresh(run, entry, only={position})


def has_all_ends(entry: Entry) -> bool:
    """Whether a batch may have finished, by the names of its files alone."""
    names = set(files.list_folder(entry.dir.path))
    if entry.format == 1 or entry.dir.closing.name in names:
        return True
    return len(_list_marks(entry, names, None).get(Mark.END, ())) == len(entry.batch.keys)


def read_start(run: RunDir, attempt: Attempt) -> Start | None:
    """None if the attempt has not started, or its record is damaged."""
    entry, path = attempt.entry, attempt.entry.dir.mark(attempt.position, Mark.START)
    if entry.batch.journaled:
        return journaled.start_of(entry, attempt.position) if attempt.position in entry.lines else None
    try:
        data = files.load(path)
        if data is None:
            return None
        if data["format"] == 1:
            return format1.decode_start(run, data, attempt)
        return files.decode(data, Start, path)
    except DamagedRecordError as error:
        entry.damage.append(error)
        return None


def claim_receipt(folder: BatchDir, receipt: Receipt) -> Receipt:
    """Gives the receipt that holds: this one, unless another was there first. A damaged one is replaced."""
    if files.claim(folder.receipt, receipt):
        return receipt
    standing = files.read_intact(folder.receipt, Receipt)
    if standing is None:
        files.publish(folder.receipt, receipt)
    return standing or receipt


def _list_marks(entry: Entry, names: set[str], only: Collection[int] | None) -> dict[str, set[int]]:
    """The positions that have each kind of file."""
    size = len(entry.batch.keys)
    positions = range(0, size, BUCKET) if only is None else only
    marks: dict[str, set[int]] = {}
    for bucket in names.intersection(str(position // BUCKET) for position in positions):
        for name in files.list_folder(entry.dir.path / bucket):
            position, _, kind = name.partition(".")
            if position.isdecimal() and int(position) < size and (only is None or int(position) in only):
                marks.setdefault(kind, set()).add(int(position))
    return marks


def _note_outputs(marks: dict[str, set[int]], prefix: Mark, outputs: dict[int, set[str]]) -> None:
    for kind, positions in marks.items():
        if kind.startswith(prefix):
            for position in positions:
                outputs.setdefault(position, set()).add(kind.removeprefix(prefix))


def _read_end(entry: Entry, position: int) -> End:
    try:
        return files.read_existing(entry.dir.mark(position, Mark.END), End)
    except DamagedRecordError as error:
        entry.damage.append(error)
        return End(Outcome.FAILED, entry.batch.created, Reason.DAMAGED, f"its record is damaged: {error.place}")


def _read_closing(entry: Entry) -> End:
    """Even a damaged one keeps jobs from starting attempts, so those are released."""
    closing = files.read_intact(entry.dir.closing, End, entry.damage)
    return closing or End(Outcome.RELEASED, entry.batch.created, given_up=True)


def _read_summary(entry: Entry) -> None:
    summary = files.read_intact(entry.dir.summary, Summary, entry.damage)
    if summary:
        entry.ends, entry.started, entry.sealed = dict(enumerate(summary.ends)), set(summary.started), True


def _read_workspace(run: RunDir, entry: Entry, position: int) -> None:
    start = entry.starts.get(position) or read_start(run, Attempt(entry, position))
    if start:
        workspace = format1.locate(run, Attempt(entry, position), start.workspace)
        workspace = replace(
            workspace,
            has_files=os.path.isdir(run.absolute(workspace.folder)),
            has_checkpoint=bool(files.list_folder(run.absolute(workspace.checkpoint))),
        )
        entry.starts[position] = replace(start, workspace=workspace)
