"""What the conventions of netCDF say about the axes of an array in a store."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import hpckit

#: Units that a user states, by variable: a mapping, or text such as "depth=km,vp=km/s".
Units = Mapping[str, str] | str | None

_UPWARD_NAMES = ("height", "altitude", "elevation", "radius")


def dimension_names(array: Any) -> list[str]:
    names = getattr(array.metadata, "dimension_names", None) or array.attrs.get("_ARRAY_DIMENSIONS")
    return [name or "" for name in names or [""] * array.ndim]


def points_up(name: str, attrs: Any) -> bool:
    """Whether a vertical coordinate grows upwards."""
    return str(attrs.get("positive", "up" if name.lower() in _UPWARD_NAMES else "down")).lower() == "up"


def units_of(array: Any) -> str:
    return str(array.attrs.get("units") or "").strip()


def stated_units(given: Units, names: Sequence[str]) -> dict[str, str]:
    """Checks that each unit is for one of the variables `names`."""
    stated = assignments(given, "units", "depth=km")
    for name in stated:
        if name not in names:
            raise hpckit.InputError(
                f"there is no variable '{name}' to give a unit", hpckit.suggest(name, names), "units"
            )
    return stated


def assignments(given: Any, argument: str, example: str) -> dict[str, str]:
    """From a mapping, from text such as "a=1,b=2", or from a list of such texts."""
    if isinstance(given, Mapping):
        return {str(name): str(value) for name, value in given.items()}
    if isinstance(given, list | tuple):
        given = ",".join(map(str, given))
    if given is None or given == "":
        return {}
    pairs = [part.partition("=") for part in str(given).split(",")]
    if not all(name.strip() and value.strip() for name, _, value in pairs):
        raise hpckit.InputError(f"{argument} is {given!r}", f"Give a name and a value for each, as in {example}.")
    return {name.strip(): value.strip() for name, _, value in pairs}
