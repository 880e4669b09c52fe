"""What decides a result.

A task's **recipe** is what it does: its command, software, code, values and inputs. Its **provenance** is the recipe
together with the very results that it consumes. A result is current if it has the provenance that its task has now.
"""

from __future__ import annotations

import hashlib
import json
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any

from hpckit.model.numbers import ArrayList, Spelled

#: Raise it when a part changes its meaning, so that no recipe is taken for an older one.
RECIPE_VERSION = 1


class Part(StrEnum):
    COMMAND = "command"
    SOFTWARE = "software"
    CODE = "code"
    VERSION = "version"
    #: A param or a `run.*` value. The part's key is this, a colon, and the name.
    VALUE = "value"


@dataclass(frozen=True)
class Recipe:
    """What all the tasks of a step share. It holds no step's name, no display text and no path of the project."""

    #: A digest for each Part, so that `plan` can say which one changed.
    parts: Mapping[str, str] = field(default_factory=dict)
    version: int = RECIPE_VERSION

    @property
    def digest(self) -> str:
        return digest([self.version, self.parts])


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def combine(identities: Iterable[str]) -> str:
    """One identity for several, in order. That of a single one is itself."""
    text = " ".join(identities)
    if " " not in text:
        return text
    return hashlib.sha256(text.encode()).hexdigest()[:24]


def provenance(recipe: str, consumed: Mapping[str, str]) -> str:
    """`consumed` has, for each parent step, the combined ids of those of its results that the task waits for."""
    if not consumed:
        return recipe
    return combine([recipe, *(consumed[parent] for parent in sorted(consumed))])


def next_round(provenance: str, result_id: str) -> str:
    """The provenance of the round that follows one with this provenance and result."""
    return combine([provenance, "round", result_id])


def portable(value: Any, project: str) -> Any:
    """A value as a recipe holds it. No path names the project's folder, so that it may be renamed."""

    def relative(text: str) -> str:
        if text == project or text.startswith(project + os.sep):
            return f"\0{text.removeprefix(project)}"
        return text

    return map_text(value, relative)


def map_text(value: Any, change: Callable[[str], str]) -> Any:
    """A number counts with its spelling, since that is what a command gets."""
    if isinstance(value, str):
        return change(value)
    if isinstance(value, dict):
        return {key: map_text(item, change) for key, item in value.items()}
    if isinstance(value, ArrayList):
        return {"\0array": value.layout, "items": list(value)}
    if isinstance(value, list | tuple):
        return [map_text(item, change) for item in value]
    if isinstance(value, Spelled):
        return {"\0number": value.text}
    return value
