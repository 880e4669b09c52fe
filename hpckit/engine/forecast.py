"""The most that a run's own jobs can submit after a plan's, at a site where they may."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace

from hpckit.engine import temporary
from hpckit.engine.derive import derive_step
from hpckit.engine.drafts import Draft, Drafter
from hpckit.engine.state import RunState


def later_drafts(drafter: Drafter, drafts: Sequence[Draft]) -> list[Draft]:
    """`drafts` are what the drafter has given."""
    state = drafter.state
    if not temporary.may_be_wanted(state):
        return [draft for draft in drafts if draft.batch.standby]
    worst = _with_temporaries_remade(state, drafter.unlisted)
    grown = {name for name in state.tasks if not _due(worst, name) <= _due(state, name)}
    again = Drafter(
        worst, drafter.site, drafter.estimate, where=drafter.where, forecasts=True, unlisted=drafter.unlisted
    )
    return [draft for draft in again.drafts() if draft.batch.standby or draft.step in grown]


def _with_temporaries_remade(state: RunState, unlisted: Collection[str]) -> RunState:
    """As the run is if every reader that is not decided yet turns out to need them. `state` is not changed."""
    steps = {}
    for name, ledger in state.records.steps.items():
        entries = {number: replace(entry, lost=set(entry.lost)) for number, entry in ledger.entries.items()}
        steps[name] = replace(ledger, entries=entries)
    worst = RunState(replace(state.records, steps=steps), state.queue)
    while True:
        for name in state.plan.steps:
            if name in unlisted:
                worst.tasks[name], worst.unexpanded[name] = [], state.unexpanded[name]
            else:
                derive_step(worst, name)
        wanted = temporary.may_be_wanted(worst)
        if not wanted:
            return worst
        for attempt in wanted:
            attempt.entry.lost.add(attempt.position)


def _due(state: RunState, step: str) -> set[str]:
    return {task.task.key for task in state.tasks[step] if task.due}
