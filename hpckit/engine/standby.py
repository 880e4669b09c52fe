"""Standby batches, for a site where jobs may not submit. It is pure.

Work that is not known yet gets its jobs beforehand, as many as it can need, queued behind all that it waits for. When
that has ended, the first to advance the run gives the batch its tasks, and the jobs that are left over are cancelled.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

from hpckit.engine.actions import Fill
from hpckit.engine.batches import with_tasks
from hpckit.engine.state import RunState
from hpckit.engine.task import Group, Standing, State, TaskState
from hpckit.records.batch import Batch
from hpckit.records.entry import Entry
from hpckit.records.plan import StepPlan
from hpckit.records.recipe import digest


def stages(state: RunState, step: StepPlan, standing: Sequence[Entry] = ()) -> list[Counter[int]]:
    """For each round to come, the most tasks of each variant that the step can need and has no jobs for.

    The tasks that are due get jobs of their own, unless there are batches `standing` by, which are to take them.
    """
    remaining = _rounds_left(state, step, with_due=bool(standing))
    rooms: dict[int, Counter[int]] = {}
    for entry in standing:
        assert entry.batch.standby is not None
        rooms.setdefault(entry.batch.standby.stage, Counter())[entry.batch.standby.variant] += entry.batch.standby.tasks
    for room in rooms.values():
        remaining = _after_a_round(remaining, room)
    counts: list[Counter[int]] = [Counter() for _ in range(max((rounds for _, rounds in remaining), default=0))]
    for (variant, rounds), count in remaining.items():
        for stage in counts[:rounds]:
            stage[variant] += count
    return counts


def _rounds_left(state: RunState, step: StepPlan, with_due: bool) -> Counter[tuple[int, int]]:
    """How many tasks there are of each variant and number of rounds."""
    remaining: Counter[tuple[int, int]] = Counter()
    waiting = state.unexpanded.get(step.name)
    if waiting and waiting.state is State.PENDING and step.late:
        remaining[0, step.rounds] = step.late.bound
    for task in state.tasks[step.name]:
        if task.is_undecided or (task.due and with_due):
            remaining[task.task.variant, step.rounds - len(task.rounds)] += 1
        elif task.is_looping:
            remaining[task.task.variant, step.rounds - len(task.rounds) - 1] += 1
    return +remaining


def _after_a_round(remaining: Counter[tuple[int, int]], room: Counter[int]) -> Counter[tuple[int, int]]:
    """As in `_fill`, the tasks with the most rounds before them go first."""
    after: Counter[tuple[int, int]] = Counter()
    for (variant, rounds), count in sorted(remaining.items(), reverse=True):
        served = min(count, room[variant]) if rounds else 0
        room[variant] -= served
        after[variant, rounds - 1] += served
        after[variant, rounds] += count - served
    return +after


def is_lacking(state: RunState) -> bool:
    """Whether there is work to come that has no job to run in."""
    if not state.plan.needs_standby:
        return False
    return any(stages(state, step, standing_by(state, step)) for step in state.plan.steps.values())


def definition(step: StepPlan) -> str:
    """The digest of all that a step's standby jobs were sized by."""
    size = step.late.bound if step.late else len(step.tasks)
    return digest(repr([step.variants, step.pack, step.checkpoint, step.max_running, step.rounds, size]))


def standing_by(state: RunState, step: StepPlan) -> list[Entry]:
    """The step's standby batches that are still of use."""
    entries = _open_entries(state, step.name)
    if not entries or not (stages(state, step) or any(task.due for task in state.tasks[step.name])):
        return []
    ahead = {(name, entry.batch.number) for name in step.upstream for entry in unfinished(state, name)}
    # What an attempt does in a batch from before a `--force` or a `retry` would not count.
    floor = state.head.last_discounted(step.name)
    return [entry for entry in entries if entry.batch.number > floor and _serves(state, step, entry, ahead)]


def unfinished(state: RunState, step: str) -> list[Entry]:
    return [entry for entry in state.records.ledger(step).entries.values() if not entry.finished]


def fillings(state: RunState) -> Iterator[Fill]:
    """Give tasks to each standby batch whose turn has come, and none to those that are of no use."""
    for name in state.records.steps:
        step = None if state.records.cancelled else state.plan.steps.get(name)
        useful = standing_by(state, step) if step else []
        filled = _fill(state, name, useful) if useful else {}
        # Where one has had its turn in vain, so would all the later ones, since what they need is in no job.
        if filled and not any(batch.keys for batch in filled.values()) and not _can_go_on(state, name):
            useful, filled = [], {}
        unused = (entry for entry in _open_entries(state, name) if entry not in useful)
        closed = {entry: replace(entry.batch, standby=None) for entry in unused}
        if closed or filled:
            yield Fill(closed | filled)


def _fill(state: RunState, step: str, entries: Sequence[Entry]) -> dict[Entry, Batch]:
    """Of those whose turn has come."""
    ready = sorted(filter(_is_ready, state.tasks[step]), key=lambda task: len(task.rounds))
    filled = {}
    for entry in entries:
        standby = entry.batch.standby
        if standby and _has_its_turn(state, entry):
            own = [task for task in ready if task.task.variant == standby.variant][: standby.tasks]
            taken = set(own)
            ready = [task for task in ready if task not in taken]
            filled[entry] = with_tasks(entry.batch, state, own, Group.results)
    return filled


def _is_ready(task: TaskState) -> bool:
    return task.due and all(group.standing is Standing.DONE for group in task.needs)


def _can_go_on(state: RunState, step: str) -> bool:
    return any(task.live or _is_ready(task) for task in state.tasks[step])


def _open_entries(state: RunState, step: str) -> list[Entry]:
    return [entry for entry in unfinished(state, step) if entry.batch.standby]


def _serves(state: RunState, step: StepPlan, entry: Entry, ahead: set[tuple[str, int]]) -> bool:
    """`ahead` are the batches that it must not start before."""
    batch, queue = entry.batch, state.queue
    if batch.token in queue.covered and not any(job.alive for job in queue.jobs_of(entry)):
        return False
    is_behind_them = ahead <= {(wait.step, wait.number) for wait in batch.waits}
    return is_behind_them and batch.standby is not None and batch.standby.definition == definition(step)


def _has_its_turn(state: RunState, entry: Entry) -> bool:
    before = (state.records.ledger(wait.step).entries.get(wait.number) for wait in entry.batch.waits)
    return all(other is None or other.finished for other in before)
