"""One attempt at a task, as the processes that carry it out see it."""

from __future__ import annotations

import glob
import os
import time
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from hpckit.backends.base import INNER_JOB
from hpckit.model.errors import InputError
from hpckit.model.fields import UNKNOWN
from hpckit.model.ranks import RANKED
from hpckit.model.secrets import markers_in, redact, redact_value, reveal
from hpckit.model.services import service_named
from hpckit.model.template import AS_FILE, as_text, fill
from hpckit.node import hardware, telemetry
from hpckit.planning.scope import Scope, is_value, lines_of
from hpckit.records import files, ledger
from hpckit.records.attempt import End, Outcome, Reason, Start, Value, Workspace
from hpckit.records.batch import Batch
from hpckit.records.entry import Attempt
from hpckit.records.files import DamagedRecordError
from hpckit.records.layout import BatchDir, Mark, RunDir, job_of_worker
from hpckit.records.plan import RunPlan, StepPlan
from hpckit.records.reading import read_batch
from hpckit.records.recipe import digest
from hpckit.records.revisions import read_plan_of
from hpckit.runtime.parents import Parents
from hpckit.system import durable

#: The variable that names the job's folder in node-local scratch, for a step that uses it.
SCRATCH = "HPCKIT_SCRATCH"
#: In a scratch folder of `hpckit debug`: the link to the run that holds the parents' results.
DEBUGGED_RUN = "debugged-run"
_WORKER = "HPCKIT_WORKER"
#: How often the task's ranks have been started again in this job.
RESTART = "HPCKIT_RESTART"
#: Where a rank tells its agent why it fails.
FAULT_FILE = "HPCKIT_FAULT_FILE"
#: The exit code of a task that paused.
PAUSED = 75
#: That of a monitor whose task has not succeeded, and which has seen all its ranks end.
RANKS_HAVE_ENDED = 77
#: Among a task's `reports`: that it has asked for its folder.
MADE_FOLDER = "folder"


@dataclass(frozen=True)
class Task:
    run: RunDir
    plan: RunPlan
    batch: Batch
    position: int
    parents: Parents
    #: None until a job has begun the attempt.
    start: Start | None = None
    #: In a journaled batch, the job and the slot that run it.
    worker: str | None = None
    #: Where it runs in its runner's own process, what it has reported. That needs no file then.
    reports: dict[str, Any] | None = None

    @classmethod
    def open(cls, run: RunDir, step: str, number: int, position: int | None = None) -> Task:
        """With a `position`, an attempt that has begun. With none, the first one, as it is before that."""
        entry = read_batch(run, step, number)
        plan = read_plan_of(run, entry.batch)
        batch, worker, start = entry.batch, None, None
        if position is not None and batch.journaled:
            worker = os.environ[_WORKER]
            start = Start(time.time(), job_of_worker(worker), batch.workspace(position))
        elif position is not None:
            start = ledger.read_start(run, Attempt(entry, position))
        if position is not None and start is None:
            raise DamagedRecordError(entry.dir.mark(position, Mark.START))
        link = run.path / DEBUGGED_RUN
        source = RunDir(link.readlink()) if link.is_symlink() else run
        return cls(run, plan, entry.batch, position or 0, Parents(source, plan.steps[step], entry.batch), start, worker)

    def at(self, position: int, start: Start) -> Task:
        """Another attempt of the same batch."""
        return Task(self.run, self.plan, self.batch, position, self.parents, start, self.worker, self.reports)

    @property
    def is_debugged(self) -> bool:
        return self.parents.run != self.run

    @property
    def step(self) -> StepPlan:
        return self.plan.steps[self.batch.step]

    @property
    def key(self) -> str:
        return self.batch.keys[self.position]

    @property
    def workspace(self) -> Workspace:
        assert self.start is not None
        return self.start.workspace

    @property
    def began(self) -> float:
        assert self.start is not None
        return self.start.time

    @property
    def nodes(self) -> tuple[str, ...]:
        assert self.start is not None
        return self.start.nodes

    @property
    def restart(self) -> int:
        return int(os.environ.get(RESTART, 0))

    @property
    def is_monitored(self) -> bool:
        """Whether its program runs under an agent. One that is debugged keeps the terminal."""
        return (self.step.needs_monitor or self.batch.shape.launch in RANKED) and not self.is_debugged

    @property
    def has_private_folder(self) -> bool:
        return self.batch.shape.launch != "single" or self.step.needs_monitor

    @property
    def working_directory(self) -> str:
        return self.scope.directory if self.step.in_task_folder else self.home

    @cached_property
    def dir(self) -> BatchDir:
        return self.run.batch(self.batch.step, self.batch.number)

    @cached_property
    def scope(self) -> Scope:
        folder, checkpoint = self.run.absolute(self.workspace.folder), self.run.absolute(self.workspace.checkpoint)
        index, results = self.batch.indices[self.position], partial(self.parents.results, self.plan, self.position)
        scope = Scope(self.run, self.plan, self.step, index, folder, checkpoint, results)
        if self.batch.rounds and self.key in self.batch.rounds:
            return replace(
                scope, round=self.batch.rounds[self.key].number, previous=self.parents.previous(self.position)
            )
        return scope

    @property
    def home(self) -> str:
        """The folder that the step's paths are relative to."""
        return self.plan.directory_of(self.step)

    @property
    def private(self) -> Path:
        return self.mark(Mark.PRIVATE)

    def mark(self, kind: Mark) -> Path:
        return self.dir.worker_file(self.worker, kind) if self.worker else self.dir.mark(self.position, kind)

    def lookup(self, name: str) -> Any:
        """A placeholder's value, with any credential back in it."""
        if name.endswith(AS_FILE):
            return self._write_list(name.removesuffix(AS_FILE))
        if self.step.services and (named := service_named(name, self.step.services)):
            return _of_service(*named)
        if name in ("task.dir", "task.checkpoint", "task.value"):
            self.run.make(self.scope.checkpoint if name == "task.checkpoint" else self.scope.directory)
            if self.reports is not None:
                self.reports[MADE_FOLDER] = True
        value = self.scope(name)
        is_in_the_run = name.startswith(("outputs.", "task.", "run.", "steps.")) and not is_value(name, self.plan.steps)
        if not is_in_the_run:
            value = reveal(value)
        return self._in_scratch(value, name.startswith("outputs.")) if name in self.step.scratch else value

    def list_file(self, name: str) -> Path:
        """The file of `{{ name | file }}`."""
        return self.dir.mark(self.position, f"{name}.txt")

    def _write_list(self, name: str) -> str:
        """Each rank writes the same file."""
        value = self.lookup(name)
        if markers_in(self.scope(name)):
            raise InputError(f"{{{{ {name} }}}} holds a secret, which no file of the run may", "Pass it under env.")
        self.list_file(name).parent.mkdir(exist_ok=True)
        durable.write(self.list_file(name), os.fsencode(lines_of(value, name)), sync=False)
        return str(self.list_file(name))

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
        return self.shared_environment() | self.own_environment()

    def own_environment(self) -> dict[str, str]:
        scope = self.scope
        return {
            "HPCKIT_TASK_INDEX": str(scope.index),
            "HPCKIT_TASK_DIR": scope.directory,
            "HPCKIT_CHECKPOINT_DIR": scope.checkpoint,
            "HPCKIT_METRICS_FILE": self.dir.metrics(self.position),
        }

    def shared_environment(self) -> dict[str, str]:
        """What is the same for all the tasks of a worker."""
        env = {
            "HPCKIT_RUN_DIR": str(self.run.path),
            "HPCKIT_STEP": self.step.name,
            "HPCKIT_STOP_FILE": str(self.mark(Mark.STOP)),
            "HPCKIT_PROGRESS_FILE": str(self.mark(Mark.PROGRESS)),
            "HPCKIT_DONE_FILE": str(self.mark(Mark.DONE)),
            RESTART: "0",
            "HPCKIT_WORLD_SIZE": str(self.batch.shape.processes),
            "HPCKIT_FIRST_NODE": os.environ.get("SLURMD_NODENAME", ""),
            "PYTHONUNBUFFERED": "1",
        }
        if self.worker:
            env[_WORKER] = self.worker
        if self.plan.profile.file and os.path.isfile(self.plan.profile.file):
            env["HPCKIT_SITE"] = self.plan.profile.file  # for the stores that the task's own code writes
        if self.plan.profile.simulated_gpus and self.plan.on_nodes:
            env["HPCKIT_SIMULATED_GPUS"] = "1"
        return env

    def report_fault(self, outcome: Outcome, reason: Reason, message: str, node: str | None = None) -> None:
        """Tell the job's runner why the attempt does not succeed. Of several reports the first is kept."""
        self.report_end(End(outcome, time.time(), reason, message, node))

    def report_end(self, fault: End) -> None:
        fault = replace(fault, message=redact(fault.message))
        if self.reports is not None:
            self.reports.setdefault(Mark.FAULT, fault)
            return
        of_agent = Path(os.environ.get(FAULT_FILE, ""))
        files.claim(of_agent if of_agent.parent == self.private else self.mark(Mark.FAULT), fault)

    def report_value(self, value: Any, python: str | None = None) -> None:
        """It is not synced, since the job's runner copies it into the attempt's end."""
        if self.plan.secrets or self.step.secrets or self.reports is None:
            value = redact_value(value)
        if self.reports is None:
            files.publish(self.mark(Mark.VALUE), Value(value, python), sync=False)
        else:
            self.reports[Mark.VALUE] = Value(value, python)

    def reported_fault(self) -> End | None:
        if self.reports is None:
            return files.read_intact(self.mark(Mark.FAULT), End)
        return self.reports.get(Mark.FAULT)

    def take_value(self) -> Value | None:
        """The one that it has reported, which is then forgotten."""
        if self.reports is not None:
            return self.reports.pop(Mark.VALUE, None)  # type: ignore[no-any-return]
        value = files.read(self.mark(Mark.VALUE), Value)
        if value:
            self.mark(Mark.VALUE).unlink()
        return value

    def forget_reports(self) -> None:
        """A worker's next task has the same files."""
        if self.reports is not None:
            self.reports.clear()
            return
        for kind in (Mark.FAULT, Mark.VALUE):
            self.mark(kind).unlink(missing_ok=True)

    def start_sampler(self, job: int, node: str) -> int:
        variable = "HPCKIT_LOCAL_JOB" if self.plan.backend == "local" else "SLURM_JOB_ID"
        if self.step.group and INNER_JOB in os.environ:
            variable = INNER_JOB
        gpus = hardware.granted_gpu_ids(os.environ) if self.batch.shape.gpus_per_node else []
        marker = f"{variable}={os.environ[variable]}"
        return telemetry.start_sampler(self.dir.usage(job, node), node, marker, gpus, self.plan.profile.idle_gpu)

    def sample_this_node(self) -> None:
        """The job's runner samples the first node. On any other, the first process to arrive calls this."""
        node = os.environ.get("SLURMD_NODENAME")
        if self.plan.backend != "local" and self.start and node and node != os.environ.get("HPCKIT_FIRST_NODE"):
            self.start_sampler(self.start.job, node)

    def ask_to_stop(self) -> None:
        """The file's time stays that of the first warning."""
        self.mark(Mark.STOP).open("a").close()


def service_variable(name: str) -> str:
    return f"HPCKIT_SERVICE_{name.upper()}"


def _of_service(name: str, field: str) -> Any:
    address = os.environ.get(service_variable(name))
    if address is None:
        return UNKNOWN
    host, _, port = address.rpartition(":")
    return {"address": address, "host": host, "port": int(port)}[field]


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
