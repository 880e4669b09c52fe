"""A stand-in for NVML's library, beside the emulated driver, so that the real nvidia-ml-py runs with no GPU."""

import os
import subprocess
from pathlib import Path

from tests.cuda import emulator


def environment(folder):
    """The variables with which libcuda.so.1 and libnvidia-ml.so.1 are the stand-ins. NVML's goes in `folder`."""
    driver = emulator.build('#include "device.h"')  # with no kernels, so it needs no CUDA extra
    own = Path(folder, "nvml")
    own.mkdir(exist_ok=True)
    source = Path(__file__).with_name("nvml.c")
    subprocess.run(["cc", "-shared", "-fPIC", "-o", own / "libnvidia-ml.so.1", source], check=True)
    paths = [str(own), str(driver), os.environ.get("LD_LIBRARY_PATH")]
    return {"LD_LIBRARY_PATH": os.pathsep.join(filter(None, paths))}
