"""What decides a result.

A task's **recipe** is what it does: its command, software, code, values and inputs. Its **provenance** is the recipe
together with the very results that it consumes. A result is current if it has the provenance that its task has now.
"""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from enum import StrEnum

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
