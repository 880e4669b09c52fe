"""One attempt at a task, as the processes that carry it out see it."""

from __future__ import annotations

import glob
import os
import time
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from hpckit.model.secrets import redact, reveal
from hpckit.model.template import as_text, fill
from hpckit.node import hardware, telemetry
from hpckit.planning.scope import Scope
from hpckit.planning.sweep import digest
from hpckit.records import files
from hpckit.records.batch import Batch, End, Start
from hpckit.records.layout import BatchDir, RunDir
from hpckit.records.ledger import Attempt, attempts_by_key, read_entries
from hpckit.records.plan import RunPlan, StepPlan

#: The variable that names the job's folder in node-local scratch, for a step that uses it.
SCRATCH = "HPCKIT_SCRATCH"


@dataclass
class Parents:
    """The success records of other steps' tasks, read once for all the tasks of a job."""

    run: RunDir
    _attempts: dict[str, dict[str, list[Attempt]]] = field(default_factory=dict)

    def latest(self, step: StepPlan, index: int) -> Attempt | None:
        """The task's last attempt, if it is at the fingerprint that this job was planned against."""
        if step.name not in self._attempts:
            self._attempts[step.name] = attempts_by_key(
                [entry.refresh() for entry in read_entries(self.run, step.name)]
            )
        task = step.tasks[index]
        attempts = self._attempts[step.name].get(task.key, [])
        # An attempt that was withdrawn touched nothing, as when a late success record made a retry needless.
        while len(attempts) > 1 and attempts[-1].outcome == "released":
            attempts = attempts[:-1]
        return attempts[-1] if attempts and attempts[-1].fingerprint == task.fingerprint else None

    def value(self, step: StepPlan, index: int) -> Any:
        attempt = self.latest(step, index)
        return end.value if attempt and (end := attempt.read_end()) else None

    def forget(self) -> None:
        self._attempts.clear()


@dataclass(frozen=True)
class Task:
    run: RunDir
    plan: RunPlan
    batch: Batch
    position: int
    parents: Parents

    @classmethod
    def open(cls, run: RunDir, step: str, number: int, position: int) -> Task:
        batch = files.read_existing(run.batch(step, number).record, Batch)
        return cls(run, run.read_plan(batch.plan), batch, position, Parents(run))

    @property
    def step(self) -> StepPlan:
        return self.plan.steps[self.batch.step]

    @cached_property
    def dir(self) -> BatchDir:
        return self.run.batch(self.batch.step, self.batch.number)

    @cached_property
    def scope(self) -> Scope:
        return Scope(self.run, self.plan, self.step, self.batch.indices[self.position], self.parents.value)

    @property
    def private(self) -> Path:
        return self.dir.private(self.position)

    def mark(self, kind: str) -> Path:
        return self.dir.mark(self.position, kind)

    def lookup(self, name: str) -> Any:
        """A placeholder's value, with any credential back in it."""
        if name in ("task.dir", "task.checkpoint"):
            os.makedirs(self.scope(name), exist_ok=True)
        value = reveal(self.scope(name))
        return self._in_scratch(value, name.startswith("outputs.")) if name in self.step.scratch else value

    @property
    def scratch_directory(self) -> Path:
        """Stands for the task's own directory on a node's disk."""
        return Path(os.environ[SCRATCH], f"task-{self.position}")

    def _in_scratch(self, value: Any, is_output: bool) -> Any:
        if not isinstance(value, str):
            return value and [self._in_scratch(item, is_output) for item in value]
        base, folder = (self.scope.directory, self.scratch_directory) if is_output else input_in_scratch(value)
        return str(folder / os.path.relpath(value, base))

    def text(self, template: str | None) -> str:
        return as_text(fill(reveal(template or ""), self.lookup))

    def argv(self, role: str) -> list[str]:
        """The arguments of a Python that is to play a role in this attempt."""
        where = [str(self.run.path), self.batch.step, str(self.batch.number), str(self.position)]
        return ["-P", "-m", "hpckit.runtime", role, *where]

    def environment(self) -> dict[str, str]:
        """What every process of the attempt is told."""
        env = {
            "HPCKIT_RUN_DIR": str(self.run.path),
            "HPCKIT_STEP": self.step.name,
            "HPCKIT_TASK_INDEX": as_text(self.scope.index),
            "HPCKIT_TASK_DIR": self.scope.directory,
            "HPCKIT_CHECKPOINT_DIR": str(self.scope.checkpoints),
            "HPCKIT_STOP_FILE": str(self.mark("stop")),
            "HPCKIT_PROGRESS_FILE": str(self.mark("progress")),
            "HPCKIT_WORLD_SIZE": str(self.batch.shape.processes),
            "HPCKIT_FIRST_NODE": os.environ.get("SLURMD_NODENAME", ""),
            "PYTHONUNBUFFERED": "1",
        }
        if self.plan.profile.file and os.path.isfile(self.plan.profile.file):
            env["HPCKIT_SITE"] = self.plan.profile.file  # for the stores that the task's own code writes
        if self.plan.profile.simulated_gpus and self.plan.on_nodes:
            env["HPCKIT_SIMULATED_GPUS"] = "1"
        return env

    def report(
        self, outcome: str, reason: str = "", message: str = "", value: Any = None, node: str | None = None
    ) -> None:
        """Leave word for the job's runner. Of several failures the first is kept, and any failure beats a value."""
        end = End(outcome, time.time(), reason, redact(message), node, value=value)
        files.claim(self.mark("result" if outcome == "succeeded" else "fault"), end)

    def start_sampler(self, job: int, node: str) -> int:
        variable = "HPCKIT_LOCAL_JOB" if self.plan.backend == "local" else "SLURM_JOB_ID"
        gpus = hardware.granted_gpu_ids(os.environ) if self.batch.shape.gpus_per_node else []
        marker = f"{variable}={os.environ[variable]}"
        return telemetry.start_sampler(self.dir.usage(job, node), node, marker, gpus, self.plan.profile.idle_gpu)

    def sample_this_node(self) -> None:
        """The job's runner samples the first node. On any other, the first process to arrive calls this."""
        start, node = files.read_existing(self.mark("started"), Start), os.environ.get("SLURMD_NODENAME")
        if self.plan.backend != "local" and node and node != os.environ.get("HPCKIT_FIRST_NODE"):
            self.start_sampler(start.job or 0, node)

    def ask_to_stop(self) -> None:
        self.mark("stop").touch()


def input_in_scratch(path: str) -> tuple[Path, Path]:
    """The folder that holds an input or all that it matches, and the folder that stands for it on a node's disk."""
    base = next(folder for folder in Path(path).parents if not glob.has_magic(str(folder)))
    return base, Path(os.environ[SCRATCH], digest(path))


def deal_ranks(processes: int, nodes: int) -> list[range]:
    """The ranks of each node, as evenly as they go."""
    base, extra = divmod(processes, nodes)
    bounds = [index * base + min(index, extra) for index in range(nodes + 1)]
    return [range(bounds[index], bounds[index + 1]) for index in range(nodes)]


def own_index() -> int:
    """Which of the processes that one launch started this is."""
    return int(os.environ.get("HPCKIT_PROCESS") or os.environ["SLURM_PROCID"])
