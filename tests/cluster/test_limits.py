"""A site's limits: a job runs, or the true reason is given, and nothing runs away."""

import re

import pytest

from tests.harness import only, states, until

pytestmark = pytest.mark.each_release

SWEEP = "steps: {a: {run: 'echo {{ i }} >> ran', sweep: {i: {range: 9}}, pack: false}}"


def one_step(resources, keys=""):
    return f"steps: {{a: {{run: 'echo $SLURM_JOB_PARTITION', resources: {{{resources}}}, {keys}}}}}"


def limit(mini, entity, key, value):
    command = f"sacctmgr -i modify {entity} set {key}="
    mini.root("controller", f"{command}{value}", f"{command}-1")
    until(lambda: re.search(rf" {key}(PJ)?={value}\b", mini.sh("scontrol -o show assoc_mgr").stdout), "the limit")


def hide_limits(mini):
    mini.wrap("sacctmgr", "exit 1")
    mini.wrap("scontrol", '[[ $* != *assoc_mgr* ]] && real "$@"')


def partition(mini, name, keys):
    create = f"scontrol create PartitionName={name} PriorityTier=2 PreemptMode=OFF {keys}"
    mini.root(
        "controller", create, f"scancel -p {name}; until scontrol delete PartitionName={name}; do sleep 0.2; done"
    )


@pytest.mark.slow
def test_a_qos_s_limits_are_kept_lifted_or_named_at_once(mini):
    mini.follow_rules("small-caps")
    mini.write("flow.yaml", one_step("time: 3h, account: science"))
    assert "the QOS small allows 2h, not 3h" in mini.hpckit("submit", "flow.yaml", check=2).stderr
    assert not mini.queue()
    assert mini.finish(one_step("time: 2d, account: science, qos: long"))["state"] == "succeeded"

    mini.profile(account="science")
    mini.write("flow.yaml", SWEEP)
    said = mini.hpckit("submit", "flow.yaml").stderr
    assert "3 tasks submitted, and 6 to follow: the QOS partition lets the account science queue 4 jobs at once" in said
    assert states(mini.unattended(), "a") == ["succeeded"] * 9 and len(mini.lines("ran")) == 9


@pytest.mark.parametrize("is_hidden", [False, True])
def test_an_account_that_may_not_submit_is_an_error_and_not_a_wait(mini, is_hidden):
    limit(mini, "user researcher", "MaxSubmitJobs", 0)
    if is_hidden:
        hide_limits(mini)
    mini.write("flow.yaml", SWEEP)
    said = mini.hpckit("submit", "flow.yaml", check=2).stderr
    assert ("may not submit" if is_hidden else "the account science lets you queue no jobs") in said
    assert not mini.exists(".hpckit/flow.default")


@pytest.mark.slow
def test_an_array_is_narrowed_to_a_cap_that_the_site_does_not_show(mini):
    limit(mini, "user researcher", "MaxSubmitJobs", 4)
    hide_limits(mini)
    mini.write("flow.yaml", SWEEP)
    assert "to follow" in mini.hpckit("submit", "flow.yaml").stderr
    assert states(mini.unattended(), "a") == ["succeeded"] * 9 and len(mini.lines("ran")) == 9


def test_submit_says_so_when_nothing_could_be_queued_and_wait_then_submits(mini):
    limit(mini, "user researcher", "MaxSubmitJobs", 1)
    other = mini.sh("sbatch --parsable --hold --wrap true").stdout.strip()
    mini.write("flow.yaml", one_step(""))
    said = mini.hpckit("submit", "flow.yaml", check=75).stderr
    assert "nothing could be queued: the account science lets you queue 1 job at once" in said
    assert "waits to be queued: the account science" in only(mini.json("status"), "a")["message"]
    mini.sh(f"scancel {other}")
    assert mini.json("wait")["state"] == "succeeded"


@pytest.mark.parametrize("group", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_job_that_slurm_takes_and_would_never_start_fails_with_the_limit(mini, group):
    limit(mini, "qos normal", "MaxWall", 10)
    hide_limits(mini)
    mini.write("flow.yaml", one_step("time: 20m", "retries: 3"))
    task = only(mini.finish(None, *["--together"] * group, check=1), "a")
    assert (task["reason"], task["attempts"]) == ("over_limit", 1) and "QOSMaxWallDurationPerJobLimit" in task[
        "message"
    ]
    mini.unattended(30)
    assert mini.json("retry", "--time", "5m", "--wait")["state"] == "succeeded"


@pytest.mark.slow
def test_a_full_controller_is_no_long_silence_and_the_count_is_true(mini):
    known = len(mini.root("controller", "squeue -ah -t all -r").splitlines())
    mini.root("controller", "cp /etc/slurm/slurm.conf /tmp/roomy.conf")
    restart = "pkill slurmctld; while pgrep slurmctld; do sleep 0.1; done; runuser -u slurm -- slurmctld"
    restart += "; until [ $(sinfo -h -p gpu -N -t idle | wc -l) = 4 ]; do sleep 0.1; done"
    tight = f"printf '%s\\n' MaxJobCount={known + 20} >> /etc/slurm/slurm.conf"
    mini.root("controller", f"{tight}; {restart}", f"cat /tmp/roomy.conf > /etc/slurm/slurm.conf; {restart}")
    step = "run: 'true', sweep: {i: {range: 900}}, pack: false, resources: {sbatch: {hold: true}}"
    mini.write("flow.yaml", f"steps: {{a: {{{step}}}}}")
    said = mini.sh("timeout 60 hpckit submit flow.yaml").stderr
    queued = sum(".a." in name for name in mini.queue())
    assert 0 < queued < 900 and f"{queued} tasks submitted, and {900 - queued} to follow" in said


def test_a_list_of_partitions_is_kept_and_one_that_refuses_is_passed_over(mini):
    partition(mini, "busy", "Nodes=gpu01 State=DOWN")
    partition(mini, "idle", "Nodes=gpu02")
    partition(mini, "remote", "Nodes=gpu03 AllocNodes=gpu03")
    mini.write("flow.yaml", one_step("partition: 'remote,busy,idle'"))
    mini.hpckit("submit", "flow.yaml", "--label", "listed", "--wait")
    assert mini.hpckit("logs").stdout == "idle\n"
    mini.profile(partitions=["remote", "idle"])
    mini.write("flow.yaml", one_step(""))
    assert "Slurm refuses the job in remote" in mini.hpckit("plan", "flow.yaml").stdout
    assert mini.finish()["state"] == "succeeded" and mini.hpckit("logs").stdout == "idle\n"


def test_a_job_is_queued_ahead_of_its_reservation(mini):
    create = "scontrol create reservation=course users=researcher nodes=gpu02 starttime=now+3600 duration=120"
    mini.root("controller", create, "scancel -R course; until scontrol delete reservation=course; do sleep 0.2; done")
    mini.write("flow.yaml", one_step("sbatch: {reservation: course}"))
    mini.hpckit("submit", "flow.yaml")
    until(lambda: "waits for its reservation" in only(mini.json("status"), "a")["message"], "Slurm's reason", 30)
    mini.root("controller", "scontrol update reservation=course starttime=now")
    assert only(mini.json("wait"), "a")["nodes"] == ["gpu02"]


@pytest.mark.slow
def test_a_run_outlasts_a_partition_that_is_closed_for_maintenance(mini):
    partition(mini, "lab", "Nodes=gpu01 State=DRAIN")
    mini.profile(service_partition="gpu")
    step = "run: 'until [ -e go ]; do sleep 0.2; done; echo >> ran; test -e mended', retries: 1"
    mini.write("flow.yaml", f"steps: {{a: {{{step}, resources: {{partition: lab}}}}}}")
    assert "lab: it is drain" in mini.hpckit("submit", "flow.yaml", check=2).stderr
    mini.root("controller", "scontrol update PartitionName=lab State=UP")
    mini.hpckit("submit", "flow.yaml")
    mini.root("controller", "scontrol update PartitionName=lab State=DRAIN")
    mini.sh("touch go")
    until(lambda: "waits to be queued" in only(mini.json("status"), "a")["message"], "the retry to be held back")
    mini.hpckit("tick")
    mini.sh("touch mended")
    mini.root("controller", "scontrol update PartitionName=lab State=UP")
    assert mini.unattended()["state"] == "succeeded" and len(mini.lines("ran")) == 2


def test_on_whole_nodes_one_gpu_tasks_share_a_node_and_the_cost_is_what_is_held(mini):
    partition(mini, "whole", "Nodes=gpu[01-04] OverSubscribe=EXCLUSIVE")
    mini.write(
        "flow.yaml",
        """
        defaults: {resources: {gpus: 1, time: 59m, partition: whole}}
        steps:
          many: {run: 'echo $SLURM_JOB_ID $CUDA_VISIBLE_DEVICES >> ran; until [ $(wc -l < ran) = 4 ]; do sleep 0.2; done', sweep: {i: {range: 4}}}
          one: {run: 'true'}
        """,
    )
    assert mini.json("plan", "flow.yaml")["gpu_hours"] == pytest.approx(2 * 2 * 1 + 2 * 59 / 60, abs=0.001)
    mini.finish()
    assert len(set(mini.lines("ran"))) == 4 and len({line.split()[0] for line in mini.lines("ran")}) == 2
    assert mini.json("report")["steps"]["one"]["requested"]["gpus"] == 2


@pytest.mark.slow
def test_a_site_that_hides_its_partitions_gets_jobs_that_name_none(mini):
    mini.configure("PrivateData=partitions")
    mini.write("flow.yaml", one_step("gpus: 1"))
    assert "hpckit doctor --save" in mini.hpckit("plan", "flow.yaml", check=2).stderr
    mini.profile()
    mini.hpckit("doctor", "--save")
    assert "gpus_per_node: 2\ncores_per_node: 8\nmemory_per_node: 8G\n" in mini.read("site.yaml")
    assert "--partition" not in mini.hpckit("plan", "flow.yaml", "--scripts").stdout
    assert mini.finish()["state"] == "succeeded"
    assert mini.finish(one_step("partition: scavenger"), "--label", "named")["state"] == "succeeded"
    assert mini.hpckit("logs").stdout == "scavenger\n"


@pytest.mark.slow
@pytest.mark.parametrize("warm", [False, True])
def test_the_time_for_which_a_job_is_suspended_does_not_count_against_a_packed_task(mini, warm):
    mini.write(
        "work.py",
        "import os, time\ndef work():\n    open('began', 'w')\n    while not os.path.exists('go'): time.sleep(0.1)\n",
    )
    step = f"call: 'work:work', sweep: {{i: [0, 1]}}, max_running: 1, warm: {warm}, resources: {{time: 10s}}"
    mini.write("flow.yaml", f"steps: {{a: {{{step}}}}}")
    mini.hpckit("submit", "flow.yaml")
    until(lambda: mini.exists("began"), "the task")
    jobs = "$(squeue -h -t R,S -o %A)"
    mini.root(
        "controller", f"scontrol suspend {jobs}; sleep 14; scontrol resume {jobs}"
    )  # longer than the task may run
    until(lambda: "RUNNING" in mini.queue("%T"), "the job to go on")
    assert mini.json("status")["state"] == "running"
    mini.sh("touch go")
    assert states(mini.unattended(), "a") == ["succeeded"] * 2
