"""Runs that were begun in run format 1 go on, and nothing that finished runs again."""

import io
import json
import tarfile

import pytest

from tests.harness import only, states, until
from tests.upgrade.make_runs import HERE, archive_of_the_release, copy_project

GATHERED = ["task 0 gives 20", "task 1 gives 40"]


def install(project, name):
    """Put a stored run into the project, as if it had been made there. Gives its directory."""
    copy_project(project)
    user = project.sh("id -u").stdout.strip()
    with tarfile.open(fileobj=(packed := io.BytesIO()), mode="w") as archive:
        for file in (path for path in (HERE / "runs" / name).rglob("*") if path.is_file()):
            text = file.read_text().replace("@PROJECT@", project.dir).replace('"user":1000', f'"user":{user}')
            if project.flags:
                text = text.replace('"backend":"slurm"', '"backend":"local"')
            member = tarfile.TarInfo(f".hpckit/{file.relative_to(HERE / 'runs' / name)}")
            member.size = len(text.encode())
            archive.addfile(member, io.BytesIO(text.encode()))
    project.sh("tar -xm", stdin=packed.getvalue())
    return project.json("status")["dir"]


def gathered(project, status):
    return project.lines(only(status, "gather")["outputs"]["x"])


def test_a_finished_run_opens_whole_and_needs_nothing(project):
    run = install(project, "finished")
    status = project.json("status")
    assert status["state"] == "succeeded" and status["damaged"] == [] and gathered(project, status) == GATHERED
    assert [(task["value"], task["attempts"]) for task in status["steps"]["scale"]["tasks"]] == [(20, 1), (40, 1)]
    assert project.json("report")["steps"]["gather"]["jobs"][0]["state"] == "succeeded"
    assert not project.exists(f"{run}/revisions")
    for _ in range(2):
        again = project.finish()
        assert again["dir"] == run and again["steps"] == status["steps"] and not project.exists("ran")


@pytest.mark.parametrize(
    ("edit", "ran"),
    [
        ("echo more >> data.txt", {"read", "scale1", "scale2", "note", "gather"}),
        ("echo >> lib.py", {"scale1", "scale2", "note", "gather"}),
        ("echo >> say.sh", {"note", "gather"}),
        ("sed -i 's/cat /tac /' flow.yaml", {"gather"}),
        ("sed -i 's/\\[1, 2\\]/[1, 2, 3]/' flow.yaml", {"scale3", "note", "gather"}),
        ("rm .hpckit/*/steps/scale/factor=2/parts/second", {"scale2", "note", "gather"}),
    ],
)
def test_what_changed_since_the_old_run_runs_and_nothing_else(local, edit, ran):
    install(local, "finished")
    local.sh(edit)
    local.finish()
    assert set(local.lines("ran")) == ran


def test_an_old_result_is_replaced_kept_brought_back_and_cleaned(local):
    run = install(local, "finished")
    local.finish()
    # Format 1 did not know of this script. From the first submit on, it counts.
    local.sh("cp tool.py saved; echo 'print(0)' > tool.py")
    assert gathered(local, local.finish()) == ["task 0 gives 0", "task 1 gives 0"]
    local.sh("cp saved tool.py; rm ran")
    assert gathered(local, local.finish()) == local.lines(f"{run}/steps/gather/x") == GATHERED
    assert not local.exists("ran")
    local.sh("echo 'print(0)' > tool.py")
    local.finish()
    local.hpckit("clean", "--replaced")
    assert local.sh("grep -rl 'gives 40' .hpckit", check=1) and local.lines(f"{run}/steps/read/x") == ["0"]


@pytest.mark.parametrize("command", [("retry", "--wait"), ("submit", "flow.yaml", "--retry", "--wait")])
def test_a_failed_run_goes_on_from_its_checkpoint(project, command):
    install(project, "failed")
    status = project.json("status")
    assert (states(status, "scale"), states(status, "gather")) == (["succeeded", "failed"], ["blocked"])
    assert status["steps"]["scale"]["tasks"][1]["message"] == "ValueError: a crash"
    assert gathered(project, project.json(*command)) == GATHERED
    assert project.lines("ran") == ["scale2", "resumed", "note", "gather"]
    project.finish()
    assert len(project.lines("ran")) == 4


def test_a_result_that_format_1_kept_although_its_parent_ran_again_is_pointed_out(local):
    run = install(local, "finished")
    assert not any("was made before" in note for note in local.json("plan", "flow.yaml")["notes"])
    local.sh(f"""sed -i 's/"time":1/"time":2/' '{run}/batches/read/1/0/0.succeeded.json'""")
    plan = local.json("plan", "flow.yaml")
    assert "scale was made before a step that it waits for" in " ".join(plan["notes"])
    assert plan["steps"]["scale"]["jobs"] == []


def test_a_cancelled_run_stays_cancelled_until_it_is_submitted(local):
    run = install(local, "failed")
    local.sh(f"""sed -i 's/"cancelled":false/"cancelled":true/' '{run}/run.json'""")
    assert states(local.json("wait", check=1), "gather") == ["cancelled"] and not local.exists("ran")
    assert local.finish(None, "--retry")["state"] == "succeeded"


@pytest.mark.parametrize("submit_again", [False, True])
def test_queued_jobs_run_under_the_new_code(mini, submit_again):
    """The stored scripts are queued as they were, and the receipts get the ids that they have now."""
    run, ids = install(mini, "queued"), {}
    for step in ("scale", "note", "gather"):
        folder = f"{run}/batches/{step}/1"
        batch = json.loads(mini.read(f"{folder}/batch.json"))
        waits = ",".join(f"{wait['kind']}:{ids[wait['step']]}" for wait in batch["waits"] if wait["step"] in ids)
        flags = f"--parsable --job-name=flow.{step}.{batch['token']} {f'-d {waits}' if waits else '--hold'}"
        ids[step] = mini.sh(f"sbatch {flags} '{folder}/job.sh' {batch['token']}").stdout.strip()
        mini.write(f"{folder}/receipt.json", json.dumps({"format": 1, "job": ids[step]}))
    assert states(mini.json("status"), "scale") == ["pending", "pending"]
    if submit_again:
        assert "nothing to submit" in mini.hpckit("submit", "flow.yaml").stderr
    mini.sh(f"scontrol release {ids['scale']}")
    status = mini.unattended()
    assert gathered(mini, status) == GATHERED and only(status, "gather")["job"] == ids["gather"]
    mini.finish()
    assert sorted(mini.lines("ran")) == ["gather", "note", "note", "scale1", "scale2"]


@pytest.mark.slow
def test_an_upgrade_under_a_running_job(mini):
    if (archive := archive_of_the_release()) is None:
        pytest.skip("this checkout lacks the history")
    copy_project(mini)
    mini.sh("sed -i 's/echo read >> ran;/& until test -e go; do sleep 0.1; done;/' flow.yaml")
    mini.sh("mkdir old && tar -x -C old && ln -s old/hpckit hpckit", stdin=archive)
    mini.sh("PYTHONPATH=$PWD hpckit submit flow.yaml")
    until(lambda: mini.lines("ran"), "the first task")
    assert mini.sh("grep -c '\"format\":1' .hpckit/*/batches/read/1/0/0.started.json").stdout == "1\n"
    mini.sh(f"ln -sfn {mini.checkout}/hpckit hpckit")
    assert "nothing to submit" in mini.hpckit("submit", "flow.yaml").stderr
    mini.sh("touch go")
    assert gathered(mini, mini.unattended()) == GATHERED
    assert sorted(mini.lines("ran")) == ["gather", "note", "note", "read", "scale1", "scale2"]
