"""The processes of an attempt.

task        the first one. It is the task itself, or it starts the others and monitors them
agent       one for each rank, which watches it for the monitor
rank        in place of an agent under `hpckit debug`, where the rank keeps the terminal
program     what the step's launcher makes of a rank
command     the one that becomes the step's command, or calls its function
head, node  under `launch: dask`, the one that becomes the driver, and one on each node that becomes its workers
call, driver, workers
            the function, the scheduler with its client, and a node's workers, inside the step's own software
fetch, deliver
            for a step with `scratch`, one on each node that copies its inputs there, and one that copies outputs back

The process of a `warm` step outlives its attempts, and is in warm.py.
"""

from __future__ import annotations

import os
import sys
import traceback
from collections.abc import Callable
from functools import partial

from hpckit.model.errors import GpuError, HpckitError
from hpckit.model.ranks import RANKED
from hpckit.model.secrets import redact
from hpckit.node.binding import assume_gpus, set_threads
from hpckit.node.children import supervise, wait_for
from hpckit.node.signals import Signals, fork, run_program
from hpckit.records.attempt import Outcome, Reason
from hpckit.runtime import call, launch, own_python, scratch, software
from hpckit.runtime.launchers import launcher_of
from hpckit.runtime.pickled import CallEndedError
from hpckit.runtime.secrets import load_secrets
from hpckit.runtime.task import PAUSED, Task, own_index
from hpckit.shim.call import abandon_mpi
from hpckit.shim.context import Paused


def play(role: str, task: Task) -> int:
    """Play a role, and give the exit code."""
    return perform(_ROLES[role], task)


def perform(action: Callable[[Task], int], task: Task) -> int:
    """Call `action`, tell the job's runner why if it fails, and give the exit code."""
    try:
        return action(task)
    except Paused:
        task.report_fault(Outcome.PAUSED, Reason.CHECKPOINT, "saved a checkpoint")
        # Without agents, a rank that failed would take the others down before they have saved.
        return 0 if task.is_debugged and task.batch.shape.launch in RANKED else PAUSED
    except CallEndedError as ended:
        task.report_fault(ended.outcome, ended.reason, str(ended))
    except SystemExit as stop:
        if isinstance(stop.code, str):
            print(stop.code, file=sys.stderr)
        return stop.code if isinstance(stop.code, int) else int(stop.code is not None)
    except HpckitError as error:
        print(redact(f"error: {error}"), file=sys.stderr)
        if isinstance(error, GpuError):
            task.report_fault(Outcome.FAILED, Reason.GPU, error.cause, node=error.place)
        else:
            task.report_fault(Outcome.FAILED, Reason.ERROR, str(error).partition("\n")[0])
    except Exception as error:
        print(redact(_traceback(error)), end="", file=sys.stderr)
        reason = Reason.OUT_OF_MEMORY if isinstance(error, MemoryError) else Reason.ERROR
        task.report_fault(Outcome.FAILED, reason, f"{type(error).__name__}: {error}".partition("\n")[0][:500])
        if task.is_debugged:
            from hpckit.runtime.post_mortem import offer_post_mortem

            offer_post_mortem(task, error)
    return 1


def play_attempt(task: Task) -> int:
    if task.step.scratch:
        return scratch.around(task, play_forked, partial(play_forked, "task"))
    return play_forked("task", task)


def play_forked(role: str, task: Task) -> int:
    """As `play`, in a process that was forked for this role alone."""
    if role in ("task", "rank", "head"):
        return run_program(partial(play, role, task))
    return play(role, task)


def _traceback(error: BaseException) -> str:
    """Without the frames that only led to the user's function."""
    frames = error.__traceback__
    while (
        frames and frames.tb_next and os.path.dirname(frames.tb_frame.f_code.co_filename) == os.path.dirname(__file__)
    ):
        frames = frames.tb_next
    return "".join(traceback.format_exception(type(error), error, frames))


def settle_in(task: Task) -> None:
    """Give this process the attempt's secrets, variables and working directory."""
    load_secrets(task.plan, task.step)
    os.environ.update(task.environment())
    os.environ["PWD"] = task.working_directory
    os.chdir(os.environ["PWD"])


def _task(task: Task) -> int:
    settle_in(task)
    if task.is_monitored:
        from hpckit.runtime.monitor.restarts import run_monitored

        return run_monitored(task, play_forked)
    if task.step.services:
        return _debug_with_services(task)
    return _unmonitored(task)


def _unmonitored(task: Task) -> int:
    launcher = launcher_of(task)
    launcher.prepare(task)
    if hosts := launcher.hosts(task):
        return supervise(launch.start(task, "rank", hosts, task.batch.shape.cpus, launcher.mpi(task), play_forked))
    return launcher.run(task, play_forked)


def _debug_with_services(task: Task) -> int:
    from hpckit.runtime.monitor.services import Services

    services = Services(task, Signals())
    try:
        services.start()
        if services.fault:
            raise HpckitError(services.fault.message)
        return wait_for(fork(partial(run_program, partial(_unmonitored, task))))
    finally:
        services.stop()


def _agent(task: Task) -> int:
    from hpckit.runtime.monitor.ranks import be_agent

    return be_agent(task, play_forked)


def _rank(task: Task) -> int:
    launcher_of(task).take_place(task, own_index())
    return _program(task)


def _program(task: Task) -> int:
    return launcher_of(task).run(task, play_forked)


def _act(task: Task) -> int:
    software.set_environment(task)
    if task.step.kind == "run":
        software.exec_command(task)
    if own_python.uses_shim(task):
        return own_python.call_through_shim(task)
    return _enter("call", task)


def _node(task: Task) -> int:
    assume_gpus(task.batch.shape, task.plan.profile)
    task.sample_this_node()
    if not launch.check_gpus(task):
        return 1
    set_threads(task.batch.shape.cpus)
    software.set_environment(task)
    return _enter("workers", task)


def _head(task: Task) -> int:
    software.set_environment(task)
    return _enter("driver", task)


def _enter(role: str, task: Task) -> int:
    if software.has_own_python(task):
        software.exec_python(task, role)
    return _ROLES[role](task)


def _call(task: Task) -> int:
    call.open_imports(task)
    call.heed_termination(task)
    try:
        call.call(task)
    except Exception:
        abandon_mpi()
        raise
    return 0


def _driver(task: Task) -> int:
    from hpckit.runtime.on_dask import drive

    return drive(task)


def _workers(task: Task) -> int:
    from hpckit.runtime.on_dask import serve

    return serve(task)


_ROLES: dict[str, Callable[[Task], int]] = {
    "task": _task,
    "agent": _agent,
    "rank": _rank,
    "program": _program,
    "command": _act,
    "node": _node,
    "head": _head,
    "call": _call,
    "driver": _driver,
    "workers": _workers,
    "fetch": scratch.fetch,
    "deliver": scratch.deliver,
}
