"""The places where jobs run, behind one small protocol."""

from __future__ import annotations

import shutil
from pathlib import Path

from hpckit.backends.base import Backend
from hpckit.backends.grouped import GroupedBackend
from hpckit.model.profile import Profile
from hpckit.records.layout import RunDir


def default_backend() -> str:
    return "slurm" if shutil.which("sbatch") else "local"


def open_run_backend(kind: str, profile: Profile, run: RunDir) -> Backend:
    """The back end that knows all the jobs of a run."""
    backend = open_backend(kind, profile, run.local_jobs)
    return GroupedBackend(backend, run) if kind == "slurm" else backend


def open_backend(kind: str, profile: Profile, folder: Path | None = None) -> Backend:
    """`folder` is where local jobs are kept; without it the local back end can only describe the machine."""
    if kind == "slurm" and profile.client == "pyslurm":
        from hpckit.backends.slurm.library import PyslurmBackend

        return PyslurmBackend(profile)
    if kind == "slurm":
        from hpckit.backends.slurm.client import SlurmBackend

        return SlurmBackend(profile)
    from hpckit.backends.local import LocalBackend

    return LocalBackend(profile, folder)
