"""What the user should know of a plan before walking away."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Iterator

from hpckit.engine import retention
from hpckit.engine.prepare import Proposal
from hpckit.engine.resuming import describe_checkpoint
from hpckit.engine.secrets import missing_secret
from hpckit.engine.state import RunState
from hpckit.engine.task import State, TaskState
from hpckit.model.accounting import Cap
from hpckit.model.dask_options import UCX_WARNING
from hpckit.model.params import is_url
from hpckit.model.secrets import markers_in
from hpckit.model.units import plural
from hpckit.planning.kernels import device_note
from hpckit.planning.packing import SHORT
from hpckit.planning.scope import Scope

#: From so many short steps in a row, a group is suggested.
LONG_CHAIN = 3
#: A retry looks at the inputs of so many of a step's failed tasks.
MAX_RESTAMPED = 20


def plan_notes(plan: Proposal) -> list[str]:
    notes = (*_on_jobs(plan), *_on_results(plan), *_on_checkpoints(plan), *_on_the_unseen(plan), *_on_params(plan))
    return list(dict.fromkeys(notes))


def _on_jobs(plan: Proposal) -> Iterator[str]:
    state = plan.state
    if plan.helperless:
        yield f"{plan.helperless}, so a retry may wait for the next `hpckit wait`, `submit` or `tick`"
    counted: Counter[Cap] = Counter()
    for job in (job for job in plan.jobs if not job.group):
        counted.update(dict.fromkeys(job.pack.fit.caps, job.pack.jobs))
    tightest = min((cap for cap, jobs in counted.items() if jobs >= cap.limit), key=lambda cap: cap.limit, default=None)
    if tightest:
        yield f"{tightest}; the rest follow as these end"
    chain = _chain_of_short_steps(plan)
    if len(chain) >= LONG_CHAIN:
        yield f"{', '.join(chain)} are short, and each waits in the queue; with `group` or --together they wait once"
    failed = sum(task.size for task in state.all_tasks() if task.state is State.FAILED)
    if failed:
        yield f"{plural(failed, 'task')} failed; `hpckit retry {state.run.name}` runs such tasks again"
    for job in plan.jobs:
        step = state.plan.steps[job.step]
        index = job.pack.indices[0]
        note = device_note(job.pack.fit, Scope(state.run, state.plan, step, index)) if index < len(step.tasks) else None
        if note:
            yield note
        if job.batch.shape.launch == "dask" and state.plan.profile.dask_protocol == "ucx":
            yield UCX_WARNING


def _chain_of_short_steps(plan: Proposal) -> list[str]:
    """The longest one, of steps that have a job of one node each."""
    chains: dict[str, list[str]] = {}
    for job in plan.jobs if plan.site.backend != "local" else ():
        time = job.pack.fit.needs.time
        if time and time <= SHORT and not job.group and job.pack.jobs == job.batch.shape.nodes == 1:
            before = (chains.get(parent, []) for parent in plan.state.plan.steps[job.step].parents)
            chains[job.step] = [*max(before, key=len, default=[]), job.step]
    return max(chains.values(), key=len, default=[])


def _on_results(plan: Proposal) -> Iterator[str]:
    damage = plan.state.records.all_damage()
    if damage:
        others = f", and {len(damage) - 1:,} more" if len(damage) > 1 else ""
        yield f"{damage[0].place}: {damage[0].cause}{others}"
    for name, findings in plan.changes.edited.items():
        yield f"{name}: {findings[0]}; it is kept, but nothing runs again for that, and no other run reuses it"
    for name, tasks in plan.state.tasks.items():
        if _predates_a_parent(plan.state, name):
            yield f"{name} was made before a step that it waits for last ran; edit its `version` to make it again"
        if any(_lacks_its_link(plan.state, name, task) for task in tasks if name not in plan.changes.hits):
            yield f"steps/{name} lacks a link, which is put back; to rerun a task, delete its output"
    for paths, what in (
        (plan.changes.overwritten, "published by another run, and will be replaced"),
        (plan.changes.kept_edits, "edited since it was published, and is left as it is"),
    ):
        if paths:
            yield f"{paths[0]}{f' and {len(paths) - 1:,} more' if len(paths) > 1 else ''}: {what}"
    yield from temporaries_at_risk(plan.state)
    offered = [hit for hits in plan.changes.offered.values() for hit in hits]
    if offered:
        results, source = plural(len(offered), "identical result"), offered[0].offer.run.name
        yield f"`reuse: true` or --reuse would take {results} or more from other runs, such as {source}"


def edits_since_submit(state: RunState) -> Iterator[str]:
    """Of the code and the inputs of the tasks that have failed. A retry keeps their recipes as they were."""
    from hpckit.runtime.inputs import is_input_edited
    from hpckit.runtime.live_code import code_files

    for name, step in state.plan.steps.items():
        failed = [task for task in state.tasks[name] if task.state is State.FAILED]
        if not failed:
            continue
        edited = [file.name for file in code_files(state.run, state.plan, step) if file.is_edited]
        if edited:
            yield f"{edited[0]} was edited, but a retry runs {name} as it was submitted; `submit` takes the edit"
        for task in failed[:MAX_RESTAMPED]:
            scope = Scope(state.run, state.plan, step, task.index)
            if task.latest and is_input_edited(scope, task.latest.entry.batch.revision):
                yield f"an input of {name} was edited, so after this retry the next `submit` runs it once more"
                break


def temporaries_at_risk(state: RunState) -> Iterator[str]:
    for name, step in state.plan.steps.items():
        waiting = (task for task in state.tasks[name] if task.is_undecided) if step.reads else ()
        groups = {group for task in waiting for group in task.needs}
        for parent in {group.edge.parent for group in groups}:
            read = {own.removeprefix(f"{parent}.") for own in step.reads}
            tasks = {task for group in groups if group.edge.parent == parent for task in group.tasks}
            count = sum(1 for task in tasks if task.result and not read.isdisjoint(task.result.freed))
            if count:
                remade = f"{plural(count, 'task')} of {parent}"
                yield f"if {name} has to run, so do {remade}, whose temporary output is deleted"


def _predates_a_parent(state: RunState, name: str) -> bool:
    """Run format 1 let a task keep its result when a parent ran again, and the upgrade runs nothing unasked."""
    old = [task for task in state.tasks[name] if task.result and task.result.entry.format == 1]
    groups = {group for task in old for group in task.needs}
    latest = {group: max(map(_ended, group.tasks), default=0.0) for group in groups}
    return any(_ended(task) < latest[group] for task in old for group in task.needs)


def _ended(task: TaskState) -> float:
    return task.success.time if task.success else 0.0


def _lacks_its_link(state: RunState, step: str, task: TaskState) -> bool:
    workspace = task.result.workspace if task.result else None
    return workspace is not None and workspace.has_files and state.records.links.get((step, task.task.key)) is None


def _on_checkpoints(plan: Proposal) -> Iterator[str]:
    for name, sources in plan.changes.resumed.items():
        chosen = {source.number: describe_checkpoint(source) for source in sources}
        yield f"{name} resumes from {', '.join(list(chosen.values())[:3])}; `--resume {name}@N` chooses another"
    for name, run in plan.changes.passed_over.items():
        if any(task.due for task in plan.state.tasks[name]):
            yield (
                f"{name}: the result in {run.name} went on from another recipe's checkpoint, so it is not reused;"
                " to keep it, submit under that run's --label"
            )
    for name, tasks in plan.state.tasks.items():
        count = sum(map(_starts_anew_beside_a_checkpoint, tasks))
        if count:
            yield (
                f"{name}: {plural(count, 'checkpoint')} of an earlier recipe set aside, so the work starts anew;"
                f" submit with `--resume {name}` to go on from there"
            )


def _starts_anew_beside_a_checkpoint(task: TaskState) -> bool:
    if not task.due or task.awaits_resume or any(attempt.has_checkpoint for attempt in task.own):
        return False
    return bool(retention.set_aside_checkpoints(task))


def _on_the_unseen(plan: Proposal) -> Iterator[str]:
    for name, step in plan.state.plan.steps.items():
        yield from (f"{name}: {sentence}" for sentence in (*step.notes, *step.unseen))
        unpinned = [module for module in " ".join(step.modules).split() if "/" not in module and "{" not in module]
        if unpinned and "}}" not in unpinned:
            yield f"{name}: a new default version of the module {unpinned[0]} is not seen; write {unpinned[0]}/VERSION"
        if step.container and is_url(step.container) and "@sha256:" not in step.container:
            yield f"{name}: a new image under {step.container} is not seen; name its digest, or pull it into a file"
    if plan.unanswered:
        others = f" and {len(plan.unanswered) - 1:,} more" if len(plan.unanswered) > 1 else ""
        yield f"the server did not say whether {plan.unanswered[0]}{others} changed; if so, edit the step's `version`"


def _on_params(plan: Proposal) -> Iterator[str]:
    state = plan.state
    for name, value in state.plan.params.items():
        if name in plan.paths and value and not is_url(value) and not os.path.exists(value):
            yield f"the param {name} is {value}, which does not exist yet"
        if isinstance(value, str) and value in plan.secrets:
            yield f"by its name the param {name} is a credential: it is not stored, and a change reruns nothing"
    for name, step in state.plan.steps.items():
        error = missing_secret(state, name, plan.secrets)
        if error:
            yield f"{name} cannot be submitted from here: {error.cause}"
        if plan.secrets.keys() & set(markers_in(step.secrets)):
            yield f"{name} holds a credential, which `retry` cannot pass on; a param of type secret is read anew"
