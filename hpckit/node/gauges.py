"""Single readings of a job's processes, of the node's network, and of its GPUs."""

from __future__ import annotations

import contextlib
import json
import os
import re
import shutil
import subprocess
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

_TICKS = os.sysconf("SC_CLK_TCK")


@dataclass(frozen=True)
class Processes:
    cpu: float
    memory: int
    read: int
    written: int
    largest: int = 0


@dataclass(frozen=True)
class GpuReading:
    use: float | None = None
    memory: int | None = None
    temperature: float | None = None
    power: float | None = None
    errors: int | None = None


GpuGauge = Callable[[], Mapping[str, GpuReading]]


@dataclass
class ProcessGauge:
    """A job's processes are those with its `marker` in their environment, and their descendants."""

    marker: bytes
    _ours: set[str] = field(default_factory=set)
    #: How often each other process was looked at. One may be seen before its exec gives it the job's environment.
    _others: dict[str, int] = field(default_factory=dict)

    def adopt(self, pid: int) -> None:
        self._ours.add(str(pid))

    def __call__(self) -> Processes | None:
        present = set(filter(str.isdecimal, os.listdir("/proc") if os.path.exists("/proc/self/stat") else ()))
        present.discard(str(os.getpid()))
        self._ours &= present
        self._others = {pid: self._others.get(pid, 0) + 1 for pid in present - self._ours}
        for pid in sorted((pid for pid, looks in self._others.items() if looks <= 2), key=int):
            if self._is_ours(pid):
                self._ours.add(pid)
        readings = []
        for pid in self._ours:
            with contextlib.suppress(OSError, TypeError):  # it has just ended
                readings.append(_read_process(pid))
        if not readings:
            return None
        cpu, shares, peaks, read, written = zip(*readings, strict=True)
        # Forked workers share pages, so each counts its part. One process's own peak may have come between samples.
        return Processes(sum(cpu), max(sum(shares), *peaks), sum(read), sum(written), max(peaks))

    def _is_ours(self, pid: str) -> bool:
        try:
            parent = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[1].decode()
            return parent in self._ours or self.marker + b"\0" in Path(f"/proc/{pid}/environ").read_bytes()
        except OSError:
            return False


def _read_process(pid: str) -> tuple[float, int, int, int, int]:
    """Its counters include those of the children that it has waited for."""

    def number(file: str, key: str) -> int:
        match = re.search(rf"^{key}:\s+(\d+)", texts[file], re.MULTILINE)
        return int(match[1]) if match else 0

    texts = {name: Path(f"/proc/{pid}/{name}").read_text(errors="replace") for name in ("stat", "io", "status")}
    texts["memory"] = Path(f"/proc/{pid}/smaps_rollup").read_text()
    cpu = sum(map(int, texts["stat"].rpartition(")")[2].split()[11:15])) / _TICKS
    return (
        cpu,
        number("memory", "Pss") << 10,
        number("status", "VmHWM") << 10,
        number("io", "rchar"),
        number("io", "wchar"),
    )


def read_network() -> tuple[int, int] | None:
    """Bytes received and sent. RDMA passes the kernel by, so InfiniBand is read from its ports, in units of 4 bytes."""
    try:
        rows = [line.replace(":", " ").split() for line in Path("/proc/net/dev").read_text().splitlines()[2:]]
        counts = [(int(row[1]), int(row[9])) for row in rows if not row[0].startswith(("lo", "ib"))]
        for port in Path("/sys/class/infiniband").glob("*/ports/*/counters"):
            received, sent = (4 * int((port / f"port_{way}_data").read_text()) for way in ("rcv", "xmit"))
            counts.append((received, sent))
    except (OSError, ValueError):
        return None
    return sum(count[0] for count in counts), sum(count[1] for count in counts)


def gpu_gauge(ids: Sequence[str]) -> GpuGauge:
    """Through NVML or amd-smi. With neither, it gives no readings."""
    with contextlib.suppress(Exception):  # no package, no driver, or a GPU that has gone
        return _nvml_gauge(ids) if ids else dict
    return (lambda: _ask_amd_smi(ids)) if shutil.which("amd-smi") else dict


def _nvml_gauge(ids: Sequence[str]) -> GpuGauge:
    import pynvml as nvml

    nvml.nvmlInit()
    handles = {
        gpu: nvml.nvmlDeviceGetHandleByIndex(int(gpu)) if gpu.isdecimal() else nvml.nvmlDeviceGetHandleByUUID(gpu)
        for gpu in ids
    }

    def ask(question: Callable[[], Any]) -> Any:
        try:
            return question()
        except nvml.NVMLError:
            return None  # a MIG slice tells no use, and a consumer card no errors

    def read(handle: Any) -> GpuReading:
        uncorrected = (nvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED, nvml.NVML_VOLATILE_ECC)
        return GpuReading(
            ask(lambda: nvml.nvmlDeviceGetUtilizationRates(handle).gpu / 100),
            ask(lambda: nvml.nvmlDeviceGetMemoryInfo(handle).used),
            ask(lambda: nvml.nvmlDeviceGetTemperature(handle, nvml.NVML_TEMPERATURE_GPU)),
            ask(lambda: nvml.nvmlDeviceGetPowerUsage(handle) / 1000),
            ask(lambda: nvml.nvmlDeviceGetTotalEccErrors(handle, *uncorrected)),
        )

    return lambda: {gpu: read(handle) for gpu, handle in handles.items()}


def _ask_amd_smi(ids: Sequence[str]) -> Mapping[str, GpuReading]:
    command = ["amd-smi", "metric", "--usage", "--mem-usage", "--temperature", "--power", "--ecc", "--json"]
    try:
        readings = parse_amd_smi(subprocess.run(command, capture_output=True, text=True, timeout=20, check=True).stdout)
    except (OSError, ValueError, LookupError, TypeError, subprocess.SubprocessError):
        return {}
    return {gpu: readings[gpu] for gpu in ids if gpu in readings}


def parse_amd_smi(text: str) -> dict[str, GpuReading]:
    """Releases differ: the list may stand under gpu_data, and a number may be bare, have a unit, or be "N/A"."""

    def number(gpu: Mapping[str, Any], section: str, key: str, scale: float = 1) -> Any:
        value: Any = part.get(key) if isinstance(part := gpu.get(section), dict) else None
        if isinstance(value, dict):
            value, scale = value.get("value"), scale * (1024 if value.get("unit") == "GB" else 1)
        return value * scale if isinstance(value, int | float) else None

    data = json.loads(text)
    return {
        str(gpu["gpu"]): GpuReading(
            number(gpu, "usage", "gfx_activity", 0.01),
            number(gpu, "mem_usage", "used_vram", 2**20),
            number(gpu, "temperature", "hotspot"),
            number(gpu, "power", "socket_power"),
            number(gpu, "ecc", "total_uncorrectable_count"),
        )
        for gpu in (data["gpu_data"] if isinstance(data, dict) else data)
    }
