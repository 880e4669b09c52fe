"""`hpckit results`, `plan --graph`, and both in the report."""

import base64
import csv
import io
import re

import pytest

FLOW = """
steps:
  fit:
    sweep: {rate: [1e-3, 0.50, 3], state: ["=1+1"], net: [{depth: 2}]}
    call: lib:fit
    args: {rate: "{{ rate }}"}
  total: {after: fit, run: "echo 7 > {{ task.value }}"}
  plain: {run: "true"}
"""
LIB = """
def fit(rate):
    if rate == 0.5:
        return {"rate": 9, "score": {"top": float("nan")}, "@note": "a\\x1b[2J\\r,\\"b\\"", "curve": [1, 2]}
    return {"rate": rate, "score": {"top": -rate}, "score.top": "-x"}
"""
COLUMNS = ["step", "index", "state", "rate", "sweep.state", "net.depth", "value.rate", "score.top", "value.score.top"]
COLUMNS += ["@note", "curve"]
LATE = """
steps:
  md: {sweep: {T: [1, 2, 3]}, run: "echo {{ T }} > {{ task.value }}"}
  end: {run: "echo {{ steps.md.value }}; echo '{\\"go_\\": true, \\"best\\": [1]}' > {{ task.value }}"}
  refine:
    sweep: {start: "{{ steps.end.value.best }}"}
    max_tasks: 50
    repeat: {until: done, max: 20}
    run: echo '{"done":true,"text":"<script>"}' > {{ task.value }}; echo {{ start }}
  draw:
    when: "{{ steps.end.value.go_ }}"
    run: echo picture > {{ outputs.plot }}
    outputs: {plot: plot.png}
    publish: {plot: "results/<b>.png"}
"""


@pytest.fixture
def fitted(local):
    local.write("lib.py", LIB)
    local.finish(FLOW)
    return local


def test_rows_are_flat_and_have_the_same_columns_whatever_a_value_repeats(fitted):
    rows = fitted.json("results", "fit")
    assert [list(row) for row in rows] == [COLUMNS] * 3
    assert list(rows[0].values()) == ["fit", 0, "succeeded", 0.001, "=1+1", 2, 0.001, -0.001, "-x", None, None]
    assert [rows[1][key] for key in ("value.rate", "score.top", "curve")] == [9, None, [1, 2]]
    assert '"rate": 1e-3' in fitted.hpckit("results", "--json").stdout
    assert [(row["step"], row["value"]) for row in fitted.json("results")] == [*[("fit", None)] * 3, ("total", 7)]
    assert fitted.json("results", "flow", "plain") == [{"step": "plain", "index": 0, "state": "succeeded"}]

    def order(*keys):
        return [row["index"] for row in fitted.json("results", "fit", *(f"--sort={key}" for key in keys))]

    assert (order("score.top"), order("-score.top"), order("state", "-rate")) == ([2, 0, 1], [0, 2, 1], [2, 1, 0])
    assert "Did you mean 'score.top'?" in fitted.hpckit("results", "--sort", "scor.top", check=2).stderr
    assert "exclude each other" in fitted.hpckit("results", "--csv", "--json", check=2).stderr


def test_text_stays_text_and_pandas_loads_each_form(fitted):
    header, *rows = csv.reader(io.StringIO(fitted.hpckit("results", "fit", "--csv").stdout, newline=""))
    assert header == [column.replace("@", "'@") for column in COLUMNS]
    assert rows[0][3:] == ["1e-3", "'=1+1", "2", "0.001", "-0.001", "'-x", "", ""]
    assert rows[1][3] == "0.50" and rows[1][-2:] == ['a\x1b[2J\r,"b"', "[1, 2]"]
    assert 'a\\x1b[2J\\r,"b"' in fitted.hpckit("results").stdout
    fitted.sh("hpckit results fit --csv > r.csv; hpckit results fit --json > r.json")
    program = """
    import hpckit, json, pandas
    tables = pandas.read_csv("r.csv"), pandas.read_json("r.json"), pandas.DataFrame(hpckit.open_run().results("fit"))
    print(json.dumps([[table.shape, table["rate"].tolist(), table["score.top"].min()] for table in tables]))
    """
    assert fitted.python(program) == [[[3, 11], [0.001, 0.5, 3], -3]] * 3


def test_a_swept_credential_is_concealed_and_a_swept_token_is_data(local):
    local.finish("steps: {a: {sweep: {token: [cat], password: [hunter22]}, run: 'echo {{ token }} {{ password }}'}}")
    (row,) = local.json("results", "a")
    assert row["token"] == "cat" and row["password"].startswith("HPCKIT_SECRET_")
    assert local.json("show", "a")["command"] == f"echo cat {row['password']}"


def test_a_step_without_tasks_gives_no_rows(local):
    local.finish(
        "steps: {a: {run: 'echo [] > {{ task.value }}'}, b: {sweep: {n: '{{ steps.a.value }}'}, run: 'echo {{ n }}'}}"
    )
    done = local.hpckit("results", "b", "--json", "--sort", "n")
    assert (done.stdout, done.stderr) == ("[]\n", "b has no tasks: its sweep is empty\n")


def test_the_graph_has_sizes_late_sweeps_conditions_and_loops(local):
    local.write("flow.yaml", LATE)
    assert local.hpckit("plan", "flow.yaml", "--graph").stdout.splitlines() == [
        "flowchart TD",
        '    s0["md<br>3 tasks"]',
        '    s1["end<br>1 task"]',
        '    s2[["refine<br>up to 50 tasks"]]',
        '    s3["draw<br>1 task<br>when end.value.go#95;"]',
        "    s0 --> s1",
        '    s1 -.->|"sweep"| s2',
        '    s2 -->|"until done, up to 20 rounds"| s2',
        '    s1 -.->|"when"| s3',
    ]
    assert not local.exists(".hpckit")
    assert "printed alone" in local.hpckit("plan", "flow.yaml", "--graph", "--json", check=2).stderr


def test_the_report_has_the_graph_the_table_and_the_published_pictures(local):
    local.finish(LATE)
    local.hpckit("report", "--html", "report.html")
    page = local.read("report.html")
    assert "until done, up to 20 rounds" in page and "when end.value.go_" in page
    assert "&lt;script&gt;" in page and "<script" not in page and "results/&lt;b&gt;.png" in page
    assert re.findall(r'(?:src|href)="([^"]*)"', page) == [
        "data:image/png;base64," + base64.b64encode(b"picture\n").decode()
    ]
