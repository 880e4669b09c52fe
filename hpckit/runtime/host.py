"""What a group's job does: run the batches that are posted to it, advance the run, and exit once it has no work."""

from __future__ import annotations

import contextlib
import signal
import sys
import time
from collections.abc import Iterable
from dataclasses import dataclass, field

from hpckit.backends.allocation import Allocation, current_allocation
from hpckit.backends.base import INNER_JOB
from hpckit.backends.local import KILL_WAIT
from hpckit.model.errors import HpckitError
from hpckit.node.binding import assume_gpus
from hpckit.node.signals import Signals, fork, reap, send
from hpckit.records import files, groups, ledger
from hpckit.records.batch import Receipt
from hpckit.records.files import DamagedRecordError
from hpckit.records.groups import CLOSING, Host, HostDir, InnerStates, Tenure
from hpckit.records.layout import RunDir
from hpckit.records.plan import RunPlan
from hpckit.records.queue import JobState
from hpckit.records.reading import read_request
from hpckit.records.revisions import read_plan
from hpckit.runtime import inner
from hpckit.runtime.agenda import Agenda, InnerJob
from hpckit.runtime.job import advance_from_job

#: Seconds between looks for new postings and cancels, and between notes that the host still holds its nodes.
POLL = 1
HEARTBEAT = 60


def run_host(run: RunDir, group: str, number: int, token: str) -> int:
    began, allocation, plan = time.time(), current_allocation(), read_request(run).plan
    folder = groups.host_dir(run, group, number)
    host = files.read_existing(folder.record, Host)
    if host.token != token or not _holds_receipt(folder, allocation, plan):
        print("hpckit: another job has this work", file=sys.stderr)
        return 1
    assume_gpus(host.shape, plan.profile)
    agenda = Agenda(host.shape, allocation.deadline or began + -(-host.shape.time // 60) * 60)
    return _Runner(run, folder, host, allocation, agenda, began).work()


def _holds_receipt(folder: HostDir, allocation: Allocation, plan: RunPlan) -> bool:
    job = folder.job()
    if job is None:
        is_elsewhere = allocation.cluster not in ("", plan.cluster)
        own = f"{allocation.job};{allocation.cluster}" if is_elsewhere else allocation.job
        job = ledger.claim_receipt(folder, Receipt(own, time=time.time())).job
    return (job or "").partition(";")[0] == allocation.job


@dataclass
class _Process:
    job: InnerJob
    #: The state that it will have because it was stopped, and when to kill it.
    fate: JobState | None = None
    kill_at: float = 0.0


@dataclass
class _Runner:
    run: RunDir
    folder: HostDir
    host: Host
    allocation: Allocation
    agenda: Agenda
    began: float
    signals: Signals = field(default_factory=Signals)
    _processes: dict[int, _Process] = field(default_factory=dict)
    _plans: dict[str, RunPlan] = field(default_factory=dict)
    #: The postings that it has read.
    _read: int = 0
    _is_closed: bool = False
    #: The process that is advancing the run, and the exit code of the last one.
    _advancing: int | None = None
    _code: int = 0
    #: Whether a job has ended since the last advance began, and whether one has failed.
    _has_news: bool = True
    _has_failures: bool = False
    _noted: float = 0.0

    def work(self) -> int:
        """Gives 0 only if the run needs no further advance. Otherwise the helper behind this job does that."""
        try:
            while not self.signals.stopped and not self._is_closed:
                self._turn()
            if self.signals.stopped:
                self._wind_up()
                return 1
            if self.agenda.jobs(JobState.PENDING):
                return self._advance()  # these go to a new host
            return self._code
        finally:
            self._note_tenure()

    def _turn(self) -> None:
        if time.time() > self._noted + HEARTBEAT:
            self._note_tenure()
        self._reap()
        if self.signals.stopped:
            return
        self._take_postings()
        self._enforce()
        self._start_jobs()
        if self._advancing is None and (self._has_failures or (self._has_news and not self._processes)):
            self._has_news = self._has_failures = False
            self._start_advancing()
        if self.signals.stopped:
            return
        if self._processes or self._advancing:
            self.signals.sleep(POLL)
        elif not self._is_closed:
            self._is_closed = files.claim(self.folder.posting(self._read), CLOSING)

    def _take_postings(self) -> None:
        for posting in groups.read_postings(self.folder, self._read):
            place, self._read = self._read, self._read + 1
            if posting == CLOSING:
                self._is_closed = True
                return
            with contextlib.suppress(DamagedRecordError):  # the next advance submits its tasks anew
                batch = ledger.read_entry(self.run, posting.step, posting.number).batch
                if batch.plan not in self._plans:
                    self._plans[batch.plan] = read_plan(self.run, batch.plan)
                edges = self._plans[batch.plan].steps[batch.step].edges
                self.agenda.add(place, batch, {edge.label: edge.parent for edge in edges}, posting.throttle)

    def _enforce(self) -> None:
        """Carry out cancels and time limits, as Slurm does."""
        now, names = time.time(), self.folder.names()
        for job in self.agenda.jobs(JobState.PENDING):
            if self.folder.is_cancelled(job.place, job.index, names):
                job.state = JobState.CANCELLED
        for pid, process in self._processes.items():
            job = process.job
            if process.fate:
                if now >= process.kill_at:
                    send(-pid, signal.SIGKILL)
                continue
            if self.folder.is_cancelled(job.place, job.index, names):
                process.fate = JobState.CANCELLED
            elif job.seat and now >= job.seat.deadline:
                process.fate = JobState.TIMEOUT
            if process.fate:
                process.kill_at = now + KILL_WAIT
                send(pid, signal.SIGTERM)

    def _start_jobs(self) -> None:
        changed = list(self.agenda.step(time.time()))
        self._record(changed)
        for job in changed:
            if job.seat is None:
                continue
            nodes = [self.allocation.nodes[place] for place in job.seat.nodes]
            own_id, batch = groups.inner_id(self.allocation.job, job.place), job.batch
            order = inner.Order(own_id, job.index, batch.step, batch.number, nodes, job.seat.gpus, job.seat.deadline)
            pid = inner.start(self.run, self.folder, self.host, order, is_here=job.seat.nodes[0] == 0)
            self._processes[pid] = _Process(job)

    def _reap(self) -> None:
        if self._advancing:
            for code in reap([self._advancing]).values():
                self._advancing, self._code = None, code
        codes, ended = reap(self._processes), []
        # Slurm signals all the host's processes at once, and a job's death may be seen before the host's own signal.
        is_stopped = any(codes.values()) and self.signals.await_stop(0.05)
        for pid, code in codes.items():
            process = self._processes.pop(pid)
            send(-pid, signal.SIGKILL)
            if code < 0:
                _kill_processes_of(f"{groups.inner_id(self.allocation.job, process.job.place)}.{process.job.index}")
            if code and not process.fate and is_stopped:
                continue  # only Slurm knows why, so its state follows from the host's
            if code:
                process.job.state, self._has_failures = process.fate or JobState.FAILED, True
            else:
                process.job.state = JobState.COMPLETED
            self._has_news = True
            ended.append(process.job)
        self._record(ended)

    def _wind_up(self) -> None:
        """Slurm is ending the host. The tasks have until it kills them to save their work."""
        for pid, process in self._processes.items():
            if process.job.seat and process.job.seat.nodes[0] == 0:  # srun would answer by killing its job
                send(pid, signal.SIGTERM)
        while self._processes:
            self.signals.sleep(POLL)
            self._reap()

    def _record(self, changed: Iterable[InnerJob]) -> None:
        for place in {job.place for job in changed}:
            array = self.agenda.arrays[place]
            unsatisfied = tuple(job.index for job in array if job.is_unsatisfied)
            states = InnerStates(tuple(job.state for job in array), unsatisfied)
            files.publish(self.folder.states(place), states, sync=False)

    def _note_tenure(self) -> None:
        self._noted = time.time()
        with contextlib.suppress(OSError):  # a full disk is for the tasks to report
            files.publish(self.folder.tenure, Tenure(self.began, self._noted), sync=False)

    def _start_advancing(self) -> None:
        """In a process of its own, so that a slow controller holds up no task."""
        import hpckit.engine.advance  # noqa: F401  # loaded here, so that every later fork has it

        self._advancing = fork(self._advance)

    def _advance(self) -> int:
        from hpckit.engine.advance import advance
        from hpckit.engine.observe import backend_of

        request = read_request(self.run)
        if request.plan.profile.submit_from_nodes:
            return advance_from_job(self.run, patience=0)
        try:
            advance(self.run, backend_of(request), may_submit=False, within=self.folder)
        except HpckitError as error:
            print(f"hpckit: could not advance the run from this node: {error}", file=sys.stderr)
            return error.exit_code
        return 0


def _kill_processes_of(job: str) -> None:
    """A job that was killed leaves its task's processes behind, which would keep GPUs that are handed out again."""
    import psutil

    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            # An srun that is killed leaves a copy of itself, which ends the processes on the other nodes.
            if process.environ().get(INNER_JOB) == job and process.name() != "srun":
                process.kill()
