"""Calls to CUDA's driver, with its errors in words."""

from __future__ import annotations

import os
import socket
from collections.abc import Callable
from typing import Any

from cuda.bindings import driver

import hpckit


class DriverError(hpckit.HpckitError):
    """A fault of the software or of its setup, which would follow the task to any node."""


def call(function: Callable[..., Any], *arguments: Any) -> Any:
    """Gives what the C function writes through its first pointers: nothing, one value or a tuple of them."""
    status, *results = function(*arguments)
    if status:
        raise _error(function.__name__, status)
    if len(results) == 1:
        return results[0]
    return tuple(results)


def _error(function: str, status: driver.CUresult) -> hpckit.HpckitError:
    cause = f"{function} failed with {status.name}"
    if hpckit.GpuError.is_fault_of_node(int(status)):
        node = os.environ.get("SLURMD_NODENAME") or socket.gethostname()
        remedy = "If `nvidia-smi` fails there too, tell the site. `device: cpu` runs without the GPU."
        return hpckit.GpuError(f"GPU {hpckit.Context.current().gpu or 0} does not work: {cause}", remedy, node)
    if status == driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
        return DriverError(cause, "Ask for more GPUs, use a coarser grid, or see who else uses this GPU.")
    if status == driver.CUresult.CUDA_ERROR_STUB_LIBRARY:
        return DriverError(cause, "Take the toolkit's `stubs` folder out of LD_LIBRARY_PATH.")
    return DriverError(cause, "The node is not to blame. `hpckit doctor` checks the drivers; `device: cpu` needs none.")
