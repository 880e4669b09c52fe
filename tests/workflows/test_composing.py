"""Runs of workflows that have `defaults`, or use other workflows."""

from tests.harness import only, states

SCALE = """\
params:
  data: {type: path}
  factor: 2
  note: none
steps:
  scale:
    inputs: {data: "{{ data }}"}
    run: bash scale.sh {{ inputs.data }} {{ factor }} > {{ outputs.out }}
    outputs: {out: out.txt}
  read:
    call: reader:read
    args: {path: "{{ steps.scale.out }}", note: "{{ note }}"}
"""


def write_library(local):
    local.write("lib/scale.yaml", SCALE)
    local.write("lib/scale.sh", 'echo $(($(cat "$1") * $2))')
    local.write("lib/reader.py", "def read(path, note):\n    return [int(open(path).read()), note]")
    local.write("five.txt", "5")


def output(local, status, step):
    return local.read(only(status, step)["outputs"]["out"])


def test_a_used_file_runs_in_its_own_folder_on_what_it_is_given(local):
    write_library(local)
    status = local.finish("""
        params: {who: "it's $me"}
        steps:
          seven: {run: "echo 7 > {{ outputs.out }}", outputs: {out: o}}
          made: {use: lib/scale.yaml, with: {data: "{{ steps.seven.out }}", note: "by {{ who }}"}}
          given: {use: lib/scale.yaml, with: {data: five.txt, factor: 3}}
          both:
            run: echo {{ steps.made.read.value }} {{ steps.given.read.value }} > {{ outputs.out }}
            outputs: {out: o}
    """)
    assert set(status["steps"]) == {"seven", "made.scale", "made.read", "given.scale", "given.read", "both"}
    assert output(local, status, "both") == "14 by it's $me 15 none\n"


def test_an_edit_of_with_keeps_the_run_and_repeats_only_what_uses_it(local):
    write_library(local)
    flow = "steps: {u: {use: lib/scale.yaml, with: {data: five.txt, note: first}}}"
    local.finish(flow)
    local.write("flow.yaml", flow.replace("first", "second"))
    reasons = "import hpckit, json; print(json.dumps(hpckit.plan('flow.yaml', local=True).reasons))"
    assert [step for step, why in local.python(reasons).items() if why] == ["u.read"]


def test_a_sweep_repeats_the_whole_file_and_keeps_its_values_apart(local):
    write_library(local)
    status = local.finish("""
        steps:
          u: {use: lib/scale.yaml, sweep: {n: [2, 3]}, with: {data: five.txt, factor: "{{ n }}"}}
          all: {run: "echo {{ steps.u.read.value | json }} > {{ outputs.out }}", outputs: {out: o}}
    """)
    assert output(local, status, "all") == '[[10,"none"],[15,"none"]]\n'


def test_when_skips_the_whole_file(local):
    write_library(local)
    status = local.finish("steps: {u: {use: lib/scale.yaml, when: false, with: {data: five.txt}}}")
    assert [states(status, step) for step in ("u.scale", "u.read")] == [["skipped"], ["skipped"]]


def test_a_template_of_a_used_file_is_filled_with_its_params(local):
    local.write("lib/run.cfg", "rate = {{ rate }}\n")
    step = "{inputs: {cfg: {template: run.cfg}}, run: 'cp {{ inputs.cfg }} {{ outputs.out }}', outputs: {out: o}}"
    local.write("lib/inner.yaml", f"params: {{rate: 1}}\nsteps: {{a: {step}}}")
    status = local.finish("params: {rate: 9}\nsteps: {u: {use: lib/inner.yaml, with: {rate: 4}}}")
    assert output(local, status, "u.a") == "rate = 4\n"


def test_a_password_under_with_reaches_the_task_and_no_record(local):
    step = "{run: 'printf %s {{ password }} | wc -c > {{ outputs.out }}', outputs: {out: o}}"
    local.write("inner.yaml", f"params: {{password: {{type: str}}}}\nsteps: {{a: {step}}}")
    status = local.finish("steps: {u: {use: inner.yaml, with: {password: opensesame}}}")
    assert output(local, status, "u.a") == "10\n"
    assert local.sh("grep -rl opensesame .hpckit", check=None).stdout == ""


def test_a_python_file_s_function_runs_beside_a_used_file(local):
    write_library(local)
    local.write(
        "flow.py",
        """
        from hpckit import Step, Workflow

        def first(values, out):
            open(out, "w").write(str(values[0]))

        args = {"values": "{{ steps.u.read.value }}", "out": "{{ outputs.out }}"}
        steps = {
            "u": Step(use="lib/scale.yaml", with_={"data": "five.txt"}),
            "first": Step(call=first, args=args, outputs={"out": "o"}),
        }
        workflow = Workflow("flow", steps, defaults=Step(workdir="task"))
        """,
    )
    assert output(local, local.json("submit", "flow.py"), "first") == "10"


def test_plan_names_the_line_of_the_used_file_or_of_the_default(local):
    local.write("lib/inner.yaml", "steps:\n  a:\n    run: x\n    resources: {time: soon}")
    local.write("flow.yaml", "steps: {u: {use: lib/inner.yaml}}")
    assert "inner.yaml:4: steps.a.resources.time" in local.hpckit("plan", "flow.yaml", check=2).stderr
    local.write("flow.yaml", "defaults:\n  resources: {time: soon}\nsteps: {a: {run: x}}")
    assert "flow.yaml:2: defaults.resources.time" in local.hpckit("plan", "flow.yaml", check=2).stderr
