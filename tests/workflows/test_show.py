"""`hpckit show`: what a task did, and what made a file."""

import shlex

import pytest

from tests.harness import only
from tests.upgrade.test_format1 import install

FLOW = """
params: {word: first}
steps:
  make:
    sweep: {rate: [0.10, 2]}
    inputs: {data: data.txt}
    env: {RATE: "x{{ rate }}"}
    run: bash say.sh {{ word }} {{ rate }} {{ inputs.data }} > {{ outputs.text }}
    outputs: {text: text}
  pack:
    each: make
    call: lib:pack
    args: {path: "{{ steps.make.text }}", out: "{{ outputs.parts }}"}
    outputs: {parts: parts}
    publish: {parts: "results/{{ rate }}"}
"""
LIB = """
import os, shutil
def pack(path, out):
    os.makedirs(f"{out}/deep")
    shutil.copy(path, f"{out}/deep/copy")
    os.symlink(path, f"{out}/link")
    return {"size": os.path.getsize(path)}
"""


def fingerprint(project, folder):
    """Each name below a folder, with its kind, size, time and content."""
    listing = f"cd {shlex.quote(folder)} && find . -printf '%p %y %s %T@ %l\\n' | sort"
    return project.sh(f"{listing}; find . -type f -exec md5sum {{}} + | sort").stdout


@pytest.fixture
def made(local):
    local.write("say.sh", 'echo "$1 $2 $(cat "$3")"\n')
    local.write("data.txt", "data\n")
    local.write("lib.py", LIB)
    return local.finish(FLOW, "--label", "one")


def test_a_task_s_command_can_be_pasted_and_looking_writes_nothing(local, made):
    before = fingerprint(local, ".")
    account = local.json("show", "make", "--task", 0)
    text = local.hpckit("show", "one", "make").stdout
    local.hpckit("results")
    assert fingerprint(local, ".") == before
    assert (account["state"], account["params"], account["call"]) == ("succeeded", {"rate": 0.1}, None)
    assert account["inputs"] == {"data": f"{local.dir}/data.txt"} and account["software"]["env"] == {"RATE": "x0.10"}
    assert account["code"]["files"] == ["say.sh"] and account["code"]["edited"] == account["notes"] == []
    assert account["attempt"]["nodes"] == made["steps"]["make"]["tasks"][0]["nodes"]
    assert text.startswith("make[0] (rate=0.10) of flow.one: succeeded\n") and " first 0.10 " in account["command"]
    local.sh(f"rm {shlex.quote(account['outputs']['text'])}; cd /\n" + text.partition("\n\n")[2])
    assert local.read(account["outputs"]["text"]) == "first 0.10 data\n"


def test_every_way_to_a_file_leads_to_its_task(local, made):
    folder = local.json("show", "pack", "--task", 1)["outputs"]["parts"]
    linked = f"{made['dir']}/steps/pack/rate=2/parts"
    local.sh(f"ln -s {shlex.quote(linked)} shortcut")
    for path in (folder, f"{linked}/deep/copy", f"{linked}/link", "results/2", "results/2/deep/copy", "shortcut"):
        account = local.json("show", path)
        assert (account["step"], account["index"], account["output"]) == ("pack", 1, "parts"), path
    assert (account["call"], account["value"]) == ("lib:pack", {"size": 13})
    (parent,) = account["parents"]
    assert (parent["step"], parent["params"], parent["is_current"]) == ("make", {"rate": 2}, True)
    assert account["args"] == {"path": f"{parent['folder']}/text", "out": folder}
    assert "pack[1]" in local.sh("cd results/2/deep && hpckit show copy").stdout
    program = "import hpckit, json; print(json.dumps(hpckit.show('results/2').args))"
    assert local.python(program) == account["args"]
    local.sh("echo mine >> results/2/deep/copy")
    assert local.json("show", "results/2")["notes"] == ["the published copy was changed after hpckit put it there"]


def test_a_replaced_result_is_told_as_it_was_made(local, made):
    old = local.json("show", "pack")
    local.sh("echo '# edited' >> lib.py; echo more >> data.txt")
    local.finish(None, "--label", "one", "-p", "word=second")
    account = local.json("show", old["outputs"]["parts"])
    assert (account["state"], account["args"], account["code"]["edited"]) == ("replaced", old["args"], ["lib.py"])
    assert [attempt["is_up_to_date"] for attempt in account["attempts"]] == [False, True]
    assert not account["parents"][0]["is_current"]
    parent = local.json("show", account["args"]["path"])
    assert " first " in parent["command"] and " second " in local.json("show", "make")["command"]
    assert parent["notes"] == ["the input data was changed after this attempt began"]
    assert local.json("show", "results/0.10")["attempt"] == account["attempts"][1]


def test_a_reused_result_names_the_job_that_computed_it(local, made):
    local.sh("sed -i /symlink/d lib.py")
    local.finish(None, "--label", "one")
    first = local.json("show", "pack")["attempt"]
    second = local.finish(None, "--label", "two", "--reuse")
    account = local.json("show", f"{second['dir']}/steps/pack/rate=0.1/parts")
    assert (account["run"], account["attempt"]["reused_from"]) == ("flow.two", "flow.one")
    assert [account["attempt"][key] for key in ("job", "nodes", "log")] == [
        first[key] for key in ("job", "nodes", "log")
    ]
    assert account["args"]["path"].startswith(second["dir"]) and local.read(account["args"]["path"])
    assert local.json("show", "results/2")["run"] == "flow.two"
    local.sh("rm -r .hpckit/flow.one")
    assert local.json("show", "pack")["attempt"]["job"] is None


def test_each_attempt_and_round_says_why_it_ended(local):
    flow = """
    steps:
      list: {run: "echo '[5]' > {{ task.value }}"}
      loop:
        sweep: {start: "{{ steps.list.value }}"}
        repeat: 2
        retries: 1
        run: test -e once || { touch once; exit 7; }; echo {{ task.round }} > {{ task.value }}; echo {{ task.previous }}
    """
    local.finish(flow)
    account = local.json("show", "loop")
    told = [(own["round"], own["outcome"], own["message"]) for own in account["attempts"]]
    assert told == [(0, "failed", "exit code 7"), (0, "succeeded", ""), (1, "succeeded", "")]
    assert (account["value"], account["params"]) == (1, {"start": 5}) and account["command"].endswith("; echo 0")
    earlier = local.json("show", account["attempts"][1]["folder"])
    assert (earlier["value"], earlier["message"]) == (0, "this is an earlier round of its loop")
    assert [job["retry"] for job in local.json("report")["steps"]["loop"]["jobs"]] == [False, True, False]
    assert "failed: exit code 7" in local.hpckit("show", "loop").stdout


def test_a_task_that_has_not_started_shows_what_is_known_and_no_secret(local, monkeypatch):
    monkeypatch.setenv("KEY", "hunter22")
    flow = """
    params: {key: {type: secret, env: KEY}, password: swordfish}
    steps:
      a: {run: "echo 1 > {{ task.value }}; touch {{ outputs.x }}", outputs: {x: x}}
      b:
        run: use {{ steps.a.value }} {{ key }} {{ password }} {{ steps.a.x | file }} {{ task.dir }} > {{ task.value }}
        env: {K: "{{ key }}"}
      c: {run: "echo {{ steps.b.value }} > {{ task.value }}"}
      late: {sweep: {n: "{{ steps.c.value }}"}, run: "echo {{ n }}"}
    """
    status = local.finish(flow, "--until", "a")
    before = fingerprint(local, ".")
    account, text = local.json("show", "b"), local.hpckit("show", "b").stdout
    assert "use 1 HPCKIT_SECRET_" in account["command"] and account["attempts"] == []
    assert "hunter22" not in f"{account}{text}" and "swordfish" not in f"{account}{text}"
    assert "stands for the secret key" in text and "left as written: {{ steps.a.x | file }}" in text
    assert local.json("show", "c")["command"].startswith("echo '{{ steps.b.value }}' > ")
    assert local.json("show", f"{status['dir']}/steps/b/out")["notes"][0] == "there is no such file now"
    assert "the step late has no tasks" in local.hpckit("show", "late", check=2).stderr
    assert fingerprint(local, ".") == before


@pytest.mark.parametrize("name", ["finished", "failed", "queued"])
def test_a_run_of_format_1_is_shown(local, name):
    run = install(local, name)
    before = fingerprint(local, ".")
    account = local.json("show", "scale", "--task", 1)
    assert account["args"] == {"path": f"{run}/steps/read/x", "factor": 2, "out": f"{run}/steps/scale/factor=2/parts"}
    assert local.json("show", f"{run}/steps/read/x")["step"] == "read"
    assert local.json("show", "gather")["software"]["env"]["PGPASSWORD"].startswith("HPCKIT_SECRET_")
    if name == "finished":
        assert "say.sh 1 40 >" in local.json("show", f"{run}/steps/note/factor=2/x")["command"]
        assert [row["value"] for row in local.json("results")] == [20, 40]
    if name == "failed":
        assert local.json("show", "scale")["attempt"]["outcome"] == "failed"
    assert fingerprint(local, ".") == before


def test_a_step_of_another_file_and_a_value_that_would_act_on_a_terminal(local):
    local.write("inner.yaml", 'steps: {say: {sweep: {x: ["a\\e[2Jb"]}, run: "printf %s {{ x }} > out"}}')
    assert only(local.finish("steps: {sub: {use: inner.yaml}}"), "sub.say")["state"] == "succeeded"
    program = "import hpckit, json; print(json.dumps(str(hpckit.open_run().show('sub.say'))))"
    text = local.python(program)
    assert "\x1b" not in text and "x=a\\x1b[2Jb" in text
    local.sh("rm out\n" + text.partition("\n\n")[2])
    assert local.read("out") == "a\x1b[2Jb"


def test_what_cannot_be_shown_says_why(local, made):
    for words, said in [
        (["mak"], "Did you mean 'make'?"),
        (["one"], "name a step of flow.one"),
        (["make", "--task", 2], "Its tasks are 0 to 1"),
        (["data.txt"], "made it"),
        (["results/3"], "there is no such file"),
        ([f"{made['dir']}/run.json"], "no task of flow.one made it"),
        (["results/2", "--task", 0], "belongs to one task"),
    ]:
        assert said in local.hpckit("show", *words, check=2).stderr
