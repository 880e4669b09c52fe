"""A stand-in for NVML's library, beside the emulated driver, so that the real nvidia-ml-py runs with no GPU."""

import os
import subprocess
from pathlib import Path

from tests.cuda import emulator


def environment(folder):
    """The variables with which libcuda.so.1 and libnvidia-ml.so.1 are the stand-ins, which it builds in `folder`."""
    variables, own = emulator.environment(folder), Path(folder, "nvml")
    own.mkdir(exist_ok=True)
    source = Path(__file__).with_name("nvml.c")
    subprocess.run(["cc", "-shared", "-fPIC", "-o", own / "libnvidia-ml.so.1", source], check=True)
    return {**variables, "LD_LIBRARY_PATH": f"{own}{os.pathsep}{variables['LD_LIBRARY_PATH']}"}
