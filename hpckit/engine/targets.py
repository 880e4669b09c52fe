"""Checks the paths under `publish` before any work is done for them."""

from __future__ import annotations

import os
from collections.abc import Callable

from hpckit.engine.changes import Changes
from hpckit.engine.publishing import path_digest, publications
from hpckit.engine.state import RunState
from hpckit.model.where import Where
from hpckit.planning.checks import Sample, publish_targets
from hpckit.records import published


def check_targets(state: RunState, where: Callable[[str], Where], changes: Changes) -> None:
    """Adds to `changes` what is published again, since it is gone or replaced or was refused, and what is not."""
    notes = state.records.published
    current = {own.target: own.name for own in publications(state) if own.name in notes}
    owners: dict[str, str] = {}
    for name, step in state.plan.steps.items():
        for target, at in publish_targets(Sample(state.run, state.plan, step, where(name))):
            if owners.setdefault(target, name) != name:
                raise at.error(f"the step {owners[target]} publishes {target} too", "Give each a path of its own.")
            if target not in current and name not in state.head.held and published.is_foreign(state.run, target):
                cause = f"{target} exists, and hpckit did not put it there or it was edited since"
                raise at.error(cause, "Move it away, or publish to another path.")
    gone = {target: note for target, note in current.items() if published.is_outdated(state.run, note, target)}
    changes.republished = [*gone.values(), *(note for note in notes if note.endswith(published.REFUSED))]
    changes.kept_edits = [target for target in current if published.is_foreign(state.run, target)]
    ours = {note.partition(".")[0] for note in notes}
    new = [
        target
        for target in owners
        if owners[target] not in state.head.held and path_digest(state.plan, target) not in ours
    ]
    changes.overwritten = [target for target in (*gone, *new) if os.path.isfile(target)]
