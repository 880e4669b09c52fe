import re


def pytest_on_login_node(mini, path, *words):
    command = f"HPCKIT_TEST_SLURM=1 python -m pytest -q -p no:cacheprovider --basetemp=/shared/test-{len(path)} /opt/hpckit/{path}"
    summary = mini.sh(" ".join((command, *words))).stdout.splitlines()[-1]
    return int(re.search(r"(\d+) passed", summary)[1])


def test_the_slurm_back_end_keeps_the_contract(mini):
    assert pytest_on_login_node(mini, "tests/contract/test_backend.py", "-k", "'slurm and not pyslurm'") == 11


def test_so_does_pyslurm(mini):
    mini.require_pyslurm()
    assert pytest_on_login_node(mini, "tests/contract/test_backend.py", "-k", "pyslurm") == 11


def test_stores_work_with_the_newer_python_numpy_and_zarr_of_the_containers(mini):
    assert pytest_on_login_node(mini, "tests/unit/test_store.py") > 20


def test_tls_works_with_the_python_and_openssl_of_the_containers(mini):
    assert pytest_on_login_node(mini, "tests/unit/test_tls.py") == 2
