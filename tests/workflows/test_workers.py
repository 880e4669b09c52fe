"""Packed tasks: journals, warm processes, bad slots, and sweeps that are too large to list."""

import json

import pytest
from click.testing import CliRunner

import hpckit
from hpckit.cli import cli
from hpckit.operations.report.figures import report_json
from hpckit.records.tasks import TaskSet
from tests.harness import states, until

WORK = """
    import functools, os, signal, sys, time

    @functools.cache
    def model():
        with open("loads", "a") as file:
            print(os.getpid(), file=file)

    def work(i, ctx):
        model()
        print("task", i)
        if i == 2 and not os.path.exists("mended"):
            raise ValueError("two")
        if i == 4 and not os.path.exists("mended"):
            os.kill(os.getpid(), signal.SIGSEGV)
        if i == 6 and not os.path.exists("mended"):
            os._exit(0)
        if i == 8:
            (ctx.directory / "note").write_text("kept")
        return {"square": i * i, "index": os.environ["HPCKIT_TASK_INDEX"], "word": os.environ.get("WORD")}

    def square(i):
        if i % 1000 == 999 and not os.path.exists("mended"):
            raise ValueError(i)
        return i * i

    def tell(i):
        if i % 500 == 499:
            print("at", i)
        return {"square": square(i)}

    def wait(i):
        if i == 2500:
            open("waiting", "w").close()
        while i >= 2500 and not os.path.exists("go"):
            time.sleep(0.05)
        with open("ran", "a") as file:
            print(i, file=file)
"""


def count_files(project):
    return int(project.sh("find .hpckit | wc -l").stdout)


@pytest.mark.parametrize("keys", ["warm: false", "warm: true", "warm: true, env: {WORD: own}"])
def test_a_fault_fails_its_task_alone_and_each_task_has_its_own_log_and_value(project, keys):
    project.write("work.py", WORK)
    step = "sweep: {i: {range: 12}}, call: 'work:work', args: {i: '{{ i }}'}, max_running: 1"
    status = project.finish(f"steps: {{a: {{{step}, {keys}}}}}", check=1)
    tasks = status["steps"]["a"]["tasks"]
    is_warm = "true" in keys
    failed = {task["index"]: task["message"] for task in tasks if task["state"] == "failed"}
    assert failed.pop(2) == "ValueError: two" and failed.pop(4) == "killed by SIGSEGV"
    assert failed == ({6: "it ended its Python, and did not return"} if is_warm else {})
    assert tasks[11]["value"] == {"square": 121, "index": "11", "word": "own" if "env" in keys else None}
    assert len(project.lines("loads")) == (3 if is_warm else 12)
    assert project.hpckit("logs", "a", "--task", "7").stdout == "task 7\n"
    assert project.read(tasks[2]["log"]).startswith("task 2\nTraceback")
    assert project.read(".hpckit/flow.default/steps/a/i=8/note") == "kept"

    project.write("mended", "")
    assert states(project.json("retry", "--wait"), "a") == ["succeeded"] * 12


@pytest.mark.parametrize("action", ["run: 'echo {{ i }}'", "call: 'builtins:dict', args: {i: '{{ i }}'}, warm: true"])
def test_a_task_with_no_outputs_costs_no_file(local, action):
    local.finish(f"steps: {{a: {{sweep: {{i: {{range: 600}}}}, {action}}}}}")
    assert count_files(local) < 45


def test_a_warm_python_that_cannot_start_fails_its_tasks_and_says_why(local):
    flow = "steps: {a: {sweep: {i: [1, 2]}, call: 'builtins:dict', warm: true, python: /no/python}}"
    tasks = local.finish(flow, check=1)["steps"]["a"]["tasks"]
    assert all(task["state"] == "failed" and "cannot start /no/python" in task["log_tail"] for task in tasks)


def test_a_warm_task_that_closes_its_output_fails_no_later_one(local):
    local.write(
        "work.py", "import sys\ndef show(i):\n    with sys.stdout as file:\n        print('task', i, file=file)\n"
    )
    local.finish(
        "steps: {a: {sweep: {i: {range: 4}}, call: 'work:show', args: {i: '{{ i }}'}, warm: true, max_running: 1}}"
    )
    assert local.hpckit("logs", "a", "--task", "3").stdout == "task 3\n"


def test_a_warm_task_s_secret_stays_out_of_its_log_and_value(local):
    local.write("key", "sesame-123")
    local.write("work.py", "def show(key):\n    print(key)\n    return key\n")
    local.finish("""
        params: {key: {type: secret, file: key}}
        steps: {a: {sweep: {i: {range: 3}}, call: "work:show", args: {key: "{{ key }}"}, warm: true}}
    """)
    assert "HPCKIT_SECRET" in local.hpckit("logs", "a", "--task", "1").stdout
    assert local.sh("grep -r sesame .hpckit", check=1).stdout == ""


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ("run: x", "only a function"),
        ("call: 'builtins:dict', checkpoint: true", "a process of its own"),
        ("call: 'builtins:dict', env: {A: '{{ i }}'}", "may differ between tasks"),
    ],
)
def test_a_step_that_cannot_be_warm_is_refused(local, keys, words):
    local.write("flow.yaml", f"steps: {{a: {{sweep: {{i: [1, 2]}}, warm: true, {keys}}}}}")
    assert words in local.hpckit("plan", "flow.yaml", check=2).stderr


def test_a_slot_that_keeps_failing_is_retired(local):
    status = local.finish(
        """
        steps:
          a:
            sweep: {i: {range: 30}}
            run: test $HPCKIT_WORKER != 0.1 && sleep 0.05
        """,
        check=1,
    )
    assert status["steps"]["a"]["counts"]["failed"] in (3, 6)  # 6 if the other slot was slow to start
    assert "worker 0.1 on" in status["steps"]["a"]["warnings"][0]


def test_a_worker_that_is_killed_costs_one_attempt(local):
    step = "sweep: {i: {range: 200}}, retries: 1, run: 'if test {{ i }} = 90 && mkdir once; then kill -9 $PPID; sleep 60; fi'"
    tasks = local.finish(f"steps: {{a: {{{step}}}}}")["steps"]["a"]["tasks"]
    assert {task["index"]: task["attempts"] for task in tasks if task["attempts"] != 1} == {90: 2}


def test_tasks_that_all_fail_retire_no_slot(local):
    step = local.finish("steps: {a: {sweep: {i: {range: 30}}, run: 'false'}}", check=1)["steps"]["a"]
    assert step["counts"] == {"failed": 30} and step["warnings"] == []


@pytest.mark.parametrize("warm", ["false", "true"])
def test_a_task_that_hangs_or_runs_out_of_memory_fails_alone(mini, cluster, warm):
    mini.write(
        "work.py",
        """
        import time
        def work(i, greedy):
            time.sleep(60 * (i == 1))
            return len(b"x" * ((greedy << 30) * (i == 3)))
        """,
    )
    greedy = int(cluster["limits_memory"])
    step = f"sweep: {{i: {{range: 6}}}}, call: 'work:work', args: {{i: '{{{{ i }}}}', greedy: {greedy}}}, warm: {warm}"
    status = mini.finish(f"steps: {{a: {{{step}, pack: 6, resources: {{time: 3s, memory: 100M}}}}}}", check=1)
    reasons = {task["index"]: task["reason"] for task in status["steps"]["a"]["tasks"] if task["state"] != "succeeded"}
    assert reasons == ({1: "timeout", 3: "out_of_memory"} if greedy else {1: "timeout"})


def test_a_packed_task_sees_a_job_of_its_own(mini):
    mini.finish("""
        steps:
          a:
            sweep: {i: {range: 4}}
            pack: 4
            resources: {gpus: 1, time: 1m}
            run: srun bash -c 'echo {{ i }} >> ran; [ $CUDA_VISIBLE_DEVICES = $0 ]' $CUDA_VISIBLE_DEVICES; echo $SLURM_NTASKS $SLURM_GPUS_ON_NODE $CUDA_VISIBLE_DEVICES >> seen
    """)
    assert sorted(mini.lines("ran")) == ["0", "1", "2", "3"] and set(mini.lines("seen")) == {"1 1 0", "1 1 1"}


@pytest.mark.slow
def test_a_job_that_dies_is_replaced_while_the_others_work(mini):
    mini.profile()
    mini.write(
        "flow.yaml",
        """
        steps:
          a:
            sweep: {i: {range: 400}}
            retries: 1
            resources: {cpus: 2}
            run: |
              job=${SLURM_ARRAY_JOB_ID:-$SLURM_JOB_ID}.${SLURM_ARRAY_TASK_ID:-0}
              touch began.$job
              test "$(cat die 2>/dev/null)" != $job || kill -9 $SLURM_TASK_PID $(pgrep -P $SLURM_TASK_PID)
              test -e hurry || sleep 1
              echo {{ i }} >> ran
        """,
    )
    mini.hpckit("submit", "flow.yaml")
    (first,) = set(mini.sh("squeue -h -n $(squeue -h -o %j | grep -m1 flow.a) -o %F").stdout.split())
    until(lambda: mini.exists(f"began.{first}.1"), "the job to begin")
    mini.write("die", f"{first}.1")
    until(lambda: mini.sh(f"ls began.* | grep -v began.{first}", check=None).stdout, "a new job to begin")
    assert len(mini.lines("ran")) < 300
    mini.write("hurry", "")
    assert mini.unattended()["state"] == "succeeded" and len(set(mini.lines("ran"))) == 400


LARGE = (
    "params: {n: 6000}\nsteps: {a: {sweep: {i: {range: '{{ n }}'}}, call: 'work:%s', args: {i: '{{ i }}'}, warm: true}}"
)


def test_a_large_sweep_is_folded_and_still_retried_extended_and_gathered(local):
    local.write("work.py", WORK)
    step = local.finish(LARGE % "square", "--label", "x", check=1)["steps"]["a"]
    assert step["counts"] == {"succeeded": 5994, "failed": 6} and len(step["tasks"]) == 6000
    assert "5,994 succeeded, 6 failed" in local.hpckit("status").stdout
    assert local.python("import hpckit; print(len(hpckit.open_run().glance().tasks['a']))") == 12

    local.write("mended", "")
    assert "6 tasks to run again" in local.hpckit("retry").stderr
    words = ("--label", "x", "-p", "n=7000")
    assert local.json("plan", "flow.yaml", *words)["steps"]["a"]["reasons"] == {"new": 1000}
    local.finish(None, *words)
    gather = "\n  sum: {call: 'work:total', args: {of: '{{ steps.a.value }}'}}"
    local.write("sums.py", "def total(of): return sum(of)")
    status = local.finish(
        (LARGE % "square").replace("steps: {a: ", "steps:\n  a: ")[:-1] + gather.replace("work", "sums"), *words
    )
    assert status["steps"]["sum"]["tasks"][0]["value"] == sum(i * i for i in range(7000))
    assert [task["attempts"] for task in status["steps"]["a"]["tasks"]].count(1) == 6994


def test_a_large_sweep_goes_on_after_a_cancel_and_runs_again_after_an_edit(project):
    project.write("work.py", WORK)
    project.write("flow.yaml", LARGE % "wait")
    waiting = project.spawn(project.line_for("submit", "flow.yaml", "--wait"))
    until(lambda: project.exists("waiting"), "task 2500 to begin")
    project.hpckit("cancel")
    assert waiting.wait(60) == 1
    counts = project.json("status")["steps"]["a"]["counts"]
    assert counts.keys() == {"succeeded", "cancelled"} and counts["cancelled"] >= 3500
    project.write("go", "")
    assert project.finish()["steps"]["a"]["counts"] == {"succeeded": 6000}
    assert len(set(project.lines("ran"))) == 6000 > len(project.lines("ran")) - 9

    project.write("flow.yaml", LARGE.replace("warm", "version: 2, warm") % "wait")
    assert project.json("plan", "flow.yaml")["steps"]["a"]["reasons"] == {"its version changed": 6000}
    assert (
        json.loads(project.sh(project.line_for("submit", "flow.yaml", "--wait", "--json")).stdout)["state"]
        == "succeeded"
    )


def test_one_task_of_a_folded_sweep_can_be_read_and_stopped(local, monkeypatch):
    local.write("work.py", WORK)
    local.write("flow.yaml", LARGE % "wait")
    waiting = local.spawn(local.line_for("submit", "flow.yaml", "--wait"))
    until(lambda: local.exists("waiting"), "task 2500 to begin")
    local.hpckit("cancel", "--task", "5000")
    local.write("go", "")
    assert waiting.wait(60) == 1 and "5000" not in local.lines("ran")
    monkeypatch.setattr("hpckit.api.run.MAX_TASKS", 2000)
    run = hpckit.open_run(f"{local.dir}/.hpckit/" + local.json("status")["run"])
    assert [task.get("count", 1) for task in run.status()["steps"]["a"]["tasks"]] == [5000, 1, 999]
    assert run.show("a", 77).attempt.started > 0 and run.logs("a", 77) == ""
    assert sum(job["tasks"] for job in report_json(run.glance())["steps"]["a"]["jobs"]) == 5999
    assert local.json("retry", "--task", "5000")["state"] == "succeeded"


def test_a_folded_sweep_s_values_and_logs_are_read_without_listing_its_tasks(local, monkeypatch):
    local.write("work.py", WORK)
    local.finish(LARGE % "tell", "-p", "n=3000", "--label", "x", check=1)
    local.write("mended", "")
    local.hpckit("retry", "--task", "1999", check=1)
    monkeypatch.chdir(local.dir)
    monkeypatch.setattr("hpckit.api.run.MAX_TASKS", 2000)
    monkeypatch.setattr(TaskSet, "_listed", property(lambda tasks: pytest.fail("every task was listed")))

    def printed(*words):
        return CliRunner().invoke(cli, words, catch_exceptions=False).stdout

    run = hpckit.open_run()
    rows = [{"step": "a", "index": i, "state": "succeeded", "i": i, "square": i * i} for i in range(3000)]
    for i in (999, 2999):
        rows[i] |= {"state": "failed", "square": None}
    assert run.results() == json.loads(printed("results", "--json")) == rows
    assert [row.get("square") for row in run.values()] == [row["square"] for row in rows]
    assert printed("results", "--csv").splitlines()[2000] == f"a,1999,succeeded,1999,{1999**2}"
    table = printed("results", "--sort", "-square").splitlines()
    assert [line.split()[1] for line in (*table[1:3], *table[-3:])] == ["2998", "2997", "0", "999", "2999"]
    told = [line for line in printed("logs").splitlines() if line.startswith("at")]
    assert told == [f"at {i}" for i in (499, 999, 1499, 1999, 1999, 2499, 2999)]
    assert [len(task["logs"]) for task in json.loads(printed("logs", "--json"))] == [1] * 1999 + [2] + [1] * 1000
    printed("report", "--html", "page.html")
    assert f">{39 * 39}<" in local.read("page.html") and "and 2,960 more" in local.read("page.html")
    assert "this is one of 3,000 tasks" in CliRunner().invoke(cli, ["show", "a"]).stderr
    assert run.outputs("a") == [{}] * 3000

    local.sh(f"sed -i 's/:{1234**2}}}/:{1234**2},/' .hpckit/flow.x/batches/a/1/*.journal")
    assert [row["state"] for row in run.values()[1233:1236]] == ["succeeded", "unknown", "succeeded"]


def test_logs_takes_several_tasks_and_says_why_one_that_was_killed_failed(local):
    local.finish("steps: {a: {sweep: {i: [0, 1, 2]}, run: 'echo {{ i }}; [ {{ i }} != 1 ] || kill -9 $$'}}", check=1)
    assert local.hpckit("logs", "--task", "0", "--task", "2").stdout == "0\n2\n"
    assert "a[1] failed: killed by SIGKILL" in local.hpckit("logs", "--failed").stderr


def test_a_damaged_line_amid_a_journal_fails_its_task_alone_and_a_submit_runs_that_again(local):
    local.finish("steps: {a: {sweep: {i: {range: 5}}, run: 'echo {{ i }} >> ran', max_running: 1}}")
    local.sh(
        """rm -f .hpckit/*/batches/a/1/summary.json; sed -i 's/^\\["o",1,/["o",0,1.5,&/' .hpckit/*/batches/a/1/*.journal"""
    )
    tasks = local.json("status", check=None)["steps"]["a"]["tasks"]
    assert [task.get("reason") for task in tasks] == [None, "damaged", None, None, None]
    assert local.finish()["state"] == "succeeded" and local.lines("ran") == ["0", "1", "2", "3", "4", "1"]


def test_a_failure_whose_line_is_damaged_is_no_success_in_a_folded_sweep(local):
    local.write("work.py", "import os\ndef work(i): assert i != 7 or os.path.exists('mended'); return i")
    step = "sweep: {i: {range: 2100}}, call: 'work:work', args: {i: '{{ i }}'}, warm: true, max_running: 1"
    local.write("flow.yaml", f"steps: {{a: {{{step}}}}}")
    local.hpckit("submit", "flow.yaml", "--wait", check=1)
    local.sh(
        """rm .hpckit/*/batches/a/1/summary.json; sed -i 's/^\\["e",7,/\\x00\\x00/' .hpckit/*/batches/a/1/*.journal"""
    )
    assert "missing from a journal" in local.hpckit("status", check=None).stdout
    local.sh("touch mended")
    local.hpckit("submit", "flow.yaml", "--wait")
    assert [row["value"] for row in local.json("results")] == list(range(2100))
