"""The wave stencil beside Devito, the ray marcher beside VTK, and the halo exchange beside mpi4py.

    python benchmarks/kernels.py [stencil] [snapshots] [render] [halo] [host] [gpu]

Each peer gets the best of the settings that are tried, takes turns with hpckit, and must give the same result. A figure
is the best of several rounds, and a ratio is the lowest of its cases. `halo` needs the mini cluster. `host` needs a C++
compiler and numba-cuda, and `gpu` a real device.

Targets: stencil_vs_devito 1.6, render_shaded_vs_vtk 3, halo_vs_mpi 1, host_step_vs_one_launch 0.33, and
gpu_share_of_bandwidth 0.75.
"""

import importlib
import json
import sys
import tempfile
from pathlib import Path

PARTS = {
    "stencil": ("stencil", "against_devito"),
    "snapshots": ("stencil", "with_snapshots"),
    "render": ("rays", "against_vtk"),
    "halo": ("halos", "against_mpi"),
    "host": ("host", "against_one_launch"),
    "gpu": ("device", "on_a_gpu"),
}


def main(names: list[str]) -> None:
    if unknown := set(names) - PARTS.keys():
        sys.exit(f"there is no part {min(unknown)}; choose from {', '.join(PARTS)}")
    sys.path.insert(0, str(Path(__file__).resolve().parent.parent))
    ratios: dict[str, float] = {}
    for module, function in (PARTS[name] for name in names or PARTS):
        with tempfile.TemporaryDirectory() as folder:
            ratios |= getattr(importlib.import_module(f"benchmarks.kernel_parts.{module}"), function)(Path(folder))
    print(json.dumps({name: round(ratio, 2) for name, ratio in ratios.items()}))


if __name__ == "__main__":
    main(sys.argv[1:])
