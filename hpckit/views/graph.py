"""The steps of a run and what joins them, as plain data and as Mermaid."""

from __future__ import annotations

import re
from dataclasses import dataclass
from enum import Enum

from hpckit.model.units import plural
from hpckit.records.plan import RunPlan, StepPlan

#: Mermaid reads any other character of a label as syntax, HTML or Markdown.
_SPECIAL = re.compile(r"[^\w .,=/+-]|(?<![^\W_])_|_(?![^\W_])")


class Tie(Enum):
    """What a step takes from an earlier one."""

    RESULTS = "results"
    SWEEP = "sweep"
    CONDITION = "when"


@dataclass(frozen=True)
class Arrow:
    parent: str
    tie: Tie
    label: str = ""


@dataclass(frozen=True)
class Node:
    name: str
    size: str
    #: Whether its tasks come from an earlier step's result.
    is_late: bool
    #: Its `when` and its `repeat` in words; "" if it has none.
    condition: str
    loop: str
    arrows: tuple[Arrow, ...]


def nodes_of(plan: RunPlan) -> list[Node]:
    """Parents come first."""
    return [
        Node(name, _size(step), step.late is not None, _condition(step), _loop(step), _arrows(step))
        for name, step in plan.steps.items()
    ]


def mermaid(plan: RunPlan) -> str:
    nodes = nodes_of(plan)
    ids = {node.name: f"s{number}" for number, node in enumerate(nodes)}
    lines = []
    for node in nodes:
        label = "<br>".join(_escape(line) for line in (node.name, node.size, node.condition) if line)
        if node.is_late:
            lines.append(f'{ids[node.name]}[["{label}"]]')
        else:
            lines.append(f'{ids[node.name]}["{label}"]')
    for node in nodes:
        for arrow in node.arrows:
            line = "-->" if arrow.tie is Tie.RESULTS else "-.->"
            if arrow.label:
                line += f'|"{_escape(arrow.label)}"|'
            lines.append(f"{ids[arrow.parent]} {line} {ids[node.name]}")
        if node.loop:
            lines.append(f'{ids[node.name]} -->|"{_escape(node.loop)}"| {ids[node.name]}')
    return "\n    ".join(["flowchart TD", *lines])


def _escape(text: str) -> str:
    return _SPECIAL.sub(lambda match: f"#{ord(match[0])};", text)


def _size(step: StepPlan) -> str:
    if step.late and not step.is_expanded:
        return f"up to {plural(step.late.bound, 'task')}"
    return plural(len(step.tasks), "task")


def _condition(step: StepPlan) -> str:
    if step.when is True:
        return ""
    if step.when is False:
        return "when false"
    return "when " + re.sub(r"\{\{\s*(?:steps\.)?(.*?)\s*\}\}", r"\1", step.when)


def _loop(step: StepPlan) -> str:
    if step.repeat is None:
        return ""
    if step.repeat.until:
        return f"until {step.repeat.until}, up to {plural(step.repeat.rounds, 'round')}"
    return plural(step.repeat.rounds, "round")


def _arrows(step: StepPlan) -> tuple[Arrow, ...]:
    """One for each earlier step. It is that of the results, if the step consumes any."""
    sources = [edge.parent for edge in step.late.sources] if step.late else []
    conditions = [edge.parent for edge in step.conditions]
    arrows = []
    for parent in step.upstream:
        words = []
        if parent in sources:
            words.append(Tie.SWEEP.value)
        if parent in conditions:
            words.append(Tie.CONDITION.value)
        tie = Tie.RESULTS if parent in step.parents else Tie(words[0])
        arrows.append(Arrow(parent, tie, ", ".join(words)))
    return tuple(arrows)
