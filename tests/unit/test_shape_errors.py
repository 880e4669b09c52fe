"""A mistake in a key that shapes a step is found by `plan`, with its place, its cause and a remedy."""

import pytest

import hpckit
from hpckit.model.errors import InputError
from hpckit.records.tasks import TaskSet

HEAD = """\
params: {n: 2, key: {type: secret, env: HOME}}
steps:
  a: {sweep: {x: [1, 2], cfg: [{lr: 1}]}, run: "echo {{ x }} {{ cfg.lr }} {{ outputs.o }} > {{ task.value }}", outputs: {o: o, t: t}, temporary: t}
  quiet: {run: "true"}
  b:
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "bad.tpl").write_text("fine\n{{ nn }}\n")
    (tmp_path / "secret.tpl").write_text("{{ key }}")
    (tmp_path / "fit.py").write_text("def fit(lr=0.1): pass")
    return tmp_path


def plan(folder, *lines):
    has_kind = any(line.startswith(("run:", "call:")) for line in lines)
    text = "".join(f"    {line}\n" for line in (*lines, *([] if has_kind else ["run: 'true'"])))
    (folder / "flow.yaml").write_text(HEAD + text)
    return hpckit.plan("flow.yaml", local=True)


@pytest.mark.parametrize(
    ("lines", "place", "words"),
    [
        (["by: x"], "6: steps.b.by", "under `each`"),
        (["each: a", "by: [xx]"], "7: steps.b.by", "Did you mean 'x'?"),
        (["each: a", "by: cfg", "run: echo {{ x }}"], "8: steps.b.run", "is not defined"),
        (["each: a", "sweep: {x: [3]}"], "7: steps.b.sweep", "swept already"),
        (["each: a", "run: echo {{ cfg.rate }}"], "7: steps.b.run", "has no field 'rate'"),
        (["run: echo {{ n.x }}"], "6: steps.b.run", "asks for 'x' of 2"),
        (["run: echo {{ n | upper }}"], "6: steps.b.run", "file or json"),
        (["run: echo {{ steps.quiet.value }}"], "6: steps.b.run", "write JSON to {{ task.value }}"),
        (["run: echo {{ task.round }}"], "6: steps.b.run", "Give it `repeat`"),
        (["sweep: {f: {glob: [a, b]}}"], "6: steps.b.sweep.f.glob", "one pattern"),
        (["sweep: {f: {globe: a}}"], "6: steps.b.sweep.f.globe", "Did you mean 'glob'?"),
        (["sweep: {f: '{{ m }}'}"], "6: steps.b.sweep.f", "is not a param"),
        (["sweep: {f: '{{ steps.c.value }}'}"], "6: steps.b.sweep.f", "no step 'c'"),
        (["sweep: '{{ steps.a.t }}'"], "6: steps.b.sweep", "is temporary"),
        (["sweep: {f: '{{ steps.a.value }}'}", "run: echo {{ g }}"], "7: steps.b.run", "is not defined"),
        (["sweep: {f: '{{ steps.a.value }}'}", "resources: {cpus: '{{ f }}'}"], "7: steps.b.resources.cpus", "cannot size"),
        (["sweep: {f: '{{ steps.a.value }}'}", "inputs: [gone.txt]"], "7: steps.b.inputs", "no such file"),
        (["sweep: {f: '{{ steps.a.value }}'}", "max_tasks: 999999"], "7: steps.b.max_tasks", "past the limit"),
        (["sweep: {f: [1, 2]}", "max_tasks: 1"], "7: steps.b.max_tasks", "may have 1"),
        (["sweep: [{f: 1}, {g: 2}]"], "6: steps.b.sweep", "the same names"),
        (["each: quiet", "sweep: {x: [3], cfg: [{lr: 1}]}", "run: echo {{ steps.a.o }}"], "5: steps.b", "no task of a has x=3"),
        (["tolerate: 120%"], "6: steps.b.tolerate", "a share such as 10%"),
        (["when: maybe"], "6: steps.b.when", "true or false"),
        (["when: '{{ n }} > 1'"], "6: steps.b.when", "holds no logic"),
        (["when: '{{ outputs.o }}'", "outputs: {o: o}"], "6: steps.b.when", "cannot be used here"),
        (["sweep: {f: [perhaps]}", "when: '{{ f }}'"], "7: steps.b.when", "true or false"),
        (["repeat: {until: done}"], "6: steps.b.repeat", "no bound"),
        (["repeat: {until: done, max: 3}"], "6: steps.b.repeat.until", "no value"),
        (["repeat: {until: 'x < 1', max: 3}"], "6: steps.b.repeat.until", "name of a field"),
        (["repeat: 0"], "6: steps.b.repeat", "from 1 to"),
        (["sweep: {LR: [1]}", "run: echo {{ lr }}"], "7: steps.b.run", "Did you mean 'LR'?"),
        (["max_running: 0"], "6: steps.b.max_running", "1 or more"),
        (["max_failures: many"], "6: steps.b.max_failures", "1 or more"),
        (["workdir: tasks"], "6: steps.b.workdir", "Did you mean 'task'?"),
        (["inputs: {d: {template: gone.tpl}}"], "6: steps.b.inputs.d.template", "no such file"),
        (["inputs: {d: {template: bad.tpl}}"], "bad.tpl:2", "{{ nn }} is not defined"),
        (["inputs: {d: {template: secret.tpl}}"], "secret.tpl:1", "is a secret"),
        (["temporary: o"], "6: steps.b.temporary", "no output 'o'"),
        (["temporary: o", "outputs: {o: d, p: d/f}"], "6: steps.b.temporary", "the output p too"),
        (["temporary: o", "outputs: {o: o}", "publish: {o: o}"], "6: steps.b.temporary", "published too"),
        (["publish: {p: x}", "outputs: {o: o}"], "6: steps.b.publish", "no output 'p'"),
        (["publish: {o: x}", "outputs: {o: o}", "each: a"], "6: steps.b.publish.o", "Put {{ x }} into the path"),
        (["publish: {o: x}", "outputs: {o: o}", "sweep: {f: '{{ steps.a.value }}'}"], "6: steps.b.publish.o", "Put {{ f }}"),
        (["publish: {o: 's3://b/k'}", "outputs: {o: o}"], "6: steps.b.publish.o", "hpckit:export"),
        (["publish: {o: .hpckit/x}", "outputs: {o: o}"], "6: steps.b.publish.o", "among the runs"),
        (["call: fit:fit", "sweep: {lr: [0.5, 0.9]}"], "steps.b.args", "every task would use its default"),
        (["sweep: {" + ", ".join(f"v{i}: [0, 1]" for i in range(2000)) + "}"], "6: steps.b.sweep", "past the limit"),
    ],
)  # fmt: skip
def test_a_mistake_is_refused_at_plan(folder, lines, place, words):
    with pytest.raises(InputError) as caught:
        plan(folder, *lines)
    assert place in caught.value.place and words in str(caught.value) and caught.value.remedy


def test_a_swept_name_that_nothing_uses_gets_a_note_and_a_count_of_replicas_gets_none(folder):
    assert plan(folder, "sweep: {lr: [0.5, 0.9], replica: {range: 2}}").notes == [
        "b: nothing uses the swept lr, which only labels the tasks"
    ]


def large(command):
    make = hpckit.Step(sweep={"i": range(200), "j": range(100)}, run="touch {{ outputs.o }}", outputs={"o": "o"})
    return hpckit.plan(hpckit.Workflow("w", {"make": make, "join": hpckit.Step(run=command)}), local=True)


def test_a_gather_that_is_too_long_for_a_command_line_is_refused():
    with pytest.raises(InputError, match=r"is 20,000 paths(.|\n)*steps.make.o \| file"):
        large("cat {{ steps.make.o }}")


@pytest.mark.parametrize(
    "command", ["xargs cat < {{ steps.make.o | file }}", "cd /; for f in {{ steps.make.o }}; do cat $f; done"]
)
def test_a_large_product_is_planned_without_listing_its_tasks(monkeypatch, command):
    listed = TaskSet._listed.func
    monkeypatch.setattr(TaskSet, "_listed", property(lambda tasks: listed(tasks) if len(tasks) < 9 else 1 / 0))
    assert "make: 20,000 tasks, 20,000 to run (new)" in str(large(command))


def test_a_command_that_is_not_told_where_to_write_gets_a_note(folder):
    (note,) = plan(folder, "run: solver", "outputs: {log: md.log}").notes
    assert note == "b: nothing tells it where to write md.log; `workdir: task` starts it in that folder"
    assert plan(folder, "run: solver", "outputs: {log: md.log}", "workdir: task").notes == []
