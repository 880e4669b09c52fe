"""Late fan-outs, skips, loops and their pairs under kills, edits and commands, on both kinds of site.

HPCKIT_MACHINE_EXAMPLES sets how many histories are tried for each workflow.
"""

import json
import os
import shutil
import tempfile
from collections import Counter
from pathlib import Path

import pytest
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule, run_state_machine_as_test

from hpckit.engine.task import State
from hpckit.records.queue import JobState
from tests.engine.flow_world import FlowWorld
from tests.engine.flows import FLOWS
from tests.engine.test_state_machine import WHICH, WRITES, pick
from tests.engine.world import FOREVER

MOODS = st.integers(0, 3)


class Campaign(RuleBasedStateMachine):
    def __init__(self, flow):
        super().__init__()
        self.nodes, self.world = FLOWS[flow], None
        self.folder, self.patches = Path(tempfile.mkdtemp(prefix="hpckit-machine-")), pytest.MonkeyPatch()
        #: Whether only a user can move the run on, and whether one looks in after the last fault.
        self.needs_user = self.looks_in = False
        #: The steps that may rightly do the same work twice.
        self.repeated = {node.name for node in self.nodes if node.temporary}

    def step(self, which):
        return self.nodes[which % len(self.nodes)].name

    @initialize(
        jobs_submit=st.booleans(),
        packed=st.booleans(),
        retries=st.integers(0, 1),
        moods=st.lists(MOODS, min_size=7, max_size=7),
        rounds=st.sampled_from([0, 1, 2, 3, 12]),
        looks_in=st.booleans(),
    )
    def first_submit(self, jobs_submit, packed, retries, moods, rounds, looks_in):
        self.world = FlowWorld(self.folder, self.patches, self.nodes, jobs_submit, packed, retries)
        for name, mood in zip(self.world.nodes, moods, strict=False):
            self.world.moods[name] = mood
        self.looks_in = looks_in
        self.world.submit().run(FOREVER)
        for _ in range(rounds):
            self.everything_runs(FOREVER)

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

    @rule(which=WHICH, version=st.integers(0, 1), mood=MOODS, rounds=st.integers(1, 3), writes=WRITES)
    def an_edit(self, which, version, mood, rounds, writes):
        self.world.versions[self.step(which)], self.world.moods[self.step(which)] = version, mood
        self.world.rounds = rounds
        self.world.submit().run(writes)

    @rule(which=WHICH, mood=MOODS, writes=WRITES)
    def a_step_is_forced(self, which, mood, writes):
        self.world.moods[self.step(which)] = mood
        self.repeated.add(self.step(which))
        self.world.submit(force=[self.step(which)]).run(writes)

    @rule(which=WHICH, retry=st.booleans(), writes=WRITES)
    def only_a_part_is_submitted(self, which, retry, writes):
        self.world.submit(until=[self.step(which)], retry=retry).run(writes)

    @rule(
        method=st.sampled_from(["cancel", "retry"]),
        which=st.one_of(st.none(), WHICH),
        tasks=st.sampled_from([(), (0,), (1,)]),
        writes=WRITES,
    )
    def a_command(self, method, which, tasks, writes):
        choice = {} if which is None else {"steps": [self.step(which)], "tasks": tasks}
        self.world.command(method, **choice).run(writes)

    @rule(which=WHICH, writes=st.integers(0, 30), is_cut_off=st.booleans())
    def a_kill(self, which, writes, is_cut_off):
        """The processes of a node that is cut off go on, although Slurm has given their job up."""
        for actor in pick(self.world.alive(), which):
            actor.run(writes)
            jobs = [own for own in self.world.backend.running() if own.process is actor]
            if is_cut_off and jobs:
                self.world.backend.end(jobs[0], JobState.NODE_FAILURE, kill=False)
            else:
                actor.kill()
            self.needs_user |= actor.name != "job" or not self.world.profile.submit_from_nodes

    @rule(which=WHICH, total=st.integers(0, 2))
    def tasks_break(self, which, total):
        self.world.broken ^= {(self.step(which), total)}
        self.needs_user |= self.retries_wait

    @rule()
    def a_task_fails_once(self):
        self.world.failures = 1
        self.needs_user |= self.retries_wait

    @rule(loss=st.sampled_from(["reply", "request"]))
    def sbatch_times_out(self, loss):
        self.world.backend.losses.append(loss)
        self.needs_user = True

    @property
    def retries_wait(self):
        return bool(self.world.retries) and not self.world.profile.submit_from_nodes

    @invariant()
    def all_is_well(self):
        if self.world:
            self.check_no_work_is_done_twice(self.world.check())

    def check_no_work_is_done_twice(self, state):
        attempts = [attempt for entry in state.records.entries() for attempt in entry.attempts()]
        counts = Counter()
        for made in (self.world.written[own.result_id] for own in attempts if own.succeeded and not own.removed):
            if made["step"] not in self.repeated:
                counts[json.dumps([made[key] for key in ("step", "params", "version", "read", "previous")])] += 1
        assert max(counts.values(), default=1) == 1, f"the same work was done twice: {counts.most_common(1)}"

    def teardown(self):
        try:
            if self.world:
                self.check_that_it_ends()
                self.check_that_it_can_be_completed()
        finally:
            if self.world:
                self.world.close()
            self.patches.undo()
            shutil.rmtree(self.folder)

    def check_that_it_ends(self):
        world = self.world
        world.failures = 0
        world.backend.losses.clear()
        if self.looks_in:
            world.clock.now += 30
            world.advance().run(FOREVER)
            self.needs_user = self.retries_wait and bool(world.broken)
        world.drain()
        assert self.needs_user or world.look().finished, "the run stalls with nobody logged in"
        for _ in range(12):
            if world.look().finished:
                break
            world.clock.now += 30
            world.advance()
            world.drain()
        else:
            raise AssertionError("the run never ends")
        self.all_is_well()

    def check_that_it_can_be_completed(self):
        world = self.world
        world.broken.clear()
        world.clock.now += 30
        world.finish(retry=True)
        self.all_is_well()
        state = world.look()
        for name, tasks in state.tasks.items():
            for task in tasks:
                assert task.state is not State.CANCELLED and not task.counted, "a task was not tried again"
                if task.result and world.nodes[name].publish:
                    made = json.loads(world.published(name, task.task.params).read_text())
                    assert made["by"] == task.result.result_id, "another result is published"
                if task.result and world.nodes[name].temporary and state.state is State.SUCCEEDED:
                    assert not world.output_of(task.result).exists(), "a temporary output is left"


def explore(flow, examples):
    chosen = settings(
        max_examples=examples, stateful_step_count=10, phases=[Phase.generate], suppress_health_check=list(HealthCheck),
        report_multiple_bugs=False,
    )  # fmt: skip
    run_state_machine_as_test(lambda: Campaign(flow), settings=chosen)


@pytest.mark.parametrize("flow", FLOWS)
@pytest.mark.parametrize("examples", [12, pytest.param(200, marks=pytest.mark.slow)])
def test_no_history_breaks_an_invariant(flow, examples):
    explore(flow, int(os.environ.get("HPCKIT_MACHINE_EXAMPLES", examples)))
