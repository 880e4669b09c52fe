"""A run takes the identical results of the user's other runs, and only those."""

import pytest

from tests.harness import only

STUDY = """
    reuse: true
    params: {colour: red, gpus: 1, unused: 0}
    steps:
      simulate:
        sweep: {seed: [1, 2]}
        run: echo simulate >> ran; mkdir {{ outputs.data }}; echo {{ seed }} $RANDOM | tee {{ outputs.data }}/{a,b}
        outputs: {data: data}
        resources: {gpus: "{{ gpus }}"}
      mean:
        run: echo mean >> ran; for d in {{ steps.simulate.data }}; do cat "$d/a"; done > {{ outputs.x }}
        outputs: {x: x}
      plot:
        run: echo plot >> ran; { cat {{ steps.mean.x }}; echo {{ colour }}; } > {{ outputs.x }}
        outputs: {x: x}
    """


def hits(project, *words):
    steps = project.json("plan", "flow.yaml", *words)["steps"]
    return {name: [hit["index"] for hit in step["reused"]] for name, step in steps.items() if step["reused"]}


@pytest.mark.slow_on_cluster
def test_changing_a_plot_s_param_reruns_only_the_plot_and_either_run_may_be_cleaned(project):
    red = project.finish(STUDY)
    numbers = project.lines(only(red, "mean")["outputs"]["x"])
    project.sh("rm ran")
    shown = project.hpckit("plan", "flow.yaml", "-p", "colour=blue").stdout
    assert f"reuses seed=2 from {red['run']}" in shown and "reuse saves 3 tasks" in shown
    blue = project.finish(None, "-p", "colour=blue")
    assert project.lines("ran") == ["plot"] and only(blue, "mean")["reused_from"] == red["run"]
    project.hpckit("clean", red["run"])
    assert project.lines(only(blue, "plot")["outputs"]["x"]) == [*numbers, "blue"]
    # What was taken is offered in turn, whatever the resources and the params that no step uses.
    again = project.finish(None, "-p", "colour=blue", "-p", "gpus=2", "-p", "unused=1")
    assert project.lines("ran") == ["plot"] and project.lines(only(again, "mean")["outputs"]["x"]) == numbers


def test_plan_counts_the_gpu_hours_that_were_spent_and_reads_no_data(mini):
    mini.finish("steps: {a: {run: 'sleep 4; echo x > {{ outputs.x }}', outputs: {x: x}, resources: {gpus: 2}}}")
    mini.sh("chmod 0 .hpckit/*/steps/a/x")
    saved = mini.json("plan", "flow.yaml", "--label", "other", "--reuse")["gpu_hours_saved"]
    assert 2 * 4 / 3600 - 0.0005 <= saved < 2 * 20 / 3600


def test_reuse_is_asked_for_and_plan_points_it_out(local):
    local.finish(STUDY.replace("reuse: true", ""))
    plan = local.json("plan", "flow.yaml", "-p", "colour=blue")
    assert plan["steps"]["simulate"]["reasons"] == {"new": 2} and "--reuse would take 2" in plan["notes"][0]
    assert hits(local, "-p", "colour=blue", "--reuse") == {"simulate": [0, 1], "mean": [0]}
    local.write("flow.yaml", STUDY)
    assert hits(local, "-p", "colour=blue", "--no-reuse") == {}
    local.write("flow.yaml", STUDY.replace("  mean:", "  mean:\n        reuse: false"))
    assert hits(local, "--label", "other") == {"simulate": [0, 1]}


def test_the_names_of_steps_and_of_the_workflow_do_not_matter(local):
    local.finish(STUDY)
    local.write(
        "flow.yaml", "    name: other" + STUDY.replace(" simulate:", " md:").replace("steps.simulate", "steps.md")
    )
    assert hits(local) == {"md": [0, 1], "mean": [0], "plot": [0]}
    local.sh("rm ran; sed -i /name:/d flow.yaml")
    assert hits(local) == {"md": [0, 1]} and local.finish()["state"] == "succeeded" and not local.exists("ran")


@pytest.mark.parametrize("harm", ["rm b", "echo more >> b", "sed -i s/2/3/ b"])
def test_a_result_that_was_purged_or_edited_is_not_taken_nor_is_what_was_made_from_it(local, harm):
    folder = local.finish(STUDY)["steps"]["simulate"]["tasks"][1]["outputs"]["data"]
    local.sh(f"cd '{folder}' && {harm}")
    assert hits(local, "--label", "other") == {"simulate": [0]}


def test_a_consumer_that_edits_a_shared_result_does_not_spoil_the_other_run_unseen(local):
    flow = """
        reuse: true
        params: {command: cat}
        steps:
          a: {run: "echo one > {{ outputs.x }}", outputs: {x: x}}
          b: {run: "{{ command }} {{ steps.a.x }} <<< two"}
        """
    local.finish(flow)
    local.finish(None, "-p", "command=tee")
    reasons = local.json("plan", "flow.yaml")["steps"]["a"]["reasons"]
    assert reasons == {"its output x was changed after it was made": 1}
    assert local.read(only(local.finish(), "a")["outputs"]["x"]) == "one\n"


@pytest.mark.parametrize(
    "step",
    [
        "run: 'echo >> ran'",
        "run: 'echo {{ run.label }} > {{ outputs.x }}', outputs: {x: x}",
        "run: 'echo {{ run.dir }} > {{ outputs.x }}', outputs: {x: x}",
        "run: 'echo $HPCKIT_RUN_DIR > {{ outputs.x }}', outputs: {x: x}",
        "run: 'ln -s {{ steps.first.x }} {{ outputs.x }}', outputs: {x: x}",
        "call: 'os.path:abspath', args: {path: '{{ steps.first.x }}'}",
        "call: 'hpckit:export', args: {source: '{{ steps.first.x }}', destination: copy.txt, overwrite: true}",
    ],
)
def test_what_acts_elsewhere_or_leans_on_its_run_is_never_taken(local, step):
    local.finish(
        f"reuse: true\nsteps:\n  first: {{run: 'echo > {{{{ outputs.x }}}}', outputs: {{x: x}}}}\n  a: {{{step}}}"
    )
    assert hits(local, "--label", "other") == {"first": [0]}


def test_a_value_that_names_its_own_output_names_the_new_run_s(local):
    local.write("lib.py", "def main(out):\n    open(out, 'w').write('x')\n    return {'path': out}")
    first = local.finish("reuse: true\nsteps: {a: {call: 'lib:main', args: {out: '{{ outputs.x }}'}, outputs: {x: x}}}")
    task = only(local.finish(None, "--label", "other"), "a")
    local.hpckit("clean", first["run"])
    assert task["attempts"] == 0 and local.read(task["value"]["path"]) == "x"


def test_replicas_that_share_a_recipe_never_share_a_result(local):
    flow = "reuse: true\nsteps: {a: {sweep: rows.csv, run: 'echo $RANDOM$RANDOM > {{ outputs.x }}', outputs: {x: x}}}"
    local.write("rows.csv", "replica\n1\n2\n")
    local.finish(flow)
    local.write("rows.csv", "replica,note\n3,x\n2,y\n1,z\n1,again\n")
    assert hits(local, "--label", "other") == {"a": [1, 2]}
    tasks = local.finish(None, "--label", "other")["steps"]["a"]["tasks"]
    assert len({local.read(task["outputs"]["x"]) for task in tasks}) == 4


def test_large_inputs_that_look_alike_are_told_apart(local):
    local.sh("mkdir one two; truncate -s 70M one/data two/data; touch -r one/data two/data")
    step = "run: 'echo > {{ outputs.x }}', inputs: {data: '{{ data }}'}, outputs: {x: x}"
    local.finish(f"reuse: true\nparams: {{data: {{type: path}}}}\nsteps: {{a: {{{step}}}}}", "-p", "data=one/data")
    assert hits(local, "-p", "data=two/data") == {}
    assert hits(local, "-p", "data=one/data", "--label", "other") == {"a": [0]}


def test_where_hard_links_are_refused_the_files_are_copied(local):
    local.finish(STUDY)
    local.write(
        "nolinks/sitecustomize.py",
        "import errno, os\ndef refuse(*_, **__):\n    raise OSError(errno.EPERM, 'no')\nos.link = refuse",
    )
    local.sh(f"rm ran; PYTHONPATH=$PWD/nolinks {local.line_for('submit', 'flow.yaml', '--label', 'other')}")
    local.finish(None, "--label", "other")
    assert not local.exists("ran") and local.sh("stat -c %h .hpckit/flow.other/steps/plot/x").stdout == "1\n"


def test_another_user_s_results_are_not_taken(mini):
    mini.sh("mkdir -m 1777 runs")
    mini.profile(run_root=f"{mini.dir}/runs")
    mini.finish(STUDY)
    assert hits(mini, "--label", "other")
    mini.root("login", f"chown -R stranger '{mini.dir}'/runs/*")
    assert hits(mini, "--label", "other") == {}


def test_another_project_s_results_are_not_taken_unless_they_are_staged(local):
    local.write("site.yaml", "run_root: runs")
    local.sh("python -c 'import numpy; numpy.save(\"model\", [1, 2])'")
    for name in ("one", "two"):
        local.write(f"{name}/data.txt", name)
        local.write(f"{name}/lib.py", "def main():\n    return open('data' + '.txt').read()")
        local.write(f"{name}/flow.yaml", "reuse: true\nsteps: {a: {call: 'lib:main'}, s: {stage: ../model.npy}}")
        status = local.json("submit", f"{name}/flow.yaml", "--site", "site.yaml")
        assert only(status, "a")["value"] == name
    assert "reused_from" in only(status, "s")
