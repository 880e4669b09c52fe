"""Run format 1. No other module knows how it differs.

Nothing is rewritten. Its records are read as those of format 2, and new ones are added beside them, so its queued jobs
still find their batches. The differences:

- A task had a fingerprint, which covered its parents' fingerprints. It serves as the task's recipe.
- A batch did not name the attempts that it consumed. They are taken to be the parents' last ones.
- An attempt's outcome stood in the name of its end record.
- All attempts of a task wrote in `steps/STEP/KEY`, so only the last one to start has files.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Iterable, Mapping, Set
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from hpckit.model.secrets import conceal, markers_in
from hpckit.model.template import names_in
from hpckit.model.where import Where
from hpckit.records import files
from hpckit.records.attempt import End, Extent, Outcome, Reason, Start, Workspace
from hpckit.records.batch import Batch, Continuation, Pins
from hpckit.records.entry import Attempt, Entry, attempts_by_key
from hpckit.records.files import DamagedRecordError
from hpckit.records.joins import Edge, Reach
from hpckit.records.layout import BatchDir, Mark, RunDir, displaced_folder, task_folder
from hpckit.records.plan import Head, Restart, RunPlan, StepPlan
from hpckit.records.recipe import combine, digest, provenance
from hpckit.records.tasks import TaskSet, Varying, make_axis, unfiled

#: If an attempt has two end records, the earlier kind here holds.
_OUTCOMES = (Outcome.SUCCEEDED, Outcome.CANCELLED, Outcome.FAILED, Outcome.PAUSED, Outcome.RELEASED)
_COPY_PREFIX = "{{ task.code }}/"


@dataclass(frozen=True)
class _Head:
    source: str
    plan: str
    submitted: float
    user: int
    cancelled: bool = False
    #: Step, then task key, then a batch number: attempts up to that batch no longer count, successes included.
    redo: Mapping[str, Mapping[str, int]] = field(default_factory=dict)
    origin: str = ""


@dataclass(frozen=True)
class LastPlan:
    """A run's last head and plan in format 1."""

    redo: Mapping[str, Mapping[str, int]]
    plan: RunPlan
    #: By step, the digests that its fingerprints were made from.
    parts: Mapping[str, Mapping[str, str]]


def decode_head(data: Mapping[str, Any], path: Path) -> Head:
    old = files.decode(data, _Head, path)
    restarts = {step: {key: Restart(number) for key, number in keys.items()} for step, keys in old.redo.items()}
    # With no cancel on record, the run is cancelled exactly if its head is behind even that.
    last_cancel = -1 if old.cancelled else 0
    return Head(0, old.source, old.plan, old.submitted, old.user, last_cancel, restarts, old.origin)


def keep_head(run: RunDir) -> None:
    """Before the first revision replaces it."""
    old = _read_head(run.head)
    if old:
        files.claim(_kept_head(run), old)


def decode_plan(data: Mapping[str, Any], path: Path) -> RunPlan:
    """Its new jobs run the present hpckit, which may be installed in another Python than the one that it names."""
    try:
        steps = {name: _step_data(step, data) for name, step in data["steps"].items()}
    except (KeyError, TypeError, AttributeError):
        raise DamagedRecordError(path) from None
    return files.decode({**data, "steps": steps, "python": sys.executable}, RunPlan, path)


def _step_data(step: Mapping[str, Any], plan: Mapping[str, Any]) -> dict[str, Any]:
    """A step listed its tasks, and named the parents of which task i waited for task i alone."""
    used = {name for name, _ in names_in({**step, "tasks": None}, Where())}
    edges = []
    for parent in step["parents"]:
        is_read = any(name.startswith(f"steps.{parent}.") for name in used)
        if parent in step["paired"]:
            edges.append(Edge(parent, Reach.MATCHING))
        elif is_read and step["family"] and plan["steps"][parent]["family"] == step["family"]:
            edges += [Edge(parent, Reach.MATCHING), Edge(parent, extra=True)]
        else:
            edges.append(Edge(parent))
    tasks = TaskSet(recipes=tuple(task["fingerprint"] for task in step["tasks"]))
    if step["family"]:
        keys = [task["key"] for task in step["tasks"]]
        names = list(step["tasks"][0]["params"])
        rows = [[task["params"][name] for name in names] for task in step["tasks"]]
        axis = make_axis(step["family"], names, rows, [unfiled(key) for key in keys])
        variants = Varying((0,), tuple(task["variant"] for task in step["tasks"]))
        tasks = replace(tasks, axes=(axis,), variants=variants).with_filing(keys)
    reads = [name.removeprefix("steps.") for name in used if name.startswith("steps.") and not name.endswith(".value")]
    secrets = markers_in([step, [value for name, value in plan["params"].items() if name in used]])
    return {**step, "tasks": asdict(tasks), "edges": list(map(asdict, edges)), "reads": reads, "secrets": secrets}


def decode_batch(data: Mapping[str, Any], folder: BatchDir) -> Batch:
    """`fill_in_provenance` completes it."""
    fingerprints = data.get("fingerprints")
    added = {"revision": 0, "step_recipe": "", "recipes": fingerprints, "provenances": fingerprints}
    return files.decode({**data, **added}, Batch, folder.record)


def decode_start(run: RunDir, data: Mapping[str, Any], attempt: Attempt) -> Start | None:
    """None for an attempt that was withdrawn, which took the same claim."""
    if data.get("job") is None:
        return None
    path = attempt.entry.dir.mark(attempt.position, Mark.START)
    return files.decode({**data, "workspace": vars(_workspace(run, attempt))}, Start, path)


def read_ends(run: RunDir, entry: Entry, marks: Mapping[str, set[int]]) -> None:
    """Add the ends that have their outcome in their name. `marks` has the positions for each kind of file."""
    for outcome in _OUTCOMES:
        for position in marks.get(f"{outcome}.json", set()) - entry.ends.keys():
            entry.ends[position] = _read_end(run, Attempt(entry, position), outcome)
    # A closing also ended the attempts that had started.
    if entry.closing and not entry.closing.given_up:
        entry.ends.update(dict.fromkeys(entry.started - entry.ends.keys(), entry.closing))


def _read_end(run: RunDir, attempt: Attempt, outcome: Outcome) -> End:
    entry = attempt.entry
    path = entry.dir.mark(attempt.position, f"{outcome}.json")
    try:
        data = files.load(path) or {"format": 1}
        end = files.decode(data, End, path)
    except DamagedRecordError as error:
        entry.damage.append(error)
        return End(Outcome.FAILED, entry.batch.created, Reason.DAMAGED, f"its record is damaged: {path}")
    if outcome is not Outcome.SUCCEEDED:
        return end
    outputs = {name: Extent(count) for name, count in (data.get("files") or {}).items()}
    workspace = _workspace(run, attempt)
    workspace = replace(workspace, has_files=os.path.isdir(run.absolute(workspace.folder)))
    return replace(end, workspace=workspace, outputs=outputs)


def _workspace(run: RunDir, attempt: Attempt) -> Workspace:
    step = attempt.entry.batch.step
    checkpoint = f"{task_folder('checkpoints', step, attempt.key)}/{attempt.recipe}"
    return locate(run, attempt, Workspace(task_folder("steps", step, attempt.key), checkpoint))


def may_move(workspace: Workspace) -> bool:
    """A folder of format 1 is the only kind that does: it has to give way to the link of a newer result."""
    return workspace.folder.startswith("steps/")


def locate(run: RunDir, attempt: Attempt, workspace: Workspace) -> Workspace:
    if not may_move(workspace):
        return workspace
    displaced = displaced_folder(attempt.entry.batch.step, attempt.key)
    if os.path.isdir(run.absolute(displaced)) or os.path.islink(run.absolute(workspace.folder)):
        return replace(workspace, folder=displaced)
    return workspace


def goes_on_in_place(attempt: Attempt) -> bool:
    """Whether the attempt after this one may take its folder. Its checkpoint may hold that folder's path.

    Format 1 did not record when an attempt's processes were gone, so they are taken to be unless its node failed.
    """
    end, workspace = attempt.end, attempt.workspace
    is_in_place = attempt.entry.format == 1 and workspace is not None and may_move(workspace)
    return is_in_place and end is not None and end.reason is not Reason.NODE_FAILURE


def read_last_plan(run: RunDir) -> LastPlan | None:
    """None for a run that was begun in format 2, or if these records are damaged."""
    try:
        head = files.read(_kept_head(run), _Head) or _read_head(run.head)
        data = files.load(run.plan(head.plan)) if head else None
        if head is None or data is None:
            return None
        plan = decode_plan(data, run.plan(head.plan))
    except DamagedRecordError:
        return None
    return LastPlan(head.redo, plan, {name: step.get("parts", {}) for name, step in data["steps"].items()})


def _kept_head(run: RunDir) -> Path:
    return run.path / "format1.json"


def _read_head(path: Path) -> _Head | None:
    try:
        data = files.load(path)
        return files.decode(data, _Head, path) if data and data["format"] == 1 else None
    except DamagedRecordError:
        return None


def fill_in_provenance(run: RunDir, steps: Mapping[str, Iterable[Entry]]) -> None:
    """Say what each attempt consumed and goes on from, so that whatever was current or under way still is."""
    entries = {name: [entry for entry in own if entry.format == 1] for name, own in steps.items()}
    last = read_last_plan(run) if any(entries.values()) else None
    if last is None:
        return
    histories = {name: attempts_by_key(own) for name, own in entries.items()}
    for name, history in histories.items():
        for key, attempts in history.items():
            _mark_overwritten(attempts, last.redo.get(name, {}).get(key, 0))
    for name, step in last.plan.steps.items():
        for entry in entries.get(name, ()):
            _fill_in_batch(entry, step, last.plan, histories)


def _mark_overwritten(attempts: list[Attempt], redo: int) -> None:
    """An attempt emptied the task's folder as it began, unless it was one of format 2, which had its own."""
    overwritten = False
    for attempt in reversed(attempts):
        if overwritten and _wrote_in_place(attempt):
            attempt.entry.removed.add(attempt.position)
        elif attempt.number <= redo and attempt.succeeded:
            attempt.entry.lost.add(attempt.position)
        overwritten |= _wrote_in_place(attempt) and attempt.outcome is not Outcome.RELEASED


def _wrote_in_place(attempt: Attempt) -> bool:
    step, workspace = attempt.entry.batch.step, attempt.workspace
    places = (task_folder("steps", step, attempt.key), displaced_folder(step, attempt.key))
    return workspace is not None and workspace.folder in places


def _fill_in_batch(
    entry: Entry, step: StepPlan, plan: RunPlan, histories: Mapping[str, Mapping[str, list[Attempt]]]
) -> None:
    def consumed(parent: str, index: int | None) -> Attempt | None:
        if index is None:
            return None
        task = plan.steps[parent].tasks[index]
        history = histories.get(parent, {}).get(task.key, ())
        own = [a for a in history if a.recipe == task.recipe and a.outcome is not Outcome.RELEASED]
        if entry.finished:
            own = [attempt for attempt in own if attempt.succeeded]
        return own[-1] if own else None

    index_of = {task.key: index for index, task in enumerate(step.tasks)}
    indices = [index_of.get(key) for key in entry.batch.keys]
    pins, ids = {}, {}
    for edge in step.edges:
        groups: list[list[int | None]] = [[index] for index in indices]
        group_of = tuple(range(len(indices)))
        if edge.reach is Reach.ALL:
            groups, group_of = [list(range(len(plan.steps[edge.parent].tasks)))], (0,) * len(indices)
        attempts = [[consumed(edge.parent, index) for index in group] for group in groups]
        names = tuple(tuple(attempt.name if attempt else "0.0" for attempt in own) for own in attempts)
        pins[edge.label] = Pins(names, tuple(tuple(index or 0 for index in group) for group in groups), group_of)
        ids[edge.label] = [_combined(own) for own in attempts]
    provenances, continues = [], {}
    for attempt in entry.attempts():
        own_ids = {label: ids[label][pins[label].groups[attempt.position]] for label in pins}
        provenances.append(provenance(attempt.recipe, own_ids))
        history = histories[step.name][attempt.key]
        earlier = [a for a in history if a.number < attempt.number and a.recipe == attempt.recipe and a.has_checkpoint]
        if earlier:
            continues[attempt.key] = Continuation(earlier[-1].name)
        end = attempt.end
        if end and attempt.succeeded:
            entry.ends[attempt.position] = replace(
                end, outputs=dict.fromkeys(step.outputs, Extent(0)) | {**end.outputs}
            )
    entry.batch = replace(
        entry.batch,
        provenances=tuple(provenances),
        parents=pins,
        continues=continues,
        saves=step.checkpoint is not None,
    )


def _combined(attempts: Iterable[Attempt | None]) -> str:
    return combine(attempt.result_id if attempt else "none" for attempt in attempts)


def unchanged_step(last: LastPlan, plan: RunPlan, step: StepPlan, names: Set[str]) -> bool:
    """Whether a step, with the values that its placeholders `names` stand for, is as format 1 last planned it."""

    def definition(own: StepPlan, of: RunPlan) -> object:
        values = {name: of.params[name] for name in names if name in of.params and name not in own.tasks.names}
        due = of.due if {"run.due", "run.date"}.intersection(names) else None
        action = own.action.replace(_COPY_PREFIX, "")
        software = [own.env, list(own.modules), own.container, own.python]
        added = [own.templates, own.in_task_folder, own.tasks.files]
        # More names are taken for secrets now, so both sides are concealed alike.
        return conceal([own.kind, action, own.args, own.inputs, own.outputs, software, values, due, added], {})

    old = last.plan.steps.get(step.name)
    return old is not None and definition(old, last.plan) == definition(step, plan)


def unchanged_code(
    run: RunDir,
    last: LastPlan,
    step: str,
    code: Mapping[str, bytes],
    listed: Iterable[str],
    versions: Mapping[str, str],
) -> bool:
    """Whether the code that format 1 knew of is the same. It had no copy of a script that only a command named."""
    known = last.plan.versions
    if any(known.get(name, version) != version for name, version in versions.items() if name != "hpckit"):
        return False
    copy = last.plan.steps[step].code
    if copy is None:
        return not list(listed)
    folder = run.code(copy)
    old = {
        str(file.relative_to(folder)): file for file in folder.rglob("*") if file.is_file() and not file.is_symlink()
    }
    is_same = all(old[name].read_bytes() == content for name, content in code.items() if name in old)
    return bool(old) and is_same and old.keys() >= set(listed)


def unchanged_task(last: LastPlan, step: str, index: int, inputs: list[str], used_index: int | None) -> bool:
    """Whether a task's fingerprint is the same with these stamps of its inputs, and its index if it uses that."""
    old = last.plan.steps[step]
    task = old.tasks[index]
    common = digest({name: value for name, value in last.parts[step].items() if name != "an input"})
    relatives = (last.plan.steps[name] for name in old.parents if last.plan.steps[name].family == old.family)
    # Parents of the same sweep counted task by task, unless they were only waited for.
    per_task = [parent.tasks[index].recipe for parent in relatives if old.family]
    candidates = (per_task[:count] for count in range(len(per_task) + 1))
    counted = False if used_index is None else used_index
    return any(task.recipe == digest([common, task.params, inputs, own, counted]) for own in candidates)


def stamp(location: str) -> str:
    """An input's digest as format 1 made it."""
    from hpckit.records import stamps

    try:
        return stamps.stamp(location, coarse=True, follow_links=False)
    except FileNotFoundError:
        return "absent"
