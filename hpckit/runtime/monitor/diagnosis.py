"""Says from the agents' reports which rank is at fault. It is pure."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from hpckit.placement import hostlist
from hpckit.records.attempt import End, Origin, Outcome, Reason
from hpckit.runtime.monitor.messages import Event, Report


@dataclass
class Evidence:
    """What the ranks' agents have reported since their start."""

    #: The node of each rank.
    hosts: Sequence[str]
    reports: dict[Event, dict[int, Report]] = field(default_factory=lambda: defaultdict(dict))
    #: By rank, when its trouble began, by the monitor's clock.
    since: dict[int, float] = field(default_factory=dict)

    def add(self, report: Report, now: float) -> None:
        self.reports[report.event][report.index] = report
        if report.event in (Event.ENDED, Event.FROZEN):
            self.since.setdefault(report.index, now - report.age)

    @property
    def unsuccessful(self) -> list[Report]:
        """The ends of the ranks that have failed or paused, earliest first."""
        ends = (end for end in self.reports[Event.ENDED].values() if end.outcome is not Outcome.SUCCEEDED)
        return sorted(ends, key=lambda end: self.since[end.index])

    @property
    def finished(self) -> list[Report]:
        """The ends of the ranks that have exited with 0."""
        return [end for end in self.reports[Event.ENDED].values() if end.outcome is Outcome.SUCCEEDED]

    @property
    def failures(self) -> list[Report]:
        return [end for end in self.unsuccessful if end.outcome is Outcome.FAILED]

    @property
    def culprit(self) -> Report | None:
        """The first rank to end for a reason of its own."""
        return next((end for end in self.unsuccessful if not end.is_victim), None)

    def lacking(self, event: Event) -> list[int]:
        """The ranks that have neither reported this nor ended."""
        known = self.reports[event].keys() | self.reports[Event.ENDED].keys()
        return [rank for rank in range(len(self.hosts)) if rank not in known]


def blame(evidence: Evidence, report: Report, now: float) -> End:
    """The end of an attempt in which this rank was the first to fail."""
    if report.outcome is Outcome.PAUSED:
        return End(Outcome.PAUSED, now, report.reason, report.text)
    if report.reason is Reason.GPU and report.node in report.text:
        return End(Outcome.FAILED, now, Reason.GPU, report.text, report.node)
    at_fault = report.node if report.reason is Reason.GPU else None
    origin, reason = _origin(evidence, report), report.reason or Reason.ERROR
    message = f"{origin}: {report.text}" if origin else report.text
    if report.is_victim and evidence.finished:
        origin = _origin(evidence, evidence.finished[0])
        message = f"{origin} has exited with 0 while rank {report.index} still needed it: {report.text}"
    elif report.is_victim:
        message = f"{origin or 'it'} lost contact with another rank, and none shows why: {report.text}"
    return End(Outcome.FAILED, now, reason, message, at_fault, origin=origin)


def blame_silence(evidence: Evidence, ranks: Sequence[int], now: float) -> End:
    """For ranks whose agents do not answer. If no node answers, the fault is not known to be one node's."""
    nodes = list(dict.fromkeys(evidence.hosts[rank] for rank in ranks))
    if len(nodes) == len(set(evidence.hosts)):
        return End(Outcome.FAILED, now, Reason.STALL, f"no rank answers on {hostlist.abridge(nodes)}")
    message = f"the node {nodes[0]} does not answer, or cannot end rank {ranks[0]}"
    return End(Outcome.FAILED, now, Reason.NODE_FAILURE, message, nodes[0], origin=Origin(ranks[0], nodes[0]))


def blame_hang(evidence: Evidence, symptom: str, now: float) -> End | None:
    """From the ranks' stacks. None if no rank stands out.

    Args:
        symptom: what showed the hang, such as "no progress for 2m".
    """
    stacks = evidence.reports[Event.STACK]
    if len(evidence.hosts) == 1 and stacks:
        return End(Outcome.FAILED, now, Reason.STALL, f"{symptom}: it {stacks[0].text}")
    groups: dict[str, list[Report]] = defaultdict(list)
    for rank in sorted(stacks):
        groups[stacks[rank].digest].append(stacks[rank])
    # Ranks that wait in a collective are victims. Otherwise the fewest are the suspects.
    ranked = sorted(groups.values(), key=_innocence)
    if not ranked or (len(ranked) > 1 and _innocence(ranked[0]) == _innocence(ranked[1])):
        return None
    suspects, others = ranked[0], [stack for group in ranked[1:] for stack in group]
    if not others and (suspects[0].is_victim or not evidence.reports[Event.ENDED]):
        return _blame_early_exit(evidence, symptom, now)
    origin = _origin(evidence, suspects[0])
    message = f"{symptom}: {origin} {suspects[0].text}"
    if len(suspects) > 1:
        message += f", like {_some_ranks(suspects[1:])}"
    if others:
        most = max(ranked[1:], key=len)
        message += f", while {_some_ranks(most)} {'waits' if len(most) == 1 else 'wait'} {_place(most[0])}"
    if evidence.finished:
        message += f", and {_some_ranks(evidence.finished)} had exited with 0"
    return End(Outcome.FAILED, now, Reason.STALL, message, origin=origin)


def describe_stacks(evidence: Evidence) -> str:
    """For a hang in which no rank stands out."""
    places = list(dict.fromkeys(stack.text for stack in evidence.reports[Event.STACK].values()))
    if len(places) == 1:
        return f"every rank {places[0]}"
    return "no rank stands out; the log has their stacks"


def _blame_early_exit(evidence: Evidence, symptom: str, now: float) -> End | None:
    """The others may all wait for a rank that has left, as when its data ran out first."""
    left, waiting = evidence.finished, list(evidence.reports[Event.STACK].values())
    if not left:
        return None
    origin = _origin(evidence, left[0])
    message = f"{symptom}: {origin} has exited with 0, and left {_some_ranks(waiting)} waiting {_place(waiting[0])}"
    return End(Outcome.FAILED, now, Reason.STALL, message, origin=origin)


def _innocence(group: Sequence[Report]) -> tuple[bool, int]:
    return group[0].is_victim, len(group)


def _place(stack: Report) -> str:
    return stack.text.removeprefix("is ") if stack.text.startswith("is ") else "elsewhere"


def _some_ranks(reports: Sequence[Report]) -> str:
    return f"rank {reports[0].index}" if len(reports) == 1 else f"{len(reports):,} other ranks"


def _origin(evidence: Evidence, report: Report) -> Origin | None:
    return Origin(report.index, report.node, report.gpu) if len(evidence.hosts) > 1 else None
