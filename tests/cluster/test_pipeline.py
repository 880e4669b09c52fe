"""The reference pipeline and the launchers, across the mini cluster's nodes."""

import json

import pytest

from tests.cuda import emulator
from tests.harness import CLUSTER, MiniProject, only, run, until

WAVE = "/opt/hpckit/workflows/wave.yaml"

COMPARE = """
    import av, json, numpy, xarray

    one, many = (xarray.open_zarr(path).pressure for path in {fields})
    frames = [frame.to_ndarray(format="rgb24").astype(int) for frame in av.open({movie!r}).decode(video=0)]
    warm = [int((frame[..., 0] - frame[..., 2] > 80).sum()) for frame in frames]
    print(json.dumps([many.dims, bool(numpy.array_equal(one, many)), float(abs(many).max()), many.shape[0], warm]))
    """


def check_wave(mini, *params):
    many, one = (mini.json("submit", WAVE, "--wait", "--no-reuse", "-p", f"gpus={gpus}", *params) for gpus in (8, 1))
    assert only(many, "simulate")["nodes"] == ["gpu01", "gpu03", "gpu02", "gpu04"]
    assert only(many, "simulate")["value"]["workers"] == 8
    assert only(many, "render")["value"]["workers"] > 1
    log = mini.hpckit("logs", many["run"], "simulate").stdout
    assert "8 Dask workers on 4 nodes, over TLS" in log and "GPUs are simulated" in log
    fields = [only(status, "simulate")["outputs"]["field"] for status in (one, many)]
    mini.hpckit("verify", fields[1])
    movie = only(many, "render")["outputs"]["movie"]
    dims, equal, peak, snapshots, warm = mini.python(COMPARE.format(fields=fields, movie=movie))
    assert (dims, equal) == (["time", "z", "y", "x"], True) and 0 < peak < 1
    # The wavefront is the only warm colour in the picture, and it grows.
    assert len(warm) == snapshots and max(warm[snapshots // 2 :]) > max(2000, 2 * warm[snapshots // 8])


@pytest.mark.slow
def test_the_built_in_model_gives_the_same_field_on_eight_gpus_as_on_one(mini):
    check_wave(mini, "-p", "grid=64", "-p", "timesteps=200")


@pytest.mark.slow
def test_so_does_a_model_of_the_mantle(mini, shared):
    mini.write("mantle.nc", (shared / "data/SAW642AN_vp.nc").read_bytes())
    check_wave(mini, "-p", "model=mantle.nc")


@pytest.mark.slow
def test_three_interruptions_change_no_bit_of_the_field(mini):
    params = ("-p", "gpus=3", "-p", "grid=96", "-p", "timesteps=4000")
    whole = mini.json("submit", WAVE, "--wait", "--label", "whole", *params)
    mini.hpckit("submit", WAVE, "--no-reuse", "--label", "cut", *params)
    for number in (1, 2, 3):
        attempt = f".hpckit/wave.cut/batches/simulate/{number}/0/0"
        mini.sh(
            f"timeout 120 bash -c 'until test -e {attempt}.progress.json; do sleep 0.05; done'; touch {attempt}.stop.json"
        )
    cut = mini.unattended(300)
    assert (cut["state"], only(cut, "simulate")["attempts"]) == ("succeeded", 4)
    fields = [only(status, "simulate")["outputs"]["field"] for status in (whole, cut)]
    assert mini.python(COMPARE.format(fields=fields, movie=only(cut, "render")["outputs"]["movie"]))[1]


def test_dask_is_one_job_with_a_worker_for_each_gpu_and_closed_to_strangers(mini):
    mini.write(
        "lib.py",
        """
        import json, os, pathlib, socket, time, psutil

        def facts(dask_worker):
            ports = [c.laddr for c in psutil.Process().net_connections() if c.status == "LISTEN"]
            return {
                "rank": dask_worker.name, "node": socket.gethostname(), "devices": os.environ["CUDA_VISIBLE_DEVICES"],
                "job": os.environ["SLURM_JOB_ID"], "address": dask_worker.address, "ports": len(ports),
                "gpu": dask_worker.state.total_resources, "memory": dask_worker.memory_manager.memory_limit,
                "spill": dask_worker.local_directory,
            }

        def main(ctx):
            client = ctx.client
            listening = client.run_on_scheduler(lambda: sum(c.status == "LISTEN" for c in psutil.Process().net_connections()))
            seen = {"workers": list(client.run(facts).values()), "scheduler": client.scheduler.address,
                    "host": client.run_on_scheduler(socket.gethostname), "ports": listening,
                    "key": os.environ["DASK_DISTRIBUTED__COMM__TLS__CLIENT__KEY"]}
            pathlib.Path("seen.json").write_text(json.dumps(seen))
            while not os.path.exists("go"):
                time.sleep(0.1)
        """,
    )
    mini.write("flow.yaml", 'steps: {a: {call: "lib:main", launch: dask, resources: {gpus: 8}}}')
    mini.hpckit("submit", "flow.yaml")
    seen = json.loads(until(lambda: mini.lines("seen.json"), "the cluster")[0])
    workers = sorted(seen["workers"], key=lambda worker: worker["rank"])
    assert [(w["node"], w["devices"]) for w in workers] == [
        (node, devices) for node in ("gpu01", "gpu03", "gpu02", "gpu04") for devices in ("0,1", "1,0")
    ]
    assert len(mini.jobs()) == len({w["job"] for w in workers}) == 1
    assert seen["host"] == "gpu01" and seen["ports"] == 1
    assert all(w["address"].startswith("tls://") and w["ports"] == 1 and w["gpu"] == {"GPU": 1} for w in workers)
    assert 0 < workers[0]["memory"] + workers[1]["memory"] < 8 * 2**30

    stranger = [CLUSTER, "root", "login", "runuser", "-u", "stranger", "--"]
    assert "Permission denied" in run([*stranger, "cat", seen["key"]], check=1).stderr
    knock = f"""if True:
        import socket, ssl
        context = ssl._create_unverified_context()
        host, port = {seen["scheduler"]!r}[6:].split(":")
        link = context.wrap_socket(socket.create_connection((host, int(port)), 10))
        assert link.recv(1) == b""
        raise ssl.SSLError("closed")
        """
    assert "ssl.SSL" in run([*stranger, "/opt/venv/bin/python", "-c", knock], check=1).stderr

    mini.sh("touch go")
    assert mini.unattended()["state"] == "succeeded"
    assert not mini.exists(seen["key"])
    mini.root("gpu01", f"test ! -e {workers[0]['spill']}")


@pytest.mark.skipif(MiniProject.release == "26.05", reason="Debian builds it without PMIx, which Open MPI needs")
def test_mpi_ranks_follow_the_network(mini):
    mini.hpckit("init", "mpi")
    task = only(mini.json("submit", "mpi.yaml", "--wait"), "ring")
    places = json.loads(mini.read(task["outputs"]["ranks"]))
    assert task["value"] == sum(range(8))
    assert [(p["rank"], p["node"], p["gpu"], p["heard_from"]) for p in places] == [
        (rank, ("gpu01", "gpu03", "gpu02", "gpu04")[rank // 2], str(rank % 2), (rank - 1) % 8) for rank in range(8)
    ]


def test_each_rank_gets_its_own_gpu_cpus_and_threads(mini):
    report = "echo $RANK $LOCAL_RANK $CUDA_VISIBLE_DEVICES $HPCKIT_GPU $OMP_NUM_THREADS $HPCKIT_INTERFACE $(hostname)"
    mini.finish(f"""
        steps:
          odd: {{launch: ranks, resources: {{gpus: 5, cpus: 1}}, run: '{report}'}}
          fixed: {{launch: ranks, devices: fixed, resources: {{gpus: 2, cpus: 1}}, run: '{report}'}}
          slots: {{sweep: {{i: {{range: 16}}}}, resources: {{gpus: 1}}, run: 'echo $(hostname) $CUDA_VISIBLE_DEVICES; sleep 1'}}
        """)
    rows = [line.split()[1:] for line in sorted(mini.hpckit("logs", "odd").stdout.splitlines())]
    assert [row[:2] for row in rows] == [["0", "0"], ["1", "1"], ["2", "0"], ["3", "1"], ["4", "0"]]
    assert all(row[2].split(",")[0] == row[3] and row[4:6] == ["1", "eth0"] for row in rows)
    assert len({(row[6], row[3]) for row in rows}) == 5
    fixed = [line.split()[1:5] for line in sorted(mini.hpckit("logs", "fixed").stdout.splitlines())]
    assert fixed == [["0", "0", "0,1", "0"], ["1", "1", "0,1", "1"]]
    assert {line.split()[1] for line in mini.hpckit("logs", "slots").stdout.splitlines()} == {"0", "1"}


def test_a_wrong_interface_lists_those_there_are(mini):
    mini.profile(interface="ib0")
    status = mini.finish('steps: {a: {launch: dask, resources: {gpus: 4}, run: "true"}}', check=1)
    assert "no network interface 'ib0'" in only(status, "a")["message"] and "eth0" in only(status, "a")["log_tail"]


def test_modules_load_even_from_a_bare_environment(mini):
    mini.write("modules/tool/1.10", "#%Module\nsetenv TOOL_VERSION 1.10\n")
    mini.write("modules/base", "#%Module\nsetenv BASE site\n")
    mini.profile(modules="base")
    mini.write(
        "flow.yaml", "steps: {a: {run: 'echo $BASE $TOOL_VERSION', modules: tool/1.10, env: {MODULEPATH: modules}}}"
    )
    mini.sh("env -i PATH=/usr/bin:/bin /opt/venv/bin/hpckit submit flow.yaml --site site.yaml --wait")
    assert mini.hpckit("logs").stdout == "site 1.10\n"


def test_a_stand_alone_script_runs_as_sbatch_takes_it(mini):
    text = "it's $HOME; #1"
    words = ("bash", "-c", 'echo "$RANK $CUDA_VISIBLE_DEVICES $SLURM_TOPOLOGY_ADDR $0"', text)
    comment = 'a "b" \\ #c :d'
    script = mini.hpckit("script", "--gpus", "4", "--time", "90m", f"--sbatch=--comment={comment}", "--", *words).stdout
    assert "--switches=1@" in script and "--time=01:30:00" in script and "hpckit" not in script
    mini.write("job.sh", script)
    mini.sh("sbatch --wait -o out job.sh")
    rows = [line.split(" ", 3) for line in sorted(mini.lines("out"))]
    assert [(row[0], row[1], row[3]) for row in rows] == [(str(r), ("0,1", "1,0")[r % 2], text) for r in range(4)]
    assert len({row[2].split(".")[1] for row in rows}) == 1
    assert mini.jobs("Comment") == [comment]


def test_a_detected_profile_can_be_saved_and_used(mini):
    mini.sh("hpckit site detect > found.yaml")
    shown = json.loads(mini.sh("hpckit site show --json --site found.yaml").stdout)
    assert (shown["name"], shown["slurm"][:5], shown["profile"]["simulated_gpus"]) == ("mini", mini.release, True)
    assert shown["partitions"][0]["nodes"] == [
        {"count": 4, "cpus": 8, "cores": 8, "memory": 8 * 2**30, "gpus": {"sim": 2}, "features": ["gpu"]}
    ]


def test_a_retry_avoids_the_node_whose_gpu_cannot_be_opened(mini):
    mini.profile(simulated_gpus=False)
    mini.write(
        "lib.py",
        "from hpckit.apps.device import choose_device\n\ndef main(ctx):\n    choose_device('auto', ctx)\n",
    )
    env = {"LD_LIBRARY_PATH": emulator.build_seen_from(mini.checkout), "MOCK_DEVICES": "0"}
    step = {"call": "lib:main", "retries": 1, "env": env, "resources": {"gpus": 1}}
    task = only(mini.finish(json.dumps({"steps": {"a": step}}), check=1), "a")
    assert {failure["reason"] for failure in task["failures"]} == {"gpu"} and "does not work" in task["message"]
    assert len({failure["node"] for failure in task["failures"]}) == len(task["failures"]) > 1
