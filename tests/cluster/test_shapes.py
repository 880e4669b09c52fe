"""Work that is decided late finishes with nobody logged in, also where jobs may not submit."""

import pytest

from tests.harness import states
from tests.workflows.test_shapes import TOOLS, values

CAMPAIGN = """
    defaults: {resources: {time: 1m}}
    steps:
      sim:
        sweep: {x: [1, 3, -1]}
        pack: false
        run: test {{ x }} -gt 0 && echo {{ x }} > {{ outputs.raw }}
        outputs: {raw: raw}
        temporary: raw
      pick:
        tolerate: 1
        run: |
          echo "{\\"best\\": [$(cat {{ steps.sim.raw }} | paste -s -d ,)], \\"none\\": [], \\"no\\": false}" > {{ task.value }}
      refine:
        sweep: {start: "{{ steps.pick.value.best }}"}
        max_tasks: 3
        pack: false
        repeat: {until: small, max: 3}
        call: tools:halve
        args: {start: "{{ start }}", previous: "{{ task.previous }}", round: "{{ task.round }}"}
        resources: {gpus: 1}
      empty: {sweep: {y: "{{ steps.pick.value.none }}"}, max_tasks: 2, call: "tools:echo", args: {x: "{{ y }}"}}
      skipped: {when: "{{ steps.pick.value.no }}", run: "false"}
      all:
        run: echo {{ steps.refine.value.x | json }} {{ steps.empty.value | json }} > {{ outputs.text }}
        outputs: {text: text}
        publish: {text: results/all.txt}
"""


@pytest.mark.parametrize("rules", [pytest.param("none", marks=pytest.mark.slow), "whole-nodes"])
def test_a_late_fan_out_an_empty_one_a_skip_and_a_loop_end_unattended(mini, rules):
    words = []
    if rules != "none":
        mini.follow_rules(rules)
        words = ["--site", f"/opt/hpckit/slurm/rules/{rules}.yaml"]
    mini.write("tools.py", TOOLS)
    mini.write("flow.yaml", CAMPAIGN)
    plan = mini.json("plan", "flow.yaml", *words)
    costed = plan["steps"]["refine"]["jobs" if words else "later"]
    assert [job["jobs"] for job in costed] == [3, 3, 3]
    assert plan["gpu_hours"] >= round(9 / 60, 3)

    mini.hpckit("submit", "flow.yaml", *words)
    status = mini.unattended(240)
    assert status["state"] == "succeeded" and states(status, "skipped") == ["skipped"]
    assert [value["round"] for value in values(status, "refine")] == [0, 1]
    assert mini.read("results/all.txt") == "[0.5,0.75] []\n"
    assert sorted(mini.lines("ran.log")) == ["refine 1 0", "refine 3 0", "refine 3 1"]
    assert not mini.exists(status["steps"]["sim"]["tasks"][0]["outputs"]["raw"])
    # A standby job that is not needed never gets its GPU.
    assert len(mini.sh("ls .hpckit/flow.default/batches/refine/*/job-*.log").stdout.splitlines()) == 3


def test_the_cap_of_a_schedule_counts_the_work_that_is_not_known_yet(mini):
    mini.write("tools.py", TOOLS)
    mini.write("flow.yaml", CAMPAIGN)
    words = ("add", "flow.yaml", "--cron", "0 2 * * *", "--max-gpu-hours", "0.14")
    assert "one run could use 0.15 GPU-hours" in mini.hpckit("schedule", *words, check=2).stderr


def test_standby_jobs_need_no_command_of_slurm_s_on_the_nodes(mini):
    mini.profile(submit_from_nodes=False)
    for command in ("sbatch", "squeue", "scancel", "sacct", "sinfo", "scontrol"):
        mini.wrap(command, f'[ -z "$SLURM_JOB_ID" ] || {{ echo "{command}: not here" >&2; exit 127; }}; real "$@"')
    mini.write("tools.py", TOOLS)
    mini.write("flow.yaml", CAMPAIGN)
    mini.hpckit("submit", "flow.yaml")
    assert mini.unattended(240)["state"] == "succeeded" and mini.read("results/all.txt") == "[0.5,0.75] []\n"
