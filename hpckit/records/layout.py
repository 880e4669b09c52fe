"""Every path of a run directory. docs/reference/formats.md describes what each holds."""

from __future__ import annotations

import hashlib
import os
import re
from dataclasses import dataclass
from enum import StrEnum
from functools import cached_property
from pathlib import Path

from hpckit.records import files
from hpckit.records.attempt import Workspace

#: Attempts to a folder. Parallel filesystems slow down on folders of many thousand files.
BUCKET = 200
#: Ends the name of a worker's file that says why it took no further task.
RETIRED = "retired"


class Mark(StrEnum):
    """The files of an attempt, by the ends of their names."""

    START = "started.json"
    END = "end.json"
    LOG = "log"
    #: Its result failed a check. Its folders are deleted. Its result became current again.
    LOST = "lost"
    REMOVED = "removed"
    RESTORED = "restored.json"
    #: Each with an output's name after it: that temporary output may be read no more, and its deletion is complete.
    FREED = "freed-"
    GONE = "gone-"
    #: The rest are for the processes of a running attempt to tell each other.
    PROGRESS = "progress.json"
    VALUE = "result.json"
    FAULT = "fault.json"
    STOP = "stop.json"
    #: A command that was warned says with this that it has finished.
    DONE = "done"
    #: A folder of keys and addresses.
    PRIVATE = "private"


@dataclass(frozen=True)
class BatchDir:
    path: Path

    @property
    def record(self) -> Path:
        return self.path / "batch.json"

    @property
    def filling(self) -> Path:
        """A standby batch's record once it has its tasks, or is known to need none."""
        return self.path / "tasks.json"

    @property
    def receipt(self) -> Path:
        return self.path / "receipt.json"

    @property
    def script(self) -> Path:
        return self.path / "job.sh"

    @property
    def closing(self) -> Path:
        """The end of every attempt that had not started. No job starts one afterwards."""
        return self.path / "closed.json"

    @property
    def summary(self) -> Path:
        return self.path / "summary.json"

    @property
    def pool(self) -> Path:
        return self.path / "pool.json"

    @property
    def helper(self) -> Path:
        """Names the job that advances the run if this batch's job is killed."""
        return self.path / "helper.json"

    def job_log(self, job: int) -> Path:
        return self.path / f"job-{job}.log"

    @property
    def usages(self) -> Path:
        return self.path / "usage"

    def usage(self, job: int, node: str) -> Path:
        """While one of the node's GPUs is idle, a file of this name ending in .alert says so."""
        return self.usages / f"{job}.{node}.json"

    @property
    def training(self) -> Path:
        """Holds what only some attempts have, so that one listing shows which."""
        return self.path / "training"

    def metrics(self, position: int) -> str:
        """It is text, because a warm worker names one for each of a million tasks."""
        return f"{self.path}/training/{position}.metrics.jsonl"

    def restarts(self, position: int) -> Path:
        return self.training / f"{position}.restarts.json"

    def rank_log(self, position: int, rank: int) -> Path:
        return self.mark(position, f"ranks/{rank}.log")

    @property
    def ranges(self) -> Path:
        """Holds the workers' claims, each named by its first position."""
        return self.path / "ranges"

    def worker_file(self, worker: str, kind: str) -> Path:
        """A worker is one slot of a packed job, as in `0.1`. Its tasks take turns at its log and its other files."""
        return self.path / f"job-{worker}.{kind}"

    def journal(self, worker: str) -> Path:
        return self.worker_file(worker, "journal")

    @property
    def tail_mark(self) -> Path:
        """Says that the batch's open tail is being closed."""
        return self.path / "tail.closing"

    @property
    def tail(self) -> Path:
        return self.path / "tail.json"

    @property
    def given_up(self) -> Path:
        return self.path / "given-up"

    def intent(self, number: int) -> Path:
        return self.given_up / f"{number}.intent.json"

    def decision(self, number: int) -> Path:
        return self.given_up / f"{number}.json"

    def left(self, job: int) -> Path:
        """Says that a packed job takes no further task."""
        return self.path / f"job-{job}.left"

    def bucket(self, position: int) -> Path:
        return self.path / str(position // BUCKET)

    def mark(self, position: int, kind: str) -> Path:
        return self.path / f"{position // BUCKET}/{position}.{kind}"


@dataclass(frozen=True)
class RunDir:
    path: Path

    @property
    def name(self) -> str:
        return self.path.name

    @cached_property
    def tag(self) -> str:
        """Begins the token of each of this run's jobs, so that `cancel` finds them with no record at all."""
        return hashlib.sha256(os.fsencode(self.path)).hexdigest()[:10]

    @property
    def helper_token(self) -> str:
        return self.tag

    @property
    def backlog_token(self) -> str:
        """That of the helper which waits for room in the queue."""
        return f"{self.tag}b"

    def new_token(self) -> str:
        return self.tag + os.urandom(4).hex()

    @property
    def head(self) -> Path:
        """A copy of the latest revision."""
        return self.path / "run.json"

    @property
    def revisions(self) -> Path:
        return self.path / "revisions"

    def revision(self, number: int) -> Path:
        return self.revisions / f"{number}.json"

    def cancel(self, number: int) -> Path:
        return self.path / f"cancel.{number}"

    @property
    def spare(self) -> Path:
        """An empty file that can become a cancel when no new file can be made."""
        return self.path / "spare"

    @property
    def queue(self) -> Path:
        return self.path / "queue.json"

    @property
    def backlog(self) -> Path:
        return self.path / "backlog.json"

    @property
    def feed(self) -> Path:
        return self.path / "feed.json"

    @property
    def calls(self) -> Path:
        """Holds an executor's pickles."""
        return self.path / "calls"

    @property
    def local_jobs(self) -> Path:
        return self.path / "local"

    @property
    def helper_log(self) -> Path:
        return self.path / "helpers.log"

    @property
    def library(self) -> Path:
        """Holds a link to hpckit alone, for a step's own Python."""
        return self.path / "code" / "lib"

    def plan(self, digest: str) -> Path:
        return self.path / "plans" / f"{digest}.json"

    @property
    def recipes(self) -> Path:
        return self.path / "recipes"

    def recipe(self, step: str, digest: str) -> Path:
        """Its name alone tells another run that this step may have results for it."""
        return self.recipes / f"{digest}.{step}.json"

    def expansions(self, step: str) -> Path:
        return self.path / "expansions" / step

    def expansion(self, step: str, name: str) -> Path:
        return self.expansions(step) / f"{name}.json"

    @property
    def published(self) -> Path:
        """Holds a file for each published path, whose name says which result lies there."""
        return self.path / "published"

    def code(self, digest: str) -> Path:
        return self.path / "code" / digest

    def checkpoints(self, step: str) -> Path:
        return self.path / "checkpoints" / step

    def batches(self, step: str) -> Path:
        return self.path / "batches" / step

    def batch(self, step: str, number: int) -> BatchDir:
        return BatchDir(self.batches(step) / str(number))

    def link(self, step: str, key: str) -> str:
        """The link to a task's current result. It is text, because a status joins thousands of these."""
        return self.absolute(task_folder("steps", step, key))

    def absolute(self, folder: str) -> str:
        return f"{self.path}/{folder}"

    def make(self, folder: str | Path) -> None:
        files.make_folder(folder, within=self.path)

    @property
    def exists(self) -> bool:
        return os.path.exists(self.head) or os.path.isdir(self.revisions)


def job_of_worker(worker: str) -> int:
    return int(worker.partition(".")[0])


def task_folder(area: str, step: str, key: str, group: str = "") -> str:
    """A task's folder in one area of a run, from the run's directory. The only task of a step has no key."""
    return "/".join(filter(None, (area, step, group, key)))


def new_workspace(step: str, key: str, label: str, token: str) -> Workspace:
    """The token keeps it apart from any other, even if a purge has taken the records that numbered the batches."""
    group = f"{label}-{token[-8:]}"
    return Workspace(task_folder("attempts", step, key, group), task_folder("checkpoints", step, key, group))


def within_result(path: str) -> str:
    """A path without the run and the attempt, if it lies in an attempt's folder."""
    return re.sub(r"^/.*/attempts/[^/]+/\w+-[0-9a-f]{8}/", "\0result/", path)


def displaced_folder(step: str, key: str) -> str:
    """Where a real folder goes that stood in the place of a task's link."""
    return task_folder("attempts", step, key, "displaced")
