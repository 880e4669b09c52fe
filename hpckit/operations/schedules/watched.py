"""Decides for `--if-changed` whether a schedule's inputs have arrived or changed.

A `path` param that no step declares as an input may be an input, or the place where the workflow writes. So it need
not exist, and what the runs themselves do to it is no change.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from hpckit.model.errors import InputError
from hpckit.model.params import is_url
from hpckit.model.template import names_in
from hpckit.operations.schedules.records import Due, Launch, Result
from hpckit.records import stamps
from hpckit.records.recipe import digest

if TYPE_CHECKING:
    from hpckit.model.workflow import Workflow

ABSENT = "absent"


@dataclass(frozen=True)
class Sighting:
    #: Of all that is watched, and of what is known to be an input.
    digest: str
    declared: str
    #: By path, the stamps of the others.
    undeclared: Mapping[str, str]
    #: What the run has to wait for.
    missing: tuple[str, ...]


def undeclared_paths(workflow: Workflow, params: Mapping[str, object]) -> set[str]:
    """The values of the `path` params that stand in no step's `inputs` or `stage`."""
    read = [[step.inputs, step.stage] for step in workflow.steps.values()]
    declared = {name for name, _ in names_in(read, workflow.where)}
    paths = {
        name: str(params[name]) for name, param in workflow.params.items() if param.type == "path" and params[name]
    }
    return set(paths.values()) - {path for name, path in paths.items() if name in declared}


def look(locations: Sequence[str], undeclared: Collection[str]) -> Sighting:
    seen = {location: _stamp(location) for location in locations}
    absent = [location for location in locations if seen[location] == ABSENT]
    missing = [location for location in absent if location not in undeclared]
    if len(absent) == len(seen):
        missing = absent  # one of them must be the input
    return Sighting(
        digest=digest(list(seen.values())),
        declared=digest([stamp for location, stamp in seen.items() if location not in undeclared]),
        undeclared={location: _short(stamp) for location, stamp in seen.items() if location in undeclared},
        missing=tuple(missing),
    )


def stamps_of(paths: Collection[str]) -> dict[str, str]:
    return {path: _short(_stamp(path)) for path in paths}


def is_unchanged(now: Sighting, history: Sequence[Due]) -> bool:
    """Compared with the last success."""
    successes = [
        (due.launch, due.result) for due in history if due.launch and due.result and due.result.state == "succeeded"
    ]
    if not successes:
        return False
    launch, result = successes[-1]
    if launch.declared != now.declared or not launch.undeclared:
        return launch.inputs == now.digest
    expected = dict(launch.undeclared)
    for path in _changed_during(launch, result):
        # An input may also change while a run is under way, so one such change does not show that the run wrote it.
        if launch.undeclared[path] == ABSENT or (len(successes) > 1 and path in _changed_during(*successes[-2])):
            expected[path] = result.undeclared[path]
    return now.undeclared == expected


def _changed_during(launch: Launch, result: Result) -> list[str]:
    return [path for path, stamp in result.undeclared.items() if stamp != launch.undeclared.get(path)]


def _stamp(location: str) -> object:
    """A URL is judged by what its server says of it."""
    try:
        if is_url(location):
            return stamps.remote_listing(location)
        return stamps.stamp(location, coarse=True)
    except FileNotFoundError:
        return ABSENT
    except InputError as error:
        raise InputError(error.cause, "Watch something else, with --watch.") from None


def _short(stamp: object) -> str:
    return stamp if isinstance(stamp, str) else digest(stamp)
