"""A damaged record or a full disk does little harm."""

import errno
import json
import os
import shutil
from pathlib import Path

import pytest

import hpckit
from hpckit.backends.allocation import current_allocation
from hpckit.engine.task import State
from hpckit.records import files
from hpckit.records.attempt import Progress
from tests.engine.world import World
from tests.harness import only, states, until

HARMS = {"empty": "", "torn": '{"format":2,"outco', "of zeros": "\0" * 50, "foreign": "[]", "missing": None}
SWEEP = """
    steps:
      a: {sweep: {i: [0, 1]}, run: "echo a{{ i }} >> ran; echo WORD > {{ outputs.x }}", outputs: {x: x}}
      other: {run: "echo other >> ran"}
    """
RUN = ".hpckit/flow.default"


@pytest.fixture
def world(tmp_path, monkeypatch):
    world = World(tmp_path, monkeypatch, packed=True)
    yield world
    world.close()


def harm(record, content):
    record.unlink() if content is None else record.write_text(content)
    if content is not None:
        os.utime(record, (0, 0))


@pytest.mark.parametrize("content", HARMS.values(), ids=HARMS)
def test_no_damaged_record_lets_an_old_result_pass_for_a_new_one_or_keeps_the_run_from_being_mended(world, content):
    world.submit()
    world.drain()
    world.versions["second"], world.failures = 1, 100
    world.submit()
    world.drain()
    assert world.look().state is State.FAILED
    world.failures, saved = 0, shutil.copytree(world.run.path, world.folder / "saved", symlinks=True)
    records = sorted(path.relative_to(saved) for path in saved.rglob("*.json") if "helper" not in path.name)
    kinds = {(*record.parts[:2], record.name.lstrip("0123456789")): record for record in records}
    for record in kinds.values():
        shutil.rmtree(world.run.path)
        shutil.copytree(saved, world.run.path, symlinks=True)
        harm(world.run.path / record, content)
        assert not any(task.result for task in world.look().tasks.get("second", ())), record
        world.submit(retry=True)
        world.drain()
        assert world.look().state is State.SUCCEEDED, record
        assert json.loads(Path(world.run.link("second", "i=1"), "x").read_text())["version"] == 1, record


def test_looking_records_nothing(world):
    world.submit().run(10**6)
    world.backend.schedule()
    world.backend.cancel([(own.job.id, None) for own in world.backend.running()])
    world.backend.schedule()

    def records():
        """Without the queue's answer, which watchers share if they can."""
        return {path: path.stat().st_mtime_ns for path in world.folder.rglob("*.json") if path != world.run.queue}

    before, run = records(), hpckit.Run(world.run)
    assert run.status()["state"] == "cancelled" and run.logs("first") == ""
    assert "to run (it was cancelled)" in str(hpckit.plan(world.workflow(), label="x", site=world.profile))
    assert records() == before


@pytest.mark.parametrize("content", ["", None], ids=["empty", "missing"])
def test_a_damaged_end_is_named_and_only_its_task_runs_again(local, content):
    local.finish(SWEEP.replace("sweep:", "pack: false, sweep:"))
    harm(record := Path(local.dir, RUN, "batches/a/1/0/1.end.json"), content)
    status = local.json("status")
    assert (states(status, "a"), states(status, "other")) == (["succeeded", "failed"], ["succeeded"])
    assert str(record) in local.hpckit("status").stdout
    local.sh("rm ran")
    local.finish()
    assert local.lines("ran") == ["a1"]


@pytest.mark.parametrize("harming", ["truncate -s -9", "sed -i 4q"], ids=["torn", "cut"])
def test_a_journal_that_has_lost_its_end_costs_those_tasks_alone(local, harming):
    local.finish(
        SWEEP.replace("sweep:", "max_running: 1, sweep:").replace('{run: "echo other', '{after: a, run: "echo other')
    )
    local.sh(f"{harming} {RUN}/batches/a/1/job-0.0.journal; rm ran")
    local.hpckit("wait", check=1)
    assert states(local.json("status"), "a") == ["succeeded", "failed"] and not local.exists("ran")
    local.finish()
    assert local.lines("ran") == ["a1", "other"]


def test_an_end_that_is_slow_to_show_is_no_failure_until_it_has_been_claimed(world):
    world.submit()
    world.drain()
    record = world.run.batch("gather", 1).mark(0, "end.json")
    record.unlink()
    task = only(hpckit.Run(world.run).status(), "gather")
    assert task["state"] == "unknown" and str(record) in task["message"]
    world.advance()
    world.drain()
    assert only(hpckit.Run(world.run).status(), "gather")["reason"] == "damaged"


def test_a_missing_batch_is_named_and_gives_no_false_success(local):
    local.finish(SWEEP)
    local.sh(f"rm ran {RUN}/batches/a/1/batch.json")
    assert local.json("status")["damaged"] == [f"{local.dir}/{RUN}/batches/a/1/batch.json: this record is missing"]
    status = local.finish(SWEEP.replace("WORD", "edited"))
    assert local.read(status["steps"]["a"]["tasks"][0]["outputs"]["x"]) == "edited\n" and "other" not in local.lines(
        "ran"
    )


@pytest.mark.slow_on_cluster
def test_a_run_whose_records_are_all_empty_spoils_no_other_and_can_be_cancelled_and_cleaned(project):
    project.write("good.yaml", "steps: {a: {run: 'true'}}")
    project.hpckit("submit", "good.yaml", "--wait")
    project.write("flow.yaml", "steps: {a: {run: 'echo $$ > pid; sleep 600', retries: 2}, b: {after: a, run: 'true'}}")
    with project.spawn("exec " + project.line_for("submit", "flow.yaml")) as submit:
        until(lambda: project.lines("pid"), "the task")
        submit.kill() if project.flags else submit.wait()
    project.sh(f"find {RUN} -name '*.json' -not -path '*/local/*' -exec truncate -s 0 {{}} +")
    assert project.json("runs")[0]["state"] == project.json("status", "good")["state"] == "succeeded"
    assert "this record is damaged" in project.hpckit("status", "flow").stdout
    assert "under way" in project.hpckit("clean", "flow", check=2).stderr
    assert project.json("cancel", "flow")["state"] == "cancelled"
    if project.flags:
        project.sh("kill -0 $(cat pid)", check=1)
    else:
        assert project.queue() == []
    assert len(project.json("clean", "--all")) == 2


def test_a_damaged_plan_or_head_is_mended_by_submitting_again_with_nothing_lost(local):
    local.finish(SWEEP)
    local.sh(f"rm ran; truncate -s 0 {RUN}/run.json")
    assert local.json("status")["state"] == "succeeded"
    for records in ("plans/*", "revisions/* run.json"):
        local.sh(f"cd {RUN} && truncate -s 0 {records}")
        assert local.json("status")["state"] == "unknown" and "damaged" in local.hpckit("wait", check=1).stderr
        assert local.finish()["damaged"] == []
    assert not local.exists("ran")


@pytest.mark.parametrize("limit", ["size=400k", "nr_inodes=120"])
def test_on_a_full_disk_a_run_can_be_looked_at_waited_for_cancelled_and_cleaned(mini, limit):
    """Only a compute node may mount, so the user works on that one."""
    mini.sh("mkdir small")
    mini.root("gpu01", f"mount -t tmpfs -o {limit},mode=1777 tmpfs '{mini.dir}/small'", f"umount -l '{mini.dir}/small'")
    mini.profile(run_root=f"{mini.dir}/small/runs", sbatch={"nodelist": "gpu01"})
    mini.write("flow.yaml", "steps: {a: {run: 'echo >> ran; sleep 600', retries: 2}, b: {after: a, run: 'true'}}")

    def there(command):
        return mini.root(
            "gpu01", f"cd '{mini.dir}' && runuser -u researcher -- env HPCKIT_SITE=site.yaml bash -c '{command}'"
        )

    there("hpckit submit flow.yaml")
    until(lambda: mini.lines("ran"), "the task")
    there("! head -c 1M /dev/zero > small/filler || ! touch small/filler{1..200}")
    assert "running" in there("hpckit status") and "running" in there("hpckit runs")
    assert there("hpckit wait --timeout 2s; echo $?") == "124\n"
    assert json.loads(there("hpckit cancel --json"))["state"] == "cancelled" and mini.queue() == []
    assert there("hpckit wait >&2; echo $?") == "1\n"
    assert there("hpckit clean --all && ls -A small/runs") == ""


def test_a_record_reaches_the_disk_before_it_gets_its_name(tmp_path, monkeypatch):
    calls = []

    def note(name):
        real = getattr(os, name)
        monkeypatch.setattr(os, name, lambda *args: calls.append(name) or real(*args))

    for name in ("fsync", "link", "replace"):
        note(name)
    files.claim(tmp_path / "a.json", Progress(1))
    files.publish(tmp_path / "a.json", Progress(2))
    assert calls == ["fsync", "link", "fsync", "replace"]


def test_a_stale_file_handle_is_tried_again(tmp_path, monkeypatch):
    files.publish(tmp_path / "a.json", Progress(1))
    faults, read = [OSError(errno.ESTALE, "Stale file handle")] * 2, Path.read_bytes

    def flaky(path):
        if faults:
            raise faults.pop()
        return read(path)

    monkeypatch.setattr(Path, "read_bytes", flaky)
    assert files.read(tmp_path / "a.json", Progress) == Progress(1) and not faults


@pytest.mark.parametrize(("skew", "left"), [(2, 298), (600, 270), (-600, 300)])
def test_a_node_whose_clock_is_wrong_still_knows_how_long_its_job_has(monkeypatch, skew, left):
    monkeypatch.setattr("time.time", lambda: 1000.0 + skew)
    slurm = {"JOB_ID": "1", "JOB_NODELIST": "n1", "JOB_START_TIME": "1000", "JOB_END_TIME": "1300"}
    for name, value in {"SLURMD_NODENAME": "n1", **{f"SLURM_{key}": own for key, own in slurm.items()}}.items():
        monkeypatch.setenv(name, value)
    assert current_allocation().deadline == 1000 + skew + left


def test_a_large_batch_is_read_from_its_summary_and_from_its_journals_if_that_is_damaged(local):
    local.finish("steps: {a: {sweep: {i: {range: 2001}}, call: 'builtins:dict', warm: true}}")
    local.sh(f"mkdir away; mv {RUN}/batches/a/1/*.journal away")
    assert "2,001 succeeded" in local.hpckit("status").stdout
    local.sh(f"mv away/* {RUN}/batches/a/1; truncate -s 9 {RUN}/batches/a/1/summary.json")
    damaged = local.hpckit("status").stdout
    assert "2,001 succeeded" in damaged and "summary.json" in damaged


def test_a_run_of_a_newer_format_is_refused_and_spoils_no_other(local):
    for label in ("ours", "newer"):
        local.finish(SWEEP, "--label", label)
    local.sh('sed -i \'s/"format":2/"format":3/\' .hpckit/flow.newer/run.json')
    assert "a newer hpckit" in local.hpckit("status", "newer", check=1).stderr
    assert [run["run"] for run in local.json("clean", "ours")] == ["flow.ours"]
