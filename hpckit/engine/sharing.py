"""Takes other runs' results by hard link.

Each run has names of its own for the files, so removing one harms no other.
"""

from __future__ import annotations

import os
import shutil
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from hpckit.engine.inspection import inspect
from hpckit.engine.reuse import Hit, rebased
from hpckit.engine.state import RunState
from hpckit.planning.scope import Scope
from hpckit.records import files, ledger, results
from hpckit.records.attempt import Workspace
from hpckit.records.batch import Batch, Reused
from hpckit.records.entry import Entry
from hpckit.records.layout import new_workspace
from hpckit.records.plan import StepPlan


def reused_entry(state: RunState, step: StepPlan, hits: Sequence[Hit], token: str) -> Entry:
    """The batch that gives these tasks their results. It needs no job."""
    reused = []
    for hit in hits:
        offer = hit.offer
        own = _workspace(step, hit, token)
        own = replace(own, has_files=offer.workspace.has_files, has_checkpoint=offer.workspace.has_checkpoint)
        value = rebased(offer.end.value, offer.folder, state.run.absolute(own.folder))
        end = replace(offer.end, workspace=own, value=value)
        reused.append(
            Reused(offer.run.name, offer.attempt.result_id, end, offer.gpu_hours, tuple(sorted(offer.attempt.freed)))
        )
    batch = Batch(
        step=step.name,
        number=state.records.next_number(step.name),
        token=token,
        revision=state.head.revision,
        plan=state.head.plan,
        step_recipe=step.recipe.digest,
        indices=tuple(hit.task.index for hit in hits),
        keys=tuple(hit.task.task.key for hit in hits),
        recipes=tuple(hit.task.task.recipe for hit in hits),
        provenances=tuple(hit.offer.attempt.provenance for hit in hits),
        shape=hits[0].offer.attempt.entry.batch.shape,
        reused=tuple(reused),
        jobs=0,
        created=state.head.submitted,
    )
    ends = {position: own.end for position, own in enumerate(reused)}
    return Entry(state.run.batch(step.name, batch.number), batch, ends=ends)


def take(state: RunState, step: StepPlan, hits: Sequence[Hit]) -> bool:
    """Link the files, and then record the results with one claim. Gives False if all have gone meanwhile."""
    run, token = state.run, state.run.new_token()
    linked = [hit for hit in hits if _link(state, step, hit, _workspace(step, hit, token))]
    if not linked:
        return False
    batch = reused_entry(state, step, linked, token).batch
    number = max(ledger.read_step(run, step.name).last_number, state.head.last_discounted(step.name))
    while True:
        number += 1
        run.make(run.batch(step.name, number).path)
        if files.claim(run.batch(step.name, number).record, replace(batch, number=number)):
            return True


def _workspace(step: StepPlan, hit: Hit, token: str) -> Workspace:
    label = f"reused{len(hit.task.rounds)}" if step.repeat else "reused"
    return new_workspace(step.name, hit.task.task.key, label, token)


def _link(state: RunState, step: StepPlan, hit: Hit, own: Workspace) -> bool:
    run, offer = state.run, hit.offer
    pairs = [(offer.workspace.folder, own.folder)] if offer.workspace.has_files else []
    if offer.workspace.has_checkpoint and results.has_checkpoint(offer.run, offer.workspace):
        pairs.append((offer.workspace.checkpoint, own.checkpoint))
    try:
        for theirs, ours in pairs:
            run.make(Path(run.absolute(ours)).parent)
            shutil.copytree(offer.run.absolute(theirs), run.absolute(ours), symlinks=True, copy_function=_link_file)
        is_whole = not any(
            inspect(Scope(run, state.plan, step, hit.task.index, run.absolute(own.folder)), offer.standing)
        )
    except OSError:
        is_whole = False
    if not is_whole:
        results.delete_workspace(run, own)
    return is_whole


def _link_file(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except OSError:
        shutil.copy2(source, target)  # links are refused across filesystems and project quotas
