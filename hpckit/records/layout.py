"""Every path of a run directory, and the finding of runs."""

from __future__ import annotations

import hashlib
import os
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path

from hpckit.model.errors import InputError, suggest
from hpckit.model.profile import Profile
from hpckit.records import files
from hpckit.records.plan import Head, RunPlan

#: Attempts to a folder. Parallel filesystems slow down on folders of many thousand files.
BUCKET = 200


@dataclass(frozen=True)
class BatchDir:
    path: Path

    @property
    def record(self) -> Path:
        return self.path / "batch.json"

    @property
    def receipt(self) -> Path:
        return self.path / "receipt.json"

    @property
    def script(self) -> Path:
        return self.path / "job.sh"

    @property
    def closing(self) -> Path:
        """How every attempt without an end of its own ended."""
        return self.path / "closed.json"

    @property
    def overdue(self) -> Path:
        """Says since when a completed job's records have been missed."""
        return self.path / "overdue.json"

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

    def farewell(self, job: int) -> Path:
        """Says that a packed job takes no further task."""
        return self.path / f"job-{job}.left"

    def bucket(self, position: int) -> Path:
        return self.path / str(position // BUCKET)

    def mark(self, position: int, kind: str) -> Path:
        """`kind` is started, an outcome, or a running attempt's progress, result, fault or stop.

        The outcome stands in the name, so that listing a folder gives the state of all its attempts.
        """
        return self.bucket(position) / f"{position}.{kind}.json"

    def log(self, position: int) -> Path:
        return self.bucket(position) / f"{position}.log"

    def private(self, position: int) -> Path:
        """Keys and addresses that a running attempt's processes share."""
        return self.bucket(position) / f"{position}.private"


@dataclass(frozen=True)
class RunDir:
    path: Path

    @property
    def name(self) -> str:
        return self.path.name

    @property
    def helper_token(self) -> str:
        """Ends the name of each of this run's helper jobs."""
        return hashlib.sha256(os.fsencode(self.path)).hexdigest()[:10]

    @property
    def head(self) -> Path:
        return self.path / "run.json"

    @property
    def queue(self) -> Path:
        return self.path / "queue.json"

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

    @cached_property
    def steps(self) -> Path:
        return self.path / "steps"

    def plan(self, digest: str) -> Path:
        return self.path / "plans" / f"{digest}.json"

    def code(self, digest: str) -> Path:
        return self.path / "code" / digest

    def task(self, step: str, key: str) -> str:
        """The task's own directory. It is text because a status joins thousands of these."""
        return f"{self.steps}/{step}/{key}".removesuffix("/")

    def checkpoints(self, step: str, key: str, fingerprint: str) -> Path:
        return self.path / "checkpoints" / step / key / fingerprint

    def batches(self, step: str) -> Path:
        return self.path / "batches" / step

    def batch(self, step: str, number: int) -> BatchDir:
        return BatchDir(self.batches(step) / str(number))

    @property
    def is_here(self) -> bool:
        """Whether it belongs to the current directory. A site's run_root holds the runs of every project."""
        if self.path.parent == Path.cwd() / ".hpckit":
            return True
        head = self.read_head()
        return Path.cwd() in (Path(head.origin), Path(head.source), Path(head.source).parent)

    def read_head(self) -> Head:
        return files.read_existing(self.head, Head)

    def read_plan(self, digest: str) -> RunPlan:
        return _read_plan(self.plan(digest))

    def write_plan(self, plan: RunPlan) -> str:
        digest = hashlib.sha256(files.dumps(plan).encode()).hexdigest()[:16]
        if not self.plan(digest).exists():
            files.publish(self.plan(digest), plan)
        return digest


@lru_cache(maxsize=4)
def _read_plan(path: Path) -> RunPlan:
    """A plan is named by its content, so it never changes."""
    return files.read_existing(path, RunPlan)


def run_root(profile: Profile) -> Path:
    return Path(profile.run_root or Path.cwd() / ".hpckit")


def place_run(root: Path, name: str, label: str, source: str) -> RunDir:
    """The directory of this workflow's run. Another file of the same name gets one of its own."""
    plain = RunDir(root / f"{name}.{label}")
    own = RunDir(root / f"{plain.name}.{hashlib.sha256(os.fsencode(source)).hexdigest()[:6]}")
    head = files.read(plain.head, Head)
    taken = head and os.path.exists(head.source) and not os.path.samefile(head.source, source)
    return own if taken or own.head.exists() else plain


def list_runs(root: Path) -> list[RunDir]:
    """Oldest first, by the last `submit`."""
    runs = [run for name in files.list_folder(root) if os.path.exists((run := RunDir(root / name)).head)]
    return sorted(runs, key=lambda run: run.head.stat().st_mtime_ns)


def find_run(root: Path, wanted: str | os.PathLike[str] | None) -> RunDir:
    """The run with this directory, name or label, or the latest of this workflow, or the latest of all."""
    if wanted is not None:
        for run in (RunDir(Path(os.path.abspath(wanted))), RunDir(root / wanted)):
            if os.path.exists(run.head):
                return run
    runs = list_runs(root)
    if not runs:
        raise InputError(
            f"there is no run in {root}", "Start one with `hpckit submit FILE`, or give a run's directory."
        )
    if wanted is None:
        return next((run for run in reversed(runs) if run.is_here), runs[-1])
    word = os.fspath(wanted)
    for run in sorted(runs, key=lambda run: run.is_here)[::-1]:
        if run.name.startswith(f"{word}.") or run.name.endswith(f".{word}"):
            return run
        if run.read_head().source == os.path.abspath(word):
            return run
    raise InputError(f"there is no run '{word}' in {root}", suggest(word, (run.name for run in reversed(runs))))
