"""Starts an inner job, in surroundings that look like a Slurm job of its own."""

from __future__ import annotations

import json
import os
import sys
import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import partial

from hpckit.backends.allocation import srun_beside
from hpckit.backends.base import INNER_JOB
from hpckit.model.errors import HpckitError
from hpckit.model.units import MIB
from hpckit.node.binding import assume_gpus, keep_gpus
from hpckit.node.signals import fork
from hpckit.placement import hostlist
from hpckit.planning.hosting import amount_of
from hpckit.records import files, groups, ledger
from hpckit.records.groups import Host, HostDir
from hpckit.records.layout import RunDir
from hpckit.records.revisions import read_plan_of
from hpckit.runtime.job import run_job


@dataclass(frozen=True)
class Order:
    """All that an inner job's process is told."""

    job: str
    index: int
    step: str
    number: int
    nodes: Sequence[str]
    #: By their places among the node's.
    gpus: Sequence[int]
    deadline: float


def start(run: RunDir, folder: HostDir, host: Host, order: Order, is_here: bool) -> int:
    """Gives the id of its process, which leads a group. On the host's first node no new Python is started."""
    if is_here:
        act = partial(_carry_out, run, order)
    else:
        act = partial(_send_away, run, folder, host, order)

    def main() -> int:
        with run.batch(order.step, order.number).job_log(order.index).open("a") as log:
            os.dup2(log.fileno(), 1)
            os.dup2(log.fileno(), 2)
        try:
            return act()
        except (HpckitError, OSError) as error:
            print(f"hpckit: {error}", file=sys.stderr)
            return 1

    return fork(main, own_group=True)


def run_sent(run: RunDir, group: str, number: int, order: str) -> int:
    """On another of the host's nodes."""
    parsed = Order(**json.loads(order))
    host = files.read_existing(groups.host_dir(run, group, number).record, Host)
    assume_gpus(host.shape, read_plan_of(run, ledger.read_entry(run, parsed.step, parsed.number).batch).profile)
    return _carry_out(run, parsed)


def _send_away(run: RunDir, folder: HostDir, host: Host, order: Order) -> int:
    """The step sees all that the host has on that node, as a process on the first one does."""
    command, env = srun_beside(order.nodes[0], host.shape.cpus)
    command += [sys.executable, "-P", "-m", "hpckit.runtime"]
    command += ["inner", str(run.path), folder.group, str(folder.number), json.dumps(asdict(order))]
    os.execvpe(command[0], command, env)


def _carry_out(run: RunDir, order: Order) -> int:
    batch, env = ledger.read_entry(run, order.step, order.number).batch, os.environ
    env[INNER_JOB] = f"{order.job}.{order.index}"
    env["SLURM_JOB_NODELIST"] = env["SLURM_NODELIST"] = hostlist.describe(order.nodes)
    env["SLURM_JOB_NUM_NODES"] = env["SLURM_NNODES"] = str(len(order.nodes))
    env["SLURM_JOB_START_TIME"], env["SLURM_JOB_END_TIME"] = str(int(time.time())), str(int(order.deadline))
    env["SLURM_CPUS_PER_TASK"] = str(batch.shape.cpus)
    env.pop("SLURM_TRES_PER_TASK", None)  # srun refuses to start if it contradicts the line above
    if batch.shape.memory and "SLURM_MEM_PER_NODE" in env:
        env["SLURM_MEM_PER_NODE"] = str(amount_of(batch.shape).memory // MIB)
    keep_gpus(order.gpus)
    return run_job(run, order.step, order.number, batch.token)
