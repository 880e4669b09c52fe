"""Checks that a job would get its secrets, before one is spent on finding out."""

from __future__ import annotations

import os
from collections.abc import Mapping

from hpckit.engine.state import RunState
from hpckit.engine.task import State
from hpckit.model.errors import InputError
from hpckit.model.secrets import unstored_credential


class MissingSecretError(InputError):
    """Tasks are due that need a secret which this process cannot pass on."""


def missing_secret(state: RunState, step: str, given: Mapping[str, str]) -> MissingSecretError | None:
    """Why this process cannot submit the step's due tasks. `given` are the credentials that `submit` was given."""
    markers = state.plan.steps[step].secrets
    waiting = state.unexpanded.get(step)
    is_to_come = waiting is not None and waiting.state is State.PENDING
    if not markers or not (is_to_come or any(task.due or task.is_undecided for task in state.tasks[step])):
        return None
    try:
        for marker in markers:
            if marker in state.plan.secrets:
                state.plan.secrets[marker].read()
            elif marker not in given and marker not in os.environ:
                raise unstored_credential()
    except InputError as error:
        return MissingSecretError(error.cause, error.remedy, error.place or f"the step {step}")
    return None
