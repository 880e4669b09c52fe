"""The two sides of `launch: dask`: the driver with its scheduler, and a node's workers."""

from __future__ import annotations

import os
import signal
import subprocess

from hpckit.cluster import processes, tls, workers
from hpckit.node.children import shell_code
from hpckit.node.signals import fork, send
from hpckit.runtime import call, software
from hpckit.runtime.task import Task, deal_ranks, own_index


def drive(task: Task) -> int:
    call.open_imports(task)
    address = os.environ["DASK_SCHEDULER_ADDRESS"]
    os.environ.update(tls.client_environment(task.private))
    if task.step.is_standing:
        call.call(task)
        return 0

    def schedule() -> int:
        call.heed_termination(task)
        return processes.run_scheduler(address, task.private)

    scheduler = fork(schedule)
    call.heed_termination(task)
    try:
        with processes.connect(address, task.private, task.batch.shape.processes) as client:
            print(f"hpckit: {processes.describe(client)}")
            if task.step.kind != "run":
                call.call(task, client)
                return 0
            with software.bash_command(task) as (command, script):
                code = subprocess.run(command, pass_fds=[script], check=False).returncode
            return shell_code(code)
    finally:
        send(scheduler, signal.SIGKILL)
        os.waitpid(scheduler, 0)


def serve(task: Task) -> int:
    call.open_imports(task)
    shape = task.batch.shape

    def prepare() -> None:
        software.set_environment(task, again=True)
        call.heed_termination(task)

    crew = workers.Crew(
        scheduler=os.environ["DASK_SCHEDULER_ADDRESS"],
        keys=task.private,
        shape=shape,
        profile=task.plan.profile,
        names={rank: rank for rank in deal_ranks(shape.processes, shape.nodes)[own_index()]},
        on_loopback=not task.plan.on_nodes,
        rotate=task.step.devices == "rotated",
        prepare=prepare,
        lasting=task.step.is_standing,
    )
    return workers.serve(crew)
