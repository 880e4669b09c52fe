"""The attempts that a batch's own build on. The batch names each, so a later attempt at a parent changes nothing."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial

from hpckit.planning.scope import Result
from hpckit.records import ledger, results
from hpckit.records.batch import Batch, parse_attempt_name
from hpckit.records.entry import Attempt, Entry
from hpckit.records.files import DamagedRecordError
from hpckit.records.joins import Edge
from hpckit.records.layout import Mark, RunDir
from hpckit.records.plan import RunPlan, StepPlan
from hpckit.records.recipe import combine, next_round, provenance


@dataclass
class Parents:
    """Reads each record once, for all the tasks of a job."""

    run: RunDir
    step: StepPlan
    batch: Batch
    _entries: dict[tuple[str, int], Entry] = field(default_factory=dict)
    #: By edge and group, the combined ids of its results.
    _ids: dict[tuple[str, int], str] = field(default_factory=dict)

    def attempts(self, edge: Edge, position: int) -> Iterator[Attempt]:
        """Those that a position consumes along an edge. Raises DamagedRecordError."""
        pins = self.batch.parents.get(edge.label)
        names = pins.attempts[pins.groups[position]] if pins else ()
        for number, place in map(parse_attempt_name, names):
            is_new = (edge.parent, number) not in self._entries
            if is_new:
                self._entries[edge.parent, number] = ledger.read_entry(self.run, edge.parent, number)
            entry = self._entries[edge.parent, number]
            if place >= len(entry.batch.keys):
                raise DamagedRecordError(entry.dir.record)
            if is_new and 2 * len(names) > len(entry.batch.keys):
                ledger.refresh(self.run, entry)
            if place not in entry.ends:
                ledger.refresh_end(self.run, entry, place)
            yield Attempt(entry, place)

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
        if not self.step.edges and not self.batch.rounds:
            return None
        consumed = {}
        for edge in self.step.edges:
            pins = self.batch.parents.get(edge.label)
            group = (edge.label, pins.groups[position] if pins else 0)
            if group not in self._ids:
                ids = []
                for attempt in self.attempts(edge, position):
                    if not attempt.succeeded:
                        return attempt
                    ids.append(attempt.result_id)
                self._ids[group] = combine(ids)
            consumed[edge.label] = self._ids[group]
        if self.batch.tasks and consumed == self.batch.consumed:
            return None
        expected, previous = provenance(self.batch.recipes[position], consumed), self._round_before(position)
        if previous:
            expected = next_round(previous.provenance, previous.result_id)
        if expected != self.batch.provenances[position]:
            # The records were purged, and other batches have taken their numbers.
            raise DamagedRecordError(self.run.batches((*self.step.parents, self.step.name)[0]), "missing")
        return None

    def results(self, plan: RunPlan, position: int, parent: str) -> Result | list[Result]:
        """Those of one step that a position consumes, for its placeholders."""
        edge = next(edge for edge in self.step.edges if edge.label == parent)
        pins = self.batch.parents[parent]
        pairs = zip(pins.indices[pins.groups[position]], self.attempts(edge, position), strict=True)
        found = [self._result(index, attempt) for index, attempt in pairs]
        return found[0] if plan.join(self.step, edge).is_single else found

    def previous(self, position: int) -> Result | None:
        """The result of the round before."""
        attempt = self._round_before(position)
        return self._result(self.batch.indices[position], attempt) if attempt else None

    def _round_before(self, position: int) -> Attempt | None:
        own = self.batch.rounds.get(self.batch.keys[position])
        attempt = self.earlier_attempt(own.previous) if own else None
        return attempt if attempt and attempt.succeeded else None

    def _result(self, index: int, attempt: Attempt) -> Result:
        end = attempt.end
        if end is None or end.workspace is None or not attempt.succeeded:
            raise DamagedRecordError(attempt.entry.dir.mark(attempt.position, Mark.END), "missing")
        return Result(index, self.run.absolute(end.workspace.folder), partial(results.read_value, self.run, end))
