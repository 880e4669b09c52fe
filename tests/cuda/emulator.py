"""Builds a CUDA driver that runs hpckit's kernels on the CPU, so that the whole GPU path is tested without a GPU.

It says nothing of a GPU's speed. These variables shape it:

MOCK_DEVICES, MOCK_MEMORY   how many GPUs there are, and the bytes of each
MOCK_CC, MOCK_DRIVER        their compute capability, as 70, and the driver's CUDA, as 12040
MOCK_INIT, MOCK_SYNCHRONIZE the CUresult of cuInit, and of cuStreamSynchronize
MOCK_RETAIN=DEVICE:CODE     the CUresult of opening that GPU
MOCK_SEED                   the order in which streams and threads take turns
MOCK_IDLE=1                 launches and copies do nothing, so that only the host's time is left
"""

import hashlib
import os
import platform
import re
import subprocess
import tempfile
from pathlib import Path

import hpckit

HERE = Path(__file__).parent
#: In the checkout, which the mini cluster's nodes mount.
BUILDS = HERE.parent.parent / "build/cuda-emulator"
FLAGS = [
    *("-std=c++20", "-O1", "-shared", "-fPIC", "-fvisibility=hidden", "-static-libstdc++", "-Wl,-soname,libcuda.so.1"),
    *("-ffp-contract=off", "-fno-strict-aliasing", "-U_FORTIFY_SOURCE", "-fcf-protection=none"),
    *("-fsanitize=alignment,bounds", "-fsanitize-undefined-trap-on-error", "-Wl,--exclude-libs,ALL"),
    *(["-mfma"] if platform.machine() == "x86_64" else []),
]


def kernels() -> str:
    from hpckit.apps.render import on_gpu
    from hpckit.apps.wave import launches

    parts = ['#include "device.h"']
    for number, source in enumerate((launches.SOURCE, on_gpu.SOURCE)):
        names = re.findall(r"__global__ void (?:__launch_bounds__\(.*?\) )?(\w+)", source.text)
        offers = (f'static bool has_{name} = offer("{name}", {name});' for name in names)
        parts += [f"namespace source{number} {{", source.text, *offers, "}"]
    return "\n".join(parts)


def build(text: str | None = None) -> Path:
    """The folder of libcuda.so.1. `text` stands in for `kernels()`."""
    text, sources = text or kernels(), sorted([*HERE.glob("*.cpp"), *HERE.glob("*.h")])
    digest = hashlib.sha256(repr((text, FLAGS, [source.read_text() for source in sources])).encode())
    folder = BUILDS / digest.hexdigest()[:16]
    if not (folder / "libcuda.so.1").exists():
        folder.mkdir(parents=True, exist_ok=True)
        with (
            tempfile.NamedTemporaryFile("w", suffix=".cpp") as file,
            hpckit.atomic_write(folder / "libcuda.so.1") as out,
        ):
            print(text, file=file, flush=True)
            subprocess.run(["c++", *FLAGS, f"-I{HERE}", file.name, *HERE.glob("*.cpp"), "-o", out], check=True)
    return folder


def build_seen_from(checkout: str) -> str:
    """That folder on a host that mounts the checkout there."""
    return f"{checkout}/{build().relative_to(HERE.parent.parent)}"


def environment(folder: Path, **settings: object) -> dict[str, str]:
    """The variables with which a new process finds the emulator. Compiled kernels are kept in `folder`."""
    path = os.pathsep.join(filter(None, [str(build()), os.environ.get("LD_LIBRARY_PATH")]))
    shape = {f"MOCK_{name.upper()}": str(value) for name, value in settings.items()}
    return {"LD_LIBRARY_PATH": path, "XDG_CACHE_HOME": str(folder), **shape}
