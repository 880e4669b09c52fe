"""From CUDA C++ to a GPU's machine code, which is kept on disk. It needs no GPU."""

from __future__ import annotations

import ctypes
import hashlib
import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

import cuda.bindings
import numpy as np
from cuda.bindings import nvrtc

import hpckit
from hpckit.apps.gpu.calls import DriverError

#: Only what says `fmaf` is fused, and denormal numbers are zero, as on the CPU. So the bits are the CPU's.
OPTIONS = ("--std=c++17", "--fmad=false", "--ftz=true")
_VOLTA = 70


@dataclass(frozen=True)
class Source:
    name: str
    text: str


def read_source(file: Path, constants: Mapping[str, int | np.float32]) -> Source:
    """`constants` are those that the kernels share with Python. They are declared before the file's own text."""
    lines = []
    for name, value in constants.items():
        if isinstance(value, int):
            lines.append(f"constexpr int {name} = {value};")
        else:
            lines.append(f"constexpr float {name} = {float(value).hex()}f;")
    return Source(file.name, "\n".join([*lines, f'#line 1 "{file.name}"', file.read_text()]))


@cache
def version() -> tuple[int, int]:
    _prefer_own_release()
    try:
        _, major, minor = nvrtc.nvrtcVersion()
    except RuntimeError:
        remedy = "Install hpckit with the extra 'cuda12' or 'cuda13', or load a CUDA toolkit in `modules`."
        raise DriverError("CUDA's compiler, NVRTC, is not found", remedy) from None
    return major, minor


def machine_code(source: Source, architecture: int) -> bytes:
    """For a GPU that is newer than the compiler this is PTX, which its driver translates."""
    target = _target(architecture)
    digest = hashlib.sha256(repr((source.text, OPTIONS, version())).encode()).hexdigest()[:24]
    file = _cache() / f"{source.name}-{target}-{digest}"
    with suppress(OSError):
        return file.read_bytes()
    code, _ = compile_for(source, target)
    with suppress(OSError):  # a node may have the home folder read-only
        file.parent.mkdir(parents=True, exist_ok=True)
        with hpckit.atomic_write(file) as draft:
            draft.write_bytes(code)
    return code


def compile_for(source: Source, target: str, *more_options: str) -> tuple[bytes, str]:
    """The code, and the compiler's log. `target` is as sm_90 for a cubin, or as compute_90 for PTX."""
    options = [option.encode() for option in (f"--gpu-architecture={target}", *OPTIONS, *more_options)]
    _, program = nvrtc.nvrtcCreateProgram(source.text.encode(), source.name.encode(), 0, [], [])
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        log = _fetch(program, nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog).rstrip(b"\0").decode()
        if status:
            raise DriverError(f"{source.name} does not compile for {target}: {status.name}", log)
        if target.startswith("sm_"):
            return _fetch(program, nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN), log
        return _fetch(program, nvrtc.nvrtcGetPTXSize, nvrtc.nvrtcGetPTX), log
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _prefer_own_release() -> None:
    """CUDA 12's bindings take NVRTC 13 if both are installed, unless 12 is loaded. A driver for 12 refuses its code."""
    if cuda.bindings.__version__.startswith("12."):
        with suppress(metadata.PackageNotFoundError):
            for file in metadata.files("nvidia-cuda-nvrtc-cu12") or ():
                if file.name == "libnvrtc.so.12" or file.name.startswith("libnvrtc-builtins.so"):
                    ctypes.CDLL(str(file.locate()))


def _target(architecture: int) -> str:
    major, _ = version()
    _, supported = nvrtc.nvrtcGetSupportedArchs()
    if architecture in supported:
        return f"sm_{architecture}"
    if older := [known for known in supported if known < architecture]:
        return f"compute_{max(older)}"
    cause = f"CUDA {major} does not support this GPU, of compute capability {architecture / 10}"
    if major > 12 and architecture >= _VOLTA:
        raise DriverError(cause, "Install hpckit with the extra 'cuda12' in place of 'cuda13'.")
    raise DriverError(cause, "Set `device: cpu`.")


def _cache() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "hpckit/kernels")


def _fetch(program: Any, get_size: Callable[..., Any], get: Callable[..., Any]) -> bytes:
    content = bytearray(get_size(program)[1])
    get(program, content)
    return bytes(content)
