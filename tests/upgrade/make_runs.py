"""Makes the runs in runs/ with the last hpckit that wrote run format 1, on the mini cluster.

    python -m tests.upgrade.make_runs

The project's path stands in them as @PROJECT@. Their telemetry is left out.
"""

import io
import shlex
import shutil
import subprocess
import tarfile
from pathlib import Path

from tests.harness import REPOSITORY, MiniProject, until

HERE = Path(__file__).parent
RELEASED = "3dac233"


def archive_of_the_release():
    """None in a checkout that lacks the history."""
    done = subprocess.run(["git", "archive", RELEASED, "hpckit"], cwd=REPOSITORY, capture_output=True, check=False)
    return None if done.returncode else done.stdout


def copy_project(project):
    for file in (HERE / "project").glob("*.*"):
        project.write(file.name, file.read_bytes())


def make(name, commands):
    mini = MiniProject()
    try:
        copy_project(mini)
        mini.sh("mkdir old && tar -x -C old", stdin=archive_of_the_release())
        mini.sh(f"export PYTHONPATH=$PWD/old; {commands}")
        until(lambda: "RUNNING" not in mini.queue("%T"), "the running jobs")
        packed = subprocess.check_output(
            mini.command(
                f"tar -c -C {shlex.quote(mini.dir)}/.hpckit --exclude=usage --exclude=__pycache__ --exclude=.gitignore ."
            )
        )
    finally:
        mini.close()
    shutil.rmtree(target := HERE / "runs" / name, ignore_errors=True)
    with tarfile.open(fileobj=io.BytesIO(packed)) as archive:
        archive.extractall(target, filter="data")
    for file in (path for path in target.rglob("*") if path.is_file()):
        text = file.read_text()
        file.write_text(text.replace(mini.dir, "@PROJECT@").replace(mini.dir.replace("é", "\\u00e9"), "@PROJECT@"))


if __name__ == "__main__":
    make("finished", "hpckit submit flow.yaml --wait")
    make("failed", "touch crash; ! hpckit submit flow.yaml --wait")
    hold = "scontrol hold $(squeue -h -o '%F %j' | awk '/flow.scale/ {print $1}')"
    make(
        "queued",
        f"hpckit submit flow.yaml; {hold}; until ls .hpckit/*/batches/read/1/0/0.succeeded.json; do sleep 0.1; done",
    )
