"""Scenarios with late fan-outs, skips, loops, temporary outputs and publishing, in one process."""

import json
import os
from collections import Counter
from dataclasses import replace

import pytest

from hpckit.engine.task import State
from hpckit.records import published
from hpckit.records.layout import RunDir
from hpckit.records.queue import JobState
from hpckit.records.tasks import MAX_FOLDERS
from tests.engine.flow_world import FlowWorld
from tests.engine.flows import FLOWS, MAX_ROUNDS, TWO, Node
from tests.engine.world import FOREVER

#: Moods in which a task with no sweep gives these values. At first its list is [0, 1], and all is well.
ITEMS_1_2, NO_ITEMS = 1, 2
NOT_OK = 1
NEVER_DONE = 3

on_both_sites = pytest.mark.parametrize("jobs_submit", [True, False], ids=["jobs submit", "standby"])


@pytest.fixture
def make(tmp_path, monkeypatch):
    """Makes the test's world."""
    worlds = []

    def make(nodes, jobs_submit=True, **options):
        worlds.append(FlowWorld(tmp_path, monkeypatch, nodes, jobs_submit, **options))
        return worlds[-1]

    yield make
    for world in worlds:
        world.close()


def states(world, step):
    return [task.state.value for task in world.look().tasks[step]]


def job_of(world, step):
    """The actor of the step's first job that is running."""
    world.backend.schedule()
    return next(own.process for own in world.backend.running() if own.submission.request.name == f"flow.{step}")


def run_until(actor, condition):
    while not condition():
        assert actor.poll() is None
        actor.run(1)


def batch_requests(world):
    submissions = {own.job.id: own.submission.request for own in world.backend.all}
    return [request for request in submissions.values() if request.name != "flow.helper"]


@on_both_sites
@pytest.mark.parametrize("flow", FLOWS)
def test_a_run_ends_by_itself_within_what_its_plan_costed_and_is_then_up_to_date(make, flow, jobs_submit):
    world = make(FLOWS[flow], jobs_submit, gpus=1)
    bound = world.plan().gpu_hours
    world.finish()
    assert world.look().state is State.SUCCEEDED
    assert 0 < world.gpu_hours() <= bound + 1e-9
    assert world.plan().gpu_hours == 0 and world.finish() == {}


@on_both_sites
def test_a_producer_that_runs_again_brings_only_the_new_tasks_of_its_list(make, jobs_submit):
    world = make(FLOWS["a fan-out in a condition"], jobs_submit)
    assert world.finish() == {"check": 1, "pick": 1, "fan": 2, "gather": 1}
    assert world.finish(force=["pick", "check"]) == {"check": 1, "pick": 1}
    world.moods["pick"] = ITEMS_1_2
    assert world.finish(force="pick") == {"pick": 1, "fan": 1, "gather": 1}
    world.moods["pick"] = NO_ITEMS
    assert world.finish(force="pick") == {"pick": 1, "gather": 1}
    assert world.result("gather")["read"] == {"fan": []}
    world.moods["check"] = NOT_OK
    assert world.finish(force="check") == {"check": 1}


@on_both_sites
def test_a_loop_that_does_not_converge_fails(make, jobs_submit):
    world = make([Node("loop", loop="until"), Node("after", reads=("loop",))], jobs_submit)
    world.moods["loop"] = NEVER_DONE
    assert world.finish() == {"loop": MAX_ROUNDS}
    assert (states(world, "loop"), states(world, "after")) == (["failed"], ["blocked"])


@pytest.mark.parametrize("packed", [False, True])
def test_the_jobs_that_a_plan_shows_for_an_unlisted_sweep_are_those_that_are_submitted(make, packed):
    sweep = {"i": list(range(MAX_FOLDERS + 1))}
    nodes = [Node("first"), Node("make", sweep=sweep, reads=("first",)), Node("mend", each="make")]
    world = make([*nodes, Node("gather", reads=("mend",))], packed=packed, gpus=1)
    plan = world.plan()
    assert plan.changes.unlisted == {"make", "mend", "gather"}
    world.submit().run(FOREVER)
    assert batch_requests(world) == [job.request for job in plan.jobs]


def test_the_skip_of_a_whole_late_step_spreads_through_a_single_reference(make):
    world = make(FLOWS["a condition in a fan-out"])
    world.moods["check"] = NOT_OK
    assert world.finish() == {"pick": 1, "check": 1, "fan": 2, "gather": 1}
    assert states(world, "use") == ["skipped", "skipped"]


@pytest.mark.parametrize("mend", [Node("mend", each="make"), Node("mend", sweep={"k": "make"})], ids=["listed", "late"])
def test_a_task_is_not_blocked_while_its_condition_may_yet_skip_it(make, mend):
    nodes = [Node("make"), Node("check"), replace(mend, when="check"), Node("gather", reads=("mend",))]
    if mend.each:
        nodes[0] = Node("make", sweep={"i": [0]})
    world = make(nodes, jobs_submit=False)
    world.broken, world.moods["check"] = {("make", 0)}, NOT_OK
    world.submit().run(FOREVER)
    job_of(world, "make").run(FOREVER)
    world.advance().run(FOREVER)
    world.drain()
    assert states(world, "gather") == ["succeeded"]


@pytest.mark.parametrize("how", ["submit", "retry"])
def test_a_retry_reaches_a_failed_task_that_is_decided_anew(make, how):
    world = make([Node("pick"), Node("fan", sweep={"k": "pick"})])
    world.broken = {("fan", 1)}
    world.finish()
    world.broken = set()
    if how == "retry":
        world.failures = 1
        world.finish(force="pick")
        world.command("retry")
        world.drain()
    else:
        world.finish(force="pick", retry=True)
    assert states(world, "fan") == ["succeeded", "succeeded"]


def test_a_submit_resumes_the_cancelled_tasks_of_a_list_that_is_made_anew(make):
    world = make([Node("pick"), Node("fan", sweep={"k": "pick"})])
    world.submit().run(FOREVER)
    job_of(world, "pick").run(FOREVER)
    world.command("cancel").run(FOREVER)
    assert states(world, "fan") == ["cancelled", "cancelled"]
    assert world.finish(force="pick") == {"pick": 1, "fan": 2}


@pytest.mark.parametrize("fate", ["succeeds", "is killed"])
def test_a_job_moves_the_run_on_for_a_step_that_was_added_while_it_ran(make, fate):
    world = make([Node("pick")])
    world.submit().run(FOREVER)
    world.add(Node("fan", sweep={"k": "pick"}))
    world.submit().run(FOREVER)
    job = job_of(world, "pick")
    if fate == "is killed":
        run_until(job, lambda: world.look().tasks["pick"][0].result)
        job.kill()
    world.drain()
    assert states(world, "fan") == ["succeeded", "succeeded"]


def test_a_job_publishes_what_an_edit_has_asked_for_while_it_ran(make):
    world = make([Node("make")], jobs_submit=False)
    world.submit().run(FOREVER)
    world.add(Node("make", publish=True))
    world.submit().run(FOREVER)
    world.drain()
    assert world.published("make", {}).exists()


@on_both_sites
def test_a_result_is_published_although_the_job_beside_it_never_runs(make, jobs_submit):
    world = make([Node("make", sweep=TWO), Node("show", each="make", publish=True)], jobs_submit)
    world.broken = {("make", 0)}
    assert world.finish() == {"make": 1, "show": 1}
    assert world.published("show", {"i": 1}).exists()


def test_a_helper_outlasts_the_grace_of_a_job_that_was_killed_as_it_submitted(make):
    world = make([Node("pick"), Node("fan", sweep={"k": "pick"})])
    world.submit().run(FOREVER)
    job = job_of(world, "pick")
    run_until(job, world.run.batch("fan", 1).record.exists)
    job.kill()
    world.drain()
    assert states(world, "fan") == ["succeeded", "succeeded"]


def test_a_loop_that_starts_anew_gets_standby_jobs_for_all_its_rounds(make):
    world = make([Node("loop", loop="fixed"), Node("after", reads=("loop",))], jobs_submit=False)
    world.rounds = 3
    world.submit().run(FOREVER)
    job_of(world, "loop").run(FOREVER)
    world.versions["loop"] = 1
    assert world.finish() == {"loop": 3, "after": 1}


def test_a_step_that_is_forced_while_it_stands_by_gets_new_jobs(make):
    world = make([Node("pick"), Node("fan", sweep={"k": "pick"})], jobs_submit=False)
    world.submit().run(FOREVER)
    world.submit(force="fan").run(FOREVER)
    world.drain()
    assert states(world, "fan") == ["succeeded", "succeeded"]


def test_the_standby_rounds_of_a_loop_whose_parent_is_edited_are_closed_at_once(make, monkeypatch):
    monkeypatch.setattr("hpckit.engine.advance.MAX_LOOKS", 8)
    world = make([Node("make"), Node("loop", reads=("make",), loop="fixed")], jobs_submit=False)
    world.rounds = 10
    world.submit().run(FOREVER)
    job_of(world, "make").run(FOREVER)
    world.versions["make"] = 1
    user = world.submit()
    user.run(FOREVER)
    assert user.code == 0
    world.drain()
    assert world.result("loop")["round"] == 9


def test_the_standby_jobs_that_a_killed_submit_left_out_are_added(make):
    world = make([Node("loop", loop="fixed")], jobs_submit=False)
    world.rounds = 3
    user = world.submit()
    run_until(user, world.run.batch("loop", 2).receipt.exists)
    user.kill()
    assert world.finish() == {"loop": 3}
    assert len(batch_requests(world)) == 3


def test_a_plan_shows_the_standby_jobs_that_replace_those_before_an_edit(make):
    world = make(FLOWS["a fan-out in a condition"], jobs_submit=False)
    world.submit().run(FOREVER)
    before, world.versions["pick"] = len(batch_requests(world)), 1
    plan = world.plan()
    world.submit().run(FOREVER)
    assert batch_requests(world)[before:] == [job.request for job in plan.jobs]


def test_a_standby_job_that_gives_up_waiting_is_given_no_task_afterwards(make, monkeypatch):
    world = make([Node("pick"), Node("fan", sweep={"k": "pick"})], jobs_submit=False)
    world.submit().run(FOREVER)
    with monkeypatch.context() as patch:
        patch.setattr("hpckit.runtime.job.advance_from_job", lambda run, patience: 1)
        job_of(world, "pick").run(FOREVER)
        job = job_of(world, "fan")
        while job.poll() is None:
            job.run(FOREVER)
    world.advance().run(FOREVER)
    world.drain()
    assert states(world, "fan") == ["succeeded", "succeeded"]


def test_a_cancelled_batch_lets_no_more_tasks_run_at_once_than_the_step_allows(make):
    world = make([Node("make", sweep={"i": [0, 1, 2]}, max_running=1)])
    world.backend.max_array = 1
    world.submit().run(FOREVER)
    world.command("cancel", steps=["make"], tasks=[1]).run(FOREVER)
    world.backend.schedule()
    assert [own.job.state for own in world.backend.all] == [JobState.RUNNING, JobState.CANCELLED, JobState.PENDING]


def test_a_limited_step_waits_for_a_submission_that_is_in_doubt(make):
    world = make([Node("make", sweep=TWO, max_running=1)])
    world.backend.max_array = 1
    run_until(world.submit(), world.run.batch("make", 1).record.exists)
    world.advance().run(FOREVER)
    assert not world.backend.all
    world.drain()
    assert states(world, "make") == ["succeeded", "succeeded"]


@on_both_sites
def test_a_temporary_output_is_made_again_for_a_reader_that_is_decided_late(make, jobs_submit):
    world = make(FLOWS["late readers of a temporary output"][:3], jobs_submit)
    world.finish()
    assert not world.output_of(world.look().tasks["make"][0].result).exists()
    world.moods["pick"] = ITEMS_1_2
    assert world.finish(force="pick") == {"pick": 1, "make": 1, "fan": 2}


def test_a_plan_costs_the_temporary_outputs_that_a_late_reader_may_need_again(make):
    nodes = [Node("make", sweep=TWO, temporary=True), Node("mend", each="make"), Node("check")]
    world = make([*nodes, Node("extra", reads=("make",), when="check")], gpus=1)
    world.moods["check"] = NOT_OK
    world.finish()
    world.moods["check"] = 0
    spent, plan = world.gpu_hours(), world.plan(force="check")
    assert [job.step for job in plan.jobs] == ["check"]
    assert world.finish(force="check") == {"check": 1, "make": 2, "mend": 2, "extra": 1}
    assert world.gpu_hours() - spent == pytest.approx(plan.gpu_hours)


def test_a_temporary_output_is_not_made_again_for_the_same_list(make):
    world = make(FLOWS["late readers of a temporary output"])
    world.finish()
    assert world.finish(force="pick") == {"pick": 1}


@on_both_sites
def test_a_longer_loop_makes_again_the_temporary_output_that_it_goes_on_from(make, jobs_submit):
    world = make([Node("loop", loop="fixed", temporary=True)], jobs_submit)
    world.finish()
    world.rounds = 3
    assert world.finish() == {"loop": 3}


def test_a_longer_loop_makes_again_the_round_whose_output_was_purged(make):
    world = make([Node("loop", loop="fixed")])
    world.finish()
    world.output_of(world.look().tasks["loop"][0].result).unlink()
    world.rounds = 3
    assert world.finish() == {"loop": 2}


def test_a_temporary_output_stays_while_its_reader_may_be_sent_back_to_work(make):
    nodes = [Node("old", temporary=True), Node("pick"), Node("fan", sweep={"k": "pick"}, reads=("old",))]
    world = make([*nodes, Node("new"), Node("both", reads=("new", "old"))])
    world.finish()
    world.add(Node("new", temporary=True))
    world.moods["pick"] = ITEMS_1_2
    world.submit(force="pick").run(FOREVER)
    assert world.output_of(world.look().tasks["new"][0].result).exists()
    world.drain()
    assert world.check().state is State.SUCCEEDED
    assert Counter(made["step"] for made in world.written.values())["new"] == 1


def test_a_deletion_that_was_cut_short_is_completed(make):
    world = make([Node("make", temporary=True)])
    world.submit().run(FOREVER)
    job = job_of(world, "make")
    run_until(job, world.run.batch("make", 1).mark(0, "freed-x").exists)
    job.kill()
    output = world.output_of(world.look().tasks["make"][0].result)
    assert output.exists()
    assert world.finish() == {} and not output.exists()


def test_undoing_an_edit_brings_back_a_loop_with_all_its_rounds(make):
    world = make([Node("loop", loop="fixed")])
    world.finish()
    world.versions["loop"] = 1
    world.finish()
    world.versions["loop"] = 0
    assert world.finish() == {}
    world.versions["loop"] = 2
    world.finish()
    versions = Counter(json.loads(path.read_text())["version"] for path in world.run.path.glob("attempts/*/*/x"))
    assert versions == {0: 2, 2: 2}


def published_version(world):
    return json.loads(world.published("make", {}).read_text())["version"]


def test_undoing_an_edit_whose_publication_was_cut_short_publishes_the_old_result(make):
    world = make([Node("make", publish=True)], jobs_submit=False)
    world.finish()
    world.versions["make"] = 1
    world.submit().run(FOREVER)
    job = job_of(world, "make")
    run_until(job, lambda: published_version(world) == 1)
    job.kill()
    world.versions["make"] = 0
    assert world.finish() == {} and published_version(world) == 0


@pytest.mark.parametrize("fate", ["goes on", "is killed"])
def test_a_slow_publisher_of_an_older_result_does_not_have_the_last_word(make, fate):
    world = make([Node("make", publish=True)], jobs_submit=False)
    world.submit().run(FOREVER)
    slow = job_of(world, "make")
    run_until(slow, lambda: any((world.folder / "runs").glob(".published/*")))
    world.versions["make"] = 1
    world.submit().run(FOREVER)
    newer = next(actor for actor in world.alive() if actor is not slow)
    run_until(newer, world.published("make", {}).exists)
    run_until(slow, lambda: published_version(world) == 0)
    if fate == "is killed":
        slow.kill()
    else:
        run_until(slow, lambda: any(world.run.published.glob("[!.]*")))
    world.drain()
    assert published_version(world) == 1


def test_a_submit_replaces_an_older_result_that_was_published_over_the_current_one(make):
    world = make([Node("make", publish=True)])
    world.finish()
    older = world.output_of(world.look().tasks["make"][0].result)
    world.versions["make"] = 1
    world.finish()
    published.publish(world.run, str(older), str(world.published("make", {})))
    assert world.finish() == {} and published_version(world) == 1


def test_under_a_cap_a_helper_that_failed_to_launch_is_replaced_and_the_run_ends_unattended(make):
    world = make([Node("make", sweep={"i": list(range(9))})])
    world.backend.max_jobs = 4
    world.submit().run(FOREVER)

    def helpers():
        return [own for own in world.backend.all if own.submission.token == world.run.backlog_token]

    (held,) = helpers()
    held.job = replace(held.job, reason="launch failed requeued held")
    world.advance().run(FOREVER)
    assert [own.job.state for own in helpers()] == [JobState.CANCELLED, JobState.PENDING]
    world.drain()
    assert states(world, "make") == ["succeeded"] * 9


def test_two_processes_can_publish_the_same_folder_at_once(tmp_path, monkeypatch):
    run, source, target = RunDir(tmp_path / "flow.x"), tmp_path / "made", str(tmp_path / "results" / "plots")
    source.mkdir()
    (source / "a.png").write_text("a")
    rename = os.rename

    def let_a_rival_go_first(old, new):
        if new == target:
            monkeypatch.setattr(os, "rename", rename)
            published.publish(run, str(source), target)
        rename(old, new)

    monkeypatch.setattr(os, "rename", let_a_rival_go_first)
    published.publish(run, str(source), target)
    assert os.listdir(tmp_path / "results") == ["plots"] and os.listdir(target) == ["a.png"]
