"""Installs the peers apart from the product, and keeps one running so that it can take turns with hpckit."""

from __future__ import annotations

import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

HOME = Path(__file__).resolve().parent.parent / ".peers/kernels"
PYTHON = HOME / "bin/python"
CORES = len(os.sched_getaffinity(0))


def install() -> None:
    if not PYTHON.exists():
        subprocess.run([sys.executable, "-m", "venv", HOME], check=True)
    if subprocess.run([PYTHON, "-c", "import devito, vtkmodules"], capture_output=True, check=False).returncode:
        subprocess.run([PYTHON, "-m", "pip", "install", "--quiet", "devito", "vtk"], check=True)


@contextmanager
def running(script: str, folder: Path, **env: str) -> Iterator[Callable[..., Any]]:
    """Gives a function that sends the peer a request, and returns its answer."""
    # NumPy asks for huge pages for hpckit's arrays. This does so for all of the peer's.
    env = {**os.environ, "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1", **env}
    command = [PYTHON, Path(__file__).with_name(script)]
    with subprocess.Popen(
        command, cwd=folder, env=env, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as peer:

        def ask(**request: Any) -> Any:
            assert peer.stdin and peer.stdout
            print(json.dumps(request), file=peer.stdin, flush=True)
            return json.loads(peer.stdout.readline())

        yield ask


def seconds(function: Callable[..., object], *arguments: Any) -> float:
    began = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - began
