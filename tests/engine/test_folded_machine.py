"""A folded sweep under kills, edits and commands for single tasks. The same records, unfolded, must say the same."""

import sys
from collections import Counter

import pytest
from hypothesis import strategies as st
from hypothesis.stateful import initialize, invariant, rule

import hpckit
from hpckit.engine.task import State
from hpckit.records import journaled, tasks
from hpckit.runtime.supervisor import Exit
from hpckit.views.status import logs_of
from hpckit.views.unfolding import each_log, each_value
from tests.engine import actors
from tests.engine.machine import WRITES, MachineWithFaults, explore, how_many
from tests.engine.world import FOREVER, World

#: A sweep of more tasks than this is folded here.
FEW = 2
WIDTHS = st.sampled_from([2, 7, 24, 40])


class FoldedWorld(World):
    def __init__(self, folder, monkeypatch, width, together):
        super().__init__(folder, monkeypatch, together=together)
        self.width, self.versions = width, Counter()
        for name, module in list(sys.modules.items()):
            if name.startswith("hpckit.") and module is not tasks and hasattr(module, "FOLD_ABOVE"):
                monkeypatch.setattr(module, "FOLD_ABOVE", FEW)

    def workflow(self):
        common = {"retries": 1, "group": self.group_of("sweep"), "warm": True, "call": "builtins:dict"}
        args = {"version": self.versions["sweep"], "i": "{{ i }}", "parent": "{{ steps.first.value }}"}
        steps = {
            "first": hpckit.Step(args={"version": self.versions["first"]}, **common),
            "sweep": hpckit.Step(args=args, sweep={"i": {"range": self.width}}, **common),
        }
        return hpckit.Workflow("flow", steps, directory=self.folder)

    def _work(self, task, signals, deadline):
        value = {"by": task.batch.result_id(task.position), "version": task.step.args["version"], **task.scope.params}
        if task.step.parents:
            value["parent"] = task.lookup("steps.first.value")["by"]
        actors.before_write()
        if self.failures:
            self.failures -= 1
            return Exit(1)
        task.report_value(value)
        return Exit(0)


def has_a_line_too_late(attempt):
    return attempt.end is not None and attempt.end.given_up and attempt.position in attempt.entry.lines


class Campaign(MachineWithFaults):
    @initialize(width=WIDTHS, together=st.sampled_from([(), (), ("first", "sweep")]), rounds=st.integers(0, 3))
    def first_submit(self, width, together, rounds):
        self.world = FoldedWorld(self.folder, self.patches, width, together)
        self.world.submit().run(FOREVER)
        for _ in range(rounds):
            self.everything_runs(FOREVER if rounds < 3 else 40)

    @rule(step=st.sampled_from(["first", "sweep"]), version=st.integers(0, 1), writes=WRITES)
    def an_edit(self, step, version, writes):
        self.world.versions[step] = version
        self.world.submit().run(writes)

    @rule(width=WIDTHS, retry=st.booleans(), writes=WRITES)
    def another_range(self, width, retry, writes):
        self.world.width = width
        self.world.submit(retry=retry).run(writes)

    @rule(method=st.sampled_from(["cancel", "retry"]), chosen=st.lists(st.integers(0, 6), max_size=2), writes=WRITES)
    def a_command(self, method, chosen, writes):
        self.world.command(method, tasks=chosen).run(writes)

    @invariant()
    def all_is_well(self):
        if self.world:
            listed = self.world.look()
            self.check_results(listed)
            self.check_folding_changes_nothing(listed, self.world.look(FEW))

    def check_results(self, state):
        for task in state.tasks["sweep"]:
            if task.result:
                (parent,) = state.tasks["first"]
                made = {"by": task.result.result_id, "i": task.index, "parent": parent.result.result_id}
                made["version"] = state.plan.steps["sweep"].args["version"]
                assert task.success.value == made, "a stale result is current"
            successes = Counter(attempt.provenance for attempt in task.history if attempt.has_result)
            assert max(successes.values(), default=1) == 1, "a task succeeded twice"

    def check_folding_changes_nothing(self, listed, folded):
        alone, runs = listed.tasks["sweep"], folded.tasks["sweep"]
        facts = [(task.state, task.due, task.attempts) for task in alone]
        assert [(run.state, run.due, run.attempts) for run in runs for _ in range(run.size)] == facts, "states differ"
        values = [(task.index, task.state, task.success and task.success.value) for task in alone]
        assert list(each_value(folded, runs)) == values, "values differ"
        # A worker that was given up may still log a success. A folded batch keeps no line for that, so has no log of it.
        late = {task.index for task in alone if any(map(has_a_line_too_late, task.own))}
        logs = [logs_of(task)[-1 if task.index in late else 0 :] for task in alone if task.result]
        found = [own[-1 if i in late else 0 :] for i, state, own in each_log(runs) if state is State.SUCCEEDED]
        assert found == logs, "logs differ"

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
        assert world.look().state is State.SUCCEEDED


@pytest.mark.parametrize("examples", [25, pytest.param(400, marks=pytest.mark.slow)])
def test_no_history_breaks_an_invariant(examples):
    explore(Campaign, "folded", how_many(examples), steps=12)


def test_the_machine_finds_batches_that_are_not_cut_alike(monkeypatch):
    apply = journaled.apply
    monkeypatch.setattr(journaled, "apply", lambda entry, cuts=(): apply(entry))
    with pytest.raises(AssertionError, match="differ"):
        explore(Campaign, "folded", 200, steps=12)
