"""Decides whether the kernels run on the GPU or the CPU. A GPU that was granted is never given up in silence."""

from __future__ import annotations

import ctypes
import os
from dataclasses import dataclass
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import hpckit

DEVICES = ("auto", "cuda", "cpu")
DEV = Path("/dev")


@dataclass(frozen=True)
class Choice:
    cuda: bool
    #: For the log.
    why: str


def choose_device(wanted: str, ctx: hpckit.Context, kernels: str = "") -> Choice:
    """Each worker opens its own GPU now, so that a bad one is found before the long work.

    `kernels` names the module whose `SOURCE` it then loads.
    """
    if wanted not in DEVICES:
        raise hpckit.InputError(f"device is {wanted!r}", hpckit.suggest(str(wanted), DEVICES))
    if ctx.client:
        answers = list(ctx.client.run(_try_here, wanted, kernels).values())
    else:
        answers = [_try_here(wanted, kernels, ctx)]
    choices: list[Choice] = []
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


def _try_here(wanted: str, kernels: str, ctx: hpckit.Context | None = None) -> Choice | hpckit.HpckitError:
    """An error is returned, since Dask would log one that is raised with a traceback."""
    try:
        return _choose_here(wanted, kernels, ctx or hpckit.Context.current())
    except hpckit.HpckitError as error:
        return error


def _choose_here(wanted: str, kernels: str, ctx: hpckit.Context) -> Choice:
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
    if not granted and (in_task or (wanted == "auto" and not _has_driver())):
        if wanted == "cuda":
            raise hpckit.InputError(
                "device is cuda, and this step has no GPU", "Ask for `gpus`, or set `device: auto`."
            )
        return Choice(False, "there is no GPU here, so the kernels run on the CPU")
    try:
        return Choice(True, f"the kernels run on the GPU, {_open_gpu(kernels)}")
    except hpckit.HpckitError as error:
        if granted or wanted == "cuda":
            raise
        return Choice(False, f"the GPU cannot be used ({error.cause}), so the kernels run on the CPU")


def _has_driver() -> bool:
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    return True


def _open_gpu(kernels: str) -> str:
    """Try the driver, the device and the compiler. Gives the device's name."""
    if not _has_driver():
        remedy = "Check LD_LIBRARY_PATH, give a container `--nv`, or set `simulated_gpus` in the profile if they are."
        raise hpckit.HpckitError("the GPU's driver, libcuda.so.1, is not found", remedy)
    if not find_spec("cuda") or not find_spec("cuda.bindings"):
        remedy = "Install hpckit with the extra 'cuda12' or 'cuda13'; `hpckit doctor` says which."
        raise hpckit.InputError("the kernels need the Python package 'cuda-bindings', which is not installed", remedy)
    from hpckit.apps.gpu.context import own_device
    from hpckit.apps.gpu.streams import load

    device = own_device()
    if kernels:
        load(import_module(kernels).SOURCE)
    return device.name
