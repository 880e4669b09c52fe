"""An edit of a step's code makes it run again, and a task runs the code as it was submitted."""

import json
import sys

import pytest

from tests.harness import only

SAY = "open('said', 'a').write('old\\n')\n"
MAIN = "import helper\ndef main():\n    pass\n"
ECHO = "echo old >> said\n"

#: The step, the project's files, and the one among them that says "old".
CASES = {
    "script": ({"run": "python train.py # cd elsewhere"}, {"train.py": MAIN, "helper.py": SAY}, "helper.py"),
    "subfolder": ({"run": "cd tools; cd ..; env A=1 python -u tools/x.py"}, {"tools/x.py": MAIN, "tools/helper.py": SAY}, "tools/helper.py"),
    "module": ({"run": "python -um pkg.mod"}, {"pkg/mod.py": "from . import h", "pkg/h.py": SAY}, "pkg/h.py"),
    "sourced": ({"run": "bash a.sh"}, {"a.sh": "source lib/b.sh", "lib/b.sh": ECHO}, "lib/b.sh"),
    "own folder": ({"run": "./run"}, {"run": '#!/bin/sh\ncd "$(dirname "$0")"\npython x.py', "x.py": SAY}, "x.py"),
    "swept": ({"run": "python {{ s }}", "sweep": {"s": ["a b.py", "c.py"]}}, {"a b.py": SAY, "c.py": ""}, "a b.py"),
    "bash -c": ({"run": """bash -c "python x.py"; sh -c 'python y.py'"""}, {"x.py": SAY, "y.py": ""}, "x.py"),
    "env": ({"run": "python x.py", "env": {"PYTHONPATH": "src"}}, {"x.py": MAIN, "src/helper.py": SAY}, "src/helper.py"),
    "inline": ({"run": "PYTHONPATH=src python x.py"}, {"x.py": MAIN, "src/helper.py": SAY}, "src/helper.py"),
    "listed": ({"call": "lib:main", "code": ["src"]}, {"src/lib.py": MAIN, "src/helper.py": SAY}, "src/helper.py"),
    "outside": ({"run": "python ../tools/x.py"}, {"../tools/x.py": MAIN, "../tools/helper.py": SAY}, "../tools/helper.py"),
}  # fmt: skip


def reasons(project):
    return list(project.json("plan", "flow.yaml")["steps"]["work"]["reasons"])


def check_edit_is_seen_but_not_run(project, step, edited):
    """The first step edits the code while the second waits."""
    edit = f"python -c \"import sys; t = open(sys.argv[1]).read(); open(sys.argv[1], 'w').write(t.replace('old', 'new'))\" '{edited}'"
    project.finish(json.dumps({"steps": {"edit": {"run": edit}, "work": {**step, "after": "edit"}}}))
    assert project.lines("said") == ["old"]
    assert reasons(project) == ["its code changed"]
    project.finish()
    assert project.lines("said") == ["old", "new"]
    assert reasons(project) == []


@pytest.mark.parametrize("case", CASES)
def test_an_edit_is_seen_and_the_waiting_task_runs_the_copy(local, case):
    step, files, edited = CASES[case]
    for name, text in files.items():
        local.write(name, text)
    local.sh("[ ! -f run ] || chmod +x run")
    check_edit_is_seen_but_not_run(local, step, edited)


@pytest.mark.parametrize("step", [{"call": "pkg.lib:main"}, {"run": "python -m pkg.lib"}], ids=["call", "run"])
def test_an_editable_install_of_the_step_s_own_python_is_code(local, step):
    local.sh("python -m venv --without-pip env")
    local.write(f"env/lib/python3.{sys.version_info.minor}/site-packages/pkg.pth", f"{local.dir}/src\n")
    local.write("src/pkg/__init__.py", "")
    local.write("src/pkg/data.txt", "data")
    local.write("src/pkg/lib.py", "from pkg import helper\ndef main():\n    pass\n")
    local.write("src/pkg/helper.py", f"import pkgutil\nassert pkgutil.get_data('pkg', 'data.txt') == b'data'\n{SAY}")
    check_edit_is_seen_but_not_run(local, {**step, "python": "env/bin/python"}, "src/pkg/helper.py")


def test_a_script_finds_what_lies_beside_it_also_after_the_project_is_renamed(local):
    local.write("data/words.txt", "found")
    local.write("tools/plugin.py", "NAME = 'plugin'")
    local.write(
        "tools/x.py",
        """
        import importlib, pathlib
        print((pathlib.Path(__file__).resolve().parents[1] / "data/words.txt").read_text())
        print(importlib.import_module("plug" + "in").NAME)
        """,
    )
    flow = "steps: {work: {run: 'python tools/x.py > said; echo N'}}"
    local.finish(flow)
    local.sh('rm said; mv "$PWD" "$PWD 2"')
    local.dir += " 2"
    local.finish(flow.replace("N", "M"))
    assert local.lines("said") == ["found", "plugin"]


def test_what_a_script_writes_beside_itself_lands_in_the_project(local):
    local.write("x.py", "from pathlib import Path\nout = Path(__file__).parent / 'out'\nout.mkdir()\n")
    local.write("y.sh", 'HERE=$(dirname "$0")\necho y > "$HERE/y.txt"')
    local.write("flow.yaml", "steps: {work: {run: python x.py}, other: {run: bash y.sh}}")
    assert any("x.py uses out, which does not exist yet" in note for note in local.json("plan", "flow.yaml")["notes"])
    local.finish()
    assert local.exists("out") and local.exists("y.txt")
    assert not any(step["reasons"] for step in local.json("plan", "flow.yaml")["steps"].values())


def test_a_command_that_writes_a_script_writes_and_runs_the_project_s(local):
    local.write("sim.py", "print('old')")
    local.write("new.py", "print('new')")
    local.finish(
        """
        steps:
          work: {run: "cp new.py sim.py; python sim.py > said", code: [sim.py, new.py]}
          look: {after: work, run: "cat {{ task.code }}/sim.py > kept", code: [sim.py, new.py]}
        """
    )
    assert (local.lines("said"), local.read("sim.py"), local.read("kept")) == (["new"], "print('new')", "print('old')")


def test_what_git_ignores_is_no_code(local):
    local.write(".gitignore", "outputs/\n")
    local.write("x.py", "import os\nos.makedirs('outputs')\nopen('outputs/log', 'w')")
    local.sh("git init -q")
    assert only(local.finish("steps: {work: {run: python x.py, code: [.]}}"), "work")["state"] == "succeeded"
    assert reasons(local) == []
    local.write("notes.txt", "")
    assert reasons(local) == ["its code changed"]


def test_plan_names_the_files_that_are_read_and_not_tracked(local):
    local.sh("touch a.csv b.csv c.csv ran")
    local.write("lib.py", "def main(table, out): pass")
    local.write(
        "flow.yaml",
        """
        steps:
          quiet: {run: "cat a.csv {{ inputs.a }} >> ran", inputs: {a: a.csv}}
          reads: {run: "sort {{ name }}.csv", sweep: {name: [b]}}
          calls: {call: "lib:main", args: {table: c.csv, out: ran}}
        """,
    )
    assert sorted(local.json("plan", "flow.yaml")["notes"]) == [
        "calls: a change to c.csv reruns nothing; name what the step reads under `inputs`",
        "reads: a change to b.csv reruns nothing; name what the step reads under `inputs`",
    ]


def test_status_does_not_load_the_search_for_code(local):
    local.finish("steps: {work: {run: 'true'}}")
    imported = local.sh("python -X importtime -m hpckit status").stderr
    assert "hpckit.records" in imported and "hpckit.code" not in imported


def test_a_script_finds_a_module_that_an_earlier_call_has_made(local):
    local.write("lib.py", "def make():\n    open('table.py', 'w').write('SIZE = 7')")
    local.write("use.py", "import table\nprint(table.SIZE)")
    local.finish("steps: {make: {call: 'lib:make'}, use: {run: python use.py, after: make}}")
    assert local.hpckit("logs", "use").stdout == "7\n"
