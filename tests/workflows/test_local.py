"""What needs no Slurm to show."""

import signal
import sys

import pytest

from tests.harness import REPOSITORY, only, run, until

BLOCKING = """
    steps:
      first: {run: echo first >> ran}
      slow: {after: first, run: "echo $$ > pid; echo slow >> ran; until test -e go; do sleep 0.1; done"}
      last: {after: slow, run: echo last >> ran}
    """


def test_an_interrupt_stops_a_local_run_and_submit_resumes_it(local):
    local.write("flow.yaml", BLOCKING)
    with local.spawn("exec " + local.line_for("submit", "flow.yaml")) as submit:
        until(lambda: "slow" in local.lines("ran"), "the slow step")
        submit.send_signal(signal.SIGINT)
        assert submit.wait(30) == 130
    local.sh("kill -0 $(cat pid)", check=1)
    assert local.json("status")["state"] == "cancelled"
    local.sh("touch go")
    local.finish()
    assert local.lines("ran") == ["first", "slow", "slow", "last"]


def test_a_task_that_outlives_its_killed_submitter_is_adopted(local):
    local.write("flow.yaml", BLOCKING)
    with local.spawn("exec " + local.line_for("submit", "flow.yaml")) as submit:
        until(lambda: "slow" in local.lines("ran"), "the slow step")
        submit.kill()
    with local.spawn(local.line_for("submit", "flow.yaml")) as again:
        until(lambda: local.exists(".hpckit/flow.default/batches/last/2"), "the last step to be submitted again")
        local.sh("touch go")
        assert again.wait(30) == 0
    assert local.lines("ran") == ["first", "slow", "last"]


def test_racing_submitters_run_each_task_once(local):
    local.write(
        "flow.yaml",
        """
        steps:
          a: {sweep: {i: {range: 20}}, run: "echo a{{ i }} >> ran"}
          b: {each: a, run: "echo b{{ i }} >> ran"}
        """,
    )
    racers = [local.spawn(local.line_for("submit", "flow.yaml")) for _ in range(4)]
    assert [racer.wait(120) for racer in racers] == [0] * 4
    assert sorted(local.lines("ran")) == sorted(f"{step}{i}" for step in "ab" for i in range(20))


@pytest.mark.parametrize(
    ("step", "message"),
    [
        ("{run: 'false | cat'}", "exit code 1"),
        ("{run: 'echo $UNSET'}", "exit code 1"),
        ("{run: 'true', outputs: {x: x.dat}}", "did not write its output"),
        ("{call: 'builtins:object'}", "value cannot be kept"),
        ("{call: 'os:getcwd', python: /no/python}", "cannot start /no/python"),
    ],
)
def test_a_task_that_only_seems_to_succeed_fails(local, step, message):
    assert message in only(local.finish(f"steps: {{a: {step}}}", check=1), "a")["message"]


def test_a_stale_output_does_not_pass_for_a_new_one(local):
    local.finish("steps: {a: {run: 'touch {{ outputs.x }}', outputs: {x: x}}}")
    status = local.finish("steps: {a: {run: 'true', outputs: {x: x}}}", check=1)
    assert only(status, "a")["reason"] == "missing_output"


def test_a_task_that_pauses_goes_on_with_its_checkpoint_up_to_its_cap(local):
    local.write(
        "lib.py",
        """
        def count(until, ctx):
            done = len(list(ctx.checkpoint_dir.iterdir())) + 1
            (ctx.checkpoint_dir / str(done)).touch()
            return done if done == until else ctx.pause()
        """,
    )
    status = local.finish(
        """
        steps: {a: {call: "lib:count", sweep: {n: [3, 9]}, args: {until: "{{ n }}"}, checkpoint: {slices: 4}}}
        """,
        check=1,
    )
    short, endless = status["steps"]["a"]["tasks"]
    assert (short["state"], short["attempts"], short["value"]) == ("succeeded", 3, 3)
    assert (endless["state"], endless["attempts"]) == ("failed", 4)


def test_two_files_of_one_name_get_a_run_each(local):
    for folder in "ab":
        local.write(f"{folder}/flow.yaml", "steps: {x: {run: 'pwd > {{ outputs.o }}', outputs: {o: o}}}")
    outputs = [only(local.json("submit", f"{folder}/flow.yaml"), "x")["outputs"]["o"] for folder in "aba"]
    assert [local.read(path) for path in outputs] == [f"{local.dir}/{folder}\n" for folder in "aba"]


def test_clean_spares_inputs_and_what_links_point_to(local):
    local.write("precious/data", "keep")
    first = local.finish(
        "steps: {a: {run: 'ln -s \"$PWD/precious\" {{ outputs.link }}; echo > {{ outputs.x }}', outputs: {link: l, x: x}}}"
    )
    local.write("user.yaml", "params: {x: {type: path}}\nsteps: {a: {run: 'cat {{ x }}'}}")
    local.hpckit("submit", "user.yaml", "-p", f"x={only(first, 'a')['outputs']['x']}")
    assert "an input of the run user" in local.hpckit("clean", "flow", check=2).stderr
    assert local.json("clean", "--older-than", "1d") == []
    assert len(local.json("clean", "--all")) == 2
    assert local.json("runs") == [] and local.read("precious/data") == "keep"


def test_logs_follow_a_run_to_its_end(local):
    local.write("flow.yaml", "steps: {a: {run: 'echo one; until test -e go; do sleep 0.1; done; echo two'}}")
    with local.spawn(local.line_for("submit", "flow.yaml")):
        until(lambda: local.hpckit("logs", check=None).stdout, "the first line")
        assert local.sh("hpckit logs -f | while read -r line; do echo $line; touch go; done").stdout == "one\ntwo\n"


def test_a_run_records_its_git_commit_and_versions(local):
    local.write("flow.yaml", "steps: {a: {call: 'numpy:seterr'}}")
    commit = local.sh(
        "git init -q . && git add . && git -c user.name=t -c user.email=t@localhost commit -qm x && git rev-parse HEAD"
    )
    status = local.finish()
    assert status["commit"] == commit.stdout.strip()
    assert status["versions"].keys() == {"python", "hpckit", "numpy"}
    assert local.sh("git status --porcelain").stdout == ""


def test_status_loads_no_heavy_library(local):
    local.finish("steps: {a: {run: 'true'}}")
    imported = local.sh("python -X importtime -m hpckit status").stderr
    packages = {line.rpartition("|")[2].strip().partition(".")[0] for line in imported.splitlines()}
    assert "hpckit" in packages and packages.isdisjoint({"dask", "distributed", "zarr", "numpy", "numba", "rich"})


def test_init_replaces_nothing(local):
    local.write("wave.yaml", "mine")
    assert "exists" in local.hpckit("init", check=2).stderr
    assert local.read("wave.yaml") == "mine"
    assert "Did you mean 'sweep'?" in local.hpckit("init", "swep", check=2).stderr


@pytest.mark.parametrize("route", ["wheel", pytest.param("git", marks=pytest.mark.slow)])
def test_an_install_outside_the_checkout_makes_the_movie(local, tmp_path, route):
    source, python = tmp_path / "source", f"{local.dir}/env/bin/python"
    source.mkdir()
    copy = f"git ls-files -z -co --exclude-standard | xargs -0 cp -P --parents -t {source}"
    run(["bash", "-c", copy], cwd=REPOSITORY)
    run(
        ["bash", "-c", "git init -q && git add . && git -c user.name=t -c user.email=t@localhost commit -qm x"],
        cwd=source,
    )
    run([sys.executable, "-m", "venv", f"{local.dir}/env"])
    if route == "wheel":
        run([python, "-m", "pip", "wheel", "-q", "--no-deps", "-w", tmp_path, source])
    wanted = (
        f"{next(tmp_path.glob('*.whl'))}[apps]"
        if route == "wheel"
        else f"hpckit-slurm[apps] @ git+file://localhost{source}"
    )
    run([python, "-m", "pip", "install", "-q", "--no-compile", wanted])
    run(["rm", "-rf", source])
    local.sh("env/bin/hpckit init && env/bin/hpckit submit wave.yaml --local --wait -p grid=32 -p timesteps=40")
    assert (
        local.sh(f"head -c 12 '{only(local.json('status'), 'render')['outputs']['movie']}' | tail -c 8").stdout
        == "ftypisom"
    )


def test_a_rerun_starts_in_an_empty_folder(local):
    flow = "steps: {a: {run: 'touch {{ task.dir }}/NAME; ls {{ task.dir }}'}}"
    local.finish(flow.replace("NAME", "old"))
    local.finish(flow.replace("NAME", "new"))
    assert local.hpckit("logs").stdout == "new\n"


def test_a_folder_that_a_purge_has_thinned_is_made_again(local):
    status = local.finish(
        "steps: {a: {run: 'mkdir -p {{ outputs.d }}/x; touch {{ outputs.d }}/x/{1,2}', outputs: {d: d}}}"
    )
    folder = only(status, "a")["outputs"]["d"]
    assert local.json("plan", "flow.yaml")["steps"]["a"]["reasons"] == {}
    local.sh(f"rm '{folder}/x/1'")
    assert local.json("plan", "flow.yaml")["steps"]["a"]["reasons"] == {"its output d has lost files": 1}
    local.finish()
    assert local.exists(f"{folder}/x/1")


def test_a_stopped_command_that_exits_well_has_not_succeeded(local):
    body = "trap 'exit 0' TERM; echo half > {{ outputs.x }}; echo >> ran; test -e go || { sleep 600 & wait; }"
    local.write("flow.yaml", f'steps: {{a: {{run: "{body}", outputs: {{x: x}}}}}}')
    with local.spawn(local.line_for("submit", "flow.yaml")):
        until(lambda: local.lines("ran"), "the task")
        assert local.json("cancel")["state"] == "cancelled"


def test_clean_keeps_to_its_own_project_in_a_shared_run_root(local):
    local.write("site.yaml", "run_root: runs")
    for name in "ab":
        local.write(f"{name}/flow.yaml", "steps: {x: {run: 'true'}}")
        local.sh(f"cd {name} && hpckit submit flow.yaml --local --site ../site.yaml")
    assert local.sh("cd a && hpckit status flow --json --site ../site.yaml").stdout.count("/a/flow.yaml") == 1
    local.sh("cd a && hpckit clean --all --site ../site.yaml")
    assert [run["workflow"] for run in local.json("runs", "--site", "site.yaml")] == [f"{local.dir}/b/flow.yaml"]


def test_a_sweep_that_grows_large_is_spread_over_folders_and_keeps_its_old_tasks(local):
    flow = "steps: {a: {sweep: {i: {range: N}}, run: 'touch {{ outputs.x }}', outputs: {x: x}}}"
    local.finish(flow.replace("N", "3"))
    local.write("flow.yaml", flow.replace("N", "30000"))
    assert local.json("plan", "flow.yaml")["steps"]["a"]["kept"] == {"succeeded": 3}
    fullest = local.python("""
        import collections, os, hpckit
        keys = [task.key for task in hpckit.plan("flow.yaml", local=True).state.plan.steps["a"].tasks]
        print(max(collections.Counter(map(os.path.dirname, keys)).values()))
        """)
    assert fullest < 200


def test_a_report_suggests_enough_for_the_largest_task_and_keeps_the_other_resources(local):
    hold = f"env -i {sys.executable} -c 'import time; x = b\"x\" * ({{{{ mb }}}} << 20); time.sleep(2)'"
    local.finish(
        f"steps:\n  a:\n    sweep: {{mb: [1, 400]}}\n    resources: {{gpu_share: 0.25, qos: a b}}\n    run: |\n      {hold}"
    )
    assert 'resources: {gpu_share: 0.25, qos: "a b", cpus: 1, memory: 640M, time: 2m}' in local.hpckit("report").stdout


def test_a_report_gives_use_as_a_part_of_the_request_only_where_there_are_both(local):
    local.finish("steps: {a: {run: 'true', resources: {time: 5m}}}")
    rows = dict(line.split(None, 1) for line in local.hpckit("report").stdout.splitlines() if line.startswith("  "))
    assert " of 5m" in rows["time"]
    assert rows["memory"].strip().endswith(" (no limit)") and " of " not in rows["memory"]
