"""What the state machines share: a world, the rules that let its actors go on, and the search for a history.

HPCKIT_MACHINE_EXAMPLES sets how many histories are tried, and HPCKIT_MACHINE_SEED gives others.
"""

import os
import shutil
import sys
import tempfile
from pathlib import Path

import pytest
from hypothesis import HealthCheck, Phase, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, rule, run_state_machine_as_test

from hpckit.records.queue import JobState
from tests.engine.world import FOREVER

#: How many writes an actor makes before it is paused, and which of several things is meant.
WRITES = st.one_of(st.integers(1, 12), st.integers(1, 45), st.just(FOREVER))
WHICH = st.integers(0, 11)


def pick(items, which):
    """A list of one of them, or of none."""
    return items[which % len(items) :][:1] if items else []


class Machine(RuleBasedStateMachine):
    """A subclass makes the `world` as it is initialized, and has `check_the_end`."""

    def __init__(self):
        super().__init__()
        self.folder, self.patches = Path(tempfile.mkdtemp(prefix="hpckit-machine-")), pytest.MonkeyPatch()
        self.world = None
        #: Whether only a user can move the run on.
        self.needs_user = False

    @rule(writes=WRITES)
    def everything_runs(self, writes):
        for actor in self.world.alive():
            actor.run(writes)

    @rule(which=WHICH, writes=WRITES)
    def one_actor_runs(self, which, writes):
        for actor in pick(self.world.alive(), which):
            actor.run(writes)

    @rule(seconds=st.sampled_from([1, 30]), writes=WRITES)
    def a_tick(self, seconds, writes):
        self.world.clock.now += seconds
        self.world.advance().run(writes)

    @rule(loss=st.sampled_from(["reply", "request"]))
    def sbatch_times_out(self, loss):
        self.world.backend.losses.append(loss)
        self.needs_user = True  # it may be a helper that is lost

    def tick_until_it_ends(self):
        for _ in range(12):
            state = self.world.look()
            if state.finished or not state.records.has_plan:
                return
            self.world.clock.now += 30
            self.world.advance()
            self.world.drain()
        raise AssertionError("the run never ends")

    def teardown(self):
        try:
            if self.world and sys.exception() is None:
                self.world.failures = 0
                self.world.backend.losses.clear()
                self.check_the_end()
        finally:
            if self.world:
                self.world.close()
            self.patches.undo()
            shutil.rmtree(self.folder)


class MachineWithFaults(Machine):
    """For a world in which jobs may submit, and tasks have retries."""

    @rule(which=WHICH, writes=st.integers(0, 12))
    def a_kill(self, which, writes):
        for actor in pick(self.world.alive(), which):
            actor.run(writes)
            actor.kill()
            self.needs_user |= actor.name in ("user", "helper")

    @rule(which=WHICH, writes=st.integers(1, 8), rounds=st.integers(0, 4))
    def a_node_is_cut_off(self, which, writes, rounds):
        """Slurm gives its job up, and the others go on. The job's processes may come back at any time."""
        self.world.backend.schedule()
        for own in pick(self.world.backend.running(), which):
            own.process.run(writes)
            self.world.backend.end(own, JobState.NODE_FAILURE, kill=False)
            self.needs_user |= own.process.name == "helper"
            for _ in range(rounds):
                for actor in self.world.alive():
                    if actor is not own.process and actor not in own.process.children:
                        actor.run(FOREVER)

    @rule(count=st.integers(1, 3))
    def tasks_fail(self, count):
        self.world.failures = count


def how_many(examples):
    return int(os.environ.get("HPCKIT_MACHINE_EXAMPLES", examples))


def explore(make_machine, name, examples, steps):
    """`name` seeds the histories."""
    chosen = settings(
        max_examples=examples, stateful_step_count=steps, phases=[Phase.generate],
        suppress_health_check=list(HealthCheck), report_multiple_bugs=False,
    )  # fmt: skip
    seeded = seed(name + os.environ.get("HPCKIT_MACHINE_SEED", ""))
    run_state_machine_as_test(seeded(lambda: make_machine()), settings=chosen)
