"""The editor's schema takes what hpckit takes, and describes every key."""

import jsonschema
import pytest

from hpckit.model.schema import workflow_schema
from hpckit.model.workflow import STEP_FIELDS
from hpckit.model.yamlfile import parse_yaml


def is_valid(text):
    return jsonschema.Draft7Validator(workflow_schema()).is_valid(parse_yaml(text, "flow.yaml")[0])


def test_it_is_a_schema_and_describes_every_step_key():
    jsonschema.Draft7Validator.check_schema(workflow_schema())
    keys = workflow_schema()["definitions"]["keys"]["properties"]
    assert [key for key in STEP_FIELDS if not keys[key].get("description")] == []


@pytest.mark.parametrize(
    ("key", "good", "bad"),
    [
        ("by", ["T", "[T, method]"], ["{T: 1}"]),
        ("tolerate", ["true", "3", "10%", "2.5%", "'{{ n }}'"], ["-1", "some", "0.5"]),
        ("when", ["false", "'{{ steps.a.value.go }}'"], ["x > 1", "[true]"]),
        ("repeat", ["3", "{max: 20}", "{until: done, max: '{{ n }}'}"], ["0", "{untill: done}", "often"]),
        ("max_tasks", ["50", "'{{ n }}'"], ["many", "0"]),
        ("max_running", ["4"], ["1.5"]),
        ("max_failures", ["2"], ["-1"]),
        ("workdir", ["task", "workflow", "null"], ["here"]),
        ("temporary", ["traj", "[traj]"], ["{traj: true}"]),
        ("publish", ["{plot: 'results/{{ T }}.png'}"], ["plot", "{plot: [a]}"]),
        ("inputs", ["a", "[a]", "{a: [b]}", "{a: {template: b}}"], ["{a: {templat: b}}", "{a: {}}"]),
        (
            "sweep",
            ["rows.csv", "'{{ steps.a.rows }}'", "{f: {glob: '*.gro'}, n: {range: [1, 4]}, x: '{{ xs }}', y: []}"],
            ["{f: {globb: a}}", "{f: {glob: a, range: 2}}", "{x: 1}", "[1]"],
        ),
    ],
)
def test_a_key_takes_its_forms_in_a_step_and_in_the_defaults(key, good, bad):
    for value in (*good, *bad):
        assert is_valid(f"steps: {{a: {{run: x, each: b, {key}: {value}}}}}") == (value in good), value
        assert is_valid(f"defaults: {{{key}: {value}}}\nsteps: {{a: {{run: x}}}}") == (value in good), value


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("steps: {a: {use: b.yaml, with: {n: 1}, after: c, sweep: {x: [1]}}}", True),
        ("steps: {a: {use: b.yaml, run: x}}", False),
        ("steps: {a: {use: b.yaml, retries: 1}}", False),
        ("steps: {a: {use: b.yaml, with_: {}}}", False),
        ("defaults: {call: 'a:b'}\nsteps: {a: {args: {n: 1}}}", True),
        ("defaults: {retries: 1}\nsteps: {a: {args: {n: 1}}}", False),
        ("defaults: {retrys: 1}\nsteps: {a: {run: x}}", False),
    ],
)
def test_a_step_does_one_thing(text, expected):
    assert is_valid(text) == expected
