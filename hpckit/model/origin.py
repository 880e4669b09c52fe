"""Where the keys of a checked step came from, if not from the step itself."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from hpckit.model.params import Param
from hpckit.model.where import Keys, Where


@dataclass(frozen=True)
class Defaulted:
    """A step of the workflow's own, to which these defaults have been applied."""

    defaults: Mapping[str, Any]
    #: What it took from them, such as ("resources", "time").
    inherited: tuple[Keys, ...]


@dataclass(frozen=True)
class Used:
    """A step of a workflow that another one uses."""

    where: Where
    directory: Path
    #: The params that its rewritten placeholders name.
    params: Mapping[str, Param]
    #: Each rewrites a template for the next workflow out. The innermost is first.
    rewrites: tuple[Callable[[str], str], ...]
    #: Whether a step that uses its file has a sweep, which it then shares with the file's other steps.
    is_swept: bool = False


@dataclass(frozen=True)
class _Redirecting(Where):
    #: The same place, without these redirections. It may have some of its own.
    base: Where = field(default_factory=Where, repr=False, compare=False)
    elsewhere: Mapping[Keys, Where] = field(default_factory=dict, repr=False, compare=False)

    def __truediv__(self, key: str | int) -> Where:
        if (key,) in self.elsewhere:
            return self.elsewhere[(key,)]
        below = {keys[1:]: place for keys, place in self.elsewhere.items() if keys[0] == key}
        return redirected(self.base / key, below)


def redirected(where: Where, elsewhere: Mapping[Keys, Where]) -> Where:
    """`where`, except that going down by one of these series of keys leads to the place given for it."""
    if not elsewhere:
        return where
    return _Redirecting(where.file, where.keys, where.lines, where.spellings, where, elsewhere)
