import os
import signal
import subprocess

import pytest
from hypothesis import settings

from tests.domains import Some, workers
from tests.harness import CLUSTER, SHARED, LocalProject, MiniProject, root

# A shell ignores SIGINT in what it starts in the background, and every process of the tests would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=100)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _no_profile_of_the_user(monkeypatch, tmp_path_factory):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path_factory.getbasetemp() / "config"))
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
    monkeypatch.delenv("HPCKIT_SITE", raising=False)


@pytest.fixture
def shared():
    """Captures from real sites and published data sets, which are not part of the repository."""
    if not SHARED.is_dir():
        pytest.skip(f"needs the captures and data sets in {SHARED}")
    return SHARED


@pytest.fixture(scope="session")
def cluster():
    started = subprocess.run([CLUSTER, "up"], capture_output=True, text=True, check=False)
    if started.returncode == 3 and not os.environ.get("CI"):
        pytest.skip(f"the mini cluster needs Docker: {started.stderr.strip()}")
    assert started.returncode == 0, started.stderr
    root("login", "find /shared -maxdepth 1 -name 'test-*' -exec rm -rf {} +")
    return {"limits_memory": "NOT enforced" not in started.stderr}


@pytest.fixture
def mini(cluster):
    """A project folder on the mini cluster's login node."""
    project = MiniProject()
    yield project
    project.close()


@pytest.fixture
def local(tmp_path):
    """A project folder on this machine, with a space and an accent in its path."""
    return LocalProject(tmp_path / "mon projet é")


@pytest.fixture(params=["local", pytest.param("mini", marks=pytest.mark.cluster)])
def project(request):
    return request.getfixturevalue(request.param)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    for item in items:
        if "cluster" in item.fixturenames:
            item.add_marker(pytest.mark.cluster)
        if item.get_closest_marker("cluster") and item.get_closest_marker("slow_on_cluster"):
            item.add_marker(pytest.mark.slow)
        if item.get_closest_marker("cluster") and config.pluginmanager.hasplugin("xdist"):
            item.add_marker(pytest.mark.xdist_group("cluster"))
    # The chaos run goes last, since Slurm may be slow to get over it.
    items.sort(key=lambda item: "chaos" in item.nodeid)


@pytest.fixture(scope="module")
def on():
    """`on(n)` is a Dask client with n workers, up to 8; `on(0)` is no client."""
    with workers(8) as client:
        yield lambda count: Some(client, count) if count else None
