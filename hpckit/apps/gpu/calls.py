"""Calls to CUDA's driver, with its errors in words."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from cuda.bindings import driver

import hpckit
from hpckit.apps.device import node_fault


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
        return node_fault(cause)
    if status == driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
        return DriverError(cause, "Ask for more GPUs, use a coarser grid, or see who else uses this GPU.")
    if status == driver.CUresult.CUDA_ERROR_STUB_LIBRARY:
        return DriverError(cause, "Take the toolkit's `stubs` folder out of LD_LIBRARY_PATH.")
    return DriverError(cause, "The node is not to blame. `hpckit doctor` checks the drivers; `device: cpu` needs none.")
