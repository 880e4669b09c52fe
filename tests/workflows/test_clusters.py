"""`hpckit.Cluster`, on this machine and on Slurm alike."""

import json

import pytest

from tests.harness import until


@pytest.fixture
def stopped(project):
    yield project
    project.sh("hpckit cluster stop --all")


@pytest.mark.slow_on_cluster
def test_a_named_cluster_outlives_its_kernel_with_its_data(stopped):
    first = """
        import os, signal, hpckit
        from distributed import Client

        cluster = hpckit.Cluster(processes=2, name="mine", time="5m")
        client = Client(cluster)
        client.publish_dataset(answer=client.submit(os.getpid))
        print(client.get_dataset("answer").result(), flush=True)
        os.kill(os.getpid(), signal.SIGKILL)
        """
    stopped.write("first.py", first)
    pid = int(stopped.sh("python first.py", check=137).stdout)
    (listed,) = json.loads(stopped.sh("cd / && hpckit cluster list --json").stdout)
    assert (listed["name"], listed["state"], listed["workers"]) == ("mine", "running", 2)
    assert "other resources" in stopped.sh("hpckit cluster start mine --processes 3", check=2).stderr
    assert stopped.python("""
        import json, hpckit

        with hpckit.Cluster.attach("mine") as cluster:
            client = cluster.get_client()
            print(json.dumps([client.get_dataset("answer").result(), client.scheduler.address[:4]]))
        """) == [pid, "tls:"]
    assert stopped.sh("hpckit cluster list --json").stdout == "[]\n"
    assert "it was stopped" in stopped.sh("python -c 'import hpckit; hpckit.Cluster.attach(\"mine\")'", check=1).stderr


def test_an_idle_cluster_ends_itself(stopped):
    stopped.sh("hpckit cluster start lazy --processes 1 --idle 2s")
    until(lambda: stopped.sh("hpckit cluster list --json").stdout == "[]\n", "the idle limit")
    assert json.loads(stopped.sh("hpckit cluster list --all --json").stdout)[0]["message"] == "it was idle"


def test_a_cluster_that_dies_at_its_start_raises_with_its_log(stopped):
    stopped.write("broken/distributed.py", "raise RuntimeError('this install is broken')")
    start = 'import hpckit; hpckit.Cluster(processes=1, env={"PYTHONPATH": "broken"})'
    error = stopped.sh(f"python -c '{start}'", check=1).stderr
    assert "has ended" in error and "RuntimeError: this install is broken" in error


def test_tasks_that_kill_their_worker_again_and_again_do_not_end_the_cluster(local):
    assert (
        local.python("""
        import os, hpckit

        with hpckit.Cluster(processes=1, local=True) as cluster:
            client = cluster.get_client()
            for _ in range(2):
                assert "KilledWorker" in repr(client.submit(os._exit, 1, pure=False).exception())
            print(client.submit(abs, -7).result())
        """)
        == 7
    )


def test_workers_import_what_the_notebook_added_to_its_path(local):
    local.write("else {{ where/mine.py", "def answer():\n    return 42")
    seen = local.python("""
        import sys, hpckit

        sys.path.append("else {{ where")
        import mine

        with hpckit.Cluster(processes=1, local=True) as cluster:
            print(cluster.get_client().submit(mine.answer).result(30))
        """)
    assert seen == 42
