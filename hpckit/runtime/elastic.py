"""A job of an elastic cluster."""

from __future__ import annotations

import contextlib
import os
import sys
import time
from pathlib import Path

from hpckit.backends.allocation import current_allocation
from hpckit.model.errors import HpckitError
from hpckit.node.binding import assume_gpus, set_threads
from hpckit.records import files
from hpckit.records.contact import CLOSED, ELASTIC, Elastic, gave_up_mark
from hpckit.runtime.gpu_check import run_gpu_check
from hpckit.runtime.software import with_modules

_LOADED = "HPCKIT_MODULES_LOADED"


def run_elastic_job(folder: Path, name: str) -> int:
    began, told = time.time(), files.read(folder / ELASTIC, Elastic)
    if told is None or (folder / CLOSED).exists():
        return 0
    shape, profile = told.shape, told.profile
    if profile.modules and os.environ.get(_LOADED) != name:
        os.execvpe("bash", with_modules(profile.modules, sys.orig_argv), {**os.environ, _LOADED: name})
    fault = run_gpu_check(profile.gpu_check, modules=()) if profile.gpu_check and shape.gpus_per_node else None
    if fault:
        raise HpckitError(fault.cause, fault.remedy)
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
    crew = workers.Crew(told.scheduler, folder, shape, profile, names, lasting=True, drain_at=deadline - lead)
    code = 1
    try:
        code = workers.serve(crew)
    finally:
        if code:
            with contextlib.suppress(FileNotFoundError):  # a cluster that has closed removes its folder
                gave_up_mark(folder, name).touch()
    return code
