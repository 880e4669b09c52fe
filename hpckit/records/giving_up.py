"""How attempts in a journal are given up, although their worker may still be appending to it.

First the intent is claimed, and then the journals are read, and then the decision is claimed: the intent without what
had ended by then. No line counts against a decision. Whoever reads the journals and finds no intent afterwards has
therefore seen only ends that stand. Whoever finds an intent with no decision makes that first.
"""

from __future__ import annotations

from dataclasses import dataclass

from hpckit.records import files, spans
from hpckit.records.attempt import End
from hpckit.records.files import DamagedRecordError
from hpckit.records.layout import BatchDir


@dataclass(frozen=True)
class Part:
    positions: spans.Spans
    end: End
    #: If not, one that turns out to have started goes on.
    has_started: bool = False


@dataclass(frozen=True)
class GivenUp:
    parts: tuple[Part, ...]

    def sparing(self, ended: spans.Spans, running: spans.Spans) -> GivenUp:
        parts = []
        for part in self.parts:
            positions = spans.subtract(part.positions, ended if part.has_started else spans.merge([*ended, *running]))
            parts.append(Part(positions, part.end, part.has_started))
        return GivenUp(tuple(part for part in parts if part.positions))


def read_decisions(folder: BatchDir, known: list[GivenUp], damage: list[DamagedRecordError]) -> GivenUp | None:
    """Add the new decisions to `known`. Gives the intent that is still undecided, if there is one."""
    names = set(files.list_folder(folder.given_up))
    while not names.isdisjoint(path.name for path in (folder.intent(len(known)), folder.decision(len(known)))):
        number = len(known)
        if folder.decision(number).name not in names:
            return files.read_intact(folder.intent(number), GivenUp, damage) or GivenUp(())
        # If the decision is damaged, more is given up than was, and runs again.
        decision = files.read_intact(folder.decision(number), GivenUp, damage)
        known.append(decision or files.read_intact(folder.intent(number), GivenUp, damage) or GivenUp(()))
    return None
