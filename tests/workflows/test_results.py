"""A rerun loses no result, and no stale result is called current."""

import signal

import pytest

from tests.harness import only, states, until

CHAIN = """
    steps:
      a: {run: "echo a >> ran; echo WORD $RANDOM$RANDOM > {{ outputs.x }}", outputs: {x: x} KEEP}
      b: {run: "echo b >> ran; cp {{ steps.a.x }} {{ outputs.x }}", outputs: {x: x}}
    """
CURRENT = ".hpckit/flow.default/steps"

TRAIN = """
    import os, pathlib

    def train(epochs, out, ctx):
        log = ctx.checkpoint_dir / "epochs"
        first = len(log.read_text()) if log.exists() else 0
        for epoch in range(first, epochs):
            if epoch == 9 and BROKEN:
                raise ValueError("a bug at epoch 9")
            with log.open("a") as file, open(out, "a") as curve:
                file.write(".")
                curve.write(f"{epoch}\\n")
        return first
    """
TRAINING = """
    params: {epochs: 10}
    steps:
      train:
        call: lib:train
        args: {epochs: "{{ epochs }}", out: "{{ outputs.curve }}"}
        outputs: {curve: curve.txt}
        checkpoint: {keep: KEEP}
    """


def chain(word, keep=""):
    return CHAIN.replace("WORD", word).replace("KEEP", keep and f", keep: {keep}")


def kept(project, step="a"):
    return sorted(line.split()[0] for line in project.sh(f"cat .hpckit/*/attempts/{step}/*/x").stdout.splitlines())


@pytest.mark.slow_on_cluster
def test_a_typo_leaves_the_result_and_undoing_it_needs_no_job(project):
    project.finish(chain("one"))
    good = project.read(f"{CURRENT}/b/x")
    project.write("flow.yaml", chain("one").replace("echo one", "ehco one"))
    assert "replaces 1 result, only after" in project.hpckit("plan", "flow.yaml").stdout
    status = project.finish(check=1)
    assert (states(status, "a"), states(status, "b")) == (["failed"], ["blocked"])
    assert project.read(f"{CURRENT}/a/x") == project.read(f"{CURRENT}/b/x") == good
    assert project.read(only(status, "a")["outputs"]["x"]) == ""

    project.write("flow.yaml", chain("one"))
    assert [step["jobs"] for step in project.json("plan", "flow.yaml")["steps"].values()] == [[], []]
    assert project.read(only(project.finish(), "b")["outputs"]["x"]) == good
    assert project.lines("ran") == ["a", "b", "a"]


def test_undoing_an_edit_that_succeeded_brings_back_the_task_and_its_children(local):
    local.finish(chain("one"))
    first = local.read(f"{CURRENT}/b/x")
    local.finish(chain("two"))
    assert local.read(f"{CURRENT}/b/x").startswith("two")
    local.write("flow.yaml", chain("one"))
    assert [step["restored"] for step in local.json("plan", "flow.yaml")["steps"].values()] == [1, 1]
    local.finish()
    assert local.read(f"{CURRENT}/a/x") == local.read(f"{CURRENT}/b/x") == first
    # The result that was current last is the one that stays, although it is the oldest.
    local.write("flow.yaml", chain("three"))
    assert local.json("plan", "flow.yaml")["steps"]["a"]["deleted"] == 1
    local.finish()
    assert kept(local) == ["one", "three"] and len(local.lines("ran")) == 6


@pytest.mark.parametrize(("keep", "left"), [("0", ["w3"]), ("2", ["w1", "w2", "w3"])])
def test_keep_says_how_many_replaced_results_stay_and_clean_frees_them(local, keep, left):
    for number in range(4):
        local.finish(chain(f"w{number}", keep))
    assert kept(local) == left
    local.finish(chain("w4", keep).replace("echo a", "exit 1; echo a"), check=1)
    assert local.json("clean", "--replaced")[0]["bytes"] == 0 and kept(local) == left
    local.finish(chain("w3", keep))
    (would,) = local.json("clean", "--replaced", "--dry-run")
    assert kept(local) == left and local.json("clean", "--replaced") == [would] and would["bytes"] > 0
    assert kept(local) == kept(local, "b") == ["w3"] and local.json("status")["state"] == "succeeded"


def test_the_replaced_result_is_deleted_with_nobody_logged_in(mini):
    mini.finish(chain("one", "0"))
    mini.write("flow.yaml", chain("two", "0"))
    mini.hpckit("submit", "flow.yaml")
    assert mini.unattended()["state"] == "succeeded" and kept(mini) == ["two"]


def test_a_task_whose_effect_lies_elsewhere_runs_again_when_an_edit_is_undone(local):
    for word in ("one", "two", "one"):
        local.finish(f"steps: {{a: {{run: 'echo {word} > setting'}}}}")
        assert local.lines("setting") == [word]


@pytest.mark.slow_on_cluster
def test_a_parent_that_ran_again_makes_every_descendant_run(project):
    flow = chain("one") + "  c: {run: 'echo c >> ran', after: b}\n      other: {run: 'echo other >> ran'}"
    project.sh(f"rm '{only(project.finish(flow), 'a')['outputs']['x']}' ran")
    project.finish()
    assert project.lines("ran") == ["a", "b", "c"]
    assert project.read(f"{CURRENT}/a/x") == project.read(f"{CURRENT}/b/x")


def test_only_the_children_of_the_task_that_ran_again_follow_it(local):
    status = local.finish("""
        steps:
          a: {sweep: {i: [0, 1]}, run: "echo $RANDOM > {{ outputs.x }}", outputs: {x: x}}
          b: {each: a, run: "echo b{{ i }} >> ran; cp {{ steps.a.x }} {{ outputs.x }}", outputs: {x: x}}
          all: {run: "echo all >> ran; cat {{ steps.b.x }}"}
        """)
    local.sh(f": > '{status['steps']['a']['tasks'][1]['outputs']['x']}'; rm ran")
    assert local.json("plan", "flow.yaml")["steps"]["a"]["reasons"] == {"its output x is empty now": 1}
    local.finish()
    assert local.lines("ran") == ["b1", "all"]


def test_a_step_may_gain_and_lose_a_sweep(local):
    plain = "steps: {a: {run: 'echo $RANDOM > {{ outputs.x }}', outputs: {x: x}}}"
    local.finish(plain)
    first = local.read(f"{CURRENT}/a/x")
    local.finish(plain.replace("outputs: {x", "sweep: {i: [1]}, outputs: {x"))
    assert local.sh(f"ls {CURRENT}/a").stdout == "i=1\n"
    local.finish(plain)
    assert local.sh(f"ls {CURRENT}/a").stdout == "x\n" and local.read(f"{CURRENT}/a/x") == first


@pytest.mark.parametrize(
    ("before", "after", "reason"),
    [
        ("version: 1", "version: 2", "its version changed"),
        ("inputs: {p: one, q: two}", "inputs: {p: two, q: one}", "its command changed"),
        ("env: {A: '{{ run.label }}'}", "env: {A: '{{ run.date }}'}", "its software and its due time changed"),
        ("resources: {memory: 1G}", "resources: {memory: 2G, gpus: 1}, retries: 3, keep: 2", None),
    ],
)
def test_what_counts_in_a_recipe(local, before, after, reason):
    local.sh("echo 1 > one; echo 2 > two")
    local.finish(f"steps: {{a: {{run: 'true', {before}}}}}")
    local.write("flow.yaml", f"steps: {{a: {{run: 'true', {after}}}}}")
    assert list(local.json("plan", "flow.yaml")["steps"]["a"]["reasons"]) == ([reason] if reason else [])


def test_a_new_image_under_the_same_name_is_a_change(local):
    local.write("site.yaml", "container_command: [sh, -c, 'shift; exec \"$@\"', sh]")
    local.write("tools.sif", "one")
    local.finish("steps: {a: {run: 'true', container: tools.sif}}", "--site", "site.yaml")
    local.write("tools.sif", "two")
    assert local.json("plan", "flow.yaml", "--site", "site.yaml")["steps"]["a"]["reasons"] == {"an input changed": 1}


def test_a_column_that_no_step_uses_reruns_nothing_and_a_column_of_tokens_is_data(local):
    local.write("rows.csv", "token,n\ncat,1\ndog,1\n")
    local.finish("steps: {a: {sweep: rows.csv, run: 'echo {{ token }} >> ran'}, b: {each: a, run: 'echo b >> ran'}}")
    local.sh("rm ran")
    local.write("rows.csv", "note,token,n\nfirst,cat,1\nsecond,dog,1\n")
    assert local.finish()["steps"]["b"]["tasks"][1]["params"] == {"note": "second", "token": "dog", "n": 1}
    local.write("rows.csv", "note,token,n\nedited,dog,2\nfirst,cat,1\n")
    local.finish()
    assert not local.exists("ran")
    local.write("rows.csv", "note,token,n\nfirst,cat,1\nsecond,fox,1\n")
    local.finish()
    assert local.lines("ran") == ["fox", "b"]


@pytest.mark.parametrize("site", [(), ("--site", "../site.yaml")])
def test_a_renamed_project_keeps_its_results(local, site):
    local.write("site.yaml", "run_root: runs")
    local.write("old/data.txt", "one")
    local.write("old/lib.py", "def count(path):\n    open('ran', 'a').write('call')\n    return len(open(path).read())")
    local.write(
        "old/flow.yaml",
        """
        params: {data: {type: path, default: data.txt}}
        steps:
          a: {run: "echo a >> ran; cp {{ inputs.data }} {{ outputs.x }}", inputs: {data: "{{ data }}"}, outputs: {x: x}}
          b: {call: "lib:count", args: {path: "{{ steps.a.x }}"}}
        """,
    )
    submit = local.line_for("submit", "flow.yaml", *site)
    local.sh(f"cd old && {submit} && rm ran && cd .. && mv old new && cd new && {submit}")
    assert not local.exists("new/ran") and local.sh("cat $(find . -path '*/steps/a')/x").stdout == "one"


@pytest.mark.slow_on_cluster
def test_a_fix_sets_the_checkpoint_aside_and_resume_goes_on_from_it(project):
    project.write("lib.py", TRAIN.replace("BROKEN", "True"))
    project.finish(TRAINING.replace("KEEP", "false"), check=1)
    project.write("lib.py", TRAIN.replace("BROKEN", "False"))
    assert "`--resume train`" in project.json("plan", "flow.yaml")["notes"][0]
    task = only(project.finish(None, "--resume", "train"), "train")
    assert task["value"] == 9 and project.lines(task["outputs"]["curve"]) == [str(epoch) for epoch in range(10)]
    for words in ((), ("--resume", "train")):
        assert project.json("plan", "flow.yaml", *words)["steps"]["train"]["jobs"] == []
    assert project.sh("cat .hpckit/*/checkpoints/train/*/epochs").stdout == "." * 9
    project.hpckit("clean", "--replaced")
    assert project.sh("find .hpckit -name epochs").stdout == ""


def test_an_edit_starts_anew_and_undoing_it_goes_on_in_the_same_folder(local):
    local.write("lib.py", broken := TRAIN.replace("BROKEN", "not os.path.exists('mended')"))
    first = only(local.finish(TRAINING.replace("KEEP", "false"), check=1), "train")["outputs"]["curve"]
    local.write("lib.py", TRAIN.replace("BROKEN", "False"))
    assert only(local.finish(), "train")["value"] == 0
    local.write("lib.py", broken)
    local.sh("touch mended")
    task = only(local.finish(), "train")
    assert task["value"] == 9 and local.sh(f"realpath '{task['outputs']['curve']}'").stdout == f"{first}\n"


def test_resume_replaces_a_task_that_has_begun_anew(local):
    body = "echo WORD >> {{ task.checkpoint }}/c; cat {{ task.checkpoint }}/c > seen; "
    flow = "steps: {a: {checkpoint: true, run: '" + body + "END'}}"
    local.finish(flow.replace("WORD", "old").replace("END", "false"), check=1)
    local.write("flow.yaml", flow.replace("WORD", "new").replace("END", "grep old seen || sleep 600"))
    with local.spawn(local.line_for("submit", "flow.yaml")):
        until(lambda: local.lines("seen") == ["new"], "the start from the beginning")
        local.finish(None, "--resume", "a")
    assert local.lines("seen") == ["old", "new"]


def test_a_kept_checkpoint_lets_a_finished_run_be_extended(local):
    local.write("lib.py", TRAIN.replace("BROKEN", "False"))
    first = local.finish(TRAINING.replace("KEEP", "true"))
    label = first["run"].removeprefix("flow.")
    longer = ("-p", "epochs=15", "--resume", "train")
    assert f"add --label {label}" in local.hpckit("submit", "flow.yaml", *longer, check=2).stderr
    task = only(local.finish(None, *longer, "--label", label), "train")
    assert task["value"] == 10 and len(local.lines(task["outputs"]["curve"])) == 15
    assert len(local.lines(only(local.finish(), "train")["outputs"]["curve"])) == 10
    # What went on from a checkpoint is not what 15 epochs from the start give.
    assert local.json("plan", "flow.yaml", "-p", "epochs=15", "--reuse")["steps"]["train"]["reused"] == []


def test_a_checkpoint_that_is_purged_before_it_is_resumed_fails_the_task_and_submit_starts_anew(local):
    flow = (
        "steps: {first: {run: 'FIRST'}, a: {after: first, checkpoint: true, run: 'touch {{ task.checkpoint }}/c; END'}}"
    )
    local.finish(flow.replace("FIRST", "true").replace("END", "false"), check=1)
    flow = flow.replace("FIRST", "rm -r {{ run.dir }}/checkpoints").replace("END", "true")
    assert "to resume from is gone" in only(local.finish(flow, "--resume", "a", check=1), "a")["message"]
    assert local.finish()["state"] == "succeeded"


def test_resume_goes_on_from_the_result_that_was_current_and_asks_after_a_false_start(local):
    body = "echo WORD >> {{ task.checkpoint }}/c; cp {{ task.checkpoint }}/c seen; cp seen {{ outputs.x }}; test ! -e slow || sleep 600"
    flow = "steps: {a: {checkpoint: {keep: true}, keep: 5, outputs: {x: x}, run: '" + body + "'}}"
    for word in ("good", "bad", "good"):
        local.finish(flow.replace("WORD", word))
    assert only(local.finish(flow.replace("WORD", "longer"), "--resume", "a"), "a")["resumed_from"] == "a@1"
    assert local.lines("seen") == ["good", "longer"]
    assert "so it is not reused" in local.json("plan", "flow.yaml", "--reuse", "--label", "other")["notes"][0]

    local.write("flow.yaml", flow.replace("WORD", "mistake"))
    with local.spawn("touch slow; " + local.line_for("submit", "flow.yaml")):
        until(lambda: local.lines("seen") == ["mistake"], "the false start")
        local.hpckit("cancel")
    local.sh("rm slow")
    local.write("flow.yaml", flow.replace("WORD", "longest"))
    error = local.hpckit("submit", "flow.yaml", "--resume", "a", check=2).stderr
    assert "a@4 (cancelled" in error and "a@3 (succeeded" in error and "a@1" not in error
    assert "a@9 has no checkpoint" in local.hpckit("submit", "flow.yaml", "--resume", "a@9", check=2).stderr
    local.finish(None, "--resume", "a@3")
    assert local.lines("seen") == ["good", "longer", "longest"]


def test_resume_with_nothing_to_go_on_from_is_refused(local):
    local.write("flow.yaml", "steps: {train: {run: 'true', checkpoint: true}}")
    assert "has no checkpoint" in local.hpckit("submit", "flow.yaml", "--resume", "train", check=2).stderr
    assert "Did you mean 'train'?" in local.hpckit("submit", "flow.yaml", "--resume", "trian", check=2).stderr
    assert not local.exists(".hpckit")


@pytest.mark.parametrize("keys", ["", ", launch: ranks, resources: {processes: 1}"])
def test_files_that_a_call_leaves_open_are_written_out_as_python_would(local, keys):
    local.write(
        "lib.py",
        """
        import ctypes

        files = {}

        def table(text, from_c):
            files["text"] = open(text, "w")
            files["text"].write("row\\n" * 100)
            libc = ctypes.CDLL(None)
            libc.fopen.restype = ctypes.c_void_p
            libc.fputs(b"row\\n", ctypes.c_void_p(libc.fopen(from_c.encode(), b"w")))
        """,
    )
    step = "call: 'lib:table', args: {text: '{{ outputs.t }}', from_c: '{{ outputs.c }}'}, outputs: {t: t, c: c}"
    outputs = only(local.finish(f"steps: {{a: {{{step}{keys}}}}}"), "a")["outputs"]
    assert (len(local.lines(outputs["t"])), local.lines(outputs["c"])) == (100, ["row"])


def test_a_large_value_reaches_children_and_is_made_again_when_it_is_purged(local):
    local.write("lib.py", "def many():\n    return list(range(5000))\ndef count(items):\n    return len(items)")
    status = local.finish(
        "steps: {a: {call: 'lib:many'}, b: {call: 'lib:count', args: {items: '{{ steps.a.value }}'}}}"
    )
    assert (only(status, "a")["value"][-1], only(status, "b")["value"]) == (4999, 5000)
    local.sh(f"rm {CURRENT}/a/.hpckit-value.json")
    assert local.json("plan", "flow.yaml")["steps"]["a"]["reasons"] == {"its value is gone": 1}


def test_a_plan_from_before_a_cancel_does_not_undo_it(local):
    local.write("flow.yaml", "steps: {a: {run: 'echo >> ran; sleep 600'}}")
    with local.spawn(local.line_for("submit", "flow.yaml")):
        until(lambda: local.lines("ran"), "the task")
        said, state = local.python("""
            import json, hpckit

            plan = hpckit.plan("flow.yaml", local=True)
            hpckit.open_run().cancel()
            try:
                hpckit.submit(plan)
            except hpckit.HpckitError as error:
                print(json.dumps([error.cause, hpckit.open_run().state]))
            """)
    assert "cancelled after this plan was made" in said and state == "cancelled" and len(local.lines("ran")) == 1


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP])
def test_a_signal_to_a_local_run_stops_its_tasks(local, number):
    local.write("flow.yaml", "steps: {a: {run: 'echo $$ > pid; sleep 600'}}")
    with local.spawn("exec env --default-signal " + local.line_for("submit", "flow.yaml")) as submit:
        until(lambda: local.lines("pid"), "the task")
        submit.send_signal(number)
        assert submit.wait(30) == 128 + number
    local.sh("kill -0 $(cat pid)", check=1)


def test_a_job_does_not_bring_back_the_folder_of_a_project_that_was_renamed(local):
    local.write(
        "old/lib.py",
        """
        import os, time

        def main(ctx):
            open("pid", "w").write(str(os.getppid()))
            while not os.path.exists("go"):
                time.sleep(0.05)
            return str(ctx.directory)
        """,
    )
    local.write("old/flow.yaml", "steps: {a: {call: 'lib:main'}}")
    with local.spawn(f"cd old && {local.line_for('submit', 'flow.yaml')}") as submit:
        until(lambda: local.lines("old/pid"), "the task")
        local.sh("mv old new && touch new/go")
        assert submit.wait(60) == 1
    assert not local.exists("old")
    local.sh(f"cd new && {local.line_for('submit', 'flow.yaml', '--retry')}")


def test_clean_says_that_a_bare_number_is_minutes_and_asks_at_a_terminal(local):
    local.finish("steps: {a: {run: 'true'}}")
    at_terminal = """python -c 'import pty; pty.spawn(["hpckit", "clean", "--older-than", "0"])'"""
    asked = local.sh(at_terminal, stdin=b"n\n").stdout
    assert "means 0 minutes; for days, write 0d" in asked and "Clean 1 run?" in asked and local.json("runs")
    assert "means 0 minutes" in local.hpckit("clean", "--older-than", "0").stderr and local.json("runs") == []


def test_a_new_column_that_only_a_child_uses_spares_the_parent(local):
    flow = "steps: {a: {sweep: rows.csv, run: 'echo a{{ x }} >> ran'}, b: {each: a, run: 'echo b COLOUR >> ran'}}"
    local.write("rows.csv", "x\n1\n")
    local.finish(flow.replace("COLOUR", ""))
    local.write("rows.csv", "x,colour\n1,red\n")
    local.finish(flow.replace("COLOUR", "{{ colour }}"))
    assert local.lines("ran") == ["a1", "b", "b red"]


def test_a_link_that_was_removed_is_put_back_with_a_note(local):
    local.finish(chain("one"))
    local.sh(f"rm {CURRENT}/a")
    assert "steps/a lacks a link" in local.hpckit("submit", "flow.yaml").stderr
    assert local.read(f"{CURRENT}/a/x").startswith("one") and local.lines("ran") == ["a", "b"]
