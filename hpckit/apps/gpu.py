"""Compiles kernels for NVIDIA GPUs, and opens the one that is this process's own."""

from __future__ import annotations

import warnings
from typing import Any

import numpy as np
from numba import config, cuda

import hpckit
from hpckit.apps import cells

SIMULATED = bool(config.ENABLE_CUDASIM)
_TRANSLATED: dict[Any, Any] = {}

# A halo or a handful of sources never fills a GPU, and Numba would say so at each.
warnings.filterwarnings("ignore", r".*Grid size \d+ will likely result in GPU under-utilization")


def translated(function: Any) -> Any:
    """`function`, with all that it calls made device functions."""
    return cells.translate(function, cuda.jit(device=True), _TRANSLATED)


def kernel(function: Any) -> Any:
    return cuda.jit(translated(function))


def blocks(count: int, threads: int) -> int:
    return -(-count // threads)


def select_own() -> None:
    """Under `devices: fixed` this process's GPU is not device 0, which CUDA gives to each new thread."""
    device = hpckit.Context.current().device
    if device:
        cuda.select_device(device)


def open_device() -> str:
    """Run a kernel, which tries the driver, the compiler and the device. Gives the device's name."""
    select_own()
    flag = cuda.to_device(np.zeros(1, np.float32))
    kernel(_raise_flag)[1, 1](flag)
    if flag.copy_to_host()[0] != 1:
        raise RuntimeError("a kernel ran and changed nothing")
    name = "Numba's simulator" if SIMULATED else cuda.get_current_device().name
    return name.decode() if isinstance(name, bytes) else str(name)


def free_memory() -> float:
    select_own()
    return float(cuda.current_context().get_memory_info().free)


def check_memory(what: str, needed: int) -> None:
    if needed > (free := free_memory()):
        cause = f"{what} needs {needed / 2**30:.2f} GiB on each GPU, and this one has {free / 2**30:.2f} GiB free"
        raise hpckit.InputError(cause, "Ask for more GPUs, or use a coarser grid.")


def _raise_flag(flag: Any) -> None:
    flag[0] = 1
