"""Tries each NVIDIA GPU in a process of its own, and tells a fault of the node from one of the software."""

from __future__ import annotations

import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from hpckit.node.children import describe_exit
from hpckit.node.limited import finish_by
from hpckit.system.cuda_errors import is_node_fault

#: Seconds in which all of a node's GPUs must answer. A driver that is not kept loaded takes many.
TIME_LIMIT = 45.0
NODE_REMEDY = "Tell the site, and until then exclude the node with `sbatch: {exclude: NODE}` in the profile."
_SOFTWARE_REMEDY = "Check the profile's modules and LD_LIBRARY_PATH, which must lead to the node's own driver."
#: By CUresult.
_CUDA_REMEDIES = {
    2: "Another process holds the GPU's memory; `nvidia-smi` on the node lists it.",
    34: "That libcuda.so.1 is the toolkit's stub. Take its stubs folder out of LD_LIBRARY_PATH.",
    804: "That libcuda.so.1 is from cuda-compat, which this GPU does not support. Take it out of LD_LIBRARY_PATH.",
}

#: NVML's codes for a broken GPU, with words of our own: its package has none for some, and odd ones for others.
_NVML_BROKEN = {
    8: "it has too little power",
    10: "it timed out",
    11: "its interrupts do not work",
    14: "its infoROM is corrupted",
    15: "it is lost",
    16: "it requires a reset",
    28: "it is not found",
    999: "it has an unknown error",
}
#: These come from the node's own driver, or from another libnvidia-ml.so.1 that the software has put before it.
_NVML_DRIVER = {9: "the driver is not loaded", 18: "the driver and its library differ in version"}
#: Not supported, no such function, no data and no ECC on a vGPU: a sound GPU that lacks a gauge.
_NVML_NO_GAUGE = (3, 13, 21, 22)


@dataclass(frozen=True)
class Fault:
    cause: str
    remedy: str
    is_of_node: bool = False


@dataclass
class GpuHealth:
    id: str
    #: Whether a context was opened on it.
    is_open: bool = False
    #: The driver's CUDA version, as 12040 for 12.4, and the compute capability, as 70 for 7.0.
    driver: int | None = None
    capability: int | None = None
    faults: list[Fault] = field(default_factory=list)
    #: Why its health could not be read, though nothing shows it to be broken.
    doubts: list[Fault] = field(default_factory=list)


def examine(ids: Sequence[str], time_limit: float = TIME_LIMIT) -> list[GpuHealth]:
    """A GPU that hangs or crashes its driver takes neither this process nor the other GPUs' findings with it."""
    command = [sys.executable, "-P", str(Path(__file__).with_name("gpu_trial.py"))]
    deadline, found = time.monotonic() + time_limit, []
    with contextlib.ExitStack() as stack:
        trials = []
        for gpu in ids:
            output = stack.enter_context(tempfile.TemporaryFile())
            env = {"CUDA_DEVICE_ORDER": "PCI_BUS_ID", **os.environ, "CUDA_VISIBLE_DEVICES": gpu}
            process = subprocess.Popen([*command, gpu], stdin=subprocess.DEVNULL, stdout=output, env=env)
            trials.append((gpu, process, output))
        for gpu, process, output in trials:
            code = finish_by(process, deadline)
            if code is None:
                fault = Fault(f"it did not answer in {time_limit:g} s", NODE_REMEDY, is_of_node=True)
                found.append(GpuHealth(gpu, faults=[fault]))
            elif code:
                fault = Fault(f"the program that opens it ended badly: {describe_exit(code)}", _SOFTWARE_REMEDY)
                found.append(GpuHealth(gpu, faults=[fault]))
            else:
                output.seek(0)
                found.append(_judge(gpu, json.loads(output.read().splitlines()[-1])))
    return found


def _judge(gpu: str, answers: Mapping[str, Any]) -> GpuHealth:
    cuda = answers["cuda"]
    health = GpuHealth(gpu, driver=cuda.get("driver"))
    if "capability" in cuda:
        health.capability = 10 * cuda["capability"][0] + cuda["capability"][1]
    if "no_library" in cuda:
        remedy = "Load the driver's module in the profile's `modules`, or give a container --nv. "
        remedy += "If no hardware stands behind these GPUs, set `simulated_gpus: true`."
        health.faults.append(Fault(f"the driver's library cannot be loaded: {cuda['no_library']}", remedy))
    elif "code" in cuda:
        code = cuda["code"]
        cause = f"{cuda['function']} gave {cuda['name'] or 'an error'} ({code})"
        if is_node_fault(code):
            health.faults.append(Fault(cause, NODE_REMEDY, is_of_node=True))
        else:
            health.faults.append(Fault(cause, _CUDA_REMEDIES.get(code, _SOFTWARE_REMEDY)))
    else:
        health.is_open = True
    _judge_nvml(health, answers["nvml"])
    return health


def _judge_nvml(health: GpuHealth, nvml: Mapping[str, Any]) -> None:
    if "no_package" in nvml:
        health.doubts.append(Fault("nvidia-ml-py is not installed", "Install hpckit's extra `nvidia`."))
        return
    driver_is_broken = any(fault.is_of_node for fault in health.faults)
    if nvml.get("memory_errors"):
        cause = f"it has {nvml['memory_errors']} uncorrected memory errors"
        health.faults.append(Fault(cause, NODE_REMEDY, is_of_node=True))
    for code, text in dict(nvml["refusals"]).items():
        if code in _NVML_BROKEN:
            health.faults.append(Fault(f"NVML says that {_NVML_BROKEN[code]}", NODE_REMEDY, is_of_node=True))
        elif code in _NVML_DRIVER and driver_is_broken:
            health.faults.append(Fault(f"NVML says that {_NVML_DRIVER[code]}", NODE_REMEDY, is_of_node=True))
        elif code in _NVML_DRIVER:
            health.faults.append(Fault(f"NVML says that {_NVML_DRIVER[code]}", _SOFTWARE_REMEDY))
        elif code not in _NVML_NO_GAUGE:
            remedy = "Reports may lack this GPU's readings. A MIG slice or a container may not be allowed them."
            health.doubts.append(Fault(f"NVML says: {text}", remedy))
