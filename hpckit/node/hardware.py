"""Finds this node's granted GPUs, CPU cores and network interfaces, through NVML and sysfs."""

from __future__ import annotations

import contextlib
import fnmatch
import os
import re
import socket
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from hpckit.backends.base import DEVICE_VARIABLES
from hpckit.model.errors import InputError
from hpckit.placement.devices import Gpu, Interface

SYS = Path("/sys")
DEV = Path("/dev")
_VIRTUAL = ("lo", "docker", "virbr", "br-", "cni", "flannel", "tun", "usb")
_AMD = "0x1002"


def granted_gpu_ids(env: Mapping[str, str]) -> list[str]:
    listed = next((env[name] for name in device_variables(env)), "")
    return [gpu for gpu in listed.split(",") if gpu not in ("", "-1", "NoDevFiles")]


def device_variables(env: Mapping[str, str]) -> list[str]:
    """The variables that select GPUs here. Slurm may set them all, so their presence does not tell the vendor."""
    present = [name for name in DEVICE_VARIABLES if name in env]
    # On AMD, HIP applies its own list to what ROCR has already filtered, so only one of them may be used.
    return ["ROCR_VISIBLE_DEVICES"] if "ROCR_VISIBLE_DEVICES" in env and (DEV / "kfd").exists() else present


def find_gpus(ids: list[str]) -> list[Gpu]:
    """What can be learnt of each GPU. One of which nothing is known is still a GPU."""
    if not ids:
        return []
    addresses, links = _ask_nvml(ids) if (DEV / "nvidiactl").exists() else (_amd_addresses(ids), {})
    gpus = []
    for gpu in ids:
        device = SYS / "bus/pci/devices" / addresses.get(gpu, "unknown")
        cpus = parse_cpu_list(_read(device / "local_cpulist"))
        gpus.append(Gpu(gpu, cpus, links.get(gpu, {}), *_position(device)))
    return gpus


def granted_cores() -> list[tuple[int, ...]]:
    """The CPUs that this process may use, with the threads of each core together."""
    if not hasattr(os, "sched_getaffinity"):
        return []
    cores: dict[frozenset[int], list[int]] = {}
    for cpu in sorted(os.sched_getaffinity(0)):
        siblings = parse_cpu_list(_read(SYS / f"devices/system/cpu/cpu{cpu}/topology/thread_siblings_list"))
        cores.setdefault(siblings or frozenset([cpu]), []).append(cpu)
    return [tuple(threads) for threads in cores.values()]


def find_interfaces(wanted: str | None) -> list[Interface]:
    """The interfaces that can reach other nodes, or those that match the pattern `wanted`."""
    import psutil

    up = {name for name, stats in psutil.net_if_stats().items() if stats.isup}
    addresses = {
        name: address.address
        for name, own in psutil.net_if_addrs().items()
        for address in reversed(own)
        if name in up and address.family == socket.AF_INET and not address.address.startswith("169.254.")
    }
    if wanted:
        names = fnmatch.filter(addresses, wanted)
    else:
        names = [name for name in addresses if not name.startswith(_VIRTUAL)] or list(addresses)
    if not names:
        remedy = f"It has {', '.join(addresses)}. Set `interface` in the site profile to one of them, or remove it."
        raise InputError(f"{socket.gethostname()} has no network interface '{wanted}'", remedy)
    # Among equals the first wins, and the one that carries the node's own name is sure to be routed.
    with contextlib.suppress(OSError):
        own_address = socket.gethostbyname(socket.gethostname())
        names.sort(key=lambda name: addresses[name] != own_address)
    return [_interface(name, addresses[name]) for name in names]


def parse_cpu_list(text: str) -> frozenset[int]:
    ranges = re.findall(r"(\d+)(?:-(\d+))?", text)
    return frozenset(cpu for first, last in ranges for cpu in range(int(first), int(last or first) + 1))


def _interface(name: str, address: str) -> Interface:
    folder = SYS / "class/net" / name
    speed = _read(folder / "speed")
    is_infiniband = _read(folder / "type") == "32"
    return Interface(
        name, address, int(speed) if speed.isdecimal() else 0, is_infiniband, *_position(folder / "device")
    )


def _position(device: Path) -> tuple[tuple[str, ...], int | None]:
    """A PCI device's bridges and its NUMA node."""
    numa = _read(device / "numa_node")
    bridges = tuple(part for part in device.resolve().parts[:-1] if ":" in part) if device.exists() else ()
    return bridges, int(numa) if numa.isdecimal() else None


def _ask_nvml(ids: list[str]) -> tuple[dict[str, str], dict[str, dict[str, int]]]:
    """Each GPU's PCI address, and its NVLink lanes to the others."""
    try:
        import pynvml as nvml
    except ImportError:
        return {}, {}
    handles: dict[str, Any] = {}
    addresses: dict[str, str] = {}
    with contextlib.suppress(nvml.NVMLError):
        nvml.nvmlInit()
        for gpu in ids:
            handle = (
                nvml.nvmlDeviceGetHandleByIndex(int(gpu)) if gpu.isdecimal() else nvml.nvmlDeviceGetHandleByUUID(gpu)
            )
            handles[gpu] = (
                nvml.nvmlDeviceGetDeviceHandleFromMigDeviceHandle(handle) if gpu.startswith("MIG-") else handle
            )
            addresses[gpu] = _pci_address(nvml.nvmlDeviceGetPciInfo(handles[gpu]).busId)
    links = {}
    for gpu, handle in handles.items():
        peers: Counter[str] = Counter()
        for lane in range(nvml.NVML_NVLINK_MAX_LINKS):
            with contextlib.suppress(nvml.NVMLError):
                if nvml.nvmlDeviceGetNvLinkState(handle, lane):
                    peers[_pci_address(nvml.nvmlDeviceGetNvLinkRemotePciInfo(handle, lane).busId)] += 1
        links[gpu] = {other: peers[address] for other, address in addresses.items() if peers[address]}
    with contextlib.suppress(nvml.NVMLError):
        nvml.nvmlShutdown()
    return addresses, links


def _pci_address(bus_id: str | bytes) -> str:
    """NVML pads the domain to eight digits, and sysfs to four."""
    return (bus_id.decode() if isinstance(bus_id, bytes) else bus_id).lower()[-12:]


def _amd_addresses(ids: list[str]) -> dict[str, str]:
    """ROCm counts the render nodes that a job may open, in order."""
    addresses = []
    for node in sorted((SYS / "class/drm").glob("renderD*")):
        if _read(node / "device/vendor") == _AMD:
            with contextlib.suppress(OSError):
                os.close(os.open(DEV / "dri" / node.name, os.O_RDWR))
                addresses.append((node / "device").resolve().name)
    return {gpu: addresses[int(gpu)] for gpu in ids if gpu.isdecimal() and int(gpu) < len(addresses)}


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
