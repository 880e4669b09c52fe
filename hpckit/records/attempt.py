"""The records of one attempt at a task.

An attempt has one start and one end, and each is a claim. The job that ran it races for the end with anyone who gives
it up, so an attempt that turns up late changes nothing.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any

#: A value too large to stand in an end record is kept under this name, in the attempt's folder.
VALUE_FILE = ".hpckit-value.json"


class Outcome(StrEnum):
    SUCCEEDED = "succeeded"
    CANCELLED = "cancelled"
    FAILED = "failed"
    #: It saved a checkpoint or was preempted, and goes on.
    PAUSED = "paused"
    #: It did not run, through no fault of its own.
    RELEASED = "released"


class Reason(StrEnum):
    """Why an attempt did not succeed."""

    NONE = ""
    ERROR = "error"
    OUT_OF_MEMORY = "out_of_memory"
    TIMEOUT = "timeout"
    NODE_FAILURE = "node_failure"
    GPU = "gpu"
    MISSING_OUTPUT = "missing_output"
    STARTUP = "startup"
    PREEMPTED = "preempted"
    CHECKPOINT = "checkpoint"
    #: It made no progress for as long as its step's `stall`.
    STALL = "stall"
    SERVICE = "service"
    #: A result that it was to read does not exist.
    PARENT = "parent"
    #: Its task was edited, or a parent has another attempt.
    OUTDATED = "outdated"
    #: Its end record is empty, torn or missing.
    DAMAGED = "damaged"
    #: Slurm took its job, which is over a limit and could never have started.
    OVER_LIMIT = "over_limit"
    UNKNOWN = "unknown"


#: The reasons that are a node's own fault.
NODE_FAULTS = (Reason.NODE_FAILURE, Reason.GPU)


@dataclass(frozen=True)
class Origin:
    """The rank that failed first."""

    rank: int
    node: str
    gpu: str | None = None

    def __str__(self) -> str:
        gpu = f" (GPU {self.gpu})" if self.gpu else ""
        return f"rank {self.rank} on {self.node}{gpu}"


@dataclass(frozen=True)
class Workspace:
    """Where an attempt writes, from the run's directory. These folders never move."""

    folder: str
    checkpoint: str
    has_files: bool = False
    has_checkpoint: bool = False


@dataclass(frozen=True)
class Extent:
    """How much an output held when its attempt succeeded. It shows a purge or an edit, with no data read."""

    files: int
    #: In bytes, and the latest change in nanoseconds. None where they were not recorded.
    size: int | None = None
    modified: int | None = None


@dataclass(frozen=True)
class Start:
    time: float
    #: Which job of the array took it.
    job: int
    workspace: Workspace
    #: In rank order.
    nodes: tuple[str, ...] = ()
    spans: tuple[int, ...] = ()
    #: What the spans count: the switches of a tree, or blocks.
    network: str = "tree"


@dataclass(frozen=True)
class End:
    outcome: Outcome
    time: float
    reason: Reason = Reason.NONE
    message: str = ""
    #: The node at fault, where one is.
    node: str | None = None
    #: True if someone other than its job ended it. Its processes may then still be running.
    given_up: bool = False
    #: For how long it ran, if its job ended it.
    seconds: float = 0.0
    #: The rest describes the result, after a success. VALUE_FILE counts among the outputs.
    workspace: Workspace | None = None
    outputs: Mapping[str, Extent] = field(default_factory=dict)
    value: Any = None
    #: Whether an input was not as the plan found it. The result then serves only until the next `submit`.
    input_changed: bool = False
    #: The version of the Python that ran a function, where the step has software of its own.
    python: str | None = None
    origin: Origin | None = None


@dataclass(frozen=True)
class Value:
    value: Any
    python: str | None = None


@dataclass(frozen=True)
class Restored:
    """Says that an older result became the current one again, as when an edit was undone."""

    revision: int


@dataclass(frozen=True)
class Progress:
    done: float
    total: float | None = None
    note: str = ""
    time: float = 0.0
