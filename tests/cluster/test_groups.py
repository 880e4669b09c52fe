"""Steps that share a job, on real Slurm."""

import pytest

from tests.harness import only, states, until

CHAIN = """
defaults: {resources: {time: 2m}}
steps:
  a: {run: 'echo a $SLURM_JOB_ID >> trace'}
  b: {run: 'echo b $SLURM_JOB_ID >> trace', after: a}
  c: {run: 'echo c $SLURM_JOB_ID >> trace', after: b}
"""
GATED = """
defaults: {group: g, resources: {time: 2m}}
steps:
  a: {run: 'echo a >> trace; until [ -e go ]; do sleep 0.1; done', retries: 1}
  b: {run: 'echo b >> trace', after: a}
"""
PROBE = """
import os
import distributed

def where():
    return sorted(distributed.get_client().run(lambda: os.environ["SLURMD_NODENAME"]).values())
"""


def jobs(mini):
    """The ids of all that were submitted but helpers."""
    listed = (line.split("|") for line in mini.jobs("JobID:|,Name"))
    return [job for job, name in listed if ".helper." not in name]


def submit(mini, workflow, *words):
    mini.write("flow.yaml", workflow)
    mini.hpckit("submit", "flow.yaml", *words)


def submit_gated(mini):
    submit(mini, GATED)
    until(lambda: mini.lines("trace") == ["a"], "the first step to start")
    return jobs(mini)[0]


def test_a_chain_runs_in_one_job_and_the_group_is_no_part_of_the_recipe(mini):
    submit(mini, CHAIN, "--together")
    status = mini.unattended()
    (job,) = jobs(mini)
    assert status["state"] == "succeeded"
    assert mini.lines("trace") == [f"{step} {job}" for step in "abc"]
    assert only(status, "c")["job"] == job
    assert f"{job}|COMPLETED" in mini.jobs("JobID:|,State")
    assert "nothing to submit" in mini.hpckit("plan", "flow.yaml").stdout


def test_ranks_dask_and_a_sweep_share_the_nodes_and_gpus_of_one_job(mini):
    mini.write("probe.py", PROBE)
    workflow = """
    defaults: {group: g, resources: {time: 3m}}
    steps:
      prepare: {run: 'echo "[$CUDA_VISIBLE_DEVICES]" > prepare'}
      wide: {run: 'echo $RANK $SLURMD_NODENAME >> wide', launch: ranks, resources: {gpus: 4}, after: prepare}
      narrow: {run: 'echo $RANK $SLURMD_NODENAME >> narrow', launch: ranks, resources: {processes: 3, nodes: 1}, after: wide}
      dask: {call: 'probe:where', launch: dask, resources: {processes: 2, nodes: 2}, after: narrow}
      sweep:
        sweep: {i: {range: 4}}
        after: dask
        resources: {gpus: 1}
        run: 'srun bash -c ''echo $SLURMD_NODENAME $CUDA_VISIBLE_DEVICES'' >> sweep; until [ $(wc -l < sweep) = 4 ]; do sleep 0.1; done'
    """
    status = mini.finish(workflow)
    nodes = sorted({line.split()[1] for line in mini.lines("wide")})
    assert len(jobs(mini)) == 1 and len(nodes) == 2
    assert mini.lines("prepare") == ["[]"]
    assert sorted(line.split()[0] for line in mini.lines("wide")) == ["0", "1", "2", "3"]
    assert len(mini.lines("narrow")) == 3 and len({line.split()[1] for line in mini.lines("narrow")}) == 1
    assert only(status, "dask")["value"] == nodes
    assert sorted(mini.lines("sweep")) == [f"{node} {gpu}" for node in nodes for gpu in (0, 1)]

    mini.unattended()
    report = mini.json("report")
    assert report["gpu_hours"] == pytest.approx(2 * report["node_hours"])
    assert report["gpu_hours"] > sum(step["gpu_hours"] for step in report["steps"].values())


@pytest.mark.parametrize("jobs_may_submit", [True, False])
def test_retries_late_sweeps_and_loops_stay_in_the_job(mini, jobs_may_submit):
    mini.profile(submit_from_nodes=jobs_may_submit)
    workflow = """
    defaults: {resources: {time: 1m}}
    steps:
      pick: {run: 'mkdir tried && exit 1; echo [3, 4] > {{ task.value }}', retries: 1}
      use: {sweep: {x: "{{ steps.pick.value }}"}, max_tasks: 3, run: 'echo {{ x }} >> used'}
      loop: {after: use, repeat: 2, run: 'echo {{ task.round }} >> rounds'}
    """
    submit(mini, workflow, "--together")
    assert mini.unattended()["state"] == "succeeded"
    assert sorted(mini.lines("used")) == ["3", "4"] and mini.lines("rounds") == ["0", "1"]
    assert len(jobs(mini)) == 1


def test_a_group_between_other_steps(mini):
    workflow = """
    steps:
      free: {group: g, run: 'echo free >> trace'}
      before: {run: 'echo before >> trace'}
      inside: {group: g, after: [free, before], run: 'echo inside >> trace'}
      behind: {after: inside, run: 'echo behind >> trace'}
    """
    submit(mini, workflow)
    assert mini.unattended()["state"] == "succeeded"
    assert mini.lines("trace") == ["before", "free", "inside", "behind"]
    assert len(jobs(mini)) == 3


@pytest.mark.slow_on_cluster
def test_a_failure_blocks_only_what_needs_it_and_retry_goes_on(mini):
    workflow = """
    defaults: {group: g}
    steps:
      a: {sweep: {i: [0, 1]}, run: '[ {{ i }} = 0 -o -e fixed ]'}
      b: {each: a, run: 'echo {{ i }} >> trace'}
    """
    submit(mini, workflow)
    status = mini.unattended()
    assert states(status, "a") == ["succeeded", "failed"] and states(status, "b") == ["succeeded", "blocked"]
    mini.sh("touch fixed && hpckit retry")
    assert mini.unattended()["state"] == "succeeded"
    assert mini.lines("trace") == ["0", "1"]


@pytest.mark.parametrize("how", ["hpckit cancel", "hpckit cancel --step a", "scancel {job}"])
def test_cancel_ends_the_job(mini, how):
    mini.sh(how.format(job=submit_gated(mini)), check=None)
    status = mini.unattended()
    assert status["state"] == "cancelled" and only(status, "a")["state"] == "cancelled"
    assert mini.lines("trace") == ["a"] and len(jobs(mini)) == 1


def test_a_queued_job_is_cancelled_once_it_has_nothing_to_run(mini):
    submit(mini, GATED.replace("time: 2m", "sbatch: {hold: true}"))
    mini.hpckit("cancel", "--step", "a", check=None)
    assert mini.unattended()["state"] == "cancelled"


def test_an_edit_is_taken_up_by_the_running_job(mini):
    job = submit_gated(mini)
    submit(mini, GATED.replace("echo b", "echo new"))
    assert "group's job" in only(mini.json("status"), "b")["message"]
    mini.sh("touch go")
    assert mini.unattended()["state"] == "succeeded"
    assert mini.lines("trace") == ["a", "new"] and jobs(mini) == [job]


def test_a_killed_job_costs_only_the_running_task_an_attempt(mini):
    mini.sh(f"scancel --batch --signal=USR2 {submit_gated(mini)}")
    until(lambda: mini.lines("trace") == ["a", "a"], "the retry")
    mini.sh("touch go")
    status = mini.unattended()
    assert (only(status, "a")["attempts"], only(status, "b")["attempts"]) == (2, 1)
    assert status["state"] == "succeeded" and len(jobs(mini)) == 2


def test_a_task_whose_runner_is_killed_leaves_no_process_and_is_retried_in_the_job(mini):
    workflow = """
    steps:
      a:
        group: g
        retries: 1
        resources: {time: 5s}
        run: |
          if mkdir tried; then sleep 300 & echo $! > pid; kill -9 $PPID; wait; fi
          ! grep -qs '^State:.*S' /proc/$(cat pid)/status
    """
    submit(mini, workflow)
    status = mini.unattended()
    assert status["state"] == "succeeded" and only(status, "a")["attempts"] == 2 and len(jobs(mini)) == 1


def test_a_large_sweep_is_packed_inside_the_job(mini):
    workflow = """
    steps:
      a: {sweep: {i: {range: 201}}, run: 'echo {{ i }} >> trace'}
      b: {after: a, run: 'sort -u trace | wc -l > count'}
    """
    submit(mini, workflow, "--together")
    assert mini.unattended()["state"] == "succeeded"
    assert mini.lines("count") == ["201"] and len(jobs(mini)) == 1


def test_cancelling_ranks_frees_their_nodes_for_the_next_task(mini):
    workflow = """
    steps:
      a: {run: 'echo $RANK >> trace; sleep 300', launch: ranks, resources: {nodes: 2}, checkpoint: true}
      b: {run: 'true', launch: ranks, resources: {nodes: 2}}
    """
    submit(mini, workflow, "--together")
    until(lambda: len(mini.lines("trace")) == 2, "the ranks to start")
    assert mini.sh("echo 'echo $HPCKIT_STEP' | hpckit debug a --attach").stdout.split()[-1] == "a"
    mini.hpckit("cancel", "--step", "a", check=None)
    status = mini.unattended()
    assert (states(status, "a"), states(status, "b"), len(jobs(mini))) == (["cancelled"], ["succeeded"], 1)


def test_a_job_that_cannot_start_fails_the_run_with_its_last_words(mini):
    mini.wrap(
        "sbatch",
        'sed -i "/runtime group/i echo no such python; exit 9" "$here"/.hpckit/*/groups/*/*/job.sh 2>/dev/null\nreal "$@"',
    )
    submit(mini, CHAIN, "--together")
    status = mini.unattended()
    assert "no such python" in only(status, "a")["message"]
    assert states(status, "b") == ["blocked"] and len(jobs(mini)) == 1


def test_a_task_that_would_not_have_its_time_goes_to_a_new_job(mini):
    mini.wrap("sbatch", '[ "$1" = --test-only ] || exec /usr/bin/sbatch "$@"\nscript=$(cat)\n'
              'case $script in *time=00:0[3-9]*runtime\\ group*) echo QOSMaxWallDurationPerJobLimit >&2; exit 1;; esac\n'
              'real "$@" <<<"$script"')  # fmt: skip
    submit(mini, CHAIN, "--together")
    status = mini.unattended()
    assert mini.lines("trace") == [f"{step} {job}" for step, job in zip("abc", jobs(mini), strict=True)]
    assert [only(status, step)["attempts"] for step in "abc"] == [1, 1, 1]


@pytest.mark.slow
def test_a_task_is_warned_before_its_own_limit_and_goes_on(mini):
    workflow = """
    steps:
      a:
        group: g
        checkpoint: {lead: 20s}
        resources: {time: 1m}
        run: |
          [ ! -e {{ task.checkpoint }}/saved ] || exit 0
          save() { touch {{ task.checkpoint }}/saved; exit 0; }
          trap save USR1
          sleep 300 || true
    """
    submit(mini, workflow)
    status = mini.unattended(200)
    assert status["state"] == "succeeded" and only(status, "a")["attempts"] == 2 and len(jobs(mini)) == 1


@pytest.mark.slow
def test_a_task_has_its_own_time_limit(mini):
    workflow = """
    defaults: {group: g}
    steps:
      hangs: {run: sleep 600, resources: {time: 1m}}
      other: {run: 'true', resources: {time: 5m}}
    """
    submit(mini, workflow)
    status = mini.unattended(200)
    assert only(status, "hangs")["reason"] == "timeout" and states(status, "other") == ["succeeded"]
    assert len(jobs(mini)) == 1


@pytest.mark.slow
def test_a_task_that_the_jobs_limit_cuts_short_spends_no_retry(mini):
    submit(mini, GATED.replace(", retries: 1", "").replace("time: 2m", "time: 10m"))
    until(lambda: mini.lines("trace") == ["a"], "the first step to start")
    mini.sh(f"scontrol update job={jobs(mini)[0]} timelimit=1")
    until(lambda: mini.lines("trace") == ["a", "a"], "the next job", 200)
    mini.sh("touch go")
    assert mini.unattended()["state"] == "succeeded"
