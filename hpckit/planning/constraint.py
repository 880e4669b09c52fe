"""Evaluates Slurm's `--constraint` for one node."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator


def satisfies(features: Collection[str], constraint: str) -> bool:
    """Whether a node with these features may be part of the job. As in Slurm, operators bind from left to right."""
    if "*" in constraint:
        return True  # a count asks something of the job's nodes together, so Slurm alone can judge it
    return _evaluate(iter(re.findall(r"[^&|,()\[\]\s]+|\S", constraint)), features)


def _evaluate(tokens: Iterator[str], features: Collection[str]) -> bool:
    result, operator = True, "&"
    for token in tokens:
        if token in (")", "]"):
            break
        if token in ("&", ",", "|"):
            operator = token
            continue
        term = _evaluate(tokens, features) if token in ("(", "[") else token in features
        result = result or term if operator == "|" else result and term
    return result
