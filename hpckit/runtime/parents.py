"""The attempts that a batch's own build on. The batch names each, so a later attempt at a parent changes nothing."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from hpckit.records import ledger, results
from hpckit.records.attempt import End
from hpckit.records.batch import Batch, parse_attempt_name
from hpckit.records.entry import Attempt, Entry
from hpckit.records.files import DamagedRecordError
from hpckit.records.layout import Mark, RunDir
from hpckit.records.plan import StepPlan
from hpckit.records.recipe import combine, provenance


@dataclass
class Parents:
    """Reads each record once, for all the tasks of a job."""

    run: RunDir
    step: StepPlan
    batch: Batch
    _entries: dict[tuple[str, int], Entry] = field(default_factory=dict)
    #: By parent that all tasks wait for as a whole, the combined ids of its results.
    _wholes: dict[str, str] = field(default_factory=dict)

    def attempt(self, parent: str, index: int) -> Attempt:
        """The one at this place in the batch's list for that parent. Raises DamagedRecordError."""
        number, position = parse_attempt_name(self.batch.parents[parent][index])
        is_new = (parent, number) not in self._entries
        if is_new:
            self._entries[parent, number] = ledger.read_entry(self.run, parent, number)
        entry = self._entries[parent, number]
        if position >= len(entry.batch.keys):
            raise DamagedRecordError(entry.dir.record)
        if is_new and parent not in self.step.paired:
            ledger.refresh(self.run, entry)
        if position not in entry.ends:
            ledger.refresh_end(self.run, entry, position)
        return Attempt(entry, position)

    def earlier_attempt(self, name: str) -> Attempt | None:
        """One of the step's own, which has ended. None if its records are damaged."""
        number, position = parse_attempt_name(name)
        if (self.step.name, number) not in self._entries:
            try:
                entry = ledger.read_entry(self.run, self.step.name, number)
            except DamagedRecordError:
                return None
            # Only a packed job has further tasks, which will want the others.
            self._entries[self.step.name, number] = ledger.refresh(
                self.run, entry, None if self.batch.packed else {position}
            )
        entry = self._entries[self.step.name, number]
        return Attempt(entry, position) if position < len(entry.batch.keys) else None

    def obstacle(self, position: int) -> Attempt | None:
        """The first attempt that this position waits for and that has not succeeded. Raises DamagedRecordError."""
        consumed = {}
        for parent in self.step.parents:
            if parent in self._wholes:
                consumed[parent] = self._wholes[parent]
                continue
            indices = [position] if parent in self.step.paired else range(len(self.batch.parents.get(parent, ())))
            attempts = []
            for index in indices if parent in self.batch.parents else ():
                attempts.append(self.attempt(parent, index))
                if not attempts[-1].succeeded:
                    return attempts[-1]
            consumed[parent] = combine(attempt.result_id for attempt in attempts)
            if parent not in self.step.paired:
                self._wholes[parent] = consumed[parent]
        if provenance(self.batch.recipes[position], consumed) != self.batch.provenances[position]:
            # The parents' records were purged, and other batches have taken their numbers.
            raise DamagedRecordError(self.run.batches(self.step.parents[0]), "missing")
        return None


@dataclass(frozen=True)
class Consumed:
    """The results that one attempt consumes, for its placeholders."""

    parents: Parents
    position: int

    def folder(self, step: StepPlan, index: int) -> str:
        workspace = self._end(step, index).workspace
        assert workspace is not None
        return self.parents.run.absolute(workspace.folder)

    def value(self, step: StepPlan, index: int) -> Any:
        return results.read_value(self.parents.run, self._end(step, index))

    def _end(self, step: StepPlan, index: int) -> End:
        attempt = self.parents.attempt(step.name, self.position if step.name in self.parents.step.paired else index)
        if attempt.end is None or not attempt.succeeded:
            raise DamagedRecordError(attempt.entry.dir.mark(attempt.position, Mark.END), "missing")
        return attempt.end
