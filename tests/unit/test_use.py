"""A step with `use` becomes ordinary steps, which mean what they meant in their own file."""

import subprocess
from dataclasses import replace

import pytest

import hpckit
from hpckit import Param, Resources, Step, Workflow
from hpckit.model.params import resolve_params
from hpckit.model.shell import fill_command
from hpckit.model.template import fill

FIT = """\
params:
  data: {type: path}
  rate: 0.1
  title: untitled
  tags: [a]
  config: {type: path, default: fit.cfg}
steps:
  train:
    run: printf '%s\\n' {{ data }} {{ rate }} {{ title }} "{{ tags }}"
    outputs: {model: m}
  score:
    call: lib:score
    args: {model: "{{ steps.train.model }}", rate: "{{ rate }}", config: "{{ config }}", tags: "{{ tags }}"}
"""


@pytest.fixture
def load(tmp_path, monkeypatch):
    """Loads flow.yaml. Each keyword is a file in lib/."""
    (tmp_path / "lib").mkdir()
    monkeypatch.chdir("/")

    def load(text, **files):
        for name, content in {"fit": FIT, **files}.items():
            (tmp_path / f"lib/{name}.yaml").write_text(content)
        (tmp_path / "flow.yaml").write_text(text)
        return hpckit.load(tmp_path / "flow.yaml")

    return load


def lookup(flow, **more):
    """A reference stands for itself."""
    values = resolve_params({**flow.params, **flow.bound_params}, {}, flow.directory, flow.where) | more
    return lambda name: f"<{name}>" if name.startswith("steps.") else values[name]


def printed(flow, step, **more):
    script = fill_command(flow.steps[step].run, lookup(flow, **more))
    return subprocess.run(["bash", "-c", script], capture_output=True, text=True, check=True).stdout.splitlines()


def test_its_steps_get_its_name_its_values_and_their_own_place(load, tmp_path):
    flow = load("""\
steps:
  first: {run: x}
  fit: {use: lib/fit.yaml, with: {data: d.csv, rate: 2, title: 1.10}, after: first}
  last: {run: x, after: fit}
""")
    assert list(flow.steps) == ["first", "fit.train", "fit.score", "last"]
    assert [step.after for step in flow.steps.values()] == [(), ("first",), ("first",), ("fit.train", "fit.score")]
    args = fill(flow.steps["fit.score"].args, lookup(flow))
    assert args == {"model": "<steps.fit.train.model>", "rate": 2, "config": f"{tmp_path}/lib/fit.cfg", "tags": ["a"]}
    assert isinstance(args["rate"], float)
    assert printed(flow, "fit.train")[::2] == [f"{tmp_path}/d.csv", "1.10"]
    assert flow.params == {}
    for own in (flow, replace(flow, reuse=True)):
        assert (own.directory_of("fit.score"), own.directory_of("last")) == (tmp_path / "lib", tmp_path)
        assert str(own.where_of("fit.score") / "call") == f"{tmp_path}/lib/fit.yaml:12: steps.score.call"
        assert str(own.where_of("fit.score") / "after") == f"{tmp_path}/flow.yaml:3: steps.fit.after"
        assert (own.steps, own.bound_params) == (flow.steps, flow.bound_params)


def test_a_value_stays_text_in_a_command_whatever_it_is_made_of(load, tmp_path):
    flow = load("""\
params: {who: "a  b", rate: 3}
steps:
  prep: {run: x, outputs: {out: o}}
  fit:
    use: lib/fit.yaml
    with:
      data: "in put/{{ rate }}.csv"
      rate: "{{ rate }}"
      title: "it's $(exit 1); {{ who }} {{ '{{' }}"
      tags: ["x y", "{{ steps.prep.out }}", 7]
""")
    words = [f"{tmp_path}/in put/3.csv", "3", "it's $(exit 1); a  b {{", "x y", "<steps.prep.out>", "7"]
    assert printed(flow, "fit.train") == words
    assert fill(flow.steps["fit.score"].args, lookup(flow))["tags"] == ["x y", "<steps.prep.out>", 7]


def test_workflows_nest_and_a_template_is_rewritten_through_them_all(load, tmp_path):
    flow = load(
        "steps: {top: {use: lib/middle.yaml, with: {speed: 5}}, last: {run: x, after: top.fit}}",
        middle="params: {speed: 1.0}\nsteps: {fit: {use: fit.yaml, with: {data: d, rate: '{{ speed }}'}}, b: {run: x}}",
    )
    assert list(flow.steps) == ["top.fit.train", "top.fit.score", "top.b", "last"]
    assert flow.steps["last"].after == ("top.fit.train", "top.fit.score")
    text = "{{ rate }} {{ data }} {{ steps.train.model }} {{ '{{' }} {{ tags | json }}"
    filled = fill(flow.template_of("top.fit.score", text), lookup(flow))
    assert filled.split(" ", 1)[1] == f'{tmp_path}/lib/d <steps.top.fit.train.model> {{{{ ["a"]'
    assert float(filled.split()[0]) == 5
    assert flow.template_of("last", text) == text


def test_fields_and_filters_go_on_to_the_outer_placeholder(load):
    inner = "params: {best: {type: list}}\nsteps: {a: {run: 'x {{ best[0].lr }} {{ best | file }}'}}"
    flow = load("steps: {p: {call: 'a:b'}, u: {use: lib/i.yaml, with: {best: '{{ steps.p.value }}'}}}", i=inner)
    assert flow.steps["u.a"].run == "x {{ steps.p.value.0.lr }} {{ steps.p.value | file }}"


def test_a_swept_name_still_hides_an_inner_param(load, tmp_path):
    (tmp_path / "lib/rows.csv").write_text("n,m\n1,2\n")
    inner = """\
params: {n: [1, 2], k: 5}
steps:
  a: {sweep: {n: "{{ n }}"}, run: "echo {{ n }}"}
  b: {each: a, run: "echo {{ n }}"}
  c: {sweep: rows.csv, run: "echo {{ n }} {{ m }} {{ k }}"}
  d: {run: "echo {{ n }}"}
"""
    flow = load("steps: {u: {use: lib/i.yaml, with: {n: [8, 9]}}}", i=inner)
    assert fill(flow.steps["u.a"].sweep, lookup(flow)) == {"n": [8, 9]}
    assert [printed(flow, step, n=0, m=3) for step in flow.steps] == [["0"], ["0"], ["0 3 5"], ["8 9"]]
    assert flow.steps["u.b"].each == "u.a"


def test_an_input_that_is_given_another_step_s_output_becomes_a_reference(load):
    inner = """\
params: {data: {type: path}}
steps:
  a: {inputs: {d: "{{ data }}", e: e.txt}, run: "cat {{ inputs.d }} {{ inputs.e }}", scratch: [inputs.d]}
"""
    flow = load("steps: {p: {run: x, outputs: {o: o}}, u: {use: lib/i.yaml, with: {data: '{{ steps.p.o }}'}}}", i=inner)
    assert flow.steps["u.a"] == Step(
        run="cat {{ steps.p.o }} {{ inputs.e }}", inputs={"e": "e.txt"}, scratch=("steps.p.o",), after=("p",)
    )


GROUPS = """\
steps:
  one: {run: x}
  many: {sweep: {x: [1, 2], y: [3]}, run: x}
  next: {each: many, run: x}
  mean: {each: next, by: y, run: x}
"""


def shapes(flow):
    return {name: (step.sweep, step.each, step.by) for name, step in flow.steps.items() if name.startswith("u.")}


def test_a_sweep_repeats_every_inner_step(load):
    flow = load("steps: {u: {use: lib/i.yaml, sweep: {f: {glob: '*.gro'}}}}", i=GROUPS)
    assert shapes(flow) == {
        "u.one": ({"f": {"glob": "../*.gro"}}, None, None),
        "u.many": ({"f": {"glob": "../*.gro"}, "x": [1, 2], "y": [3]}, None, None),
        "u.next": (None, "u.many", None),
        "u.mean": (None, "u.next", ("f", "y")),
    }


def test_each_repeats_every_inner_step_and_may_name_a_later_use(load):
    flow = load(
        "steps: {u: {use: lib/i.yaml, each: v.a}, v: {use: lib/j.yaml, sweep: {T: [1, 2]}}}",
        i=GROUPS,
        j="steps: {a: {run: x}}",
    )
    assert shapes(flow) == {
        "u.one": (None, "v.a", None),
        "u.many": ({"x": [1, 2], "y": [3]}, "v.a", None),
        "u.next": (None, "u.many", None),
        "u.mean": (None, "u.next", ("T", "y")),
    }


def test_when_reaches_every_step_that_is_not_skipped_with_another(load):
    inner = "steps: {a: {call: 'a:b'}, b: {run: x, when: '{{ steps.a.value }}'}}"
    flow = load("params: {go: true}\nsteps: {u: {use: lib/i.yaml, when: '{{ go }}'}}", i=inner)
    assert [step.when for step in flow.steps.values()] == ["{{ go }}", "{{ steps.u.a.value }}"]


def test_a_used_file_keeps_its_own_settings_and_takes_the_account(load):
    flow = load(
        "defaults: {retries: 5, resources: {account: ours, time: 9h}}\nsteps: {u: {use: lib/i.yaml}}",
        i="reuse: true\ncode: [src]\ndefaults: {resources: {cpus: 2}}\nsteps: {a: {run: x}}",
    )
    assert flow.steps["u.a"] == Step(run="x", reuse=True, code=("src",), resources=Resources(cpus=2, account="ours"))
    assert str(flow.where_of("u.a") / "resources" / "cpus").endswith("i.yaml:3: defaults.resources.cpus")
    assert str(flow.where_of("u.a") / "resources" / "account").endswith("flow.yaml:1: defaults.resources.account")


def test_a_secret_is_read_as_its_file_declares_unless_it_is_given_another(load, tmp_path):
    flow = load(
        "params: {ours: {type: secret, env: T}}\nsteps: {u: {use: lib/i.yaml, with: {b: '{{ ours }}'}}}",
        i="params: {a: {type: secret, file: a.txt}, b: {type: secret, env: B}}\nsteps: {s: {run: 'x {{ a }} {{ b }}'}}",
    )
    assert flow.bound_params == {"u__a": Param("secret", file=f"{tmp_path}/lib/a.txt")}
    assert flow.steps["u.s"].run == "x {{ u__a }} {{ ours }}"


def test_python_uses_a_workflow_or_a_path(load, tmp_path):
    inner = Workflow("inner", {"a": Step(run="echo {{ n }}")}, {"n": 1}, directory=tmp_path / "lib")
    (tmp_path / "lib/i.yaml").write_text("steps: {a: {run: x}}")
    steps = {"u": Step(use=inner, with_={"n": 2}), "v": Step(use=inner), "w": Step(use=tmp_path / "lib/i.yaml")}
    flow = Workflow("outer", steps)
    assert [printed(flow, step) for step in ("u.a", "v.a")] == [["2"], ["1"]]
    assert {flow.directory_of(step) for step in flow.steps} == {tmp_path / "lib"}


def using(*keys):
    own = "".join(f"    {key}\n" for key in keys)
    return f"params: {{word: w}}\nsteps:\n  p: {{run: x, outputs: {{out: o}}}}\n  u:\n{own}"


def fit(values, *keys):
    return using("use: lib/fit.yaml", f"with: {{{values}}}", *keys)


@pytest.mark.parametrize(
    ("text", "place", "cause", "remedy"),
    [
        (using("use: lib/fitt.yaml"), "5: steps.u.use", "no such file", "'fit.yaml'"),
        (using("use: '{{ word }}'"), "5: steps.u.use", "cannot hold a placeholder", "Name the file"),
        (using("use: [a]"), "5: steps.u.use", "got ['a']", "path of a workflow file"),
        (using("use: flow.yaml"), "5: steps.u.use", "cycle: flow.yaml -> flow.yaml", "Move"),
        (using("use: lib/fit.yaml", "run: x"), "4: steps.u", "both run and use", "exactly one"),
        (using("run: x", "with: {a: 1}"), "6: steps.u.with", "only a step with `use`", "args"),
        (fit("data: d", "args: {a: 1}"), "7: steps.u.args", "takes no args", "`with`"),
        (fit("data: d", "retries: 1"), "7: steps.u.retries", "takes no retries", "from a param"),
        (fit("data: d", "by: x"), "7: steps.u.by", "groups", "`each`"),
        (fit(""), "6: steps.u.with", "'data' of fit has no default", "with: {data: VALUE}"),
        (fit("data: d, rat: 1"), "6: steps.u.with.rat", "no param 'rat'", "'rate'"),
        (fit("data: null"), "6: steps.u.with.data", "got nothing", "type path"),
        (fit("data: d, rate: fast"), "6: steps.u.with.rate", "got 'fast'", "a number"),
        (fit("data: d, rate: '{{ word }}'"), "6: steps.u.with.rate", "of type str", "type: float"),
        (fit("data: d, rate: '1{{ word }}'"), "6: steps.u.with.rate", "got", "one placeholder alone"),
        (fit("data: d, rate: '{{ r }}'", "sweep: {r: [1, a]}"), "7: steps.u.sweep.r.1", "got 'a'", "a number"),
        (fit("data: '{{ f }}'", "sweep: {f: [a.csv]}"), "6: steps.u.with.data", "folder of fit", "./{{ f }}"),
        (fit("data: '{{ wort }}'"), "6: steps.u.with.data", "not defined", "'word'"),
        (fit("data: '{{ task.dir }}'"), "6: steps.u.with.data", "cannot be used here", "a param"),
        (fit("data: '{{ steps.pp.out }}'"), "6: steps.u.with.data", "no step 'pp'", "'p'"),
        (fit("data: '{{ steps.p.ou }}'"), "6: steps.u.with.data", "no output 'ou'", "'out'"),
        (fit("data: '{{ steps }}'"), "6: steps.u.with.data", "not defined", ""),
        (fit("data: '{{ steps.u.train.model }}'"), "4: steps.u", "cycle: u -> u", "Remove"),
        (fit("data: d") + "  z: {run: x, each: u}", "7: steps.z.each", "a whole workflow", "u.train, u.score"),
        (fit("data: d").replace("word", "u__rate"), "4: steps.u", "'u__rate'", "Rename"),
        (using("use: lib/i.yaml", "sweep: {x: [1]}"), "4: steps.u", "'x' is swept both", "Rename"),
        (using("use: lib/i.yaml", "sweep: rows.csv"), "6: steps.u.sweep", "a table cannot be joined", "`each`"),
        (using("use: lib/j.yaml", "when: false"), "6: steps.u.when", "`when` of its own", "as a param"),
        (using("use: lib/j.yaml", "with: {key: abc}"), "6: steps.u.with.key", "never given", "type secret"),
        ("steps:\n  a.b: {run: x}", "2: steps.a.b", "got 'a.b'", "a name"),
    ],
)
def test_a_wrong_use_is_named_in_the_using_file(load, tmp_path, text, place, cause, remedy):
    with pytest.raises(hpckit.InputError) as caught:
        load(text, i=GROUPS, j="params: {key: {type: secret, env: K}}\nsteps: {a: {run: x, when: true}}")
    assert caught.value.place == f"{tmp_path}/flow.yaml:{place}"
    assert cause in caught.value.cause and remedy in caught.value.remedy


@pytest.mark.parametrize(
    ("step", "place", "cause"),
    [
        ("{run: 'x {{ word }}'}", "steps.a.run", "{{ word }} is not defined"),
        ("{run: x, after: p}", "steps.a.after", "there is no step 'p'"),
        ("{run: x, retrys: 1}", "steps.a.retrys", "unknown key"),
        ("{run: 'x {{ t }}', sweep: {word: [1]}}", "steps.a.run", "hides the {{ word }}"),
        ("{run: 'x {{ t | json }}'}", "steps.a.run", "a field or a filter"),
        ("{use: ../flow.yaml}", "steps.a.use", "cycle: flow.yaml -> i.yaml -> flow.yaml"),
    ],
)
def test_a_used_file_sees_nothing_of_the_using_one_and_is_named_for_its_errors(load, tmp_path, step, place, cause):
    with pytest.raises(hpckit.InputError) as caught:
        load(using("use: lib/i.yaml", "with: {t: 'a {{ word }}'}"), i=f"params: {{t: t}}\nsteps:\n  a: {step}")
    assert caught.value.place == f"{tmp_path}/lib/i.yaml:3: {place}"
    assert cause in caught.value.cause


def test_depth_and_width_have_limits(load, monkeypatch):
    chain = {f"f{n}": f"steps: {{a: {{use: f{n + 1}.yaml}}}}" for n in range(10)} | {"f10": "steps: {a: {run: x}}"}
    assert list(load("steps: {a: {use: lib/f1.yaml}}", **chain).steps) == [".".join("a" * 11)]
    with pytest.raises(hpckit.InputError, match="limit of 10 levels"):
        load("steps: {a: {use: lib/f0.yaml}}")
    with pytest.raises(hpckit.InputError, match="limit of 10 levels"):
        Workflow("w", {"a": Step(use=load("steps: {a: {use: lib/f1.yaml}}"))})
    monkeypatch.setattr("hpckit.model.flatten.MAX_STEPS", 7)
    with pytest.raises(hpckit.InputError, match="limit of 7 steps"):
        load("steps: {a: {use: lib/i.yaml}, b: {use: lib/i.yaml}}", i=GROUPS)
