"""Late fan-outs, skips, loops and their pairs under kills, edits and commands, on both kinds of site."""

import json
from collections import Counter
from dataclasses import replace
from functools import partial

import pytest
from hypothesis import strategies as st
from hypothesis.stateful import initialize, invariant, rule

from hpckit.engine import derive, expanding, followups, publishing, standby, temporary
from hpckit.engine.task import State
from hpckit.records.queue import JobState
from hpckit.records.recipe import digest
from tests.engine.flow_world import FlowWorld
from tests.engine.flows import FLOWS
from tests.engine.machine import WHICH, WRITES, Machine, explore, how_many, pick
from tests.engine.simulated import SimulatedBackend
from tests.engine.world import FOREVER

MOODS = st.integers(0, 3)


class Campaign(Machine):
    def __init__(self, flow, is_grouped=False):
        super().__init__()
        self.nodes, self.is_grouped = FLOWS[flow], is_grouped
        #: Whether a user looks in after the last fault.
        self.looks_in = False
        #: Whether a retry may fall due where no job can submit it, even after the user has looked in.
        self.retry_may_wait = False
        #: The steps that may rightly do the same work twice.
        self.repeated = {node.name for node in self.nodes if node.temporary}

    def step(self, which):
        return pick(list(self.world.nodes), which)[0]

    @initialize(
        jobs_submit=st.booleans(),
        packed=st.booleans(),
        retries=st.integers(0, 1),
        moods=st.lists(MOODS, min_size=7, max_size=7),
        rounds=st.sampled_from([0, 1, 2, 3, 12]),
        looks_in=st.booleans(),
        limit=st.sampled_from([None, None, "max_array", "max_jobs"]),
        left_out=st.sampled_from([0, 0, 2]),
    )
    def first_submit(self, jobs_submit, packed, retries, moods, rounds, looks_in, limit, left_out):
        """The steps that are `left_out` come with the first edit."""
        nodes = self.nodes[: len(self.nodes) - left_out]
        self.world = FlowWorld(self.folder, self.patches, nodes, jobs_submit, packed, retries, gpus=1)
        self.world.together = [node.name for node in self.nodes if self.is_grouped]
        if limit == "max_array":
            self.world.backend.max_array = 1
        elif limit == "max_jobs" and jobs_submit:
            self.world.backend.max_jobs = 4
        for node, mood in zip(self.nodes, moods, strict=False):
            self.world.moods[node.name] = mood
        self.looks_in = looks_in
        self.world.submit().run(FOREVER)
        for _ in range(rounds):
            self.everything_runs(FOREVER)

    @rule(which=WHICH, version=st.integers(0, 1), mood=MOODS, rounds=st.integers(1, 3), writes=WRITES)
    def an_edit(self, which, version, mood, rounds, writes):
        self.world.versions[self.step(which)], self.world.moods[self.step(which)] = version, mood
        self.world.rounds = rounds
        for node in self.nodes:
            self.world.add(node)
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

    @rule(writes=WRITES)
    def replaced_results_are_removed(self, writes):
        self.world.command("remove_replaced").run(writes)

    @rule(which=WHICH, writes=st.integers(0, 30), is_cut_off=st.booleans())
    def a_kill(self, which, writes, is_cut_off):
        """The processes of a node that is cut off go on, although Slurm has given their job up."""
        for actor in pick(self.world.alive(), which):
            actor.run(writes)
            # Any other death leaves a task that needs another job.
            is_final = actor in self.world.working and not (self.world.retries or self.world.packed)
            jobs = [own for own in self.world.backend.running() if own.process is actor]
            if is_cut_off and jobs:
                self.world.backend.end(jobs[0], JobState.NODE_FAILURE, kill=False)
            else:
                actor.kill()
            self.needs_user |= self.world.backend.max_jobs is not None  # it may have had no room for a helper
            self.needs_user |= actor.name != "job" or not (self.world.profile.submit_from_nodes or is_final)

    @rule(which=WHICH, total=st.integers(0, 2))
    def tasks_break(self, which, total):
        self.world.broken ^= {(self.step(which), total)}
        self.retry_may_wait |= self.retries_wait

    @rule()
    def a_task_fails_once(self):
        self.world.failures = 1
        self.retry_may_wait |= self.retries_wait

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

    def check_the_end(self):
        self.check_that_it_ends()
        self.check_that_it_can_be_completed()
        self.check_an_undisturbed_rerun()

    def check_that_it_ends(self):
        world = self.world
        if self.looks_in:
            world.clock.now += 30
            world.advance().run(FOREVER)
            self.needs_user = False
        world.drain()
        assert self.needs_user or self.retry_may_wait or world.look().finished, "the run stalls with nobody logged in"
        self.tick_until_it_ends()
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

    def check_an_undisturbed_rerun(self):
        """A step runs again in another mood. All the work that follows is needed, and was in the plan's cost."""
        world, step = self.world, self.step(len(self.world.written))
        world.moods[step] += 1
        self.repeated.add(step)
        before, spent, bound = set(world.written), world.gpu_hours(), world.plan(force=[step]).gpu_hours
        world.finish(force=[step])
        self.all_is_well()
        state = world.look()
        used = {result.result_id for task in state.all_tasks() for result in (*task.rounds, task.result) if result}
        if not any(node.temporary for node in self.nodes):
            assert set(world.written) - before <= used, "a task has run for nothing"
        assert world.gpu_hours() - spent <= bound + 1e-9, "more was submitted than the plan had costed"


@pytest.mark.parametrize("flow", FLOWS)
@pytest.mark.parametrize("examples", [12, pytest.param(100, marks=pytest.mark.slow)])
def test_no_history_breaks_an_invariant(flow, examples):
    explore(partial(Campaign, flow), flow, how_many(examples), steps=10)


@pytest.mark.slow
@pytest.mark.parametrize("flow", FLOWS)
def test_no_history_of_a_group_breaks_an_invariant(flow):
    explore(partial(Campaign, flow, is_grouped=True), flow, how_many(40), steps=10)


def the_skip_of_a_late_step_gives_an_empty_list(monkeypatch):
    monkeypatch.setattr(derive, "_names_to_come", lambda state, name: None)


def a_sweep_consumes_the_step_that_gave_its_list(monkeypatch):
    list_tasks = expanding.list_tasks

    def with_the_source(state, name, *others):
        return replace(list_tasks(state, name, *others), step_recipe=state.unexpanded[name].identity)

    monkeypatch.setattr(expanding, "list_tasks", with_the_source)


def a_loop_ends_with_its_first_round(monkeypatch):
    monkeypatch.setattr("hpckit.engine.task._has_converged", lambda value, field: True)


def no_job_looks_at_what_it_has_decided(monkeypatch):
    monkeypatch.setattr(followups, "decides", lambda plan, step: False)


def nothing_stands_by(monkeypatch):
    monkeypatch.setattr(standby, "stages", lambda *arguments: [])


def a_temporary_output_waits_for_no_reader(monkeypatch):
    monkeypatch.setattr(temporary, "_is_done", lambda task: True)


def a_path_is_published_only_once(monkeypatch):
    monkeypatch.setattr(publishing, "digest", lambda value: digest(value[-1]))


def an_array_has_no_throttle(monkeypatch):
    monkeypatch.setattr(SimulatedBackend, "_is_throttled", lambda backend, own: False)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "flow", "finding"),
    [
        (the_skip_of_a_late_step_gives_an_empty_list, "a condition in a fan-out", "a task has run that should not"),
        (a_sweep_consumes_the_step_that_gave_its_list, "a fan-out in a condition", "the same work was done twice"),
        (a_loop_ends_with_its_first_round, "a loop in a fan-out", "a loop ended in the wrong round"),
        (no_job_looks_at_what_it_has_decided, "a fan-out in a condition", "stalls with nobody logged in"),
        (nothing_stands_by, "a loop in a fan-out", "stalls with nobody logged in"),
        (a_temporary_output_waits_for_no_reader, "temporary outputs", "a file is gone that a task still needs"),
        (a_path_is_published_only_once, "tolerated failures", "another result is published"),
        (an_array_has_no_throttle, "tolerated failures", "more tasks run at once"),
    ],
)
def test_the_machine_finds_a_fault_that_is_put_in(monkeypatch, fault, flow, finding):
    fault(monkeypatch)
    with pytest.raises(AssertionError, match=finding):
        explore(partial(Campaign, flow), flow, 100, steps=10)
