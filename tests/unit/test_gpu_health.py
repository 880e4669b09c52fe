"""What the doctor makes of a node's GPUs, with the real nvidia-ml-py on stand-ins for the driver and NVML."""

import os
import sys

import pytest

from hpckit.node import gpu_health, hardware
from hpckit.operations import gpus
from hpckit.system import cuda_errors
from tests import nvml


@pytest.fixture(scope="module")
def libraries(tmp_path_factory):
    return nvml.environment(tmp_path_factory.mktemp("driver"))


@pytest.fixture
def node(libraries, monkeypatch, tmp_path):
    """`node(**variables)` gives the findings of a node with two GPUs."""
    monkeypatch.setattr(hardware, "DEV", tmp_path)
    monkeypatch.setattr(gpus, "_installed_extra", lambda: None)

    def examine(is_simulated=False, **variables):
        for name, value in {**libraries, "CUDA_VISIBLE_DEVICES": "0,1", "MOCK_DEVICES": 2, **variables}.items():
            monkeypatch.setenv(name, str(value))
        return {"n1": gpus.examine_node(None, [], is_simulated)}

    return examine


def health(found, installed=2):
    return gpus.judge_health(found, {"n1": installed})


def test_the_codes_are_those_of_the_bindings():
    results = pytest.importorskip("cuda.bindings.driver").CUresult
    assert {code: results(code).name for code in cuda_errors.NODE_FAULTS} == cuda_errors.NODE_FAULTS


def test_sound_gpus_pass_and_those_that_the_job_did_not_get_are_counted(node):
    found = node()
    assert health(found) == gpus.Verdict("ok", "a CUDA context opens on 2 GPUs, and none reports a fault")
    assert health(found, installed=4).state == "warning" and "2 more, not tried" in health(found, 4).message


@pytest.mark.parametrize(
    ("variables", "place", "cause"),
    [
        ({"MOCK_RETAIN": "1:214"}, "GPU 1", "cuDevicePrimaryCtxRetain gave"),
        ({"MOCK_INIT": 803, "MOCK_NVML_INIT": 18}, "GPU 0,1", "differ in version"),
        ({"MOCK_NVML_QUERY": "1:16"}, "GPU 1", "it requires a reset"),
        ({"MOCK_NVML_QUERY": "0:15"}, "GPU 0", "it is lost"),
        ({"MOCK_NVML_ECC": "1:3"}, "GPU 1", "3 uncorrected memory errors"),
    ],
)
def test_a_broken_gpu_is_named_as_the_fault_of_its_node(node, variables, place, cause):
    verdict = health(node(**variables))
    assert verdict.state == "failed" and verdict.message.startswith(f"n1 {place} (the node's fault): ")
    assert cause in verdict.message and "software" not in verdict.message and "exclude" in verdict.remedy


@pytest.mark.parametrize(
    ("variables", "remedy"),
    [({"MOCK_INIT": 34}, "stubs"), ({"MOCK_NVML_INIT": 18}, "LD_LIBRARY_PATH"), ({"MOCK_RETAIN": "0:2"}, "holds")],
)
def test_a_fault_of_the_software_excludes_no_node(node, variables, remedy):
    verdict = health(node(**variables))
    assert verdict.state == "failed" and "(the software's fault)" in verdict.message
    assert remedy in verdict.remedy and "exclude" not in verdict.remedy


def test_a_library_that_does_not_load_is_the_fault_of_the_software(node, tmp_path):
    (tmp_path / "libcuda.so.1").write_text("not a library")
    verdict = health(node(LD_LIBRARY_PATH=tmp_path))
    assert "(the software's fault): the driver's library cannot be loaded" in verdict.message
    assert "simulated_gpus" in verdict.remedy and "exclude" not in verdict.remedy


def test_a_gauge_that_is_not_supported_is_no_fault_and_one_that_is_forbidden_is_a_warning(node):
    assert health(node(MOCK_NVML_QUERY="0:3")).state == "ok"
    verdict = health(node(MOCK_NVML_QUERY="0:4"))
    assert verdict.state == "warning" and "n1 GPU 0: NVML says: Insufficient Permissions" in verdict.message


def test_contexts_are_opened_without_the_extra(node, tmp_path):
    (tmp_path / "pynvml.py").write_text("raise ImportError")
    verdict = health(node(PYTHONPATH=tmp_path))
    assert verdict.state == "warning" and "opens on 2 GPUs" in verdict.message and "`nvidia`" in verdict.remedy


def test_a_gpu_that_hangs_does_not_hide_the_others(libraries, monkeypatch):
    for name, value in {**libraries, "MOCK_DEVICES": "2", "MOCK_NVML_HANG": "0:1"}.items():
        monkeypatch.setenv(name, value)
    hung, sound = gpu_health.examine(["0", "1"], time_limit=4)
    assert hung.faults == [gpu_health.Fault("it did not answer in 4 s", gpu_health.NODE_REMEDY, is_of_node=True)]
    assert sound.is_open and not sound.faults


@pytest.mark.parametrize(
    ("driver", "capability", "state", "words"),
    [
        (
            13000,
            75,
            "ok",
            "CUDA 13.0 and compute capability 7.5, the wave solver and the renderer need the extra `cuda13`",
        ),
        (13000, 70, "ok", "the extra `cuda12`"),
        (12040, 90, "ok", "the extra `cuda12`"),
        (11080, 80, "warning", "cannot use the GPUs"),
        (12040, 60, "warning", "cannot use the GPUs"),
    ],
)
def test_the_extra_goes_by_the_driver_and_the_gpu(node, driver, capability, state, words):
    verdict = gpus.judge_extra(node(MOCK_DRIVER=driver, MOCK_CC=capability))
    assert verdict.state == state and words in verdict.message


def test_an_installed_extra_that_does_not_fit_is_a_warning(node, monkeypatch):
    monkeypatch.setattr(gpus, "_installed_extra", lambda: "cuda13")
    verdict = gpus.judge_extra(node(MOCK_CC=70))
    assert verdict.state == "warning" and "`cuda12` in its place" in verdict.remedy


def test_simulated_and_amd_gpus_need_no_cuda_driver(node, tmp_path, monkeypatch):
    assert health(node(is_simulated=True, MOCK_INIT=100)) == gpus.Verdict("skipped", "the GPUs are simulated")
    (tmp_path / "kfd").touch()
    (tmp_path / "amd-smi").write_text('#!/bin/sh\necho \'[{"gpu": 0}, {"gpu": 1}]\'')
    (tmp_path / "amd-smi").chmod(0o755)
    monkeypatch.setitem(sys.modules, "pynvml", None)
    found = node(MOCK_INIT=100, PATH=f"{tmp_path}:{os.environ['PATH']}")
    assert health(found).state == "ok" and gpus.judge_extra(found) is None
