"""Schedules under real cron and scrontab, telemetry, reports, metrics and the doctor."""

import json
import re

import pytest

from tests.harness import MiniProject, until

SCRONTAB = pytest.mark.skipif(MiniProject.release == "22.05", reason="Debian 12 does not package scrontab")
GATE = "until test -e go; do sleep 0.1; done"
MINE = b"MAILTO=''\n# caf\xc3\xa9  \n\n0 0 1 1 * echo mine \\% \t# kept\n"

#: NVML's answers for a node whose first GPU is busy and whose second is not.
NVML = """
    from types import SimpleNamespace as Answer

    class NVMLError(Exception): value = 3
    NVML_MEMORY_ERROR_TYPE_UNCORRECTED = NVML_VOLATILE_ECC = NVML_TEMPERATURE_GPU = 0
    def nvmlInit(): pass
    def nvmlDeviceGetHandleByIndex(index): return index
    def nvmlDeviceGetUtilizationRates(gpu): return Answer(gpu=0 if gpu else 80)
    def nvmlDeviceGetMemoryInfo(gpu): return Answer(used=1 << 30)
    def nvmlDeviceGetPowerUsage(gpu): return 100_000
    def nvmlDeviceGetTotalEccErrors(gpu, *_): return 2
    def nvmlDeviceGetTemperature(*_): raise NVMLError
    """


def listed(mini):
    (schedule,) = json.loads(mini.sh("hpckit schedule list --json").stdout)
    return schedule


def tick_at(minutes):
    """A tick whose clock is ahead."""
    code = "import time; from hpckit.operations.schedules import records, tick"
    return (
        f"python -c '{code}; assert not tick.tick_schedule(records.all_schedules()[0], time.time() + 60 * {minutes})'"
    )


@pytest.fixture
def tables(mini):
    yield mini
    mini.sh("crontab -r; scrontab -r", check=None)


@pytest.mark.slow
@pytest.mark.parametrize("via", ["cron", pytest.param("scrontab", marks=SCRONTAB)])
def test_the_real_daemon_starts_the_run_and_notes_its_end(tables, via):
    tables.write("100%/flow.yaml", "steps: {a: {run: 'echo {{ run.due }} >> ran'}}")
    tables.sh(
        f"export XDG_STATE_HOME=$PWD/100%/state; hpckit schedule add 100%/flow.yaml --cron '* * * * *' --via {via}"
    )
    tables.sh("rm -rf state; ln -s 100%/state state")
    until(lambda: listed(tables)["last_success"], "two ticks", 200)
    assert re.fullmatch(r"\d{4}-\d\d-\d\dT\d\d:\d\d:00\+00:00", tables.lines("100%/ran")[0])


def test_the_entry_works_in_a_bare_environment_and_the_rest_of_the_table_is_kept(tables):
    tables.write("flow.yaml", "steps: {a: {run: 'true'}}")
    tables.sh("crontab -", stdin=MINE)
    assert len(tables.sh("hpckit schedule add flow.yaml --cron '0 2 1 1 *'").stdout.splitlines()) == 3
    table = tables.sh("crontab -l").stdout
    assert table.startswith(MINE.decode())
    (command,) = re.findall(r"^0,15,30,45 \* \* \* \* (.*hpckit tick.*)", table, re.MULTILINE)
    quiet = tables.sh("cd / && env -i /bin/sh", stdin=command.encode())
    assert (quiet.stdout, quiet.stderr) == ("", "") and listed(tables)["last_tick"]["host"] == "login"
    assert "python" not in tables.sh("ps -u researcher -o comm=").stdout
    tables.sh("hpckit schedule remove flow")
    assert tables.sh("crontab -l").stdout == MINE.decode()


@SCRONTAB
def test_an_entry_that_slurm_disabled_is_flagged_told_once_and_put_back(tables):
    tables.write("flow.yaml", "steps: {a: {run: 'true'}}")
    tables.sh(
        "hpckit schedule add flow.yaml --cron @yearly --via scrontab --notify-command 'echo $HPCKIT_STATE >> told'"
    )
    assert listed(tables)["state"] == "active"
    tables.sh("scancel --me")
    until(lambda: listed(tables)["state"] == "disabled", "Slurm to disable it")
    assert "disabled" in tables.sh("hpckit schedule list").stdout and tables.lines("told") == ["stopped"]
    tables.sh("hpckit schedule resume flow")
    assert listed(tables)["state"] == "active" and tables.queue() == ["hpckit-tick-flow"]
    tables.sh("hpckit schedule remove flow")
    assert "hpckit" not in tables.sh("scrontab -l", check=None).stdout and not tables.queue()


@pytest.mark.parametrize(
    ("overlap", "states", "runs"),
    [
        ("skip", ["succeeded", "skipped"], 1),
        ("queue", ["succeeded"] * 2, 2),
        ("replace", ["cancelled", "succeeded"], 2),
    ],
)
def test_racing_ticks_give_one_run_for_each_time_and_heed_the_overlap(mini, overlap, states, runs):
    mini.write("flow.yaml", f"steps: {{a: {{run: 'echo {{{{ run.due }}}} >> ran; {GATE}'}}}}")
    mini.sh(f"hpckit schedule add flow.yaml --cron '0 * * * *' --via none --overlap {overlap}")
    for minutes in (60, 120):
        mini.sh(f"srun -N2 {tick_at(minutes)} & first=$!; {tick_at(minutes)} && wait $first")
        until(lambda: mini.lines("ran"), "the first run")
    assert len([name for name in mini.queue() if name.startswith("flow.a")]) == 1
    mini.sh("touch go")
    for _ in range(2):
        until(lambda: not mini.queue(), "the run")
        mini.sh(tick_at(120))
    history = "from hpckit.operations.schedules.records import *; import json"
    assert (
        mini.python(f"{history}; print(json.dumps([d.result.state for d in all_schedules()[0].history()]))") == states
    )
    assert len(mini.lines("ran")) == len(set(mini.lines("ran"))) == runs


@pytest.mark.slow
def test_the_nightly_example_makes_a_movie_of_a_new_file(mini):
    mini.hpckit("init", "nightly")
    mini.sh("hpckit schedule add nightly.yaml --cron @hourly --via none --if-changed -p grid=32 -p timesteps=40")
    mini.sh(tick_at(60))
    assert "have not arrived" in listed(mini)["last"]["message"]
    mini.sh("mkdir incoming; python -c 'import numpy; numpy.save(\"incoming/a\", numpy.full((9, 9), 2000.0))'")
    mini.sh(tick_at(120))
    assert mini.unattended()["steps"]["render"]["state"] == "succeeded"
    mini.sh("rm incoming/a.npy; python -c 'import numpy; numpy.save(\"incoming/b\", numpy.full((9, 9), 2500.0))'")
    mini.sh(tick_at(180))
    steps = mini.unattended()["steps"]
    assert steps["render"]["state"] == "succeeded" and steps["model"]["tasks"][0]["value"] == 2


def test_a_report_sums_memory_over_nodes_and_flags_the_idle_gpu_while_it_runs(mini):
    mini.profile(idle_gpu="2s", rates={"gpu_hour": 3600, "kwh": 0}, currency="EUR")
    mini.write("fake/pynvml.py", NVML)
    mini.write(
        "lib.py",
        """
        import os, time

        def hold(ctx):
            held = b"x" * 200_000_000
            (ctx.directory / str(ctx.rank)).write_bytes(held[:20_000_000])
            began = time.monotonic()
            while not os.path.exists("go") or time.monotonic() < began + 4:
                time.sleep(0.1)
        """,
    )
    mini.write("flow.yaml", 'steps: {a: {call: "lib:hold", launch: ranks, resources: {gpus: 4, time: 1h}}}')
    mini.sh("PYTHONPATH=$PWD/fake hpckit submit flow.yaml")
    until(lambda: len(mini.json("status")["steps"]["a"]["warnings"]) == 2, "both nodes' flags")
    assert "warning: a: GPU 1 on gpu01 has been idle for" in mini.hpckit("status").stdout
    mini.sh("hpckit metrics -o during.prom; touch go; hpckit wait")
    report = mini.json("report")
    step, seconds = report["steps"]["a"], report["gpu_hours"] * 3600
    assert 800e6 < step["used"]["memory"] < 1000e6 and step["used"]["gpu_use"] == pytest.approx(0.4, abs=0.01)
    assert 80e6 <= step["storage"]["written"] < 85e6
    assert step["suggested"] == {"gpus": 4, "cpus": 1, "memory": "320M", "time": "2m"}
    assert report["cost"] == pytest.approx(seconds) and 0.5 < report["energy_kwh"] * 3.6e6 / (100 * seconds) <= 1.01
    assert {gpu["temperature"] for usage in step["jobs"][0]["usage"] for gpu in usage["gpus"]} == {None}
    assert 'hpckit_run_idle_gpu_nodes{run="flow.default",step="a",workflow="flow"} 2.0' in mini.lines("during.prom")
    mini.hpckit("report", "--html", "report.html")
    page = mini.read("report.html")
    assert "leaf1" in page and "sat idle" in page and not re.search(r'(src|href)="(?!data:)', page)


def test_what_was_not_measured_is_missing_and_the_metrics_pass_promtool(mini):
    flow = "steps: {a: {run: 'sleep 1; test -e once || ! touch once', retries: 1, resources: {gpus: 1}}}"
    mini.finish(flow, "--label", "a b+c")
    report = mini.json("report")
    assert (report["energy_kwh"], report["cost"], report["steps"]["a"]["used"]["gpu_use"]) == (None,) * 3
    assert [(job["state"], job["retry"]) for job in report["steps"]["a"]["jobs"]] == [
        ("failed", False),
        ("succeeded", True),
    ]
    assert 0 < report["lost_gpu_hours"] < report["gpu_hours"]
    assert "not measured" in mini.hpckit("report").stdout
    mini.sh("hpckit schedule add flow.yaml --cron @yearly --via none --max-gpu-hours 9 --metrics own.prom; hpckit tick")
    metrics = mini.hpckit("metrics").stdout
    assert "gpu_use_ratio" not in metrics and "hpckit_schedule_last_tick" in mini.read("own.prom")
    if mini.sh("command -v promtool", check=None).returncode and mini.release == "22.05":
        pytest.skip("Debian 12 has no package of promtool alone")
    mini.sh(
        "promtool check metrics && promtool check rules /opt/hpckit/docs/monitoring/alerts.yaml", stdin=metrics.encode()
    )


def test_the_doctor_measures_a_sound_site_and_leaves_nothing(mini):
    checks = {check["name"]: check for check in mini.json("doctor")["checks"]}
    assert checks.pop("gpus")["state"] == "skipped" and {c["state"] for c in checks.values()} <= {"ok", "warning"}
    assert checks["network within a switch"]["figures"]["bytes_per_second"] > 0
    assert (
        checks["network across switches"]["figures"]["bytes_per_second"] > 0 < checks["storage"]["figures"]["creates"]
    )
    assert mini.json("runs") == [] and not mini.queue()


def test_the_doctor_names_each_fault_and_saves_what_it_learns(mini):
    mini.write("site.yaml", "# mine\naccount: nobody\n")
    assert "Invalid account" in mini.hpckit("doctor", check=1).stdout
    mini.write("site.yaml", "# mine\nsubmit_from_nodes: true\npoll_interval: 1s\n")
    mini.wrap("sbatch", '[ "$(hostname)" = login ] || { echo "not on compute nodes" >&2; exit 1; }; real "$@"')
    mini.write("fake/pynvml.py", NVML)
    said = mini.sh("PYTHONPATH=$PWD/fake hpckit doctor --save", check=1).stdout
    assert "ok       submitting: a node may not submit: not on compute nodes" in said and "2 uncorrected" in said
    assert mini.read("site.yaml") == "# mine\npoll_interval: 1s\nsubmit_from_nodes: false\n"
