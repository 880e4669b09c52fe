"""Folds a large sweep: one task stands for each run of tasks that have had the same fate.

That is what lets `status` and advance treat a million tasks as a handful. The engine's logic is the same either way.
"""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterable, Mapping, Sequence

from hpckit.records import journaled, spans
from hpckit.records.entry import Entry
from hpckit.records.plan import Restart, RunPlan

#: Begins the key of a restart or a stop that is for a run of indices, as in `#0-5000`.
_RUN = "#"


def can_fold(plan: RunPlan, name: str, entries: Sequence[Entry], above: int) -> bool:
    """Whether the step has more than `above` tasks, and all that its batches say can be told by index."""
    if any(entry.batch.tasks is None for entry in entries):
        return False
    step = plan.steps.get(name)
    if step is None:
        return True
    if not step.folds or len(step.tasks) <= above or len(plan.descendants(name)) > 1:
        return False
    has_current = False
    for batch in (entry.batch for entry in entries):
        if batch.tasks and batch.tasks.identity == step.tasks.identity:
            has_current = True
        elif has_current or batch.step_recipe == step.recipe.digest:
            return False
    return True


def cut_alike(entries: Sequence[Entry], keys: Iterable[str], size: int) -> list[int]:
    """Cut the runs of a step's batches at the same indices, and give those, from 0 to the step's `size`.

    `keys` name further runs that must stand apart.
    """
    bounds = {0, size, *(bound for key in keys if key.startswith(_RUN) for bound in _span(key))}
    for entry in entries:
        bounds.update(bound for span in entry.batch.spans for bound in span)
        bounds.update(entry.batch.indices[position] for position in entry.runs)
    ordered = sorted(bounds)
    for entry in entries:
        offset, cuts = 0, []
        for first, stop in entry.batch.spans:
            cuts += [offset + index - first for index in _between(ordered, first, stop)]
            offset += stop - first
        if not entry.runs.keys() >= set(cuts):
            journaled.apply(entry, cuts)
    return [index for index in ordered if index <= size]


def positions_of(entry: Entry, indices: Iterable[int]) -> tuple[int, ...]:
    batch = entry.batch
    return tuple(bisect_left(batch.indices, index) for index in indices if spans.find(batch.spans, index))


def indices_named(keys: Iterable[str], indices: Sequence[int]) -> set[int]:
    """Those of these that lie in a run which one of the keys names."""
    return {index for key in keys if key.startswith(_RUN) for index in _between(indices, *_span(key))}


def run_key(first: int, count: int) -> str:
    return f"{_RUN}{first}-{first + count}"


def restarts_by_index(restarts: Mapping[str, Restart], indices: Sequence[int]) -> dict[int, Restart]:
    """The latest of those for runs of indices, for each of these that has one."""
    found: dict[int, Restart] = {}
    for key, restart in sorted(restarts.items(), key=lambda item: item[1].after):
        if key.startswith(_RUN):
            found |= dict.fromkeys(_between(indices, *_span(key)), restart)
    return found


def _span(key: str) -> tuple[int, int]:
    first, _, stop = key.removeprefix(_RUN).partition("-")
    return int(first), int(stop)


def _between(ordered: Sequence[int], first: int, stop: int) -> Sequence[int]:
    return ordered[bisect_left(ordered, first) : bisect_left(ordered, stop)]
