"""A job of an elastic cluster."""

from __future__ import annotations

import os
import sys
import time
from pathlib import Path

from hpckit.backends.allocation import current_allocation
from hpckit.model.errors import HpckitError
from hpckit.node import health
from hpckit.node.binding import assume_gpus, set_threads
from hpckit.records import files
from hpckit.records.contact import CLOSED, ELASTIC, Elastic
from hpckit.runtime.software import with_modules

_LOADED = "HPCKIT_MODULES_LOADED"


def run_elastic_job(folder: Path, name: str) -> int:
    began, told = time.time(), files.read(folder / ELASTIC, Elastic)
    if told is None or (folder / CLOSED).exists():
        return 0
    shape, profile = told.shape, told.profile
    if profile.modules and os.environ.get(_LOADED) != name:
        os.execvpe("bash", with_modules(profile.modules, sys.orig_argv), {**os.environ, _LOADED: name})
    if profile.gpu_check and shape.gpus_per_node and (fault := health.gpu_fault(profile.gpu_check)):
        raise HpckitError(f"the GPU check failed on {os.uname().nodename}: {fault}")
    os.chdir(told.directory)
    sys.path[:0] = told.path
    sys.path.append(told.directory)
    set_threads(shape.cpus)
    assume_gpus(shape, profile)
    from hpckit.cluster import workers

    # Jobs that started together leave one after another, so that each has a peer to take its results.
    lead = told.drain * (1 + int(name.removeprefix("job")) % 4 / 6)
    names = {rank: f"{name}-{rank}" if shape.processes > 1 else name for rank in range(shape.processes)}
    deadline = current_allocation().deadline or began + shape.time
    return workers.serve(
        workers.Crew(told.scheduler, folder, shape, profile, names, lasting=True, drain_at=deadline - lead)
    )
