"""Reads everything that a run directory records. It writes nothing."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from hpckit.model.profile import Profile
from hpckit.records import feed, files, folding, format1, ledger, results, revisions
from hpckit.records.attempt import VALUE_FILE
from hpckit.records.batch import Backlog
from hpckit.records.entry import Entry
from hpckit.records.files import DamagedRecordError
from hpckit.records.layout import RunDir
from hpckit.records.ledger import StepLedger
from hpckit.records.plan import Head, RunPlan
from hpckit.records.tasks import Expansion


@dataclass
class Records:
    run: RunDir
    head: Head
    #: If the head or the plan cannot be read, this one has no steps.
    plan: RunPlan
    #: With the steps that earlier plans had.
    steps: dict[str, StepLedger] = field(default_factory=dict)
    last_cancel: int = 0
    #: By step and key, the folder that a task's link leads to. Tasks that never had a folder are left out.
    links: dict[tuple[str, str], str | None] = field(default_factory=dict)
    #: By step and name.
    expansions: dict[tuple[str, str], Expansion] = field(default_factory=dict)
    #: By result id, the values that a `when` or an `until` reads and that are too large for their end records.
    values: dict[str, Any] = field(default_factory=dict)
    #: The names in the run's `published` folder.
    published: set[str] = field(default_factory=set)
    #: By step that is folded, the indices at which its runs of tasks begin, and the number of its tasks.
    folded: dict[str, list[int]] = field(default_factory=dict)
    #: Steps of more tasks than this are folded, if they can be.
    fold_above: int | None = None
    focus: Collection[int] = ()
    backlog: Backlog | None = None
    #: That of the run's own records; see `all_damage`.
    damage: list[DamagedRecordError] = field(default_factory=list)

    @property
    def cancelled(self) -> bool:
        return self.last_cancel > self.head.last_cancel

    @property
    def has_plan(self) -> bool:
        return bool(self.plan.steps)

    def ledger(self, step: str) -> StepLedger:
        return self.steps.get(step) or StepLedger()

    def entries(self) -> Iterator[Entry]:
        return (entry for step in self.steps.values() for entry in step.entries.values())

    def next_number(self, step: str) -> int:
        """That of the step's next batch. It is above any that a restart names, whatever records were purged."""
        return max(self.ledger(step).last_number, self.head.last_discounted(step)) + 1

    def all_damage(self) -> list[DamagedRecordError]:
        """One error for each record."""
        found = [*self.damage]
        found += (error for step in self.steps.values() for error in step.damage)
        found += (error for entry in self.entries() for error in entry.damage)
        return list({error.place: error for error in found}.values())


def read_records(
    run: RunDir,
    earlier: Records | None = None,
    fold_above: int | None = None,
    coming: RunPlan | None = None,
    focus: Collection[int] = (),
) -> Records:
    """`earlier` spares a watcher from reading again the ends that it has seen, since those never change.

    Children are read before their parents and the head after both. So whatever a batch refers to is seen as well,
    although others are advancing the run meanwhile.

    With `fold_above`, larger steps are folded. If a plan is `coming`, only those are that it can fold too. The
    tasks with the indices in `focus` stand for themselves alone.
    """
    while True:
        records = read_request(run)
        names = dict.fromkeys((*records.plan.steps, *sorted(files.list_folder(run.path / "batches"))))
        children_first = {name: ledger.read_step(run, name) for name in reversed(names)}
        records.steps = {name: children_first[name] for name in names}
        if revisions.last_revision(run) <= records.head.revision:
            break
    records.backlog = files.read_intact(run.backlog, Backlog)
    if records.plan.is_fed:
        _add_fed_tasks(records)
    known = {entry.batch.token: entry for entry in earlier.entries()} if earlier else {}
    records.fold_above, records.focus = fold_above, focus
    for name, step in records.steps.items() if fold_above is not None else ():
        entries = list(step.entries.values())
        plans = [plan for plan in (records.plan, coming) if plan]
        if all(folding.can_fold(plan, name, entries, fold_above or 0) for plan in plans):
            for entry in entries:
                entry.is_folded, entry.focus = True, folding.positions_of(entry, focus)
    for entry in records.entries():
        old = known.get(entry.batch.token)
        if old and not old.damage and old.is_folded == entry.is_folded:
            entry.ends = dict(old.ends)
            entry.journals = {worker: replace(own, ends=list(own.ends)) for worker, own in old.journals.items()}
        ledger.refresh(run, entry)
    format1.fill_in_provenance(run, {name: step.entries.values() for name, step in records.steps.items()})
    if earlier:
        records.values = dict(earlier.values)
    read_results(records)
    return records


def read_request(run: RunDir) -> Records:
    """What the user asked for, without the batches. Of a run that does not exist yet, it is revision 0."""
    damage: list[DamagedRecordError] = []
    head, plan = None, None
    try:
        head = revisions.read_head(run, damage)
        plan = revisions.read_plan(run, head.plan)
    except DamagedRecordError as error:
        damage += [error] if run.exists else []
    return Records(run, head or _no_head(run), plan or _no_plan(run), {}, revisions.last_cancel(run), damage=damage)


def read_batch(run: RunDir, step: str, number: int) -> Entry:
    """One batch, for its job. Raises DamagedRecordError."""
    entry = ledger.read_entry(run, step, number)
    if entry.format == 1:
        return read_records(run).ledger(step).entries[number]  # what it consumes follows from the other batches
    entry.batch = feed.grow_batch(entry.batch, feed.ENDLESS)
    return entry


def _add_fed_tasks(records: Records) -> None:
    """The feed is read after the batches, so that none of them has a task which the plan lacks."""
    count = feed.read_count(records.run)
    records.plan = feed.grow_plan(records.plan, count)
    for entry in records.entries():
        entry.batch = feed.grow_batch(entry.batch, count)


def read_results(records: Records) -> None:
    """Read what follows from the results that `records` has."""
    _fold(records)
    _read_links(records)
    _read_values(records)
    _read_expansions(records)
    if any(step.publish for step in records.plan.steps.values()):
        records.published = set(files.list_folder(records.run.published))


def _fold(records: Records) -> None:
    records.folded = {}
    for name, step in records.plan.steps.items() if records.fold_above is not None else ():
        entries = list(records.ledger(name).entries.values())
        is_read_so = all(entry.is_folded for entry in entries)
        if is_read_so and folding.can_fold(records.plan, name, entries, records.fold_above or 0):
            keys = [*records.head.restarts.get(name, ()), *records.head.stops.get(name, ())]
            keys += [folding.run_key(index, 1) for index in records.focus if index >= 0]
            records.folded[name] = folding.cut_alike(entries, keys, len(step.tasks))


def _read_values(records: Records) -> None:
    steps = records.plan.steps.values()
    wanted = {edge.parent for step in steps for edge in step.conditions}
    wanted |= {step.name for step in steps if step.repeat and step.repeat.until}
    attempts = (a for name in wanted for entry in records.ledger(name).entries.values() for a in entry.attempts())
    for attempt in attempts:
        end = attempt.end
        if end and attempt.has_result and VALUE_FILE in end.outputs and attempt.result_id not in records.values:
            try:
                records.values[attempt.result_id] = results.read_value(records.run, end)
            except DamagedRecordError as error:
                attempt.entry.damage.append(error)


def _read_expansions(records: Records) -> None:
    """A damaged one counts as absent, and is made again."""
    for step in (name for name, step in records.plan.steps.items() if step.late):
        for file in files.list_folder(records.run.expansions(step)):
            name = file.removesuffix(".json")
            if name.isalnum():
                with contextlib.suppress(DamagedRecordError):
                    records.expansions[step, name] = revisions.read_expansion(records.run, step, name)


def _read_links(records: Records) -> None:
    for entry in records.entries():
        for position, end in entry.ends.items():
            task = (entry.batch.step, entry.batch.keys[position])
            if end.workspace and end.workspace.has_files and task not in records.links:
                records.links[task] = results.read_link(records.run, *task)


def _no_head(run: RunDir) -> Head:
    if not run.exists:
        return Head(0, "", "", 0.0, os.getuid())
    status = run.path.stat()
    return Head(revisions.last_revision(run), "", "", status.st_mtime, status.st_uid)


def _no_plan(run: RunDir) -> RunPlan:
    """Enough to find the run's jobs."""
    name, _, label = run.name.partition(".")
    backend = "local" if os.path.isdir(run.local_jobs) else "slurm"
    return RunPlan(name, label, "", {}, {}, backend, "", Profile(), sys.executable)
