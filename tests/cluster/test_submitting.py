"""Each task runs exactly once, whatever happens to the submitter or to Slurm's commands."""

import pytest

from tests.harness import CLUSTER, only, run, states, until

DIAMOND = """
    steps:
      a: {run: echo a >> ran}
      b: {after: a, retries: 1, run: "echo b >> ran; test -e once || { touch once; exit 1; }"}
      c: {after: a, run: echo c >> ran}
      d: {after: [b, c], run: echo d >> ran}
    """
CHAIN = "steps: {a: {run: echo a >> ran}, b: {after: a, run: echo b >> ran}, c: {after: b, run: echo c >> ran}}"
GATE = "until test -e go; do sleep 0.1; done"
#: The start of an sbatch wrapper that leaves trial submissions alone.
REAL_ONLY = '[[ $1 != --test-only ]] || { real "$@"; exit; }\n'


def test_submit_returns_at_once_and_the_run_finishes_by_itself(mini):
    mini.write(
        "flow.yaml",
        DIAMOND.replace("echo a", f"{GATE}; echo a")
        .replace("{run: until", '{run: "until')
        .replace("a >> ran}", 'a >> ran"}'),
    )
    assert mini.hpckit("submit", "flow.yaml").stdout == "flow.default\n"
    assert "python" not in mini.sh("ps -u researcher -o comm=").stdout
    before = mini.jobs()
    assert "nothing to submit" in mini.hpckit("submit", "flow.yaml").stderr
    assert mini.jobs() == before
    assert only(mini.json("status"), "d")["message"] == "waits for the steps before it"
    mini.sh("touch go")
    assert mini.unattended()["state"] == "succeeded"
    assert sorted(mini.lines("ran")) == ["a", "b", "b", "c", "d"] and mini.lines("ran")[-1] == "d"


def test_what_plan_prints_is_what_is_submitted(mini):
    mini.write(
        "flow.yaml", "steps: {a: {run: 'true', launch: ranks, resources: {gpus: 4, time: 12:00:00, memory: 1GiB}}}"
    )
    (job,) = mini.json("plan", "flow.yaml")["steps"]["a"]["jobs"]
    assert not mini.exists(".hpckit") and not mini.jobs()
    mini.finish()
    assert mini.read(".hpckit/flow.default/batches/a/1/job.sh") == job["script"]
    assert mini.jobs("TimeLimit:|,NumNodes:|,MinMemory")[0] == "12:00:00|2|2G"


@pytest.mark.parametrize(
    ("resources", "cause"),
    [
        ("time: 3d", "it allows 1d, not 3d"),
        ("memory: 9GiB", "at most 8 GiB"),
        ("gpus: 3", "launch: single stays on one node"),
        ("gpu_type: h100", "its GPUs are sim"),
        ("partition: gpus", "Did you mean 'gpu'?"),
        ("account: nobody", "Invalid account"),
    ],
)
def test_an_impossible_last_step_stops_the_first_from_being_submitted(mini, resources, cause):
    mini.write("flow.yaml", f"steps:\n  a: {{run: 'true'}}\n  b:\n    run: 'true'\n    resources: {{{resources}}}\n")
    error = mini.hpckit("submit", "flow.yaml", check=2).stderr
    assert "flow.yaml:5" in error and cause in error
    assert set(mini.jobs()) <= {"hpckit-trial"} and not mini.queue() and not mini.exists(".hpckit")


@pytest.mark.parametrize("moment", ["before", "after"])
def test_a_submit_that_is_killed_around_sbatch_can_simply_be_repeated(mini, moment):
    kill = "kill -9 $PPID; exit 1" if moment == "before" else 'real "$@"; kill -9 $PPID; exit'
    mini.wrap(
        "sbatch", REAL_ONLY + f'if [[ $* == *flow.b* ]] && mkdir "$here/killed" 2>/dev/null; then {kill}; fi\nreal "$@"'
    )
    mini.write("flow.yaml", CHAIN)
    mini.sh("hpckit submit flow.yaml", check=137)
    mini.hpckit("submit", "flow.yaml")
    assert mini.unattended()["state"] == "succeeded"
    assert mini.lines("ran") == ["a", "b", "c"] and len(mini.jobs()) == 3


@pytest.mark.parametrize("accepted", [True, False])
def test_an_sbatch_that_times_out_gives_exactly_one_job(mini, accepted):
    timeout = "echo 'sbatch: error: Batch job submission failed: Socket timed out on send/recv operation' >&2; exit 1"
    first = 'real "$@" >/dev/null; ' * accepted + timeout
    mini.wrap("sbatch", REAL_ONLY + f'if mkdir "$here/once" 2>/dev/null; then {first}; fi\nreal "$@"')
    assert mini.finish(CHAIN)["state"] == "succeeded"
    assert mini.lines("ran") == ["a", "b", "c"] and len(mini.jobs()) == 3


def test_a_job_that_turns_up_after_it_was_given_up_does_nothing(mini):
    late = 'printf "%q " "$@" > "$here/late"; echo "Socket timed out" >&2; exit 1'
    mini.wrap("sbatch", REAL_ONLY + f'if [ ! -e "$here/late" ]; then {late}; fi\nreal "$@"')
    mini.finish("steps: {a: {run: echo a >> ran}}")
    mini.sh('eval "/usr/bin/sbatch --wait $(cat late)"', check=1)
    assert mini.lines("ran") == ["a"] and len(mini.jobs()) == 2


def test_submitters_on_several_hosts_submit_each_step_once(mini):
    mini.write("flow.yaml", CHAIN)
    mini.sh(
        "srun -N4 --cpus-per-task=1 hpckit submit flow.yaml & hpckit submit flow.yaml & hpckit submit flow.yaml; wait"
    )
    assert mini.unattended()["state"] == "succeeded"
    assert mini.lines("ran") == ["a", "b", "c"]
    assert len([name for name in mini.jobs() if name.startswith("flow.")]) == 3


@pytest.mark.parametrize(
    "fault", ["exec sleep 600", "echo 'slurm_load_jobs error: Unable to contact slurm controller' >&2; exit 1"]
)
def test_a_hung_or_failing_squeue_changes_nothing(mini, fault):
    mini.profile(query_timeout="2s")
    mini.write("flow.yaml", f"steps: {{a: {{run: 'echo a >> ran; {GATE}', retries: 2}}}}")
    mini.hpckit("submit", "flow.yaml")
    until(lambda: mini.lines("ran"), "the task")
    mini.wrap("squeue", fault)
    assert mini.json("status", check=75)["state"] == "running"
    mini.hpckit("submit", "flow.yaml", check=75)
    mini.sh("rm bin/squeue; touch go")
    assert only(mini.json("wait"), "a")["attempts"] == 1 and mini.lines("ran") == ["a"]


def test_banners_and_cluster_names_around_the_job_id_are_understood(mini):
    banner = 'echo "Project 4711 has 1200 hours left"; id=$(real "$@") || exit; echo "$id;mini"; echo "See ticket 99"'
    mini.wrap("sbatch", REAL_ONLY + banner)
    mini.wrap("squeue", 'echo "$*" >> "$here/asked"; real "$@"')
    status = mini.finish(CHAIN.replace("echo a", "sleep 2; echo a"))
    assert [only(status, step)["job"].partition(";")[0] for step in "abc"] == mini.jobs("JobID")
    assert any("--clusters=mini" in line for line in mini.lines("asked"))


def test_an_enclosing_job_and_stray_variables_do_not_leak(mini):
    show = "echo $SLURM_CPUS_PER_TASK $SLURM_JOB_PARTITION ${SLURM_CONF:+conf} $SLURM_MEM_PER_NODE ${CUDA_VISIBLE_DEVICES:-none}"
    mini.write("flow.yaml", f"steps: {{a: {{run: '{show}', launch: ranks, resources: {{processes: 2, cpus: 2}}}}}}")
    stray = "SBATCH_PARTITION=scavenger SBATCH_WAIT=1 SQUEUE_STATES=F SQUEUE_PARTITION=none SLURM_MEM_PER_CPU=10"
    mini.sh(f"srun -c1 --gpus=1 --mem=500M env {stray} hpckit submit flow.yaml --wait")
    assert sorted(mini.hpckit("logs").stdout.splitlines()) == [f"[{rank}] 2 gpu conf 4096 none" for rank in "01"]


def test_a_queued_job_runs_the_code_as_it_was_submitted(mini):
    mini.write("lib/__init__.py", "")
    mini.write("lib/main.py", "from . import helper\ndef main():\n    return helper.ANSWER\n")
    mini.write("lib/helper.py", "ANSWER = 42")
    mini.write("tool.sh", "echo original")
    mini.write(
        "flow.yaml",
        """
        steps:
          a: {call: "lib.main:main", resources: {sbatch: --hold}}
          b: {after: a, run: "bash {{ task.code }}/tool.sh; bash tool.sh; . ./tool.sh", code: tool.sh}
        """,
    )
    task = only(mini.json("submit", "flow.yaml"), "a")
    assert "is held" in task["message"]
    mini.sh(f"echo 'broken(' | tee lib/helper.py tool.sh flow.yaml; scontrol release {task['job']}")
    assert only(mini.json("wait"), "a")["value"] == 42
    assert mini.hpckit("logs", "b").stdout == "original\n" * 3


def test_a_task_checks_its_parent_even_if_slurm_lets_it_start(mini):
    mini.wrap("sbatch", 'real "${@//afterok/afterany}"')
    mini.profile(submit_from_nodes=False)
    mini.write("flow.yaml", CHAIN.replace("echo a >> ran", "sleep 1; exit 1"))
    mini.hpckit("submit", "flow.yaml")
    status = mini.unattended()
    assert [step["state"] for step in status["steps"].values()] == ["failed", "blocked", "blocked"]
    assert mini.exists(".hpckit/flow.default/batches/b/1/job-0.log") and not mini.exists("ran")


def test_an_edit_replaces_a_running_task_without_overlap(mini):
    flow = "steps: {a: {run: 'echo start >> ran; trap \"sleep 1; echo stop >> ran\" EXIT; BODY'}, b: {after: a, run: echo b >> ran}}"
    mini.write("flow.yaml", flow.replace("BODY", GATE))
    mini.hpckit("submit", "flow.yaml")
    until(lambda: mini.lines("ran"), "the first version")
    mini.finish(flow.replace("BODY", "true"))
    assert mini.lines("ran") == ["start", "stop", "start", "stop", "b"]


def test_where_jobs_may_not_submit_a_retry_waits_for_the_next_tick(mini):
    mini.wrap(
        "sbatch",
        '[ "$(hostname)" = login ] || { echo "sbatch is not available on compute nodes" >&2; exit 1; }; real "$@"',
    )
    mini.profile(submit_from_nodes=False)
    mini.write("flow.yaml", DIAMOND)
    assert "tick" in mini.hpckit("plan", "flow.yaml").stdout
    mini.hpckit("submit", "flow.yaml")
    status = mini.unattended()
    assert [step["state"] for step in status["steps"].values()] == ["succeeded", "pending", "succeeded", "pending"]
    assert "hpckit tick" in only(status, "b")["message"]
    quiet = mini.hpckit("tick")
    assert (quiet.stdout, quiet.stderr, mini.unattended()["state"]) == ("", "", "succeeded")


def test_a_site_that_refuses_jobs_from_nodes_unannounced_loses_nothing(mini):
    mini.wrap("sbatch", '[ "$(hostname)" = login ] || { echo "not on compute nodes" >&2; exit 1; }; real "$@"')
    mini.write("flow.yaml", DIAMOND)
    mini.hpckit("submit", "flow.yaml")
    assert "not on compute nodes" in only(mini.unattended(), "b")["message"]
    assert mini.json("wait")["state"] == "succeeded"


@pytest.mark.parametrize(
    ("rule", "profile"),
    [
        ("--mem=|--gres|--gpus", {"memory_flag": "none", "gpu_flag": "none"}),
        ("--mem=", {"memory_flag": "mem-per-cpu"}),
        ("--gpus|--switches|--no-requeue", {"gpu_flag": "gres", "drop": ["switches", "no-requeue"]}),
        ("--ntasks-per-node", {"rename": {"ntasks-per-node": "tasks-per-node"}}),
    ],
)
def test_the_profile_alone_adapts_a_workflow_to_a_site_rule(mini, rule, profile):
    mini.wrap(
        "sbatch",
        f"""script=$([ $1 = --test-only ] && cat || cat "${{@: -2:1}}")
        ! grep -E '^#SBATCH ({rule})' <<<"$script" >&2 || exit 1; real "$@" <<<"$script" """,
    )
    mini.write("flow.yaml", "steps: {a: {run: 'true', launch: ranks, resources: {gpus: 4, memory: 1G}}}")
    mini.hpckit("submit", "flow.yaml", check=2)
    mini.profile(**profile)
    assert len(only(mini.finish(), "a")["nodes"]) == 2


def test_watchers_share_their_queries(mini):
    mini.profile(poll_interval="3s")
    mini.write("flow.yaml", f"steps: {{a: {{run: '{GATE}', sweep: {{i: {{range: 200}}}}, pack: false}}}}")
    mini.hpckit("submit", "flow.yaml")
    for command in ("squeue", "sacct", "scontrol"):
        mini.wrap(command, 'echo >> "$here/asked"; real "$@"')
    mini.sh("for i in 1 2 3; do hpckit wait --timeout 12s & done; wait")
    # Each watcher asks twice as it starts; from then on they ask once in an interval between them, bar races.
    assert 4 <= len(mini.lines("asked")) <= 3 * 2 + 2 * 4


def test_five_hundred_short_tasks_take_four_jobs_and_no_srun(mini):
    mini.wrap("srun", 'touch "$here/srun"; real "$@"')
    status = mini.finish(
        "steps: {a: {run: 'echo {{ i }} >> ran', sweep: {i: {range: 500}}, resources: {gpus: 1, time: 10s}}}"
    )
    assert states(status, "a") == ["succeeded"] * 500
    assert sorted(map(int, mini.lines("ran"))) == list(range(500))
    assert len([name for name in mini.jobs() if ".helper." not in name]) <= 4 and not mini.exists("srun")


@pytest.mark.parametrize("tasks", [11, pytest.param(100, marks=pytest.mark.slow)])
def test_a_sweep_keeps_within_the_array_size_and_the_submit_limit(mini, tasks):
    mini.configure("MaxArraySize=10")
    limit = "sacctmgr -i modify user researcher set MaxSubmitJobs="
    mini.root("controller", f"{limit}5", f"{limit}-1")
    until(lambda: '"max_jobs": 5' in mini.sh("hpckit site show --json").stdout, "the limit")
    mini.write(
        "flow.yaml",
        f"""
        steps:
          a: {{run: 'echo {{{{ i }}}} >> ran; test {{{{ i }}}} != 9 -o -e mended', sweep: {{i: {{range: {tasks}}}}}, pack: false}}
        """,
    )
    mini.hpckit("submit", "flow.yaml")
    assert states(mini.unattended(400), "a") == ["failed" if i == 9 else "succeeded" for i in range(tasks)]
    mini.sh("touch mended")
    mini.hpckit("retry", "--wait")
    assert sorted(map(int, mini.lines("ran"))) == sorted([*range(tasks), 9])


def test_another_user_can_read_the_status_of_a_live_run(mini):
    mini.write("flow.yaml", f"steps: {{a: {{run: '{GATE}'}}}}")
    directory = mini.json("submit", "flow.yaml")["dir"]
    until(lambda: mini.json("status")["state"] == "running", "the task")
    shown = run([CLUSTER, "root", "login", "runuser", "-u", "stranger", "--", "hpckit", "status", directory]).stdout
    assert shown.startswith("flow.default: running")
    # root may write to the run, and does not see the owner's jobs in its own queue.
    assert mini.root("login", f"hpckit status '{directory}'").startswith("flow.default: running")
    assert "another user" in mini.root("login", f"! hpckit wait '{directory}' 2>&1")
    mini.sh("touch go")
    assert only(mini.unattended(), "a")["attempts"] == 1 and mini.json("status")["state"] == "succeeded"


def test_a_job_for_which_too_few_nodes_are_up_just_now_is_queued_and_explained(mini):
    mini.drain("gpu03")
    mini.write("flow.yaml", "steps: {a: {run: 'true', launch: ranks, resources: {gpus: 8}}}")
    assert "has to wait for nodes" in mini.hpckit("plan", "flow.yaml").stdout
    mini.hpckit("submit", "flow.yaml")
    until(lambda: "waits for" in only(mini.json("status"), "a")["message"], "the reason")
    mini.root("controller", "scontrol update node=gpu03 state=resume")
    assert mini.json("wait")["state"] == "succeeded"


def test_a_helper_that_slurm_holds_after_a_failed_launch_is_cancelled_by_the_next_advance(mini):
    command = "until [ -e kill ]; do sleep 0.2; done; rm kill; kill -9 $PPID"
    mini.write("flow.yaml", f"steps: {{a: {{run: '{command}', retries: 1}}}}")
    mini.hpckit("submit", "flow.yaml")
    (helper,) = (line.split()[0] for line in mini.queue("%i %j") if ".helper." in line)
    # slurmd cannot write the job's script where a file stands in place of its folder.
    folder = f"/var/lib/slurm/slurmd/job{int(helper):05d}"
    for number in range(1, 5):
        mini.root(f"gpu0{number}", f"touch {folder}")
        mini.undo.append((f"gpu0{number}", f"rm -f {folder}"))
    mini.sh("touch kill")
    until(lambda: f"{helper} launch failed requeued held" in mini.queue("%i %r"), "the helper to be held")
    mini.hpckit("submit", "flow.yaml")
    until(lambda: helper not in mini.queue("%i"), "the helper to be cancelled", timeout=15)
    until(lambda: only(mini.json("status"), "a")["attempts"] == 2, "the retry")


def test_a_helper_borrows_what_the_site_demands_or_plan_says_that_it_is_refused(mini):
    demand = """script=$([ $1 = --test-only ] && cat || cat "${@: -2:1}")
        grep -q -e RULE <<<"$script" || { echo needs RULE >&2; exit 1; }; real "$@" <<<"$script" """
    mini.write("flow.yaml", "steps: {a: {run: 'kill -9 $PPID', retries: 1, resources: {qos: normal, gpus: 1}}}")
    mini.wrap("sbatch", demand.replace("RULE", "--gpus"))
    assert (
        "no helper job is accepted (Slurm refuses the job: needs --gpus" in mini.json("plan", "flow.yaml")["notes"][0]
    )
    mini.wrap("sbatch", demand.replace("RULE", "--qos"))
    assert mini.json("plan", "flow.yaml")["notes"] == []
    mini.hpckit("submit", "flow.yaml")
    assert only(mini.unattended(), "a")["attempts"] == 2


def test_an_interrupt_during_sbatch_is_no_error_of_its_own(mini):
    mini.wrap("sbatch", REAL_ONLY + 'real "$@"; rm "$here/bin/sbatch"; kill -INT $PPID; sleep 0.1')
    mini.write("flow.yaml", CHAIN)
    assert "error" not in mini.sh("env --default-signal hpckit submit flow.yaml", check=130).stderr
    assert mini.finish()["state"] == "succeeded" and mini.lines("ran") == ["a", "b", "c"]
