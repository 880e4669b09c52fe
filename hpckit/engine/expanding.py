"""Lists the tasks of a late step. It reads the values and the files that its sweep names."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cache, partial

from hpckit.engine.derive import grouper
from hpckit.engine.reuse import Offer
from hpckit.engine.stamping import Stamper
from hpckit.engine.state import RunState
from hpckit.engine.task import Standing
from hpckit.engine.upstream import Grouper, results_of
from hpckit.model.errors import HpckitError
from hpckit.model.where import Where
from hpckit.planning.expansion import expand
from hpckit.planning.scope import Result, Results
from hpckit.records import files, results
from hpckit.records.entry import Attempt
from hpckit.records.plan import StepPlan
from hpckit.records.tasks import NO_TASKS, Expansion, TaskSet


def list_tasks(state: RunState, name: str, where: Where, offers: Mapping[str, Offer]) -> TaskSet:
    """Raises HpckitError. `where` is the step. `offers` are by id the results that have yet to come from other runs."""
    groupers: list[Grouper] = []

    @cache
    def result(index: int, attempt: Attempt) -> Result:
        offer = offers.get(attempt.result_id)
        run, end = (offer.run, offer.end) if offer else (state.run, attempt.end)
        assert end is not None
        assert end.workspace is not None
        return Result(index, run.absolute(end.workspace.folder), cache(partial(results.read_value, run, end)))

    def sources(step: StepPlan, index: int) -> Results | None:
        if not groupers and step.late:
            groupers.extend(grouper(state, step, edge) for edge in step.late.sources)
        groups = [group(index) for group in groupers]
        if any(group.standing is not Standing.DONE for group in groups):
            return None
        return results_of(groups, result)

    known = {key for entry in state.records.ledger(name).entries.values() for key in entry.batch.keys}
    stamper = Stamper.of_run(state.run, urls=dict(state.plan.url_stamps))
    with where.blame():
        return expand(state.run, state.plan, state.plan.steps[name], sources, stamper, known, where)


def record_expansion(state: RunState, name: str) -> None:
    """Of callers that race, one is believed. A damaged record is replaced."""
    try:
        expansion = Expansion(list_tasks(state, name, Where(keys=("steps", name)), {}))
    except HpckitError as error:
        expansion = Expansion(NO_TASKS, " ".join(f"{error.place}: {error.cause}. {error.remedy}".split()))
    path = state.run.expansion(name, state.unexpanded[name].name)
    state.run.make(path.parent)
    if not files.claim(path, expansion) and files.read_intact(path, Expansion) is None:
        files.publish(path, expansion)
