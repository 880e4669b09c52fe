"""The names that a step sweeps, as far as they can be known before planning."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from hpckit.model.errors import InputError
from hpckit.model.params import Param, locate
from hpckit.model.table import read_table
from hpckit.model.template import as_text, fill

if TYPE_CHECKING:
    from hpckit.model.workflow import Step

#: Gives a step by its name, with the folder that its paths are relative to.
Finder = Callable[[str], "tuple[Step, Path] | None"]


@dataclass(frozen=True)
class Swept:
    names: tuple[str, ...] = ()
    #: False if there may be more, such as the columns of a table that a step has yet to write.
    complete: bool = True

    def may_have(self, name: str) -> bool:
        return name in self.names or not self.complete


def swept_by(step: Step, directory: Path, find: Finder, params: Mapping[str, Param]) -> Swept:
    """Its own names, and those that it has through `each`. `params` are those whose values are settled."""
    names: list[str] = []
    complete = True
    seen = set()
    while True:
        own = _own_names(step.sweep, directory, params)
        names = [*own.names, *names]
        complete = complete and own.complete
        if step.each is None or step.by is not None:
            return Swept(tuple(dict.fromkeys([*(step.by or ()), *names])), complete)
        parent = find(step.each)
        if parent is None or step.each in seen:
            return Swept(tuple(names), complete=False)
        seen.add(step.each)
        step, directory = parent


def _own_names(sweep: object, directory: Path, params: Mapping[str, Param]) -> Swept:
    if sweep is None:
        return Swept()
    if isinstance(sweep, Mapping):
        return Swept(tuple(sweep))
    try:
        file = as_text(fill(sweep, lambda name: params[name].default))
        return Swept(read_table(Path(locate(file, directory))).columns)
    except (KeyError, ValueError, InputError):
        # The table is not known yet, or the planner will say what is wrong with it.
        return Swept(complete=False)
