"""Gathers the account of one task from a run's records. It writes nothing."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from hpckit.engine.state import RunState
from hpckit.engine.task import State, TaskState
from hpckit.model.errors import InputError
from hpckit.model.secrets import conceal
from hpckit.model.shell import fill_command
from hpckit.model.template import AS_FILE, Lookup, as_text, fill, fill_text
from hpckit.planning.scope import Scope
from hpckit.records import ledger
from hpckit.records.entry import Attempt, attempts_by_key
from hpckit.records.groups import is_inner, slurm_id
from hpckit.records.layout import RunDir
from hpckit.records.logs import log_of
from hpckit.runtime import recall
from hpckit.runtime.live_code import code_files
from hpckit.runtime.recall import NotKnownError, Recalled
from hpckit.views.account import Account, AttemptAccount, CodeAccount, ParentAccount, SoftwareAccount
from hpckit.views.functions import Functions
from hpckit.views.origin import Origin
from hpckit.views.status import explain

#: The state of an attempt that is not the task's present one.
REPLACED = "replaced"


def account_of_task(state: RunState, step: str, task: TaskState) -> Account:
    if task.latest:
        return _account(state, recall.recall_attempt(state, task.latest), task, task.latest)
    return _account(state, recall.recall_task(state, step, task), task, None)


def account_of_file(state: RunState, origin: Origin) -> Account:
    if origin.attempt:
        task = recall.task_of(state, origin.attempt)
        account = _account(state, recall.recall_attempt(state, origin.attempt), task, origin.attempt)
    else:
        assert origin.task is not None
        account = account_of_task(state, origin.step, origin.task)
    holders = (name for name, path in account.outputs.items() if Path(origin.path).is_relative_to(path))
    notes = []
    if not os.path.lexists(origin.path):
        notes.append("there is no such file now")
    if origin.is_edited_copy:
        notes.append("the published copy was changed after hpckit put it there")
    output = origin.output or next(holders, None)
    return replace(account, path=origin.path, output=output, notes=[*notes, *account.notes])


def _account(state: RunState, recalled: Recalled, task: TaskState | None, attempt: Attempt | None) -> Account:
    scope, step = recalled.scope, recalled.scope.step
    unknown: dict[str, None] = {}
    lookup = partial(_look_up, scope, attempt, unknown)
    key = step.key_of(scope.index)
    history = attempts_by_key(state.records.ledger(step.name).entries.values()).get(key, [])
    attempts = {own: _attempt(state, own, task, step.repeat is not None) for own in history}
    standing, message = _standing(state, step.name, task, attempt)
    account = Account(
        run=state.run.name,
        step=step.name,
        index=scope.index,
        params=Functions(state).params(step.name, scope.index) if step.is_fed else dict(scope.params),
        state=standing,
        message=message,
        directory=scope.directory if step.in_task_folder else str(scope.home),
        command=_command(step.action, lookup) if step.kind == "run" else None,
        call=fill_text(step.action, lookup) if step.kind == "call" else None,
        stage=fill_text(step.action, lookup) if step.kind == "stage" else None,
        args=fill(conceal(step.args, {}), lookup),
        inputs={name: lookup(f"inputs.{name}") for name in step.inputs},
        parents=_parents(state, recalled),
        outputs={name: lookup(f"outputs.{name}") for name in step.outputs},
        published={name: scope.published(name) for name in step.publish},
        value=_value(state.run, attempt),
        code=_code(scope),
        software=_software(scope, attempt, lookup),
        attempt=attempts[attempt] if attempt else None,
        attempts=list(attempts.values()),
    )
    return replace(account, notes=_notes(account, scope, attempt, list(unknown)))


def _standing(state: RunState, step: str, task: TaskState | None, attempt: Attempt | None) -> tuple[str, str]:
    if task is None:
        return REPLACED, "the workflow has this task no longer"
    if attempt is None or attempt == task.latest:
        if task.state is State.SUCCEEDED:
            return task.state.value, ""
        return task.state.value, explain(state, state.plan.steps[step], task)
    if attempt in task.rounds:
        return State.SUCCEEDED.value, "this is an earlier round of its loop"
    return REPLACED, f"this is an earlier attempt, and the task's state is now {task.state}"


def _look_up(scope: Scope, attempt: Attempt | None, unknown: dict[str, None], name: str) -> Any:
    """Adds to `unknown` each placeholder that has no value, and gives that as it was written."""
    if name.endswith(AS_FILE):
        name = name.removesuffix(AS_FILE)
        if attempt and attempt.started:
            return str(attempt.entry.dir.mark(attempt.position, f"{name}.txt"))
        name += " | file"
    elif name != "task.checkpoint" or scope.checkpoint:
        with contextlib.suppress(NotKnownError, InputError):
            if name in scope.plan.params and name not in scope.params:
                # A run of format 1 may hold a param that is taken for a credential only now.
                return conceal(scope(name), {}, name)
            return scope(name)
    written = f"{{{{ {name} }}}}"
    unknown[written] = None
    return written


def _command(action: str, lookup: Lookup) -> str:
    try:
        return fill_command(action, lookup, readable=True).rstrip()
    except InputError:
        return fill_text(action, lookup).rstrip()  # a value that its place in the command cannot take


def _value(run: RunDir, attempt: Attempt | None) -> Any:
    try:
        return recall.value_of(run, attempt)
    except NotKnownError:
        return None


def _attempt(state: RunState, attempt: Attempt, task: TaskState | None, is_loop: bool) -> AttemptAccount:
    batch, end, workspace = attempt.entry.batch, attempt.end, attempt.workspace
    run, worker = recall.find_original(state.run, attempt) or (state.run, attempt)
    start = ledger.read_start(run, worker) if worker.started else None
    outcome = State.RUNNING.value if attempt.started else State.PENDING.value
    message = ""
    if end:
        outcome, message = end.outcome.value, end.message
    if end and end.input_changed:
        message = "an input was edited between the plan and this attempt, so the next submit runs it again"
    if attempt.entry.void and attempt.entry.receipt:
        message = f"it was not submitted: {attempt.entry.receipt.problem}"
    elif attempt.succeeded and attempt.removed:
        message = "its files were deleted since"
    elif attempt.succeeded and not attempt.has_result and attempt.freed:
        message = "it was made anew, since a task needed its temporary output"
    elif attempt.succeeded and not attempt.has_result and not message:
        message = "its result was lost or damaged since"
    return AttemptAccount(
        name=attempt.name,
        outcome=outcome,
        reason=end.reason.value if end else "",
        message=message,
        round=recall.round_of(attempt, task) if is_loop else None,
        is_up_to_date=task is not None and attempt in task.own,
        job=_job(worker, start.job if start else None),
        nodes=list(start.nodes) if start else [],
        started=start.time if start else None,
        ended=end.time if end and end.time else None,
        folder=state.run.absolute(workspace.folder) if workspace else None,
        log=_log(worker),
        reused_from=batch.reused[attempt.position].run if batch.reused else None,
    )


def _job(attempt: Attempt, index: int | None) -> str | None:
    """With its index in an array, as sacct takes it."""
    job = attempt.entry.job
    if job and is_inner(job):
        return slurm_id(job)
    if job is None or index is None or attempt.entry.batch.jobs == 1:
        return job
    number, separator, cluster = job.partition(";")
    return f"{number}_{index}{separator}{cluster}"


def _log(attempt: Attempt) -> str | None:
    log = log_of(attempt)
    return str(log.path) if log else None


def _parents(state: RunState, recalled: Recalled) -> list[ParentAccount]:
    scope, found = recalled.scope, {}
    for edge in scope.step.edges:
        current = {own for task in state.tasks.get(edge.parent, ()) for own in (task.source, *task.rounds)}
        for consumed in recalled.parents.get(edge.label, ()):
            found[edge.parent, consumed.index] = ParentAccount(
                step=edge.parent,
                index=consumed.index,
                params=scope.plan.steps[edge.parent].tasks.params(consumed.index),
                attempt=consumed.attempt.name if consumed.attempt else None,
                folder=recall.result_of(state.run, edge.parent, consumed).folder,
                is_current=consumed.attempt is None or consumed.attempt in current,
            )
    return list(found.values())


def _code(scope: Scope) -> CodeAccount:
    files = [file for file in code_files(scope.run, scope.plan, scope.step) if not file.is_added]
    return CodeAccount(
        copy=str(scope.run.code(scope.step.code)) if scope.step.code else None,
        files=[file.name for file in files],
        edited=[file.name for file in files if file.is_edited],
        commit=scope.plan.commit,
    )


def _software(scope: Scope, attempt: Attempt | None, lookup: Lookup) -> SoftwareAccount:
    plan, step = scope.plan, scope.step
    modules = [fill_text(module, lookup) for module in step.modules]
    if plan.backend != "local":
        modules[:0] = plan.profile.modules
    python, versions = plan.python, dict(plan.versions)
    if step.has_own_interpreter:
        python = fill_text(step.python or "python3", lookup)
        versions = {name: version for name, version in versions.items() if name == "hpckit"}
    if attempt and attempt.end and attempt.end.python:
        versions["python"] = attempt.end.python
    env: Mapping[str, str] = conceal(step.env, {})
    return SoftwareAccount(
        python=python,
        modules=" ".join(modules).split(),
        container=fill_text(step.container or "", lookup) or None,
        env={name: as_text(fill(template, lookup)) for name, template in env.items()},
        versions=versions,
        conda=fill_text(step.conda or "", lookup) or None,
    )


def _notes(account: Account, scope: Scope, attempt: Attempt | None, unknown: list[str]) -> list[str]:
    notes = []
    if unknown:
        notes.append(f"not known, and left as written: {', '.join(unknown)}")
    if attempt and attempt.freed:
        notes.append(f"temporary, and deleted since: {', '.join(sorted(attempt.freed))}")
    started = account.attempt.started if account.attempt else None
    for name, value in account.inputs.items():
        paths = value if isinstance(value, list) else [value]
        if started and name not in scope.step.templates and any(_is_newer(path, started) for path in paths):
            notes.append(f"the input {name} was changed after this attempt began")
    for marker in scope.step.secrets:
        source = scope.plan.secrets.get(marker)
        notes.append(f"{marker} stands for {f'the secret {source.name}' if source else 'a credential'}")
    return notes


def _is_newer(path: object, time: float) -> bool:
    return isinstance(path, str) and os.path.isfile(path) and os.path.getmtime(path) > time
