"""Decides whether the kernels run on the GPU or the CPU. A GPU that was granted is never given up in silence."""

from __future__ import annotations

import os
import socket
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

import hpckit
from hpckit.apps import missing_package

DEVICES = ("auto", "cuda", "cpu")
DEV = Path("/dev")


@dataclass(frozen=True)
class Choice:
    cuda: bool
    #: For the log.
    why: str


def choose_device(wanted: str, ctx: hpckit.Context) -> Choice:
    """Each worker opens its own GPU now, so that a bad one is found before the long work."""
    if wanted not in DEVICES:
        raise hpckit.InputError(f"device is {wanted!r}", hpckit.suggest(str(wanted), DEVICES))
    answers = list(ctx.client.run(_try_here, wanted).values()) if ctx.client else [_try_here(wanted, ctx)]
    choices = []
    for answer in answers:
        if isinstance(answer, hpckit.HpckitError):
            raise answer
        choices.append(answer)
    if len({choice.cuda for choice in choices}) > 1:
        raise hpckit.InputError("only some of the workers have a GPU", "Give each one, or set `device: cpu`.")
    return choices[0]


def own_context() -> hpckit.Context:
    """For a call without `ctx`: it has this process's GPU, but works alone and is never paused."""
    current = hpckit.Context.current()
    return hpckit.Context(gpu=current.gpu, simulated_gpus=current.simulated_gpus)


def cpu_threads() -> int:
    """A task has the CPUs that it was given. A call by hand has all that the process may use."""
    if "HPCKIT_CPUS" in os.environ:
        return int(os.environ["HPCKIT_CPUS"])
    return hpckit.usable_cpus()


def _try_here(wanted: str, ctx: hpckit.Context | None = None) -> Choice | hpckit.HpckitError:
    """An error is returned, since Dask would log one that is raised with a traceback."""
    try:
        return _choose_here(wanted, ctx or hpckit.Context.current())
    except hpckit.HpckitError as error:
        return error


def _choose_here(wanted: str, ctx: hpckit.Context) -> Choice:
    granted, in_task = ctx.gpu is not None and not ctx.simulated_gpus, "HPCKIT_TASK_DIR" in os.environ
    if wanted == "cpu":
        return Choice(False, f"the kernels run on the CPU, as asked{', and the GPUs stay idle' * granted}")
    if ctx.gpu and ctx.simulated_gpus:
        if wanted == "cuda":
            raise hpckit.InputError("device is cuda, and this site's GPUs are simulated", "Set `device: auto`.")
        return Choice(False, "this site's GPUs are simulated, so the kernels run on the CPU")
    if granted and (DEV / "kfd").exists() and not (DEV / "nvidiactl").exists():
        raise hpckit.InputError(
            "this is an AMD GPU, and these kernels run on NVIDIA's or on CPUs", "Set `device: cpu`."
        )
    # Within a task, a GPU that is in sight but was not granted belongs to someone else.
    if not granted and (in_task or (wanted == "auto" and not (DEV / "nvidiactl").exists())):
        if wanted == "cuda":
            raise hpckit.InputError(
                "device is cuda, and this step has no GPU", "Ask for `gpus`, or set `device: auto`."
            )
        return Choice(False, "there is no GPU here, so the kernels run on the CPU")
    try:
        return Choice(True, f"the kernels run on the GPU, {_open_gpu()}")
    except Exception as error:  # the driver, its bindings and the compiler each have errors of their own
        said = " ".join(str(error).split())[:300].rstrip(" :") or type(error).__name__
    if not granted and wanted == "auto":
        return Choice(False, f"the GPU cannot be used ({said}), so the kernels run on the CPU")
    if (DEV / "nvidiactl").exists() and not find_spec("numba_cuda"):
        raise missing_package("numba-cuda", "cuda")
    node = os.environ.get("SLURMD_NODENAME") or socket.gethostname()
    remedy = "If `nvidia-smi` fails there too, tell the site. `device: cpu` runs without the GPU."
    raise hpckit.GpuError(f"GPU {ctx.gpu or 0} cannot be opened: {said}", remedy, node)


def _open_gpu() -> str:
    from hpckit.apps import gpu

    return gpu.open_device()
