"""`hpckit debug`: one task in the user's terminal, here and on Slurm."""

import os
import pty
import re
import select
import shlex
import subprocess

import pytest

from tests.harness import only, until
from tests.upgrade.test_format1 import install
from tests.workflows.test_show import fingerprint

FLOW = """
steps:
  make:
    sweep: {n: [1, 0]}
    run: echo {{ n }} > {{ outputs.x }}
    outputs: {x: x}
  divide:
    each: make
    inputs: {form: {template: form.txt}}
    env: {WORD: "word{{ n }}"}
    call: lib:divide
    args: {path: "{{ steps.make.x }}", form: "{{ inputs.form }}", out: "{{ outputs.y }}"}
    outputs: {y: y}
    publish: {y: "results/{{ n }}"}
  last: {run: "cat {{ steps.divide.y }}"}
"""
LIB = """
import os
from pathlib import Path
def divide(path, form, out):
    divisor = int(Path(path).read_text())
    Path(out).write_text(Path(form).read_text() + os.environ["WORD"])
    return 6 // divisor
"""


def fail(project):
    """Gives the directory of a run in which task 1 of `divide` has failed."""
    project.write("lib.py", LIB)
    project.write("form.txt", "n is {{ n }}\n")
    status = project.finish(FLOW, check=1)
    if not project.flags:
        project.unattended()
    return status["dir"]


def debug(project, *words, typed="", check=0):
    return project.sh(project.line_for("debug", *words), check, typed.encode())


def output(done, name):
    return re.search(f"its output {name} is (.*)", done.stderr)[1]


def test_the_failed_task_stops_in_pdb_and_runs_again_with_an_edit_and_the_run_stays_as_it_is(project):
    run = fail(project)
    before = fingerprint(project, run), fingerprint(project, "results")
    done = debug(project, "divide", typed="p 'divisor', divisor\nq\n", check=1)
    assert "ZeroDivisionError" in done.stderr and "('divisor', 0)" in done.stdout
    assert project.read(output(done, "y")) == "n is 0\nword0"

    project.write("lib.py", LIB.replace("    return 6 // divisor", "    breakpoint()\n    return 6 // (divisor + 2)"))
    done = debug(project, "divide", typed="divisor = 1\nc\n")
    assert "its value is 2" in done.stderr and "with the edits to lib.py" in done.stderr
    done = debug(project, "divide", "--as-submitted", check=1)
    assert "ZeroDivisionError" in done.stderr and "without your edits to lib.py" in done.stderr
    assert (fingerprint(project, run), fingerprint(project, "results")) == before
    assert [own["run"] for own in project.json("runs")] == [os.path.basename(run)]


def test_a_shell_has_the_task_s_variables_and_runs_it(project):
    run = fail(project)
    before = fingerprint(project, run)
    typed = 'echo "$WORD ${SLURM_JOB_ID:+on a node}"; task; cat "$HPCKIT_TASK_DIR/y"; exit 3\n'
    done = debug(project, "divide", "--task", 0, "--shell", typed=typed, check=3)
    assert done.stdout.splitlines() == ["word1 " if project.flags else "word1 on a node", "n is 1", "word1"]
    done = debug(project, "make", "--shell", "--here", typed='task; task; echo "job=${SLURM_JOB_ID-}"\n')
    assert project.read(output(done, "x")) == "1\n" and done.stdout == "job=\n"
    assert fingerprint(project, run) == before


def test_ranks_get_the_task_s_shape(project):
    flow = "steps: {a: {launch: ranks, resources: {processes: 2%s}, run: 'echo rank $RANK of $WORLD_SIZE'}}"
    project.finish(flow % ("" if project.flags else ", nodes: 2"))
    done = debug(project, "a")
    assert sorted(done.stdout.splitlines()) == ["rank 0 of 2", "rank 1 of 2"]
    assert project.sh("ls -A .hpckit/.debug").stdout == ""


@pytest.mark.slow_on_cluster
def test_a_dask_driver_stops_in_pdb_while_its_workers_run(project):
    project.write("lib.py", "def fail(ctx):\n    workers = len(ctx.client.run(int))\n    raise KeyError(workers)\n")
    project.finish("steps: {a: {launch: dask, resources: {processes: 2}, call: 'lib:fail'}}", check=1)
    assert "('workers', 2)" in debug(project, "a", typed="p 'workers', workers\nq\n", check=1).stdout


def test_attach_gives_a_shell_beside_the_running_task(project):
    flow = """
    steps:
      a:
        sweep: {n: [0, 1]}
        pack: 1
        env: {WORD: "word{{ n }}"}
        workdir: task
        run: test {{ n }} = 0 || { echo "${SLURM_JOB_ID-here}" > job; until test -e go; do sleep 0.1; done; }
    """
    project.write("flow.yaml", flow)
    waiter = project.spawn(project.line_for("submit", "flow.yaml", "--wait"))
    try:
        until(lambda: project.sh("cat .hpckit/*/attempts/a/*/n=1/job", check=None).stdout, "the task to start")
        until(lambda: project.json("show", "a", "--task", 0)["state"] == "succeeded", "the other task to end")
        assert "is not running" in debug(project, "a", "--attach", "--task", 0, check=2).stderr
        done = debug(project, "a", "--attach", typed='echo $WORD; cat job; echo "${SLURM_JOB_ID-here}"; touch go\n')
        word, theirs, ours = done.stdout.split()
        assert (word, ours) == ("word1", theirs)
        assert waiter.wait(60) == 0
    finally:
        project.hpckit("cancel", check=None)
        waiter.wait(60)


def test_pdb_works_on_a_terminal_and_outlasts_ctrl_c(local):
    fail(local)
    terminal, side = pty.openpty()
    command = local.command(f"cd {shlex.quote(local.dir)} && exec hpckit debug divide")
    child = subprocess.Popen(["setsid", "--ctty", *command], stdin=side, stdout=side, stderr=side)
    os.close(side)

    def answer(typed):
        os.write(terminal, typed)
        seen = b""
        while b"(Pdb) " not in seen:
            assert select.select([terminal], [], [], 30)[0], seen
            block = os.read(terminal, 4096)
            assert block, seen
            seen += block
        return seen

    try:
        answer(b"")
        assert b"KeyboardInterrupt" in answer(b"import os, signal; os.killpg(0, signal.SIGINT)\n")
        assert b"41" in answer(b"p divisor + 40 + 1\n")
        os.write(terminal, b"q\n")
        assert child.wait(30) == 1
    finally:
        child.kill()
        os.close(terminal)


def test_scripts_lists_scratch_secrets_and_another_python_leave_the_run_alone(local, monkeypatch):
    monkeypatch.setenv("KEY", "hunter22")
    local.write("outer.sh", 'python inner.py "$@"\n')
    local.write("inner.py", "import sys, word\nprint(word.WORD, open(sys.argv[1]).read().split(), sys.argv[2][::-1])\n")
    local.write("word.py", "WORD = 'old'\ndef give(): return WORD\n")
    flow = """
    params: {key: {type: secret, env: KEY}}
    steps:
      a: {sweep: {n: [1, 2]}, run: "echo {{ n }} > {{ task.value }}"}
      b:
        run: bash outer.sh {{ steps.a.value | file }} {{ key }} > {{ outputs.x }}
        outputs: {x: x}
        scratch: [outputs.x]
      c: {call: "word:give", python: python}
    """
    run = local.finish(flow)["dir"]
    local.sh("find .hpckit -name __pycache__ | xargs -r -d '\\n' rm -r; sed -i s/old/newer/ word.py")
    before = fingerprint(local, run)
    assert local.read(output(debug(local, "b"), "x")) == "newer ['1', '2'] 22retnuh\n"
    assert local.read(output(debug(local, "b", "--as-submitted"), "x")) == "old ['1', '2'] 22retnuh\n"
    program = (
        "import hpckit, json; ended = hpckit.open_run().debug('c'); print(json.dumps([ended.value, ended.folder]))"
    )
    assert local.python(program) == ["newer", None]
    assert fingerprint(local, run) == before
    assert local.sh("grep -r hunter22 .hpckit/.debug", check=1).stdout == ""
    monkeypatch.delenv("KEY")
    assert "the secret key is needed" in debug(local, "b", check=2).stderr


def test_a_loop_s_round_and_a_checkpoint_are_the_failed_attempt_s(local):
    flow = """
    steps:
      a:
        repeat: 3
        checkpoint: true
        run: |
          echo "round {{ task.round }} after {{ task.previous }}" $(ls {{ task.checkpoint }})
          echo more >> {{ task.checkpoint }}/saved
          echo 4{{ task.round }} > {{ task.value }}
          test {{ task.round }} = 0
    """
    run = local.finish(flow, check=1)["dir"]
    before = fingerprint(local, run)
    assert debug(local, "a", check=1).stdout == "round 1 after 40\n"
    assert debug(local, "a", "--checkpoint", check=1).stdout == "round 1 after 40 saved\n"
    assert fingerprint(local, run) == before


def test_a_task_of_format_1_is_debugged(local):
    run = install(local, "finished")
    before = fingerprint(local, run)
    assert local.read(output(debug(local, "note", "--task", 1), "x")) == "task 1 gives 40\n"
    assert "its value is 20" in debug(local, "scale").stderr
    assert fingerprint(local, run) == before


@pytest.mark.parametrize(
    ("words", "code", "said"),
    [
        (["c"], 2, "it needs a result of b"),
        (["b"], 1, "did not write its output"),
        (["reader"], 2, "it reads a.x, which is temporary and was deleted"),
        (["b", "--checkpoint"], 2, "has no checkpoint"),
        (["b", "--attach", "--here"], 2, "a running task stays as it is"),
    ],
)
def test_what_cannot_be_debugged_says_why(local, words, code, said):
    flow = """
    steps:
      a: {run: "touch {{ outputs.x }}", outputs: {x: x}, temporary: [x]}
      reader: {run: "cat {{ steps.a.x }}"}
      b: {run: "true", outputs: {y: y}}
      c: {run: "cat {{ steps.b.y }}"}
    """
    assert only(local.finish(flow, check=1), "b")["state"] == "failed"
    assert said in local.hpckit("debug", *words, check=code).stderr
