"""dask-cuda's worker, in the process that hpckit has forked and bound for it.

`CUDAWorker` is a list of nannies, each of which would spawn an ordinary Dask worker with dask-cuda's store, plugins and
preloads. hpckit takes those options and starts the worker itself. A nanny would restart a step's worker without its
state, hide its exit code, stand between it and the signal to drain, and be outlived by it when killed.
"""

from __future__ import annotations

import os
from typing import Any

from hpckit.model.errors import GpuError, InputError
from hpckit.node import gpu_health

#: The part of a GPU's memory above which its workers spill to the host's. It is dask-cuda's default for one worker.
DEVICE_MEMORY = 0.8


def require_context() -> None:
    """Raise unless this process's GPU opens. dask-cuda would log the failure, and go on to take tasks."""
    (gpu,) = gpu_health.examine([os.environ["HPCKIT_GPU"]])
    if gpu.is_open:
        return
    node, fault = os.environ.get("SLURMD_NODENAME") or os.uname().nodename, gpu.faults[0]
    if fault.is_of_node:
        raise GpuError(f"GPU {gpu.id} of {node} cannot be opened: {fault.cause}", fault.remedy, node)
    raise InputError(f"dask-cuda cannot use GPU {gpu.id}: {fault.cause}", fault.remedy, node)


async def cuda_options(scheduler: str, memory_limit: int, workers_per_gpu: int, scratch: str) -> dict[str, Any]:
    """What dask-cuda adds to the options of a Dask worker on the first visible GPU."""
    try:
        from dask_cuda import CUDAWorker
        from dask_cuda.plugins import CPUAffinity
    except ImportError as error:
        remedy = "Install 'dask-cuda[cu12]' or 'dask-cuda[cu13]', or remove dask_worker from the site profile."
        raise InputError(f"dask-cuda cannot be imported: {error}", remedy, os.uname().nodename) from None
    # A GPU that shares the host's memory takes no limit but the default.
    device_limit = DEVICE_MEMORY / workers_per_gpu if workers_per_gpu > 1 else "default"
    unstarted = CUDAWorker(
        scheduler,
        host="127.0.0.1",  # nothing listens there; without it, a nanny looks for its own address
        memory_limit=memory_limit,
        device_memory_limit=device_limit,
        local_directory=scratch,
    )
    nanny = unstarted.nannies[0]
    await unstarted.close()
    # That plugin would give the worker every CPU next to its GPU, those of the other workers too.
    plugins = [plugin for plugin in nanny.worker_kwargs["plugins"] if not isinstance(plugin, CPUAffinity)]
    return {
        "data": nanny.worker_kwargs["data"],
        "plugins": plugins,
        "preload": nanny.preload,
        "preload_argv": nanny.preload_argv,
    }
