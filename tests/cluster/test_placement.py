"""Where jobs land. The leaves are gpu01 with gpu03, and gpu02 with gpu04."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.harness import CLUSTER, MiniProject, only, run, until

GATE = "until test -e go; do sleep 0.1; done"


def flow(resources):
    return f"steps: {{a: {{run: 'true', launch: ranks, resources: {{{resources}}}}}}}"


def occupy(mini, *nodes):
    """Take a GPU of each node until the file go exists."""
    for node in nodes:
        mini.sh(f"sbatch -J other -w {node} --gpus=1 -o /dev/null --wrap '{GATE}'")
    until(lambda: mini.queue("%j %T").count("other RUNNING") == len(nodes), "the other jobs")


def reserve(mini, user, nodes):
    create = f"scontrol create reservation=course users={user} nodes={nodes} starttime=now duration=120"
    mini.root("controller", create, "scancel -R course; until scontrol delete reservation=course; do sleep 0.2; done")
    until(lambda: mini.sh("sinfo -h -t resv -o %N").stdout.strip() == nodes, "the reservation to begin")


def planned(mini, resources):
    mini.write("flow.yaml", flow(resources))
    return mini.json("plan", "flow.yaml", "--label", "never-run")["steps"]["a"]["jobs"][0]


@pytest.fixture
def network(cluster):
    """Starts the cluster with other options, and afterwards as it was."""
    yield lambda *options: run([CLUSTER, "up", *options])
    run([CLUSTER, "up"])


@pytest.mark.parametrize(("gpus", "leaves"), [(4, 1), (6, 2), (8, 2)])
def test_the_smallest_feasible_switches_is_asked_for_and_granted(mini, gpus, leaves):
    assert f"--switches={leaves}@" in planned(mini, f"gpus: {gpus}")["script"]
    task = only(mini.finish(), "a")
    assert (len(task["nodes"]), task["placement"]["spans"], task["placement"]["missed"]) == (
        gpus // 2,
        [1, leaves],
        False,
    )
    until(lambda: not mini.queue(), "the helper to be dismissed", timeout=15)


def test_the_pool_is_the_leaf_that_is_free_and_plan_explains_it(mini):
    occupy(mini, "gpu01")
    job = planned(mini, "gpus: 4")
    assert job["pool"] == "gpu[02,04]" and "--exclude=gpu[01,03]" in job["script"]
    assert any("plain sbatch would get" in line for line in job["explanation"]) and job["start"]
    assert "leaf1  2 nodes" in (drawn := mini.hpckit("topology").stdout) and "3 GPUs free, 1 busy" in drawn
    assert [(d["level"], d["nodes"]) for d in mini.json("topology")["domains"][:2]] == [
        (0, ["gpu01", "gpu03"]),
        (0, ["gpu02", "gpu04"]),
    ]


def test_a_pool_whose_node_is_drained_is_released_with_nobody_logged_in(mini):
    mini.wrap("sbatch", 'if [[ $* == *job-name=flow.a* ]]; then real --hold "$@"; else real "$@"; fi')
    mini.write("flow.yaml", flow("gpus: 4, patience: 8s"))
    job = only(mini.json("submit", "flow.yaml"), "a")["job"]
    assert mini.sh(f"squeue -h -j {job} -o %x").stdout.strip() == "gpu[02,04]"
    mini.drain("gpu[02-03]")
    mini.sh(f"scontrol release {job}")
    task = only(mini.unattended(), "a")
    assert (task["state"], task["nodes"], task["placement"]["missed"]) == ("succeeded", ["gpu01", "gpu04"], True)
    assert "misses the aim of 1 leaf" in mini.hpckit("status").stdout


def test_a_pooled_node_that_is_drained_between_two_trials_is_no_refusal(mini):
    pause = "touch paused; until test -e drained; do sleep 0.1; done"
    mini.wrap("sbatch", f'echo >> calls; if [ $(wc -l < calls) = 3 ]; then {pause}; fi; real "$@"')
    with ThreadPoolExecutor(1) as beside:
        job = beside.submit(planned, mini, "gpus: 4")
        until(lambda: mini.exists("paused"), "the trial after the plain and the pooled one")
        mini.drain("gpu01")
        mini.sh("touch drained")
        assert (job.result()["pool"], job.result()["start"]) == ("gpu[01,03]", None)


def test_a_step_that_waits_gets_its_pool_when_it_becomes_ready(mini):
    mini.write(
        "flow.yaml",
        """
        steps:
          first: {run: "until test -e ready; do sleep 0.1; done", resources: {sbatch: --nodelist=gpu01}}
          a: {after: first, run: "true", launch: ranks, resources: {gpus: 4}}
        """,
    )
    job = only(mini.json("submit", "flow.yaml"), "a")["job"]
    assert mini.sh(f"squeue -h -j {job} -o %x").stdout.strip() == ""
    occupy(mini, "gpu03")
    mini.sh("touch ready")
    until(lambda: mini.jobs("Name:|,State")[1].endswith("COMPLETED"), "the step")
    assert mini.sh(f"squeue -h -t all -j {job} -o '%x %N'").stdout.split() == ["gpu[01,03]", "gpu[02,04]"]


def test_strict_waits_for_one_leaf_after_compact_has_given_up(mini):
    occupy(mini, "gpu01", "gpu02")
    mini.write(
        "flow.yaml",
        """
        steps:
          strict: {run: "true", launch: ranks, resources: {gpus: 4, placement: strict, patience: 2s}}
          compact: {run: "true", launch: ranks, resources: {gpus: 4, patience: 2s, time: 1m}}
        """,
    )
    mini.hpckit("submit", "flow.yaml")
    until(lambda: only(mini.json("status"), "compact")["state"] == "succeeded", "the compact step")
    status = mini.json("status")
    assert (only(status, "compact")["nodes"], only(status, "strict")["state"]) == (["gpu03", "gpu04"], "pending")
    mini.sh("touch go")
    assert only(mini.json("wait"), "strict")["placement"]["spans"] == [1, 1]


def test_the_tasks_of_a_sweep_get_different_pools(mini):
    mini.write("flow.yaml", flow("gpus: 4").replace("run:", "sweep: {i: [1, 2]}, run:"))
    assert sorted(job["pool"] for job in mini.json("plan", "flow.yaml")["steps"]["a"]["jobs"]) == [
        "gpu[01,03]",
        "gpu[02,04]",
    ]


@pytest.mark.parametrize("how", ["exclude", "reservation"])
def test_switches_does_not_fail_the_trial_when_a_node_of_each_leaf_is_out_of_reach(mini, how):
    resources = "gpus: 4, patience: 2s"
    if how == "exclude":
        resources += ", sbatch: {exclude: 'gpu[01-02]'}"
    else:
        reserve(mini, "stranger", "gpu[01-02]")
    assert "--switches=2@" in planned(mini, resources)["script"]
    assert only(mini.finish(), "a")["nodes"] == ["gpu03", "gpu04"]


def test_a_count_of_switches_that_cannot_be_met_is_only_waited_for(mini):
    task = only(mini.finish(flow("gpus: 8, sbatch: {switches: '1@00:00:02'}")), "a")
    assert (task["state"], len(task["nodes"])) == ("succeeded", 4)


def test_strict_builds_its_pool_inside_the_users_reservation(mini):
    reserve(mini, "researcher", "gpu[02-04]")
    assert planned(mini, "gpus: 4, placement: strict, sbatch: {reservation: course}")["pool"] == "gpu[02,04]"
    assert only(mini.finish(), "a")["nodes"] == ["gpu02", "gpu04"]


def test_a_pool_that_the_site_does_not_let_be_released_stalls_nothing(mini):
    mini.wrap("scontrol", '[ "$1" != update ] || { echo "Access/permission denied" >&2; exit 1; }; real "$@"')
    mini.wrap("sbatch", 'if [[ $* == *job-name=flow.a* ]]; then real --hold "$@"; else real "$@"; fi')
    mini.write("flow.yaml", flow("gpus: 4, patience: 2s"))
    job = only(mini.json("submit", "flow.yaml"), "a")["job"]
    until(lambda: "stays as it is" in mini.sh("cat .hpckit/*/helpers.log", check=None).stdout, "the helper")
    mini.sh(f"/usr/bin/scontrol release {job}")
    assert only(mini.json("wait"), "a")["state"] == "succeeded"


def test_the_running_jobs_of_other_users_are_read(mini):
    mini.root("login", "runuser -u stranger -- sbatch -D /tmp -o /dev/null -w gpu02 -t 90 --wrap 'sleep 600'")
    until(lambda: mini.queue("%T") == ["RUNNING"], "the stranger's job")
    code = "from hpckit.backends.slurm.occupancy import running_jobs; (job,) = running_jobs(30); print(*job.nodes, job.remaining)"
    node, remaining = mini.sh(f"python -c '{code}'").stdout.split()
    assert node == "gpu02" and 3600 < float(remaining) <= 5400


def test_a_replayed_machine_allocates_the_fewest_cells(cluster, tmp_path):
    leaves = [f"SwitchName=l{n} Level=0 Nodes=n[{n}0-{n}3]" for n in range(1, 7)]
    cells = ["SwitchName=c1 Switches=l[1-3]", "SwitchName=c2 Switches=l[4-6]", "SwitchName=top Switches=c[1-2]"]
    (tmp_path / "topology").write_text("\n".join(leaves + cells))
    (tmp_path / "sinfo").write_text(
        "PARTITION AVAIL TIMELIMIT NODES STATE NODELIST\n"
        "gpu* up infinite 10 idle n[10-13,40-41,50-51,60-61]\ngpu* up infinite 14 alloc n[20-23,30-33,42-43,52-53,62-63]\n"
    )
    script = "cd $(mktemp -d); cat > f.yaml; hpckit submit f.yaml >&2 || exit; until squeue -h -t CF,R -o %N | grep .; do sleep 0.2; done; exit 7"
    command = [CLUSTER, "replay", tmp_path / "topology", tmp_path / "sinfo", "--", "sh", "-c", script]
    assert run(command, check=7, stdin=flow("gpus: 24").encode()).stdout == "n[40-41,50-51,60-61]\n"


@pytest.mark.slow
@pytest.mark.skipif(MiniProject.release == "22.05", reason="Slurm 22.05 has no block topology")
def test_under_the_block_plugin(network, mini):
    network("--topology", "block")
    assert mini.json("topology")["kind"] == "block"
    occupy(mini, "gpu01")
    task = only(mini.finish(flow("gpus: 4")), "a")
    assert (task["nodes"], task["placement"]["message"]) == (["gpu02", "gpu04"], "1 block")
    mini.sh("touch go")
    until(lambda: not mini.queue(), "the other job")
    mini.sh("rm go")
    occupy(mini, "gpu01", "gpu02")
    assert "--segment=1" in planned(mini, "gpus: 4, placement: any")["script"]
    assert only(mini.finish(None, "--label", "any"), "a")["nodes"] == ["gpu03", "gpu04"]


@pytest.mark.slow
def test_a_flat_site_without_cgroups_says_so_and_takes_its_network_from_the_profile(network, mini):
    assert "NOT enforced" in network("--topology", "flat", "--no-cgroups").stderr
    job = planned(mini, "gpus: 4")
    assert "--switches" not in job["script"] and "describes no network" in job["script"]
    assert mini.json("topology") == {"kind": "flat", "domains": []}
    assert only(mini.finish(), "a")["nodes"] == ["gpu01", "gpu02"]

    mini.profile(topology_file="/opt/hpckit/slurm/etc/topology-tree.conf")
    assert only(mini.finish(None, "--label", "file"), "a")["nodes"] == ["gpu01", "gpu03"]

    for rack, nodes in (("rack1", "gpu[01,04]"), ("rack2", "gpu[02-03]")):
        mini.root("controller", f"scontrol update node={nodes} AvailableFeatures={rack} ActiveFeatures={rack}")
    mini.profile(rack_features="rack*")
    occupy(mini, "gpu01")
    assert '--constraint="[rack1|rack2]"' in planned(mini, "gpus: 4, placement: strict")["script"]
    status = mini.finish(None, "--label", "racks")
    assert only(status, "a")["nodes"] == ["gpu02", "gpu03"]
