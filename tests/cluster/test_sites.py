"""The unchanged wave workflow under three centres' rules, sites that hide or rename things, and the two Slurm clients."""

import pytest

from tests.harness import only, until

WAVE = ("/opt/hpckit/workflows/wave.yaml", "-p", "grid=32", "-p", "timesteps=40", "-p", "gpus=4")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("rules", "refusal"),
    [
        ("whole-nodes", "may not be requested"),
        ("per-cpu-memory", "--mem-per-cpu"),
        ("account", "give --account"),
    ],
)
def test_the_profile_alone_takes_the_wave_through_a_centre_s_rules(mini, rules, refusal):
    mini.follow_rules(rules)
    assert refusal in mini.hpckit("submit", *WAVE, check=2).stderr
    mini.hpckit("submit", *WAVE, "--site", f"/opt/hpckit/slurm/rules/{rules}.yaml")
    status = mini.unattended()
    assert status["state"] == "succeeded" and len(only(status, "simulate")["nodes"]) == 2
    assert "worker 3: gpu0" in (log := mini.hpckit("logs", "simulate").stdout) and log.count(", GPU ") == 4
    if rules == "whole-nodes":
        assert "not available on compute nodes" in mini.sh("srun sbatch --wrap true", check=1).stderr
    if rules == "account":
        assert "QOSMaxSubmit" in mini.sh("sbatch -A science -C gpu --array=1-6 --wrap true", check=1).stderr


@pytest.mark.parametrize("group", [pytest.param(True, marks=pytest.mark.slow), False])
@pytest.mark.parametrize("site", ["renaming", "caching"])
def test_jobs_that_squeue_does_not_show_as_submitted_are_submitted_once_and_cancelled(mini, site, group):
    if site == "renaming":
        mini.follow_rules(site)
    else:
        mini.wrap("squeue", "true")  # its answer is from before the submission
    step = "sweep: {i: [0, 1, 2]}, pack: false, max_running: 1, run: 'echo >> ran; sleep 600'"
    mini.write("flow.yaml", f"steps: {{a: {{{step}}}}}")
    mini.hpckit("submit", "flow.yaml", *["--together"] * group)
    until(lambda: mini.lines("ran"), "the first task")
    submitted = set(mini.jobs("ArrayJobID"))
    assert mini.json("submit", "flow.yaml", *["--together"] * group)["steps"]["a"]["counts"] == {
        "running": 1,
        "pending": 2,
    }
    assert set(mini.jobs("ArrayJobID")) == submitted and len(submitted) == 1 + group
    mini.hpckit("cancel")
    assert mini.unattended(30)["state"] == "cancelled" and len(mini.lines("ran")) == 1


def test_the_plan_names_the_partition_to_which_a_filter_moves_a_job(mini):
    mini.follow_rules("renaming")
    mini.write(
        "flow.yaml", "steps: {a: {run: hostname, resources: {time: 5m}}, b: {run: hostname, resources: {time: 40m}}}"
    )
    steps = mini.json("plan", "flow.yaml")["steps"]
    moved = "the site's submit filter moves it to the partition short"
    assert moved in steps["a"]["jobs"][0]["explanation"]
    assert not any("filter" in line for line in steps["b"]["jobs"][0]["explanation"])


@pytest.mark.slow
def test_a_hidden_partition_that_is_down_is_used_only_by_name_and_queues_with_the_site_s_mpi(mini):
    create = "scontrol create PartitionName=lab Nodes=gpu01 Hidden=YES State=DOWN"
    mini.root("controller", create, "scancel -p lab; until scontrol delete PartitionName=lab; do sleep 0.2; done")
    mini.write("flow.yaml", "steps: {a: {run: 'echo $SLURM_MPI_TYPE', resources: {partition: lab}}}")
    mini.sh("SLURM_MPI_TYPE=pmi2 hpckit submit flow.yaml")
    until(lambda: "partition is down" in only(mini.json("status"), "a")["message"], "Slurm's reason", 30)
    mini.root("controller", "scontrol update PartitionName=lab State=UP")
    assert mini.json("wait")["state"] == "succeeded" and mini.hpckit("logs").stdout == "pmi2\n"
    mini.profile(default_time="2d")  # which only the hidden one would allow
    assert "--partition=gpu" in mini.hpckit("script", "true").stdout


@pytest.mark.parametrize(("installed", "cause"), [(None, "not installed"), ("25.11.0", "pyslurm is 25.11.0")])
def test_a_missing_or_mismatched_pyslurm_is_named_with_both_versions(mini, installed, cause):
    mini.profile(client="pyslurm")
    mini.write("flow.yaml", "steps: {a: {run: 'true'}}")
    if installed:
        mini.write(f"fake/pyslurm-{installed}.dist-info/METADATA", f"Name: pyslurm\nVersion: {installed}\n")
    error = mini.sh("PYTHONPATH=fake hpckit plan flow.yaml", check=2).stderr
    assert cause in error and f"Slurm {'is ' * bool(installed)}{mini.release}" in error


def test_both_clients_give_slurm_the_same_jobs_and_see_the_same_site(mini):
    mini.require_pyslurm()
    mini.write(
        "flow.yaml",
        """
        steps:
          a: {run: 'env | grep -c ^SLURM_CPU_BIND= || true', resources: {gpus: 1, time: 90s, memory: 1500M, constraint: gpu, sbatch: {exclude: gpu01}}}
          b: {after: a, run: 'true', sweep: {i: [1, 2]}, pack: false, retries: 1, resources: {cpus: 3, account: science, qos: normal}}
          c: {after: b, run: 'true', launch: ranks, resources: {gpus: 4, placement: any, exclusive: true, sbatch: {comment: a b}}}
          d: {after: c, run: 'true', launch: ranks, resources: {gpus: 8}}
        """,
    )
    fields = "Partition,Account,QOS,TimeLimit,NumNodes,NumCPUs,NumTasks,cpus-per-task,NTPerNode,MinMemory,tres-per-node"
    fields += ",Feature,Comment,OverSubscribe,Requeue,ReqSwitch,ExcNodes"
    seen = {}
    for client in ("commands", "pyslurm"):
        mini.profile(client=client)
        mini.wrap("sbatch", f'[[ $1 != --parsable ]] || echo "$2" >> "$here/{client}"; real "$@"')
        site = mini.python(
            "import hpckit.backends as b, hpckit.model.profile as p, json; s = b.open_backend('slurm', p.find_profile()).site(); print(json.dumps(repr([s.nodes, s.partitions]).replace(\"(Gres(name='gpu', model='sim', count=0),)\", '()')))"
        )
        before = len(mini.jobs())
        said = mini.sh(f"SLURM_CPU_BIND=none hpckit submit flow.yaml --label {client} --wait").stderr
        assert mini.hpckit("logs", "a").stdout == "0\n"
        mini.unattended()
        seen[client] = site, sorted(job for job in mini.jobs(":|,".join(["Name", *fields.split(",")]))[before:])
        seen[client] = site, sorted(job.split(".")[1] + job[job.index("|") :] for job in seen[client][1])
    for own, other in zip(seen["pyslurm"], seen["commands"], strict=True):
        assert own == other
    assert [line.split(".")[1] for line in mini.lines("pyslurm")] == ["d"] and "cannot express --switches" in said
