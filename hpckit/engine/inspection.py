"""Checks a result's files against what its attempt recorded. No data is read."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from enum import Enum

from hpckit.planning.scope import Scope
from hpckit.records import results
from hpckit.records.attempt import VALUE_FILE, End, Extent


class Harm(Enum):
    GONE = "is gone"
    THINNED = "has lost files"
    EMPTIED = "is empty now"
    CHANGED = "was changed after it was made"


@dataclass(frozen=True)
class Finding:
    output: str
    path: str
    harm: Harm

    def __str__(self) -> str:
        subject = "its value" if self.output == VALUE_FILE else f"its output {self.output}"
        return f"{subject} {self.harm.value}"

    @property
    def is_shared(self) -> bool:
        """Whether another run has the same files, so that an edit in either one changes both."""
        statuses = results.file_statuses(self.path) if os.path.isdir(self.path) else [os.stat(self.path)]
        return any(status.st_nlink > 1 for status in statuses)


def inspect(scope: Scope, end: End) -> Iterator[Finding]:
    """`scope` has the result's folder, and names its outputs."""
    paths: Mapping[str, str] = {**scope.outputs(), VALUE_FILE: os.path.join(scope.directory, VALUE_FILE)}
    for name, recorded in end.outputs.items():
        harm = _harm(paths[name], recorded) if name in paths else None
        if harm:
            yield Finding(name, paths[name], harm)


def _harm(path: str, recorded: Extent) -> Harm | None:
    try:
        found = results.measure(path)
    except (FileNotFoundError, NotADirectoryError):
        return Harm.GONE
    if found.files < recorded.files:
        return Harm.THINNED
    if recorded.size and not found.size:
        return Harm.EMPTIED
    if recorded.size is not None and found != recorded:
        return Harm.CHANGED
    return None
