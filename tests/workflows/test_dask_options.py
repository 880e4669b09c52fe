"""`dask_worker` and `dask_protocol` where their packages are missing, and workers that can never work."""

import json

import pytest

from tests.harness import until

STEP = "steps: {a: {launch: dask, run: 'true', resources: {gpus: 1}%s}}"


@pytest.fixture
def local(local, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    yield local
    local.sh("hpckit cluster stop --all")


def test_missing_ucx_is_refused_before_a_cluster_has_a_job(local):
    said = local.sh("hpckit cluster start fast --local --protocol ucx", check=2).stderr
    assert "cluster fast: UCX is asked for" in said and "distributed-ucxx-cu12" in said
    assert json.loads(local.sh("hpckit cluster list --all --json").stdout) == []
    said = local.sh("python -c 'import hpckit; hpckit.Cluster(local=True, protocol=\"UCX\")'", check=1).stderr
    assert "protocol: 'UCX' is not one of tls, ucx\n  Did you mean 'ucx'?" in said


@pytest.mark.parametrize(
    ("profile", "cause"),
    [("dask_protocol: ucx", "has no distributed-ucxx"), ("dask_worker: dask-cuda", "has no dask-cuda")],
)
def test_a_missing_package_fails_the_plan_or_else_the_step_and_blames_no_node(local, profile, cause):
    local.write("site.yaml", profile)
    local.write("flow.yaml", STEP % "")
    said = local.hpckit("plan", "flow.yaml", "--site", "site.yaml", check=2).stderr
    assert "flow.yaml:1: steps.a.launch" in said and cause in said
    status = local.finish(STEP % ", env: {PYTHONPATH: elsewhere}", "--site", "site.yaml", check=1)
    (failure,) = status["steps"]["a"]["tasks"][0]["failures"]
    assert (failure["reason"], failure["node"]) == ("error", None) and cause in failure["message"]


def test_a_plan_warns_of_ucx_and_simulated_gpus_need_no_dask_cuda(local):
    local.write("flow.yaml", STEP % ", env: {PYTHONPATH: elsewhere}")
    local.write("site.yaml", "dask_protocol: ucx")
    assert "can run any code as you" in local.hpckit("plan", "flow.yaml", "--site", "site.yaml").stdout
    local.write("flow.yaml", STEP % "")
    local.write("site.yaml", "{dask_worker: dask-cuda, simulated_gpus: true}")
    assert "UCX" not in local.hpckit("plan", "flow.yaml", "--site", "site.yaml").stdout


#: As a preload, it ends each worker once that has reached the scheduler.
DYING = """
    import os

    def dask_setup(worker):
        worker.start_periodic_callbacks = lambda: worker.loop.call_later(0.1, os._exit, 3)
    """


def test_a_cluster_ends_if_its_worker_keeps_dying_after_it_has_arrived(local, monkeypatch):
    local.write("dying.py", DYING)
    monkeypatch.setenv("DASK_DISTRIBUTED__WORKER__PRELOAD", "['dying.py']")
    local.sh("hpckit cluster start doomed --local --processes 1 --no-wait")

    def ended():
        (cluster,) = json.loads(local.sh("hpckit cluster list --all --json").stdout)
        return cluster["state"] == "failed" and cluster

    log = local.sh(f"hpckit logs '{until(ended, 'the cluster to give up')['dir']}' dask").stdout
    assert log.count("starting it again") == 4 and "is not started again" in log


def test_a_cluster_ends_if_its_worker_runs_tasks_and_dies_whenever_it_hands_a_result_over(local):
    script = """
        import os, hpckit

        class Fatal:
            def __reduce__(self):
                os._exit(3)

        cluster = hpckit.Cluster(processes=1, local=True)
        try:
            cluster.get_client().submit(Fatal).result(60)
        finally:
            print(cluster.logs())
        """
    local.write("fatal.py", script)
    assert "is not started again" in local.sh("python fatal.py", check=1).stdout


@pytest.mark.slow
def test_an_elastic_cluster_gives_up_on_workers_that_keep_dying_after_they_have_arrived(mini):
    mini.write("dying.py", DYING)
    start = "python -c 'import hpckit; hpckit.ElasticCluster(1).wait_for_workers(2, 200)'"
    error = mini.sh(f"DASK_DISTRIBUTED__WORKER__PRELOAD=\"['dying.py']\" {start}", check=1).stderr
    assert "3 jobs in a row ended since their workers kept dying" in error and not mini.queue()
