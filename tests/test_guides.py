"""The tutorial, the how-to pages and the README's example do what they show."""

import shlex
import shutil
import sys

import pytest
from PIL import Image

from tests.harness import REPOSITORY, MiniProject, states
from tests.manual import DOCS, blocks, first_missing, follow


def test_a_line_that_is_shown_must_be_printed_whole_and_in_order():
    printed = "run a-1f: failed\n  3 succeeded  2s\n"
    assert first_missing(["run a-…: failed", "…", "  3 succeeded"], printed) is None
    assert first_missing(["  3 succeeded", "run a-…"], printed) == "run a-…"
    assert first_missing(["run a-1"], printed) == "run a-1"


@pytest.fixture
def laptop(local):
    """Where the first part of the tutorial ends."""
    shutil.copytree(DOCS / "tutorial/cooling", local.dir, dirs_exist_ok=True)
    follow(local, "tutorial/laptop.md")
    return local


def test_the_tutorial_on_a_laptop_ends_with_its_table_and_its_picture(laptop):
    assert len(laptop.lines("cups.csv")) == 5
    with Image.open(f"{laptop.dir}/results/cups.png") as made, Image.open(DOCS / "images/cups.png") as shown:
        assert made.size == shown.size


def test_the_tutorial_goes_on_on_the_mini_cluster(laptop, mini):
    (moving,) = blocks("tutorial/cluster.md", "sh")
    moving = moving.replace("=cooling", "=" + shlex.quote(mini.dir.removeprefix("/shared/")))
    laptop.sh(f"set -e; CHECKOUT={shlex.quote(str(REPOSITORY))}\n{moving}")
    follow(mini, "tutorial/cluster.md")
    (task,) = mini.json("status", "ranks")["steps"]["hello"]["tasks"]
    assert task["attempts"] == 2 and sorted(task["nodes"]) in (["gpu01", "gpu03"], ["gpu02", "gpu04"])
    assert mini.exists("results/cups.png") and mini.exists("report.html")


def test_a_new_centre(mini):
    mini.profile()
    mini.follow_rules("account")
    follow(mini, "how-to/new-centre.md")
    assert "account" in mini.read("site.yaml")


@pytest.mark.slow
def test_pytorch(mini):
    if not (REPOSITORY / ".pytorch/installed").exists():
        pytest.skip("needs PyTorch, which `make pytorch` installs")
    follow(mini, "how-to/pytorch.md", {"conda: torch": f"conda: {mini.checkout}/.pytorch"})
    (task,) = mini.json("status")["steps"]["train"]["tasks"]
    assert len(task["nodes"]) == 2 and mini.exists(task["outputs"]["weights"])


@pytest.mark.slow
@pytest.mark.skipif(MiniProject.release == "26.05", reason="Debian builds it without PMIx, which Open MPI needs")
def test_an_mpi_code_goes_on_from_its_restart_files(mini):
    follow(mini, "how-to/mpi.md")
    assert mini.hpckit("logs", "solve", "--rank", 0).stdout.count("starting at step 0\n") == 1


def test_short_tasks_load_their_model_once_for_each_worker(mini):
    follow(mini, "how-to/short-tasks.md")
    assert mini.hpckit("logs", "score").stdout.count("loading the model") in (1, 2)


@pytest.mark.slow
def test_a_notebook_s_cells_leave_no_job_behind(mini):
    follow(mini, "how-to/notebook.md")
    assert mini.unattended()["state"] == "succeeded"


@pytest.mark.slow
def test_a_nightly_store(mini):
    follow(mini, "how-to/nightly.md")
    assert "archive" not in mini.sh("crontab -l", check=None).stdout


def test_conda_and_containers(local, monkeypatch):
    """Both are stand-ins. tests/workflows/test_environments.py has the real ones."""
    local.write("envs/analysis/conda-meta/history", "")
    local.write("tools.sif", "an image")
    local.write(
        "bin/apptainer", '#!/bin/bash\nuntil [[ $1 == */tools.sif ]]; do shift; done\ntouch "$1.used"\nexec "${@:2}"'
    )
    local.sh(
        f"chmod +x bin/apptainer; mkdir envs/analysis/bin; ln -s {shlex.quote(sys.executable)} envs/analysis/bin/python3"
    )
    monkeypatch.setenv("PATH", f"{local.dir}/bin", prepend=":")
    follow(local, "how-to/environments.md", {"--wait": "--local"})
    assert local.exists("tools.sif.used")


def test_coming_from_other_tools(mini):
    follow(mini, "how-to/switching.md")
    assert states(mini.json("status", "count"), "count") == ["succeeded"] * 2


@pytest.mark.slow
def test_the_readme_s_campaign_ends_with_nobody_logged_in(mini):
    for name in ("a", "b"):
        mini.write(f"systems/{name}.gro", name)
    # One of the 16 simulations always fails.
    mini.write("simulate.sh", '#!/bin/bash\n[ "$(cat "$1") $2 $3" != "a 280 0" ] && echo "$2" > "$4"')
    mini.write("measure", '#!/bin/bash\ncat "$1"')
    mini.sh("chmod +x simulate.sh measure")
    mini.write(
        "analysis.py",
        """
        def pick(cases, scores):
            return [max(zip(cases, scores), key=lambda pair: pair[1])[0]["system"]]

        def refine(system, previous):
            return {"converged": previous is not None}
        """,
    )
    (flow,) = blocks(REPOSITORY / "README.md", "yaml")
    mini.write("flow.yaml", flow)
    mini.hpckit("submit", "flow.yaml")
    status = mini.unattended(timeout=300)
    assert status["state"] == "succeeded" and states(status, "simulate").count("failed") == 1
    assert [task["value"] for task in status["steps"]["refine"]["tasks"]] == [{"converged": True}]
