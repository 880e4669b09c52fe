"""Waits a limited time for a program that may hang in a GPU's driver."""

from __future__ import annotations

import contextlib
import subprocess
import time


def finish_by(process: subprocess.Popen[bytes], deadline: float) -> int | None:
    """Give its exit code, or kill it with its descendants at `deadline` (on the monotonic clock) and give None.

    A process that is stuck in a driver may not die even so. It is then left behind.
    """
    try:
        return process.wait(max(deadline - time.monotonic(), 0))
    except subprocess.TimeoutExpired:
        pass
    import psutil

    for descendant in psutil.Process(process.pid).children(recursive=True):
        with contextlib.suppress(psutil.Error):
            descendant.kill()
    process.kill()
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(1)
    return None
