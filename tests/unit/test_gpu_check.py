"""The profile's `gpu_check` blames a node only if it has run."""

import psutil
import pytest

from hpckit.runtime.gpu_check import run_gpu_check
from tests.harness import states, until


@pytest.mark.parametrize(
    "check",
    ["true", "no-such-smi || true", "echo H100 | grep H100  # a comment", "exit 0", "true;", "test $# = 0"],
)
def test_a_check_passes_by_its_exit_code(check):
    assert run_gpu_check(check, ()) is None


@pytest.mark.parametrize(
    ("check", "said"),
    [
        ("echo GPU is lost; exit 15", "GPU is lost"),
        ("echo V100 | grep -q H100", "exit code 1"),
        (r"printf 'bad \xff' >&2; false", "bad \ufffd"),
        ("python3 -c 'raise RuntimeError(\"no GPU\")'", "RuntimeError: no GPU"),
    ],
)
def test_a_check_that_runs_and_fails_blames_the_node(check, said):
    fault = run_gpu_check(check, ())
    assert fault.is_of_node and fault.cause.endswith(f": {said}")


@pytest.mark.parametrize(
    ("check", "said"),
    [
        ("no-such-smi -L", "no-such-smi: command not found"),
        ("no-such-smi -L | grep -q H100", "no-such-smi: command not found"),
        ("test $(no-such-smi | wc -l) = 4", "no-such-smi: command not found"),
        ("/no/such/smi | grep -q H100", "/no/such/smi"),
        ("/etc/passwd", "/etc/passwd"),
        ("if true", "syntax error"),
        ("python3 -c 'import no_such_torch'", "no_such_torch"),
        ("python3 no_such_script.py", "no_such_script.py"),
    ],
)
def test_a_check_that_cannot_be_run_blames_the_profile(check, said):
    fault = run_gpu_check(check, ())
    assert not fault.is_of_node and said in fault.cause and "site profile" in fault.remedy


def test_the_check_has_the_modules_and_one_that_does_not_load_blames_the_profile(monkeypatch):
    module = '() { [ "$2" = cuda/12 ] && export LOADED=$2 || { echo "no module $2" >&2; return 1; }; }'
    monkeypatch.setenv("BASH_FUNC_module%%", module)
    assert run_gpu_check('test "$LOADED" = cuda/12', ["cuda/12"]) is None
    fault = run_gpu_check("true", ["cuda/99"])
    assert not fault.is_of_node and "no module cuda/99" in fault.cause


def test_a_check_that_hangs_blames_the_node_and_is_killed(tmp_path):
    fault = run_gpu_check(f"sleep 600 & echo $! > {tmp_path}/pid; wait", (), time_limit=1)
    assert fault.is_of_node and "hung for 1 s" in fault.cause
    pid = int((tmp_path / "pid").read_text())
    until(
        lambda: not [p for p in psutil.process_iter(["status"]) if p.pid == pid and p.info["status"] != "zombie"],
        "its end",
    )


def test_every_task_fails_in_words_and_no_node_is_blamed_for_a_check_that_is_not_found(local, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    local.write("site.yaml", "gpu_check: no-such-smi")
    flow = """
        steps:
          sweep: {sweep: {n: [1, 2, 3]}, run: 'echo {{ n }}', resources: {gpus: 1, time: 10s}}
          ranks: {launch: ranks, run: 'true', resources: {gpus: 1}}
        """
    status = local.finish(flow, "--site", "site.yaml", check=1)
    assert states(status, "sweep") + states(status, "ranks") == ["failed"] * 4
    for task in (task for step in status["steps"].values() for task in step["tasks"]):
        (failure,) = task["failures"]
        assert (failure["reason"], failure["node"]) == ("error", None)
        assert "gpu_check cannot be run: no-such-smi: command not found. Mend" in failure["message"]
