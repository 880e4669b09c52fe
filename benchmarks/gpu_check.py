"""Checks the whole GPU path on this machine's GPU: `make gpu-check`.

It compares every kernel with the CPU's, runs the wave example, and measures the stencil and the renderer. It fails
if there is no GPU or a result is wrong. A speed below its target is said, and is no failure.

    python benchmarks/gpu_check.py [--small]

`--small` takes sizes that the tests' emulated driver can do. Its speeds mean nothing.
"""

import argparse
import json
import os
import platform
import subprocess
import sys
import tempfile
from importlib import metadata
from pathlib import Path

REPOSITORY = Path(__file__).resolve().parent.parent
TARGETS = {"gpu_share_of_bandwidth": 0.75, "frames_a_second_at_1080p": 60}


def open_gpu() -> None:
    import hpckit
    from hpckit.apps.device import choose_device

    try:
        choose_device("cuda", hpckit.Context(), "hpckit.apps.wave.launches")
    except hpckit.HpckitError as error:
        sys.exit(f"there is no GPU to check here: {error.cause}")
    from hpckit.apps.gpu import compiler
    from hpckit.apps.gpu.context import own_device

    device = own_device()
    print(f"{device.name}: compute capability {device.architecture / 10}, {device.multiprocessors} multiprocessors")
    versions = {"the driver's CUDA": "{}.{}".format(*device.driver), "NVRTC": "{}.{}".format(*compiler.version())}
    versions |= {"Python": platform.python_version(), "hpckit": hpckit.__version__}
    versions |= {name: metadata.version(name) for name in ("cuda-bindings", "numpy", "numba")}
    print(", ".join(f"{name} {version}" for name, version in versions.items()))


def compare_kernels(small: bool) -> None:
    from benchmarks.kernel_parts.agreement import differences

    found = differences(large=not small)
    for case, count in found.items():
        print(f"{case}: {f'{count:,} values differ' if count else 'the same bits as the CPU'}")
    if any(found.values()):
        sys.exit("the GPU's results are not the CPU's")


def run_wave_example(small: bool) -> None:
    params = ["gpus=1", "device=cuda", *(["grid=16", "timesteps=2"] if small else [])]
    command = [sys.executable, "-m", "hpckit", "submit", REPOSITORY / "workflows/wave.yaml", "--local", "--wait"]
    command += ["--json", "--no-reuse", *(word for param in params for word in ("-p", param))]
    path = os.pathsep.join(filter(None, [str(REPOSITORY), os.environ.get("PYTHONPATH")]))
    env = {"CUDA_VISIBLE_DEVICES": "0", **os.environ, "PYTHONPATH": path}
    with tempfile.TemporaryDirectory() as folder:
        done = subprocess.run(list(map(str, command)), cwd=folder, env=env, capture_output=True, text=True, check=False)
    if done.returncode:
        sys.exit(f"the wave example failed:\n{done.stderr}")
    steps = json.loads(done.stdout)["steps"]
    solved, drawn = (steps[name]["tasks"][0]["value"] for name in ("simulate", "render"))
    print(
        f"the wave example: {solved['timesteps']} steps on {solved['device']}, {drawn['frames']} frames on"
        f" {drawn['device']}"
    )


def measure(small: bool) -> dict[str, float]:
    from benchmarks.kernel_parts import device

    if small:
        speeds = device.share_of_bandwidth(16), device.frames_a_second((18, 32), frames=1)
    else:
        speeds = device.share_of_bandwidth(), device.frames_a_second()
    figures = dict(zip(TARGETS, speeds, strict=True))
    for name, target in TARGETS.items():
        print(f"{name}: {figures[name]:.2f}, {'which meets' if figures[name] >= target else 'SHORT of'} {target}")
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--small", action="store_true")
    small = parser.parse_args().small
    sys.path.insert(0, str(REPOSITORY))
    open_gpu()
    compare_kernels(small)
    figures = measure(small)
    run_wave_example(small)
    print(json.dumps({name: round(figure, 2) for name, figure in figures.items()}))


if __name__ == "__main__":
    main()
