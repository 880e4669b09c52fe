"""Binds a process to its GPU and to the CPUs next to it."""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass

from hpckit.backends.base import DEVICE_VARIABLES
from hpckit.model.profile import Profile
from hpckit.node import hardware
from hpckit.placement.devices import Binding, bind, link_order
from hpckit.records.batch import Shape
from hpckit.system.cpus import usable_cpus

_THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "NUMBA_NUM_THREADS")


@dataclass(frozen=True)
class Share:
    """The part of this node's grant that goes to one of `count` processes with `cpus` CPUs each."""

    index: int
    count: int
    cpus: int


def set_threads(cpus: int) -> None:
    """Libraries size their pools by the node's CPUs unless they are told."""
    os.environ.update(dict.fromkeys((*_THREAD_VARIABLES, "HPCKIT_CPUS"), str(min(cpus, usable_cpus()))))


def assume_gpus(shape: Shape, profile: Profile) -> None:
    """At a site that does not tell Slurm of its GPUs, no variable lists them, and the job has whole nodes."""
    if (
        profile.gpu_flag == "none"
        and shape.partition != "local"
        and shape.gpus_per_node
        and not hardware.granted_gpu_ids(os.environ)
    ):
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(map(str, range(shape.gpus_per_node * shape.slots)))


def keep_gpus(places: Sequence[int]) -> None:
    """Hide all the granted GPUs but those at these places in their list."""
    granted = hardware.granted_gpu_ids(os.environ)
    if granted:
        _show_devices(granted, [gpu for place, gpu in enumerate(granted) if place in places])


def apply_binding(share: Share, together: bool, rotate: bool = True) -> Binding:
    """Take this process's share. Processes that work `together` keep each other's GPUs in sight."""
    ids, cores = hardware.granted_gpu_ids(os.environ), hardware.granted_cores()
    gpus = hardware.find_gpus(ids)
    binding = bind(gpus, cores, share.count, share=together)[share.index]
    # Pin only where Slurm confined the job to as many CPUs as it was given. Elsewhere other jobs share these CPUs.
    if share.count > 1 and len(cores) <= share.count * share.cpus <= sum(map(len, cores)):
        os.sched_setaffinity(0, binding.cpus)
        if not binding.near:
            print(
                f"hpckit: none of the CPUs next to GPU {binding.gpus[0].id} was granted; using others", file=sys.stderr
            )
    set_threads(share.cpus)
    if binding.gpus:
        order = [gpu.id for gpu in (binding.gpus if rotate else link_order(gpus))]
        _show_devices(ids, order)
        os.environ.update(HPCKIT_GPU=binding.gpus[0].id, HPCKIT_DEVICE=str(order.index(binding.gpus[0].id)))
    return binding


def _show_devices(granted: Sequence[str], order: Sequence[str]) -> None:
    env = os.environ
    used = hardware.device_variables(env)
    for name in DEVICE_VARIABLES:
        if name not in used:
            env.pop(name, None)
        elif len(own := env[name].split(",")) == len(granted):
            env[name] = ",".join(own[granted.index(gpu)] for gpu in order)
    env.setdefault("CUDA_DEVICE_ORDER", "PCI_BUS_ID")  # the order in which Slurm and NVML count
