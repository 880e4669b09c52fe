"""The real dask-cuda and distributed-ucxx, from `make dask-cuda`. Only the driver and NVML are stand-ins."""

import json
import os
import shlex
import textwrap
from pathlib import Path

import pytest

from tests import nvml
from tests.harness import REPOSITORY, only

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not (REPOSITORY / ".dask-cuda/installed").exists(), reason="needs `make dask-cuda`"),
]

FACTS = """
    import os

    import psutil


    def facts(dask_worker):
        from cuda.bindings import driver

        listening = [own for own in psutil.Process().net_connections() if own.status == "LISTEN"]
        return {
            "name": dask_worker.name,
            "visible": os.environ["CUDA_VISIBLE_DEVICES"],
            "scheme": dask_worker.address.partition(":")[0],
            "scheduler": dask_worker.scheduler.address.partition(":")[0],
            "ports": len({own.laddr.port for own in listening}),
            "store": type(dask_worker.data).__name__,
            "device_limit": dask_worker.data.device_buffer.n,
            "plugins": sorted(type(plugin).__name__ for plugin in dask_worker.plugins.values()),
            "resources": dask_worker.state.total_resources,
            "has_context": bool(int(driver.cuCtxGetCurrent()[1])),
        }


    def main(ctx):
        return sorted(ctx.client.run(facts).values(), key=lambda own: own["name"])


    def die(ctx):
        ctx.client.submit(os._exit, 7).result()
    """


@pytest.fixture(scope="module")
def libraries(tmp_path_factory):
    return nvml.environment(tmp_path_factory.mktemp("driver"))


def enter(project, variables):
    """From now on the project's commands have dask-cuda's Python, these variables, and no other libraries."""
    exported = " ".join(f"{name}={shlex.quote(value)}" for name, value in variables.items())
    python = f"{project.checkout}/.dask-cuda/bin/python"
    setup = f"""
        export {exported} PYTHONPATH={project.checkout} MOCK_DEVICES=8
        export UCX_TLS=tcp UCX_MODULES=^cuda  # the emulated driver lacks what the CUDA transports call
        export UCX_WARN_UNUSED_ENV_VARS=n  # it would warn on standard output
        python() {{ {python} "$@"; }}
        hpckit() {{ python -m hpckit "$@"; }}
        """
    command = project.command
    project.command = lambda script: command(textwrap.dedent(setup) + script)
    project.write("facts.py", FACTS)
    return project


@pytest.fixture
def here(local, libraries):
    local.write("site.yaml", "dask_worker: dask-cuda")
    yield enter(local, {**libraries, "CUDA_VISIBLE_DEVICES": "0,1", "HPCKIT_SITE": f"{local.dir}/site.yaml"})
    local.sh("hpckit cluster stop --all")


@pytest.fixture
def there(mini, libraries):
    for folder in libraries["LD_LIBRARY_PATH"].split(os.pathsep)[:2]:  # NVML's and the driver's
        for library in Path(folder).glob("lib*.so.1"):
            mini.write(f"driver/{library.name}", library.read_bytes())
    mini.profile(simulated_gpus=False, dask_worker="dask-cuda")
    return enter(mini, {"LD_LIBRARY_PATH": f"{mini.dir}/driver"})


def test_a_step_gets_dask_cudas_store_and_context_on_workers_that_are_otherwise_as_ever(here):
    here.finish("steps: {a: {launch: dask, call: 'facts:main', resources: {gpus: 2}}}")
    found = here.python("import json, hpckit; print(json.dumps(hpckit.open_run('flow').values('a')[0]['value']))")
    assert [(own.pop("name"), own.pop("visible")) for own in found] == [(0, "0,1"), (1, "1,0")]
    assert found[0].pop("device_limit") == found[1].pop("device_limit") == pytest.approx(0.8 * 2**34)
    plugins = found[0]["plugins"]
    assert {"RMMSetup", "CUDFSetup"} <= set(plugins) and "CPUAffinity" not in plugins
    same = {"scheme": "tls", "scheduler": "tls", "ports": 1, "store": "DeviceHostFile", "resources": {"GPU": 1}}
    assert found == [{**same, "plugins": plugins, "has_context": True}] * 2
    assert "Traceback" not in here.hpckit("logs", "a").stdout


def test_a_step_fails_when_a_worker_dies(here):
    status = here.finish("steps: {a: {launch: dask, call: 'facts:die', resources: {gpus: 1}}}", check=1)
    assert only(status, "a")["state"] == "failed" and "ended with exit code 7" in here.hpckit("logs", "a").stdout


@pytest.mark.parametrize(
    ("variable", "reason", "cause"),
    [("MOCK_INIT: 34", "error", "dask-cuda cannot use GPU"), ("MOCK_RETAIN: '1:214'", "gpu", "GPU 1 of")],
)
def test_a_gpu_that_does_not_open_blames_its_node_only_if_that_is_broken(here, variable, reason, cause):
    flow = f"steps: {{a: {{launch: dask, call: 'facts:main', resources: {{gpus: 2}}, env: {{{variable}}}}}}}"
    (failure,) = only(here.finish(flow, check=1), "a")["failures"]
    assert failure["reason"] == reason and cause in failure["message"] and bool(failure["node"]) == (reason == "gpu")


def test_a_standing_cluster_shares_a_gpus_memory_and_restarts_a_dead_worker_on_its_gpu(here):
    before, after, limits = here.python("""
        import json, os, signal, time, hpckit, facts

        def places():
            return sorted([w["name"], w["node"], w["gpu_id"]] for w in client.scheduler_info(-1)["workers"].values())

        with hpckit.Cluster(1, gpu_share=0.5, local=True) as cluster:
            client = cluster.get_client()
            before, pids = places(), set(client.run(os.getpid).values())
            os.kill(min(pids), signal.SIGKILL)
            while len(new := set(client.run(os.getpid, on_error="ignore").values())) < 2 or new == pids:
                time.sleep(0.1)
            print(json.dumps([before, places(), [own["device_limit"] for own in client.run(facts.facts).values()]]))
        """)
    assert before == after == [[rank, os.uname().nodename, "0"] for rank in (0, 1)]
    assert limits == [pytest.approx(0.4 * 2**34)] * 2


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("env={'MOCK_INIT': '34'}", "dask-cuda cannot use GPU 0: cuInit gave"),
        ("env={'PYTHONPATH': 'broken'}", "dask-cuda cannot be imported: no bindings"),
        ("env={'UCX_TLS': 'no-such'}, protocol='ucx'", "UCX does not start: UCX"),
    ],
)
def test_a_standing_cluster_does_not_restart_a_worker_that_cannot_work(here, options, cause):
    here.write("broken/dask_cuda.py", "raise ImportError('no bindings')")
    here.write("start.py", f"import hpckit; hpckit.Cluster(1, local=True, {options})")
    said = here.sh("python start.py", check=1).stderr
    assert cause in said and "starting it again" not in said


UCX = """
    import json, hpckit

    with hpckit.Cluster({size}, name="fast", time="5m", protocol="ucx", local={local}) as cluster:
        client = cluster.get_client()
        made = client.submit(bytes, 10**7, workers=[0])
        length = client.submit(len, made, workers=[max(w["name"] for w in cluster.scheduler_info["workers"].values())])
        try:
            hpckit.Cluster({size}, name="fast", time="5m", local={local})
        except hpckit.InputError as error:
            refusal = error.cause
        schemes = [address.partition(":")[0] for address in (client.scheduler.address, *client.nthreads())]
        print(json.dumps([length.result(60), len(made.result(60)), schemes, refusal]))
    """


@pytest.mark.parametrize("size", ["processes=2", "gpus=2"])
def test_ucx_carries_the_workers_data_and_the_scheduler_keeps_tls(here, size):
    here.write("fast.py", UCX.format(size=size, local=True))
    done = here.sh("python fast.py")
    *lengths, schemes, refusal = json.loads(done.stdout)
    assert lengths == [10**7] * 2 and schemes == ["tls", "ucx", "ucx"]
    assert "other resources, software or protocol" in refusal and "can run any code as you" in done.stderr


def test_a_step_has_ucx_by_the_profile_and_its_log_says_so(here):
    here.write("site.yaml", "{dask_worker: dask-cuda, dask_protocol: ucx}")
    here.finish("steps: {a: {launch: dask, call: 'facts:main', resources: {gpus: 2}}}")
    assert "2 Dask workers on 1 node, over UCX, with no TLS" in here.hpckit("logs", "a").stdout


def test_ucx_carries_data_between_nodes(there):
    there.write("fast.py", UCX.format(size="nodes=2, gpus_per_node=1", local=False))
    assert json.loads(there.sh("python fast.py").stdout)[:3] == [10**7, 10**7, ["tls", "ucx", "ucx"]]


@pytest.mark.parametrize("protocol", ["tls", "ucx"])
def test_an_elastic_jobs_worker_hands_its_results_on_when_it_is_told_to_end(there, protocol):
    assert there.python(f"""
        import json, os, signal, time, hpckit, facts

        def work():
            with open("ran", "a") as ran:
                ran.write("once\\n")
            return 42

        with hpckit.ElasticCluster(2, time="5m", protocol="{protocol}") as cluster:
            cluster.wait_for_workers(2, 120)
            client = cluster.get_client()
            found = [(own["store"], own["scheme"]) for own in client.run(facts.facts).values()]
            result = client.submit(work)
            result.result(60)
            (holder,) = client.who_has(result)[result.key]
            client.run(lambda: os.kill(os.getpid(), signal.SIGTERM), workers=[holder], on_error="ignore")
            while holder in client.nthreads():
                time.sleep(0.1)
            print(json.dumps([found, result.result(60), open("ran").read()]))
        """) == [[["DeviceHostFile", protocol]] * 2, 42, "once\n"]


def test_the_doctor_opens_every_gpu_of_its_nodes_and_runs_the_check_with_the_modules(there):
    there.write("modules/smi", "#%Module\nsetenv HAS_SMI yes\n")
    there.profile(simulated_gpus=False, modules="smi", gpu_check='test "$HAS_SMI" = yes')
    doctor = "MODULEPATH=$PWD/modules MOCK_CC=70 hpckit doctor --json"
    checks = {check["name"]: check for check in json.loads(there.sh(doctor).stdout)["checks"]}
    gpus = 3 * int(there.sh("sinfo -h -n gpu01 -o %G | head -1").stdout.partition("(")[0].rpartition(":")[2])
    assert gpus > 3 and checks["gpus"]["message"] == f"a CUDA context opens on {gpus} GPUs, and none reports a fault"
    assert "`cuda12`" in checks["cuda"]["message"]
    checks = {
        check["name"]: check for check in json.loads(there.sh(f"MOCK_NVML_QUERY=1:16 {doctor}", 1).stdout)["checks"]
    }
    assert checks["gpus"]["message"].endswith("GPU 1 (the node's fault): NVML says that it requires a reset")
