"""What a monitor and its agents tell each other. Each message is one line."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass, replace
from enum import StrEnum

from hpckit.records.attempt import Outcome, Reason

#: Begins a report, which shares its stream with srun's own messages.
_REPORT = b"\x1ehpckit "
#: srun keeps a line in one piece up to 1,024 bytes.
_LONGEST_LINE = 1000


class Order(StrEnum):
    #: Tell the program to save, and that the job is ending.
    WARN = "warn"
    TERMINATE = "terminate"
    #: Stop it where it stands, and then let it print its stack.
    FREEZE = "freeze"
    DUMP = "dump"
    #: End it: with TERM and a moment's patience, or at once.
    STOP = "stop"
    KILL = "kill"


class Event(StrEnum):
    STARTED = "started"
    PRINTED = "printed"
    #: Slurm has sent the agent a TERM.
    SIGNALLED = "signalled"
    FROZEN = "frozen"
    STACK = "stack"
    ENDED = "ended"


@dataclass(frozen=True)
class Report:
    event: Event
    #: The rank, or the number of the service.
    index: int
    node: str = ""
    gpu: str | None = None
    #: How it ended, or where it stands.
    text: str = ""
    code: int = 0
    outcome: Outcome = Outcome.SUCCEEDED
    reason: Reason = Reason.NONE
    #: Whether it ended with an exception or a fatal signal, and how many seconds ago that was printed.
    has_crashed: bool = False
    age: float = 0.0
    #: Whether it only lost, or waits for, another rank.
    is_victim: bool = False
    #: The same for ranks that stand at the same place.
    digest: str = ""

    def line(self) -> bytes:
        line = _REPORT + json.dumps(asdict(self), separators=(",", ":")).encode() + b"\n"
        if len(line) > _LONGEST_LINE and self.text:
            return replace(self, text=self.text[: len(self.text) * 3 // 4]).line()
        return line


def parse_line(line: bytes) -> tuple[bytes, Report | None]:
    """What is no report in a line, and the report."""
    other, _, text = line.partition(_REPORT)
    try:
        fields = json.loads(text)
    except ValueError:
        return line, None
    enums = {"event": Event(fields["event"]), "outcome": Outcome(fields["outcome"]), "reason": Reason(fields["reason"])}
    return other, Report(**fields | enums)
