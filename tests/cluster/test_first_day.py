"""Under each centre's rules, with no profile: `doctor --save`, and then every kind of work."""

import json

import pytest

from tests.cluster.test_sites import WAVE
from tests.harness import only, states

#: What the doctor must find out.
LESSONS = {
    "whole-nodes": {"gpu_flag": "none", "memory_flag": "none", "submit_from_nodes": False},
    "per-cpu-memory": {"memory_flag": "mem-per-cpu"},
    "account": {"account": "science", "constraint": "gpu"},
    "renaming": {"submit_from_nodes": True},
    "reserved-cores": {"threads_per_core": 1},
    "small-caps": {"account": "science"},
    "private": {"update_jobs": False},
}

FLOW = """
steps:
  sweep:
    sweep: {i: {range: 24}}
    run: 'echo {{ i }} $CUDA_VISIBLE_DEVICES >> swept'
    resources: {gpus: 1, time: 20s}
  saving:
    call: 'steps:count'
    checkpoint: true
    resources: {gpus: 1, time: 2m}
"""
STEPS = """
def count(ctx):
    saved = ctx.checkpoint_dir / "count"
    if saved.exists():
        return saved.read_text()
    saved.write_text("resumed")
    ctx.pause()
"""
FROM_PYTHON = """
import json, os, hpckit
with hpckit.Cluster(gpus=4, time="5m") as cluster:
    devices = cluster.get_client().run(lambda: os.environ["CUDA_VISIBLE_DEVICES"])
with hpckit.Executor(max_workers=6, gpus=1, time="1m") as pool:
    squares = list(pool.map(lambda x: x * x, range(12)))
print(json.dumps([len(devices), squares]))
"""


def first_day(mini, rules):
    """The profile tells only what is true of no real site: that no hardware stands behind the GPUs."""
    mini.follow_rules(rules)
    mini.profile()
    checks = mini.json("doctor", "--save", "--report", "report.json")["checks"]
    learnt = {key: value for check in checks for key, value in check["learnt"].items()}
    assert learnt.items() >= LESSONS[rules].items()


@pytest.mark.slow
@pytest.mark.each_release
@pytest.mark.parametrize("rules", LESSONS)
def test_after_the_doctor_every_kind_of_work_runs(mini, rules):
    first_day(mini, rules)
    mini.hpckit("submit", *WAVE)
    assert mini.unattended(240)["state"] == "succeeded"

    mini.write("steps.py", STEPS)
    status = mini.finish(FLOW)
    assert states(status, "sweep") == ["succeeded"] * 24 and only(status, "saving")["value"] == "resumed"
    swept = [line.split() for line in mini.lines("swept")]
    assert sorted(int(index) for index, _ in swept) == list(range(24)) and {gpu for _, gpu in swept} <= {"0", "1"}

    assert mini.python(FROM_PYTHON) == [4, [x * x for x in range(12)]]
    mini.unattended(60)
    assert len(mini.jobs("ArrayJobID")) < 60


def test_the_doctor_finds_the_account_that_may_submit_and_its_report_names_nothing(mini):
    first_day(mini, "small-caps")
    report = mini.read("report.json")
    names = ("science", "trainee", "researcher", "scavenger", "gpu01", 'mini"', "/shared", "small")
    assert [name for name in names if name in report] == []
    assert json.loads(report)["site"]["partitions"][0]["nodes"][0]["gpus"] == 2
    assert mini.finish("steps: {a: {run: 'true'}}")["state"] == "succeeded"
