"""Learns that Slurm has begun to preempt this job.

At the start of a partition's GraceTime, Slurm sends TERM to the job's steps and not to its batch script. So the job
keeps one idle step, whose death is the notice.
"""

from __future__ import annotations

import mmap
import os
import signal
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager

from hpckit.backends.allocation import srun_beside
from hpckit.node.signals import fork

#: Seconds between two looks at the notice.
POLL = 0.25


class Preemption:
    """All processes that are forked after it is made share it."""

    def __init__(self, is_possible: bool = False) -> None:
        self.is_possible = is_possible
        self._notice = mmap.mmap(-1, 1)

    @property
    def has_begun(self) -> bool:
        return self._notice[0] != 0

    @contextmanager
    def watching(self, node: str) -> Iterator[None]:
        if not self.is_possible:
            yield
            return
        watcher = fork(lambda: self._watch(node), own_group=True)
        try:
            yield
        finally:
            os.kill(watcher, signal.SIGKILL)  # which closes the step's input, and so ends it in good order
            os.waitpid(watcher, 0)

    def _watch(self, node: str) -> int:
        command, env = srun_beside(node, 1)
        command += ["--job-name=hpckit-preemption", "--gres=none", "cat"]
        quiet = subprocess.DEVNULL
        step = subprocess.Popen(command, env=env, stdin=subprocess.PIPE, stdout=quiet, stderr=quiet)
        if step.wait() == 128 + signal.SIGTERM:
            self._notice[0] = 1
        return 0
