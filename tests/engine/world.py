"""A project, a simulated cluster and the real engine, in one process.

Only a task's own work is stood in for. It writes what it is and what it read, in two steps, so a file says who made it.
"""

import json
import shlex
from dataclasses import replace
from functools import partial
from pathlib import Path

import hpckit
from hpckit.api.submit import start
from hpckit.backends.allocation import Allocation
from hpckit.backends.grouped import GroupedBackend
from hpckit.engine import observe, prepare
from hpckit.engine.advance import advance
from hpckit.engine.assess import assess
from hpckit.records import files, groups, ledger
from hpckit.records.attempt import Start, Workspace
from hpckit.records.layout import RunDir
from hpckit.records.queue import Job, JobState
from hpckit.records.reading import read_records, read_request
from hpckit.runtime import host, job, slot
from hpckit.runtime.agenda import Agenda
from hpckit.runtime.supervisor import Exit
from hpckit.runtime.task import Task
from tests.engine import actors
from tests.engine.simulated import SimulatedBackend

STEPS = ("first", "second", "gather")
FOREVER = 10**6


class NoSignals:
    stopped = None

    def await_stop(self, seconds):
        if seconds >= 0.5:
            actors.time.sleep(seconds)
        return False

    def sleep(self, seconds):
        actors.time.sleep(seconds)


def _in_job():
    return actors.current().name != "user"


class World:
    def __init__(self, folder, monkeypatch, packed=False, saves=False, keep=1, jobs_submit=True, together=()):
        """`together` names the steps of a group."""
        self.together = together
        self.folder, self.packed, self.saves, self.keep = folder, packed, saves, keep
        self.versions, self.width = dict.fromkeys(STEPS, 0), 2
        self.run = RunDir(folder / "runs" / "flow.x")
        timing = {"file_latency": 5, "poll_interval": 1, "submit_grace": 20}
        self.profile = hpckit.Profile(run_root=str(folder / "runs"), submit_from_nodes=jobs_submit, **timing)
        self.clock, self.actors = actors.Clock(), []
        self.backend = SimulatedBackend(
            self.profile, self._launch, actors.before_write, _in_job, lambda: self.clock.now
        )
        #: How many of the next tasks fail, and by attempt what each task has written.
        self.failures, self.written = 0, {}
        actors.install(monkeypatch, self.clock)
        monkeypatch.setattr(prepare, "default_backend", lambda: "slurm")
        for module in (prepare, observe):
            monkeypatch.setattr(module, "open_run_backend", lambda *_: self.with_groups)
        monkeypatch.setattr(slot, "run_attempt", lambda task, limits: self._work(task, limits.signals, limits.deadline))
        monkeypatch.setattr(slot, "can_spawn", lambda task: False)
        monkeypatch.setattr(slot.Slot, "_look_at_peers", lambda slot: None)
        monkeypatch.setattr(host, "fork", partial(self._fork, "advancing"))
        monkeypatch.setattr(host, "reap", self._reap)
        monkeypatch.setattr(host, "send", lambda pid, number: self.actors[abs(pid)].kill())
        monkeypatch.setattr(host, "_kill_processes_of", lambda job: None)
        monkeypatch.setattr(host.inner, "start", self._start_inner)

    @property
    def with_groups(self):
        return GroupedBackend(self.backend, self.run)

    def group_of(self, step):
        return "together" if step in self.together else None

    def workflow(self):
        def step(name, reads="", **keys):
            command = f"work {self.versions[name]} {reads} {{{{ outputs.x }}}}"
            keys["group"] = self.group_of(name)
            return hpckit.Step(run=command, outputs={"x": "x"}, retries=2, keep=self.keep, **keys)

        sweep = {"i": list(range(self.width))}
        steps = {
            "first": step("first", "{{ i }}", sweep=sweep, pack=False, checkpoint=self.saves),
            "second": step("second", "{{ steps.first.x }}", each="first", pack=self.packed),
            "gather": step("gather", "{{ steps.second.x }}"),
        }
        return hpckit.Workflow("flow", steps, directory=self.folder)

    def spawn(self, name, main):
        self.actors.append(actors.Actor(name, main))
        return self.actors[-1]

    def submit(self, **options):
        workflow = self.workflow()

        def main():
            start(hpckit.plan(workflow, label="x", site=self.profile, **options))

        return self.spawn("user", main)

    def command(self, method, **arguments):
        """One of a Run's methods, by its name."""

        def main():
            getattr(hpckit.Run(self.run), method)(**arguments)

        return self.spawn("user", main)

    def alive(self):
        """The actors that could go on, those whose jobs were given up included."""
        self.backend.schedule()
        return [actor for actor in self.actors if actor.poll() is None]

    def drain(self):
        """Until the queue is empty and every actor has ended."""
        for _ in range(300):
            if not self.alive() and not any(own.job.alive for own in self.backend.all):
                return
            for actor in self.alive():
                actor.run(FOREVER)
            self.clock.now += 1
        raise AssertionError("the run's jobs never end")

    def look(self, fold_above=None):
        records = read_records(self.run, fold_above=fold_above)
        return assess(records, observe.observe(records, self.with_groups), self.clock.now, patient=True)

    def close(self):
        for actor in self.actors:
            actor.kill()
            actor.run(FOREVER)

    def _launch(self, own):
        role, _, *words = shlex.split(own.submission.request.body[0])[5:]
        if role == "advance":
            return self.spawn("helper", lambda: job.advance_from_job(self.run))
        own.submission.request.log.with_name(f"job-{own.job.index}.log").write_text("")
        if role == "group":
            return self.spawn("host", lambda: self._host(own.job, words[0], int(words[1])))
        return self.spawn("job", lambda: self._job(own.job, words[0], int(words[1])))

    def _host(self, own, group, number):
        """What `run_host` does. Its processes are actors, and their ids are their places in `actors`."""
        folder = groups.host_dir(self.run, group, number)
        record = files.read_existing(folder.record, groups.Host)
        allocation = Allocation("slurm", own.id, 0, ("n0",))
        if not own.name.endswith(record.token) or not host._holds_receipt(
            folder, allocation, read_request(self.run).plan
        ):
            return 1
        agenda = Agenda(record.shape, self.clock.now + record.shape.time)
        return host._Runner(self.run, folder, record, allocation, agenda, self.clock.now, NoSignals()).work()

    def _start_inner(self, run, folder, record, order, is_here):
        def main():
            entry = ledger.read_entry(run, order.step, order.number)
            entry.dir.job_log(order.index).write_text("")
            return self._job(Job(order.job, order.index, entry.batch.token, JobState.RUNNING), order.step, order.number)

        return self._fork("job", main)

    def _fork(self, name, main):
        actors.current().children.append(self.spawn(name, main))
        return len(self.actors) - 1

    def _reap(self, pids):
        return {pid: self.actors[pid].poll() for pid in pids if self.actors[pid].poll() is not None}

    def _job(self, own, step, number):
        """What `run_job` does, without forking."""
        task = Task.open(self.run, step, number)
        if not own.name.endswith(task.batch.token) or not job.holds_receipt(
            task, Allocation("slurm", own.id, own.index, ())
        ):
            return 1
        task = job.await_tasks(task)
        if not task.batch.positions(own.index):
            return 0
        begun = Start(0, own.index, Workspace("", ""))
        template = replace(task, worker=f"{own.index}.0") if task.batch.journaled else task
        if task.step.warm:
            template = replace(template, reports={})
        succeeded = slot.Slot(template, begun, None, signals=NoSignals()).work()
        if job.leave(task, own.index):
            job.advance_from_job(self.run, patience=0)
        return 0 if succeeded else 1

    def _work(self, task, signals, deadline):
        name, version = f"{task.batch.token}.{task.position}", int(task.step.action.split()[1])
        reads = [task.lookup(f"steps.{parent}.x") for parent in task.step.parents]
        paths = [path for own in reads for path in (own if isinstance(own, list) else [own])]
        try:
            made = {"by": name, "version": version, "read": [json.loads(Path(p).read_text())["by"] for p in paths]}
            output = Path(task.lookup("outputs.x"))
            actors.before_write()
            output.write_text("torn")
            if task.step.checkpoint:
                Path(task.lookup("task.checkpoint"), "saved").write_text(name)
            actors.before_write()
            if self.failures:
                self.failures -= 1
                return Exit(1)
            output.write_text(json.dumps(made))
        except OSError:
            return Exit(1)
        self.written[name] = made
        return Exit(0)

    def advance(self):
        return self.spawn("user", lambda: advance(self.run, self.with_groups) and None)
