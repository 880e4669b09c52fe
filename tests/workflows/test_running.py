"""What a workflow does, on this machine and on Slurm alike."""

import json

import pytest

from tests.harness import only, states, until

AWKWARD = """it's "$(touch pwned)" `touch pwned`; * \\ {{ n }} é"""


def test_run_call_and_stage_steps_pass_their_outputs_on(project):
    project.sh("python -c 'import numpy; numpy.save(\"in put.npy\", numpy.arange(6).reshape(2, 3))'")
    project.write(
        "steps.py",
        """
        import hpckit

        def total(store, factor, ctx):
            (ctx.directory / "note").write_text("here")
            return {"total": hpckit.open_store(store)["data"][:].sum() * factor}
        """,
    )
    status = project.finish(
        """
        params: {data: {type: path, default: in put.npy}, text: plain, n: 1}
        steps:
          model: {stage: "{{ data }}"}
          scale:
            sweep: {factor: [1, 2, 10]}
            call: steps:total
            args: {store: "{{ steps.model.store }}", factor: "{{ factor }}"}
          note:
            each: scale
            run: echo {{ factor }} '{{ steps.scale.value }}' > {{ outputs.line }}
            outputs: {line: "x{{ factor }}.txt"}
          gather:
            run: |
              cat {{ steps.note.line }} > {{ outputs.all }}
              printf '%s\\n' {{ text }} "{{ text }}" '{{ text }}' "$PWD" "$GREETING" >> {{ outputs.all }}
            env: {GREETING: no}
            outputs: {all: deep/all.txt}
        """,
        "-p",
        f"text={AWKWARD}",
    )
    assert status["state"] == "succeeded"
    assert [(t["index"], t["params"], t["attempts"]) for t in status["steps"]["note"]["tasks"]] == [
        (0, {"factor": 1}, 1),
        (1, {"factor": 2}, 1),
        (2, {"factor": 10}, 1),
    ]
    assert project.lines(only(status, "gather")["outputs"]["all"]) == [
        '1 {"total": 15}',
        '2 {"total": 30}',
        '10 {"total": 150}',
        AWKWARD,
        AWKWARD,
        AWKWARD,
        project.dir,
        "no",
    ]
    assert not project.exists("pwned")
    project.hpckit("verify", only(status, "model")["outputs"]["store"])
    table = project.python("import hpckit, json; print(json.dumps(hpckit.open_run().values()))")
    assert [(row["factor"], row["total"]) for row in table] == [(1, 15), (2, 30), (10, 150)]
    assert [(run["run"], run["state"]) for run in project.json("runs")] == [(status["run"], "succeeded")]


@pytest.mark.slow_on_cluster
def test_a_failure_blocks_only_what_needs_it_and_is_retried_only_when_asked(project):
    status = project.finish(
        """
        steps:
          first:
            sweep: {i: [0, 1, 2]}
            pack: false
            run: echo {{ i }} >> ran; test {{ i }} != 1 || test -e mended || { echo broken pipe | cat; exit 7; }
          second: {each: first, pack: false, run: "true"}
          last: {after: second, run: "true"}
        """,
        check=1,
    )
    assert status["state"] == "failed"
    assert states(status, "first") == ["succeeded", "failed", "succeeded"]
    assert states(status, "second") == ["succeeded", "blocked", "succeeded"]
    assert states(status, "last") == ["blocked"]
    shown = project.hpckit("status").stdout
    assert "first[1] (i=1) failed" in shown and "exit code 7" in shown and "| broken pipe" in shown
    assert project.hpckit("logs", "--failed").stdout == "broken pipe\n"
    project.hpckit("wait", check=1)

    project.sh("touch mended")
    assert project.finish(check=1)["state"] == "failed"
    status = project.json("retry", "--wait")
    assert status["state"] == "succeeded"
    assert [task["attempts"] for task in status["steps"]["first"]["tasks"]] == [1, 2, 1]
    assert sorted(project.lines("ran")) == ["0", "1", "1", "2"]


@pytest.mark.slow_on_cluster
def test_only_what_changed_runs_again_and_plan_says_why(project):
    flow = """
        params: {scale: 1}
        steps:
          a: {run: "echo a >> ran; cat {{ inputs.data }} > {{ outputs.out }}", inputs: {data: data.txt}, outputs: {out: o}}
          b: {call: "lib:main", args: {after: "{{ steps.a.out }}", scale: "{{ scale }}"}, resources: {time: TIME}}
          c: {run: "echo c{{ i }} >> ran", sweep: {i: SWEEP}}
        """
    project.write("data.txt", "one")
    project.write("lib.py", "import helper\ndef main(after, scale):\n    open('ran', 'a').write('b\\n')\n")
    project.write("helper.py", "")

    def again(*words, time="5m", sweep="[2, 3]"):
        project.write("flow.yaml", flow.replace("TIME", time).replace("SWEEP", sweep))
        plan = project.json("plan", "flow.yaml", "--label", "x", *words)
        project.sh(": > ran")
        status = project.finish(None, "--label", "x", *words)
        return (
            {name: list(step["reasons"]) for name, step in plan["steps"].items() if step["reasons"]},
            sorted(project.lines("ran")),
            status,
        )

    *_, status = again()
    project.sh("touch -d '1 hour ago' data.txt")
    assert again(time="9m")[:2] == ({}, [])
    assert again(sweep="[1, 2, 3]")[:2] == ({"c": ["new"]}, ["c1"])
    project.write("helper.py", "CHANGED = True")
    assert again()[:2] == ({"b": ["its code changed"]}, ["b"])
    project.sh(f"rm '{only(status, 'a')['outputs']['out']}'")
    assert again()[:2] == ({"a": ["its output out is gone"], "b": ["the step a changed"]}, ["a", "b"])
    project.write("data.txt", "two")
    assert again()[:2] == ({"a": ["an input changed"], "b": ["the step a changed"]}, ["a", "b"])
    assert again("-p", "scale=2")[:2] == ({"b": ["the param scale changed"]}, ["b"])


@pytest.mark.slow_on_cluster
def test_other_params_make_another_run(project):
    flow = 'params: {n: 1}\nsteps: {a: {run: "echo {{ n }} > {{ outputs.n }}", outputs: {n: n}}}'
    one, two, same = project.finish(flow), project.finish(None, "-p", "n=2"), project.finish(None, "-p", "n=1")
    assert one["run"] == same["run"] != two["run"]
    assert [project.read(only(status, "a")["outputs"]["n"]) for status in (one, two)] == ["1\n", "2\n"]
    assert project.json("status")["run"] == one["run"]
    assert project.json("status", two["dir"])["run"] == two["run"]


def test_a_crash_in_a_pack_spares_the_others_and_is_retried_alone(project):
    project.write(
        "frames.py",
        """
        import os, signal

        def draw(i):
            print("frame", i)
            with open("ran", "a") as ran:
                ran.write(f"{i}\\n")
            if i == 7 and not os.path.exists("crashed"):
                open("crashed", "w").close()
                os.kill(os.getpid(), signal.SIGSEGV)
        """,
    )
    status = project.finish(
        'steps: {draw: {sweep: {i: {range: 40}}, call: "frames:draw", args: {i: "{{ i }}"}, retries: 1}}'
    )
    tasks = status["steps"]["draw"]["tasks"]
    assert [task["attempts"] for task in tasks] == [2 if i == 7 else 1 for i in range(40)]
    assert tasks[7]["failures"][0]["message"] == "killed by SIGSEGV"
    assert sorted(map(int, project.lines("ran"))) == sorted([*range(40), 7])
    assert project.hpckit("logs", "draw", "--task", "12").stdout == "frame 12\n"


def test_cancel_stops_everything_and_submit_resumes(project):
    project.write(
        "flow.yaml",
        """
        steps:
          done: {run: echo done >> ran}
          slow: {after: done, retries: 3, run: "echo slow >> ran; until test -e go; do sleep 0.1; done"}
          last: {after: slow, run: echo last >> ran}
        """,
    )
    with project.spawn(project.line_for("submit", "flow.yaml", "--wait")) as waiter:
        until(lambda: "slow" in project.lines("ran"), "the slow step")
        assert "under way" in project.hpckit("clean", "flow", check=2).stderr
        status = project.json("cancel")
        assert waiter.wait(60) == 1
    assert status["state"] == "cancelled"
    assert [step["state"] for step in status["steps"].values()] == ["succeeded", "cancelled", "cancelled"]
    project.sh("touch go")
    assert project.finish()["state"] == "succeeded"
    assert project.lines("ran") == ["done", "slow", "slow", "last"]


def test_ranks_and_dask_commands_know_their_place(project):
    project.write(
        "count.py",
        """
        from distributed import Client

        with Client() as client:
            print(len(client.nthreads()), client.scheduler.address[:4], client.submit(pow, 2, 5).result())
        """,
    )
    status = project.finish("""
        steps:
          ranks:
            launch: ranks
            resources: {processes: 3}
            run: echo $RANK/$WORLD_SIZE ${MASTER_ADDR:+addr} ${MASTER_PORT:+port} >> {{ outputs.seen }}
            outputs: {seen: seen}
          dask:
            launch: dask
            resources: {processes: 2}
            run: python count.py > {{ outputs.seen }}
            outputs: {seen: seen}
        """)
    assert sorted(project.lines(only(status, "ranks")["outputs"]["seen"])) == [f"{r}/3 addr port" for r in range(3)]
    assert project.lines(only(status, "dask")["outputs"]["seen"]) == ["2 tls: 32"]


def test_a_dead_worker_or_rank_fails_the_step_and_does_not_hang_it(project):
    project.write(
        "lib.py",
        """
        import os, threading

        def on_dask(ctx):
            ctx.client.submit(os._exit, 9).result()

        def as_rank(ctx):
            if ctx.rank == 1:
                raise ValueError("rank one is unwell")
            threading.Event().wait()
        """,
    )
    status = project.finish(
        """
        steps:
          dask: {launch: dask, resources: {processes: 2}, call: "lib:on_dask"}
          ranks: {launch: ranks, resources: {processes: 2}, call: "lib:as_rank"}
        """,
        check=1,
    )
    assert "a Dask worker" in project.hpckit("logs", "dask").stdout
    assert only(status, "dask")["state"] == "failed"
    ranks = only(status, "ranks")
    assert ranks["message"] == f"rank 1 on {ranks['nodes'][-1]}: ValueError: rank one is unwell"


def test_credentials_reach_the_task_and_no_file(project):
    project.write(
        "lib.py",
        """
        import hashlib, os

        def fetch(url):
            print(hashlib.md5((url + os.environ["API_TOKEN"]).encode()).hexdigest())
            raise OSError(f"cannot get {url}")
        """,
    )
    url = "https://me:hunter2@127.0.0.1/a.nc?X-Amz-Signature=f00dfeed"
    project.finish(
        """
        params: {url: {type: path}}
        steps: {get: {call: "lib:fetch", args: {url: "{{ url }}"}, env: {API_TOKEN: t0ps3cret}, retries: 1}}
        """,
        "-p",
        f"url={url}",
        check=1,
    )
    digest = project.sh(f"printf %s '{url}t0ps3cret' | md5sum").stdout.split()[0]
    assert project.hpckit("logs").stdout.count(digest) == 2
    project.sh("grep -rE 'hunter2|f00dfeed|t0ps3cret' .hpckit", check=1)


def test_a_step_can_use_a_python_that_lacks_hpckit(project):
    project.sh("python -m venv --without-pip bare")
    project.write("lib.py", "import sys\ndef where(ctx):\n    return [sys.prefix, ctx.world_size]\n")
    status = project.finish("""
        steps:
          call: {call: "lib:where", python: bare/bin/python}
          run: {run: "python -c 'import sys; print(sys.prefix)'", python: bare/bin/python}
        """)
    assert only(status, "call")["value"] == [f"{project.dir}/bare", 1]
    assert project.hpckit("logs", "run").stdout == f"{project.dir}/bare\n"


def test_a_program_builds_and_runs_the_same_model(project):
    result = project.python(f"""
        import json, hpckit
        from hpckit import Resources, Step, Workflow

        flow = Workflow("built", params={{"n": 2}}, steps={{
            "power": Step(call="builtins:pow", sweep={{"exp": range(3)}}, args={{"base": "{{{{ n }}}}", "exp": "{{{{ exp }}}}"}},
                          resources=Resources(memory="200M")),
        }})
        plan = hpckit.plan(flow, {{"n": 3}}, local={bool(project.flags)})
        run = hpckit.submit(plan)
        print(json.dumps([run.wait(check=True), [row["value"] for row in run.values()], hpckit.open_run().name == run.name]))
        """)
    assert result == ["succeeded", [1, 3, 9], True]


@pytest.mark.slow_on_cluster
def test_the_sweep_example_runs_as_init_writes_it(project):
    project.hpckit("init", "sweep")
    status = json.loads(project.hpckit("submit", "sweep.yaml", "--wait", "--json").stdout)
    estimates = [float(line.split()[-1]) for line in project.lines(only(status, "summary")["outputs"]["report"])]
    assert len(set(estimates)) > 6 and all(abs(estimate - 3.1416) < 0.03 for estimate in estimates)
