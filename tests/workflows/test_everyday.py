"""`workdir`, templates, `temporary`, `publish`, the limits of a sweep, and the flags that choose what runs."""

import os

import pytest

from tests.harness import only, states, until


def test_a_task_starts_in_its_own_folder_with_its_template_filled_in(local):
    local.write("in.tpl", "T = {{ T }}\nlr = {{ cfg.lr }}; $HOME {{ '{{' }}\nfrom {{ steps.first.value }}\n")
    local.write("solve.sh", '#!/bin/bash\ncp "$1" out.txt; echo x >> scratch.tmp\n')
    local.sh("chmod +x solve.sh")
    status = local.finish("""
        defaults: {workdir: task}
        steps:
          first: {run: "echo 5 > {{ task.value }}"}
          solve:
            sweep: {T: [1.50, 2], cfg: [{lr: 1e-3}]}
            inputs: {deck: {template: in.tpl}}
            run: ./solve.sh {{ inputs.deck }}
            outputs: {out: out.txt}
    """)
    first = status["steps"]["solve"]["tasks"][0]["outputs"]["out"]
    assert local.read(first) == "T = 1.50\nlr = 1e-3; $HOME {{\nfrom 5\n"
    assert local.read(os.path.dirname(first) + "/scratch.tmp") == "x\n" and not local.exists("scratch.tmp")
    local.write("in.tpl", "{{ T }} {{ cfg.lr }} {{ steps.first.value }}")
    assert local.json("plan", "flow.yaml")["steps"]["solve"]["reasons"] == {"its command changed": 2}


@pytest.mark.parametrize(
    ("command", "message"),
    [("true {{ task.value }}", "did not write"), ("echo done > {{ task.value }}", "is not JSON")],
)
def test_a_value_that_is_missing_or_no_json_fails_its_task(local, command, message):
    assert message in only(local.finish(f"steps: {{a: {{run: '{command}'}}}}", check=1), "a")["message"]


def test_a_list_can_be_given_as_a_file(local):
    local.finish("""
        steps:
          make: {sweep: {i: ["a b", c]}, run: "echo {{ i }} > {{ outputs.o }}", outputs: {o: o}}
          join: {run: "xargs -d '\\\\n' cat < {{ steps.make.o | file }} > joined"}
    """)
    assert local.read("joined") == "a b\nc\n"


TEMPORARY = """
    steps:
      big:
        sweep: {i: [1, 2]}
        run: echo big {{ i }} >> ran.log; echo {{ i }} | tee {{ outputs.raw }} > {{ outputs.log }}
        outputs: {raw: raw, log: log}
        temporary: [raw]
      small:
        each: big
        run: test {{ i }} = 1 -o -e mended && cat {{ steps.big.raw }} > {{ task.value }}
"""


def test_a_temporary_output_goes_once_it_is_read_and_returns_only_for_a_reader(local):
    def left():
        return local.sh("cd .hpckit/flow.default/steps/big; ls */*").stdout.split()

    local.finish(TEMPORARY, check=1)
    assert left() == ["i=1/log", "i=2/log", "i=2/raw"]
    local.write("mended", "")
    local.hpckit("retry")
    assert left() == ["i=1/log", "i=2/log"]
    local.finish()
    local.finish(None, "--label", "other", "--reuse")
    assert len(local.lines("ran.log")) == 2

    local.write("flow.yaml", TEMPORARY.replace("cat", "tac"))
    for words in ([], ["--label", "third", "--reuse"]):
        plan = local.json("plan", "flow.yaml", *words)["steps"]
        assert plan["big"]["reasons"] == {"small needs its temporary output": 2} and plan["big"]["reused"] == []
    assert [task["value"] for task in local.finish()["steps"]["small"]["tasks"]] == [1, 2]
    assert len(local.lines("ran.log")) == 4 and left() == ["i=1/log", "i=2/log"]


PUBLISHING = """
    params: {word: one}
    steps:
      make:
        sweep: {i: [1, 2]}
        run: echo {{ word }} > {{ outputs.file }}; mkdir {{ outputs.dir }}; touch {{ outputs.dir }}/{{ word }}
        outputs: {file: f, dir: d}
        publish: {file: "results/{{ i }}.txt", dir: "results/{{ i }}"}
"""


def test_a_published_path_follows_the_latest_result_and_outlives_its_run(local):
    local.finish(PUBLISHING)
    local.finish(None, "-p", "word=two")
    assert local.sh("cd results; find . -type f | sort").stdout.split() == ["./1.txt", "./1/two", "./2.txt", "./2/two"]
    local.sh("rm results/1.txt")
    status = local.finish(None, "-p", "word=two")
    assert status["steps"]["make"]["tasks"][0]["published"]["file"] == f"{local.dir}/results/1.txt"
    local.hpckit("clean", status["run"])
    assert local.read("results/1.txt") == "two\n"


def test_nothing_is_published_over_a_file_of_the_user_s(local):
    local.write("results/2.txt", "mine")
    local.write("flow.yaml", PUBLISHING)
    assert "publish.file: " in (error := local.hpckit("plan", "flow.yaml", check=2).stderr) and "2.txt exists" in error
    local.sh("rm results/2.txt")
    local.finish()
    local.sh("echo edited >> results/2.txt")
    local.hpckit("submit", "flow.yaml", "-p", "word=two", check=2)
    assert local.read("results/2.txt") == "one\nedited\n"


def test_a_file_that_appears_during_the_run_is_kept_and_the_run_says_so(local):
    flow = "steps: {a: {run: 'echo mine > o; echo new > {{ outputs.o }}', outputs: {o: o}, publish: {o: o}}}"
    status = local.finish(flow, check=1)
    assert "was not published: hpckit did not put it there" in status["steps"]["a"]["warnings"][0]
    assert local.read("o") == "mine\n"
    assert 'idle_gpu_nodes{run="flow.default",step="a",workflow="flow"} 0.0' in local.hpckit("metrics").stdout
    local.sh("rm o")
    assert only(local.finish(), "a")["attempts"] == 1 and local.read("o") == "new\n"


@pytest.mark.parametrize("pack", ["auto", "false"])
def test_no_more_tasks_run_at_once_than_max_running(project, pack):
    project.finish(f"""
        steps:
          a:
            sweep: {{i: {{range: 3}}}}
            pack: {pack}
            max_running: 1
            run: mkdir lock; sleep 0.5; rmdir lock; echo {{{{ i }}}} >> ran.log
    """)
    assert sorted(project.lines("ran.log")) == ["0", "1", "2"]


@pytest.mark.parametrize("pack", ["auto", "false"])
def test_a_sweep_stops_after_max_failures_and_a_retry_goes_on(local, pack):
    flow = "steps: {a: {sweep: {i: {range: 8}}, max_running: 1, max_failures: 2, run: 'test -e mended', pack: %s}}"
    status = local.finish(flow % pack, check=1)
    assert states(status, "a") == ["failed"] * 2 + ["cancelled"] * 6
    assert status["steps"]["a"]["tasks"][-1]["message"] == "the sweep stopped after 2 failures"
    local.write("mended", "")
    assert states(local.json("retry"), "a") == ["succeeded"] * 8


CHAIN = """
    steps:
      a: {run: "echo a >> ran.log; echo 1 > {{ task.value }}"}
      b: {run: "echo b {{ steps.a.value }} >> ran.log; echo [2] > {{ task.value }}"}
      c: {sweep: {x: "{{ steps.b.value }}"}, run: "echo c {{ x }} {{ steps.b.value }} >> ran.log"}
      other: {run: "echo other >> ran.log"}
"""


def test_until_runs_what_a_step_needs_and_force_runs_it_again(local):
    status = local.finish(CHAIN, "--until", "b")
    assert local.lines("ran.log") == ["a", "b 1"]
    assert [step["state"] for step in status["steps"].values()] == ["succeeded", "succeeded", "skipped", "skipped"]
    local.finish()
    assert sorted(local.lines("ran.log")[2:]) == ["c 2 2", "other"]
    assert local.json("plan", "flow.yaml", "--force", "b")["steps"]["b"]["reasons"] == {"--force": 1}
    local.finish(None, "--force", "b")
    local.finish()
    assert local.lines("ran.log")[4:] == ["b 1", "c 2 2"]
    assert "--until: there is no step 'bb'" in local.hpckit("plan", "flow.yaml", "--until", "bb", check=2).stderr


def test_one_task_can_be_cancelled_and_retried_while_the_rest_goes_on(project):
    project.write(
        "flow.yaml",
        """
        steps:
          a:
            sweep: {i: {range: 3}}
            max_running: 1
            run: touch began{{ i }}; until test {{ i }} = 2 -o -e go; do sleep 0.1; done
          b: {each: a, run: "true"}
        """,
    )
    waiting = project.spawn(project.line_for("submit", "flow.yaml", "--wait"))
    until(lambda: project.sh("ls began*", check=None).returncode == 0, "a task to begin")
    project.hpckit("cancel", "--step", "a", "--task", "0", "--task", "1")
    assert waiting.wait(90) == 1
    status = project.json("status", check=None)
    assert states(status, "a") == ["cancelled", "cancelled", "succeeded"]
    assert states(status, "b") == ["blocked", "blocked", "succeeded"]
    project.write("go", "")
    status = project.json("retry", "--step", "a", "--task", "1", "--wait", check=1)
    assert states(status, "a") == ["cancelled", "succeeded", "succeeded"] and states(status, "b")[1] == "succeeded"


@pytest.mark.parametrize(
    "reading", ["inputs: {f: d/a}, run: 'cat {{ inputs.f }}", "sweep: {f: {glob: d/*}}, run: 'cat {{ f }}"]
)
def test_a_result_of_an_input_that_was_edited_in_the_queue_is_not_taken_for_the_planned_one(local, reading):
    local.write("d/a", "1")
    flow = "steps: {edit: {run: 'test -e once || echo 99 > $(echo d)/a; touch once'}, read: {after: edit, %s > {{ task.value }}'}}"
    assert only(local.finish(flow % reading), "read")["value"] == 99
    local.write("d/a", "1")
    assert "an input was edited after it was submitted" in local.hpckit("plan", "flow.yaml").stdout
    assert only(local.finish(), "read")["value"] == 1
    assert "nothing to submit" in local.hpckit("plan", "flow.yaml").stdout


def test_one_task_can_be_retried_after_the_sweep_has_stopped(local):
    local.finish(
        "steps: {a: {sweep: {i: {range: 5}}, max_running: 1, max_failures: 1, run: 'test {{ i }} != 0'}}", check=1
    )
    status = local.json("retry", "--task", "3", check=1)
    assert states(status, "a") == ["failed", "cancelled", "cancelled", "succeeded", "cancelled"]


def test_the_plan_says_what_a_retry_may_cost_and_whose_file_is_replaced(local):
    local.finish("""
        params: {k: 1}
        steps:
          a: {sweep: {i: [0, 1, 2]}, run: "test {{ i }} != 0; touch {{ outputs.o }}", outputs: {o: o}, temporary: o}
          b: {tolerate: 1, run: "echo {{ k }} {{ steps.a.o }} > {{ outputs.o }}", outputs: {o: o}, publish: {o: out}}
    """)
    risk = "if b has to run, so do 2 tasks of a, whose temporary output is deleted"
    assert risk in local.json("plan", "flow.yaml", "--retry")["notes"] and risk in local.hpckit("retry").stderr
    assert (
        "out: published by another run, and will be replaced" in local.hpckit("plan", "flow.yaml", "-p", "k=2").stdout
    )
    local.write("out", "mine")
    assert "out: edited since it was published" in local.hpckit("plan", "flow.yaml").stdout


def test_an_edit_of_a_python_workflow_s_own_statement_runs_only_what_it_changes(local):
    text = """
        from hpckit import Step, Workflow
        def square(x):
            return x * x
        workflow = Workflow("w", {"a": Step(call=square, sweep={"x": range(2)}, args={"x": "{{ x }}"})})
    """
    local.write("w.py", text)
    local.hpckit("submit", "w.py")
    local.write("w.py", text.replace("range(2)", "range(3)").replace("x * x", "x * x  # squared"))
    assert local.json("plan", "w.py")["steps"]["a"]["reasons"] == {"new": 1}
    local.write("w.py", text.replace("x * x", "x**2"))
    assert local.json("plan", "w.py")["steps"]["a"]["reasons"] == {"its code changed": 2}


def test_a_retry_says_that_it_runs_the_code_as_it_was(local):
    local.write("work.py", "def work(): raise ValueError")
    local.finish("steps: {a: {call: 'work:work'}}", check=1)
    assert "was edited" not in local.hpckit("retry", check=1).stderr
    local.write("work.py", "def work(): return 1")
    assert "work.py was edited, but a retry runs a as it was submitted" in local.hpckit("retry", check=1).stderr
    local.finish()
    assert local.hpckit("results", "--csv").stdout.encode().count(b"\r") == 0


def test_a_retry_says_that_an_edited_input_wants_a_submit(local):
    local.write("in.txt", "bad")
    local.finish("steps: {a: {inputs: {i: in.txt}, run: 'grep good {{ inputs.i }}'}}", check=1)
    assert "was edited" not in local.hpckit("retry", check=1).stderr
    local.write("in.txt", "good")
    assert "an input of a was edited, so after this retry the next `submit`" in local.hpckit("retry").stderr


def test_status_warns_of_a_published_path_that_another_run_has_taken(local):
    step = "{run: 'echo {{ k }} > {{ outputs.o }}', outputs: {o: o}, publish: {o: out}}"
    first = local.finish(f"params: {{k: 1}}\nsteps: {{a: {step}}}")
    second = local.finish(None, "-p", "k=22")
    assert first["steps"]["a"]["warnings"] == second["steps"]["a"]["warnings"] == []
    (warning,) = local.json("status", first["run"])["steps"]["a"]["warnings"]
    assert "out no longer holds this run's result" in warning
    assert local.finish()["steps"]["a"]["warnings"] == [] and local.lines("out") == ["1"]


def test_the_reason_for_a_rerun_is_found_against_the_result_that_an_undo_brought_back(local):
    flow = """
        steps:
          a: {run: "echo %s > {{ task.value }}"}
          b: {run: "echo {{ steps.a.value }} > {{ task.value }}", version: %s}
    """
    for number in (1, 2, 1):
        local.finish(flow % (number, "one"))
    local.write("flow.yaml", flow % (1, "two"))
    assert local.json("plan", "flow.yaml")["steps"]["b"]["reasons"] == {"its version changed": 1}
