"""This process's own GPU."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache
from typing import Any

import cuda.bindings
from cuda.bindings import driver

import hpckit
from hpckit.apps.gpu.calls import DriverError, call

_ATTRIBUTE = driver.CUdevice_attribute


@dataclass(frozen=True)
class Device:
    name: str
    #: The compute capability, as in 90 for an H100.
    architecture: int
    multiprocessors: int
    #: The newest CUDA that the driver supports, as in (13, 0).
    driver: tuple[int, int]
    context: Any


def own_device() -> Device:
    """Makes it the calling thread's. Its context is the primary one, which CuPy, PyTorch and MPI use too."""
    device = _open(hpckit.Context.current().device)
    call(driver.cuCtxSetCurrent, device.context)
    return device


def free_memory() -> int:
    own_device()
    return int(call(driver.cuMemGetInfo)[0])


def check_memory(what: str, needed: int) -> None:
    if needed > (free := free_memory()):
        cause = f"{what} needs {needed / 2**30:.2f} GiB on each GPU, and this one has {free / 2**30:.2f} GiB free"
        raise hpckit.InputError(cause, "Ask for more GPUs, or use a coarser grid.")


@cache
def _open(ordinal: int) -> Device:
    """Under `devices: fixed` this process's GPU is not the first that it sees."""
    version = _driver_version()
    call(driver.cuInit, 0)
    handle = call(driver.cuDeviceGet, ordinal)
    major, minor, multiprocessors = (
        call(driver.cuDeviceGetAttribute, attribute, handle)
        for attribute in (
            _ATTRIBUTE.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR,
            _ATTRIBUTE.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR,
            _ATTRIBUTE.CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT,
        )
    )
    name = call(driver.cuDeviceGetName, 128, handle).partition(b"\0")[0].decode()
    return Device(name, 10 * major + minor, multiprocessors, version, call(driver.cuDevicePrimaryCtxRetain, handle))


def _driver_version() -> tuple[int, int]:
    number = call(driver.cuDriverGetVersion)
    major, minor = number // 1000, number % 1000 // 10
    installed = int(cuda.bindings.__version__.partition(".")[0])
    if major < installed:
        cause = f"this node's driver is for CUDA {major}.{minor}, and the Python packages are for CUDA {installed}"
        if major < 12:
            raise DriverError(cause, "The kernels need a driver for CUDA 12 or later. Set `device: cpu`.")
        raise DriverError(cause, f"Install hpckit with the extra 'cuda{major}' in place of 'cuda{installed}'.")
    return major, minor
