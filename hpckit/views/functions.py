"""Names the function behind each of an executor's calls. It loads no pickle."""

from __future__ import annotations

from bisect import bisect_right
from collections import Counter
from collections.abc import Mapping
from typing import Any

from hpckit.engine.state import RunState
from hpckit.views.text import printable

#: A step is described by the names of so many functions.
MAX_NAMED = 3


class Functions:
    """Those of a run. It knows none unless that is an executor's, and the caller may enter its folder of calls."""

    def __init__(self, state: RunState) -> None:
        self._plan = state.plan
        self._firsts: list[int] = []
        self._names: list[str] = []
        if state.plan.is_fed:
            from hpckit.records.calls import Calls

            for first, name in Calls(state.run).names():
                self._firsts.append(first)
                self._names.append(printable(name))

    def params(self, step: str, index: int) -> dict[str, Any]:
        """A task's swept names, and for a call its `function` too."""
        params = self._plan.steps[step].tasks.params(index)
        place = bisect_right(self._firsts, index)
        return {**params, "function": self._names[place - 1]} if place else params

    def counts(self, step: str) -> Counter[str]:
        """How many calls each has."""
        size = len(self._plan.steps[step].tasks)
        counts: Counter[str] = Counter()
        for name, first, stop in zip(self._names, self._firsts, [*self._firsts[1:], size], strict=False):
            if first < size:
                counts[name] += min(stop, size) - first
        return counts


def step_title(name: str, step: Mapping[str, Any]) -> str:
    """A step's name, with the functions that have most calls. `step` is its JSON in `status` or `report`."""
    counts: Counter[str] = Counter(step.get("functions"))
    if not counts:
        return name
    names = ", ".join(function for function, _ in counts.most_common(MAX_NAMED))
    if len(counts) > MAX_NAMED:
        names += f" and {len(counts) - MAX_NAMED:,} more"
    return f"{name} ({names})"
