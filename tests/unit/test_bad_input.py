"""A wrong workflow gives its file, line, cause and remedy, and leaves nothing behind."""

import pytest

import hpckit
from hpckit.model.profile import read_profile
from hpckit.model.table import read_table

GOOD = (
    "name: café\nparams: {flag: no}\nsteps:\n  a:\n    run: |\n      echo {{ flag }}\n    resources: {time: 12:00:00}\n"
)
BOMB = "x-0: &a0 [lol, lol, lol, lol]\n" + "".join(f"x-{n}: &a{n} [{f'*a{n - 1}, ' * 9}]\n" for n in range(1, 12))


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "lib.py").write_text("def main(size, ctx, mode=1):\n    pass\n")


def step(*lines):
    return "steps:\n  a:\n" + "".join(f"    {line}\n" for line in lines)


@pytest.mark.parametrize(
    ("text", "line", "cause", "remedy"),
    [
        ("step: {}", 1, "unknown key 'step'", "Did you mean 'steps'?"),
        ("", 1, "no steps", "Add one"),
        ("- a", 1, "got ['a']", "keys with values"),
        (step("run: x", "resourses: {}"), 4, "unknown key 'resourses'", "'resources'"),
        (step("run: x", "gpus: 1"), 4, "unknown key 'gpus'", "under resources"),
        (step("run: x", "resources:", "  gpu: 1"), 5, "unknown key 'gpu'", "'gpus'"),
        (step("run: x", "run: y"), 4, "duplicate key 'run', first given on line 3", "Remove"),
        (step("run: x", "call: y:z"), 2, "both run and call", "exactly one"),
        (step("run: x", "resources: {gpus: {{ n }}}"), 4, "a key must be a word", "in quotes"),
        (step("run: x", "resources: {gpus: -1}"), 4, "got -1", "whole number"),
        (step("run: x", "resources: {time: soon}"), 4, "got 'soon'", "90m"),
        (step("run: x", 'resources: {account: "a\\n#SBATCH -w x"}'), 4, "got", "one line"),
        (step("run: x", "resources: {sbatch: {mem: 1G}}"), 4, "sets --mem itself", "'memory'"),
        (step("run: x", "resources: {nodes: 2}"), 4, "one node", "launch: ranks"),
        (step("run: x", "launch: ranks", "resources: {gpus: 3, gpus_per_node: 2}"), 5, "3 GPUs", "Give two"),
        (step("run: torchrun t.py", "launch: torch"), 3, "start torchrun again", "python train.py"),
        (step("run: srun python t.py", "launch: torch"), 3, "start srun again", "python train.py"),
        (step("run: x", "stall: 0"), 4, "got 0", "more than zero"),
        (step("run: x", "restarts: -1"), 4, "got -1", "whole number"),
        (step("run: x", "conda: ./gone"), 4, "is no conda environment", "conda env list"),
        (step("run: x", "conda: a", "python: python3"), 4, "both conda and python", "Keep one"),
        (step("run: x", "services: {db: {ready: x}}"), 4, "has no command", "`run`"),
        (step("run: x", "services: {a-b: x}"), 4, "got 'a-b'", "underscores"),
        (step("run: x {{ services.bd.port }}", "services: {db: x}"), 3, "services.bd.port", ""),
        (step("run: x", "launch: mpi"), 4, "'mpi' is not one of", "single"),
        (step("run: echo {{ nope }}"), 3, "{{ nope }} is not defined", ""),
        (step("run: echo {{ a | upper }}"), 3, "got", "logic belongs in Python"),
        (step("run: echo {{ outputs.x }}"), 3, "not defined", "outputs"),
        (step("run: echo {{ steps.b.x }}"), 3, "no step 'b'", "a"),
        (step("run: x", "outputs: {out: o}") + "  b: {run: 'x {{ steps.a.ou }}'}", 5, "no output 'ou'", "'out'"),
        (step("run: x", "after: b") + "  b: {run: x, each: a}", 2, "cycle: a -> b -> a", "Remove"),
        (step("run: x", "outputs: {o: ../../x}"), 4, "../../x", "inside the task's own directory"),
        (step("run: x", "inputs: {i: lib.pyy}"), 4, "no such file", "'lib.py'"),
        (step("stage: gone.nc"), 3, "no such file", "Check the path"),
        (step("stage: lib.py", "args: {chunk: [1]}"), 4, "unknown key 'chunk'", "'chunks'"),
        (step("run: x", "code: gone"), 4, "no such file", ""),
        (step("call: nolib:main"), 3, "no module 'nolib'", "beside the workflow"),
        (step("call: hpckit.apps.wav:simulate"), 3, "no module", ""),
        (step("call: lib.main"), 3, "got 'lib.main'", "module:function"),
        (step("call: lib:mian"), 3, "no function 'mian'", "'main'"),
        (step("call: lib:main", "args: {size: 1, mod: 2}"), 4, "no argument 'mod'", "'mode'"),
        (step("call: lib:main"), 2, "needs the argument 'size'", "args"),
        (step("run: x", "sweep: {i: 3}"), 4, "got 3", "a list"),
        (step("run: x", "sweep: {task: [1]}"), 4, "reserved", "other than"),
        (step("run: x", "sweep: {i: {range: 99999}, j: {range: 999999999}}"), 4, "limit of 200,000", "split"),
        (step("run: x", "sweep: gone.csv"), 4, "no such file", ""),
        (step("run: x", "pack: many"), 4, "got 'many'", "auto"),
        (step("run: echo $(( {{ v }} ))", "sweep: {v: [1, x]}"), 3, "arithmetic", "whole number"),
        ("steps:\n  ../a: {run: x}", 2, "got '../a'", "letters"),
        ("steps:\n\ta: 1", 2, "not valid YAML", "spaces, not tabs"),
        ("steps: !!python/object:os.system {}", 1, "tag", "Remove"),
        ("steps: &a {b: *a}", 1, "alias", "Define"),
        ("steps: {a: {run: x}}\n---\nname: b", 2, "second YAML document", "split"),
        (BOMB, 7, "aliases expand past the limit", "fewer"),
        ("steps: " + "[" * 100 + "]" * 100, 1, "deeper than the limit", "Flatten"),
    ],
)
def test_the_error_names_place_cause_and_remedy(tmp_path, text, line, cause, remedy):
    (tmp_path / "flow.yaml").write_text(text)
    with pytest.raises(hpckit.InputError) as caught:
        hpckit.submit("flow.yaml", local=True)
    error = caught.value
    assert error.place.partition(": ")[0] == f"{tmp_path}/flow.yaml:{line}"
    assert cause in error.cause and remedy in error.remedy and error.remedy
    assert not (tmp_path / ".hpckit").exists()


@pytest.mark.parametrize(
    ("content", "cause"),
    [(b"#" * (2**20 + 1), "larger than the limit"), (b"a: \xe9", "not UTF-8"), (b"\0\0", "not a text")],
)
def test_a_file_that_is_no_workflow_exits_with_2(local, content, cause):
    local.write("flow.yaml", content)
    assert cause in local.hpckit("plan", "flow.yaml", check=2).stderr


@pytest.mark.parametrize(
    ("words", "message"),
    [(["-p", "flg=1"], "Did you mean 'flag'?"), (["-p", "flag"], "-p flag=VALUE"), (["--label", "../x"], "cannot name a run"),
     (["--due", "0001-01-01"], "--due: got"), (["--due", "9999-12-31T23:59-12:00"], "--due: got"), (["--site", "nowhere"], "no site profile")],
)  # fmt: skip
def test_wrong_options_exit_with_2(local, words, message):
    local.write("flow.yaml", GOOD)
    assert message in local.hpckit("submit", "flow.yaml", *words, check=2).stderr


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
def test_marks_and_line_endings_change_nothing(tmp_path, encoding, ending):
    (tmp_path / "f é.yaml").write_bytes(GOOD.replace("\n", ending).encode(encoding))
    flow = hpckit.load("f é.yaml")
    built = hpckit.Step(run="echo {{ flag }}\n", resources=hpckit.Resources(time="12:00:00"))
    assert flow == hpckit.Workflow("café", {"a": built}, {"flag": "no"})
    assert hpckit.plan(flow, local=True).to_json()["steps"]["a"]["jobs"][0]["time"] == 12 * 3600


def test_text_keys_keep_their_spelling(tmp_path):
    (tmp_path / "f.yaml").write_text(
        "params: {v: {type: str, default: 1.10}}\nsteps: {a: {run: true, env: {V: 1.10, Z: 007}}}"
    )
    flow = hpckit.load("f.yaml")
    assert (flow.params["v"].default, flow.steps["a"].run, flow.steps["a"].env) == (
        "1.10",
        "true",
        {"V": "1.10", "Z": "007"},
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [("acount: x", "Did you mean 'account'?"), ("version: 2", "Upgrade"), ("run_root: $UNSET_/x", "not set")],
)
def test_a_wrong_profile_is_refused(tmp_path, text, message):
    (tmp_path / "s.yaml").write_text(f"name: s\n{text}")
    with pytest.raises(hpckit.InputError, match=r"s\.yaml:2") as caught:
        read_profile(tmp_path / "s.yaml")
    assert message in str(caught.value)


@pytest.mark.parametrize(
    "content",
    [
        'id,depth km,note\n007,2.5,é\n8,10,"a, b"\n'.encode(),
        "\ufeffid;depth km;note\r\n007;2,5;é\r\n;;\r\n8;10;a, b\r\n".encode(),
        "sep=;\nShots;;\n\nid;depth (km);note;\n007; 2,5 ;é;\n8;10;a, b;\n".encode("cp1252"),
        "id\tdepth km\tnote\n007\t2.5\té\n8\t10\ta, b".encode("utf-16"),
    ],
)
def test_a_table_reads_the_same_however_it_was_saved(tmp_path, content):
    (tmp_path / "t.csv").write_bytes(content)
    assert read_table(tmp_path / "t.csv").rows == [
        {"id": "007", "depth_km": 2.5, "note": "é"},
        {"id": "8", "depth_km": 10, "note": "a, b"},
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [("a;b\n1,500;2\n", r"t\.csv:2.*more than one number"), ("a,b\n1,2,3\n", r"t\.csv:2.*no name"), ("a,a\n1,2", "twice"),
     ("\n,\n", "is empty"), ("1,2\n3,4", "cannot name"), ('a,b\n1,"2\n', "not valid CSV")],
)  # fmt: skip
def test_a_doubtful_table_is_refused(tmp_path, text, message):
    (tmp_path / "t.csv").write_text(text)
    with pytest.raises(hpckit.InputError, match=message):
        read_table(tmp_path / "t.csv")
