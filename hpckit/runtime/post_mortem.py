"""Opens pdb where a debugged task's function raised an exception."""

from __future__ import annotations

import bdb
import os
import pdb
import sys
import traceback

from hpckit.model.ranks import RANKED
from hpckit.runtime.task import Task


def offer_post_mortem(task: Task, error: Exception) -> None:
    """Not among several ranks, which share one terminal, and not for a user who has just left the debugger."""
    shape = task.batch.shape
    if isinstance(error, bdb.BdbQuit) or (shape.launch in RANKED and shape.processes > 1):
        return
    called_from = os.path.join(os.path.dirname(__file__), "call.py")
    if all(frame.f_code.co_filename != called_from for frame, _ in traceback.walk_tb(error.__traceback__)):
        return
    print("hpckit: pdb is where the exception was raised; q leaves it", file=sys.stderr)
    pdb.post_mortem(error.__traceback__)
