"""An executor's manager and workers, while calls keep coming, are cancelled, and lose their jobs or their submitter."""

import pickle
import sys
import time
from collections import Counter

import pytest
from hypothesis import strategies as st
from hypothesis.stateful import initialize, invariant, rule

from hpckit.engine import feeding
from hpckit.engine.task import State
from hpckit.executor import runs
from hpckit.executor.manager import Manager
from hpckit.model.errors import CallError
from hpckit.records.calls import Calls, CallWriter
from hpckit.records.layout import RunDir
from hpckit.records.queue import JobState
from hpckit.runtime import pickled
from hpckit.runtime.supervisor import Exit
from tests.engine import actors
from tests.engine.machine import WHICH, WRITES, MachineWithFaults, explore, how_many, pick
from tests.engine.world import FOREVER, World


def square(number):
    """The call. Some take a turn of their own."""
    world = FedWorld.current
    world.begun[number] += 1
    actors.before_write()
    if number % 3 == 1:
        time.sleep(1)
    if world.failures:
        world.failures -= 1
        raise ValueError(number)
    world.returned[number] += 1
    return number * number


class FedWorld(World):
    current = None

    def __init__(self, folder, monkeypatch, workers, retries):
        super().__init__(folder, monkeypatch)
        monkeypatch.chdir(folder)
        monkeypatch.setattr(FedWorld, "current", self)
        monkeypatch.setattr(runs, "default_backend", lambda: "slurm")
        monkeypatch.setattr(time, "thread_time", lambda: 0.0)
        self.workers, self.retries, self.clock.shortest_sleep = workers, retries, 0.5
        #: How often each call has begun and returned, and what the script is to do next.
        self.begun, self.returned, self.orders = Counter(), Counter(), []
        self.futures, self.manager, self._pythons = [], None, {}
        self.script = self.spawn("user", self._script)
        self.script.run(FOREVER)

    def _script(self):
        """The user's thread and the manager's take turns."""
        run = runs.create_run("pool", self.workers, "10s", self.profile, False, {"retries": self.retries})
        self.run = RunDir(run.dir)
        self.manager = Manager(run, CallWriter(self.run, pickle.dumps(pickled.Setup([], sys.version_info[:2], None))))
        try:
            while not self.manager._turn():
                time.sleep(1)
                while self.orders:
                    self.orders.pop(0)()
        finally:
            self.manager._writer.close()

    def submit_call(self):
        arguments = pickle.dumps(((len(self.futures),), {}))
        self.futures.append(self.manager.submit("square", pickle.dumps(square), arguments))

    def _work(self, task, signals, deadline):
        if actors.current() not in self._pythons:
            self._pythons[actors.current()] = pickled._Worker(Calls(self.run))
        try:
            self._pythons[actors.current()].run(task.scope.index)
        except pickled.CallEndedError as ended:
            task.report_fault(ended.outcome, ended.reason, str(ended))
            return Exit(1)
        return Exit(0)


class Campaign(MachineWithFaults):
    @initialize(workers=st.integers(1, 3), retries=st.integers(0, 1), calls=st.integers(1, 9), rounds=st.integers(0, 3))
    def open(self, workers, retries, calls, rounds):
        self.world = FedWorld(self.folder, self.patches, workers, retries)
        self.calls_are_submitted(calls, FOREVER)
        for _ in range(rounds):
            self.everything_runs(FOREVER if rounds < 3 else 20)

    @rule(count=st.integers(1, 9), writes=WRITES)
    def calls_are_submitted(self, count, writes):
        self.world.orders += [self.world.submit_call] * count
        for _ in range(2):  # the manager waits a moment for further calls
            self.world.script.run(writes)

    @rule(which=WHICH, writes=WRITES)
    def a_future_is_cancelled(self, which, writes):
        self.world.orders += [own.cancel for own in pick([own for own in self.world.futures if not own.done()], which)]
        self.world.script.run(writes)

    @rule(writes=WRITES)
    def the_workers_grow_idle(self, writes):
        self.world.clock.now += 15
        for own in self.world.backend.running():
            own.process.run(writes)

    @invariant()
    def all_is_well(self):
        if self.world:
            state = self.world.look()
            self.check_attempts(state)
            self.check_futures(state)

    def check_attempts(self, state):
        for task in state.tasks["calls"]:
            assert sum(attempt.succeeded for attempt in task.history) <= 1, "a call succeeded twice"
            assert sum(attempt.end is None for attempt in task.history) <= 1, "a call belongs to two batches"
        running = sum(task.state is State.RUNNING for task in state.tasks["calls"])
        assert running <= self.world.workers, "more calls run than max_workers"

    def check_futures(self, state):
        world = self.world
        has_lost_a_job = any(own.job.state is JobState.NODE_FAILURE for own in world.backend.all)
        has_lost_a_job |= any(actor.name == "job" and actor.poll() == -9 for actor in world.actors)
        for number, future in enumerate(world.futures):
            if not has_lost_a_job:
                assert world.begun[number] <= world.retries + 1 and world.returned[number] <= 1, "a call ran too often"
            if future.cancelled():
                assert not world.begun[number], "a cancelled call has run"
            elif future.done() and future.exception():
                error = future.exception()
                assert repr(error) == f"ValueError({number})" or (has_lost_a_job and isinstance(error, CallError))
            elif future.done():
                assert future.result() == number * number

    def check_the_end(self):
        world = self.world
        world.orders.append(world.manager.close)
        world.drain()
        self.all_is_well()
        if world.script.poll() == 0:
            assert all(future.done() for future in world.futures), "a future has no outcome"
        assert self.needs_user or world.look().finished, "the run stalls with nobody logged in"
        self.tick_until_it_ends()
        self.all_is_well()


@pytest.mark.parametrize("examples", [25, pytest.param(400, marks=pytest.mark.slow)])
def test_no_history_breaks_an_invariant(examples):
    explore(Campaign, "fed", how_many(examples), steps=14)


def a_withdrawn_call_is_not_shown_to_the_workers(monkeypatch):
    monkeypatch.setattr(pickled.CancelReader, "read", lambda reader: set())
    monkeypatch.setattr(Manager, "_withdraw_cancelled", lambda manager, state: False)


def workers_that_have_a_batch_are_not_counted(monkeypatch):
    monkeypatch.setattr(feeding, "free_workers", lambda state, step: step.max_running)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "finding"),
    [
        (a_withdrawn_call_is_not_shown_to_the_workers, "a cancelled call has run"),
        (workers_that_have_a_batch_are_not_counted, "more calls run than max_workers"),
    ],
)
def test_the_machine_finds_a_fault_that_is_put_in(monkeypatch, fault, finding):
    fault(monkeypatch)
    with pytest.raises(AssertionError, match=finding):
        explore(Campaign, "fed", 200, steps=14)
