"""Cron's times and tables, and a schedule's policies on this machine, with the clock given to each tick."""

import itertools
import json
import os
import subprocess
import threading
import time
from datetime import datetime
from http.server import BaseHTTPRequestHandler, HTTPServer

import fsspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

import hpckit
from hpckit.operations.schedules import manage, tables
from hpckit.operations.schedules.records import Policy
from hpckit.operations.schedules.tick import tick_schedule
from hpckit.operations.schedules.times import check_expression, tick_minutes, times_after

HOUR = 3600


def times(expression, start, count=3):
    found = times_after(expression, "Europe/Rome", datetime.fromisoformat(start).timestamp())
    return [due.isoformat()[5:] for due in itertools.islice(found, count)]


def test_a_clock_change_neither_drops_nor_repeats_a_fixed_time():
    assert times("30 2 * * *", "2026-03-28T12:00+01:00", 2) == ["03-29T03:00:00+02:00", "03-30T02:30:00+02:00"]
    assert times("30 2 * * *", "2026-10-24T12:00+02:00", 2) == ["10-25T02:30:00+02:00", "10-26T02:30:00+01:00"]
    assert times("30 2 * * *", "2026-10-25T02:10+01:00", 1) == ["10-26T02:30:00+01:00"]
    assert times("0 * * * *", "2026-10-25T01:30+02:00", 2) == ["10-25T02:00:00+02:00", "10-25T02:00:00+01:00"]


@pytest.mark.parametrize(
    ("expression", "cause"),
    [("0 25 * * *", "the hour field is '25'"), ("x * * * *", "the minute field"), ("0 0 31 2 *", "day-of-month"),
     ("0 0 * * funday", "day-of-week"), ("0 2 * *", "4 fields"), ("* * * * * *", "6 fields")],
)  # fmt: skip
def test_a_bad_expression_gets_the_field_at_fault(expression, cause):
    with pytest.raises(hpckit.InputError, match=cause):
        check_expression(expression)


def test_ticks_meet_the_due_minute_in_every_zone():
    assert tick_minutes("7 2 * * *") == "7,22,37,52" and tick_minutes("* * * * *") == "*"


@given(st.lists(st.text(st.characters(exclude_characters="\n"))).map(lambda lines: "".join(f"{x}\n" for x in lines)))
def test_the_rest_of_a_table_is_kept_byte_for_byte(table):
    one, other = (tables.entry(name, "*", ["python", "-m", "hpckit", "tick", name], "cron") for name in ("a", "a.b"))
    both = tables.with_entry(tables.with_entry(table, "a", one) + "# mine\n", "a.b", other)
    assert tables.with_entry(both, "a", one) == both
    assert tables.with_entry(tables.with_entry(both, "a", ""), "a.b", "") == table + "# mine\n"


def test_an_entry_whose_end_mark_was_deleted_takes_no_other_line():
    table = (
        tables.entry("a", "*", ["python", "-m", "hpckit", "tick", "a"], "cron").rsplit("#", 1)[0] + "* * * * * mine\n"
    )
    assert tables.with_entry(table, "a", "") == "* * * * * mine\n"


class Hourly:
    def __init__(self, step="run: 'echo {{ run.due }} >> ran; test ! -e broken'", params="", **policy):
        with open("flow.yaml", "w") as file:
            file.write(f"params: {{{params}}}\nsteps: {{a: {{{step}}}}}")
        options = {"timezone": "Asia/Kolkata", "via": "none", "local": True, "policy": Policy(**policy)}
        self.folder = manage.add_schedule("flow.yaml", "30 * * * *", **options)
        self.first = (time.time() // HOUR + 1) * HOUR

    def tick(self, hours, errors=0):
        found = tick_schedule(self.folder, self.first + hours * HOUR)
        assert len(found) == errors, found
        return [due.result.state for due in self.folder.history()]


@pytest.fixture(autouse=True)
def _here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def lines(file):
    return subprocess.run(["cat", file], capture_output=True, text=True, check=False).stdout.splitlines()


@pytest.mark.parametrize(
    ("missed", "states"), [("latest", ["succeeded"]), ("all", ["succeeded"] * 3), ("none", ["skipped"])]
)
def test_missed_times(missed, states):
    hourly = Hourly(missed=missed)
    assert hourly.tick(-0.001) == []
    assert manage.describe_schedule(hourly.folder, hourly.first + HOUR)["state"] == "overdue"
    assert hourly.tick(2.5) == hourly.tick(2.6) == states
    assert all(line.endswith(":30:00+05:30") for line in lines("ran"))
    assert len(set(lines("ran"))) == len(lines("ran")) == states.count("succeeded")
    assert manage.describe_schedule(hourly.folder, hourly.first + 2.6 * HOUR)["state"] == "active"


def test_only_the_last_runs_are_kept_and_none_comes_back():
    hourly = Hourly(keep=2)
    for hour in (0, 1, 2, 3, 3.5):
        hourly.tick(hour)
    assert len(lines("ran")) == 4
    assert [run.name[5:20] for run in hpckit.runs()] == [line[:16].replace(":", "") for line in lines("ran")[2:]]


def test_a_run_waits_for_its_inputs_to_arrive_or_change(tmp_path):
    hourly = Hourly("run: 'true', inputs: ['in/*.dat']", if_changed=True)
    hourly.tick(0)
    (tmp_path / "in").mkdir()
    (tmp_path / "in/a.dat").touch()
    hourly.tick(1), hourly.tick(2)
    (tmp_path / "in/b.dat").touch()
    assert hourly.tick(3) == ["skipped", "succeeded", "skipped", "succeeded"]


PATHS = "data: {type: path, default: data}, out: {type: path, default: out}"
APPEND = "run: 'cat {{ data }} >> {{ out }}'"


@pytest.mark.parametrize("step", [APPEND, APPEND + ", inputs: ['{{ data }}']"])
def test_a_path_that_the_workflow_writes_is_neither_waited_for_nor_a_change(tmp_path, step):
    hourly = Hourly(step, PATHS, if_changed=True)
    hourly.tick(0)
    (tmp_path / "data").write_text("a\n")
    hourly.tick(1), hourly.tick(2)
    (tmp_path / "data").write_text("b\n")
    hourly.tick(3)
    assert hourly.tick(4) == ["skipped", "succeeded", "skipped", "succeeded", "skipped"]
    assert lines("out") == ["a", "b"]


def test_a_path_that_changes_during_one_run_may_be_an_input_and_during_two_is_an_output(tmp_path):
    (tmp_path / "data").write_text("a\n")
    (tmp_path / "out").touch()
    hourly = Hourly(APPEND, PATHS, if_changed=True)
    hourly.tick(0), hourly.tick(1)
    assert hourly.tick(2) == ["succeeded", "succeeded", "skipped"]


def test_a_launch_that_has_only_one_digest_is_still_compared(tmp_path):
    (tmp_path / "data").touch()
    hourly = Hourly("run: 'cat {{ data }}'", "data: {type: path, default: data}", if_changed=True)
    hourly.tick(0)
    record = hourly.folder.mark(int(hourly.first), "launch")
    launch = json.loads(record.read_text())
    record.write_text(json.dumps({key: launch[key] for key in ("format", "run", "gpu_hours", "inputs")}))
    assert hourly.tick(1) == ["succeeded", "skipped"]


def test_failures_pause_it_and_each_notice_goes_out_once(tmp_path, monkeypatch):
    posted = []

    class Hook(BaseHTTPRequestHandler):
        def do_POST(self):
            posted.append(json.loads(self.rfile.read(int(self.headers["Content-Length"])))["event"])
            self.send_response(500 if len(posted) == 1 else 200)
            self.end_headers()

    (tmp_path / "sendmail").write_text(f"#!/bin/sh\ngrep ^Subject >> {tmp_path}/mailed\n")
    (tmp_path / "sendmail").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    with HTTPServer(("127.0.0.1", 0), Hook) as server:
        threading.Thread(target=server.serve_forever).start()
        try:
            hook = f"http://127.0.0.1:{server.server_port}/"
            command = f"echo $HPCKIT_EVENT >> {tmp_path}/told"
            hourly = Hourly(pause_after=2, notify_command=command, notify_mail="me@localhost", notify_webhook=hook)
            (tmp_path / "broken").touch()
            hourly.tick(0, errors=1), hourly.tick(0.1), hourly.tick(1)
            assert hourly.tick(2) == ["failed", "failed"]
            assert manage.describe_schedule(hourly.folder)["message"] == "paused after 2 failures in a row"
            (tmp_path / "broken").unlink()
            monkeypatch.setattr(time, "time", lambda: hourly.first + 2.5 * HOUR)
            manage.set_paused("flow", False)
            monkeypatch.undo()
            monkeypatch.chdir(tmp_path)
            hourly.tick(3), hourly.tick(4)
        finally:
            server.shutdown()
    assert lines("told") == posted[1:] == ["failure", "failure", "recovery"] and len(lines("mailed")) == 3


def test_a_broken_workflow_is_an_error_and_is_recorded(tmp_path):
    hourly = Hourly()
    (tmp_path / "flow.yaml").write_text("steps: {a: {rnu: x}}")
    assert hourly.tick(0, errors=1) == hourly.tick(0.1) == ["failed"]
    assert "unknown key 'rnu'" in manage.describe_schedule(hourly.folder)["last"]["message"]


def test_no_run_starts_that_could_pass_the_cap():
    step = "run: 'true', resources: {gpus: 1, time: 1h}"
    with pytest.raises(hpckit.InputError, match="none would start"):
        Hourly(step, max_gpu_hours=0.5)
    hourly = Hourly(step, max_gpu_hours=1, per=2 * HOUR)
    hourly.tick(0), hourly.tick(1, errors=1)
    assert hourly.tick(3) == ["succeeded", "failed", "succeeded"]


def test_a_schedule_stores_no_credential():
    with pytest.raises(hpckit.InputError, match="credential"):
        Hourly(notify_webhook="https://127.0.0.1/hook?token=hunter2")


def test_only_a_missing_input_is_waited_for(tmp_path):
    with pytest.raises(hpckit.InputError, match="no module"):
        Hourly("call: 'no_such:f', inputs: [later]", if_changed=True)
    (tmp_path / "tool.sh").touch()
    hourly = Hourly("run: 'true', inputs: [later], code: tool.sh", if_changed=True)
    (tmp_path / "tool.sh").unlink()
    assert hourly.tick(0, errors=1) == ["failed"]


def test_a_url_is_watched_through_its_filesystem():
    memory = fsspec.filesystem("memory")
    hourly = Hourly("run: 'true'", watch=("memory://watched/*.nc",))
    hourly.tick(0)
    memory.pipe("watched/a.nc", b"1")
    hourly.tick(1), hourly.tick(2)
    memory.pipe("watched/a.nc", b"22")
    assert hourly.tick(3) == ["skipped", "succeeded", "skipped", "succeeded"]


def test_a_run_that_cannot_be_read_fails_and_holds_up_no_other(tmp_path):
    hourly = Hourly()
    hourly.tick(0)
    hourly.folder.mark(int(hourly.first), "result").unlink()
    run = hpckit.open_run().dir
    for copy in ("run.json", "revisions/1.json"):
        (run / copy).write_text("torn")
    assert hourly.tick(1, errors=1) == ["failed", "succeeded"]


def test_adding_again_keeps_a_pause_and_keep_spares_the_last_success(tmp_path):
    hourly = Hourly(keep=1, pause_after=2)
    hourly.tick(0)
    (tmp_path / "broken").touch()
    hourly.tick(1), hourly.tick(2)
    assert [run.state for run in hpckit.runs()] == ["succeeded", "failed"]
    assert manage.describe_schedule(Hourly(pause_after=2).folder)["state"] == "paused"
