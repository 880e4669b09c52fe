"""The commands that put a process on a node, with this process's terminal."""

from __future__ import annotations

import os
from collections.abc import Iterable

from hpckit.backends.base import Directive

#: Flags that a step or a profile may give sbatch, and that salloc lacks or that would take the terminal away.
_BATCH_ONLY = (
    *("array", "batch", "error", "export", "export-file", "get-user-env", "ignore-pbs", "input"),
    *("kill-on-invalid-dep", "no-requeue", "open-mode", "output", "parsable", "propagate", "requeue", "wait"),
)


def in_new_job(name: str, directives: Iterable[Directive]) -> list[str]:
    """An interactive step is like a batch script: it sees all that its node was granted, and may start other steps."""
    flags = [_flag(directive) for directive in directives if directive.name not in _BATCH_ONLY]
    return ["salloc", f"--job-name={name}", *flags, "srun", "--interactive", "--preserve-env", *_terminal()]


def in_running_job(job: str, node: str) -> list[str]:
    """`job` is the id of that very job, and not of its array."""
    return ["srun", f"--jobid={job}", "--overlap", "--nodes=1", "--ntasks=1", f"--nodelist={node}", *_terminal()]


def _flag(directive: Directive) -> str:
    if directive.value:
        return f"--{directive.name}={directive.value}"
    return f"--{directive.name}"


def _terminal() -> list[str]:
    flags = ["--mpi=none", "--export=ALL"]
    if os.isatty(0) and os.isatty(1):
        return [*flags, "--pty"]
    return [*flags, "--unbuffered"]
