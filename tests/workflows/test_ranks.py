"""Ranks fail, hang and start again. None of this needs PyTorch."""

import json
import re

import pytest

from tests.harness import only, until

PLACES = """
    import json, os, sys

    names = [name for name in os.environ if name.startswith(("TORCHELASTIC", "GLOO", "NCCL", "CUDA_VISIBLE", "MASTER"))]
    names += ["RANK", "LOCAL_RANK", "GROUP_RANK", "NODE_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "HPCKIT_GPU"]
    names += ["SLURMD_NODENAME", "SLURM_NTASKS_PER_NODE", "HPCKIT_DEVICE"]
    print(json.dumps({name: os.environ.get(name) for name in names}))
    """
#: Rank 0 stands for the others, which lose a peer as PyTorch does.
VICTIMS = """
    import atexit, os, pathlib, sys, time

    def load_batch():
        time.sleep(600)

    rank, fault = int(os.environ["RANK"]), sys.argv[1]
    if rank == 2 and fault == "raises":
        atexit.register(time.sleep, 1)  # it ends after its victims
        atexit.register(pathlib.Path("gone").touch)
        raise ValueError("bad sample")
    if rank == 2:
        pathlib.Path("gone").touch()
        load_batch()
    while not os.path.exists("gone"):
        time.sleep(0.05)
    raise RuntimeError("[gloo/transport/tcp/pair.cc:547] " + ("Connection closed by peer" if fault == "raises" else "Timed out waiting"))
    """


def ranks(project, run, keys="", processes=3, launch="torch"):
    nodes = "" if project.flags else ", nodes: 2"
    resources = f"{{processes: {processes}, cpus: 1, memory: 200M{nodes}}}"
    return f"steps:\n  a: {{launch: {launch}, resources: {resources}, run: {json.dumps(run)}, {keys}}}"


def test_a_crashed_rank_is_named_with_its_own_lines_and_is_no_time_limit(project):
    run = 'echo up; touch up$RANK; if [ $RANK = 2 ]; then until [ -e up0 -a -e up1 ]; do sleep 0.1; done; printf "bad sample"; exit 7; fi; sleep 600'
    task = only(project.finish(ranks(project, run, "checkpoint: true", launch="ranks"), check=1), "a")
    node = task["nodes"][-1]
    assert (task["attempts"], task["reason"], task["message"]) == (1, "error", f"rank 2 on {node}: exit code 7")
    assert task["first_failure"] == {"rank": 2, "node": node, "gpu": None}
    assert task["log_tail"] == "up\nbad sample" and task["failures"][0]["node"] is None
    assert project.hpckit("logs", "a", "--rank", "2").stdout == "up\nbad sample"
    merged = project.hpckit("logs", "a").stdout.splitlines()
    assert sorted(merged) == ["[0] up", "[1] up", "[2] bad sample", "[2] up", f"hpckit: {task['message']}"]
    assert "The ranks are 0 to 2" in project.hpckit("logs", "a", "--rank", "3", check=2).stderr


@pytest.mark.parametrize(
    ("fault", "reason", "message"),
    [
        ("raises", "error", r"rank 2 on \S+: ValueError: bad sample"),
        ("hangs", "stall", r"rank [01] gave up waiting: rank 2 on \S+ is at train.py:4 in load_batch"),
    ],
)
def test_a_rank_that_only_lost_its_peer_is_not_blamed(local, fault, reason, message):
    local.write("train.py", VICTIMS)
    task = only(local.finish(ranks(local, f"python train.py {fault}"), check=1), "a")
    assert task["reason"] == reason and re.fullmatch(message, task["message"])


def test_a_stall_names_the_rank_that_differs_and_a_restart_goes_on_in_the_same_job(project):
    project.write(
        "train.py",
        """
        import os, pathlib, sys, time

        def load_batch():
            time.sleep(600)

        def all_reduce():
            time.sleep(600)

        print("port", os.environ["MASTER_PORT"], "restart", os.environ["TORCHELASTIC_RESTART_COUNT"])
        pathlib.Path(sys.argv[1], "saved").touch()
        if os.environ["HPCKIT_RESTART"] == "0":
            load_batch() if os.environ["RANK"] == "1" else all_reduce()
        """,
    )
    task = only(project.finish(ranks(project, "python train.py {{ task.checkpoint }}", "stall: 3s, restarts: 1")), "a")
    (restart,) = task["restarts"]
    where = r"rank 1 on \S+ is at train.py:4 in load_batch, while 2 other ranks wait at train.py:7 in all_reduce"
    assert task["attempts"] == 1 and re.fullmatch(f"no progress for 3s: {where}", restart["message"])
    log = project.hpckit("logs", "a", "--rank", "0").stdout
    assert "line 7 in all_reduce" in log and re.findall(r"restart (\d)", log) == ["0", "1"]


@pytest.mark.parametrize(
    "sign",
    ["echo step", 'echo {} >> "$HPCKIT_METRICS_FILE"', "echo >> {{ task.checkpoint }}/state"],
)
def test_a_task_that_shows_progress_is_no_stall_until_it_stops(local, sign):
    run = f"for i in $(seq 18); do {sign}; sleep 0.2; done; touch through; sleep 600"
    task = only(local.finish(f"steps: {{a: {{run: '{run}', stall: 1s}}}}", check=1), "a")
    assert local.exists("through")
    assert task["message"] == "no progress for 1s: it is in the program sleep, which is sleeping"


@pytest.mark.parametrize(
    ("saves", "starts", "why"),
    [
        ("ls {{ task.checkpoint }}", 3, "3 starts with no new checkpoint"),
        ("echo >> {{ task.checkpoint }}/state", 5, "4 restarts"),
        ("echo >> a-place-of-its-own", 5, "4 restarts"),
    ],
)
def test_restarts_end_when_they_are_spent_or_get_nowhere(local, saves, starts, why):
    task = only(local.finish(f"steps: {{a: {{run: 'echo >> ran; {saves}; exit 3', restarts: 4}}}}", check=1), "a")
    assert (len(local.lines("ran")), task["message"]) == (starts, f"exit code 3; gave up after {why}")


def test_the_stack_of_a_data_loader_that_hangs_is_in_its_rank_s_log(local):
    local.write(
        "train.py",
        """
        import multiprocessing, time

        def load_batch():
            print("loading", flush=True)
            time.sleep(600)

        loader = multiprocessing.get_context("fork").Process(target=load_batch)
        loader.start()
        loader.join()
        """,
    )
    task = only(local.finish("steps: {a: {run: python train.py, stall: 2s}}", check=1), "a")
    assert task["message"] == "no progress for 2s: it is at train.py:9 in <module>"
    assert "line 5 in load_batch" in local.hpckit("logs").stdout


def test_a_function_and_a_dask_step_are_restarted_too(local):
    local.write(
        "lib.py",
        """
        import os

        def main(ctx):
            if os.environ["HPCKIT_RESTART"] == "0" and ctx.rank == ctx.world_size - 1 - bool(ctx.client):
                raise ValueError("once")
            return ctx.client.submit(abs, -5).result() if ctx.client else ctx.rank + 5
        """,
    )
    status = local.finish("""
        defaults: {call: "lib:main", restarts: 1}
        steps:
          single: {}
          torch: {launch: torch, resources: {processes: 2}}
          dask: {launch: dask, resources: {processes: 2}}
        """)
    for step in status["steps"]:
        (restart,) = only(status, step)["restarts"]
        assert only(status, step)["value"] == 5 and restart["message"].endswith("ValueError: once")


def test_no_process_of_a_rank_outlives_it(local):
    run = "setsid sleep 600 & echo $! > pid$RANK; [ $RANK = 0 ] || { until [ -s pid0 ]; do sleep 0.1; done; exit 1; }; wait"
    local.finish(ranks(local, run, processes=2), check=1)
    assert not any(local.exists(f"/proc/{local.read(f'pid{rank}').strip()}/fd/1") for rank in range(2))


def test_a_secret_of_several_lines_reaches_no_rank_s_log(local):
    local.write("key", "first line\nsecond line")
    flow = ranks(local, 'echo "$KEY"; python -c "import os; raise ValueError(os.environ[\'KEY\'])"', "env: {KEY: '{{ key }}'}, restarts: 1")  # fmt: skip
    local.finish("params: {key: {type: secret, file: key}}\n" + flow, check=1)
    assert "HPCKIT_SECRET" in local.hpckit("logs", "a").stdout
    local.sh("grep -r 'st line\\|nd line' .hpckit", check=1)


def test_torch_ranks_find_their_gpu_by_their_local_rank(mini):
    mini.write("places.py", PLACES)
    status = mini.finish("""
        defaults: {run: python places.py, resources: {gpus: 4, cpus: 1}}
        steps: {torch: {launch: torch}, ranks: {launch: ranks}}
        """)
    for step, devices in (("torch", [0, 1, 0, 1]), ("ranks", [0] * 4)):
        seen = [json.loads(mini.hpckit("logs", step, "--rank", rank).stdout) for rank in range(4)]
        assert [own["SLURMD_NODENAME"] for own in seen[::2]] == only(status, step)["nodes"]
        for rank, (own, device) in enumerate(zip(seen, devices, strict=True)):
            place = [own[name] for name in ("RANK", "LOCAL_RANK", "GROUP_RANK", "NODE_RANK", "SLURM_NTASKS_PER_NODE")]
            assert place == [str(number) for number in (rank, rank % 2, rank // 2, rank // 2, 2)]
            assert own["CUDA_VISIBLE_DEVICES"].split(",")[device] == own["HPCKIT_GPU"] == str(rank % 2)
            assert own["HPCKIT_DEVICE"] == str(device)
            assert ("TORCHELASTIC_RUN_ID" in own and own["NCCL_SOCKET_IFNAME"] == "=eth0") == (step == "torch")


def test_a_stand_alone_script_can_give_torchrun_s_variables(mini):
    mini.write("places.py", PLACES)
    mini.sh("hpckit script --gpus 2 --cpus 1 --launch torch -- python places.py | sbatch --wait -o seen")
    seen = sorted((json.loads(line) for line in mini.lines("seen")), key=lambda own: own["RANK"])
    assert [(own["LOCAL_RANK"], own["CUDA_VISIBLE_DEVICES"]) for own in seen] == [("0", "0,1"), ("1", "0,1")]
    assert seen[0]["TORCHELASTIC_RUN_ID"].isdecimal()


def test_a_job_that_a_gpu_task_submits_does_not_inherit_its_place(local):
    local.write("inner.yaml", "steps: {a: {run: 'echo ${HPCKIT_GPU-none} ${HPCKIT_RANK-none} > seen'}}")
    local.sh("HPCKIT_GPU=3 HPCKIT_RANK=1 hpckit submit inner.yaml --local")
    assert local.read("seen") == "none none\n"


@pytest.mark.parametrize(
    ("keys", "source", "is_warned"),
    [
        ("launch: ranks", "torch.cuda.set_device(int(os.environ['LOCAL_RANK']))", True),
        ("launch: ranks", "import lightning as L", True),
        ("launch: ranks", "print(os.environ['LOCAL_RANK'])", False),
        ("launch: ranks, devices: fixed", "torch.cuda.set_device(local_rank)", False),
        ("launch: torch", "torch.cuda.set_device(local_rank)", False),
    ],
)
def test_the_plan_warns_of_a_script_that_would_take_the_wrong_gpu(local, keys, source, is_warned):
    local.write("train.py", source)
    local.write("flow.yaml", f"steps: {{a: {{run: python train.py, resources: {{gpus: 2}}, {keys}}}}}")
    done = local.hpckit("plan", "flow.yaml")
    assert ("train.py seems to choose its GPU" in done.stdout + done.stderr) == is_warned


def test_a_second_launcher_a_stall_in_minutes_and_metrics_that_are_no_json_are_pointed_out(local):
    local.write("train.sh", """true || torchrun train.py\necho "{'loss': 1}" >> "$HPCKIT_METRICS_FILE"\n""")
    local.write("flow.yaml", "steps: {a: {run: bash train.sh, launch: torch, stall: 30, resources: {time: 10m}}}")
    notes = local.hpckit("plan", "flow.yaml").stdout
    assert "train.sh seems to start torchrun" in notes and "a `stall` of 30m is no shorter" in notes
    assert "one JSON object" in local.finish()["steps"]["a"]["warnings"][0]


def test_metrics_show_while_the_task_runs_and_in_the_report(local):
    local.write(
        "lib.py",
        """
        import os, time, numpy

        def main(ctx):
            first = os.environ["HPCKIT_RESTART"] == "0"
            for step in range(1, 6) if first else range(4, 9):
                ctx.report(step=step, loss=numpy.float32(1 / step), **{"<b>": float("nan")})
            while first and not os.path.exists("go"):
                time.sleep(0.05)
            assert not first
        """,
    )
    local.write("flow.yaml", "steps: {a: {call: 'lib:main', restarts: 1}}")
    with local.spawn("hpckit submit flow.yaml --local") as submit:
        until(lambda: "step 5, loss 0.2" in local.hpckit("status", check=None).stdout, "the metrics")
        with local.spawn("hpckit status --watch 2> watched"):
            until(lambda: "a: step 5, loss 0.2, <b> nan" in local.lines("watched"), "the watcher")
            local.sh("touch go")
    assert submit.returncode == 0
    assert only(local.json("status"), "a")["metrics"] == {"step": 8, "loss": 0.125, "<b>": None}
    (task,) = local.json("report")["steps"]["a"]["training"]
    assert [[step for step, _ in stretch] for stretch in task["metrics"]["loss"]] == [[1, 2, 3, 4, 5], [4, 5, 6, 7, 8]]
    assert task["interruptions"] == ["AssertionError: "] and task["seconds"]["restarting"] > 0
    local.hpckit("report", "--html", "page.html")
    assert local.read("page.html").count("<polyline") == 2
