"""The engine under kills between any two writes, lost replies, late attempts, edits and purges.

HPCKIT_MACHINE_EXAMPLES sets how many histories are tried.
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
from hpckit.records import files
from hpckit.records.batch import Batch
from hpckit.records.layout import Mark
from hpckit.records.queue import JobState
from hpckit.runtime import attempt as attempts
from tests.engine.world import FOREVER, STEPS, World

#: How many writes an actor makes before it is paused, and which of several things is meant.
WRITES = st.one_of(st.integers(1, 12), st.integers(1, 45), st.just(FOREVER))
WHICH = st.integers(0, 11)


def pick(items, which):
    """A list of one of them, or of none."""
    return items[which % len(items) :][:1] if items else []


class Campaign(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.folder, self.patches = Path(tempfile.mkdtemp(prefix="hpckit-machine-")), pytest.MonkeyPatch()
        self.world = None
        self.purged = set()
        #: Whether only a user can move the run on, whether old results may be gone, and whether records are.
        self.needs_user = self.cleaned = self.damaged = False

    @initialize(packed=st.booleans(), saves=st.booleans(), keep=st.integers(0, 1), rounds=st.integers(0, 4))
    def first_submit(self, packed, saves, keep, rounds):
        self.world = World(self.folder, self.patches, packed, saves, keep)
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

    @rule(which=WHICH, writes=st.integers(0, 12))
    def a_kill(self, which, writes):
        for actor in pick(self.world.alive(), which):
            actor.run(writes)
            actor.kill()
            self.needs_user |= actor.name != "job"

    @rule(which=WHICH, writes=st.integers(1, 8), rounds=st.integers(0, 4))
    def a_node_is_cut_off(self, which, writes, rounds):
        """Slurm gives its job up, and the others go on. The job's processes may come back at any time."""
        self.world.backend.schedule()
        for own in pick(self.world.backend.running(), which):
            own.process.run(writes)
            self.world.backend.end(own, JobState.NODE_FAILURE, kill=False)
            self.needs_user |= own.process.name != "job"
            for _ in range(rounds):
                for actor in self.world.alive():
                    if actor is not own.process:
                        actor.run(FOREVER)

    @rule(count=st.integers(1, 3))
    def tasks_fail(self, count):
        self.world.failures = count

    @rule(loss=st.sampled_from(["reply", "request"]))
    def sbatch_times_out(self, loss):
        self.world.backend.losses.append(loss)
        self.needs_user = True  # it may be a helper that is lost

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

    def teardown(self):
        try:
            if self.world:
                self.check_that_it_ends()
        finally:
            if self.world:
                self.world.close()
            self.patches.undo()
            shutil.rmtree(self.folder)

    def check_that_it_ends(self):
        world = self.world
        world.failures = 0
        world.backend.losses.clear()
        world.drain()
        self.all_is_well()
        assert self.needs_user or world.look().finished, "the run stalls with nobody logged in"
        for _ in range(8):
            if world.look().finished or not world.look().records.has_plan:
                break
            world.clock.now += 30
            world.advance()
            world.drain()
        else:
            raise AssertionError("the run never ends")

        world.clock.now += 30
        world.submit(retry=True)
        world.drain()
        self.all_is_well()
        state = world.look()
        assert state.state is State.SUCCEEDED
        for name, tasks in state.tasks.items():
            for task in tasks:
                assert Path(world.run.link(name, task.task.key), "x").samefile(self.output_of(task.result))


def explore(examples, phases=(Phase.generate,)):
    chosen = settings(
        max_examples=examples, stateful_step_count=14, phases=phases, suppress_health_check=list(HealthCheck),
        report_multiple_bugs=False,
    )  # fmt: skip
    run_state_machine_as_test(Campaign, settings=chosen)


@pytest.mark.parametrize("examples", [60, pytest.param(500, marks=pytest.mark.slow)])
def test_no_history_breaks_an_invariant(examples):
    explore(int(os.environ.get("HPCKIT_MACHINE_EXAMPLES", examples)))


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


@pytest.mark.parametrize(
    ("fault", "finding"),
    [
        (a_parent_counts_by_its_recipe, "a result of a stale parent is current"),
        (a_retry_takes_the_folder_of_an_attempt_that_was_given_up, "another attempt has touched a result"),
        pytest.param(a_late_attempt_may_still_succeed, "a task succeeded twice", marks=pytest.mark.slow),
    ],
)
def test_the_machine_finds_a_fault_that_is_put_back(monkeypatch, fault, finding):
    fault(monkeypatch)
    with pytest.raises(AssertionError, match=finding):
        explore(600, phases=[Phase.generate])
