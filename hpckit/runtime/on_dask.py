"""The two sides of `launch: dask`: the driver with its scheduler, and a node's workers."""

from __future__ import annotations

import os
import shutil
import signal
import subprocess
import tempfile
from functools import partial

from hpckit.cluster import processes, tls
from hpckit.node.binding import Share, apply_binding
from hpckit.node.signals import fork, send, supervise
from hpckit.runtime import call, launch, software
from hpckit.runtime.task import Task, deal_ranks, own_index

#: The part of a node's memory that its workers' limits add up to. The rest is for the scheduler and the driver.
WORKER_MEMORY = 0.85


def drive(task: Task) -> int:
    call.open_imports(task)
    address = os.environ["DASK_SCHEDULER_ADDRESS"]
    os.environ.update(tls.client_environment(task.private))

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
            return 128 - code if code < 0 else code
    finally:
        send(scheduler, signal.SIGKILL)
        os.waitpid(scheduler, 0)


def serve(task: Task) -> int:
    """Dask is imported once for the node, and the workers are forked before any of them touches a GPU."""
    call.open_imports(task)
    shape = task.batch.shape
    ranks = deal_ranks(shape.processes, shape.nodes)[own_index()]
    scratch = tempfile.mkdtemp(prefix="hpckit-", dir=os.path.expandvars(task.plan.profile.scratch or "") or None)

    def work(rank: int) -> int:
        share = Share(rank - ranks.start, len(ranks), shape.cpus)
        binding = apply_binding(share, together=True, rotate=task.step.devices == "rotated")
        os.environ.update(HPCKIT_RANK=str(rank), HPCKIT_LOCAL_RANK=str(share.index))
        software.set_environment(task)
        call.heed_termination(task)
        worker = processes.WorkerSpec(
            rank=rank,
            host=launch.take_address(task, binding),
            # A GPU runs one task at a time; CPUs each run their own.
            threads=1 if shape.gpus_per_node else int(os.environ["HPCKIT_CPUS"]),
            has_gpu=bool(shape.gpus_per_node),
            memory=int(shape.memory * WORKER_MEMORY / len(ranks)) if shape.memory else None,
            scratch=scratch,
        )
        return processes.run_worker(os.environ["DASK_SCHEDULER_ADDRESS"], task.private, worker)

    try:
        launch.take_address(task)  # a wrong interface fails here, once and in words
        code = supervise([fork(partial(work, rank)) for rank in ranks])
        if code not in (0, 128 + signal.SIGTERM):
            print(f"hpckit: a Dask worker on {os.uname().nodename} ended with exit code {code}")
        return code
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
