"""The side of `hpckit debug` that runs on the task's node.

A debugged task has a scratch folder that is laid out as a run with one attempt, so every role plays as it does in a
job. Only its parents' results are read from the real run.
"""

from __future__ import annotations

import os
import shlex
import signal
import sys
import time
from dataclasses import replace
from functools import partial
from typing import Any, NoReturn

from hpckit.backends import open_backend
from hpckit.backends.allocation import current_allocation
from hpckit.model.errors import HpckitError
from hpckit.model.secrets import reveal
from hpckit.model.template import AS_FILE
from hpckit.node.binding import Share, apply_binding, assume_gpus
from hpckit.node.children import wait_for
from hpckit.node.signals import fork
from hpckit.records import files
from hpckit.records.attempt import Workspace
from hpckit.records.layout import Mark, RunDir
from hpckit.runtime import attempt, roles, scratch, software
from hpckit.runtime.job import describe_start
from hpckit.runtime.secrets import load_secrets
from hpckit.runtime.task import PAUSED, Task
from hpckit.runtime.transfers import check_stores

#: The attempt's folders in the scratch folder, and the number of its batch there.
WORKSPACE = Workspace("task", "checkpoint")
BATCH = 1


def run_debugged(folder: RunDir, step: str, with_shell: bool) -> int:
    """Carry out the one attempt of a scratch folder, and give its exit code."""
    task = _begin(Task.open(folder, step, BATCH))
    shape = task.batch.shape
    assume_gpus(shape, task.plan.profile)
    if shape.launch == "single":
        apply_binding(Share(0, 1, shape.cpus), together=False)
    load_secrets(task.plan, task.step)
    check_stores(task, set())
    task.dir.training.mkdir(exist_ok=True)
    attempt.make_folders(task)
    # Ctrl-C reaches the task as well, and a debugger or a shell goes on after it.
    signal.signal(signal.SIGINT, lambda *_: None)
    try:
        code = wait_for(fork(partial(_play, task, with_shell)))
    finally:
        if task.step.scratch:
            scratch.clear(task, current_allocation().nodes)
    if code or with_shell:
        return code
    if task.mark(Mark.FAULT).exists():
        return PAUSED  # only ranks that paused leave a fault and exit with 0
    for path in task.scope.outputs().values():
        if not os.path.exists(path):
            raise HpckitError(f"it ended well, but did not write its output {path}")
    files.publish(task.mark(Mark.END), attempt.success(task), sync=False)
    return 0


def _begin(task: Task) -> Task:
    backend = open_backend(task.plan.backend, task.plan.profile, task.run.local_jobs)
    start = replace(describe_start(task, current_allocation(), backend), time=time.time(), workspace=WORKSPACE)
    files.publish(task.mark(Mark.START), start, sync=False)
    return replace(task, start=start)


def _play(task: Task, with_shell: bool) -> int:
    signal.signal(signal.SIGINT, signal.default_int_handler)  # pdb takes a KeyboardInterrupt for "cancel this line"
    if not with_shell:
        return roles.play_attempt(task)
    try:
        if task.step.scratch:
            return scratch.around(task, roles.play_forked, _become_shell)
        _become_shell(task)
    except HpckitError as error:
        print(f"error: {error}", file=sys.stderr)
        return error.exit_code


def _become_shell(task: Task) -> NoReturn:
    """One in which the function `task` runs the task."""
    roles.settle_in(task)
    software.set_environment(task)
    is_plain = task.batch.shape.launch == "single" and not task.step.services
    if is_plain and task.step.kind == "run":
        with software.bash_command(task) as (command, _):
            _exec_shell(task, command)
    software.put_python_on_path(task)
    if is_plain:
        _exec_shell(task, software.python_command(task, "call"))
    _exec_shell(task, [task.plan.python, *task.argv("task")])


class _Watched(Task):
    """An attempt that a job is carrying out, for a process that must write nothing in its run."""

    def lookup(self, name: str) -> Any:
        if name.endswith(AS_FILE):
            return str(self.list_file(name.removesuffix(AS_FILE)))
        return reveal(self.scope(name))


def run_attached(run: RunDir, step: str, number: int, position: int) -> NoReturn:
    """Become a shell that has a running attempt's folder, variables and software."""
    task = _Watched.open(run, step, number, position)
    roles.settle_in(task)
    software.set_environment(task)
    software.put_python_on_path(task)
    os.environ["PYTHONDONTWRITEBYTECODE"] = "1"  # the run's copy of the code is on the import path
    _exec_shell(task, None)


def _exec_shell(task: Task, command: list[str] | None) -> NoReturn:
    """The user's .bashrc is not read, since a job does not read it either."""
    prompt = shlex.quote(rf"({task.step.name}[{task.scope.index}]) \h:\W\$ ")
    lines = [f"export PS1={prompt}"]
    if command:
        # The task itself may run a program of that name.
        lines.append(f"task() (unset -f task; exec {shlex.join(command)}); export -f task")
    software.exec_in_software(task, [software.bash_of(task), "-c", "; ".join([*lines, 'exec "$BASH" --norc'])])
