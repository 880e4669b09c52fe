"""A step of a plan's JSON, in words."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from hpckit.model.template import as_text
from hpckit.model.units import plural

#: So many of a step's reused results get a line each. The JSON has them all.
MAX_HITS_SHOWN = 10


def describe_size(step: Mapping[str, Any]) -> str:
    size = plural(step["tasks"], "task") if step["max_tasks"] is None else f"up to {plural(step['max_tasks'], 'task')}"
    return size if step["max_rounds"] == 1 else f"{size} of up to {step['max_rounds']:,} rounds"


def describe_counts(step: Mapping[str, Any]) -> str:
    counts = [f"{count:,} to run ({reason})" for reason, count in step["reasons"].items()]
    counts += [f"{count:,} {state}" for state, count in step["kept"].items()]
    if step["undecided"]:
        counts.append(f"{step['undecided']:,} decided later")
    return ", ".join(counts) or step["message"] or "nothing to do"


def describe_effects(step: Mapping[str, Any]) -> Iterator[str]:
    for hit in step["reused"][:MAX_HITS_SHOWN]:
        values = ", ".join(f"{name}={as_text(value)}" for name, value in hit["params"].items())
        saving = f", saving {hit['gpu_hours']:,.2f} GPU-hours" if hit["gpu_hours"] else ""
        yield f"reuses {values or 'the result'} from {hit['run']}{saving}"
    if len(step["reused"]) > MAX_HITS_SHOWN:
        yield f"and reuses {len(step['reused']) - MAX_HITS_SHOWN:,} more; --json lists them"
    if step["restored"]:
        yield f"brings back {plural(step['restored'], 'earlier result')}, with no job"
    if step["replaced"]:
        replaces = f"replaces {plural(step['replaced'], 'result')}, only after a success"
        if step["deleted"]:
            replaces += f"; `keep` then deletes {plural(step['deleted'], 'result')}"
        yield replaces
