"""The processes of an attempt.

task        the first one. It is the task itself, or it starts the others and waits for them
rank        one of the processes of `launch: ranks`
command     the child of a rank that stays to pass warnings on
head, node  under `launch: dask`, the one that becomes the driver, and one on each node that becomes its workers
call, driver, workers
            the function, the scheduler with its client, and a node's workers, inside the step's own software
warm, worker, warm_call
            under `warm`, the one that enters the step's software, what it becomes there, and each of its tasks
fetch, deliver
            for a step with `scratch`, one on each node that copies its inputs there, and one that copies outputs back
"""

from __future__ import annotations

import os
import signal
import sys
import traceback
from collections.abc import Callable
from functools import partial

from hpckit.model.errors import GpuError, HpckitError
from hpckit.model.ranks import rank_variables
from hpckit.model.secrets import redact
from hpckit.node.binding import Share, apply_binding, assume_gpus, set_threads
from hpckit.node.children import run_relaying
from hpckit.node.context import Paused
from hpckit.node.signals import run_program
from hpckit.records.attempt import Outcome, Reason
from hpckit.runtime import call, launch, scratch, software
from hpckit.runtime.pickled import CallEndedError
from hpckit.runtime.secrets import load_secrets
from hpckit.runtime.task import Task, deal_ranks, own_index

#: The exit code of a task that paused.
PAUSED = 75


def play(role: str, task: Task) -> int:
    """Play a role, tell the job's runner why if it fails, and give the exit code."""
    try:
        return _ROLES[role](task)
    except Paused:
        task.report_fault(Outcome.PAUSED, Reason.CHECKPOINT, "saved a checkpoint")
        # A rank that failed would take the others down before they have saved.
        return 0 if task.batch.shape.launch == "ranks" else PAUSED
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
    if task.batch.shape.launch == "ranks":
        return launch.run_ranks(task, play_forked)
    if task.batch.shape.launch == "dask":
        return launch.run_dask(task, play_forked)
    return _act(task)


def _rank(task: Task) -> int:
    shape, rank = task.batch.shape, own_index()
    assume_gpus(shape, task.plan.profile)
    ranks = next(ranks for ranks in deal_ranks(shape.processes, shape.nodes) if rank in ranks)
    local_rank, rotate = rank - ranks.start, task.step.devices == "rotated"
    if local_rank == 0:
        task.sample_this_node()
        if not launch.check_gpus(task):
            return 1
    launch.take_address(task, apply_binding(Share(local_rank, len(ranks), shape.cpus), together=True, rotate=rotate))
    os.environ.update(rank_variables(rank, local_rank, shape.processes, len(ranks), own_gpu_first=rotate))
    os.environ.update(HPCKIT_RANK=str(rank), HPCKIT_LOCAL_RANK=str(local_rank))
    if task.step.checkpoint and task.step.kind == "run":
        # Slurm signals only a rank's first process, and bash would keep the warning from the program that it runs.
        return run_relaying(partial(play, "command", task), (task.step.checkpoint.number, signal.SIGTERM))
    return _act(task)


def _act(task: Task) -> int:
    software.set_environment(task)
    if task.step.kind == "run":
        software.exec_command(task)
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
    call.call(task)
    return 0


def _warm(task: Task) -> int:
    load_secrets(task.plan, task.step)
    os.environ.update(task.environment())
    os.chdir(task.home)
    software.set_environment(task)
    return _enter("worker", task)


def _worker(task: Task) -> int:
    from hpckit.runtime.warm import serve

    return serve(task)


def _warm_call(task: Task) -> int:
    call.call(task)
    return 0


def _driver(task: Task) -> int:
    from hpckit.runtime.on_dask import drive

    return drive(task)


def _workers(task: Task) -> int:
    from hpckit.runtime.on_dask import serve

    return serve(task)


_ROLES: dict[str, Callable[[Task], int]] = {
    "task": _task,
    "rank": _rank,
    "command": _act,
    "node": _node,
    "head": _head,
    "call": _call,
    "warm": _warm,
    "worker": _worker,
    "warm_call": _warm_call,
    "driver": _driver,
    "workers": _workers,
    "fetch": scratch.fetch,
    "deliver": scratch.deliver,
}
