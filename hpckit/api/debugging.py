"""Runs one task on the caller's terminal, or a shell beside one that is running. Neither changes the run."""

from __future__ import annotations

import os
import socket
import subprocess
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from hpckit.backends import open_backend
from hpckit.backends.base import JobRequest
from hpckit.backends.slurm import terminal
from hpckit.backends.slurm.client import SlurmBackend
from hpckit.backends.slurm.commands import clean_environment
from hpckit.engine.observe import check_owner
from hpckit.engine.state import RunState
from hpckit.engine.task import State, TaskState
from hpckit.model.errors import InputError, UnreachableError
from hpckit.model.secrets import unstored_credential
from hpckit.model.where import Where
from hpckit.node.children import shell_code
from hpckit.planning.directives import directives
from hpckit.planning.fit import fit
from hpckit.planning.place import Placement
from hpckit.records import files, ledger, results
from hpckit.records.attempt import End, Workspace
from hpckit.records.groups import is_inner, slurm_id
from hpckit.records.layout import Mark, RunDir
from hpckit.records.plan import RunPlan, StepPlan
from hpckit.runtime import live_code, sandbox
from hpckit.runtime.debug import BATCH
from hpckit.runtime.recall import choose_task
from hpckit.views.account import title
from hpckit.views.text import printable


@dataclass(frozen=True)
class Options:
    """`Run.debug` describes each."""

    shell: bool = False
    here: bool = False
    as_submitted: bool = False
    checkpoint: bool = False


@dataclass(frozen=True)
class Debugged:
    """What came of `Run.debug`.

    Args:
        exit_code: the task's.
        folder: the scratch folder, which is the caller's to delete. None if the task left no file there.
        outputs: those that were written, by name.
        value: the task's value, if it succeeded.

    Example:
        tried = run.debug("fit", 2)
        print(tried.exit_code, tried.value)
    """

    exit_code: int
    folder: Path | None
    outputs: Mapping[str, Path]
    value: Any = None


def debug(state: RunState, name: str, index: int | None, options: Options, secrets: Mapping[str, str]) -> Debugged:
    check_owner(state.records)
    task, step = choose_task(state, name, index, State.FAILED), state.plan.steps[name]
    if step.is_fed:
        raise InputError("an executor's call cannot be run apart", "Call the function yourself, in your own Python.")
    if step.is_standing:
        raise InputError("a cluster has no task to debug", "Use --attach for a shell on its first node.", name)
    sandbox.check_parents(state, name, task)
    _check_secrets(state.plan, step, secrets)
    saved = _checkpoint(task, options)
    plan = _plan_here(state.plan, step) if options.here else state.plan
    site, variant = open_backend(plan.backend, plan.profile, None).site(), step.variants[task.task.variant]
    sized = fit(variant.needs, variant.launch, site, Where(keys=("steps", name, "resources")))

    folder = sandbox.new_folder(state.run, name, task.index)
    try:
        sandbox.fill_folder(folder, state, plan, name, task, sized.shape)
        _say(f"debugging {title(name, task.index, task.task.params)} in {folder.path}")
        if step.code:
            live_code.lay_out(state.run, plan, step, folder.code(step.code), is_live=not options.as_submitted)
            _say(_describe_code(state, step, options))
        if saved:
            sandbox.copy_checkpoint(folder, state.run, saved)
        if options.shell:
            _say("in this shell, `task` runs the task")
        command = _runtime(plan, "shell" if options.shell else "debug", folder, name)
        if plan.backend == "local":
            code = _run(command, {**os.environ, **secrets, "HPCKIT_LOCAL_JOB": "debug.0"})
        else:
            request = JobRequest(f"{plan.name}.{name}.debug", (), directives(sized, Placement(), site))
            launcher = terminal.in_new_job(request.name, request.directives)
            code = _run([*launcher, *command], {**_allocation_environment(request), **secrets})
        outputs, value = sandbox.outputs_in(folder, plan, name, task.index), _value(folder, name)
    finally:
        is_gone = sandbox.remove_if_unused(folder)
    if is_gone:
        return Debugged(code, None, {}, value)
    return Debugged(code, folder.path, outputs, value)


def attach(state: RunState, name: str, index: int | None, secrets: Mapping[str, str]) -> int:
    check_owner(state.records)
    task, plan = choose_task(state, name, index, State.RUNNING), state.plan
    attempt, label = task.live, title(name, task.index, task.task.params)
    start = ledger.read_start(state.run, attempt) if attempt else None
    if attempt is None or start is None:
        cause = f"{printable(label)} is not running: its state is {task.state}"
        raise InputError(cause, "Leave out --attach to run it in a scratch folder.", "--attach")
    _check_secrets(plan, plan.steps[name], secrets)
    node = start.nodes[0]
    command = _runtime(plan, "attach", state.run, name, attempt.number, attempt.position)
    if not plan.on_nodes and node != socket.gethostname():
        raise InputError(f"{printable(label)} runs on {node}", "Attach to it on that machine.", "--attach")
    _say(f"a shell beside {label} on {node}; its folder is the real one, and leaving the shell does not stop it")
    if plan.backend == "local":
        return _run(command, {**os.environ, **secrets})
    array = attempt.entry.job or ""
    is_array = attempt.entry.batch.jobs > 1 and not is_inner(array)
    job = SlurmBackend(plan.profile).own_id(slurm_id(array), start.job if is_array else None)
    env, cluster = {**clean_environment(), **secrets}, array.partition(";")[2]
    if cluster:
        env["SLURM_CLUSTERS"] = cluster
    return _run([*terminal.in_running_job(job, node), *command], env)


def _check_secrets(plan: RunPlan, step: StepPlan, given: Mapping[str, str]) -> None:
    """Before any wait for a node."""
    for marker in step.secrets:
        if marker in plan.secrets:
            plan.secrets[marker].read()
        elif marker not in given and marker not in os.environ:
            remedy = f"Export it as {marker}, or declare it as a param of type secret."
            raise InputError(unstored_credential().cause, remedy, f"the step {step.name}")


def _checkpoint(task: TaskState, options: Options) -> Workspace | None:
    saved = sandbox.last_checkpoint(task)
    if options.checkpoint and saved is None:
        raise InputError(f"task {task.index} has no checkpoint", "Leave the option out.", "--checkpoint")
    if saved and not options.checkpoint:
        _say("it starts anew; --checkpoint starts it from a copy of its checkpoint")
        return None
    return saved


def _plan_here(plan: RunPlan, step: StepPlan) -> RunPlan:
    """A local task does not load the site's modules by itself."""
    if plan.backend == "local":
        return plan
    step = replace(step, modules=(*plan.profile.modules, *step.modules))
    return replace(plan.with_step(step), backend="local")


def _describe_code(state: RunState, step: StepPlan, options: Options) -> str:
    edited = ", ".join(file.name for file in live_code.code_files(state.run, state.plan, step) if file.is_edited)
    if options.as_submitted and edited:
        return f"it runs the run's copy of the code, without your edits to {edited}"
    if options.as_submitted:
        return "it runs the run's copy of the code"
    if edited:
        return f"it runs your code as it is now, with the edits to {edited}; --as-submitted runs the run's copy"
    return "it runs your code as it is now, which is as it was submitted"


def _runtime(plan: RunPlan, role: str, run: RunDir, *rest: object) -> list[str]:
    return [plan.python, "-P", "-m", "hpckit.runtime", role, str(run.path), *map(str, rest)]


def _allocation_environment(request: JobRequest) -> dict[str, str]:
    """The defaults that a site sets for sbatch are to hold for salloc too."""
    env = {name: value for name, value in clean_environment(request).items() if not name.startswith("SALLOC_")}
    defaults = {name: value for name, value in env.items() if name.startswith("SBATCH_")}
    return env | {name.replace("SBATCH_", "SALLOC_"): value for name, value in defaults.items()}


def _run(command: Sequence[str], env: Mapping[str, str]) -> int:
    sys.stdout.flush()
    try:
        child = subprocess.Popen(command, env=env)
    except OSError as error:
        remedy = "Run this where the run was submitted."
        raise UnreachableError(f"cannot run {command[0]}: {error.strerror}", remedy) from None
    while True:
        try:
            return shell_code(child.wait())
        except KeyboardInterrupt:
            continue  # Ctrl-C reaches the child as well, and a debugger or a shell goes on after it


def _value(folder: RunDir, step: str) -> Any:
    end = files.read_intact(folder.batch(step, BATCH).mark(0, Mark.END), End)
    return results.read_value(folder, end) if end else None


def _say(text: str) -> None:
    print(f"hpckit: {printable(text)}", file=sys.stderr, flush=True)
