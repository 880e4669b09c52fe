"""The engine under kills between any two writes, lost replies, late attempts, edits and purges, also in a group."""

import json
from collections import Counter
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
from hypothesis import strategies as st
from hypothesis.stateful import initialize, invariant, rule

from hpckit.engine.posting import Poster
from hpckit.engine.task import State
from hpckit.records import files
from hpckit.records.batch import Batch
from hpckit.records.layout import Mark
from hpckit.runtime import attempt as attempts
from tests.engine.machine import WHICH, WRITES, MachineWithFaults, explore, how_many, pick
from tests.engine.world import FOREVER, STEPS, World

#: The steps that share a job.
GROUPS = {"none": (), "all": STEPS, "some": STEPS[1:]}


class Campaign(MachineWithFaults):
    def __init__(self, together):
        super().__init__()
        self.together, self.purged = together, set()
        #: Whether old results may be gone, and whether records are.
        self.cleaned = self.damaged = False

    @initialize(
        packed=st.booleans(),
        saves=st.sampled_from([True, True, False]),
        keep=st.integers(0, 1),
        rounds=st.integers(0, 4),
    )
    def first_submit(self, packed, saves, keep, rounds):
        self.world = World(self.folder, self.patches, packed, saves, keep, together=self.together)
        self.world.submit().run(FOREVER)
        for _ in range(rounds):
            self.everything_runs(FOREVER)

    @rule(step=st.sampled_from(STEPS), version=st.integers(0, 2), writes=WRITES)
    def an_edit(self, step, version, writes):
        self.world.versions[step] = version
        self.world.submit().run(writes)

    @rule(width=st.integers(1, 3), retry=st.booleans(), resume=st.booleans(), writes=WRITES)
    def another_sweep(self, width, retry, resume, writes):
        self.world.width = width
        self.world.submit(retry=retry, resume=["first"] if resume and self.world.saves else []).run(writes)

    @rule(method=st.sampled_from(["cancel", "retry", "remove_replaced"]), writes=WRITES)
    def a_command(self, method, writes):
        self.cleaned |= method == "remove_replaced"
        self.world.command(method).run(writes)

    @rule(which=WHICH, then_submit=st.booleans())
    def an_output_is_purged(self, which, then_submit):
        for task in pick([task for task in self.world.look().all_tasks() if task.result], which):
            self.purged.add(output := self.output_of(task.result))
            output.unlink(missing_ok=True)
        if then_submit:
            self.world.submit().run(FOREVER)

    @rule(which=st.integers(0, 60), content=st.sampled_from([None, "", '{"format":2,"ste']))
    def a_record_is_damaged(self, which, content):
        for record in pick(sorted(self.world.run.path.rglob("*.json")), which):
            record.unlink() if content is None else record.write_text(content)
            self.needs_user = self.damaged = True

    def output_of(self, result):
        return Path(self.world.run.absolute(result.workspace.folder), "x")

    @invariant()
    def all_is_well(self):
        if self.world:
            state = self.world.look()
            self.check_one_success(state)
            self.check_results_are_current(state)
            self.check_nothing_good_is_gone(state)

    def check_one_success(self, state):
        results = [attempt for entry in state.records.entries() for attempt in entry.attempts() if attempt.has_result]
        counts = Counter((result.entry.batch.step, result.key, result.provenance) for result in results)
        assert self.damaged or max(counts.values(), default=1) == 1, "a task succeeded twice"

    def check_results_are_current(self, state):
        """By what the tasks wrote, and not by the engine's own digests."""
        for name, tasks in state.tasks.items():
            step = state.plan.steps[name]
            for task in (task for task in tasks if task.state is State.SUCCEEDED):
                made = self.world.written[f"{task.result.entry.batch.token}.{task.result.position}"]
                parents = [parent for group in task.needs for parent in group.tasks]
                makers = [f"{parent.result.entry.batch.token}.{parent.result.position}" for parent in parents]
                assert made["version"] == int(step.action.split()[1]), "a result of another recipe is current"
                assert made["read"] == makers, "a result of a stale parent is current"
                if (output := self.output_of(task.result)) not in self.purged:
                    assert output.read_text() == json.dumps(made), "another attempt has touched a result"

    def check_nothing_good_is_gone(self, state):
        least = 1 if self.cleaned else self.world.keep + 1
        for task in state.all_tasks():
            made = {self.output_of(attempt) for attempt in task.history if attempt.succeeded}
            if made.isdisjoint(self.purged) and not self.damaged:
                assert sum(output.exists() for output in made) >= min(len(made), least), "a good result is gone"

    def check_the_end(self):
        world = self.world
        world.drain()
        self.all_is_well()
        assert self.needs_user or world.look().finished, "the run stalls with nobody logged in"
        self.tick_until_it_ends()

        world.clock.now += 30
        world.submit(retry=True)
        world.drain()
        self.all_is_well()
        state = world.look()
        assert state.state is State.SUCCEEDED
        for name, tasks in state.tasks.items():
            for task in tasks:
                assert Path(world.run.link(name, task.task.key), "x").samefile(self.output_of(task.result))


def explore_with(group, examples):
    explore(partial(Campaign, GROUPS[group]), group, examples, steps=14)


@pytest.mark.parametrize(
    ("group", "examples"),
    [("none", 60), ("all", 10), ("some", 10), *(pytest.param(own, 500, marks=pytest.mark.slow) for own in GROUPS)],
)
@pytest.mark.timeout(1800)
def test_no_history_breaks_an_invariant(group, examples):
    explore_with(group, how_many(examples))


def a_parent_counts_by_its_recipe(monkeypatch):
    monkeypatch.setattr(Batch, "result_id", lambda batch, position: batch.provenances[position])


def a_retry_takes_the_folder_of_an_attempt_that_was_given_up(monkeypatch):
    def take_over(task):
        earlier = attempts._predecessor(task)
        return earlier.workspace if earlier and not attempts._is_resuming(task) else None

    monkeypatch.setattr(attempts, "_take_over", take_over)


def a_late_attempt_may_still_succeed(monkeypatch):
    claim = files.claim

    def overwrite(path, record):
        if path.name.endswith(Mark.END) and not record.given_up:
            files.publish(path, record)
            return True
        return claim(path, record)

    monkeypatch.setattr(files, "claim", overwrite)


def no_helper_waits_for_a_host(monkeypatch):
    submit_host = Poster._submit_host

    def submit_unnoted(poster, *arguments):
        return submit_host(replace(poster, submitted={}), *arguments)

    monkeypatch.setattr(Poster, "_submit_host", submit_unnoted)


@pytest.mark.parametrize(
    ("fault", "group", "finding"),
    [
        (a_parent_counts_by_its_recipe, "none", "a result of a stale parent is current"),
        (a_retry_takes_the_folder_of_an_attempt_that_was_given_up, "none", "another attempt has touched a result"),
        pytest.param(a_late_attempt_may_still_succeed, "none", "a task succeeded twice", marks=pytest.mark.slow),
        (no_helper_waits_for_a_host, "all", "stalls with nobody logged in"),
    ],
)
def test_the_machine_finds_a_fault_that_is_put_back(monkeypatch, fault, group, finding):
    fault(monkeypatch)
    with pytest.raises(AssertionError, match=finding):
        explore_with(group, 600)
