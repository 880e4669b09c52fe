"""Groups in one process: their plans, the postings to their jobs, and the order in which a job runs them."""

import textwrap
from dataclasses import replace

import pytest

import hpckit
from hpckit import InputError, Profile
from hpckit.api.submit import start
from hpckit.backends.base import RefusedError
from hpckit.backends.grouped import inner_jobs
from hpckit.backends.slurm.script import render
from hpckit.records import files, groups
from hpckit.records.groups import CLOSING, Host, InnerStates, Posting
from hpckit.records.queue import Job, JobState
from hpckit.runtime.agenda import Agenda
from tests.engine.simulated import SimulatedBackend
from tests.unit.test_fit import CENTRE

CHAIN = """
defaults: {group: g, resources: {time: 5m}}
steps:
  a: {run: a}
  b: {run: b, after: a}
  c: {run: c, after: b}
"""


class Queued(SimulatedBackend):
    """Its jobs stay in the queue until a test ends them."""

    def site(self):
        return CENTRE

    def schedule(self):
        pass

    def submitted(self):
        return [own for own in self.all if ".helper." not in own.job.name]


@pytest.fixture
def slurm(monkeypatch):
    backend = Queued(Profile(), launch=None)
    monkeypatch.setattr("hpckit.engine.prepare.default_backend", lambda: "slurm")
    monkeypatch.setattr("hpckit.backends.slurm.client.SlurmBackend", lambda profile: backend)
    return backend


@pytest.fixture
def plan(slurm, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def make(workflow, **options):
        (tmp_path / "flow.yaml").write_text(textwrap.dedent(workflow))
        return hpckit.plan("flow.yaml", **options)

    return make


def hosts(prepared):
    return list(groups.all_hosts(prepared.state.run))


def posted(folder):
    return [f"{posting.step}{posting.number}" for posting in groups.read_postings(folder) if posting != CLOSING]


def agenda_of(prepared, deadline=1e9):
    agenda = Agenda(prepared.hosts[0].fit.shape, deadline)
    start(prepared)
    for place, entry in enumerate(hpckit.Run(prepared.state.run).observe().records.entries()):
        edges = prepared.state.plan.steps[entry.batch.step].edges
        throttle = groups.read_postings(hosts(prepared)[0])[place].throttle
        agenda.add(place, entry.batch, {edge.label: edge.parent for edge in edges}, throttle)
    return agenda


def step(agenda, *ended, state=JobState.COMPLETED, now=0):
    """End these jobs, and give those that start."""
    for job in agenda.jobs(JobState.RUNNING):
        if f"{job.batch.step}{job.index}" in ended:
            job.state = state
    return [f"{job.batch.step}{job.index}" for job in agenda.step(now) if job.seat]


def test_the_job_is_sized_for_the_widest_step_and_counted_once(plan, slurm):
    prepared = plan(
        """
        steps:
          prepare: {run: a, resources: {time: 30m}}
          solve: {run: b, after: prepare, launch: ranks, resources: {gpus: 8, gpu_type: a100, time: 1h}}
        """,
        together=True,
    )
    group = prepared.to_json()["groups"]["together"]
    assert [group[key] for key in ("partition", "nodes", "gpus_per_node", "time")] == ["gpu", 2, 4, 5460]
    assert group["idle"] == [{"step": "prepare", "gpus": 8, "cpus": 127, "time": 1800}]
    assert prepared.gpu_hours == pytest.approx(8 * 91 / 60) and group["idle_gpu_hours"] == 4
    assert "idle during prepare: 8 of 8 GPUs and 127 of 128 CPUs, for up to 30m" in str(prepared)
    assert "\n1 job, at most 12.13 GPU-hours" in str(prepared) and "group together" in prepared._repr_html_()
    (script,) = prepared.scripts()
    start(prepared)
    assert script == group["script"] == render(slurm.submitted()[0].submission.request)


def test_work_beyond_the_partitions_limit_is_costed_in_full(plan):
    prepared = plan("steps: {a: {run: a, group: g, repeat: 3, resources: {gpus: 1, partition: gpu, time: 20h}}}")
    assert prepared.hosts[0].fit.shape.time == 86400 and prepared.gpu_hours == pytest.approx(60 + 1 / 60)


def test_the_time_is_cut_until_slurm_accepts_it(plan, slurm):
    def estimate(request):
        if any(own.name == "time" and own.value > "00:10:00" for own in request.directives):
            raise RefusedError("QOSMaxWallDurationPerJobLimit")

    slurm.estimate = estimate
    assert plan(CHAIN).hosts[0].fit.shape.time == 450


def test_a_group_is_no_part_of_a_recipe_and_this_machine_has_none(plan):
    alone = plan(CHAIN.replace("group: g", "group: false"))
    assert [job.batch.recipes for job in plan(CHAIN).jobs] == [job.batch.recipes for job in alone.jobs]
    assert alone.hosts == plan(CHAIN, local=True, together=True).hosts == ()
    assert any(note.startswith("a, b, c are short") for note in alone.notes)
    assert not any("are short" in note for note in plan(CHAIN).notes)


@pytest.mark.parametrize(
    ("first", "second", "place", "cause"),
    [
        ("partition: cpu", "partition: gpu", "partition", "partition is gpu here and cpu in a"),
        ("account: x", "account: y", "account", "account is y here and x in a"),
        ("gpu_type: a100", "gpu_type: h100", "gpu_type", "gpu_type is h100 here and a100 in a"),
        ("sbatch: {nice: 1}", "sbatch: {nice: 2}", "sbatch", "--nice is 2 here and 1 in a"),
        ("", "gpu_share: 0.5", "gpu_share", "hands out whole GPUs"),
        ("gpus: 1", "time: 6d", "time", "share one job"),
    ],
)
def test_steps_that_cannot_share_a_job_are_refused(plan, first, second, place, cause):
    with pytest.raises(InputError, match=cause) as refusal:
        plan(
            f"steps:\n  a: {{run: a, resources: {{{first}}}}}\n  b: {{run: b, resources: {{{second}}}}}", together=True
        )
    assert refusal.value.place.endswith(f"steps.b.resources.{place}")


def test_a_group_that_would_wait_for_itself_is_refused(plan):
    with pytest.raises(InputError, match="the group g would wait for b, which waits for the group g") as refusal:
        plan(CHAIN.replace("run: b", "run: b, group: false"))
    assert refusal.value.place.endswith("flow.yaml:2: defaults.group")
    assert refusal.value.remedy == "Put b into the group g, or take c out of it."


@pytest.mark.parametrize("name", ["true", "yes", "../up", "[a]", "3"])
def test_a_group_needs_a_name(plan, name):
    with pytest.raises(InputError, match=r"steps\.a\.group"):
        plan(f"steps: {{a: {{run: a, group: {name}}}}}")


@pytest.mark.parametrize("word", ["no", "Off", "'false'"])
def test_any_word_for_false_takes_a_step_out_of_its_group(plan, word):
    assert plan(CHAIN.replace("group: g", f"group: {word}")).hosts == ()


def test_a_folded_sweep_counts_with_all_its_tasks(plan):
    sweep = "steps: {a: {sweep: {i: {range: %d}}, run: 'a {{ i }}', group: g, resources: {time: 10s, gpus: 1}}}"
    listed, folded = (plan(sweep % size).hosts[0] for size in (2000, 2001))
    assert folded.fit.shape.gpus_per_node == listed.fit.shape.gpus_per_node > 1
    assert folded.seconds == pytest.approx(listed.seconds, rel=0.02)


def test_the_job_waits_for_every_outside_parent_and_a_child_for_the_whole_job(plan, slurm):
    workflow = """
    steps:
      free: {run: a, group: g}
      before: {run: b}
      inside: {run: c, group: g, after: before}
      behind: {run: d, after: free}
    """
    start(plan(workflow))
    before, host, behind = slurm.submitted()
    assert host.submission.waits == (("afterany", before.job.id),)
    assert behind.submission.waits == (("afterany", host.job.id),)


def test_an_edit_keeps_the_place_in_the_queue_unless_it_needs_more(plan, slurm):
    start(plan(CHAIN))
    start(plan(CHAIN.replace("run: c", "run: new")))
    prepared = plan(CHAIN.replace("run: c", "run: large, resources: {cpus: 9}"))
    start(prepared)
    assert [posted(folder) for folder in hosts(prepared)] == [["a1", "b1", "c1", "c2"], ["c3"]]
    first, second = slurm.submitted()
    assert first.job.alive and second.submission.waits == (("afterany", first.job.id),)
    assert files.read(hosts(prepared)[1].record, Host).shape.cpus == 9


def test_a_posting_that_loses_the_race_with_the_closing_goes_to_a_new_job(plan, monkeypatch):
    start(plan(CHAIN))
    prepared, post = plan(CHAIN + "  d: {run: d}\n"), groups.post

    def close_first(folder, posting):
        if folder.number == 1:
            post(folder, CLOSING)
        return post(folder, posting)

    monkeypatch.setattr(groups, "post", close_first)
    run = start(prepared)
    assert sorted(name for folder in hosts(prepared)[1:] for name in posted(folder)) == ["a2", "b2", "c2", "d1"]
    assert {task.attempts for task in run.observe().all_tasks()} == {0}


def test_a_job_whose_id_was_lost_is_found_by_its_token(plan, slurm):
    slurm.losses = ["reply"]
    prepared = plan(CHAIN)
    start(prepared)
    assert len(slurm.submitted()) == 1 and posted(hosts(prepared)[0]) == ["a1", "b1", "c1"]


@pytest.mark.parametrize(
    ("host", "running", "waiting"),
    [
        (JobState.RUNNING, JobState.RUNNING, JobState.PENDING),
        (JobState.CANCELLED, JobState.CANCELLED, JobState.CANCELLED),
        (JobState.TIMEOUT, JobState.PREEMPTED, JobState.PREEMPTED),
        (JobState.PREEMPTED, JobState.PREEMPTED, JobState.PREEMPTED),
        (JobState.FAILED, JobState.FAILED, JobState.PREEMPTED),
        (JobState.NODE_FAILURE, JobState.NODE_FAILURE, JobState.PREEMPTED),
    ],
)
def test_the_states_of_inner_jobs_follow_from_their_hosts(tmp_path, host, running, waiting):
    folder = groups.HostDir(tmp_path)
    groups.post(folder, Posting("a", 1, "a.token", jobs=3))
    files.publish(folder.states(0), InnerStates((JobState.COMPLETED, JobState.RUNNING, JobState.PENDING)))
    found = list(inner_jobs(folder, Job("7;other", 0, "g", host)))
    assert [job.state for job in found] == [JobState.COMPLETED, running, waiting]
    assert {job.id for job in found} == {"7/0;other"} and groups.slurm_id(found[0].id) == "7;other"


def test_each_task_starts_when_its_own_parents_have_ended(plan):
    workflow = """
    steps:
      a: {sweep: {x: [1, 2], y: [1, 2]}, run: 'a {{ x }} {{ y }}'}
      b: {each: a, by: [x], run: 'b {{ x }}'}
    """
    agenda = agenda_of(plan(workflow, together=True))
    assert step(agenda) == ["a0", "a1", "a2", "a3"]
    assert step(agenda, "a2") == [] and step(agenda, "a3") == ["b1"]
    assert step(agenda, "a0", state=JobState.FAILED) == []
    assert [(job.batch.step, job.index) for job in agenda.jobs(JobState.CANCELLED)] == [("b", 0)]


def test_tasks_get_gpus_of_their_own_and_ranks_whole_nodes(plan):
    workflow = """
    defaults: {resources: {gpu_type: a100}}
    steps:
      a: {sweep: {i: {range: 5}}, run: a, resources: {gpus: 2}}
      b: {run: b, launch: ranks, resources: {gpus: 8}}
    """
    agenda = agenda_of(plan(workflow, together=True))
    assert step(agenda) == ["a0", "a1", "a2", "a3"] and step(agenda, "a1") == ["a4"]
    seats = [(*job.seat.nodes, job.seat.gpus) for job in agenda.jobs(JobState.RUNNING)]
    assert seats == [(0, (0, 1)), (1, (0, 1)), (1, (2, 3)), (0, (2, 3))]
    assert step(agenda, "a0", "a2", "a4") == [] and step(agenda, "a3") == ["b0"]


def test_max_running_holds_in_a_wider_job(plan):
    workflow = (
        "steps: {a: {sweep: {i: {range: 3}}, run: a, max_running: 2}, b: {run: b, after: a, resources: {cpus: 8}}}"
    )
    agenda = agenda_of(plan(workflow, together=True))
    assert step(agenda) == ["a0", "a1"] and step(agenda, "a0") == ["a2"]


def test_no_task_starts_that_cannot_have_its_time_but_the_first(plan):
    agenda = agenda_of(plan(CHAIN), deadline=1000)
    assert step(replace(agenda, arrays={0: [replace(agenda.arrays[0][0])]}), now=900) == ["a0"]
    assert step(agenda) == ["a0"] and step(agenda, "a0", now=685) == ["b0"]
    assert agenda.arrays[1][0].seat.deadline == 985
    assert step(agenda, "b0", now=686) == []
