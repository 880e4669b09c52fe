"""A workflow file may be a `.py` that defines `workflow`."""

import sys

import pytest

import hpckit

SQUARES = """\
import hpckit
from dataclasses import dataclass
from sizes import COUNT

print("talk")


@dataclass
class Point:
    x: "int"


def square(x):
    return Point(x).x ** 2


step = hpckit.Step(call=square, sweep={"x": range(COUNT)}, args={"x": "{{ x }}"})
workflow = hpckit.Workflow("squares", {"square": step})

if __name__ == "__main__":
    hpckit.submit(workflow, local=True)
"""


def values(local):
    return local.python("import hpckit; print([row['value'] for row in hpckit.open_run('squares.default').values()])")


def test_its_functions_run_from_another_folder_and_an_edit_runs_them_again(local):
    local.write("sub/squares.py", SQUARES)
    local.write("sub/sizes.py", "COUNT = 3")
    local.json("plan", "sub/squares.py")
    assert local.sh("ls sub").stdout.split() == ["sizes.py", "squares.py"]
    local.json("submit", "sub/squares.py")
    assert values(local) == [0, 1, 4]
    local.write("sub/squares.py", SQUARES.replace("** 2", "** 3"))
    local.json("submit", "sub/squares.py")
    assert values(local) == [0, 1, 8]


def test_its_function_runs_although_the_file_holds_a_credential(local):
    local.write("squares.py", SQUARES.replace("call=square,", "call=square, env={'API_KEY': 'opensesame'},"))
    local.write("sizes.py", "COUNT = 3")
    local.json("submit", "squares.py")
    assert values(local) == [0, 1, 4]
    assert local.sh("grep -rl opensesame .hpckit", check=None).stdout == ""


def test_a_load_leaves_nothing_imported_and_sees_edits(tmp_path):
    (tmp_path / "squares.py").write_text(SQUARES)
    path = list(sys.path)
    for count in (2, 3):
        (tmp_path / "sizes.py").write_text(f"COUNT = {count}")
        flow = hpckit.load(tmp_path / "squares.py")
        assert flow.steps["square"].sweep == {"x": list(range(count))}
    assert (flow.steps["square"].call, flow.directory) == ("squares:square", tmp_path)
    assert str(flow.where_of("square")) == f"{tmp_path}/squares.py: steps.square"
    assert sys.path == path and not {"squares", "sizes"} & sys.modules.keys()


def test_it_can_use_and_be_used_and_a_task_imports_it_without_the_used_files(tmp_path, monkeypatch):
    (tmp_path / "lib").mkdir()
    (tmp_path / "lib/inner.yaml").write_text("steps: {a: {run: x}}")
    source = "from hpckit import Step, Workflow\nworkflow = Workflow('w', {'in': Step(use='inner.yaml')})"
    (tmp_path / "lib/middle.py").write_text(source)
    (tmp_path / "flow.yaml").write_text("steps: {mid: {use: lib/middle.py}}")
    assert hpckit.load(tmp_path / "flow.yaml").directory_of("mid.in.a") == tmp_path / "lib"
    monkeypatch.setenv("HPCKIT_TASK_DIR", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    in_a_task = hpckit.Workflow("w", {"in": hpckit.Step(use="inner.yaml")})
    with pytest.raises(hpckit.InputError, match="no such file"):
        list(in_a_task.steps)


FLOW = "hpckit.Workflow('w', {'a': hpckit.Step(run='true')})"


@pytest.mark.parametrize(
    ("source", "place", "cause", "remedy"),
    [
        ("", "", "defines no `workflow`", "workflow = hpckit.Workflow"),
        (f"flow = {FLOW}", "", "defines no `workflow`", "workflow = flow"),
        ("workflow = {}", ": workflow", "got {}", "hpckit.Workflow"),
        ("def f():\n    return 1 / 0\nf()", ":3", "ZeroDivisionError: division by zero", "traceback"),
        ("x = (", ":2", "not valid Python", "Correct"),
        ("raise SystemExit(0)", ":2", "exits while it is being imported", "__main__"),
        ("hpckit.Step(rnu='x')", ":2", "unexpected keyword argument 'rnu'", ""),
        ("hpckit.Workflow('w', {'a': hpckit.Step()})", ":2: steps.a", "does nothing", "exactly one"),
        (f"workflow = {FLOW}\nhpckit.submit(workflow, local=True)", ":3", "submits work", "__main__"),
        ("hpckit.load(__file__)", ":2", "cycle", ""),
        (
            "def f(): ...\nhpckit.Workflow('w', {'a': hpckit.Step(call=f)})",
            ":3: steps.a.call",
            "cannot import f",
            "name",
        ),
    ],
)
def test_what_is_wrong_with_it_is_named_with_its_line(tmp_path, monkeypatch, source, place, cause, remedy):
    monkeypatch.chdir(tmp_path)
    (file := tmp_path / "my-flow.py").write_text(f"import hpckit\n{source}\n")
    with pytest.raises(hpckit.InputError) as caught:
        hpckit.load(file)
    assert caught.value.place == f"{file}{place}"
    assert cause in caught.value.cause and remedy in caught.value.remedy
    assert list(tmp_path.iterdir()) == [file]
