"""What the doctor finds out about a node's GPUs, and what it makes of the findings of all its nodes."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass
from importlib import metadata
from typing import Any

from hpckit.model.units import plural
from hpckit.node import gauges, gpu_health, hardware
from hpckit.node.gpu_health import NODE_REMEDY, Fault, GpuHealth
from hpckit.runtime.gpu_check import run_gpu_check

#: For each extra, the oldest driver and compute capability that it runs on. The first that fits is named.
_EXTRAS = {"cuda13": (13000, 75), "cuda12": (12000, 70)}

#: What `examine_node` gave, by node.
Nodes = Mapping[str, Mapping[str, Any]]


@dataclass(frozen=True)
class Verdict:
    state: str
    message: str
    remedy: str = ""


def examine_node(check: str | None, modules: Sequence[str], is_simulated: bool) -> dict[str, Any]:
    """Try every GPU that the job has here, and run the profile's check. The result is plain data."""
    ids = hardware.granted_gpu_ids(os.environ)
    if is_simulated or not ids:
        gpus = []
    elif (hardware.DEV / "kfd").exists() and not (hardware.DEV / "nvidiactl").exists():
        gpus = _examine_amd(ids)
    else:
        gpus = gpu_health.examine(ids)
    fault = run_gpu_check(check, modules) if check and ids else None
    return {"granted": len(ids), "gpus": [asdict(gpu) for gpu in gpus], "check": fault and asdict(fault)}


def _examine_amd(ids: Sequence[str]) -> list[GpuHealth]:
    readings = gauges.gpu_gauge(ids)()
    gpus = [GpuHealth(gpu) for gpu in ids]
    for gpu in gpus:
        if gpu.id not in readings:
            gpu.doubts.append(Fault("amd-smi does not tell of it", "Put amd-smi on PATH, with the profile's modules."))
        elif errors := readings[gpu.id].errors:
            gpu.faults.append(Fault(f"it has {errors} uncorrected memory errors", NODE_REMEDY, is_of_node=True))
    return gpus


def judge_health(nodes: Nodes, installed: Mapping[str, int]) -> Verdict:
    """`installed` is how many GPUs Slurm lists for each node."""
    faults, doubts = _places(nodes, "faults"), _places(nodes, "doubts")
    for name, node in nodes.items():
        if node["check"]:
            faults.setdefault(Fault(**node["check"]), {}).setdefault(name, [])
    if faults:
        return Verdict("failed", _describe(faults, with_blame=True), _remedies(faults))
    granted = sum(node["granted"] for node in nodes.values())
    gpus = [gpu for node in nodes.values() for gpu in node["gpus"]]
    if not gpus:
        return Verdict("skipped", "the GPUs are simulated" if granted else "the job got no GPU")
    opened = sum(gpu["is_open"] for gpu in gpus)
    message = f"a CUDA context opens on {plural(opened, 'GPU')}" if opened else f"the job got {plural(granted, 'GPU')}"
    if doubts:
        message += f"; the health of some is not known: {_describe(doubts, with_blame=False)}"
        return Verdict("warning", message, _remedies(doubts))
    message += ", and none reports a fault"
    untried = sum(max(installed.get(name, 0) - node["granted"], 0) for name, node in nodes.items())
    if untried:
        remedy = "The job was not given them. Run the doctor under an account or QOS that may have a whole node."
        return Verdict("warning", f"{message}; these nodes have {untried} more, not tried", remedy)
    return Verdict("ok", message)


def judge_extra(nodes: Nodes) -> Verdict | None:
    """Which extra the wave solver and the renderer need. None if no NVIDIA driver has answered."""
    gpus = [gpu for node in nodes.values() for gpu in node["gpus"] if gpu["driver"] and gpu["capability"]]
    if not gpus:
        return None
    driver, capability = min(gpu["driver"] for gpu in gpus), min(gpu["capability"] for gpu in gpus)
    facts = f"a driver for CUDA {driver // 1000}.{driver % 1000 // 10} and compute capability {capability / 10}"
    fitting = [extra for extra, oldest in _EXTRAS.items() if driver >= oldest[0] and capability >= oldest[1]]
    if not fitting:
        remedy = "They need a driver for CUDA 12 and compute capability 7.0. `device: cpu` runs without the GPU."
        return Verdict("warning", f"with {facts}, the wave solver and the renderer cannot use the GPUs", remedy)
    message = f"with {facts}, the wave solver and the renderer need the extra `{fitting[0]}`"
    present = _installed_extra()
    if present is None or present == fitting[0]:
        return Verdict("ok", message)
    if present in fitting:
        return Verdict("ok", f"{message}, or `{present}`, which this Python has")
    remedy = f"Install hpckit with the extra `{fitting[0]}` in its place."
    return Verdict("warning", f"{message}, and this Python has `{present}`", remedy)


def _installed_extra() -> str | None:
    try:
        return "cuda" + metadata.version("cuda-bindings").partition(".")[0]
    except metadata.PackageNotFoundError:
        return None


def _places(nodes: Nodes, kind: str) -> dict[Fault, dict[str, list[str]]]:
    """For each fault or doubt, the GPUs that have it, by node. One of the software's is mostly the same on all."""
    places: dict[Fault, dict[str, list[str]]] = {}
    for name, node in nodes.items():
        for gpu in node["gpus"]:
            for fault in gpu[kind]:
                places.setdefault(Fault(**fault), {}).setdefault(name, []).append(gpu["id"])
    return places


def _describe(places: Mapping[Fault, Mapping[str, Sequence[str]]], with_blame: bool) -> str:
    parts = []
    for fault, nodes in places.items():
        where = ", ".join(f"{name} GPU {','.join(gpus)}" if gpus else name for name, gpus in nodes.items())
        if with_blame:
            where += " (the node's fault)" if fault.is_of_node else " (the software's fault)"
        parts.append(f"{where}: {fault.cause}")
    return "; ".join(parts)


def _remedies(faults: Iterable[Fault]) -> str:
    return " ".join(dict.fromkeys(fault.remedy for fault in faults))
