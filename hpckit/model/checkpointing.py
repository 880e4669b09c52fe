"""A step's `checkpoint`. It lies apart from the workflow, so that a plan can be read without importing that."""

from __future__ import annotations

import signal
from dataclasses import dataclass


@dataclass(frozen=True)
class Checkpointing:
    """A step's `checkpoint`: the warning that a task gets, how long before its limit, and the most jobs it may use."""

    signal: str = "USR1"
    lead: int = 120
    slices: int = 20
    #: Whether the checkpoint stays after a success.
    keep: bool = False

    @property
    def number(self) -> int:
        return signal.Signals[f"SIG{self.signal}"]
