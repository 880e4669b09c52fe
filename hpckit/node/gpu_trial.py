"""A program that opens a context on the one visible NVIDIA GPU, asks NVML about it, and prints the answers as JSON.

It is run as a file, with the GPU's id as its argument, and imports nothing of hpckit. `gpu_health` judges the answers.
"""

from __future__ import annotations

import ctypes
import json
import sys
from collections.abc import Callable
from typing import Any

#: Two values of CUdevice_attribute.
_CAPABILITY_MAJOR, _CAPABILITY_MINOR = 75, 76


class DriverError(Exception):
    """Its arguments are the function and the CUresult."""


def open_context() -> dict[str, Any]:
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError as error:
        return {"no_library": str(error)}

    def call(function: str, *arguments: Any) -> None:
        code = getattr(driver, function)(*arguments)
        if code:
            raise DriverError(function, code)

    def ask(function: str, *arguments: Any) -> int:
        answer = ctypes.c_int()
        call(function, ctypes.byref(answer), *arguments)
        return answer.value

    found: dict[str, Any] = {}
    context = ctypes.c_void_p()
    try:
        call("cuInit", 0)
        found["driver"] = ask("cuDriverGetVersion")
        device = ask("cuDeviceGet", 0)
        found["capability"] = [ask("cuDeviceGetAttribute", n, device) for n in (_CAPABILITY_MAJOR, _CAPABILITY_MINOR)]
        call("cuDevicePrimaryCtxRetain", ctypes.byref(context), device)
        call("cuCtxSetCurrent", context)
        call("cuCtxSynchronize")
    except DriverError as error:
        function, code = error.args
        name = ctypes.c_char_p()
        driver.cuGetErrorName(code, ctypes.byref(name))
        found |= {"function": function, "code": code, "name": (name.value or b"").decode()}
    return found


def ask_nvml(gpu: str) -> dict[str, Any]:
    """`refusals` are the code and the text of each error. `memory_errors` is left out if it is not told."""
    try:
        import pynvml as nvml
    except ImportError:
        return {"no_package": True}
    try:
        nvml.nvmlInit()
        handle = nvml.nvmlDeviceGetHandleByIndex(int(gpu)) if gpu.isdecimal() else nvml.nvmlDeviceGetHandleByUUID(gpu)
    except nvml.NVMLError as error:
        return {"refusals": [[error.value, str(error)]]}
    uncorrected = (nvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED, nvml.NVML_VOLATILE_ECC)
    questions: dict[str, Callable[[], int]] = {
        "memory_errors": lambda: nvml.nvmlDeviceGetTotalEccErrors(handle, *uncorrected),
        "memory": lambda: nvml.nvmlDeviceGetMemoryInfo(handle).used,
        "temperature": lambda: nvml.nvmlDeviceGetTemperature(handle, nvml.NVML_TEMPERATURE_GPU),
        "power": lambda: nvml.nvmlDeviceGetPowerUsage(handle),
    }
    found: dict[str, Any] = {"refusals": []}
    for name, question in questions.items():
        try:
            found[name] = question()
        except nvml.NVMLError as error:
            found["refusals"].append([error.value, str(error)])
    return found


if __name__ == "__main__":
    print(json.dumps({"cuda": open_context(), "nvml": ask_nvml(sys.argv[1])}))
